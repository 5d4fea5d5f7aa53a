"""Running totals of what the agent's policy loses."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from ucljax.core.arrays import total
from ucljax.core.precision import counter


class Tally(NamedTuple):
    """Counts of rounds whose gap exceeds each threshold, and the sum of all gaps."""

    counts: Integer[Array, " E"]
    regret: Float[Array, ""]
    regret_error: Float[Array, ""]  # Kahan's compensation, which float32 needs


class Probes(NamedTuple):
    """Totals of the rollout gap, in which each probed round stands for its whole stratum."""

    covered: Integer[Array, ""]  # the rounds that probes stand for
    tally: Tally
    low: Integer[Array, " E+1"]  # the counts if no undecided probe is a mistake
    high: Integer[Array, " E+1"]  # and if each is
    last: Float[Array, " E+1"]  # whether the last probe was a mistake at each ε, then its gap
    variance: Float[Array, " E+1"]  # of the counts, then of the regret


def empty_tally(thresholds: Float[Array, " E"]) -> Tally:
    """The totals before round one."""
    zero = jnp.zeros((), thresholds.dtype)
    return Tally(counter(len(thresholds)), zero, zero)


def record(
    tally: Tally,
    thresholds: Float[Array, " E"],
    gaps: Float[Array, " M"],
    visits: Integer[Array, " M"],
) -> Tally:
    """Add `visits[i]` rounds with gap `gaps[i]`, for each i."""
    counts = total(jnp.where(gaps[:, None] > thresholds[None], visits[:, None], 0))
    addition = total(gaps * visits.astype(gaps.dtype)) - tally.regret_error
    regret = tally.regret + addition
    return Tally(tally.counts + counts, regret, (regret - tally.regret) - addition)
