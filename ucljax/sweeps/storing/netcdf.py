"""A store as one netCDF file with labelled dimensions, written a block of seeds at a time."""

import contextlib
import io
import itertools
import math
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np

from ucljax.simulation.ladder import checkpoints
from ucljax.sweeps.measurements import MEASUREMENTS
from ucljax.sweeps.storing.grid import arrange
from ucljax.sweeps.storing.manifest import FORMAT_VERSION, Manifest, StoredCell
from ucljax.sweeps.storing.parts import Arrays, tabulated
from ucljax.sweeps.storing.store import DATASET, Store, replacing

_BLOCK_BYTES = 2**22
_CACHE_BYTES = 2**19  # HDF5's, for each variable
UNREADABLE = (OSError, KeyError, ValueError, RuntimeError)


def _fill(name: str) -> np.generic:
    """What stands for a missing value of a variable, in its type."""
    return np.float64(np.nan) if MEASUREMENTS[name].real else np.int64(-1)


class _Earlier:
    """The dataset that a store has now. It stands in for parts that have been lost since."""

    def __init__(self, store: Store, stack: contextlib.ExitStack) -> None:
        self.places: dict[str, Any] = {}
        self.rounds: list[int] = []
        self.variables: dict[str, h5py.Dataset] = {}
        with contextlib.suppress(*UNREADABLE):
            file = stack.enter_context(h5py.File(store.folder / DATASET, rdcc_nbytes=_CACHE_BYTES))
            self.variables = {name: file[name] for name in MEASUREMENTS if name in file}
            self.seeds, self.rounds = file["seed"][:], file["round"][:].tolist()
            places = arrange(Manifest.parse(file.attrs["study"]), listed="cell" in file)[2]
            self.places = {cell.name: (cell, place) for cell, place in places}

    def beyond(self, cell: str, seeds: range, known: dict[int, Arrays]) -> dict[int, Arrays]:
        """What it has of a part at rounds that are not `known`."""
        with contextlib.suppress(*UNREADABLE):
            entry, place = self.places[cell]
            rows = (*place, slice(*np.searchsorted(self.seeds, [seeds.start, seeds.stop])))
            had = (self.variables["plans"][rows] >= 0).sum(axis=0) == len(seeds)
            lost = {r: i for i, r in enumerate(self.rounds) if had[i] and r not in known}
            table = {name: variable[rows] for name, variable in self.variables.items() if lost}
            table = {k: np.where(v == _fill(k), np.nan, v) for k, v in table.items()}
            return {
                round_: {
                    name: values[:, column] if "round" in MEASUREMENTS[name].dims else values
                    for name, values in table.items()
                    if name != "level_samples" or round_ == entry.last_round
                }
                for round_, column in lost.items()
            }
        return {}


class _Patient(io.FileIO):
    """A file that keeps a failure to itself until asked, as HDF5 crashes on meeting one."""

    failure: OSError | None = None

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        with self._noting():
            while rest:
                rest = rest[super().write(rest) :]
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        with self._noting():
            super().truncate(size)
        return size or 0

    def check(self) -> None:
        if self.failure:
            raise self.failure


def _label(file: h5netcdf.File, coordinates: dict[str, tuple[Any, np.ndarray]]) -> None:
    """Add coordinates as xarray would, which takes a second and 60 MB to import."""
    file.dimensions = {dim: len(values) for dim, values in coordinates.values() if dim}
    file.attrs["coordinates"] = " ".join(sorted(coordinates.keys() - file.dimensions.keys()))
    for name, (dim, values) in coordinates.items():
        kept = {"b": np.int8, "O": h5py.string_dtype()}.get(values.dtype.kind, values.dtype)
        variable = file.create_variable(name, (dim,) if dim else (), kept, data=values.astype(kept))
        variable.attrs.update({"dtype": "bool"} if values.dtype == bool else {})


