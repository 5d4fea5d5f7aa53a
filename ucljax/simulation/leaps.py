"""Epochs: many rounds of a frozen policy, drawn at once by the cheapest sampler."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ucljax.core.arrays import Count, Scalar, contract, smaller, take
from ucljax.core.loops import either, seldom, when
from ucljax.core.streams import Stream, substream
from ucljax.simulation.bisection import bisect
from ucljax.simulation.chains import Path, square, walk
from ucljax.simulation.excursions import reduce_chain, round_trips, safe_length

# A drawn epoch holds S³ numbers, and from here on its draws cost more than walking it.
MAX_DRAWN_STATES = 256

_STEPS_PER_DRAW = 6  # a binomial draw costs as much as this many steps of a walk
_MIXED = 8  # round trips need an epoch of this many ways home, or its length varies too much
_FAR_LONGER = 32


def rounds_to_wait(length: Count, limit: Count, states: int) -> Count:
    """Plain rounds to play after an epoch too short to have paid for itself."""
    worthwhile = max(8, states // 2)
    return jnp.where(length < jnp.minimum(worthwhile, limit), 4 * worthwhile, 0)


def epoch_length(
    chain: Float[Array, "S S"], gains: Float[Array, " S"], state: Count, leap: Scalar, limit: Count
) -> Count:
    """The largest power of two whose expected gain stays below `leap`, cut to `limit`."""

    def doubled(power: Array, gain: Array) -> Array:
        return gain + contract(power.T, gain[:, None])

    def double(epoch: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        power = square(epoch[1])
        return 2 * epoch[0], power, doubled(power, epoch[2])

    length = lax.while_loop(
        lambda epoch: (epoch[0] < limit) & (take(epoch[2], state) < leap),
        double,
        (jnp.ones_like(limit), chain, doubled(chain, gains)),
    )[0]
    return jnp.minimum(length, limit)


class Course(NamedTuple):
    """The chain that an epoch follows, and for how long."""

    chain: Float[Array, "S S"]
    sums: Float[Array, "S S"]  # cumulative
    length: Count
    stops: Bool[Array, " S"]  # the chain stays in these, and the epoch ends on reaching one


def course_of(
    chain: Array, sums: Array, gains: Float[Array, " S"], state: Count, leap: Scalar, limit: Count
) -> Course:
    """An epoch of expected gain `leap`, or a far longer one that ends at the first rare state.

    A state that is seldom reached but teaches much would otherwise keep every epoch short.
    """
    length = epoch_length(chain, gains, state, leap, limit)
    plain, index = Course(chain, sums, length, jnp.zeros(len(chain), bool)), jnp.arange(len(chain))
    rare = gains * length.astype(gains.dtype) > _FAR_LONGER**2 * leap
    rare &= index != state.astype(index.dtype)  # or the epoch would end before it began

    def stopping(plain: Course) -> Course:
        halted = jnp.where(rare[:, None], jnp.eye(len(chain), dtype=chain.dtype), chain)
        # With this gain for arriving, the epoch is about as long as the wait for a rare state.
        arriving = 2 * leap * jnp.where(rare[None], chain, 0).sum(axis=1)
        longer = epoch_length(halted, jnp.where(rare, 0, gains + arriving), state, leap, limit)
        steps = jnp.where(rare[:, None], (index[None] >= index[:, None]).astype(sums.dtype), sums)
        better, course = longer >= _FAR_LONGER * length, Course(halted, steps, longer, rare)
        return either(better, course, plain)

    return seldom(rare.any() & (length >= 16) & (_FAR_LONGER * length <= limit), stopping, plain)


def draw_epoch(
    stream: Stream,
    position: Count,
    chain: Float[Array, "S S"],
    sums: Float[Array, "S S"],
    state: Count,
    length: Count,
    limit: Count,
    idle: Bool[Array, " S"],
    patience: Count,
) -> Path:
    """The chain's path from `state` for about `length` steps, and never more than `limit`.

    It always ends at a stopping time, so epochs laid end to end follow the chain's exact law.
    One that would end in an `idle` state walks on, for at most `patience` steps.
    """
    states, steps, room = len(chain), length.astype(chain.dtype), limit.astype(chain.dtype)
    # Walks use the positions from 0 up, so the other samplers take the negative ones.
    own = substream(stream, -1 - position)

    def by_round_trips(path: Path) -> Path:
        reduction = reduce_chain(chain, state)
        target = smaller(steps, safe_length(reduction, room))
        trips = jnp.floor(target / reduction.return_time)
        suits = (target >= steps / 8) & (target >= _MIXED * reduction.hitting_time)
        drawn = when(suits, lambda _: round_trips(substream(own, 0), reduction, trips), path)
        return drawn._replace(counts=jnp.where(drawn.counts.sum() <= room, drawn.counts, 0))

    path = Path(jnp.zeros_like(chain), state)
    far = steps > _STEPS_PER_DRAW * (states**3 / 3 + 3 * states)
    path = seldom(far, by_round_trips, path, crowd=1)

    doublings = (63 - lax.clz(length)).astype(jnp.int32)
    too_far = steps > _STEPS_PER_DRAW * states**3 * (1 + doublings).astype(steps.dtype)
    needed = too_far & (path.counts.sum() == 0)
    path = seldom(needed, lambda _: bisect(substream(own, 1), chain, state, doublings), path)

    taken = path.counts.sum().astype(length.dtype)
    at_least = jnp.where(taken == 0, length, 0)
    at_most = jnp.minimum(at_least + jnp.where(length > 1, patience, 0), limit - taken)
    return walk(stream, position + taken, sums, path, at_least, at_most, idle)
