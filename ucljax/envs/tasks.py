"""Tasks from trusted arrays, in the layout of the kernels."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, Shaped

from ucljax.core.arrays import contract
from ucljax.core.precision import checked, is_traced
from ucljax.mdp.model import MDP
from ucljax.mdp.task import Coordinates, Task, Units


def checked_gamma(gamma: ArrayLike) -> ArrayLike:
    """The discount, if it lies in [0, 1)."""
    return checked("gamma", gamma, lambda g: (g >= 0) & (g < 1), "in [0, 1)")


def zero_sum_basis(size: int, dtype: DTypeLike) -> Float[Array, "size size-1"]:
    """Helmert's orthonormal basis of the vectors whose entries sum to zero."""
    row, column = jnp.arange(size, dtype=dtype)[:, None], jnp.arange(1, size, dtype=dtype)[None]
    entries = jnp.where(row == column, -column, (row < column).astype(dtype))
    return entries / jnp.sqrt(column * (column + 1))


def pairs_last(table: Shaped[ArrayLike, "S A *rest"]) -> Shaped[Array, "*rest P"]:
    """A table by state and action, in the layout of the kernels."""
    return jnp.moveaxis(table, (1, 0), (-2, -1)).reshape(*np.shape(table)[2:], -1)


def linear_task(
    features: Float[Array, "#S #A K d"],
    rewards: Float[Array, "S A"],
    offset: Float[Array, " d"],
    basis: Float[Array, "d n"],
    support: Bool[Array, "S A K"] | None,
    successors: Integer[Array, "S A K"] | None,
    gamma: ArrayLike,
    norm_bound: ArrayLike,
) -> Task:
    """Centre features whose θ₀ (`offset`) and N (`basis`) are known.

    The arrays are trusted: rewards lie in [0, 1], and some θ makes the rows distributions.
    """
    width, dtype = features.shape[-1], features.dtype
    if basis.shape[1] == 0:  # nothing to learn; one idle direction keeps the shapes non-empty
        basis = jnp.zeros((width, 1), dtype)
    features = pairs_last(features)
    by_feature = jnp.swapaxes(features, 0, 1)
    bound, one = jnp.asarray(norm_bound, dtype), jnp.ones((), dtype)
    axes, origin = jnp.eye(width, dtype=dtype), jnp.zeros((width, 1), dtype)
    base = contract(by_feature, offset[:, None, None])
    return Task(
        rewards=rewards,
        units=Units(one, 0 * one, one, jnp.ones(width, dtype)),
        gamma=jnp.asarray(gamma, dtype),
        raw=Coordinates(jnp.zeros_like(base), features, axes, bound, origin),
        centred=Coordinates(
            base=base,
            features=contract(by_feature[:, :, None], basis[:, None, :, None]),
            basis=basis,
            norm_bound=jnp.sqrt(jnp.maximum(bound**2 - jnp.sum(offset**2), 0)),
            offset=offset[:, None],
        ),
        dimension=jnp.int32(width),
        actions=jnp.int32(rewards.shape[1]),
        blocks=jnp.zeros(1, jnp.int32),
        support=None if support is None else pairs_last(support),
        successors=None if successors is None else pairs_last(successors).astype(jnp.int32),
    )


def knowing_gamma(mdp: MDP, gamma: ArrayLike) -> MDP:
    """A model made inside `jit` keeps a γ that is known, so that agents can check it at once."""
    if is_traced(gamma) or not is_traced(mdp.task.gamma):
        return mdp
    known: Any = np.asarray(gamma, mdp.task.dtype)
    return mdp._replace(task=mdp.task._replace(gamma=known))


def from_state_zero(task: Task, theta: Float[Array, " d"]) -> MDP:
    """The model with one block of θ whose runs start in state 0."""
    return MDP(task, theta[:, None], start=jnp.eye(1, task.states, dtype=task.dtype)[0])
