"""A linear kernel MDP: a task, and the parameter that the agent has to learn."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ucljax.core.arrays import contract
from ucljax.core.checks import check_shapes, checked_index
from ucljax.mdp.task import Task


class MDP(NamedTuple):
    """P(s'|s,a) = ⟨φ(s'|s,a), θ*⟩. Agents get `task` alone."""

    task: Task
    theta: Float[Array, "d B"]
    start: Float[Array, " S"]  # the distribution of the first state, or of its source
    truth: Float[Array, "K P"] | None = None  # a kernel outside the span; θ is then its nearest

    @property
    def kernel(self) -> Float[Array, "K P"]:
        """The probability of each successor of each pair."""
        if self.task.sources is not None:
            raise ValueError("this model's states cannot be listed, so it has no table of values")
        shape = (self.task.raw.features.shape[1], len(self.task.blocks))
        check_shapes("this task", theta=(self.theta, shape), start=(self.start, [self.task.states]))
        if self.truth is not None:
            return self.truth
        kernel = jnp.maximum(rows_of(self.task, self.theta), 0)
        # Padded actions have no mass, and a user's rows may miss 1 by rounding.
        sums = kernel.sum(axis=0, keepdims=True)
        return kernel / jnp.where(sums == 0, 1, sums)

    @property
    def transitions(self) -> Float[Array, "S A S"]:
        """P as a dense table."""
        return dense_table(self.task, self.kernel)


def rows_of(task: Task, theta: Float[Array, "d B"]) -> Float[Array, "K P"]:
    """⟨φ, θ⟩ for each successor of each pair."""
    return contract(jnp.swapaxes(task.raw.features, 0, 1), theta[:, None])


def dense_table(task: Task, rows: Float[Array, "K P"]) -> Float[Array, "S A S"]:
    """Rows by successor and pair, as a table by state, action and next state."""
    if task.successors is not None:
        table = jnp.zeros((task.states + 1, rows.shape[1]), task.dtype)
        table = table.at[task.successors, jnp.arange(rows.shape[1])[None]].add(rows)
        rows = table[:-1]
        if task.restart is not None:
            rows += task.restart[:, None] * table[-1:]
    return rows.reshape(task.states, -1, task.states).T


def model(task: Task, theta: Float[ArrayLike, " d"], start: ArrayLike = 0) -> MDP:
    """The model P(s'|s,a) = ⟨φ(s'|s,a), θ⟩ on a task's features. θ may be traced.

    θ is in the coordinates of the features as they were given, and is trusted to make the rows
    distributions. For a tabular task it has the shape of `MDP.theta`. `start` is the first state,
    or its distribution.

    >>> import jax, ucljax
    >>> task = ucljax.envs.hard(jax.random.key(0), d=2).task
    >>> print(f"{ucljax.model(task, [0.05, 1.0]).transitions[0, 1, 1]:.2f}")
    0.15
    """
    theta = jnp.asarray(theta, task.dtype)
    theta = theta[:, None] if theta.ndim == 1 else theta
    check_shapes("this task", theta=(theta, (task.raw.features.shape[1], len(task.blocks))))
    if jnp.ndim(start) == 0:
        start = jax.nn.one_hot(checked_index("start", start, task.value_size), task.value_size)
    return MDP(task, theta * task.units.features[:, None], jnp.asarray(start, task.dtype))
