"""The parts of an optimistic agent: its estimator, and its rule for replanning."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from ucljax.agents.optimism import Estimator, Optimist, State
from ucljax.agents.protocol import STATIC, Transitions
from ucljax.agents.regression import information, sample_of
from ucljax.confidence.levels import Levels, Sample, Schedule, assign_level
from ucljax.mdp.task import Task

Radius = Callable[[Optimist, Task, Array, Array], Array]


def self_normalised_radius(agent: Optimist, task: Task, level: Array, log_det: Array) -> Array:
    """(H/2)·√(log det(Σ^l/λ) + 2·log(l(l+1)/δ)) + √λ·B_z, which `radius_scale` multiplies."""
    union = 2 * jnp.log(level * (level + 1) / jnp.asarray(agent.delta, task.dtype))
    bias = jnp.sqrt(jnp.asarray(agent.ridge, task.dtype)) * agent.coordinates(task).norm_bound
    return task.horizon / 2 * jnp.sqrt(log_det + union) + bias


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ridge(Estimator):
    """Ridge regression with unit weights, on each of a stack of levels."""

    inheritance: ArrayLike = 0.0
    levels: int = dataclasses.field(default=1, metadata=STATIC)
    radius: Radius = dataclasses.field(default=self_normalised_radius, metadata=STATIC)
    discount: Callable[[Array], Array] | None = dataclasses.field(default=None, metadata=STATIC)

    def schedule(self, agent: Optimist, task: Task) -> Schedule:
        share: Callable = self.discount or (lambda level: self.inheritance)

        def radius(level: Array, log_det: Array) -> Array:
            unscaled = jnp.asarray(self.radius(agent, task, level, log_det), task.dtype)
            return jnp.asarray(agent.radius_scale, task.dtype) * unscaled

        threshold = jnp.sqrt(task.dimension.astype(task.dtype)) * task.horizon
        return Schedule(jnp.asarray(agent.ridge), threshold, radius, share).in_dtype(task.dtype)

    def sample(self, agent: Optimist, state: State, task: Task, row: Transitions) -> Sample:
        return sample_of(task, agent.features, state.plan.value, row)

    def gain(self, agent: Optimist, state: State, task: Task, row: Transitions) -> Array:
        sample = self.sample(agent, state, task, row)
        level = assign_level(state.levels, self.schedule(agent, task), sample)
        return information(state.levels, jnp.clip(level, 1, self.levels) - 1, sample)


class EveryRound(NamedTuple):
    """Plan after every observation."""

    @property
    def relapses(self) -> bool:
        return False

    def due(self, levels: Levels) -> bool:
        return True

    def after_sweep(self, levels: Levels, done: Bool[Array, ""]) -> "EveryRound":
        return self


class OnDoubling(NamedTuple):
    """Plan whenever det Σ has doubled since the last plan."""

    threshold: Float[ArrayLike, ""] = -math.inf  # on log det

    @property
    def relapses(self) -> bool:
        """Once the radius has grown enough, a bad action is played until its samples double."""
        return True

    def due(self, levels: Levels) -> Bool[Array, ""]:
        return levels.log_det[0] >= self.threshold

    def after_sweep(self, levels: Levels, done: Bool[Array, ""]) -> "OnDoubling":
        return OnDoubling(jnp.where(done, levels.log_det[0] + math.log(2), self.threshold))
