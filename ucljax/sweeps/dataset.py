"""A store as one netCDF file with labelled dimensions, written a block of seeds at a time."""

import atexit
import contextlib
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import xarray as xr

from ucljax.simulation.ladder import checkpoints
from ucljax.sweeps.store import DATASET, FORMAT_VERSION, Manifest, Store, StoredCell, replacing
from ucljax.sweeps.variables import REAL, ROLLOUT_VARIABLES, TIGHTENING_VARIABLES, VARIABLES

_BLOCK_BYTES = 2**23
_EAGER_BYTES = 2**28  # a larger dataset is read from disk on demand


def _labels(values: list[Any]) -> np.ndarray:
    """Option values as one array. None, an option left to its default, becomes NaN or ''."""
    if any(isinstance(value, str) for value in values):
        return np.array(["" if value is None else str(value) for value in values], object)
    return np.array([math.nan if value is None else value for value in values])


def _grid(
    manifest: Manifest,
) -> tuple[dict[str, tuple[tuple[str, ...], np.ndarray]], list[str], list[tuple[int, ...]]]:
    """The coordinates of the options, the dimensions they span, and each cell's position."""
    names = dict.fromkeys(name for cell in manifest.cells for name in cell.options)
    columns = {name: [cell.options.get(name) for cell in manifest.cells] for name in names}
    axes = {name: list(dict.fromkeys(values)) for name, values in columns.items()}
    swept = [name for name, values in axes.items() if len(values) > 1]
    coordinates = {
        name: ((), _labels(axes[name]).reshape(())) for name in names if name not in swept
    }
    if manifest.listed:
        listed: dict[str, Any] = {name: (("cell",), _labels(columns[name])) for name in swept}
        listed["cell"] = (("cell",), np.arange(len(manifest.cells)))
        return coordinates | listed, ["cell"], [(i,) for i in range(len(manifest.cells))]
    for name in swept:
        if not any(isinstance(value, str) or value is None for value in axes[name]):
            axes[name].sort()
    positions = [
        tuple(axes[name].index(cell.options.get(name)) for name in swept) for cell in manifest.cells
    ]
    return coordinates | {name: ((name,), _labels(axes[name])) for name in swept}, swept, positions


def _variables(manifest: Manifest) -> dict[str, Any]:
    tightened = any(cell.options["planner"] != "closed-form" for cell in manifest.cells)
    probed = manifest.settings["gap"] == "rollout"
    return (
        VARIABLES
        | (TIGHTENING_VARIABLES if tightened else {})
        | (ROLLOUT_VARIABLES if probed else {})
    )


def _blocks(
    store: Store,
    cell: StoredCell,
    within: range | None,
    variables: dict[str, Any],
    sizes: dict[str, int],
    rounds: list[int],
    rows: int,
) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    """The first seed and the variables of runs of consecutive seeds. Missing values are NaN."""
    first, end = 0, 0
    pieces: list[dict[str, np.ndarray]] = []
    for seeds, _ in [*cell.chunks(within), (range(-1, -1), 0)]:
        wanted = (
            range(max(seeds.start, within.start), min(seeds.stop, within.stop)) if within else seeds
        )
        if pieces and (not wanted or wanted.start != end or end - first >= rows):
            yield (
                first,
                {name: np.concatenate([piece[name] for piece in pieces]) for name in variables},
            )
            pieces = []
        if not wanted:
            return
        piece = {
            name: np.full((len(seeds), *(sizes[d] for d in dims)), np.nan)
            for name, (dims, _) in variables.items()
        }
        measured = store.read_part(cell.name, seeds).measured
        for column, round_ in enumerate(rounds):
            for name, values in measured.get(round_, {}).items():
                if name not in variables:
                    continue
                if "round" in variables[name][0]:
                    piece[name][:, column] = values
                elif name == "smallest_gap":
                    piece[name][:] = values
                elif round_ == cell.rounds:
                    piece[name][:] = 0
                    piece[name][:, : values.shape[1]] = values[:, : sizes["level"]]
        first, end = first if pieces else wanted.start, wanted.stop
        rows_wanted = slice(wanted.start - seeds.start, wanted.stop - seeds.start)
        pieces.append({name: values[rows_wanted] for name, values in piece.items()})


