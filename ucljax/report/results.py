"""A dataset reduced, cell by cell, to what the figures and statistics need."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ucljax.sweeps.describing.study import Axes
from ucljax.sweeps.intervals import LEAST_BOOTSTRAP_SEEDS
from ucljax.sweeps.measurements import MEASUREMENTS
from ucljax.sweeps.storing.grid import AXES, slots
from ucljax.sweeps.summary import TOTALS, Cell, Options, reduced

COUNTS = ("n_epsilon", "mistakes")
NEAR_ZERO = 10  # rounds a seed: a smaller count is set by its first few rounds, and by no law

_REQUIRED = (*TOTALS, "plans", "smallest_gap", "level_samples")
_READ = MEASUREMENTS.keys() - {"ok", "active_levels", "sweeps", "regret_error"}
_BYTES_AT_ONCE = 2**27


@dataclasses.dataclass
class Results:
    """The cells that have results, in the order in which the study gave them."""

    cells: list[Cell]
    unstarted: list[Options]
    epsilons: np.ndarray
    epsilon: float
    count: str  # the quantity that stands for mistakes
    names: dict[str, str]  # of the quantities that all cells have
    attributes: dict[str, Any]
    swept: list[str]
    model_options: list[str]
    fits: dict[Any, Any] = dataclasses.field(default_factory=dict)  # each is bootstrapped once

    @property
    def agent_options(self) -> list[str]:
        """The swept options that leave the model alone."""
        return [name for name in self.swept if name not in self.model_options]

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


def groups[Item: Any](items: Iterable[Item], free: Iterable[str]) -> list[list[Item]]:
    """Cells or lines, grouped by the values of all their options but the `free` ones."""
    found: dict[frozenset[Any], list[Item]] = {}
    ignored = set(free)
    for item in items:
        key = frozenset(pair for pair in item.options.items() if pair[0] not in ignored)
        found.setdefault(key, []).append(item)
    return list(found.values())


def unfit(cell: Cell, quantity: str) -> str | None:
    """Why a total must stay out of fits, if it must."""
    mean = cell.mean(quantity)
    faint = mean.value < NEAR_ZERO or (mean.low <= 0 and len(cell.seeds) >= LEAST_BOOTSTRAP_SEEDS)
    vague = quantity == "n_epsilon" and not cell.broken_seeds and not cell.resolved[cell.column]
    return cell.unfit(quantity) or ("near zero" if faint else "too few probes" if vague else None)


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

    found, agent_names = list(slots(data)), json.loads(data.attrs.get("agent_names", "{}"))
    cells = {}
    for place, options, entry in sorted(found, key=lambda slot: slot[0]):
        if options.get("agent") in agent_names:
            options["agent"] = agent_names[options["agent"]]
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
        alike = groups(cells, [name, *agent_side])
        tests = [group for group in alike if name in varying([cell.options for cell in group])]
        gaps = ([c.by_seed("smallest_gap", shared_seeds(g)) for c in g] for g in tests)
        return bool(tests) and all(np.allclose(g, g[0], rtol=1e-6, atol=0) for g in gaps)

    return [n for n in swept if n not in agent_side and (n in kinds or not leaves_models_alone(n))]


def _merit(cells: list[Cell], count: str, column: int, epsilon: float) -> tuple[float, ...]:
    """How well an ε shows a law: by the cells that can be fitted, first those with wider gaps."""
    for cell in cells:
        cell.column = column
    # At an ε so large that most counts are zero, the few others are flukes.
    flukes = 2 * sum(cell.mean(count).value == 0 for cell in cells) > len(cells)
    gaps = np.array([cell.gap for cell in cells if not flukes and not unfit(cell, count)])
    sizes = (int(np.sum(gaps > epsilon)), len(gaps))
    return *(size if size >= min(2, len(cells)) else 0 for size in sizes), -epsilon


def _column(cells: list[Cell], count: str, epsilons: np.ndarray, epsilon: float | None) -> int:
    """The index of `epsilon`, or of the best one."""
    if epsilon is None:
        return max(range(len(epsilons)), key=lambda i: _merit(cells, count, i, epsilons[i]))
    distances = np.abs(epsilons - epsilon)
    if not distances.min() <= 0.005 * epsilons[distances.argmin()]:  # labels have three digits
        listed = ", ".join(f"{value:g}" for value in epsilons)
        raise ValueError(f"epsilon {epsilon:g} was not measured; these results have {listed}")
    return int(distances.argmin())


def renamed(data: xr.Dataset, agents: Mapping[str, str]) -> xr.Dataset:
    """The dataset, with other names for some of its agents in every figure and table.

    Example:
        >>> import ucljax
        >>> data = ucljax.sweep("hard", d=[2, 3], seeds=4, rounds=100, progress=False)
        >>> ucljax.report.renamed(data, {"upac-uclk": "UPAC-UCLK"}).attrs["agent_names"]
        '{"upac-uclk": "UPAC-UCLK"}'
    """
    names = {name: name for name in np.unique(data["agent"]).tolist()}
    for name in agents.keys() - names.keys():
        raise ValueError(f"there is no agent {name!r} to rename; choose from {', '.join(names)}")
    names |= json.loads(data.attrs.get("agent_names", "{}")) | dict(agents)
    if len({*names.values()} - {""}) < len(names):
        raise ValueError("each agent needs a name of its own")
    return data.assign_attrs(agent_names=json.dumps(names))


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
    rollouts = data.attrs.get("gap") == "rollout"
    probed = all(cell.broken_seeds or cell.probed_seeds == len(cell.seeds) for cell in cells)
    count = "n_epsilon" if probed and not rollouts and "n_epsilon" in data else "mistakes"
    names = {count: "N_ε"} | {"mistakes": "N_ε" if rollouts else "policy count"}
    names["suboptimal"] = "suboptimal rounds"
    names["regret"] = "regret (estimated)" if rollouts else "regret"
    column = _column(cells, count, epsilons, epsilon)
    for cell in cells:
        cell.column = column
    swept = varying([cell.options for cell in cells] + unstarted)
    return Results(
        cells=cells,
        unstarted=unstarted,
        epsilons=epsilons,
        epsilon=float(epsilons[column]),
        count=count,
        names=names,
        attributes={**manifest.get("settings", {}), **data.attrs},
        swept=swept,
        model_options=_model_options(cells, swept, manifest.get("kinds", {})),
    )
