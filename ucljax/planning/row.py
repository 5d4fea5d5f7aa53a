"""The `row` planner: each pair's own constraints."""

import dataclasses
import operator
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array

from ucljax.core.precision import checked
from ucljax.mdp.features import Features
from ucljax.mdp.task import Task
from ucljax.planning import active_set, dual
from ucljax.planning.dual import Answer, Section, Whitened

if TYPE_CHECKING:
    import optax

_STEPS = 100  # of an optimiser, by default


@dataclasses.dataclass(frozen=True)
class RowPlanner(dual.Planner):
    """The planner that `row_planner` makes."""

    optimiser: "optax.GradientTransformation | None"
    steps: int | None

    def cold_start(self, task: Task, features: int) -> Array:
        shape = len(task.raw.base), task.rewards.size
        if self.optimiser is None:
            return active_set.none_tight(features, *shape)
        return jnp.zeros(shape, task.dtype)

    def constrain(self, task: Task, features: Features, ellipsoid: Section) -> Section:
        return ellipsoid if features.centred else dual.with_own_row_sum(task, ellipsoid)

    def solve(self, problem: Whitened, start: Array, shared: bool) -> Answer:
        if self.optimiser is None:
            return active_set.maximise(problem, start, shared=False, pivots=self.steps)
        from ucljax.planning.descent import descend  # Optax is slow to import

        return descend(problem, start, self.optimiser, self.steps or _STEPS)


def row_planner(
    optimiser: "optax.GradientTransformation | None" = None, steps: int | None = None
) -> RowPlanner:
    """The planner that keeps each pair's own next-state probabilities non-negative.

    Args:
        optimiser: minimises the sum of the pairs' duals, whose vectors have unit length, in place
            of the exact method of active sets. Its state starts afresh in every sweep, from the
            last sweep's best multipliers.
        steps: the most that one sweep takes; by default 100 of an optimiser, or as many pivots as
            it needs. Stopping early only loosens the bound.

    It minimises ⟨μ,c⟩ + ‖g + Aμ‖ over μ ≥ 0, the dual of max ⟨g,u⟩ over ‖u‖ ≤ 1 and c + Aᵀu ≥ 0.

    >>> import optax, ucljax
    >>> agent = ucljax.upac_uclk(planner=ucljax.row_planner(optax.sgd(0.1), steps=20))
    >>> agent.planner.steps
    20
    """
    if steps is not None:
        checked("steps", operator.index(steps), lambda n: n >= 1, "at least 1")
    return RowPlanner(optimiser, steps)
