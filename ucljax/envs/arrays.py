"""Models and tasks from a user's features. These check and centre on the host."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Bool, Float, Integer

from ucljax.core.precision import is_traced
from ucljax.envs import centring, inputs
from ucljax.envs.inputs import Layout, on_device
from ucljax.envs.rewards import Mask, Scaled, checked_shape, masked, offered, scaled
from ucljax.envs.tasks import checked_gamma, linear_task, pairs_last
from ucljax.mdp.model import MDP, model
from ucljax.mdp.span import nearest_theta
from ucljax.mdp.task import Task


class _Given(NamedTuple):
    """A user's arrays by state and action. Features are zero where a pair is unavailable."""

    features: Float[np.ndarray, "S A K d"]
    successors: Integer[np.ndarray, "S A K"] | None
    rewards: Float[np.ndarray, "S A *K"]
    available: Mask
    layout: str


def _read(features: Any, rewards: Any, successors: Any, available: Any, layout: Layout) -> _Given:
    table = inputs.numbers("features", features)
    if table.ndim != 4:
        raise ValueError(f"features must have shape [S,A,S,d], got {table.shape}")
    found = inputs.layout_of("features", table.shape, layout) if successors is None else "SAS"
    table = inputs.state_first(table, found)
    paid = checked_shape(inputs.state_first(inputs.numbers("rewards", rewards), found), table.shape)
    mask = offered(paid, available) & table.any(axis=(2, 3))
    table = inputs.finite("features", np.where(mask[:, :, None, None], table, 0))
    if successors is not None:
        successors = inputs.checked_successors(successors, table.shape[:3])
    return _Given(table, successors, paid, mask, found)


def _filled(table: np.ndarray | None, available: Mask) -> Any:
    """An unavailable pair as a copy of its state's first available one, so it constrains no θ."""
    if table is None or available.all():
        return table
    actions = np.where(available, np.arange(available.shape[1]), available.argmax(axis=1)[:, None])
    return table[np.arange(len(table))[:, None], actions]


@jax.ensure_compile_time_eval()
def _centred_task(
    features: Float[np.ndarray, "S A K d"],
    successors: Integer[np.ndarray, "S A K"] | None,
    rewards: Scaled,
    gamma: ArrayLike,
    norm_bound: float,
    dtype: DTypeLike,
) -> Task:
    features, successors = (_filled(table, rewards.available) for table in (features, successors))
    offset, basis = centring.centre(features)
    if not np.linalg.norm(offset) * (1 - 1e-4) <= norm_bound < np.inf:
        raise ValueError(
            f"norm_bound must be finite and at least {np.linalg.norm(offset):.6g}, the least norm "
            f"of a theta whose rows sum to 1; got {norm_bound}"
        )
    support = features.any(axis=3)
    arrays = (features, rewards.rewards, offset, basis, None if support.all() else support)
    task = jax.jit(linear_task)(*on_device((*arrays, successors), dtype), 0.0, norm_bound)

    # Remove what rounding left in the row sums, or x would change when a constant is added to V.
    share = pairs_last(np.abs(features / centring.feature_sizes(features)).sum(axis=3))
    share = np.asarray(share) / np.asarray(share).sum(axis=0)
    base, psi = np.asarray(task.centred.base), np.asarray(task.centred.features)
    base, psi = on_device(
        (base + share * (1 - base.sum(axis=0)), psi - share[:, None] * psi.sum(axis=0)), dtype
    )
    centred = task.centred._replace(base=base, features=psi)
    return rewards.given_to(task._replace(gamma=jnp.asarray(gamma, task.dtype), centred=centred))


def task(
    features: Float[ArrayLike, "S A K d"],
    rewards: Float[ArrayLike, "S A"],
    gamma: ArrayLike = 0.9,
    norm_bound: float = 1.0,
    *,
    available: Bool[ArrayLike, "S A"] | None = None,
    successors: Integer[ArrayLike, "S A K"] | None = None,
    layout: Layout = "SAS",
    dtype: DTypeLike = float,
) -> Task:
    """What an agent needs to act in an outside environment whose ‖θ*‖ is at most `norm_bound`.

    The arguments are those of `from_features`. Here P = θ₁·stay + θ₂·swap:

    >>> features = np.stack([np.eye(2), np.eye(2)[::-1]], axis=-1)[:, None]
    >>> task(features, rewards=[0, 1]).states
    2
    """
    given = _read(features, rewards, successors, available, layout)
    if given.rewards.ndim == 3:
        raise ValueError("a task has no kernel to average rewards over s' with: give them as [S,A]")
    gamma, bound = checked_gamma(gamma), inputs.scalar("norm_bound", norm_bound)
    paid = scaled(masked(given.rewards, given.available), gamma, dtype)
    return _centred_task(given.features, given.successors, paid, gamma, bound, dtype)


def checked_theta(theta: Any, size: int) -> Float[np.ndarray, " d"]:
    """θ*, if it has a finite number for each feature."""
    weights = inputs.numbers("theta", theta).ravel()
    if weights.shape != (size,) or not np.isfinite(weights).all():
        raise ValueError(
            f"theta must be {size} finite numbers, one per feature, "
            f"got {np.array2string(weights, threshold=8)}"
        )
    return weights


