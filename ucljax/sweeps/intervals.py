"""Estimates over seeds, each with its confidence interval."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy  # its submodules load on first use, and `stats` takes a second

CONFIDENCE = 0.95
LEAST_BOOTSTRAP_SEEDS = 8
RESAMPLES = 1999

_UPPER = (1 + CONFIDENCE) / 2
_DRAWS_AT_ONCE = 2**18


class Estimate(NamedTuple):
    """Numbers, or arrays of one shape. What does not exist is NaN."""

    value: Any
    low: Any
    high: Any
    settled: Any = True

    def at(self, index: Any) -> "Estimate":
        """Index every field that is an array."""
        return Estimate(
            *(field[index] if isinstance(field, np.ndarray) else field for field in self)
        )


MISSING = Estimate(math.nan, math.nan, math.nan, False)


@functools.cache
def _student(seeds: int) -> float:
    return float(scipy.special.stdtrit(seeds - 1, _UPPER))


def error_of(sums: np.ndarray) -> np.ndarray:
    """The standard error of a mean, from the number of values, their sum and that of squares."""
    seeds = np.where(sums[0] > 1, sums[0], math.nan)
    return np.sqrt(np.maximum(sums[2] / seeds - (sums[1] / seeds) ** 2, 0) / (seeds - 1))


def mean_of(sums: np.ndarray, error: np.ndarray, most: Any = math.inf) -> Estimate:
    """The mean of a quantity that lies between 0 and `most`, with Student's interval."""
    mean = sums[1] / np.where(sums[0] > 0, sums[0], math.nan)
    margin = _student(sums[0].max()) * error
    return Estimate(
        *(np.clip(mean + side * margin if side else mean, 0, most) for side in (0, -1, 1))
    )


@functools.cache
def quantile_ranks(seeds: int, delta: float, interval: bool = True) -> tuple[float, float, float]:
    """The ranks, from 0, of the 1−δ quantile and of its interval's ends; NaN for too few seeds."""
    if round(seeds * delta, 9) < 1:
        return MISSING[:3]
    own = math.ceil(round(seeds * (1 - delta), 9)) - 1
    if not interval:  # which spares a command SciPy's import: 0.3 s and 20 MB
        return own, math.nan, math.nan
    # The quantile lies at or above rank r unless r seeds or fewer fall below it.
    below = scipy.special.bdtr(np.arange(seeds), seeds, 1 - delta)
    low, high = np.searchsorted(below, [1 - _UPPER, _UPPER]) - [1, 0]
    ends = (float(rank) if 0 <= rank < seeds else math.nan for rank in (low, high))
    return own, next(ends), next(ends)


def quantile_of(values: np.ndarray, delta: float, interval: bool) -> Estimate:
    """The 1−δ quantile over the first axis, between order statistics."""
    ordered = np.sort(values, axis=0)
    ranks = quantile_ranks(len(values), delta, interval)
    rows = (ordered[0] * math.nan if math.isnan(r) else ordered.take(int(r), 0) for r in ranks)
    return Estimate(*rows)


@functools.cache
def share_of(successes: int, trials: int) -> Estimate:
    """A proportion, with the Clopper-Pearson interval."""
    low, high = scipy.stats.binomtest(successes, trials).proportion_ci(CONFIDENCE)
    return Estimate(successes / trials, low, high)


def bootstrapped(rows: np.ndarray, of_means: Callable[[np.ndarray], np.ndarray]) -> Estimate:
    """A function of the means of `rows`, whose columns are seeds and are resampled whole.

    `of_means` takes an array of rows by resamples, and keeps the last axis.
    """
    seeds, by_seed = rows.shape[1], np.ascontiguousarray(rows.T)

    def statistic(drawn: np.ndarray, axis: int) -> np.ndarray:
        # Far quicker than gathering every row, and than BLAS threads on a busy machine.
        picks = (np.ones(drawn.size), drawn.ravel(), np.arange(0, drawn.size + 1, seeds))
        return of_means((scipy.sparse.csr_array(picks, shape=drawn.shape) @ by_seed).T / seeds)

    value = of_means(rows.mean(axis=1, keepdims=True))[..., 0]
    if seeds < LEAST_BOOTSTRAP_SEEDS:
        return Estimate(value, value * math.nan, value * math.nan)
    # Plain percentiles are too narrow for few seeds, by the factor that Student's interval has.
    widened = math.erf(_student(seeds) * math.sqrt(seeds / (seeds - 1) / 2))
    interval = scipy.stats.bootstrap(
        (np.arange(seeds),),
        statistic,
        n_resamples=RESAMPLES,
        batch=max(1, _DRAWS_AT_ONCE // seeds),
        vectorized=True,
        confidence_level=widened,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(value, *interval)
