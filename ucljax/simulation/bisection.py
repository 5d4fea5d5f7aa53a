"""Transition counts of 2^j steps of any chain, in about S³·j binomial draws."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ucljax.core.arrays import Count, put, take
from ucljax.core.loops import each, repeat
from ucljax.core.streams import Stream, substream, uniform
from ucljax.simulation.chains import Path, add_to_cell, cell, pick, square
from ucljax.simulation.draws import binomial

MAX_DOUBLINGS = 47  # 2⁴⁷ is above the limit of 10¹⁴ rounds


def bisect(stream: Stream, chain: Float[Array, "S S"], state: Count, doublings: Count) -> Path:
    """Draw the end of 2^doublings steps, then split every segment at its midpoint, repeatedly."""
    states, zero = len(chain), jnp.int32(0)
    powers, longest = lax.fori_loop(
        zero,
        doublings,
        lambda j, known: (put(known[0], j, known[1]), square(known[1])),
        (jnp.zeros((MAX_DOUBLINGS, states, states), chain.dtype), chain),
    )
    later = jnp.triu(jnp.ones_like(chain), 1)
    beyond = jnp.sum(later * take(longest, state)[None], axis=1)
    end = pick(1 - beyond / (beyond[0] + cell(longest, state, zero)), uniform(stream, zero))

    def halve(depth: Array, segments: Array) -> Array:
        half = take(powers, doublings - 1 - depth)

        def by_midpoint(index: Array) -> Array:
            first, last = lax.div(index, jnp.int32(states)), lax.rem(index, jnp.int32(states))
            weights = take(half, first) * take(half, last, axis=1)
            own = substream(stream, 1 + depth * states**2 + index)

            def share_out(middle: Array, left: Array, shares: Array) -> tuple[Array, Array, Array]:
                rest = jnp.sum(take(later, middle) * weights)
                taken = binomial(substream(own, middle), left, take(weights, middle), rest)
                return middle + 1, left - taken, add_to_cell(shares, taken, middle)

            sharing = (zero, cell(segments, first, last), jnp.zeros_like(weights))
            return repeat(lambda at, left, _: (left > 0) & (at < states), share_out, *sharing)[2]

        splits = each(by_midpoint, jnp.arange(states**2, dtype=jnp.int32)).reshape((states,) * 3)
        return splits.sum(axis=1) + splits.sum(axis=0).T

    whole = add_to_cell(jnp.zeros_like(chain), jnp.ones(()), state, end)
    return Path(lax.fori_loop(zero, doublings, halve, whole), end)
