"""One cell's results over seeds. The terminal, the JSON and the page all read them from here."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ucljax.sweeps import settling
from ucljax.sweeps.intervals import MISSING, Estimate, error_of, mean_of, quantile_of, share_of
from ucljax.sweeps.measurements import MEASUREMENTS
from ucljax.sweeps.storing.grid import last_column
from ucljax.sweeps.storing.manifest import StoredCell

Options = dict[str, Any]

TOTALS = ("mistakes", "suboptimal", "regret")
ROLLOUT_RANGE = ("mistakes_low", "mistakes_high")

_LEVELS, _STEP = "level_samples", "n_epsilon_step"
_SUMMED = (*TOTALS, *ROLLOUT_RANGE, "n_epsilon", _STEP, "policy_mistakes", "policy_regret")
_DEFAULT_DELTA = 0.05  # for an agent that has none
_UNDECIDED_SHARE = 0.1
_RESOLVED_SHARE = 0.15  # of a mean, that the probes' standard error may be
_NOISE_SHARE = 0.25  # of the variance between seeds, that a quantile may owe to the probes
_SKEW = 4
_SEEDS_AT_ONCE = 4096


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
    earlier_mistakes: np.ndarray  # the policy count by seed, a decade before
    sums: dict[str, np.ndarray]  # over seeds, of a variable's powers 0, 1 and 2, by round or level
    unlearnt: np.ndarray  # by round, the worst seed's `still_to_learn`, and that over its gap
    column: int = 0  # of the chosen ε

    @property
    def delta(self) -> float:
        """δ."""
        return float(self.options.get("delta", _DEFAULT_DELTA))

    @property
    def gaps(self) -> np.ndarray:
        """Each seed's smallest gap."""
        return self.finals["smallest_gap"]

    @property
    def policy_count(self) -> str:
        """The name of the exact count."""
        return _exact(self.finals, "mistakes")

    @functools.cached_property
    def probed_seeds(self) -> int:
        """How many have the theorem's count."""
        return int(self.sums["n_epsilon"][0, -1, 0]) if "n_epsilon" in self.sums else 0

    def _sound(self, name: str) -> np.ndarray:
        """The values of the seeds that have a measurement."""
        values = self.finals.get(name, self.gaps * math.nan)
        known = ~np.isnan(values).reshape(len(values), -1).all(axis=1)
        return values[known | ~known.any()] * (math.nan if self.broken_seeds else 1)

    def average(self, name: str) -> np.ndarray:
        """A measurement's mean at the last round."""
        return self._sound(name).mean(axis=0)

    def _errors(self, name: str) -> np.ndarray:
        # Few probes can all miss what one would find, so the spread alone says too little.
        return np.hypot(error_of(self.sums[name]), self._one_probe if name == "n_epsilon" else 0)

    @property
    def _one_probe(self) -> np.ndarray:
        seeds, steps, _ = self.sums.get(_STEP, 0 * self.sums["n_epsilon"])
        estimate, exact = (
            sums[1] / np.maximum(sums[0], 1)
            for sums in (self.sums["n_epsilon"], self.sums[self.policy_count])
        )
        # A large correction comes from rare probes with large weights, so its law is skewed.
        skew = 1 + _SKEW * np.maximum(estimate - exact, 0) / np.maximum(exact, 1)
        return skew * steps / np.maximum(seeds, 1) ** 2

    def error(self, name: str) -> np.ndarray:
        """The standard error of a total's mean at the last round."""
        return self._errors(name)[-1]

    def settled(self, name: str) -> np.ndarray:
        """Whether a total has settled, by round. Estimates go by the exact totals."""
        if name in ("suboptimal", "regret", "policy_regret"):
            exact, learnt = _exact(self.sums, name), self.unlearnt[1] < 1
        else:
            exact, learnt = self.policy_count, self.unlearnt[0][:, None] < self.epsilons[None]
        return settling.flat(self.sums[exact][1], self.rounds) & learnt

    @functools.cached_property
    def curves(self) -> dict[str, Estimate]:
        """Means by round."""

        def curve(name: str) -> Estimate:
            most = self.rounds[:, None] if name == "n_epsilon" else math.inf
            mean = mean_of(self.sums[name], self._errors(name), most)
            return mean._replace(settled=name == _LEVELS or self.settled(name))

        return {name: curve(name) for name in self.sums if name != _STEP}

    @functools.cached_property
    def _noise(self) -> np.ndarray:
        """The variance that probing adds to one seed's count, by ε."""
        return np.mean(self._sound("n_epsilon_error") ** 2, axis=0)

    @property
    def resolved(self) -> np.ndarray:
        """Whether there were probes enough for the mean of N_ε to be shown as a number, by ε."""
        error = np.hypot(np.sqrt(self._noise / self.probed_seeds), self._one_probe[-1])
        return error <= _RESOLVED_SHARE * self.curves["n_epsilon"].value[-1]

    @property
    def mostly_noise(self) -> np.ndarray:
        """Whether one seed's N_ε says too little for a quantile, by ε."""
        return self._noise > _NOISE_SHARE * self._sound("n_epsilon").var(axis=0)

    @property
    def level_samples(self) -> Estimate:
        """Means by level."""
        return self.curves[_LEVELS]

    @property
    def blurred(self) -> np.ndarray:
        """Whether each ε lies below the error of the gaps, so that its counts are not exact."""
        return self.epsilons < self.average("integration_error")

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
            f"Gaps are known to {self.average('integration_error'):.2g}, so counts at a smaller "
            "epsilon are not exact; raise --particles": self.blurred.any(),
            "Some plans did not converge; raise --tol": self.count("unconverged_plans"),
            "Samples overflowed the stack of levels; raise --levels": self.count("overflow"),
            f"At epsilon = {', '.join(f'{e:.3g}' for e in noisy)}, rollout noise leaves over "
            f"{_UNDECIDED_SHARE:.0%} of the count undecided; raise --rollout-forks": len(noisy),
        }
        return [fault for fault, present in found.items() if present]

    def quantile(self, name: str, interval: bool = True) -> Estimate:
        """The 1−δ quantile of a count, by ε.

        Where a seed's estimate is `mostly_noise`, it is that of the policy count, scaled by the
        ratio of the two means.
        """
        exact, own, before = (
            quantile_of(counts, self.delta, interval)
            for counts in (self._sound(self.policy_count), self._sound(name), self.earlier_mistakes)
        )
        steady = settling.steady(exact.value, before.value) & self.settled(name)[-1]
        if name == self.policy_count:
            return exact._replace(settled=steady)
        mean, policy = self.curves[name].at(-1), self.average(self.policy_count)
        ends = (
            np.where(
                self.mostly_noise, end * bound / np.where(policy > 0, policy, math.nan), direct
            )
            for end, bound, direct in zip(exact[:3], mean, own, strict=False)
        )
        value, low, high = (np.clip(end, 0, self.rounds[-1]) for end in ends)
        return Estimate(value, low, high, steady)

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
        if self.blurred[self.column]:
            return "below the integration error"
        mean = self.mean(quantity)
        return "not settled" if not mean.settled else "zero" if mean.value == 0 else None


