"""What the optimistic linear agents share: ellipsoids around a regression, and ML-EVI."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from ucljax import confidence
from ucljax.agents.greedy import STATIC, GreedyAgent, State, checked_delta, greedy_settings
from ucljax.agents.protocol import Usage
from ucljax.agents.regression import Regressor, regressor
from ucljax.core.arrays import contract, take
from ucljax.core.precision import counter, positive, precision_of
from ucljax.mdp.task import Coordinates, Task
from ucljax.planning import evi
from ucljax.planning.dual import Planner
from ucljax.planning.exact import ExactPlanner
from ucljax.planning.iteration import PlanStatus, action_order


@dataclasses.dataclass(frozen=True)
class OptimisticAgent(GreedyAgent[State]):
    """An agent whose state has `levels`, a `plan`, a `priority` and `level_samples`."""

    delta: ArrayLike
    ridge: ArrayLike
    centred: bool = dataclasses.field(metadata=STATIC)
    planner: Planner | None = dataclasses.field(metadata=STATIC)

    def coordinates(self, task: Task) -> Coordinates:
        """The features that this agent regresses on."""
        return task.coordinates(self.centred)

    def regressor(self, state: State, task: Task, s: Array, action: Array) -> Regressor:
        """The regressor of a pair under the plan's V."""
        return regressor(task, self.coordinates(task), state.plan.value, task.pair(s, action))

    def schedule(self, task: Task) -> confidence.Schedule:
        """The rules of this agent's levels on a task."""
        return self._schedule(task, self_normalised_radius, lambda level: 0.0)

    def _schedule(
        self, task: Task, radius: Callable[..., Array], discount: Callable[[Array], ArrayLike]
    ) -> confidence.Schedule:
        cast = functools.partial(jnp.asarray, dtype=task.dtype)
        return confidence.Schedule(
            ridge=cast(self.ridge),
            threshold=jnp.sqrt(cast(task.dimension)) * task.horizon,
            radius=lambda *args: cast(self.radius_scale) * cast(radius(self, task, *args)),
            discount=lambda level: cast(discount(level)),
        )

    def first_fields(
        self, key: PRNGKeyArray, task: Task, accuracy: ArrayLike, size: int = 1
    ) -> dict[str, Any]:
        """The four shared fields of the state before round one, for a stack of `size` levels."""
        features, tol = self.coordinates(task).features.shape[1], self.tolerance(task, accuracy)
        return {
            "levels": confidence.prior_levels(
                self.schedule(task), size, features, len(task.blocks)
            ),
            "plan": evi.first_plan(task, tol, self.centred, self.planner, size),
            "priority": action_order(key, task),
            "level_samples": counter(size),
        }

    def plan_step(self, state: State, task: Task) -> tuple[State, PlanStatus]:
        plan, status = evi.evi_sweep(task, state.levels, state.plan, self.centred)
        return state._replace(plan=plan), status

    def covers(self, state: State, task: Task, theta: Float[Array, "d B"]) -> Bool[Array, ""]:
        z = contract(self.coordinates(task).basis[:, :, None], theta[:, None])
        return confidence.contains(state.levels, z)

    def usage(self, state: State) -> Usage:
        empty_sets = state.plan.tightening and state.plan.tightening.empty_sets
        return Usage(state.levels.active, state.level_samples, counter(), empty_sets)

    def sound(self, state: State, task: Task) -> Bool[Array, ""]:
        # A NaN in any level or sample reaches the radius or the estimate of the top level.
        top = jnp.minimum(state.levels.active, len(state.levels.radius) - 1)
        checksum = state.levels.radius.sum() + take(state.levels.estimate, top).sum()
        samples = state.level_samples.astype(task.dtype).sum()
        within_limit = samples <= precision_of(task.dtype).max_rounds
        return super().sound(state, task) & jnp.isfinite(checksum) & within_limit


def self_normalised_radius(
    agent: OptimisticAgent[Any], task: Task, level: Float[Array, ""], log_det: Float[Array, ""]
) -> Float[Array, ""]:
    """(H/2)·√(log det(Σ^l/λ) + 2·log(l(l+1)/δ)) + √λ·B_z, which `radius_scale` multiplies."""
    union = 2 * jnp.log(level * (level + 1) / jnp.asarray(agent.delta, task.dtype))
    bias = jnp.sqrt(jnp.asarray(agent.ridge, task.dtype)) * agent.coordinates(task).norm_bound
    return task.horizon / 2 * jnp.sqrt(log_det + union) + bias


def planner_of(planner: str | Planner) -> Planner | None:
    """The planner of a name; None for the closed form."""
    if isinstance(planner, Planner):
        return planner
    if planner == "row":
        from ucljax.planning.row import row_planner  # Optax is slow to import

        return row_planner()
    if planner not in ("closed-form", "exact"):
        raise ValueError(f"planner must be closed-form, row, exact or a Planner, got {planner!r}")
    return ExactPlanner() if planner == "exact" else None


def optimistic_settings(
    radius_scale: ArrayLike,
    delta: ArrayLike,
    ridge: ArrayLike,
    centred: bool,
    planner: str | Planner,
    tol: ArrayLike | None,
) -> dict[str, Any]:
    """The checked fields of an `OptimisticAgent`."""
    return greedy_settings(radius_scale, tol) | {
        "delta": checked_delta(delta),
        "ridge": positive("ridge", ridge),
        "centred": bool(centred),
        "planner": planner_of(planner),
    }
