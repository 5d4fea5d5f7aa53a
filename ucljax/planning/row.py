"""The `row` planner: each pair's own constraints, by warm-started steps of an Optax optimiser."""

import dataclasses
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Integer

from ucljax.core.arrays import contract, larger, stored
from ucljax.core.precision import checked
from ucljax.mdp.features import Features
from ucljax.mdp.task import Task
from ucljax.planning import dual
from ucljax.planning.dual import Answer, Section, Whitened

_ADAM = optax.adam(optax.exponential_decay(0.3, 100, 0.01), b1=0.8, b2=0.9)
_FLAT = 1e-3  # a slope that leaves the dual within about its square of the minimum


class _Descent(NamedTuple):
    multipliers: Float[Array, "K P"]
    optimiser_state: Any
    best: Answer
    solved: Bool[Array, " P"]
    steps: Integer[Array, ""]


@dataclasses.dataclass(frozen=True)
class RowPlanner(dual.Planner):
    """The planner that `row_planner` makes."""

    optimiser: optax.GradientTransformation
    steps: int

    def cold_start(self, task: Task) -> Float[Array, "K P"]:
        return jnp.zeros((len(task.raw.base), task.rewards.size), task.dtype)

    def constrain(self, task: Task, features: Features, ellipsoid: Section) -> Section:
        return ellipsoid if features.centred else dual.with_own_row_sum(task, ellipsoid)

    def solve(self, problem: Whitened, multipliers: Array | None, shared: bool) -> Answer:
        objective, rows, margins = problem
        assert multipliers is not None
        optimiser = optax.with_extra_args_support(self.optimiser)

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
            lambda descent: ~descent.solved.all() & (descent.steps <= self.steps),
            step,
            _Descent(multipliers, state, closed, unsolved, jnp.int32(0)),
        ).best


def row_planner(optimiser: optax.GradientTransformation = _ADAM, steps: int = 100) -> RowPlanner:
    """The planner that keeps each pair's own next-state probabilities non-negative.

    Args:
        optimiser: minimises the sum of the pairs' duals, whose vectors have unit length.
            Its state starts afresh in every sweep, from the last sweep's best multipliers.
        steps: the most that one sweep takes. Stopping early only loosens the bound.

    It minimises ⟨μ,c⟩ + ‖g + Aμ‖ over μ ≥ 0, the dual of max ⟨g,u⟩ over ‖u‖ ≤ 1 and c + Aᵀu ≥ 0.

    >>> import ucljax
    >>> agent = ucljax.upac_uclk(planner=ucljax.row_planner(optax.sgd(0.1), steps=20))
    >>> agent.planner.steps
    20
    """
    checked("steps", operator.index(steps), lambda n: n >= 1, "at least 1")
    return RowPlanner(optimiser, steps)
