"""Optimal values of a table too large to pad into the kernels' arrays, by sparse products."""

import numpy as np
import scipy  # its submodules load on first use
from jaxtyping import Float

from ucljax.core.precision import precision_of
from ucljax.envs.rewards import Scaled

_NEGLIGIBLE = precision_of(np.float64).negligible
_GAP_WORK = 10**9  # multiplications, for the smallest gap: a few seconds


def iterated(
    kernel: scipy.sparse.csr_array, rewards: Scaled, gamma: float
) -> tuple[Float[np.ndarray, " S"], float]:
    """V* and the smallest gap, in the agent's units, by relative value iteration."""
    paid = np.ascontiguousarray(np.where(rewards.available, rewards.rewards, -np.inf).T)
    value, bound, horizon = np.zeros(kernel.shape[1]), 1.0, 1 / (1 - gamma)
    while True:
        q = paid + gamma * (kernel @ value).reshape(paid.shape)
        best = q.max(axis=0)
        change = best - value
        # The span of the change shrinks by γ or more, until only rounding is left.
        if (bound := min(gamma * bound, np.ptp(change))) < 0.01 * _NEGLIGIBLE * (1 - gamma):
            break
        value = best - best.min()
    gaps = (best - q).ravel()
    policy = q.argmax(axis=0) * len(value) + np.arange(len(value))
    value = best + gamma * horizon * change.mean()
    return value, _smallest_gap(
        kernel, policy, np.where(gaps > _NEGLIGIBLE * horizon, gaps, np.inf), gamma
    )


def _smallest_gap(
    kernel: scipy.sparse.csr_array, best: np.ndarray, gaps: np.ndarray, gamma: float
) -> float:
    """The least of A(s,a)/(1 − E γ^τ), where τ is the time of the first return to s after a.

    Pairs are tried in the order of a lower bound until none can win; NaN if work runs out first.
    """
    states, pairs = len(best), np.arange(len(gaps))
    floors = gaps / (1 - gamma * kernel[pairs, pairs % states])
    onward, smallest, work = (gamma * kernel[best].T).tocsr(), np.inf, 0
    for pair in np.argsort(floors):
        state, returned = pair % states, 0.0
        if floors[pair] >= smallest * (1 - 1e-9):
            break
        if work > _GAP_WORK:
            return np.nan
        mass = gamma * kernel[[pair]].toarray()[0]
        while mass.sum() > _NEGLIGIBLE * (1 - gamma) and gaps[pair] / (1 - returned) < smallest:
            returned, mass[state] = returned + mass[state], 0
            mass, work = onward @ mass, work + onward.nnz + 2 * states
        smallest = min(smallest, gaps[pair] / (1 - returned))
    return smallest
