"""The two tabular benchmarks of Strehl and Littman (2008)."""

import operator

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import ArrayLike

from ucljax.core.precision import checked
from ucljax.envs.tables import table_of
from ucljax.envs.tabular import Support, model_of
from ucljax.mdp.model import MDP

# One level of a longer river would take over 100 GB.
_MAX_RIVER = 2000


def riverswim(
    states: int = 6,
    gamma: ArrayLike = 0.9,
    dtype: DTypeLike = float,
    *,
    support: Support = "unknown",
) -> MDP:
    """A chain where swimming left (action 0) is easy and pays 5, and right is hard and pays 10,000.

    It starts in state 1 or 2.

    >>> print(riverswim(3).transitions[1, 1])  # back, stay and on, when swimming right
    [0.1 0.6 0.3]
    """
    checked(
        "states",
        operator.index(states),
        lambda n: 2 <= n <= _MAX_RIVER,
        f"from 2 to {_MAX_RIVER} for riverswim",
    )
    left = np.eye(states, k=-1)
    left[0, 0] = 1
    right = 0.1 * np.eye(states, k=-1) + 0.6 * np.eye(states) + 0.3 * np.eye(states, k=1)
    right[0, 0], right[-1, -2:] = 0.7, (0.7, 0.3)
    rewards = np.zeros((states, 2))
    rewards[0, 0], rewards[-1, 1] = 5, 0.3 * 10_000
    start = np.isin(np.arange(states), (1, 2))
    transitions = np.stack([left, right], axis=1)
    table = table_of(transitions, rewards, start=start / start.sum(), layout="SAS")
    return model_of(table._replace(penalties=False), gamma, support, dtype)


def sixarms(
    gamma: ArrayLike = 0.9, dtype: DTypeLike = float, *, support: Support = "unknown"
) -> MDP:
    """A hub (state 0) and six rooms; the less likely a room is to be reached, the more it pays.

    >>> print(sixarms().transitions[0, :, 1:].diagonal())
    [1.   0.15 0.1  0.05 0.03 0.01]
    """
    arms = np.arange(6)
    success = np.array([1, 0.15, 0.10, 0.05, 0.03, 0.01])
    stays = np.eye(6, dtype=bool)
    stays[0] = arms != 4
    transitions = np.zeros((7, 6, 7))
    transitions[0, :, 0], transitions[0, arms, arms + 1] = 1 - success, success
    transitions[1:, :, 0], transitions[arms + 1, :, arms + 1] = ~stays, stays
    rewards = np.zeros((7, 6))
    rewards[1:] = stays * np.array([50, 133, 300, 800, 1660, 6000])[:, None]
    return model_of(table_of(transitions, rewards)._replace(penalties=False), gamma, support, dtype)
