"""Reading a user's arrays: types, layouts, and checks that name the entry at fault."""

import warnings
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Integer

from ucljax.mdp.task import Units

Layout = Literal["SAS", "ASS"] | None

_NEGATIVE = -1e-6  # float32 rounding in ⟨φ, θ⟩


class ModelNote(UserWarning):
    """A choice that was made for the user while reading a model."""


def note(message: str) -> None:
    """Tell the user of a choice made for them."""
    warnings.warn(message, ModelNote, stacklevel=4)


def numbers(name: str, value: Any) -> np.ndarray:
    """`value` as a non-empty float64 array."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths") from None
    if array.dtype.kind not in "biuf" or not array.size:
        raise ValueError(f"{name} must hold real numbers, got {array.size} of type {array.dtype}")
    return array.astype(np.float64)


def scalar(name: str, value: Any) -> float:
    """`value` as one number."""
    array = numbers(name, value)
    if array.size != 1:
        raise ValueError(f"{name} must be one number, got shape {array.shape}")
    return float(array.item())


def refuse_any(faulty: np.ndarray, values: np.ndarray, message: str) -> None:
    """Raise for the first faulty entry of an array whose axes are state, action, successor."""
    if faulty.any():
        index = tuple(np.argwhere(faulty)[0])
        axes = ("state", "action", "successor", "feature")
        place = ", ".join(f"{axis} {i}" for axis, i in zip(axes, index, strict=False))
        raise ValueError(f"{message}: {values[index]:.8g} at {place}")


def finite(name: str, array: np.ndarray) -> np.ndarray:
    """`array`, which has the state as its first axis, if it holds no NaN or infinity."""
    refuse_any(~np.isfinite(array), array, f"{name} must be finite")
    return array


def action_first(name: str, shape: tuple[int, ...], layout: Layout) -> bool:
    """Whether a table is [A,S,S], as in pymdptoolbox, rather than [S,A,S]."""
    if layout not in ("SAS", "ASS", None):
        raise ValueError(f"layout must be 'SAS' or 'ASS', got {layout!r}")
    fits = {"SAS": shape[0] == shape[2], "ASS": shape[1] == shape[2]}
    if not (fits[layout] if layout else any(fits.values())):
        expected = {"SAS": "[S,A,S]", "ASS": "[A,S,S]", None: "[S,A,S] or [A,S,S]"}[layout]
        raise ValueError(f"the axes of {name} must begin {expected}, got shape {shape}")
    if layout is None and all(fits.values()) and shape[0] > 1:
        note(f"S = A = {shape[0]}, so {name} is read as [S,A,S]; for [A,S,S] give layout='ASS'")
    return layout == "ASS" or not fits["SAS"]


def rounding_slack(entries: np.ndarray | int) -> np.ndarray | float:
    """How far from 1 a row of this many entries, each written to six decimals, may sum."""
    return 1e-5 + 5e-7 * entries


def distributions(name: str, table: Float[np.ndarray, "S A K"]) -> Float[np.ndarray, "S A K"]:
    """`table` with rows that sum to exactly 1, if they miss it by rounding at most."""
    refuse_any(finite(name, table) < _NEGATIVE, table, f"{name} must not be negative")
    sums = table.sum(axis=-1)
    missed = np.abs(sums - 1) > rounding_slack(np.count_nonzero(table, axis=-1))
    refuse_any(missed, sums, f"each row of {name} must sum to 1")
    table = table.clip(0)
    return table / table.sum(axis=-1, keepdims=True)


def checked_successors(successors: Any, shape: tuple[int, ...]) -> Integer[np.ndarray, "S A K"]:
    """The table of successor states of a sparse model."""
    table = numbers("successors", successors)
    if table.shape != shape:
        raise ValueError(f"successors must have shape {shape} like the features, got {table.shape}")
    valid = (table >= 0) & (table < shape[0]) & (table == np.round(table))
    refuse_any(~valid, table, f"successors must be states from 0 to {shape[0] - 1}")
    return table.astype(np.int32)


def start_distribution(start: Any, states: int) -> Float[np.ndarray, " S"]:
    """The distribution of the first state, from a state or a distribution."""
    given = numbers("start", start).ravel()
    if given.size == states and given.min() >= 0 and abs(given.sum() - 1) <= rounding_slack(states):
        return given / given.sum()
    if given.size == 1 and given[0] in range(states):
        return np.eye(1, states, int(given[0]))[0]
    raise ValueError(
        f"start must be a state from 0 to {states - 1}, or {states} probabilities that sum to 1; "
        f"got {np.array2string(given, threshold=8)}"
    )


def expected_rewards(
    rewards: Any, shape: tuple[int, ...], kernel: np.ndarray | None, swapped: bool
) -> Float[np.ndarray, "S A"]:
    """r(s,a) from rewards per state, per pair or, given the kernel, per transition."""
    table = numbers("rewards", rewards)
    if table.ndim == 3 and kernel is None:
        raise ValueError("a task has no kernel to average rewards over s' with: give them as [S,A]")
    if table.ndim == 3 and swapped:
        table = table.swapaxes(0, 1)
    if table.shape not in (shape[:1], shape[:2], shape[:3]):
        raise ValueError(
            f"rewards must have shape {shape[:1]}, {shape[:2]} or that of the transitions, "
            f"got {np.shape(rewards)}"
        )
    if finite("rewards", table).ndim == 3:
        return np.sum(table * kernel, axis=2)
    return np.broadcast_to(table.reshape(shape[0], -1), shape[:2])


def in_unit_range(rewards: Float[np.ndarray, "S A"]) -> tuple[Float[np.ndarray, "S A"], Units]:
    """Rewards mapped affinely into [0, 1], unless they lie there, and the way back."""
    low, high = float(rewards.min()), float(rewards.max())
    # Averaging a constant over s' leaves rounding, which is no range to stretch.
    span = high - low if high - low > 1e-14 * max(abs(low), abs(high)) else 1.0
    scale, shift = (1.0, 0.0) if low >= 0 and high <= 1 + 1e-12 else (span, low)
    units: Any = np.array([scale, shift, span])
    return ((rewards - shift) / scale).clip(0, 1), Units._make([*units, None])
