"""Derivatives of kernels whose loops run for as long as their data needs."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ucljax.core.forms import form

_DENSE = 512  # unknowns: beyond this, no Jacobian is written out
_MAX_TERMS = 10**6


def differentiated_as[Function: Callable[..., Any]](
    plain: Callable[..., Any],
) -> Callable[[Function], Function]:
    """Give a function the derivatives of `plain(result, *args)`, a formula for the same result.

    The formula runs only under differentiation, and treats `result` as a constant.
    """

    def decorate(function: Function) -> Function:
        wrapped = jax.custom_jvp(function)

        @wrapped.defjvp
        def rule(primals: Any, tangents: Any) -> Any:
            result = wrapped(*primals)
            formula = functools.partial(plain, lax.stop_gradient(result))
            return result, jax.jvp(formula, primals, tangents)[1]

        def call(*args: Any) -> Any:  # a seed's loop of rounds is never differentiated
            return (function if form.value else wrapped)(*args)

        return cast(Function, functools.wraps(function)(call))

    return decorate


def opened(function: Callable[..., Array], *examples: Array) -> Callable[..., Array]:
    """`function` as a pytree of what it closes over, so that derivatives can reach that."""
    traced = jax.make_jaxpr(function)(*examples)
    return jax.tree_util.Partial(
        lambda closure, *args: jax.core.eval_jaxpr(traced.jaxpr, closure, *args)[0], traced.consts
    )


@differentiated_as(lambda norm, squared: jnp.sqrt(jnp.where(norm > 0, squared, 1)))
def root(squared: Float[Array, "..."]) -> Float[Array, "..."]:
    """A norm from its square. At zero its slope is the subgradient 0, where `sqrt` gives NaN."""
    return jnp.sqrt(squared)


def _extreme(
    reduce: Callable[..., Array], locate: Callable[..., Array]
) -> Callable[[Array], Array]:
    """A maximum or minimum over the leading axis, with the slope of the entry that attains it.

    JAX finds that entry by equality, which fails when XLA computes it twice and rounds differently.
    """

    def attained(_: Array, terms: Array) -> Array:
        return jnp.take_along_axis(terms, locate(terms, axis=0, keepdims=True), axis=0)[0]

    return differentiated_as(attained)(lambda terms: reduce(terms, axis=0))


highest, lowest = _extreme(jnp.max, jnp.argmax), _extreme(jnp.min, jnp.argmin)


def fixed_point(step: Callable[[Array], Array], point: Float[Array, " S"]) -> Float[Array, " S"]:
    """`point`, which solves V = step(V), with the derivative dV = (I − ∂step/∂V)⁻¹·∂step."""

    def solve(operator: Callable[[Array], Array], change: Array) -> Array:
        if len(point) <= _DENSE:
            return jnp.linalg.solve(jax.jacfwd(operator)(change), change)
        return lax.custom_linear_solve(operator, change, _series, _series)

    return lax.custom_root(lambda value: value - step(value), point, lambda _, at: at, solve)


def _series(operator: Callable[[Array], Array], first: Array) -> Array:
    """operator⁻¹(first) = Σ_k (I − operator)^k(first), or NaN if the terms do not shrink."""
    enough = jnp.finfo(first.dtype).eps * jnp.abs(first).max()

    def add_term(series: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        term = series[1] - operator(series[1])
        return series[0] + term, term, series[2] + 1

    def unfinished(series: tuple[Array, Array, Array]) -> Array:
        return (jnp.abs(series[1]).max() > enough) & (series[2] < _MAX_TERMS)

    total, _, terms = lax.while_loop(unfinished, add_term, (first, first, jnp.int32(0)))
    return jnp.where(terms < _MAX_TERMS, total, jnp.nan)
