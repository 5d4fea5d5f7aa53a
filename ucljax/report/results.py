"""A dataset reduced, cell by cell, to what the figures and statistics need."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ucljax.sweeps.describing.study import Axes
from ucljax.sweeps.storing.grid import AXES, slots
from ucljax.sweeps.summary import ROLLOUT_RANGE, TOTALS, Cell, Options, reduced

_REQUIRED = (*TOTALS, "plans", "smallest_gap", "level_samples")
_READ = (*_REQUIRED, *ROLLOUT_RANGE, "unconverged_plans", "overflow", "empty_sets", "covered")
_BYTES_AT_ONCE = 2**27


@dataclasses.dataclass
class Results:
    """The cells that have results, in the order in which the study gave them."""

    cells: list[Cell]
    unstarted: list[Options]
    epsilons: np.ndarray
    epsilon: float
    attributes: dict[str, Any]
    swept: list[str]
    model_options: list[str]
    fits: dict[Any, Any] = dataclasses.field(default_factory=dict)  # each is bootstrapped once

    def only(self, cells: Iterable[Cell]) -> "Results":
        """Some of the cells, labelled as in the whole study."""
        return dataclasses.replace(self, cells=list(dict.fromkeys(cells)))


def shared_seeds(cells: Sequence[Cell]) -> np.ndarray:
    """The seeds that all cells have."""
    return functools.reduce(np.intersect1d, (cell.seeds for cell in cells))


def varying(options: Sequence[Options]) -> list[str]:
    """The names whose values differ."""
    names = dict.fromkeys(name for own in options for name in own)
    return [name for name in names if len({own.get(name) for own in options}) > 1]


def groups(options: Sequence[Options], free: Iterable[str]) -> list[list[int]]:
    """The indices of `options`, grouped by the values of all names but the `free` ones."""
    found: dict[frozenset[Any], list[int]] = {}
    ignored = set(free)
    for index, own in enumerate(options):
        key = frozenset(item for item in own.items() if item[0] not in ignored)
        found.setdefault(key, []).append(index)
    return list(found.values())


def _cells(data: xr.Dataset) -> Iterator[tuple[Options, Cell | None]]:
    """Each planned or measured cell. Small ones are read together, and large ones lazily."""
    dims = [dim for dim in data["plans"].dims if dim not in AXES]
    variables = {n: data.variables[n].transpose(*dims, *AXES, missing_dims="ignore") for n in data}
    axes = {name: data.variables[name].values for name in AXES}
    # The places along the last dimension are read in blocks of this many.
    block = _BYTES_AT_ONCE * math.prod(data.sizes[dim] for dim in dims) // data.nbytes

    @functools.lru_cache(1)
    def read(*corner: int) -> dict[Any, np.ndarray]:
        window = (*corner[:-1], slice(corner[-1], corner[-1] + block))
        return {name: variable[window].values for name, variable in variables.items()}

    found = list(slots(data))
    cells = {}
    for place, options, entry in sorted(found, key=lambda slot: slot[0]):
        if place and block:
            shift = place[-1] % block
            own = {k: v[shift] for k, v in read(*place[:-1], place[-1] - shift).items()}
        else:
            own = {name: variable[place] for name, variable in variables.items()}
        cells[place] = reduced(axes | own, options, entry)
    return ((options, cells[place]) for place, options, entry in found if cells[place] or entry)


def _model_options(cells: list[Cell], swept: list[str], recorded: dict[str, str]) -> list[str]:
    """The swept options that shape the model. In format 1, a user's own is told by its gaps."""
    kinds = recorded | {name: field.title for name, field in Axes.model_fields.items()}
    agent_side = [name for name in swept if kinds.get(name, "model") != "model"]

    def leaves_models_alone(name: str) -> bool:
        alike = [
            [cells[i] for i in g] for g in groups([c.options for c in cells], [name, *agent_side])
        ]
        tests = [group for group in alike if name in varying([cell.options for cell in group])]
        gaps = ([c.by_seed("smallest_gap", shared_seeds(g)) for c in g] for g in tests)
        return bool(tests) and all(np.allclose(g, g[0], rtol=1e-6, atol=0) for g in gaps)

    return [n for n in swept if n not in agent_side and (n in kinds or not leaves_models_alone(n))]


def _column(cells: list[Cell], epsilons: np.ndarray, epsilon: float | None) -> int:
    """The index of `epsilon`; by default of the smallest ε at which a fit is possible."""
    if epsilon is None:
        lasts = [cell.curves["mistakes"].at(-1) for cell in cells]
        positive = np.array([last.value > 0 for last in lasts])
        usable = (positive & [last.settled for last in lasts]).sum(axis=0) >= min(2, len(cells))
        # At an ε so large that most counts are zero, the few others are flukes.
        return int(np.lexsort((epsilons, ~usable | (positive.mean(axis=0) < 0.5)))[0])
    distances = np.abs(epsilons - epsilon)
    if not distances.min() <= 0.005 * epsilons[distances.argmin()]:  # labels have three digits
        listed = ", ".join(f"{value:g}" for value in epsilons)
        raise ValueError(f"epsilon {epsilon:g} was not measured; these results have {listed}")
    return int(distances.argmin())


def results_of(data: xr.Dataset | Results, epsilon: float | None = None) -> Results:
    """Reduce a dataset from `load` or `sweep`, or a selection of one."""
    if isinstance(data, Results):
        return data
    for name in _REQUIRED:
        if name not in data:
            raise ValueError(f"the dataset has no variable {name!r}")
    for name in AXES:
        if name not in data.dims:
            raise ValueError(f"the dataset has no dimension {name!r}; select from it with a list")
    manifest = json.loads(data.attrs.get("study", "{}"))
    found = list(_cells(data[[name for name in data.data_vars if name in _READ]]))
    cells, unstarted = [cell for _, cell in found if cell], [own for own, cell in found if not cell]
    if not cells:
        raise ValueError("no run has reached a checkpoint yet, so there is nothing to report")
    epsilons = data["epsilon"].values
    column = _column(cells, epsilons, epsilon)
    for cell in cells:
        cell.column = column
    swept = varying([cell.options for cell in cells] + unstarted)
    return Results(
        cells=cells,
        unstarted=unstarted,
        epsilons=epsilons,
        epsilon=float(epsilons[column]),
        attributes={**manifest.get("settings", {}), **data.attrs},
        swept=swept,
        model_options=_model_options(cells, swept, manifest.get("kinds", {})),
    )
