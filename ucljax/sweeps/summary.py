"""One cell's results over seeds. The terminal, the JSON and the page all read them from here."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ucljax.sweeps.intervals import MISSING, Estimate, mean_of, quantile_of, share_of
from ucljax.sweeps.measurements import MEASUREMENTS
from ucljax.sweeps.storing.grid import last_column
from ucljax.sweeps.storing.manifest import StoredCell

Options = dict[str, Any]

TOTALS = ("mistakes", "suboptimal", "regret")
ROLLOUT_RANGE = ("mistakes_low", "mistakes_high")

_LEVELS = "level_samples"
_DEFAULT_DELTA = 0.05  # for an agent that has none
_SETTLED_GROWTH = 0.01
_UNDECIDED_SHARE = 0.1
_SEEDS_AT_ONCE = 4096


def settled(final: np.ndarray, decade_before: np.ndarray) -> np.ndarray:
    """Whether the last decade of rounds added under 1% to a mean count."""
    return (final == decade_before) | (final < (1 + _SETTLED_GROWTH) * decade_before)


@dataclasses.dataclass(eq=False)
class Cell:
    """The seeds of one cell that reached its last measured round."""

    options: Options
    seeds: np.ndarray
    rounds: np.ndarray
    planned_seeds: int
    planned_rounds: int
    epsilons: np.ndarray
    broken_seeds: int  # any one voids every mean
    finals: dict[str, np.ndarray]  # each measurement by seed, at the last round
    earlier_mistakes: np.ndarray  # by seed, a decade before
    sums: dict[str, np.ndarray]  # over seeds, of a variable and of its square, by round or level
    column: int = 0  # of the chosen ε

    @property
    def delta(self) -> float:
        """δ."""
        return float(self.options.get("delta", _DEFAULT_DELTA))

    @property
    def gaps(self) -> np.ndarray:
        """Each seed's smallest gap."""
        return self.finals["smallest_gap"]

    def _sound(self, name: str) -> np.ndarray:
        return self.finals.get(name, self.gaps * math.nan) * (math.nan if self.broken_seeds else 1)

    def average(self, name: str) -> np.ndarray:
        """A measurement's mean at the last round."""
        return self._sound(name).mean(axis=0)

    def error(self, name: str) -> np.ndarray:
        """The standard error of that mean."""
        return self._sound(name).std(axis=0) / (math.sqrt(len(self.seeds) - 1) or math.nan)

    def settled(self, name: str) -> np.ndarray:
        """Whether a total has settled, by round."""
        totals, before = self.sums[name][0], _decade_before(self.rounds)
        earlier = totals[before]
        earlier[before < 0] = math.nan
        return settled(totals, earlier)

    @functools.cached_property
    def curves(self) -> dict[str, Estimate]:
        """Means by round."""
        means = {name: mean_of(self.sums[name], len(self.seeds)) for name in self.sums}
        return {k: v._replace(settled=k == _LEVELS or self.settled(k)) for k, v in means.items()}

    @property
    def level_samples(self) -> Estimate:
        """Means by level."""
        return self.curves[_LEVELS]

    def count(self, name: str) -> int:
        """A count's sum over seeds."""
        return int(np.nansum(self.finals.get(name, 0)))

    @property
    def faults(self) -> list[str]:
        """What keeps the results from being ordinary ones."""
        low, high = map(self.average, ROLLOUT_RANGE)
        noisy = self.epsilons[high - low > _UNDECIDED_SHARE * self.average("mistakes")]
        unfinished = len(self.seeds) < self.planned_seeds or self.rounds[-1] < self.planned_rounds
        found = {
            "Unfinished: some seeds or rounds are missing": unfinished,
            "Broken seeds met a NaN or an infinity, so there are no means": self.broken_seeds,
            "Some plans did not converge; raise --tol": self.count("unconverged_plans"),
            "Samples overflowed the stack of levels; raise --levels": self.count("overflow"),
            f"At epsilon = {', '.join(f'{e:.3g}' for e in noisy)}, rollout noise leaves over "
            f"{_UNDECIDED_SHARE:.0%} of the count undecided; raise --rollout-forks": len(noisy),
        }
        return [fault for fault, present in found.items() if present]

    @functools.cached_property
    def quantile(self) -> Estimate:
        """The 1−δ quantile of mistakes, by ε."""
        now, before = (
            quantile_of(x, self.delta) for x in (self._sound("mistakes"), self.earlier_mistakes)
        )
        steady = settled(now.value, before.value) & self.settled("mistakes")[-1]
        return now._replace(settled=steady)

    @functools.cached_property
    def gap(self) -> float:
        """The mean smallest gap."""
        return float(self.gaps.mean())

    @functools.cached_property
    def coverage(self) -> Estimate:
        """The share of seeds that kept coverage."""
        covered = self._sound("covered")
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
        values, rows = self.finals[quantity], np.searchsorted(self.seeds, seeds)
        return values[rows, self.column] if values.ndim > 1 else values[rows]

    def unfit(self, quantity: str) -> str | None:
        """Why a total must stay out of fits, if it must."""
        if self.broken_seeds:
            return "broken seeds"
        mean = self.mean(quantity)
        return "not settled" if not mean.settled else "zero" if mean.value == 0 else None


