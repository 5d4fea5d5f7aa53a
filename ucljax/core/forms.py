"""The two forms of a program over seeds, and the choice between them by device.

Native: seed after seed, each as one compiled function with real branches. For CPUs.
Lockstep: all seeds at once, computing both sides of a branch. For accelerators.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs

from ucljax.core.sharding import by_device, local

NATIVE, LOCKSTEP = "native", "lockstep"
form = jax.make_user_context(None)  # `with form(LOCKSTEP):` fixes it; None follows the device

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


def fused(function: Callable[..., Any], used: int = 0) -> Callable[..., Any]:
    """Ask XLA for one native function, which it makes unasked only of small loops."""
    # The emitter aborts on an unused argument, so all but the first `used` are handed back.
    call = jax.jit(lambda *args: lax.optimization_barrier((function(*args), args[used:])))

    def tagged(*args: Any) -> Any:
        fusible = not unfusible(call.trace(*args).jaxpr.jaxpr)
        tags = {"xla_cpu_small_call": "true"} if fusible else {}
        args = lax.optimization_barrier(args)  # XLA would move a constant in, and leave it unused
        # Kept apart from its caller, the function rounds alike in a batch of any size.
        return set_xla_metadata(call(*args), inlineable="false", **tags)[0]

    return tagged


def in_lockstep() -> bool:
    """Whether the lockstep form is being traced."""
    return form.value == LOCKSTEP


def in_sequence(function: Callable[..., Any]) -> Callable[..., Any]:
    """The native form of a one-seed function, whose `vmap` takes one seed after another."""
    one_function = fused(function)

    def run(*args: Any) -> Any:
        largest = max(map(np.size, jax.tree.leaves(args)), default=0)
        return (function if largest > _HUGE else one_function)(*args)

    return jax.custom_batching.sequential_vmap(run)


def seed_kernel[Kernel: Callable[..., Any]](
    function: Kernel, native: Callable[..., Any] = in_sequence
) -> Kernel:
    """Jit a one-seed function of pytrees, in the form for the device that it is compiled for.

    Its keyword arguments are static.
    """

    @functools.cache
    def compiled(chosen: str | None, **static: Any) -> Callable[..., Any]:
        if chosen is None:
            cpu, other = compiled(NATIVE, **static), compiled(LOCKSTEP, **static)
            either = by_device(lambda *args: lax.platform_dependent(*args, cpu=cpu, default=other))
            call = jax.custom_jvp(either)
            call.defjvp(functools.partial(jax.jvp, other))  # a `custom_vmap` has no reverse mode
            return jax.jit(local(call))

        @functools.wraps(function)
        def bound(*args: Any) -> Any:
            with form(chosen):
                return function(*args, **static)

        return jax.jit(native(bound) if chosen == NATIVE else bound)

    @functools.wraps(function)
    def kernel(*args: Any, **static: Any) -> Any:
        return compiled(form.value, **static)(*args)

    return cast(Kernel, kernel)
