"""A true kernel outside the span of the features: its nearest θ, and how far it lies."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ucljax.core.arrays import contract
from ucljax.mdp.model import MDP, rows_of
from ucljax.mdp.task import Task


@jax.jit
def nearest_theta(task: Task, truth: Float[Array, "K P"]) -> Float[Array, "d 1"]:
    """The θ whose rows sum to one and fit `truth` in least squares, over the available pairs."""
    base, features, basis, _, offset = task.centred
    played = jnp.broadcast_to(task.allowed, task.rewards.shape).T.reshape(1, -1)
    rows = jnp.where(played[None], jnp.swapaxes(features, 0, 1), 0).reshape(basis.shape[1], -1)
    z = jnp.linalg.lstsq(rows.T, (truth - base).ravel())[0]
    return offset + contract(basis.T, z[:, None])[:, None]


def distance_from_span(mdp: MDP) -> Float[Array, ""] | None:
    """max over pairs of the total variation between P and ⟨φ, θ⟩; None if P is that by design."""
    if mdp.truth is None:
        return None
    return jnp.abs(mdp.truth - rows_of(mdp.task, mdp.theta)).sum(axis=0).max() / 2
