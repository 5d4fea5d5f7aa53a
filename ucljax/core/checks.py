"""Checks of what XLA would broadcast or clamp in silence."""

from collections.abc import Sequence

import chex
import jax.numpy as jnp
from jaxtyping import ArrayLike

from ucljax.core.precision import checked, is_traced

Shape = Sequence[int | set[int] | None]  # as in chex: None is any length, and a set a choice


def check_shapes(owner: str, **arrays: tuple[ArrayLike, Shape]) -> None:
    """Refuse, by name, an array that does not have the shape beside it. It costs nothing to run."""
    for name, (array, shape) in arrays.items():
        chex.assert_shape(
            jnp.asarray(array) if isinstance(array, int | float) else array,
            tuple(shape),
            custom_message=f"{name} does not fit {owner}.",
            exception_type=ValueError,
        )


def checked_index(name: str, index: ArrayLike, size: int) -> ArrayLike:
    """A single index. One that is known to be out of range is refused."""
    if jnp.ndim(index):
        raise ValueError(f"{name} must be one index, got shape {jnp.shape(index)}: use jax.vmap")
    if not is_traced(index):
        rule = f"from 0 to {size - 1}"
        checked(name, index, lambda i: (i >= 0) & (i < size) & (i % 1 == 0), rule)
    return index
