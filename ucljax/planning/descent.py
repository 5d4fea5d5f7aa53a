"""The dual of each pair's own constraints, minimised by a caller's Optax optimiser."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Integer

from ucljax.core.arrays import contract, larger, stored
from ucljax.planning import dual
from ucljax.planning.dual import Answer, Whitened

_FLAT = 1e-3  # a slope that leaves the dual within about its square of the minimum


class _Descent(NamedTuple):
    multipliers: Float[Array, "K P"]
    optimiser_state: Any
    best: Answer
    solved: Bool[Array, " P"]
    steps: Integer[Array, ""]


def descend(
    problem: Whitened, multipliers: Array, optimiser: optax.GradientTransformation, most: int
) -> Answer:
    """The least dual that `most` steps from these multipliers pass through."""
    objective, rows, margins, wanted = problem
    optimiser = optax.with_extra_args_support(optimiser)

    def value_fn(at: Array) -> Array:  # for optimisers that search along a line
        at = larger(at, 0)
        return dual.dual_value(at, margins, objective, contract(at[:, None], rows))[0].sum()

    def step(descent: _Descent) -> _Descent:
        at, state, best, solved, steps = descent
        pushed = stored(contract(at[:, None], rows))
        value, distance = map(stored, dual.dual_value(at, margins, objective, pushed))
        point = stored((objective + pushed) * stored(1 / dual.length(objective + pushed))[None])
        slope = stored(margins + contract(jnp.swapaxes(rows, 0, 1), point[:, None]))
        empty = best.empty | (distance > 1)
        better = ~solved & ((value < best.bound) | empty)
        found = Answer(value, point, empty, at)
        best = jax.tree.map(
            lambda new, old: jnp.where(lax.broadcast_to_rank(better, new.ndim), new, old),
            found,
            best,
        )
        # A multiplier that rests at zero has no slope that the optimiser could follow.
        slope = stored(jnp.where((at <= 0) & (slope > 0), 0, slope))
        solved = stored(solved | empty | (contract(slope, slope) <= _FLAT**2))
        with jax.numpy_dtype_promotion("standard"):  # Optax's schedules mix types
            move, state = optimiser.update(
                slope, state, at, value=value.sum(), grad=slope, value_fn=value_fn
            )
        return _Descent(larger(at + move, 0), state, best, solved, steps + 1)

    unsolved = jnp.zeros(multipliers.shape[1], bool)
    closed = Answer(dual.length(objective), objective, unsolved, jnp.zeros_like(multipliers))
    state = optimiser.init(multipliers)
    return lax.while_loop(
        lambda descent: ~descent.solved.all() & (descent.steps <= most),
        step,
        _Descent(multipliers, state, closed, ~wanted, jnp.int32(0)),
    ).best
