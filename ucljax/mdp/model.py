"""A linear kernel MDP: a task, and the parameter that the agent has to learn."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ucljax.core.arrays import contract
from ucljax.mdp.task import Task


class MDP(NamedTuple):
    """P(s'|s,a) = ⟨φ(s'|s,a), θ*⟩. Agents get `task` alone."""

    task: Task
    theta: Float[Array, "d B"]
    start: Float[Array, " S"]  # the distribution of the first state
    truth: Float[Array, "K P"] | None = None  # a kernel outside the span; θ is then its nearest

    @property
    def kernel(self) -> Float[Array, "K P"]:
        """The probability of each successor of each pair."""
        if self.truth is not None:
            return self.truth
        features = jnp.swapaxes(self.task.raw.features, 0, 1)
        kernel = jnp.maximum(contract(features, self.theta[:, None]), 0)
        # Padded actions have no mass, and a user's rows may miss 1 by rounding.
        sums = kernel.sum(axis=0, keepdims=True)
        return kernel / jnp.where(sums == 0, 1, sums)

    @property
    def transitions(self) -> Float[Array, "S A S"]:
        """P as a dense table."""
        task, kernel = self.task, self.kernel
        if task.successors is not None:
            pairs = jnp.arange(kernel.shape[1])[None]
            table = jnp.zeros((task.states, kernel.shape[1]), task.dtype)
            kernel = table.at[task.successors, pairs].add(kernel)
        return kernel.reshape(task.states, -1, task.states).T
