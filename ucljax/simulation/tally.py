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
    compensation: Float[Array, ""]  # Kahan's, which float32 needs


def empty_tally(thresholds: Float[Array, " E"]) -> Tally:
    """The totals before round one."""
    zero = jnp.zeros((), thresholds.dtype)
    return Tally(counter(len(thresholds)), zero, zero)


def record(tally: Tally, thresholds: Array, gaps: Float[Array, " M"], visits: Array) -> Tally:
    """Add `visits[i]` rounds with gap `gaps[i]`, for each i."""
    counts = total(jnp.where(gaps[:, None] > thresholds[None], visits[:, None], 0))
    addition = total(gaps * visits.astype(gaps.dtype)) - tally.compensation
    regret = tally.regret + addition
    return Tally(tally.counts + counts, regret, (regret - tally.regret) - addition)
