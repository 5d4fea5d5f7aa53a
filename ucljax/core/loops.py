"""Control flow that suits the device: one fused loop per seed on a CPU, `vmap` elsewhere."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs
from jaxtyping import Array, Bool

State = TypeVar("State")
Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# What XLA's single-function CPU emitter handles. It has no scatter, sort, LAPACK or callback,
# and its matrix product is a naive loop, so kernels with those or a large product run unfused.
_FUSIBLE_NAMES = """
    abs add and argmax argmin bitcast_convert_type broadcast_in_dim ceil clamp clz concatenate
    cond convert_element_type copy cos custom_vmap_call div dynamic_slice dynamic_update_slice
    eq erf_inv exp expm1 floor gather ge gt integer_pow iota is_finite jit le log log1p lt max
    min mul ne neg not optimization_barrier or pad pow reduce_and reduce_max reduce_min
    reduce_or reduce_sum rem reshape round rsqrt scan select_n shift_left shift_right_arithmetic
    shift_right_logical sign slice split sqrt square squeeze stack stop_gradient sub
    threefry2x32 transpose unstack while xla_metadata_value xor
"""
_FUSIBLE = frozenset(_FUSIBLE_NAMES.split())
_SMALL_PRODUCT = 1024  # entries of an operand


def _is_fusible(equation: JaxprEqn) -> bool:
    if equation.primitive.name == "dot_general":
        shapes = (getattr(operand.aval, "shape", ()) for operand in equation.invars)
        return max(map(math.prod, shapes)) <= _SMALL_PRODUCT
    return equation.primitive.name in _FUSIBLE


def unfusible(jaxpr: Jaxpr) -> set[str]:
    """The primitives in `jaxpr` that keep it from compiling to one function."""
    own = {equation.primitive.name for equation in jaxpr.eqns if not _is_fusible(equation)}
    return own.union(*map(unfusible, subjaxprs(jaxpr)))


def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Ask XLA for one native function, which it makes unasked only of small loops."""
    # The emitter aborts on an argument that goes unused, so all of them are handed back.
    call = jax.jit(lambda *args: lax.optimization_barrier((function(*args), args)))

    def tagged(*args: Any) -> Any:
        fusible = not unfusible(call.trace(*args).jaxpr.jaxpr)
        tags = {"xla_cpu_small_call": "true"} if fusible else {}
        # Kept apart from its caller, the function rounds alike in a batch of any size.
        return set_xla_metadata(call(*args), inlineable="false", **tags)[0]

    return tagged


def seed_kernel(function: Kernel) -> Kernel:
    """Jit a one-seed function of pytrees. Its keyword arguments are static.

    On a CPU it becomes one native function, and `vmap` runs it seed after seed: branches are
    then real, no seed waits for another, and a seed's data stays in cache.
    """

    @functools.cache
    def compiled(backend: str, **static: Any) -> Callable[..., Any]:
        bound = functools.partial(function, **static)
        if backend != "cpu":
            return jax.jit(bound)
        return jax.jit(jax.custom_batching.sequential_vmap(_fused(bound)))

    @functools.wraps(function)
    def kernel(*args: Any, **static: Any) -> Any:
        return compiled(jax.default_backend(), **static)(*args)

    return cast(Kernel, kernel)


def when(
    condition: Bool[Array, ""] | bool, change: Callable[[State], State], state: State
) -> State:
    """`change(state)` if `condition`, else `state`.

    Unlike `cond`, a loop of zero or one trips works in place, and under `vmap` it is skipped
    when no seed needs it.
    """
    if isinstance(condition, bool):
        return change(state) if condition else state
    return lax.while_loop(
        lambda pending: pending[0],
        lambda pending: (jnp.array(False), change(pending[1])),
        (condition, state),
    )[1]
