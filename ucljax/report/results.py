"""A dataset reduced, cell by cell, to what the figures and statistics need."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ucljax.report.intervals import MISSING, Estimate, mean_of, quantile_of, share_of
from ucljax.sweeps.settling import settled

Options = dict[str, Any]

TOTALS = ("mistakes", "suboptimal", "regret")
ROLLOUT_RANGE = ("mistakes_low", "mistakes_high")
FAULTS = ("unconverged_plans", "overflow", "empty_sets")

_AXES = ("seed", "round", "epsilon", "level")
_REQUIRED = (*TOTALS, "plans", "smallest_gap", "level_samples")
_READ = (*_REQUIRED, *ROLLOUT_RANGE, *FAULTS, "covered")
_DEFAULT_DELTA = 0.05  # for an agent that has none
_SEEDS_AT_ONCE = 4096
_BYTES_AT_ONCE = 2**27


@dataclasses.dataclass(eq=False)
class Cell:
    """The seeds of one cell that reached its last measured round."""

    options: Options
    seeds: np.ndarray
    rounds: np.ndarray
    planned_seeds: int
    planned_rounds: int
    broken_seeds: int  # any one makes all of `finals` and `curves` NaN
    gaps: np.ndarray  # each seed's smallest gap
    finals: dict[str, np.ndarray]  # by seed, at the last round
    curves: dict[str, Estimate]  # means by round
    quantile: Estimate  # of mistakes, by ε
    level_samples: Estimate
    column: int = 0  # of the chosen ε

    @property
    def delta(self) -> float:
        """δ."""
        return _delta(self.options)

    @functools.cached_property
    def gap(self) -> float:
        """The mean smallest gap."""
        return float(self.gaps.mean())

    @functools.cached_property
    def coverage(self) -> Estimate:
        """The share of seeds that kept coverage."""
        covered = self.finals.get("covered", np.array(math.nan))
        return MISSING if np.isnan(covered).any() else share_of(int(covered.sum()), len(covered))

    @property
    def lost_coverage(self) -> bool:
        """Whether fewer seeds kept coverage than the theorem assumes."""
        return bool(self.coverage.value < 1 - self.delta - 1e-12)

    def curve(self, quantity: str) -> Estimate:
        """A mean by round, at the chosen ε."""
        curve = self.curves[quantity]
        return curve.at(np.s_[:, self.column]) if curve.value.ndim > 1 else curve

    def mean(self, quantity: str) -> Estimate:
        """A total at the last round and the chosen ε, or the coverage."""
        return self.coverage if quantity == "coverage" else self.curve(quantity).at(-1)

    def by_seed(self, quantity: str, seeds: np.ndarray) -> np.ndarray:
        """A total at the last round and the chosen ε, or the smallest gap, for some seeds."""
        values = self.gaps if quantity == "smallest_gap" else self.finals[quantity]
        rows = np.searchsorted(self.seeds, seeds)
        return values[rows, self.column] if values.ndim > 1 else values[rows]

    def unfit(self, quantity: str) -> str | None:
        """Why a total must stay out of fits, if it must."""
        if self.broken_seeds:
            return "broken seeds"
        mean = self.mean(quantity)
        return "not settled" if not mean.settled else "zero" if mean.value == 0 else None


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


def _delta(options: Options) -> float:
    return float(options.get("delta", _DEFAULT_DELTA))


def _identity(options: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    """Options in a form that is the same in the manifest and in the coordinates."""

    def text(value: Any) -> str:
        with contextlib.suppress(ValueError):
            return str(float(value))
        return str(value)

    return frozenset((name, text(value)) for name, value in options.items())


def _mean(variable: xr.Variable, rows: np.ndarray, columns: Any) -> Estimate:
    """The mean over the seeds marked in `rows`, read a block at a time."""
    total, squares = np.zeros(()), np.zeros(())
    for first in range(0, len(rows), _SEEDS_AT_ONCE):
        block = slice(first, first + _SEEDS_AT_ONCE)
        values = np.asarray(variable[block].values, float)[rows[block]]
        total, squares = (
            total + values.sum(0),
            squares + np.einsum("s...,s...->...", values, values),
        )
    return mean_of(total[columns], squares[columns], int(rows.sum()))


def _cells(data: xr.Dataset) -> Iterator[tuple[Options, dict[Any, xr.Variable]]]:
    """Each cell's options and variables. Small cells are read together, and large ones lazily."""
    shape = {dim: data.sizes[dim] for dim in data["plans"].dims if dim not in _AXES}
    if data.nbytes <= _BYTES_AT_ONCE:
        data = data.compute()
    elif dim := next((dim for dim, size in shape.items() if size > 1), None):
        for half in (slice(shape[dim] // 2), slice(shape[dim] // 2, None)):
            yield from _cells(data.isel({dim: half}))
        return
    labels = {
        str(name): data.variables[name].set_dims(shape).values
        for name in data.coords
        if name not in (*_AXES, "cell")
    }
    ordered = {
        name: data.variables[name].transpose(*shape, *_AXES, missing_dims="ignore")
        for name in data.data_vars
    }
    axes = {name: data.variables[name] for name in _AXES}
    for index in np.ndindex(*shape.values()):
        given = {name: np.asarray(values[index]).item() for name, values in labels.items()}
        options = {name: v for name, v in given.items() if v == v and v != ""}  # not left unset
        yield options, axes | {name: variable[index] for name, variable in ordered.items()}


def _reduce(
    data: Mapping[str, xr.Variable], options: Options, plan: Mapping[str, Any] | None
) -> Cell | None:
    seeds, rounds = data["seed"].values, data["round"].values
    measured = ~np.isnan(data["plans"].values)
    if not measured.any():
        return None
    rows = measured[:, np.flatnonzero(measured.any(axis=0))[-1]]
    columns = np.flatnonzero(measured[rows].all(axis=0))
    ordered = np.flatnonzero(rows)[np.argsort(seeds[rows])]
    # For each round, the last one that is a decade or more before it; -1 if there is none.
    before = np.searchsorted(10 * rounds[columns], rounds[columns], side="right") - 1

    def at(name: str, column: int) -> np.ndarray:
        return np.asarray(data[name][:, column].values, float)[ordered]

    broken = int((~np.isfinite(at("regret", columns[-1]))).sum())
    void = math.nan if broken else 1.0
    present = [name for name in (*TOTALS, *ROLLOUT_RANGE) if name in data]
    finals = {n: at(n, columns[-1]) * void for n in (*TOTALS, "covered", *FAULTS) if n in data}

    curves = {}
    for name in present:
        with np.errstate(invalid="ignore"):
            value, low, high = (x * void for x in _mean(data[name], rows, columns)[:3])
        earlier = value[before]
        earlier[before < 0] = math.nan
        curves[name] = Estimate(value, low, high, settled(value, earlier))

    quantile = quantile_of(finals["mistakes"], _delta(options))
    earlier = quantile_of(at("mistakes", columns[before[-1]]), _delta(options)).value
    steady = settled(quantile.value, earlier) & curves["mistakes"].settled[-1]
    wanted = sum((seeds >= a) & (seeds < b) for a, b, _ in plan["spans"]) if plan else rows
    return Cell(
        options=options,
        seeds=seeds[ordered],
        rounds=rounds[columns],
        planned_seeds=int(np.sum(wanted)),
        planned_rounds=int(min(plan["rounds"], rounds[-1]) if plan else rounds[columns[-1]]),
        broken_seeds=broken,
        gaps=data["smallest_gap"].values[ordered],
        finals=finals,
        curves=curves,
        quantile=quantile._replace(settled=steady),
        level_samples=_mean(data["level_samples"], rows, ...),
    )


def _model_options(cells: list[Cell], swept: list[str]) -> list[str]:
    """The swept options that shape the model. A user's own is told by what it does to the gaps."""
    from ucljax.sweeps.study import Axes

    kinds = {name: field.title for name, field in Axes.model_fields.items()}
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
    for name in _AXES:
        if name not in data.dims:
            raise ValueError(f"the dataset has no dimension {name!r}; select from it with a list")
    manifest = json.loads(data.attrs.get("study", "{}"))
    plans = {_identity(plan["options"]): plan for plan in manifest.get("cells", [])}

    found, unstarted = {}, []
    needed = [name for name in data.data_vars if name in _READ]
    for options, variables in _cells(data[needed]):
        plan = plans.get(identity := _identity(options))
        options = plan["options"] if plan else options
        if cell := _reduce(variables, options, plan):
            found[identity] = cell
        elif plan:
            unstarted.append(options)
    if not found:
        raise ValueError("no run has reached a checkpoint yet, so there is nothing to report")

    cells = [found[identity] for identity in plans | found if identity in found]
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
        model_options=_model_options(cells, swept),
    )
