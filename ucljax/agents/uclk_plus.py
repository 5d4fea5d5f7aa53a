"""UCLK+ (Zhou, Gu and Szepesvári 2021): UCLK with inverse-variance weights and Bernstein radii."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Integer, PRNGKeyArray

from ucljax.agents.optimism import optimistic_settings
from ucljax.agents.protocol import Transitions
from ucljax.agents.regression import Regressor, absorb, regressor, sample_of
from ucljax.agents.uclk import Uclk
from ucljax.confidence import Levels, Sample, Schedule
from ucljax.core.arrays import count_up, least
from ucljax.core.precision import counter, precision_of
from ucljax.mdp.task import Task
from ucljax.planning import evi
from ucljax.planning.dual import Planner


class PlusState(NamedTuple):
    """Everything that UCLK+ carries from round to round."""

    levels: Levels
    plan: evi.Plan
    priority: Integer[Array, " A"]
    level_samples: Integer[Array, " 1"]
    next_plan: Float[Array, ""]
    squares: Levels  # the unweighted regression on V²
    rounds: Integer[Array, ""]
    reach: Float[Array, ""]  # κ ≥ ‖x_V‖ for V in [0, 1]
    radii: Float[Array, " 3"]  # this round's β̂, β̌ and β̃


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UclkPlus(Uclk[PlusState]):
    """The agent that `uclk_plus` makes."""

    def schedule(self, task: Task) -> Schedule:
        # B is 0 where there is nothing to learn. The radius follows the round, not log det.
        bound = self.coordinates(task).norm_bound
        ridge = 1 / jnp.maximum(bound, precision_of(task.dtype).negligible) ** 2
        return super().schedule(task)._replace(ridge=ridge, radius=lambda _, log_det: 0 * log_det)

    def prior(self, key: PRNGKeyArray, task: Task, accuracy: Float[ArrayLike, ""]) -> PlusState:
        shared, features = super().prior(key, task, accuracy), self.coordinates(task).features
        # V = ½ + w with |w| ≤ ½, and the triangle inequality.
        spread = jnp.linalg.norm(features, axis=1).sum(axis=0)
        reach = jnp.max(jnp.linalg.norm(features.sum(axis=0), axis=0) + spread) / 2
        own = {"squares": shared.levels, "rounds": counter(), "reach": reach, "radii": reach}
        return self._with_radii(PlusState(**shared._asdict(), **own), task)

    def _with_radii(self, state: PlusState, task: Task) -> PlusState:
        t, d = state.rounds.astype(task.dtype) + 1, task.dimension.astype(task.dtype)
        union = jnp.log(12 * t**2 / jnp.asarray(self.delta, task.dtype))
        growth, squared = t * state.reach**2 / self.schedule(task).ridge, task.horizon**2
        planning = 8 * jnp.sqrt(d * jnp.log1p(growth) * union)
        second = 8 * squared * jnp.sqrt(d * jnp.log1p(growth * squared**2 / d) * union)
        rest = 4 * jnp.sqrt(d) * union + 1  # √λ·B = 1
        radii = [planning + rest, jnp.sqrt(d) * planning + rest, second + 4 * squared * union + 1]
        scaled = jnp.asarray(self.radius_scale, task.dtype) * jnp.stack(radii)
        return state._replace(radii=scaled, levels=state.levels._replace(radius=scaled[:1]))

    def _variance(self, state: PlusState, task: Task, pair: Array) -> tuple[Array, Regressor]:
        """σ̄², an upper estimate of the variance of V(s'), and the regressor of V²."""
        shifted, horizon = state.plan.value - least(state.plan.value), task.horizon
        first, second = (
            regressor(task, self.coordinates(task), v, pair) for v in (shifted, shifted**2)
        )
        mean = jnp.clip(first.prediction(state.levels), 0, horizon)
        square = jnp.clip(second.prediction(state.squares), 0, horizon**2)
        errors = (
            2 * horizon * state.radii[1] * jnp.sqrt(first.squared_width(state.levels)),
            state.radii[2] * jnp.sqrt(second.squared_width(state.squares)),
        )
        estimate = square - mean**2 + sum(jnp.minimum(horizon**2, error) for error in errors)
        return jnp.maximum(horizon**2 / task.dimension.astype(task.dtype), estimate), second

    def sample(self, state: PlusState, task: Task, row: Transitions) -> Sample:
        sample = super().sample(state, task, row)
        variance, _ = self._variance(state, task, task.pair(row.states, row.actions))
        return sample._replace(weight=sample.weight / variance)

    def observe(
        self, state: PlusState, task: Task, transitions: Transitions
    ) -> tuple[PlusState, Integer[Array, " M"]]:
        squared = (state.plan.value - least(state.plan.value)) ** 2
        samples = lax.map(
            lambda r: sample_of(task, self.coordinates(task), squared, r), transitions
        )
        state, level = super().observe(state, task, transitions)
        state = state._replace(
            squares=absorb(state.squares, self.schedule(task), samples),
            rounds=count_up(state.rounds, transitions.counts.sum()),
        )
        return self._with_radii(state, task), level

    def gain(
        self, state: PlusState, task: Task, s: Integer[Array, ""], action: Integer[Array, ""]
    ) -> Float[Array, ""]:
        variance, second = self._variance(state, task, task.pair(s, action))
        weighted = super().gain(state, task, s, action) / variance
        return jnp.maximum(weighted, second.squared_width(state.squares))


def uclk_plus(
    radius_scale: ArrayLike = 1.0,
    *,
    delta: ArrayLike = 0.05,
    centred: bool = True,
    planner: str | Planner = "closed-form",
    tol: ArrayLike | None = None,
) -> UclkPlus:
    """UCLK+, with the arguments of `upac_uclk`. λ is 1/B², and all three radii are scaled."""
    return UclkPlus(**optimistic_settings(radius_scale, delta, 1.0, centred, planner, tol))