def write_dataset(
    store: Store, manifest: Manifest, path: Path, within: range | None = None
) -> None:
    """Write the cells of `manifest`, optionally only the seeds `within` a range, as netCDF."""
    coordinates, dims, positions = _grid(manifest)
    spans = {(first, end) for cell in manifest.cells for first, end, _ in cell.spans}
    seeds = (
        np.array(within)
        if within
        else np.unique(np.concatenate([np.arange(*span) for span in spans]))
    )
    rounds = sorted({round_ for cell in manifest.cells for round_ in checkpoints(cell.rounds)})
    levels = max(int(cell.options.get("levels", 40)) for cell in manifest.cells)
    axes = {
        "seed": seeds,
        "round": rounds,
        "epsilon": manifest.settings["epsilon"],
        "level": np.arange(levels) + 1,
    }
    coordinates |= {name: ((name,), np.asarray(values)) for name, values in axes.items()}
    sizes = {name: len(coordinates[name][1]) for name in [*dims, *axes]}
    variables = _variables(manifest)
    rows = max(1, _BLOCK_BYTES // (8 * sizes["round"] * (sizes["epsilon"] + len(variables))))

    attributes = {
        "format_version": FORMAT_VERSION,
        "study": manifest.model_dump_json(),
        "digest": store.digest(manifest),
        **{name: str(manifest.settings[name]) for name in ("family", "gap", "dtype")},
        **{
            label: ", ".join(
                dict.fromkeys(environment[name] for environment in manifest.environments)
            )
            for name, label in [
                ("ucljax", "ucljax_version"),
                ("jax", "jax_version"),
                ("device", "device"),
            ]
        },
    }
    xr.Dataset(coords=coordinates, attrs=attributes).to_netcdf(path, engine="h5netcdf")
    with h5netcdf.File(path, "a") as file:
        for name, (own, description) in variables.items():
            variable = file.create_variable(
                name,
                (*dims, "seed", *own),
                np.float64 if name in REAL else np.int64,
                fillvalue=np.nan if name in REAL else -1,
                chunks=(*[1] * len(dims), min(256, len(seeds)), *(sizes[d] for d in own)),
                compression="gzip",
                compression_opts=1,
                shuffle=True,
                fletcher32=True,
            )
            variable.attrs["long_name"] = description
    with h5py.File(path, "a") as file:
        for cell, position in zip(manifest.cells, positions, strict=True):
            for first, block in _blocks(store, cell, within, variables, sizes, rounds, rows):
                row = int(np.searchsorted(seeds, first))
                for name, values in block.items():
                    encoded = (
                        values if name in REAL else np.nan_to_num(values, nan=-1).astype(np.int64)
                    )
                    file[name][(*position, slice(row, row + len(values)))] = encoded


def consolidate(store: Store) -> None:
    """Bring the store's netCDF file up to date with its parts."""
    with store.lock("dataset"), replacing(store.folder / DATASET) as scratch:
        manifest = store.manifest()
        assert manifest is not None
        write_dataset(store, manifest, scratch)


def _open(path: Path) -> xr.Dataset:
    data = xr.open_dataset(path, engine="h5netcdf")
    if data.attrs.get("format_version", math.inf) > FORMAT_VERSION:
        data.close()
        raise ValueError(f"{path} was not written by ucljax, or by a newer release than this one")
    if data.nbytes <= _EAGER_BYTES:
        data.load().close()
    return data


def view(store: Store, manifest: Manifest, within: range | None = None) -> xr.Dataset:
    """The dataset of any cells of a store, built from its parts without writing to it."""
    scratch = tempfile.TemporaryDirectory(prefix="ucljax-")
    path = Path(scratch.name) / DATASET
    write_dataset(store, manifest, path, within)
    data = _open(path)
    if data.nbytes <= _EAGER_BYTES:
        scratch.cleanup()
    else:  # arrays taken from the dataset read the file for as long as the process lives
        atexit.register(scratch.cleanup)
    return data


def load(path: str | Path) -> xr.Dataset:
    """Open a store, finished or not, or its netCDF file alone. Runs that are missing are NaN."""
    store = Store(Path(path))
    if store.folder.is_file():
        try:
            return _open(store.folder)
        except OSError as error:
            raise ValueError(f"{path} is not a netCDF file of results: {error}") from None
    manifest = store.manifest()
    if manifest is None:
        raise ValueError(f"{path} holds no ucljax results")
    with contextlib.suppress(OSError, KeyError, RuntimeError):
        data = _open(store.folder / DATASET)
        if not (store.folder / "parts").exists() or data.attrs["digest"] == store.digest(manifest):
            return data
        data.close()
    return view(store, manifest)
