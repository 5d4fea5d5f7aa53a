"""Scalar binomial and negative binomial draws that stay exact at 10¹⁴ trials.

JAX's binomial cancels terms of the size of n in its acceptance test, and its Poisson works in
float32. Counts are float64 here, which holds integers up to 9·10¹⁵.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ucljax.core.arrays import Scalar, smaller, take
from ucljax.core.loops import repeat, when
from ucljax.core.streams import Stream, substream, uniform

_REJECTION_MEAN = 10  # Hörmann's constants hold from this mean on
_SMALL_TAILS = np.array(
    [math.lgamma(k + 1) - (k + 0.5) * math.log(k + 1) + k + 1 for k in range(16)]
) - 0.5 * math.log(2 * math.pi)


def _stirling_tail(k: Scalar) -> Scalar:
    """log k! − ((k + ½)·log(k+1) − (k+1) + ½·log 2π)."""
    r = 1 / (k + 1)
    series = r * (1 / 12 - r**2 * (1 / 360 - r**2 * (1 / 1260 - r**2 / 1680)))
    tabled = take(jnp.asarray(_SMALL_TAILS), smaller(k, 15).astype(jnp.int32))
    return jnp.where(k < 16, tabled, series)


def log_mass_ratio(k: Scalar, mode: Scalar, n: Scalar, odds: Scalar) -> Scalar:
    """log(P(k)/P(mode)) of a binomial, from terms of the size of k − mode."""
    shift = k - mode
    return (
        shift * jnp.log(odds * (n - k + 1) / (k + 1))
        - (mode + 0.5) * jnp.log1p(shift / (mode + 1))
        - (n - mode + 0.5) * jnp.log1p(-shift / (n - mode + 1))
        + (_stirling_tail(mode) - _stirling_tail(k))
        + (_stirling_tail(n - mode) - _stirling_tail(n - k))
    )


def _by_inversion(draw: Scalar, n: Scalar, p: Scalar) -> Scalar:
    def next_count(k: Scalar, rest: Scalar, mass: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        return k + 1, rest - mass, mass * (n - k) / (k + 1) * (p / (1 - p))

    # The bound on the mass ends a search that rounding has carried past the whole tail.
    def short(k: Scalar, rest: Scalar, mass: Scalar) -> Array:
        return (rest > mass) & (k < n) & (mass > 1e-20)

    return repeat(short, next_count, 0 * n, draw, jnp.exp(n * jnp.log1p(-p)), burst=12)[0]


def _rejected(flag: Array, *_: Array) -> Array:
    return flag


def binomial(stream: Stream, n: Scalar, success: Scalar, failure: Scalar) -> Scalar:
    """Successes in n trials with odds `success` to `failure`.

    Inversion for small means, else transformed rejection with decomposition (Hörmann 1993).
    """
    p = jnp.where(success + failure > 0, smaller(success, failure) / (success + failure), 0)
    spread = jnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * p
    squeeze = 0.92 - 4.2 / b
    # The whole part of the mean stays out of the sum, whose rounding would skew the floor.
    whole = jnp.floor(n * p)

    def transform(u: Scalar) -> Scalar:
        return whole + jnp.floor((2 * a / (0.5 - jnp.abs(u)) + b) * u + (n * p - whole + 0.5))

    def attempt(_: Array, last: Scalar, position: Array) -> tuple[Array, Scalar, Array]:
        first, second = uniform(stream, position + jnp.arange(2, dtype=position.dtype))
        edge = first / squeeze - 0.93
        u = jnp.where(first >= squeeze, second - 0.5, jnp.sign(edge) * 0.5 - edge)
        v = jnp.where(first >= squeeze, first, second * squeeze)
        inside = first <= 0.86 * squeeze
        k = transform(jnp.where(inside, first / squeeze - 0.43, u))
        height = v * (2.83 + 5.1 / b) * spread / (a / (0.5 - jnp.abs(u)) ** 2 + b)
        ratio = log_mass_ratio(jnp.clip(k, 0, n), jnp.floor((n + 1) * p), n, p / (1 - p))
        accepted = inside | ((k >= 0) & (k <= n) & (jnp.log(height) <= ratio))
        return ~accepted, k, position + 2

    # Four draws in five end here, on one uniform and no logarithm.
    draw, large = uniform(stream, jnp.int32(0)), n * p >= _REJECTION_MEAN
    search = (large & (draw > 0.86 * squeeze), transform(draw / squeeze - 0.43), jnp.int32(0))
    k = repeat(_rejected, attempt, *search, burst=2)[1]
    k = when(~large, lambda _: _by_inversion(draw, jnp.where(large, 0, n), p), k)
    return jnp.where(success > failure, n - k, k)


def _gamma(stream: Stream, shape: Scalar) -> Scalar:
    """A gamma draw of shape at least 1 (Marsaglia and Tsang 2000)."""
    centre = shape - 1 / 3

    def attempt(_: Array, last: Scalar, position: Array) -> tuple[Array, Scalar, Array]:
        first, second = uniform(stream, position + jnp.arange(2, dtype=position.dtype))
        normal = math.sqrt(2) * lax.erf_inv(2 * first - 1)
        cube = (1 + normal / jnp.sqrt(9 * centre)) ** 3
        accepted = jnp.log(second) < normal**2 / 2 + centre * (1 - cube + jnp.log(cube))
        return ~accepted & (centre > 0), centre * cube, position + 2

    return repeat(_rejected, attempt, centre > 0, shape, jnp.int32(0), burst=1)[1]


def negative_binomial(stream: Stream, exits: Scalar, stay: Scalar, leave: Scalar) -> Scalar:
    """How often one stays before leaving `exits` times, at odds of `stay` to `leave`."""

    def poisson_of_gamma(_: Scalar) -> Scalar:
        mean = _gamma(substream(stream, 0), exits) * stay / leave
        # A binomial with p = 2⁻⁶⁰ is within 2⁻⁶⁰ of the Poisson in total variation.
        trials = jnp.maximum(mean, 1) * 2.0**60
        return binomial(substream(stream, 1), trials, mean, trials)

    return when((exits > 0) & (stay > 0), poisson_of_gamma, jnp.zeros_like(exits))
