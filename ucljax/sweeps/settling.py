"""When a total over all time can be read off a finite run."""

import numpy as np

_SETTLED_GROWTH = 0.01


def settled(final: np.ndarray, decade_before: np.ndarray) -> np.ndarray:
    """Whether the last decade of rounds added under 1% to a mean count."""
    return (final == decade_before) | (final < (1 + _SETTLED_GROWTH) * decade_before)
