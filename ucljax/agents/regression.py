"""Value-targeted regression: from transitions to samples."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Integer

from ucljax.agents.protocol import Transitions
from ucljax.confidence import Levels, Sample, Schedule, inherit, squared_width
from ucljax.core.arrays import contract, take
from ucljax.core.loops import when
from ucljax.core.precision import precision_of
from ucljax.mdp.task import Coordinates, Task


class Regressor(NamedTuple):
    """P·V = known + ⟨x, z⟩ at one pair."""

    known: Float[Array, ""]
    x: Float[Array, " n"]
    block: Integer[Array, ""]
    informative: Bool[Array, ""]  # x is more than rounding

    def squared_width(self, levels: Levels, index: Array | int = 0) -> Float[Array, ""]:
        """‖x‖² in one level's Σ⁻¹ norm: the relative information in one visit."""
        width = squared_width(levels, jnp.asarray(index, jnp.int32), self.x, self.block)
        return jnp.where(self.informative, width, 0)

    def prediction(self, levels: Levels) -> Float[Array, ""]:
        """The first level's estimate of P·V."""
        return self.known + contract(take(levels.estimate[0], self.block, axis=1), self.x)


def regressor(
    task: Task, coordinates: Coordinates, value: Float[Array, " S"], pair: Integer[Array, ""]
) -> Regressor:
    """The regressor of one pair under V."""
    reached = value if task.successors is None else value[task.successors_of(pair)]
    known = contract(take(coordinates.base, pair, axis=1), reached)
    x = contract(take(coordinates.features, pair, axis=2), reached[:, None])
    rounding = precision_of(task.dtype).negligible * task.horizon
    return Regressor(known, x, task.block(pair), ~(contract(x, x) <= rounding**2))


def sample_of(
    task: Task, coordinates: Coordinates, value: Float[Array, " S"], row: Transitions
) -> Sample:
    """One row of transitions as a sample with target V(s'). Its weight is 0 if it is no use."""
    known, x, block, informative = regressor(
        task, coordinates, value, task.pair(row.states, row.actions)
    )
    visits = row.counts.sum().astype(task.dtype)
    reached = jnp.sum(row.counts.astype(task.dtype) * value[row.next_states])
    target = reached / jnp.maximum(visits, 1) - known
    return Sample(x, target, jnp.where(informative, visits, 0), block)


def absorb(levels: Levels, schedule: Schedule, samples: Sample) -> Levels:
    """Add a batch of samples to a stack of one level."""

    def add(levels: Levels, sample: Sample) -> tuple[Levels, None]:
        first = jnp.int32(0)
        return when(sample.weight != 0, lambda s: inherit(s, schedule, sample, first), levels), None

    return lax.scan(add, levels, samples)[0]
