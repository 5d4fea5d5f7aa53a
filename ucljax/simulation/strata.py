"""Which rounds are probed, and what each probe adds to the theorem's count.

The run is cut into strata. A stratum gets one probe or none. The probe lies a few rounds before a
random policy mistake, or at a random round, and is divided by its chance of lying there.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ucljax.core.arrays import Count, Scalar
from ucljax.core.precision import precision_of
from ucljax.core.streams import Stream, uniform
from ucljax.simulation.ladder import rungs
from ucljax.simulation.rollouts import GapEstimate
from ucljax.simulation.ticks import Progress, Setup

# Work is counted in ticks.
MOST_WORK = 2**16  # of a stratum, which bounds the time for which a probe cannot be paused
_BUDGET = 0.9  # the probes' expected work, over the run's
_ALLOWANCE, _SMALL = 400, 32  # for what a seed of so many pairs costs besides its ticks
_APPROACH_WORK = 2500  # when leaping
_MOST_PROBES = 32  # in the strata that hold all mistakes so far
_STANDARD_ERRORS = 2  # a gap this close to ε is undecided


class Totals(NamedTuple):
    """What the probes add to the policy gap's totals: to the count at each ε, then the regret."""

    correction: Float[Array, " E+1"]
    variance: Float[Array, " E+1"]  # twice it, from the steps between neighbouring strata
    last: Float[Array, " E+1"]  # the last stratum's correction
    low: Float[Array, " E"]  # the correction if no undecided probe is a mistake
    high: Float[Array, " E"]  # and if each is
    exposure: Float[
        Array, " E"
    ]  # over policy mistakes, the sum of the rounds that a probe there stands for
    unconverged: Count  # plans of forks


class Probes(NamedTuple):
    """The probing of a run so far."""

    anchor: Any  # the run's `Progress` where its current stratum began
    work: Count  # the ticks of that stratum
    epochs: Count
    epoch_work: Count
    leapt: Bool[Array, ""]
    size: Scalar  # of all earlier ones
    credit: Scalar  # work that probes may still take
    totals: Totals


class Draw(NamedTuple):
    """A probe. Round t has a chance of `floor` + P(mistake at t + `back`), over `weight`."""

    made: Bool[Array, ""]
    weight: Scalar
    floor: Scalar
    by_mistakes: Bool[Array, ""]  # whether that second term counts
    at: Count  # the round, or −1 to go by the next two
    goal: Count  # the mistake, counted from round one
    back: Count
    rate: Scalar  # the stratum's mistakes a round
    leapt: Bool[Array, ""]
    work: Count


def no_probes(setup: Setup, progress: Progress) -> Probes:
    """The probing of a run before round one."""
    zeros, none = jnp.zeros_like(setup.thresholds), progress.round
    credit = _ALLOWANCE * min(1, (_SMALL / setup.mdp.task.rewards.size) ** 0.5)
    totals = Totals(zeros, zeros, zeros, zeros[:-1], zeros[:-1], zeros[:-1], none)
    return Probes(progress, none, none, none, jnp.array(False), zeros[0], zeros[0] + credit, totals)


def stratum_end(setup: Setup, begin: Count, until: Count) -> Count:
    """The round at which a stratum ends, unless it has had `MOST_WORK` by then."""
    limit = precision_of(setup.thresholds.dtype).max_rounds
    ends = jnp.asarray(np.array(rungs(limit, setup.rollout.probes or 1)), until.dtype)
    return jnp.minimum(jnp.where(ends > begin, ends, until).min(), until)


def decay(setup: Setup) -> tuple[Scalar, Scalar]:
    """`back` is k with a chance of the second number times the first to the k, within a fork."""
    ratio = 1 - 0.5 / setup.mdp.task.horizon
    return ratio, (1 - ratio) / (1 - ratio ** setup.rollout.length(setup).astype(ratio.dtype))


