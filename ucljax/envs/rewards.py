"""A user's rewards: which actions they rule out, and how the rest map into [0, 1].

Until that last step, a reward of −inf marks an action that is unavailable.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Bool, Float

from ucljax.core.precision import is_traced, precision_of
from ucljax.envs import inputs
from ucljax.envs.inputs import INDICES, Names
from ucljax.mdp.task import Task, Units

Rewards = Float[np.ndarray, "S A"]
Mask = Bool[np.ndarray, "S A"]

_TINY_RANGE = 1e-6  # stretched even inside [0, 1], or its gaps would pass for rounding
_MEANT_DECIMALS = 3  # rewards that differ within these were meant to differ
_DWARFED = 0.001  # of the range: the least default ε is then ten times what most rewards span


def checked_shape(rewards: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Rewards by transition, or else by pair."""
    if rewards.shape in (shape[:1], (shape[0], 1), (1, shape[0]), shape[:2]):
        return np.broadcast_to(rewards.reshape(shape[0], -1), shape[:2])
    if rewards.shape != shape[:3]:
        raise ValueError(
            f"rewards must have shape {shape[:1]}, {shape[:2]} or that of the transitions, "
            f"got {rewards.shape}"
        )
    return rewards


def offered(rewards: np.ndarray, available: Any) -> Mask:
    """The pairs that neither the user's mask nor a reward of −inf takes away."""
    shape = rewards.shape[:2]
    mask = np.ones(shape) if available is None else inputs.numbers("available", available)
    if mask.shape != shape:
        raise ValueError(f"available must have shape {shape}, got {mask.shape}")
    inputs.refuse_any((mask != 0) & (mask != 1), mask, "available must be true or false")
    return (mask == 1) & ~np.isneginf(rewards).reshape(*shape, -1).all(axis=2)


def masked(rewards: Rewards, available: Mask, names: Names = INDICES) -> Rewards:
    """Rewards that are finite or −inf, with some action left in every state."""
    rewards = np.where(available, rewards, -np.inf)
    inputs.refuse_any(~(rewards < np.inf), rewards, "rewards must be finite or -inf", names)
    if len(stuck := np.flatnonzero(np.isneginf(rewards).all(axis=1))):
        others = f" (nor have {len(stuck) - 1:,} more)" * (len(stuck) > 1)
        raise ValueError(
            f"{names.place(stuck[0])} has no available action{others}. If episodes end there, "
            "give it an action that leads to the start, or to itself"
        )
    return rewards


def penalised(rewards: Rewards, gamma: ArrayLike | None) -> Mask:
    """The actions that are optimal under no kernel: r(s,a) < max r(s,·) − γH·(r̄ − ρ).

    Here r̄ is the greatest reward and ρ = min_s max_a r(s,a), so that ρH ≤ V* ≤ r̄H.
    """
    if gamma is None or is_traced(gamma):
        return np.zeros(rewards.shape, bool)
    best, discount = rewards.max(axis=1, keepdims=True), inputs.scalar("gamma", gamma)
    high, low = float(best.max()), float(best.min())
    margin = discount / (1 - discount) * (high - low) + 1e-9 * max(abs(high), abs(low))
    return np.isfinite(rewards) & (rewards < best - margin)


class Scaled(NamedTuple):
    """Rewards as agents see them, and the way back."""

    rewards: Rewards  # 0 where unavailable
    available: Mask
    scale: float
    shift: float
    span: float

    def given_to(self, task: Task) -> Task:
        """A task of these rewards, with their units and mask."""
        scale, shift, span = (jnp.asarray(number, task.dtype) for number in self[2:])
        mask = None if self.available.all() else jnp.asarray(self.available)
        return task._replace(units=Units(scale, shift, span, task.units.features), available=mask)


def scaled(
    rewards: Rewards, gamma: ArrayLike | None, dtype: DTypeLike, names: Names = INDICES
) -> Scaled:
    """Mask what a penalty rules out at γ, if one is given, and map the rest into [0, 1]."""
    if (ruled_out := penalised(rewards, gamma)).any():
        inputs.note(
            f"{ruled_out.sum():,} of {rewards.size:,} state-action pairs pay too little to be "
            f"optimal under any kernel at gamma = {gamma}, so they are masked: "
            + names.pairs(ruled_out)
        )
    available = np.isfinite(rewards) & ~ruled_out
    kept = rewards[available]
    low, high = float(kept.min()), float(kept.max())
    _check_outliers(np.where(available, rewards, np.nan), dtype, names)
    # Averaging a constant over s' leaves rounding, which is no range to stretch.
    span = high - low if high - low > 1e-14 * max(abs(low), abs(high)) else 1.0
    as_given = low >= 0 and high <= 1 + 1e-12 and span > _TINY_RANGE
    scale, shift = (1.0, 0.0) if as_given else (span, low)
    unit = ((np.where(available, rewards, shift) - shift) / scale).clip(0, 1)
    return Scaled(unit, available, scale, shift, span)


def _check_outliers(rewards: Rewards, dtype: DTypeLike, names: Names) -> None:
    """Refuse rewards so far apart that most differences are rounding, and point out a penalty."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    finite = rewards[np.isfinite(rewards)].clip(-1e300, 1e300)
    distinct = np.unique(finite.round(_MEANT_DECIMALS))
    if len(distinct) < 2:
        return
    half, span = len(distinct) // 2, np.ptp(distinct)
    narrowest = np.min(distinct[half:] - distinct[:-half])  # of the ranges that hold most of them
    if not 100 * precision_of(dtype).negligible * span <= narrowest <= 1e-9 * np.finfo(dtype).max:
        far = np.unravel_index(
            np.nanargmax(np.abs(rewards / 2 - distinct[half] / 2)), rewards.shape
        )
        raise ValueError(
            f"the rewards are too far apart for {dtype}: beside {rewards[far]:.8g} at "
            f"{names.place(*far)}, the differences between the others are lost. Bring it closer, "
            "or make the actions that lead there unavailable"
            + ("" if dtype == np.float64 else ", or use float64")
        )
    if distinct[0] < 0 and distinct[-1] - distinct[min(half, len(distinct) - 2)] < _DWARFED * span:
        far = np.unravel_index(np.nanargmin(rewards), rewards.shape)
        inputs.note(
            f"the reward {rewards[far]:.8g} at {names.place(*far)} dwarfs the others, but does "
            "not rule its action out, so it stays. The default epsilons and the radius grow with "
            "it; if it is a penalty, make the actions that lead to it unavailable"
        )
