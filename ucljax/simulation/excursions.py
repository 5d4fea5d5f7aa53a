"""Transition counts of any number of round trips from one state, in about S³/3 binomial draws.

States are eliminated one by one until only the home state is left. Putting them back in reverse
order splits each transition of the smaller chain into a direct one or a detour.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Integer

from ucljax.core.arrays import larger, put, smaller, stored, take
from ucljax.core.loops import each, when
from ucljax.core.streams import Stream, substream
from ucljax.simulation.chains import Path, add_to_cell, cell
from ucljax.simulation.draws import binomial, negative_binomial

_FOREVER = 1e100  # stands for an infinite time, and keeps 0·∞ out of the sums
_SAFETY = 37.0  # e⁻³⁷ < 2⁻⁵³


class Reduction(NamedTuple):
    """A chain with its home state swapped to index 0, and the others eliminated from the top."""

    home: Integer[Array, ""]
    chains: Float[Array, "S S S"]  # chains[k]: the chain watched only while in states 0…k
    return_time: Float[Array, ""]  # the mean length of a round trip
    hitting_time: Float[Array, ""]  # the longest mean way home from a state that can be reached


def _swap_home(table: Float[Array, "S S"], home: Integer[Array, ""]) -> Float[Array, "S S"]:
    index = jnp.arange(len(table), dtype=home.dtype)
    for _ in range(2):
        others = jnp.where(index[:, None] == home, table[:1], table)
        table = jnp.where(index[:, None] == 0, take(table, home)[None], others).T
    return table


def _exits(chain: Float[Array, "S S"], k: Array) -> Float[Array, " S"]:
    return jnp.where(jnp.arange(len(chain), dtype=k.dtype) < k, take(chain, k), 0)


def reduce_chain(chain: Float[Array, "S S"], home: Integer[Array, ""]) -> Reduction:
    """Eliminate every state but `home`. Nothing is subtracted, so tiny rates keep their digits."""
    states, one = len(chain), jnp.int32(1)
    index = jnp.arange(states, dtype=jnp.int32)

    def eliminate(step: Array, known: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        chains, chain, times = known
        k = states - step
        exits = _exits(chain, k)
        stretch = stored(1 / larger(exits.sum(), 1 / _FOREVER))
        enters = jnp.where(index < k, take(chain, k, axis=1), 0)
        dwell = smaller(take(times, k) * stretch, _FOREVER)
        times = jnp.where(index == k, dwell, times + enters * dwell)
        return put(chains, k, chain), chain + enters[:, None] * (exits * stretch)[None], times

    blank = jnp.zeros((states, *chain.shape), chain.dtype)
    known = (blank, _swap_home(chain, home), jnp.ones_like(chain[0]))
    chains, _, times = lax.fori_loop(one, jnp.int32(states), eliminate, known)

    def restore(k: Array, known: tuple[Array, Array]) -> tuple[Array, Array]:
        hitting, reachable = known
        exits, enters = _exits(take(chains, k), k), take(take(chains, k), k, axis=1)
        onward = jnp.sum(exits * hitting) / larger(exits.sum(), 1 / _FOREVER)
        reached = jnp.any(reachable & (enters > 0))
        return put(hitting, k, take(times, k) + onward), put(reachable, k, reached)

    hitting, reachable = lax.fori_loop(one, jnp.int32(states), restore, (0 * times, index == 0))
    longest = larger(jnp.where(reachable, hitting, 0).max(), times[0])
    return Reduction(home, chains, times[0], longest)


def safe_length(reduction: Reduction, limit: Float[Array, ""]) -> Float[Array, ""]:
    """The greatest mean length of trips that pass `limit` steps with probability under 2⁻⁵³.

    By Kac's moment bound, trips of mean total m exceed (√m + √(h·x))² with probability at
    most e⁻ˣ, where h bounds the mean way home.
    """
    return larger(jnp.sqrt(limit) - jnp.sqrt(_SAFETY * reduction.hitting_time), 0) ** 2


def round_trips(stream: Stream, reduction: Reduction, trips: Float[Array, ""]) -> Path:
    """The path that starts at home and ends on its `trips`-th return."""
    states, zero = len(reduction.chains), jnp.int32(0)

    def restore(k: Array, counts: Array) -> Array:
        chain = take(reduction.chains, k)
        leave, own = _exits(chain, k).sum(), substream(stream, k)

        def split(i: Array, counts: Array) -> Array:
            def detours_to(j: Array) -> Array:
                odds = cell(chain, i, k) * cell(chain, k, j), cell(chain, i, j) * leave
                moves = jnp.where(j < k, cell(counts, i, j), 0)
                lot = i * k + j
                return when(moves > 0, lambda n: binomial(substream(own, lot), n, *odds), moves)

            detours = stored(each(detours_to, jnp.arange(states, dtype=jnp.int32)))
            counts = put(counts, i, put(take(counts, i) - detours, k, detours.sum()))
            return put(counts, k, take(counts, k) + detours)

        counts = lax.fori_loop(zero, k, split, counts)
        entries = take(counts, k).sum()
        stays = negative_binomial(substream(own, k * k), entries, cell(chain, k, k), leave)
        return add_to_cell(counts, stays, k, k)

    counts = add_to_cell(jnp.zeros_like(reduction.chains[0]), trips, zero, zero)
    counts = lax.fori_loop(jnp.int32(1), jnp.int32(states), restore, counts)
    return Path(_swap_home(counts, reduction.home), reduction.home)