def draw(setup: Setup, probes: Probes, now: Progress, stream: Stream) -> tuple[Probes, Draw]:
    """Close the stratum that ends `now`, and draw its probe."""
    anchor, horizon, rollout = probes.anchor, setup.mdp.task.horizon, setup.rollout

    def real(count: Array) -> Array:
        return count.astype(horizon.dtype)

    def whole(number: Array) -> Array:
        return number.astype(now.round.dtype)

    rounds = real(jnp.maximum(now.round - anchor.round, 1))
    by_mistakes, floor = rounds > 2 * horizon, jnp.minimum(1, 2 * horizon / rounds)
    mistakes = real(jnp.where(by_mistakes, setup.mistakes(now) - setup.mistakes(anchor), 0))
    size, work = floor * rounds + mistakes, real(probes.work + probes.epoch_work)

    # Strata get the work that is left by their share of all mistakes so far.
    share, credit = size / (probes.size + size), probes.credit + _BUDGET * work
    # A fork's round takes the ticks of one of the run's or, after epochs, half of a plan's.
    plays = 2 * jnp.maximum(now.plans - anchor.plans, probes.epochs)
    pace = real(probes.work) / jnp.where(probes.leapt, real(plays), rounds)
    forks = rollout.forks * real(rollout.length(setup)) * jnp.maximum(pace, 1.5)
    cost = (
        forks + work / 2 + jnp.where(probes.leapt, _APPROACH_WORK * jnp.maximum(pace / 1.5, 1), 0)
    )
    chance = jnp.minimum(jnp.minimum(2 * share, 0.6) * credit / cost, _MOST_PROBES * share)
    chance = jnp.ones_like(chance) if rollout.probes else jnp.minimum(chance, 1)
    halo = jnp.clip(rounds / jnp.maximum(mistakes, 1), 1, jnp.maximum(horizon / 2, 1))
    counts = real(now.tally.counts - anchor.tally.counts)[:-1]
    totals = probes.totals._replace(exposure=probes.totals.exposure + counts * halo * size / chance)

    lot, place, lag = uniform(stream, jnp.arange(3), horizon.dtype)
    place, (ratio, first) = place * size - mistakes, decay(setup)
    at = anchor.round + whole(jnp.minimum(place / floor, rounds - 1))
    # An epoch may have left the agent a burst of mistakes to catch up on, which is not typical.
    skipped = jnp.where(probes.leapt, mistakes * 2 / real(probes.epochs + 2), 0)
    drawn = Draw(
        made=lot < chance,
        weight=size / chance,
        floor=floor,
        by_mistakes=by_mistakes,
        at=jnp.where(place >= 0, at, -1),
        goal=setup.mistakes(anchor) + 1 + whole(place + mistakes + skipped),
        back=whole(jnp.log1p(-lag * (1 - ratio) / first) / jnp.log(ratio)),
        rate=mistakes / rounds,
        leapt=probes.leapt,
        work=whole(work),
    )
    left, none = credit - chance * cost, 0 * now.round
    return Probes(
        anchor, none, none, none, jnp.array(False), probes.size + size, left, totals
    ), drawn


def with_probe(
    setup: Setup, totals: Totals, weight: Scalar, policy_gap: Scalar, estimate: GapEstimate
) -> Totals:
    """The totals after a stratum whose probe stands for `weight` rounds; 0 if it had none."""

    def change(gap: Scalar) -> Float[Array, " E"]:
        theorem, policy = (
            jnp.where(g > setup.thresholds[:-1], weight, 0) for g in (gap, policy_gap)
        )
        return theorem - policy

    gap, margin = estimate.gap, _STANDARD_ERRORS * estimate.standard_error
    added = jnp.append(change(gap), weight * (gap - policy_gap))
    return totals._replace(
        correction=totals.correction + added,
        variance=totals.variance + (added - totals.last) ** 2,
        last=added,
        low=totals.low + change(gap - margin),
        high=totals.high + change(gap + margin),
    )
