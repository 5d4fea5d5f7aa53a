"""Models and tasks from a user's arrays. These check and centre on the host, outside `jit`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float, Integer

from ucljax.envs import centring, inputs
from ucljax.envs.inputs import Layout
from ucljax.envs.tasks import checked_gamma, linear_task, pairs_last, tabular_task
from ucljax.mdp.model import MDP
from ucljax.mdp.task import Task


def _on_device(tree: Any, dtype: DTypeLike) -> Any:
    def convert(leaf: Any) -> Any:
        return jnp.asarray(leaf, dtype if leaf.dtype.kind == "f" else None)

    return jax.tree.map(convert, tree)


def _read_features(
    features: ArrayLike, successors: ArrayLike | None, layout: Layout
) -> tuple[Float[np.ndarray, "S A K d"], Integer[np.ndarray, "S A K"] | None, bool]:
    table = inputs.numbers("features", features)
    if table.ndim != 4:
        raise ValueError(f"features must have shape [S,A,S,d], got {table.shape}")
    swapped = successors is None and inputs.action_first("features", table.shape, layout)
    table = inputs.finite("features", table.swapaxes(0, 1) if swapped else table)
    if successors is None:
        return table, None, swapped
    return table, inputs.checked_successors(successors, table.shape[:3]), swapped


def _centred_task(
    features: Float[np.ndarray, "S A K d"],
    successors: Integer[np.ndarray, "S A K"] | None,
    rewards: Float[np.ndarray, "S A"],
    gamma: ArrayLike,
    norm_bound: float,
    dtype: DTypeLike,
) -> Task:
    offset, basis = centring.centre(features)
    if not np.linalg.norm(offset) * (1 - 1e-4) <= norm_bound < np.inf:
        raise ValueError(
            f"norm_bound must be finite and at least {np.linalg.norm(offset):.6g}, the least norm "
            f"of a theta whose rows sum to 1; got {norm_bound}"
        )
    scaled, units = inputs.in_unit_range(rewards)
    support = features.any(axis=3)
    arrays = (features, scaled, offset, basis, None if support.all() else support, successors)
    task = jax.jit(linear_task)(*_on_device(arrays, dtype), checked_gamma(gamma), norm_bound)

    # Remove what rounding left in the row sums, or x would change when a constant is added to V.
    share = pairs_last(np.abs(features / centring.feature_sizes(features)).sum(axis=3))
    share = np.asarray(share) / np.asarray(share).sum(axis=0)
    base, psi = np.asarray(task.centred.base), np.asarray(task.centred.features)
    base, psi = _on_device(
        (base + share * (1 - base.sum(axis=0)), psi - share[:, None] * psi.sum(axis=0)), dtype
    )
    return task._replace(
        units=_on_device(units._replace(features=task.units.features), dtype),
        centred=task.centred._replace(base=base, features=psi),
    )


def task(
    features: Float[ArrayLike, "S A K d"],
    rewards: Float[ArrayLike, "S A"],
    gamma: ArrayLike = 0.9,
    norm_bound: float = 1.0,
    *,
    successors: Integer[ArrayLike, "S A K"] | None = None,
    layout: Layout = "SAS",
    dtype: DTypeLike = float,
) -> Task:
    """What an agent needs to act in an outside environment whose ‖θ*‖ is at most `norm_bound`."""
    table, reached, swapped = _read_features(features, successors, layout)
    expected = inputs.expected_rewards(rewards, table.shape, None, swapped)
    return _centred_task(
        table, reached, expected, gamma, inputs.scalar("norm_bound", norm_bound), dtype
    )


def from_features(
    features: Float[ArrayLike, "S A K d"],
    theta: Float[ArrayLike, " d"],
    rewards: Float[ArrayLike, "S ..."],
    gamma: ArrayLike = 0.9,
    *,
    norm_bound: float | None = None,
    start: ArrayLike = 0,
    successors: Integer[ArrayLike, "S A K"] | None = None,
    layout: Layout = None,
    dtype: DTypeLike = float,
) -> MDP:
    """The model P(s'|s,a) = ⟨features[s,a,s'], theta⟩.

    Args:
        features: [S,A,S,d], or [S,A,K,d] with `successors`.
        theta: θ*.
        rewards: per state, per pair or per transition, in any units.
        gamma: the discount.
        norm_bound: B ≥ ‖θ*‖. By default the least power of two that is, after features whose size
            is off by more than a factor of 128 have been rescaled.
        start: the first state, or its distribution.
        successors: for a sparse model, the state that each of a pair's K entries leads to.
        layout: "SAS", or "ASS" for features that begin [A,S,S]. By default the shape decides.
        dtype: float32 or float64; by default the widest that is enabled.
    """
    table, reached, swapped = _read_features(features, successors, layout)
    weights = inputs.numbers("theta", theta).ravel()
    if weights.shape != table.shape[3:] or not np.isfinite(weights).all():
        raise ValueError(
            f"theta must be {table.shape[3]} finite numbers, one per feature, "
            f"got {np.array2string(weights, threshold=8)}"
        )
    kernel = inputs.distributions("features @ theta", table @ weights)

    factors = np.ones(len(weights))
    if norm_bound is None:
        factors = centring.rescaling(table)
        if (factors != 1).any():
            inputs.note(
                f"features {np.array2string(np.flatnonzero(factors != 1), threshold=8)} were "
                "rescaled to size 1, and theta to match; give norm_bound to keep them as they are"
            )
        table, weights = table / factors, weights * factors
        norm_bound = 2 ** np.ceil(np.log2(np.linalg.norm(weights)) - 1e-6)
    norm, bound = float(np.linalg.norm(weights)), inputs.scalar("norm_bound", norm_bound)
    if not norm <= bound * (1 + 1e-5):
        raise ValueError(f"theta has norm {norm:.6g}, above norm_bound = {bound:.6g}")

    expected = inputs.expected_rewards(rewards, table.shape, kernel, swapped)
    known = _centred_task(table, reached, expected, gamma, max(bound, norm), dtype)
    base, psi, basis, *_ = map(np.asarray, known.centred)
    rebuilt = base + np.einsum("knp,n->kp", psi, weights @ basis)
    error = np.abs(rebuilt.reshape(len(base), -1, len(table)).T - kernel)
    inputs.refuse_any(
        error > 1e-3, error, "the features are too ill-conditioned to centre; the error in P is"
    )
    first = inputs.start_distribution(start, len(table))
    known = known._replace(units=known.units._replace(features=_on_device(factors, dtype)))
    return MDP(known, *_on_device((weights[:, None], first), dtype))


def from_tabular(
    transitions: Float[ArrayLike, "S A S"],
    rewards: Float[ArrayLike, "S ..."],
    gamma: ArrayLike = 0.9,
    *,
    norm_bound: float | None = None,
    start: ArrayLike = 0,
    layout: Layout = None,
    dtype: DTypeLike = float,
) -> MDP:
    """A table of transitions, as a model with one-hot features: d = S²A, stored by blocks.

    The agent is not told which transitions are possible. `norm_bound` is √(SA) by default, which
    holds for every table. The other arguments are those of `from_features`.
    """
    table = inputs.numbers("transitions", transitions)
    if table.ndim != 3:
        raise ValueError(f"transitions must have shape [S,A,S] or [A,S,S], got {table.shape}")
    swapped = inputs.action_first("transitions", table.shape, layout)
    kernel = inputs.distributions("transitions", table.swapaxes(0, 1) if swapped else table)
    scaled, units = inputs.in_unit_range(
        inputs.expected_rewards(rewards, kernel.shape, kernel, swapped)
    )
    bound = np.sqrt(scaled.size) if norm_bound is None else inputs.scalar("norm_bound", norm_bound)
    if not np.linalg.norm(kernel) * (1 - 1e-5) <= bound < np.inf:
        raise ValueError(
            f"the transitions have norm {np.linalg.norm(kernel):.6g}, "
            f"so norm_bound cannot be {bound:.6g}"
        )
    known = jax.jit(tabular_task)(_on_device(scaled, dtype), checked_gamma(gamma), bound)
    first = inputs.start_distribution(start, len(kernel))
    return MDP(
        known._replace(units=_on_device(units._replace(features=known.units.features), dtype)),
        *_on_device((pairs_last(kernel), first), dtype),
    )
