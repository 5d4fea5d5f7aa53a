"""UCRL-VTR (Ayoub et al. 2020), discounted: one level, and a new plan every round."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Integer, PRNGKeyArray

from ucljax.agents.greedy import State
from ucljax.agents.optimism import OptimisticAgent, optimistic_settings
from ucljax.agents.protocol import Transitions
from ucljax.agents.regression import absorb, sample_of
from ucljax.confidence import Levels, Sample
from ucljax.core.arrays import count_up
from ucljax.mdp.task import Task
from ucljax.planning import evi
from ucljax.planning.dual import Planner


class VtrState(NamedTuple):
    """Everything that UCRL-VTR carries from round to round."""

    levels: Levels
    plan: evi.Plan
    priority: Integer[Array, " A"]
    level_samples: Integer[Array, " 1"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UcrlVtr(OptimisticAgent[State]):
    """The agent that `ucrl_vtr` makes."""

    def prior(self, key: PRNGKeyArray, task: Task, accuracy: Float[ArrayLike, ""]) -> Any:
        return VtrState(**self.first_fields(key, task, accuracy))

    def sample(self, state: State, task: Task, row: Transitions) -> Sample:
        """One row of transitions, regressed on the plan's V."""
        return sample_of(task, self.coordinates(task), state.plan.value, row)

    def observe(
        self, state: State, task: Task, transitions: Transitions
    ) -> tuple[State, Integer[Array, " M"]]:
        samples = lax.map(functools.partial(self.sample, state, task), transitions)
        used = samples.weight != 0
        visits = jnp.where(used, transitions.counts.sum(axis=1), 0).sum()
        state = state._replace(
            levels=absorb(state.levels, self.schedule(task), samples),
            level_samples=count_up(state.level_samples, visits),
        )
        return self.replan(state), used.astype(jnp.int32)

    def replan(self, state: State) -> State:
        """Open the next plan."""
        return state._replace(plan=evi.reopen(state.plan))

    def gain(
        self, state: State, task: Task, s: Integer[Array, ""], action: Integer[Array, ""]
    ) -> Float[Array, ""]:
        return self.regressor(state, task, s, action).squared_width(state.levels)


def ucrl_vtr(
    radius_scale: ArrayLike = 1.0,
    *,
    delta: ArrayLike = 0.05,
    ridge: ArrayLike = 1.0,
    centred: bool = True,
    planner: str | Planner = "closed-form",
    tol: ArrayLike | None = None,
) -> UcrlVtr[VtrState]:
    """UCRL-VTR, with the radius, the planner and the arguments of `upac_uclk`."""
    return UcrlVtr(**optimistic_settings(radius_scale, delta, ridge, centred, planner, tol))
