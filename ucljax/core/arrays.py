"""Small-array operations, in the forms that XLA compiles to tight vector loops.

Sums run over the leading axis, and the long axis (state-action pairs) goes last.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Integer, Shaped

from ucljax.core.forms import in_lockstep
from ucljax.core.gradients import highest, lowest

# Sums of up to SHORT terms are one unrolled expression. Longer ones go a GROUP at a time, which is
# as many rows as the cache and the registers follow well. Past LONG, library kernels win.
SHORT, GROUP, LONG = 12, 8, 128

Scalar = Float[Array, ""]
Count = Integer[Array, ""]


def groups(length: int) -> list[slice]:
    """Consecutive slices that cover `length` terms."""
    size = GROUP if SHORT < length <= LONG else length
    return [slice(first, min(first + size, length)) for first in range(0, length, size)]


def larger(a: ArrayLike, b: ArrayLike) -> Array:
    """The elementwise maximum in one instruction: a NaN in `a` is dropped, one in `b` kept."""
    return jnp.where(jnp.greater(a, b), a, b)


def smaller(a: ArrayLike, b: ArrayLike) -> Array:
    """The elementwise minimum, with the NaN rule of `larger`."""
    return jnp.where(jnp.less(a, b), a, b)


def _fold(pairwise: Callable, term: Callable, *operands: Array) -> Array:
    so_far: list[Array] = []
    for group in groups(len(operands[0])):
        terms = map(term, *(jnp.unstack(operand[group]) for operand in operands), strict=True)
        so_far = [functools.reduce(pairwise, terms, *map(stored, so_far))]
    return so_far[0]


def _reduce(pairwise: Callable, whole: Callable, terms: Array) -> Array:
    # A GPU's compiler takes minutes over long unrolled sums.
    if len(terms) > (SHORT if terms.size == len(terms) or in_lockstep() else LONG):
        return whole(terms)
    return _fold(pairwise, lambda term: term, terms)


def total(terms: Shaped[Array, "k *rest"]) -> Shaped[Array, " *rest"]:
    """The sum over the leading axis."""
    return _reduce(operator.add, functools.partial(jnp.sum, axis=0), terms)


def greatest(terms: Shaped[Array, "k *rest"]) -> Shaped[Array, " *rest"]:
    """The maximum over the leading axis."""
    return _reduce(larger, highest, terms)


def least(terms: Shaped[Array, "k *rest"]) -> Shaped[Array, " *rest"]:
    """The minimum over the leading axis."""
    return _reduce(smaller, lowest, terms)


def contract(a: Shaped[Array, "k ..."], b: Shaped[Array, "k ..."]) -> Shaped[Array, "..."]:
    """Σ_k a[k]·b[k], where a[k] and b[k] have one rank and broadcast."""
    if a.size == b.size == len(a) > SHORT or (in_lockstep() and len(a) <= LONG):
        return jnp.sum(a * b, axis=0)
    if len(a) <= LONG:
        return _fold(operator.add, lax.mul, a, b)
    vector, table = sorted((a, b), key=jnp.size)
    if vector.size == len(vector):  # einsum would transpose the table first
        flat = jnp.matmul(vector.ravel(), table.reshape(len(table), -1), precision="highest")
        return flat.reshape(table.shape[1:])
    return jnp.einsum("k...,k...->...", a, b, precision="highest")


def stored(value: Any) -> Any:
    """Compute `value` once. XLA would otherwise redo it for each element that depends on it."""
    if in_lockstep():  # arithmetic is nearly free there, and bytes are not
        return value
    return lax.optimization_barrier(value)


def take(array: Array, index: ArrayLike, axis: int = 0) -> Array:
    """The slice at a traced, non-negative index."""
    return lax.dynamic_index_in_dim(
        array, jnp.asarray(index), axis, keepdims=False, allow_negative_indices=False
    )


def put(array: Array, index: ArrayLike, value: ArrayLike, axis: int = 0) -> Array:
    """`array` with one slice replaced. `.at[].set` is a scatter, which a fused loop cannot hold."""
    return lax.dynamic_update_index_in_dim(
        array, jnp.asarray(value, array.dtype), index, axis, allow_negative_indices=False
    )


def count_up(counter: Array, amount: ArrayLike) -> Array:
    """`counter + amount`, stopping at the largest integer where a plain sum would wrap."""
    room = jnp.iinfo(counter.dtype).max - counter
    return counter + jnp.minimum(jnp.asarray(amount, counter.dtype), room)
