"""Value-targeted regression: from transitions to samples."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ucljax.agents.protocol import Transitions
from ucljax.confidence.levels import Levels, Sample
from ucljax.core.arrays import contract
from ucljax.core.loops import each
from ucljax.core.precision import precision_of
from ucljax.mdp.features import Features
from ucljax.mdp.task import Task


def sample_of(task: Task, features: Features, value: Array, row: Transitions) -> Sample:
    """One row of transitions as a sample with regressor x and target V(s') − k."""
    pair, visits = task.pair(row.states, row.actions), row.counts.sum()
    known, x = features.at_pair(task, value, pair)
    weight = visits.astype(task.dtype)
    reached = jnp.sum(row.counts.astype(task.dtype) * value[row.next_states])
    target = reached / jnp.maximum(weight, 1)
    rounding = contract(x, x) <= (precision_of(task.dtype).negligible * task.horizon) ** 2
    return Sample(x, target - known, jnp.where(rounding, 0, weight), task.block(pair), visits)


def samples_of(task: Task, features: Features, value: Array, transitions: Transitions) -> Sample:
    """A sample for each row."""
    return each(lambda row: sample_of(task, features, value, row), transitions)


def information(levels: Levels, index: Array | int, sample: Sample) -> Float[Array, ""]:
    """w·‖x‖² in one level's Σ⁻¹ norm: what a sample adds to it, relative to what it holds."""
    return sample.weight * levels.ellipsoid(index, sample.block).squared_width(sample.regressor)
