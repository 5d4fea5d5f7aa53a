"""A linear kernel MDP: a task, and the parameter that the agent has to learn."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer

from ucljax.core.arrays import contract
from ucljax.core.precision import checked
from ucljax.mdp.task import Coordinates, Task, Units


class MDP(NamedTuple):
    """P(s'|s,a) = ⟨φ(s'|s,a), θ*⟩. Agents get `task` alone."""

    task: Task
    theta: Float[Array, "d B"]
    start: Float[Array, " S"]  # the distribution of the first state

    @property
    def kernel(self) -> Float[Array, "K P"]:
        """The probability of each successor of each pair."""
        features = jnp.swapaxes(self.task.raw.features, 0, 1)
        return jnp.maximum(contract(features, self.theta[:, None]), 0)

    @property
    def transitions(self) -> Float[Array, "S A S"]:
        """P as a dense table."""
        task, kernel = self.task, self.kernel
        if task.successors is not None:
            pairs = jnp.arange(kernel.shape[1])[None]
            table = jnp.zeros((task.states, kernel.shape[1]), task.dtype)
            kernel = table.at[task.successors, pairs].add(kernel)
        return kernel.reshape(task.states, -1, task.states).T


def checked_gamma(gamma: ArrayLike) -> ArrayLike:
    """The discount, if it lies in [0, 1)."""
    return checked("gamma", gamma, lambda g: (g >= 0) & (g < 1), "in [0, 1)")


def zero_sum_basis(size: int, dtype: DTypeLike) -> Float[Array, "size size-1"]:
    """Helmert's orthonormal basis of the vectors whose entries sum to zero."""
    row, column = jnp.arange(size, dtype=dtype)[:, None], jnp.arange(1, size, dtype=dtype)[None]
    entries = jnp.where(row == column, -column, (row < column).astype(dtype))
    return entries / jnp.sqrt(column * (column + 1))


def linear_mdp(
    features: Float[Array, "S A K d"],
    theta: Float[Array, " d"] | Float[Array, "S A d"],
    rewards: Float[Array, "S A"],
    *,
    gamma: ArrayLike,
    norm_bound: ArrayLike,
    offset: Float[Array, " d"],
    basis: Float[Array, "d n"],
    support: Bool[Array, "S A K"] | None = None,
    successors: Integer[Array, "S A K"] | None = None,
) -> MDP:
    """Centre a model whose θ₀ (`offset`) and N (`basis`) are known. It starts in state 0.

    A `theta` with a row per pair gives each pair its own block, all with one θ₀ and N.
    The arrays are trusted: rewards lie in [0, 1], and rows are distributions.
    """
    states, actions, _, width = features.shape
    dtype = features.dtype

    def pairs_last(array: Array) -> Array:
        return jnp.moveaxis(array, (1, 0), (-2, -1)).reshape(*array.shape[2:], -1)

    theta = theta[:, None] if theta.ndim == 1 else pairs_last(theta)
    blocks = theta.shape[1]
    if basis.shape[1] == 0:  # nothing to learn; one idle direction keeps the shapes non-empty
        basis = jnp.zeros((width, 1), dtype)
    features = pairs_last(features)
    by_feature = jnp.swapaxes(features, 0, 1)
    bound = jnp.asarray(norm_bound, dtype)
    base = contract(by_feature, offset[:, None, None])
    task = Task(
        rewards=rewards,
        units=Units(*jnp.array([1, 0, 1], dtype)),
        gamma=jnp.asarray(checked_gamma(gamma), dtype),
        raw=Coordinates(jnp.zeros_like(base), features, jnp.eye(width, dtype=dtype), bound),
        centred=Coordinates(
            base=base,
            features=contract(by_feature[:, :, None], basis[:, None, :, None]),
            basis=basis,
            norm_bound=jnp.sqrt(jnp.maximum(bound**2 - blocks * jnp.sum(offset**2), 0)),
        ),
        dimension=jnp.int32(width * blocks),
        actions=jnp.int32(actions),
        blocks=jnp.arange(blocks, dtype=jnp.int32),
        support=None if support is None else pairs_last(support),
        successors=None if successors is None else pairs_last(successors).astype(jnp.int32),
    )
    return MDP(task, theta, start=jnp.eye(1, states, dtype=dtype)[0])
