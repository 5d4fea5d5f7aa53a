"""UCLK (Zhou, He and Gu 2021): one level, and a new plan whenever det Σ has doubled."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

from ucljax.agents.greedy import State
from ucljax.agents.optimism import optimistic_settings
from ucljax.agents.vtr import UcrlVtr
from ucljax.confidence import Levels
from ucljax.core.loops import when
from ucljax.mdp.task import Task
from ucljax.planning import evi
from ucljax.planning.dual import Planner
from ucljax.planning.iteration import PlanStatus


class UclkState(NamedTuple):
    """Everything that UCLK carries from round to round."""

    levels: Levels
    plan: evi.Plan
    priority: Integer[Array, " A"]
    level_samples: Integer[Array, " 1"]
    next_plan: Float[Array, ""]  # the log det at which a plan is due


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Uclk(UcrlVtr[State]):
    """The agent that `uclk` makes."""

    def prior(self, key: PRNGKeyArray, task: Task, accuracy: Float[ArrayLike, ""]) -> Any:
        at_once = jnp.array(-jnp.inf, task.dtype)
        return UclkState(**self.first_fields(key, task, accuracy), next_plan=at_once)

    def needs_plan(self, state: State) -> Bool[Array, ""]:
        return state.levels.log_det[0] >= state.next_plan

    def plan_step(self, state: State, task: Task) -> tuple[State, PlanStatus]:
        state, status = super().plan_step(state, task)
        doubled = state.levels.log_det[0] + math.log(2)
        return state._replace(next_plan=jnp.where(status.done, doubled, state.next_plan)), status

    def replan(self, state: State) -> State:
        return when(self.needs_plan(state), super().replan, state)


def uclk(
    radius_scale: ArrayLike = 1.0,
    *,
    delta: ArrayLike = 0.05,
    ridge: ArrayLike = 1.0,
    centred: bool = True,
    planner: str | Planner = "closed-form",
    tol: ArrayLike | None = None,
) -> Uclk[UclkState]:
    """UCLK, with the radius, the planner and the arguments of `upac_uclk`."""
    return Uclk(**optimistic_settings(radius_scale, delta, ridge, centred, planner, tol))