def _true_kernel(given: _Given, theta: Any, transitions: Any) -> Float[np.ndarray, "S A K"]:
    if transitions is None:
        if theta is None:
            raise ValueError("features need theta, or the true transitions")
        rows = given.features @ checked_theta(theta, given.features.shape[3])
        empty = given.available & ~rows.any(axis=2)
        inputs.refuse_any(empty, rows.sum(axis=2), "each row of features @ theta must sum to 1")
        return inputs.distributions("features @ theta", rows)
    rows = inputs.state_first(inputs.numbers("transitions", transitions), given.layout)
    if rows.shape != given.features.shape[:3]:
        raise ValueError(
            "transitions must be shaped like the features without their last axis, "
            f"{given.features.shape[:3]} by state, action and successor; got {rows.shape}"
        )
    return inputs.distributions("transitions", np.where(given.available[:, :, None], rows, 0))


def from_features(
    features: Float[ArrayLike, "S A K d"],
    theta: Float[ArrayLike, " d"] | None = None,
    rewards: Float[ArrayLike, "S ..."] | None = None,
    gamma: ArrayLike = 0.9,
    *,
    transitions: Float[ArrayLike, "S A K"] | None = None,
    norm_bound: float | None = None,
    start: ArrayLike = 0,
    available: Bool[ArrayLike, "S A"] | None = None,
    successors: Integer[ArrayLike, "S A K"] | None = None,
    layout: Layout = None,
    dtype: DTypeLike = float,
) -> MDP:
    """The model P(s'|s,a) = ⟨features[s,a,s'], theta⟩.

    Args:
        features: [S,A,S,d], or [S,A,K,d] with `successors`.
        theta: θ*. It may be traced if `norm_bound` is given, and is then trusted.
        rewards: per state, per pair or per transition, in any units.
        gamma: the discount.
        transitions: the true kernel, which may lie outside the span of the features. θ* is then
            its least-squares fit, and `theta` is not needed.
        norm_bound: B ≥ ‖θ*‖. By default the least power of two that is, after features whose size
            is off by more than a factor of 128 have been rescaled.
        start: the first state, or its distribution.
        available: which actions each state has. A reward of −inf, a row of zeros, or a penalty
            that no kernel can make up for also takes an action away.
        successors: for a sparse model, the state that each of a pair's K entries leads to.
        layout: "SAS", "ASS" or "SSA", the first three axes. By default the shape decides.
        dtype: float32 or float64; by default the widest that is enabled.

    >>> features = np.stack([np.eye(2), np.eye(2)[::-1]], axis=-1)[:, None]
    >>> from_features(features, theta=[0.75, 0.25], rewards=[0, 1]).transitions[0].tolist()
    [[0.75, 0.25]]
    """
    if rewards is None:
        raise ValueError("from_features needs rewards")
    if theta is not None and is_traced(theta):
        if norm_bound is None or transitions is not None:
            raise ValueError("a traced theta needs norm_bound, and takes no transitions")
        shape: Any = {"available": available, "successors": successors, "layout": layout}
        known = task(features, rewards, gamma, norm_bound, **shape, dtype=dtype)
        first = start if is_traced(start) else inputs.start_distribution(start, known.states)
        return model(known, theta, first)
    given, gamma = _read(features, rewards, successors, available, layout), checked_gamma(gamma)
    kernel, expected = _true_kernel(given, theta, transitions), given.rewards
    if expected.ndim == 3:
        expected = np.sum(np.where(kernel > 0, expected, 0) * kernel, axis=2)
    paid = scaled(masked(expected, kernel.any(axis=2)), gamma, dtype)
    table, kernel = (_filled(part, paid.available) for part in (given.features, kernel))
    truth = None if transitions is None else pairs_last(on_device(kernel, dtype))

    factors = centring.rescaling(table) if norm_bound is None else np.ones(table.shape[3])
    if (factors != 1).any():
        inputs.note(
            f"features {np.array2string(np.flatnonzero(factors != 1), threshold=8)} were "
            "rescaled to size 1, and theta to match; give norm_bound to keep them as they are"
        )
    table = table / factors
    weights = None if theta is None else checked_theta(theta, len(factors)) * factors
    if truth is not None:
        unbounded = _centred_task(table, given.successors, paid, gamma, 1e18, dtype)
        fit = np.asarray(nearest_theta(unbounded, truth), float).ravel()
        if weights is not None and not np.allclose(table @ weights, table @ fit, atol=1e-5):
            inputs.note("theta is replaced by the features' least-squares fit to the transitions")
        weights = fit
    assert weights is not None

    norm = float(np.linalg.norm(weights))
    default = 2 ** np.ceil(np.log2(norm) - 1e-6)
    bound = inputs.scalar("norm_bound", default if norm_bound is None else norm_bound)
    if not norm <= bound * (1 + 1e-5):
        raise ValueError(f"theta has norm {norm:.6g}, above norm_bound = {bound:.6g}")
    known = _centred_task(table, given.successors, paid, gamma, max(bound, norm), dtype)
    base, psi, basis, *_ = map(np.asarray, known.centred)
    rebuilt = (base + np.einsum("knp,n->kp", psi, weights @ basis)).reshape(
        len(base), -1, len(table)
    )
    error = np.abs(rebuilt.T - (kernel if truth is None else table @ weights))
    inputs.refuse_any(
        error > 1e-3, error, "the features are too ill-conditioned to centre; the error in P is"
    )
    known = known._replace(units=known.units._replace(features=on_device(factors, dtype)))
    first = inputs.start_distribution(start, len(table))
    return MDP(known, on_device(weights[:, None], dtype), on_device(first, dtype), truth)
