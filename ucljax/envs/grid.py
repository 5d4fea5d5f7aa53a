"""A sparse family of any size: a grid whose moves mix d wind patterns."""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from ucljax.core.forms import seed_kernel
from ucljax.core.precision import real
from ucljax.core.streams import stream_of, uniform_pairs
from ucljax.envs.families import check_sizes, mixed
from ucljax.envs.tasks import checked_gamma, knowing_gamma
from ucljax.mdp.model import MDP


def gridworld(
    key: PRNGKeyArray,
    states: int = 64,
    d: int = 8,
    gamma: ArrayLike = 0.9,
    dtype: DTypeLike = float,
) -> MDP:
    """Cells in rows of ⌈√S⌉, with four moves and five successors: north, east, south, west, stay.

    Each of the d patterns gives each cell a wind in one random direction. Under a pattern, half
    of the time the wind moves the agent; otherwise its own move does, unless that faces the wind.
    Walls stop both. θ* ~ Dirichlet(1) mixes the patterns, r(s,a) = r(s) ~ U(0,1) and B = 1.

    >>> import jax
    >>> gridworld(jax.random.key(0), states=9, d=2).task.successors[:, 4].tolist()  # the middle
    [1, 5, 7, 3, 4]
    """
    check_sizes(states=states, d=d)
    mdp = _gridworld(key, real(checked_gamma(gamma)), states=states, d=d, dtype=dtype)
    return knowing_gamma(mdp, gamma)


@seed_kernel
def _gridworld(key: PRNGKeyArray, gamma: Array, *, states: int, d: int, dtype: DTypeLike) -> MDP:
    width = math.isqrt(states - 1) + 1
    cell = jnp.arange(states)[:, None]
    across, down = jnp.array([[0, 1, 0, -1, 0]]), jnp.array([[-1, 0, 1, 0, 0]])
    column, neighbour = cell % width + across, cell + across + width * down
    free = (column >= 0) & (column < width) & (neighbour >= 0) & (neighbour < states)

    draws, spare = uniform_pairs(stream_of(key), *jnp.ogrid[:d, : 1 + states])
    wind = (4 * draws[:, 1:].T).astype(int)[:, None, None, :]
    action, slot = jnp.arange(4)[None, :, None, None], jnp.arange(4)[None, None, :, None]
    steered = (slot == action) & (action != (wind + 2) % 4)
    moving = jnp.where(
        free[:, None, :4, None], ((slot == wind).astype(dtype) + steered.astype(dtype)) / 2, 0
    )
    kernels = jnp.concatenate([moving, 1 - moving.sum(axis=2, keepdims=True)], axis=2)
    return mixed(
        kernels,
        weights=-jnp.log(draws[:, 0]),
        rewards=spare[0, 1:],
        gamma=gamma,
        d=jnp.asarray(d),
        support=kernels.any(axis=3),
        successors=jnp.broadcast_to(jnp.where(free, neighbour, cell)[:, None], (states, 4, 5)),
    )
