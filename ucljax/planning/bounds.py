"""The optimistic bound on P·V: the least, over the active levels, of an ellipsoid's maximum."""

import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Integer

from ucljax.confidence import Levels
from ucljax.core.arrays import (
    GROUP,
    LONG,
    SHORT,
    contract,
    groups,
    larger,
    smaller,
    stored,
    take,
    total,
)
from ucljax.core.loops import when

# Sweeps between full evaluations, which let levels that have stopped mattering go dormant.
_SURVEY_PERIOD = 64


class Screen(NamedTuple):
    """A proof that the lowest levels cannot give the least bound, so need no evaluation.

    For each dormant level and pair, max⟨x,z⟩ ≥ floor − slope·‖x − reference‖.
    """

    dormant: Integer[Array, ""]  # the levels of index below this
    reference: Float[Array, "n #P"]
    floor: Float[Array, " P"]
    slope: Float[Array, ""]  # at least ‖z‖ for every z in a dormant set
    expiry: Integer[Array, ""]  # sweeps until the next full evaluation


def blank_screen(x: Float[Array, "n #P"], pairs: int) -> Screen:
    """A screen with no dormant level, for regressors shaped like x."""
    floor, slope = jnp.full(pairs, jnp.inf, x.dtype), jnp.zeros((), x.dtype)
    return Screen(jnp.int32(0), jnp.zeros_like(x), floor, slope, jnp.int32(0))


def ellipsoid_max(
    x: Float[Array, "n #P"],
    estimate: Float[Array, "n #P"],
    factor: Float[Array, "n n #P"],
    radius: Float[Array, ""],
) -> Float[Array, " P"]:
    """max ⟨x,z⟩ over ‖z − ẑ‖_Σ ≤ β for each column x: ⟨ẑ,x⟩ + β·‖Fᵀx‖, where Σ⁻¹ = F·Fᵀ.

    F is upper triangular. The last axis of ẑ and F has length 1, or an entry per column of x.
    """
    return contract(estimate, x) + radius * jnp.sqrt(_squared_widths(x, factor))


def _squared_widths(x: Float[Array, "n #P"], factor: Float[Array, "n n #P"]) -> Float[Array, " P"]:
    """‖Fᵀx‖², without most of the zeros of F."""
    if len(x) <= SHORT:
        columns = enumerate(jnp.unstack(factor, axis=1), start=1)
        squares = (contract(column[:height], x[:height]) ** 2 for height, column in columns)
        return functools.reduce(operator.add, squares)
    if len(x) > LONG:
        return jnp.sum(contract(factor, x[:, None]) ** 2, axis=0)

    # Each group of rows completes as many entries of Fᵀx, and adds to all later ones.
    squared, unfinished = jnp.zeros((), x.dtype), jnp.zeros((), x.dtype)
    for rows in groups(len(x)):
        whitened = stored(unfinished + contract(factor[rows, rows.start :], x[rows, None]))
        squared, unfinished = squared + total(whitened[:GROUP] ** 2), whitened[GROUP:]
    return stored(squared)


def least_bound(
    levels: Levels,
    screen: Screen,
    x: Float[Array, "n #P"],
    ceiling: Float[Array, " P"],
) -> tuple[Float[Array, " P"], Screen]:
    """The minimum of `ceiling` and every active level's `ellipsoid_max`."""

    def level_bound(index: Array) -> Array:
        return ellipsoid_max(x, *levels.ellipsoid(index))

    if len(levels.radius) == 1:
        return smaller(ceiling, level_bound(jnp.int32(0))), screen

    best = lax.fori_loop(
        screen.dormant, levels.active, lambda i, best: smaller(best, level_bound(i)), ceiling
    )
    margin, moved = screen.floor - best, x - screen.reference
    unproven = stored(screen.slope**2 * contract(moved, moved) - margin * jnp.abs(margin)) > 0

    def survey_level(step: Array, state: tuple[Array, Screen]) -> tuple[Array, Screen]:
        best, screen = state
        index = levels.active - 1 - step
        bound = level_bound(index)
        contends = jnp.any(bound < best)
        estimate, factor = take(levels.estimate, index), take(levels.factor, index)
        reach = jnp.sqrt(jnp.sum(estimate**2, axis=0)) + take(levels.radius, index) * jnp.sqrt(
            jnp.sum(factor**2, axis=(0, 1))
        )
        return smaller(best, bound), screen._replace(
            dormant=jnp.where(contends, index, screen.dormant),
            floor=jnp.where(contends, jnp.inf, smaller(screen.floor, bound)),
            slope=jnp.where(contends, 0, larger(screen.slope, reach.max())),
        )

    def survey(state: tuple[Array, Screen]) -> tuple[Array, Screen]:
        fresh = blank_screen(x, len(ceiling))._replace(
            dormant=levels.active, reference=x, expiry=jnp.int32(_SURVEY_PERIOD)
        )
        return lax.fori_loop(jnp.int32(0), levels.active, survey_level, (ceiling, fresh))

    screen = screen._replace(expiry=screen.expiry - 1)
    return when(jnp.any(unproven) | (screen.expiry < 0), survey, (best, screen))
