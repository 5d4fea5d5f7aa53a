"""Where cells lie in a dataset: from a manifest to coordinates, and back."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ucljax.sweeps.describing.study import Options
from ucljax.sweeps.storing.manifest import Manifest, StoredCell

if TYPE_CHECKING:
    import xarray as xr

AXES = ("seed", "round", "epsilon", "level")
_SLOTS_PER_CELL, _FEW_SLOTS = 4, 64  # an emptier and larger grid becomes a list of cells

Place = tuple[int, ...]


def _labels(values: list[Any]) -> np.ndarray:
    """Option values as one array. None, an option left to its default, becomes NaN or ''."""
    if any(isinstance(value, str) for value in values):
        return np.array(["" if value is None else str(value) for value in values], object)
    return np.array([math.nan if value is None else value for value in values])


def arrange(
    manifest: Manifest, listed: bool | None = None
) -> tuple[dict[str, Any], list[str], list[tuple[StoredCell, Place]]]:
    """The coordinates of the options, the dimensions that they span, and each cell's place."""
    cells = [cell for cell in manifest.cells for _ in range(1 + len(cell.also))]
    labels = [options for cell in manifest.cells for options in (cell.options, *cell.also)]
    columns = {
        name: [own.get(name) for own in labels] for name in {k: 0 for o in labels for k in o}
    }
    axes = {name: list(dict.fromkeys(values)) for name, values in columns.items()}
    swept = {name: values for name, values in axes.items() if len(values) > 1}
    fixed = {name: ((), _labels(axes[name]).reshape(())) for name in axes if name not in swept}
    sparse = math.prod(map(len, swept.values())) > max(_SLOTS_PER_CELL * len(cells), _FEW_SLOTS)
    if manifest.listed or sparse if listed is None else listed:
        rows = {name: ("cell", _labels(columns[name])) for name in swept}
        places = [(cell, (row,)) for row, cell in enumerate(cells)]
        return fixed | rows | {"cell": ("cell", np.arange(len(cells)))}, ["cell"], list(places)
    for values in swept.values():
        if not any(isinstance(value, str) or value is None for value in values):
            values.sort()
    indices = {name: {value: i for i, value in enumerate(values)} for name, values in swept.items()}
    grid = (tuple(indices[name][own.get(name)] for name in swept) for own in labels)
    coordinates = fixed | {name: (name, _labels(values)) for name, values in swept.items()}
    return coordinates, list(swept), list(zip(cells, grid, strict=True))


def _identity(options: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    """Options in a form that is the same in the manifest and in the coordinates."""

    def text(value: Any) -> str:
        with contextlib.suppress(ValueError):
            return str(float(value))
        return str(value)

    return frozenset((name, text(value)) for name, value in options.items())


def slots(data: "xr.Dataset") -> Iterator[tuple[Place, Options, StoredCell | None]]:
    """The place, options and entry of each slot of a dataset or selection, in the study's order."""
    entries: dict[Any, tuple[Options, StoredCell | None]] = {}
    for entry in json.loads(data.attrs.get("study", "{}")).get("cells", []):
        for options in (entry["options"], *entry.get("also", [])):
            entries.setdefault(_identity(options), (options, StoredCell.model_construct(**entry)))
    shape = {dim: data.sizes[dim] for dim in data["plans"].dims if dim not in AXES}
    names = (name for name in data.coords if name not in (*AXES, "cell"))
    labels = {str(name): data.variables[name].set_dims(shape).values for name in names}
    found = {}
    for place in np.ndindex(*shape.values()):
        given = {name: np.asarray(values[place]).item() for name, values in labels.items()}
        options = {name: v for name, v in given.items() if v == v and v != ""}  # not left unset
        found[_identity(options)] = place, options
    for identity in entries | found:
        if identity in found:
            place, options = found[identity]
            options, entry = entries.get(identity, (options, None))
            yield place, options, entry


def last_column(measured: np.ndarray, rounds: np.ndarray, entry: StoredCell | None) -> int | None:
    """Where a cell is read: at its longest finished command, or else as far as any seed came."""
    reached = np.flatnonzero(measured.any(axis=0))
    finished = reached[rounds[reached] <= entry.last_round] if entry else reached
    return max(finished if len(finished) else reached, default=None)
