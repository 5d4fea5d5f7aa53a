"""The planners' problems in the space of θ, solved by CVXPY."""

import cvxpy as cp
import numpy as np

from tests.helpers import features_of
from ucljax.mdp.features import Features


def confidence_set(mdp, rng, size, centred=True, condition=30.0, shift=0.7):
    """ẑ, F and β of a random ellipsoid with longest half-axis `size`, `shift` radii from z*."""
    basis = np.asarray(Features(centred).coordinates(mdp.task).basis)
    truth = basis.T @ np.asarray(mdp.theta)
    features, blocks = truth.shape
    factors = []
    for _ in range(blocks):
        rotation = np.linalg.qr(rng.normal(size=(features, features)))[0]
        axes = size * np.geomspace(1, 1 / condition, features)
        factors.append(np.linalg.qr((rotation * axes).T[:, ::-1])[1][::-1, ::-1].T)
    factor, away = np.stack(factors, axis=-1), rng.normal(size=truth.shape)
    return truth + np.einsum("ijb,jb->ib", factor, shift * away / np.linalg.norm(away)), factor, 1.0


def valid_maxima(mdp, value, estimate, factor, radius, centred, own_row):
    """max P·V of each pair over the set's valid kernels; NaN where there is none."""
    task, features = mdp.task, features_of(mdp).swapaxes(0, 1)
    features = features.reshape(-1, *features.shape[2:])
    basis, theta = np.asarray(Features(centred).coordinates(task).basis), np.asarray(mdp.theta)
    fixed = theta - basis @ basis.T @ theta
    u = cp.Variable(estimate.shape)
    blocks = range(estimate.shape[1])
    theta = cp.hstack(
        [fixed[:, b] + basis @ (estimate[:, b] + factor[:, :, b] @ u[:, b]) for b in blocks]
    )
    maxima = []
    for pair, row in enumerate(features):
        rows = features[pair : pair + 1] if own_row else features
        constraints = [cp.norm(u, "fro") <= radius, rows.reshape(-1, theta.size) @ theta >= 0]
        if not centred:
            constraints.append(np.unique(rows.sum(axis=1).round(12), axis=0) @ theta == 1)
        problem = cp.Problem(cp.Maximize(value @ row @ theta), constraints)
        maxima.append(problem.solve(solver=cp.CLARABEL))
    return np.where(np.isfinite(maxima), maxima, np.nan)
