"""Markov chains: single steps, walks, and powers."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Integer

from ucljax.core.arrays import contract, stored, take, total
from ucljax.core.streams import Stream, uniform

_DRAWS_AT_ONCE = 16


class Path(NamedTuple):
    """A stretch of trajectory, reduced to its transition counts and its last state."""

    counts: Float[Array, "S S"]
    end: Integer[Array, ""]


def cumulative(probabilities: Float[Array, "... K"]) -> Float[Array, "... K"]:
    """Cumulative sums that end at exactly 1 and are exactly flat where a probability is 0."""
    sums = jnp.where(probabilities > 0, jnp.cumsum(probabilities, axis=-1), 0)
    sums = lax.cummax(sums, axis=sums.ndim - 1)
    return jnp.where(sums == sums[..., -1:], 1, sums / sums[..., -1:])


def pick(sums: Float[Array, " K"], draw: Float[Array, ""]) -> Integer[Array, ""]:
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
    position: Integer[Array, ""],
    sums: Float[Array, "S S"],
    path: Path,
    at_least: Integer[Array, ""],
    at_most: Integer[Array, ""],
    idle: Bool[Array, " S"],
) -> Path:
    """Extend `path` by `at_least` steps, then on through `idle` states up to `at_most` in all.

    Step i uses the stream's draw at `position` + i, as a round-by-round run would.
    """

    def unfinished(walker: tuple[Array, Path]) -> Array:
        taken, path = walker
        return (taken < at_least) | ((taken < at_most) & take(idle, path.end))

    def stretch(walker: tuple[Array, Path]) -> tuple[Array, Path]:
        before = walker[0]
        draws = uniform(stream, position + before + jnp.arange(_DRAWS_AT_ONCE), sums.dtype)

        def step(walker: tuple[Array, Path]) -> tuple[Array, Path]:
            taken, (counts, state) = walker
            reached = pick(take(sums, state), take(draws, taken - before))
            return taken + 1, Path(add_to_cell(counts, jnp.ones(()), state, reached), reached)

        return lax.while_loop(
            lambda walker: unfinished(walker) & (walker[0] < before + _DRAWS_AT_ONCE), step, walker
        )

    return lax.while_loop(unfinished, stretch, (jnp.zeros_like(at_least), path))[1]
