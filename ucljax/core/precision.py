"""What each floating-point type can carry, and checks on numbers that may be traced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike


class Precision(NamedTuple):
    """Thresholds that follow the floating-point type."""

    tie: float  # action values this close are equal
    negligible: float  # times H: a regressor or a gap this small is rounding
    max_rounds: int


_PRECISIONS = {
    "float64": Precision(tie=1e-12, negligible=1e-11, max_rounds=10**14),
    "float32": Precision(tie=1e-6, negligible=1e-6, max_rounds=10**6),
}

USE_FLOAT64 = (
    'use float64: call jax.config.update("jax_enable_x64", True) before building the model, '
    "or pass --dtype float64"
)


def precision_of(dtype: DTypeLike) -> Precision:
    """The thresholds of float32 or float64."""
    name = jnp.dtype(dtype).name
    if name not in _PRECISIONS:
        raise ValueError(f"models must be float32 or float64, not {name}")
    return _PRECISIONS[name]


def counter(*shape: int) -> Array:
    """Zeros of the widest integer type that is enabled."""
    return jnp.zeros(shape, int)


def real(value: ArrayLike) -> Array:
    """`value` as the widest float, so that 1, 1.0 and NumPy's 1.0 share a compiled program."""
    return jnp.asarray(value, jnp.result_type(float))


def is_traced(*values: Any) -> bool:
    """Whether any value is unknown until the compiled program runs."""
    return any(isinstance(value, jax.core.Tracer) for value in jax.tree.leaves(values))


def checked(name: str, value: ArrayLike, valid: Callable[[Any], Any], rule: str) -> Any:
    """`value` if it is valid. A bad one raises or, where tracing hides it, becomes NaN."""
    if is_traced(value) or is_traced(verdict := valid(np.asarray(value))):
        return jnp.where(valid(value), value, jnp.nan)
    if not np.all(verdict):
        raise ValueError(f"{name} must be {rule}, got {value}")
    return value


def setting(name: str, value: ArrayLike, valid: Callable[[Any], Any], rule: str) -> Any:
    """A `checked` number of an agent. Python floats take the model's dtype and share programs."""
    value = checked(name, value, valid, rule)
    return value if is_traced(value) or np.ndim(value) else float(np.asarray(value))


def positive(name: str, value: ArrayLike) -> Any:
    """A `setting` above zero."""
    return setting(name, value, lambda v: (v > 0) & (v < np.inf), "positive and finite")


def probability(name: str, value: ArrayLike) -> Any:
    """A `setting` between 0 and 1."""
    return setting(name, value, lambda p: (p > 0) & (p < 1), "in (0, 1)")


def non_negative(name: str, value: ArrayLike) -> Any:
    """A `setting` that may be zero."""
    return setting(name, value, lambda v: (v >= 0) & (v < np.inf), "finite and at least 0")
