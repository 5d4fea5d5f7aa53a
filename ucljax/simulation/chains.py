"""Markov chains: single steps, walks, and powers."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ucljax.core.arrays import Count, contract, stored, take, total
from ucljax.core.loops import repeat
from ucljax.core.streams import Stream, uniform

_DRAWS_AT_ONCE = 16


class Path(NamedTuple):
    """A stretch of trajectory, reduced to its transition counts and its last state."""

    counts: Float[Array, "S S"]
    end: Count


def cumulative(probabilities: Float[Array, "... K"]) -> Float[Array, "... K"]:
    """Cumulative sums that end at exactly 1 and are exactly flat where a probability is 0."""
    sums = jnp.where(probabilities > 0, jnp.cumsum(probabilities, axis=-1), 0)
    sums = lax.cummax(sums, axis=sums.ndim - 1)
    return jnp.where(sums == sums[..., -1:], 1, sums / sums[..., -1:])


def pick(sums: Float[Array, " K"], draw: Float[Array, ""]) -> Count:
    """The outcome that a uniform draw selects from `cumulative` sums."""
    return jnp.sum(sums <= draw, dtype=jnp.int32)


def cell(table: Array, *index: Array) -> Array:
    """table[index] for traced, non-negative indices."""
    corner = lax.dynamic_slice(table, index, (1,) * len(index), allow_negative_indices=False)
    return corner.reshape(())


def add_to_cell(table: Array, amount: Array, *index: Array) -> Array:
    """`table` with `amount` added to one entry."""
    value = (cell(table, *index) + amount).reshape((1,) * len(index))
    return lax.dynamic_update_slice(table, value, index, allow_negative_indices=False)


def square(chain: Float[Array, "S S"]) -> Float[Array, "S S"]:
    """The chain of two steps, renormalised so that rounding cannot compound."""
    product = stored(contract(chain.T[:, :, None], chain[:, None]))
    return product * stored(1 / total(product.T))[:, None]


def walk(
    stream: Stream,
    position: Count,
    sums: Float[Array, "S S"],
    path: Path,
    at_least: Count,
    at_most: Count,
    idle: Bool[Array, " S"],
) -> Path:
    """Extend `path` by `at_least` steps, then on through `idle` states up to `at_most` in all.

    Step i uses the stream's draw at `position` + i, as a round-by-round run would.
    """

    def unfinished(taken: Array, path: Path) -> Array:
        return (taken < at_least) | ((taken < at_most) & take(idle, path.end))

    def step(walker: tuple[Array, Path], draw: Array) -> tuple[tuple[Array, Path], None]:
        (taken, (counts, state)), goes = walker, unfinished(*walker)
        reached = pick(take(sums, state), draw)
        counts = add_to_cell(counts, goes.astype(counts.dtype), state, reached)
        moved = Path(counts, jnp.where(goes, reached, state))
        return (taken + goes.astype(taken.dtype), moved), None

    def stretch(taken: Array, path: Path) -> tuple[Array, Path]:
        draws = uniform(stream, position + taken + jnp.arange(_DRAWS_AT_ONCE), sums.dtype)
        return lax.scan(step, (taken, path), draws)[0]

    return repeat(unfinished, stretch, jnp.zeros_like(at_least), path)[1]