class _Writer:
    """The cells of a manifest; or of them only the seeds `within` a range, and their own rounds."""

    def __init__(self, store: Store, manifest: Manifest, earlier: _Earlier, within: Any) -> None:
        self.store, self.manifest, self.earlier, self.within = store, manifest, earlier, within
        self.damage: dict[str, None] = {}
        cells = manifest.cells
        outlines = [store.outline(cell, seeds) for cell in cells for seeds, _ in cell.parts(within)]
        present = {name for _, names in outlines for name in names}
        rounds = {round_ for cell in cells for round_ in checkpoints(cell.rounds)}
        if within is None:
            rounds = rounds.union(earlier.rounds, *(measured for measured, _ in outlines))
            present |= earlier.variables.keys()
        spans = {(first, end) for cell in cells for first, end, _ in cell.spans}
        self.axes: dict[str, Any] = {
            "seed": np.array(within or np.unique(np.concatenate([np.arange(*s) for s in spans]))),
            "round": sorted(rounds),
            "epsilon": manifest.settings["epsilon"],
            "level": np.arange(max(int(cell.options.get("levels", 40)) for cell in cells)) + 1,
        }
        self.shapes = {
            name: tuple(len(self.axes[dim]) for dim in row.dims)
            for name, row in MEASUREMENTS.items()
            if name in present or not row.optional
        }

    def _table(self, cell: StoredCell, seeds: range) -> Arrays:
        path = self.store.part_path(cell.name, seeds)
        part = self.store.read_part(cell.name, seeds)
        measured = part.measured
        rescued = self.earlier.beyond(cell.name, seeds, measured)
        owed = {r for first, end, r in cell.finished if first < seeds.stop and seeds.start < end}
        if owed - measured.keys() or rescued or part.damaged:
            lost = owed - measured.keys() - rescued.keys() or not rescued
            outcome = "some of its results are lost" if lost else f"{DATASET} has its results"
            self.damage[f"{path.relative_to(self.store.folder)} ({outcome})"] = None
        shapes = {name: (len(seeds), *shape) for name, shape in self.shapes.items()}
        table = tabulated(rescued | measured, shapes, self.axes["round"], cell.last_round)
        wanted = self.within or seeds
        rows = slice(max(wanted.start - seeds.start, 0), wanted.stop - seeds.start)
        return {name: values[rows] for name, values in table.items()}

    def _blocks(self, cell: StoredCell) -> Iterator[tuple[int, Arrays]]:
        """The first row and the variables of each run of consecutive parts."""
        rows = max(1, _BLOCK_BYTES // (8 * sum(map(math.prod, self.shapes.values()))))
        for first, end, _ in cell.spans:
            own = range(max(first, self.axes["seed"][0]), min(end, self.axes["seed"][-1] + 1))
            parts = (seeds for seeds, _ in cell.parts(own)) if own else ()
            for _, block in itertools.groupby(parts, lambda seeds: seeds.start // rows):
                tables = {seeds.start: self._table(cell, seeds) for seeds in block}
                joined = {k: np.concatenate([t[k] for t in tables.values()]) for k in self.shapes}
                yield int(np.searchsorted(self.axes["seed"], min(tables))), joined

    def write(self, target: _Patient) -> None:
        manifest, study = self.manifest, self.manifest.model_dump_json()
        coordinates, dims, places = arrange(manifest)
        attributes = {"format_version": FORMAT_VERSION, "study": study}
        attributes |= {name: str(manifest.settings[name]) for name in ("family", "gap", "dtype")}
        for label in ("ucljax_version", "jax_version", "device"):
            used = (each[label.removesuffix("_version")] for each in manifest.environments)
            attributes[label] = ", ".join(dict.fromkeys(used))
        attributes["digest"] = self.store.digest(study)
        with h5netcdf.File(target, "w") as file:
            file.attrs.update(attributes)
            _label(file, coordinates | {k: (k, np.asarray(v)) for k, v in self.axes.items()})
            for name, shape in self.shapes.items():
                row = MEASUREMENTS[name]
                variable = file.create_variable(
                    name,
                    (*dims, "seed", *row.dims),
                    _fill(name).dtype,
                    fillvalue=_fill(name),
                    chunks=(*[1] * len(dims), min(256, len(self.axes["seed"])), *shape),
                    **{"compression": 1, "shuffle": True, "fletcher32": True},
                )
                variable.attrs["long_name"] = row.description
        target.check()
        with h5py.File(target, "a", rdcc_nbytes=_CACHE_BYTES) as file:
            variables, taken = {name: file[name] for name in self.shapes}, set()
            for cell, place in reversed(places):
                for first, block in self._blocks(cell):
                    for name, values in block.items():
                        rows = (*place, slice(first, first + len(values)))
                        # Format 1 could put two cells, such as those of 1 and 1.0, in one place.
                        missing = variables[name][rows] if place in taken else _fill(name)
                        variables[name][rows] = np.where(np.isnan(values), missing, values)
                        target.check()
                taken.add(place)
            if self.damage:
                named = [*itertools.islice(self.damage, 5), *["more"] * (len(self.damage) > 5)]
                remedy = "The command that made a part redoes it."
                file.attrs["damage"] = f"Missing or damaged: {', '.join(named)}. {remedy}"


def write_dataset(
    store: Store, manifest: Manifest, path: Path, within: range | None = None
) -> None:
    def write() -> None:
        with contextlib.ExitStack() as stack, _Patient(path, "w+") as target:
            earlier = _Earlier(store, stack)
            if within is None and earlier.places.keys() - {cell.name for cell in manifest.cells}:
                raise ValueError(f"{store.folder / DATASET} has cells that the manifest lacks")
            stack.callback(target.check)  # which also explains any error that followed from it
            _Writer(store, manifest, earlier, within).write(target)

    with futures.ThreadPoolExecutor(1) as thread:  # h5py would swallow an interrupt
        thread.submit(write).result()


def consolidate(store: Store) -> None:
    """Bring the store's netCDF file up to date with its parts. It loses nothing that it had."""
    with store.lock("dataset"), replacing(store.folder / DATASET) as scratch:
        manifest = store.manifest()
        assert manifest is not None
        write_dataset(store, manifest, scratch)
