"""Having XLA compile a CPU program to one function, where it would dispatch kernel after kernel."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs
from jaxtyping import Array

# What XLA's single-function CPU emitter handles. It has no scatter, sort, LAPACK or callback,
# and its matrix product is a naive loop, so kernels with those or a large product run unfused.
_FUSIBLE_NAMES = """
    abs add and argmax argmin bitcast_convert_type broadcast_in_dim ceil clamp clz concatenate
    cond convert_element_type copy cos custom_vmap_call div dynamic_slice dynamic_update_slice
    eq erf_inv exp expm1 floor gather ge gt integer_pow iota is_finite jit le log log1p lt max
    min mul ne neg not optimization_barrier or pad pow reduce_and reduce_max reduce_min
    reduce_or reduce_sum rem reshape rev round rsqrt scan select_n shift_left shift_right_arithmetic
    shift_right_logical sign slice split sqrt square squeeze stack stop_gradient sub
    threefry2x32 transpose unstack while xla_metadata_value xor custom_jvp_call
    logistic tanh sin erf tile random_wrap random_unwrap random_bits random_split random_fold_in
"""
_FUSIBLE = frozenset(_FUSIBLE_NAMES.split())
_SMALL_PRODUCT = 1024  # entries of an operand
HEAVY = 2**18  # bytes of a table, from which its accesses need to be `apart`
_LARGE = 2**17  # bytes: copying so large a piece of a table costs more than XLA's threads do
_HUGE = 2**21  # entries: XLA would not fuse the call, and would copy the array in and out


def _is_fusible(equation: JaxprEqn) -> bool:
    if equation.primitive.name == "dot_general":
        shapes = (getattr(operand.aval, "shape", ()) for operand in equation.invars)
        return max(map(math.prod, shapes)) <= _SMALL_PRODUCT
    return equation.primitive.name in _FUSIBLE


def unfusible(jaxpr: Jaxpr) -> set[str]:
    """The primitives in `jaxpr` that keep it from compiling to one function."""
    own = {equation.primitive.name for equation in jaxpr.eqns if not _is_fusible(equation)}
    return own.union(*map(unfusible, subjaxprs(jaxpr)))


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Ask XLA for one native function, which it makes unasked only of small loops."""
    call = jax.jit(function)

    def tagged(*args: Any) -> Any:
        fusible = not unfusible(call.trace(*args).jaxpr.jaxpr)
        tags = {"xla_cpu_small_call": "true"} if fusible else {}
        # Kept apart from its caller, the function rounds alike in a batch of any size.
        return set_xla_metadata(call(*lax.optimization_barrier(args)), inlineable="false", **tags)

    return tagged


def apart(access: Callable[..., Array], piece: int, *args: Any) -> Array:
    """An access to a `piece` of so many bytes of a table, in a call of its own.

    XLA takes a kernel that has a whole table as an operand for heavy work. Two of them side by
    side make it give up the single function for threads, which is up to 40 times slower.
    """
    if piece >= _LARGE:
        return access(*args)
    return set_xla_metadata(jax.jit(access)(*args), inlineable="false")


def in_sequence(function: Callable[..., Any]) -> Callable[..., Any]:
    """The native form of a one-seed function, whose `vmap` takes one seed after another."""
    one_function = fused(function)

    def run(*args: Any) -> Any:
        largest = max(map(np.size, jax.tree.leaves(args)), default=0)
        return (function if largest > _HUGE else one_function)(*args)

    return jax.custom_batching.sequential_vmap(run)
