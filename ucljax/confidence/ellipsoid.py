"""One confidence set. Nothing else knows how Σ is stored, or how its sums are unrolled."""

import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ucljax.core.arrays import GROUP, LONG, SHORT, Scalar, contract, groups, stored, take, total
from ucljax.core.checks import check_shapes
from ucljax.core.forms import in_lockstep
from ucljax.core.gradients import root
from ucljax.core.loops import each

Fit = tuple[Float[Array, "n n"], Float[Array, " n"], Scalar]  # F, ẑ and a change in log det


class Ellipsoid(NamedTuple):
    """The set ‖z − ẑ‖_Σ ≤ β. Its last axis has length 1, or a block of z for each pair."""

    estimate: Float[Array, "n #P"]  # ẑ
    factor: Float[Array, "n n #P"]  # upper triangular F: Σ⁻¹ = F·Fᵀ cannot lose definiteness
    radius: Scalar  # β

    def maximum(self, x: Float[Array, "n #P"]) -> Float[Array, " P"]:
        """max ⟨x,z⟩ over the set for each column x: ⟨ẑ,x⟩ + β·‖x‖ in the Σ⁻¹ norm."""
        if in_lockstep() and len(x) <= LONG:  # slices of a level would each be written out
            widths = total(total(self.factor * x[:, None]) ** 2)
            return total(self.estimate * x) + self.radius * root(widths)
        return contract(self.estimate, x) + self.radius * root(_squared_widths(x, self.factor))

    def maximiser(self, x: Float[Array, "n #P"]) -> Float[Array, "n P"]:
        """Where each `maximum` lies: ẑ + β·Σ⁻¹x over the width of x."""
        whitened = stored(contract(self.factor, x[:, None]))
        squared = contract(whitened, whitened) + jnp.finfo(x.dtype).tiny
        u = whitened * stored(self.radius * lax.rsqrt(squared))[None]
        return self.estimate + contract(jnp.swapaxes(self.factor, 0, 1), u[:, None])

    def squared_width(self, x: Float[Array, " n"]) -> Scalar:
        """‖x‖² in the Σ⁻¹ norm of a single block."""
        whitened = contract(self.factor[:, :, 0], x[:, None])
        return contract(whitened, whitened)

    def add(self, x: Float[Array, " n"], y: Scalar, weight: Scalar) -> tuple["Ellipsoid", Scalar]:
        """Σ += w·xxᵀ in a single block, with ẑ refitted to the target y. Also log det's growth."""
        factor, estimate, growth = _regress(self.factor[:, :, 0], self.estimate[:, 0], x, y, weight)
        return Ellipsoid(estimate[:, None], factor[:, :, None], self.radius), growth

    def thinned(self, share: Scalar, ridge: Scalar) -> tuple["Ellipsoid", Scalar]:
        """The same fit with `share` of each weight, Σ' = share·Σ + (1−share)·λI, and the growth."""
        features = len(self.estimate)

        # Scale Σ, then restore the ridge with one sample of target zero along each axis.
        def restore_ridge(axis: Array, fit: Fit) -> Fit:
            x = (jnp.arange(features, dtype=axis.dtype) == axis).astype(share.dtype)
            factor, estimate, growth = _regress(fit[0], fit[1], x, 0 * share, (1 - share) * ridge)
            return factor, estimate, fit[2] + growth

        def thin(block: tuple[Array, Array]) -> Fit:
            scaled = block[0] / jnp.sqrt(share), block[1], features * jnp.log(share)
            return lax.fori_loop(np.int32(0), np.int32(features), restore_ridge, scaled)

        factor, estimate, growth = each(thin, (jnp.moveaxis(self.factor, -1, 0), self.estimate.T))
        return Ellipsoid(estimate.T, jnp.moveaxis(factor, 0, -1), self.radius), growth.sum()

    def squared_distance(self, z: Float[Array, "n #P"]) -> Float[Array, " #P"]:
        """‖z − ẑ‖² in the Σ norm, for each column of z."""

        def substitute(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            error, squared = state
            row = len(error) - 1 - step
            column = take(self.factor, row, axis=1)
            whitened = stored(take(error, row) / take(column, row))
            return error - column * whitened[None], squared + whitened**2

        error = z - self.estimate
        first = (error, jnp.zeros_like(error[0]))
        return lax.fori_loop(jnp.int32(0), jnp.int32(len(error)), substitute, first)[1]

    def reach(self) -> Scalar:
        """At least ‖z‖ for every block of every z in the set."""
        spread = jnp.sqrt(jnp.sum(self.factor**2, axis=(0, 1)))
        return jnp.max(jnp.sqrt(jnp.sum(self.estimate**2, axis=0)) + self.radius * spread)


def ellipsoid_max(
    x: Float[Array, "n #P"],
    estimate: Float[Array, "n #P"],
    factor: Float[Array, "n n #P"],
    radius: Scalar,
) -> Float[Array, " P"]:
    """max ⟨x,z⟩ over ‖z − ẑ‖_Σ ≤ β, which is ⟨x,ẑ⟩ + β·‖Fᵀx‖, for each column x.

    F is upper triangular, with Σ⁻¹ = F·Fᵀ. The last axis of ẑ and F has length 1, or that of x.

    >>> import ucljax
    >>> x, centre = jnp.array([[3.0, 0], [4, 0]]), jnp.ones((2, 1))
    >>> print(ucljax.ellipsoid_max(x, centre, jnp.eye(2)[:, :, None], 0.5))
    [9.5 0. ]
    """
    check_set(x, estimate, factor, radius)
    return Ellipsoid(estimate, factor, radius).maximum(x)


def check_set(x: Array, estimate: Array, factor: Array, radius: Scalar) -> None:
    """Refuse a set and regressors whose shapes disagree."""
    check_shapes("the axes [features, pairs]", x=(x, (None, None)))
    n, pairs = x.shape
    check_shapes("x", estimate=(estimate, (n, {1, pairs} if pairs > 1 else None)))
    check_shapes("the estimate", factor=(factor, (n, *estimate.shape)), radius=(radius, ()))


def _squared_widths(x: Float[Array, "n #P"], factor: Float[Array, "n n #P"]) -> Float[Array, " P"]:
    """‖Fᵀx‖², without most of the zeros of F."""
    if len(x) <= SHORT:
        columns = enumerate(jnp.unstack(factor, axis=1), start=1)
        squares = (contract(column[:height], x[:height]) ** 2 for height, column in columns)
        return functools.reduce(operator.add, squares)
    if len(x) > LONG:
        return jnp.sum(contract(factor, x[:, None]) ** 2, axis=0)

    # Each group of rows completes as many entries of Fᵀx, and adds to all later ones.
    squared, unfinished = jnp.zeros((), x.dtype), jnp.zeros((), x.dtype)
    for rows in groups(len(x)):
        whitened = stored(unfinished + contract(factor[rows, rows.start :], x[rows, None]))
        squared, unfinished = squared + total(whitened[:GROUP] ** 2), whitened[GROUP:]
    return stored(squared)


def _sums_before(rows: Float[Array, "m n"], weights: Float[Array, " n"]) -> Float[Array, "m n"]:
    """Σ_{k<j} rows[i,k]·weights[k] for each i and j."""
    if len(weights) > LONG:
        return jnp.pad(jnp.cumsum(rows * weights[None], axis=1)[:, :-1], [(0, 0), (1, 0)])
    earlier = np.triu(np.ones((len(weights),) * 2, weights.dtype), 1)
    return contract(rows.T[:, :, None], stored(weights[:, None] * earlier)[:, None])


def _regress(factor: Array, estimate: Array, x: Array, target: Scalar, weight: Scalar) -> Fit:
    """Σ += w·xxᵀ on the triangular factor (Carlson), with the new ẑ and log det's growth."""
    whitened = stored(contract(factor, x[:, None]))
    gains = weight * whitened**2
    before = stored(1 + _sums_before(jnp.ones_like(gains)[None], gains)[0])
    after = before + gains
    keep = jnp.sqrt(before / after)
    # A small change is subtracted and a large one multiplied, so that neither loses digits.
    small = gains < before
    shrink = stored(jnp.where(small, gains / (after * (1 + keep)), 0))
    mixing = stored(keep * weight * whitened / before)
    scale = jnp.where(small, 1, keep)

    # A group of columns at a time, down to the diagonal. `direction` ends as F·Fᵀ·x.
    direction = x[:0]
    for columns in groups(len(x)):
        block, part = factor[: columns.stop, columns], whitened[columns]
        sums, added = _sums_before(block, part), contract(block.T, part[:, None])
        if len(direction):
            direction = stored(jnp.pad(direction, (0, len(part))))
            sums, added = sums + direction[:, None], added + direction
        direction = added
        decrement = shrink[None, columns] * block + mixing[None, columns] * sums
        block = scale[None, columns] * block - decrement
        if len(part) == len(x):
            factor = block
        else:
            block, direction = stored(block), stored(direction)
            factor = stored(lax.dynamic_update_slice(factor, block, (0, columns.start)))
    gain = total(gains)
    step = weight / (1 + gain) * (target - contract(estimate, x))
    return factor, estimate + step * direction, jnp.log1p(gain)