def _decade_before(rounds: np.ndarray) -> np.ndarray:
    """For each round, the index of the last that is a decade or more before it; else -1."""
    return np.searchsorted(10 * rounds, rounds, side="right") - 1


def _sums(variable: Any, rows: np.ndarray) -> np.ndarray:
    """Of the values and their squares, over the seeds marked in `rows`, a block at a time."""
    sums = np.zeros((2, *variable.shape[1:]))
    for first in range(0, len(rows), _SEEDS_AT_ONCE):
        block = slice(first, first + _SEEDS_AT_ONCE)
        values = np.asarray(variable[block], float)[rows[block]]
        sums += values.sum(0), np.einsum("s...,s...->...", values, values)
    return sums


def reduced(data: Mapping[str, Any], options: Options, entry: StoredCell | None) -> Cell | None:
    """The summary of a cell's variables, which may be read lazily; None if nothing is measured."""
    seeds, rounds, epsilons = (np.asarray(data[name]) for name in ("seed", "round", "epsilon"))
    measured = ~np.isnan(np.asarray(data["plans"]))
    if (last := last_column(measured, rounds, entry)) is None:
        return None
    rows = measured[:, last]
    columns = np.flatnonzero(measured[rows, : last + 1].all(axis=0))
    ordered = np.flatnonzero(rows)[np.argsort(seeds[rows])]

    def at(name: str, column: int) -> np.ndarray:
        values = data[name][:, column] if MEASUREMENTS[name].dims else data[name]
        return np.asarray(values, float)[ordered]

    finals = {
        n: at(n, last) for n, m in MEASUREMENTS.items() if n in data and "level" not in m.dims
    }
    broken = int((~np.isfinite(finals["regret"])).sum())
    totals = filter(finals.__contains__, (*TOTALS, *ROLLOUT_RANGE))
    sums = {n: _sums(data[n], rows)[:, columns] * (math.nan if broken else 1) for n in totals}
    sums |= {_LEVELS: _sums(data[_LEVELS], rows)} if _LEVELS in data else {}
    wanted = sum((seeds >= a) & (seeds < b) for a, b, _ in entry.spans) if entry else rows
    return Cell(
        options=options,
        seeds=seeds[ordered],
        rounds=rounds[columns],
        planned_seeds=int(np.sum(wanted)),
        planned_rounds=int(min(entry.rounds, rounds[-1]) if entry else rounds[last]),
        epsilons=epsilons,
        broken_seeds=broken,
        finals=finals,
        earlier_mistakes=at("mistakes", columns[_decade_before(rounds[columns])[-1]]),
        sums=sums,
    )
