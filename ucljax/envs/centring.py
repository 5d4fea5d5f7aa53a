"""Finding θ₀ and N for arbitrary features. It needs a rank, so it runs on the host."""

import numpy as np
from jaxtyping import Float

from ucljax.envs.inputs import refuse_any, rounding_slack

WELL_SCALED = 128.0


def feature_sizes(features: Float[np.ndarray, "S A K d"]) -> Float[np.ndarray, " d"]:
    """The most that each feature can add to φ_V for |V| ≤ 1; 1 for a feature that is zero."""
    sizes = np.abs(features).sum(axis=2).max(axis=(0, 1))
    return np.where(sizes > 0, sizes, 1)


def rescaling(features: Float[np.ndarray, "S A K d"]) -> Float[np.ndarray, " d"]:
    """Powers of two that bring badly scaled features near size 1, and 1 for the others."""
    exponents = np.log2(feature_sizes(features))
    return np.where(np.abs(exponents) > np.log2(WELL_SCALED), 2 ** np.round(exponents), 1)


def centre(
    features: Float[np.ndarray, "S A K d"],
) -> tuple[Float[np.ndarray, " d"], Float[np.ndarray, "d n"]]:
    """θ₀, the least θ whose rows sum to one, and a basis N of the directions that keep them so."""
    sizes, d = feature_sizes(features), features.shape[-1]
    sums = (features.sum(axis=2) / sizes).reshape(-1, d)
    left, singular, right = np.linalg.svd(sums, full_matrices=len(sums) < d)
    # Rounding in the row sums must not count as rank: solving through it would reveal θ*.
    slack = rounding_slack(np.count_nonzero(features.any(axis=3), axis=2))
    rank = int(np.sum(np.abs(left[:, : len(singular)] * singular).max(axis=0) > np.max(slack)))
    solution = right[:rank].T @ (left[:, :rank].sum(axis=0) / singular[:rank])
    fitted = (sums @ solution).reshape(features.shape[:2])
    missed = np.abs(fitted - 1) / (10 * slack)  # one bad row drags the fit of the others along
    worst = (missed > 1) & (missed == missed.max())
    refuse_any(worst, fitted, "no theta makes all rows sum to 1; the best gives")
    basis = np.linalg.qr(right[rank:].T / sizes[:, None])[0]
    return solution / sizes - basis @ (basis.T @ (solution / sizes)), basis


def effective_dimension(centred_features: Float[np.ndarray, "K n P"]) -> int:
    """The number of directions in which the kernel can really vary."""
    rows = np.moveaxis(centred_features, 1, 2).reshape(-1, centred_features.shape[1])
    singular = np.linalg.svdvals(rows)
    return int(np.sum(singular > 1e-9 * max(singular[0], 1e-3)))
