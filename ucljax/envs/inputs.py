"""Reading a user's arrays: types, layouts, and checks that name the entry at fault."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Integer

Layout = Literal["SAS", "ASS", "SSA"] | None

NEGATIVE = -1e-6  # float32 rounding in ⟨φ, θ⟩
_AXES = {"SAS": (0, 1, 2), "ASS": (1, 0, 2), "SSA": (0, 2, 1)}  # of state, action and successor
_LISTED = 6


class ModelNote(UserWarning):
    """A choice that was made for the user while reading a model."""


def note(message: str) -> None:
    """Tell the user of a choice made for them."""
    warnings.warn(message, ModelNote, stacklevel=4)


class Names(NamedTuple):
    """What the user calls each state and action; by default, its index."""

    states: Sequence[Any] = range(2**31)
    actions: Sequence[Any] = range(2**31)

    def place(self, *index: Any) -> str:
        """A state, a pair, a transition or one feature of it, in words."""
        axes = {"state": self.states, "action": self.actions, "successor": self.states}
        labels = (axes | {"feature": range(2**31)}).items()
        return ", ".join(f"{axis} {own[i]}" for (axis, own), i in zip(labels, index, strict=False))

    def pairs(self, chosen: Bool[np.ndarray, "S A"]) -> str:
        """The first few of some pairs, in words."""
        listed = [self.place(*pair) for pair in np.argwhere(chosen)[:_LISTED]]
        return "; ".join(listed + ["..."] * int(chosen.sum() > _LISTED))


INDICES = Names()


def on_device(tree: Any, dtype: DTypeLike) -> Any:
    """NumPy arrays as JAX's, with the real ones in `dtype`."""

    def convert(leaf: Any) -> Any:
        return jnp.asarray(leaf, dtype if leaf.dtype.kind == "f" else None)

    return jax.tree.map(convert, tree)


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


def refuse_any(
    faulty: np.ndarray, values: np.ndarray, message: str, names: Names = INDICES
) -> None:
    """Raise for the first faulty entry of an array whose axes are state, action, successor."""
    if faulty.any():
        index = tuple(np.argwhere(faulty)[0])
        raise ValueError(f"{message}: {values[index]:.8g} at {names.place(*index)}")


def finite(name: str, array: np.ndarray) -> np.ndarray:
    """`array`, which has the state as its first axis, if it holds no NaN or infinity."""
    refuse_any(~np.isfinite(array), array, f"{name} must be finite")
    return array


def fitting_layouts(shape: tuple[int, ...]) -> list[str]:
    """The layouts that a table of this shape may have."""
    return [
        layout for layout, (state, _, reached) in _AXES.items() if shape[state] == shape[reached]
    ]


def layout_of(name: str, shape: tuple[int, ...], layout: Layout) -> str:
    """[S,A,S], [A,S,S] as in pymdptoolbox, or [S,S,A] as in MATLAB's toolbox."""
    if layout not in (*_AXES, None):
        raise ValueError(f"layout must be 'SAS', 'ASS' or 'SSA', got {layout!r}")
    allowed = [layout] if layout else list(_AXES)
    fits = [each for each in fitting_layouts(shape) if each in allowed]
    if not fits:
        expected = " or ".join(f"[{','.join(each)}]" for each in allowed)
        raise ValueError(f"the axes of {name} must begin {expected}, got shape {shape}")
    if len(fits) > 1 and shape[0] > 1:
        note(
            f"S = A = {shape[0]}, so {name} is read as [S,A,S]; "
            "for [A,S,S] or [S,S,A] give layout='ASS' or 'SSA'"
        )
    return fits[0]


def state_first(table: np.ndarray, layout: str) -> np.ndarray:
    """A table by transition, as [S,A,S]. One by state or by pair stays as it is."""
    return np.moveaxis(table, _AXES[layout], (0, 1, 2)) if table.ndim >= 3 else table


def rounding_slack(entries: np.ndarray | int) -> np.ndarray | float:
    """How far from 1 a row of this many entries, each written to six decimals, may sum."""
    return 1e-5 + 5e-7 * entries


def check_sums(name: str, sums: np.ndarray, entries: np.ndarray, names: Names = INDICES) -> None:
    """Refuse a row that has entries and misses 1 by more than rounding."""
    missed = (entries > 0) & (np.abs(sums - 1) > rounding_slack(entries))
    refuse_any(missed, sums, f"each row of {name} must sum to 1", names)


def distributions(name: str, table: Float[np.ndarray, "S A K"]) -> Float[np.ndarray, "S A K"]:
    """`table` with rows that sum to exactly 1, if they miss it by rounding at most, or are zero."""
    refuse_any(finite(name, table) < NEGATIVE, table, f"{name} must not be negative")
    check_sums(name, table.sum(axis=-1), np.count_nonzero(table, axis=-1))
    table = table.clip(0)
    return table / table.sum(axis=-1, keepdims=True).clip(0.5)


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
