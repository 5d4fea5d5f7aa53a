"""What all built-in agents share: a plan to some tolerance, and its greedy policy."""

import dataclasses
from typing import Any, TypeVar

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer

from ucljax.agents.protocol import Agent
from ucljax.core.precision import non_negative, positive, setting
from ucljax.mdp.task import Task
from ucljax.planning.iteration import greedy, tolerance

State = TypeVar("State", bound=Any)  # a named tuple with a `plan` and a `priority`

STATIC = {"static": True}  # marks a field that is compiled in, where the others are traced


@dataclasses.dataclass(frozen=True)
class GreedyAgent(Agent[State]):
    """An agent that plays the best action of `state.plan.q`."""

    radius_scale: ArrayLike
    tol: ArrayLike | None

    def tolerance(self, task: Task, accuracy: ArrayLike) -> Float[Array, ""]:
        """The tolerance of this agent's plans on a task."""
        return tolerance(task.gamma, task.dtype, accuracy, self.tol)

    def check(self, gamma: ArrayLike, dtype: DTypeLike, accuracy: ArrayLike) -> None:
        tolerance(gamma, dtype, accuracy, self.tol)

    def policy(self, state: State, task: Task) -> Integer[Array, " S"]:
        return greedy(state.plan.q, state.priority)

    def sound(self, state: State, task: Task) -> Bool[Array, ""]:
        return jnp.isfinite(state.plan.value.sum() + state.plan.tol + self.radius_scale)


def greedy_settings(radius_scale: ArrayLike, tol: ArrayLike | None) -> dict[str, Any]:
    """The checked fields of a `GreedyAgent`."""
    return {
        "radius_scale": non_negative("radius_scale", radius_scale),
        "tol": None if tol is None else positive("tol", tol),
    }


def checked_delta(delta: ArrayLike) -> ArrayLike:
    """δ, if it is a probability."""
    return setting("delta", delta, lambda p: (p > 0) & (p < 1), "in (0, 1)")
