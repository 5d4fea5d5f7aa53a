"""When a count has stopped growing.

A flat last decade proves nothing while the agent has yet to find the reward. So in no seed may the
policy's gap or the agent's optimism exceed ε, in any state that the policy can reach.
"""

import math

import numpy as np

GROWTH = {10: 0.01, 100: 0.05}  # the most that a total may gain over so many times the rounds


def before(rounds: np.ndarray, factor: int = 10) -> np.ndarray:
    """For each round, the index of the last that is at most 1/`factor` of it; else -1."""
    return np.searchsorted(factor * rounds, rounds, side="right") - 1


def steady(final: np.ndarray, earlier: np.ndarray, factor: int = 10) -> np.ndarray:
    """Whether a total has grown little in `factor` times the rounds."""
    return (final == earlier) | (final < (1 + GROWTH[factor]) * earlier)


def flat(totals: np.ndarray, rounds: np.ndarray) -> np.ndarray:
    """Whether a total was steady up to each round. One quiet decade can be a lull."""

    def over(factor: int) -> np.ndarray:
        indices = before(rounds, factor)
        earlier = totals[indices]
        earlier[indices < 0] = math.nan
        return steady(totals, earlier, factor)

    return np.logical_and.reduce([over(factor) for factor in GROWTH])


def still_to_learn(
    value_error: np.ndarray, reachable_gap: np.ndarray, flat_regret: np.ndarray, finest: float
) -> np.ndarray:
    """By seed and round, the gap below which counts may yet grow.

    It is any gap until the error of the agent's values has fallen tenfold, or below the `finest` ε.
    Where the agent shows no values, or the store has none, it is any gap while regret grows.
    """
    exploring = value_error > np.maximum(value_error[:, :1] / 10, finest)
    unknown = np.where(flat_regret, 0, math.inf)
    left = np.where(np.isnan(value_error), unknown, np.where(exploring, math.inf, value_error))
    return np.fmax(left, reachable_gap)