def _exact(variables: Mapping[str, Any], name: str) -> str:
    """With the rollout gap, a total's exact counterpart has a name of its own."""
    return f"policy_{name}" if f"policy_{name}" in variables else name


def _blocks(rows: np.ndarray, *variables: Any) -> Iterator[list[np.ndarray]]:
    """The values of the seeds marked in `rows`, a few thousand at a time."""
    for first in range(0, len(rows), _SEEDS_AT_ONCE):
        block = slice(first, first + _SEEDS_AT_ONCE)
        yield [np.asarray(variable[block], float)[rows[block]] for variable in variables]


def _sums(variable: Any, rows: np.ndarray) -> np.ndarray:
    sums = np.zeros((3, *variable.shape[1:]))
    for (values,) in _blocks(rows, variable):
        known = ~np.isnan(values)
        values = np.where(known, values, 0)
        sums += known.sum(0), values.sum(0), np.einsum("s...,s...->...", values, values)
    return sums


def _unlearnt(data: Mapping[str, Any], rows: np.ndarray, columns: Any, flat: Any) -> np.ndarray:
    absent, worst = np.broadcast_to(math.nan, data["plans"].shape), np.zeros((2, len(columns)))
    finest = float(np.min(data["epsilon"]))
    measured = (data.get(name, absent) for name in ("value_error", "reachable_gap"))
    for optimism, gap, least in _blocks(rows, *measured, data["smallest_gap"]):
        left = settling.still_to_learn(optimism[:, columns], gap[:, columns], flat, finest)
        # A smallest gap that is unknown, or lost in rounding, leaves suboptimal rounds open.
        relative = left / np.where((least > 0) & (least < math.inf), least, math.nan)[:, None]
        worst = np.maximum(worst, np.max([left, relative], axis=1, initial=0))
    return worst


def reduced(data: Mapping[str, Any], options: Options, entry: StoredCell | None) -> Cell | None:
    """The summary of a cell's variables, which may be read lazily; None if nothing is measured."""
    if "policy_mistakes" in data and "n_epsilon" not in data:  # rollouts in format 1
        data = {**data, "n_epsilon": data["mistakes"], "n_epsilon_error": data["mistakes_error"]}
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
    sums = {name: _sums(data[name], rows)[:, columns] for name in _SUMMED if name in finals}
    for powers in sums.values() if broken else ():
        powers[1:] = math.nan
    flat_regret = settling.flat(sums[_exact(sums, "regret")][1], rounds[columns])
    sums |= {_LEVELS: _sums(data[_LEVELS], rows)} if _LEVELS in data else {}
    earlier = columns[settling.before(rounds[columns])[-1]]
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
        earlier_mistakes=at(_exact(sums, "mistakes"), earlier),
        sums=sums,
        unlearnt=_unlearnt(data, rows, columns, flat_regret),
    )
