"""The stack of confidence ellipsoids: assignment to a level, update and inheritance.

Levels are indexed from 0 here, so index i is level l = i + 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Integer

from ucljax.core.arrays import LONG, contract, groups, put, stored, take, total
from ucljax.core.loops import when


class Schedule(NamedTuple):
    """How the levels are built. Its functions take the level l, counted from 1, as a float."""

    ridge: Float[Array, ""]  # λ
    threshold: Float[Array, ""]  # √d·H: level l takes widths of at least 2^(−l) times this
    radius: Callable[[Array, Array], Array]  # (l, log det(Σ^l/λ)) → β_l
    discount: Callable[[Array], Array]  # l → the share of level l's weight that l+1 inherits


class Levels(NamedTuple):
    """The sets ‖z − ẑ_l‖_Σ ≤ β_l. The active ones and the next are kept up to date."""

    factor: Float[Array, "L n n B"]  # upper triangular F: Σ⁻¹ = F·Fᵀ cannot lose definiteness
    estimate: Float[Array, "L n B"]  # ẑ
    log_det: Float[Array, " L"]  # log det(Σ/λ), summed over blocks
    radius: Float[Array, " L"]  # β
    active: Integer[Array, ""]

    def ellipsoid(self, index: Integer[Array, ""]) -> tuple[Array, Array, Array]:
        """ẑ, F and β of one level."""
        return take(self.estimate, index), take(self.factor, index), take(self.radius, index)


class Sample(NamedTuple):
    """Observations that share a regressor: their number, and the mean of their targets."""

    regressor: Float[Array, " n"]
    target: Float[Array, ""]
    weight: Float[Array, ""]
    block: Integer[Array, ""]


def prior_levels(schedule: Schedule, size: int, features: int, blocks: int = 1) -> Levels:
    """A stack of `size` levels that has seen nothing, with one level active."""
    dtype = schedule.ridge.dtype
    factor = jnp.eye(features, dtype=dtype)[:, :, None] / jnp.sqrt(schedule.ridge)
    log_det = jnp.zeros(size, dtype)
    return Levels(
        factor=jnp.broadcast_to(factor, (size, features, features, blocks)),
        estimate=jnp.zeros((size, features, blocks), dtype),
        log_det=log_det,
        radius=jax.vmap(schedule.radius)(jnp.arange(1, size + 1, dtype=dtype), log_det),
        active=jnp.int32(1),
    )


def _take_block(array: Array, index: Array, block: Array) -> Array:
    return take(take(array, index), block, axis=array.ndim - 2)


def _put_block(array: Array, index: Array, block: Array, value: Array) -> Array:
    corner = (index, *[jnp.zeros_like(index)] * value.ndim, block)
    update = value[None, ..., None]
    return lax.dynamic_update_slice(array, update, corner, allow_negative_indices=False)


def squared_width(
    levels: Levels, index: Integer[Array, ""], x: Float[Array, " n"], block: Integer[Array, ""]
) -> Float[Array, ""]:
    """‖x‖² in the Σ⁻¹ norm of one level."""
    whitened = contract(_take_block(levels.factor, index, block), x[:, None])
    return contract(whitened, whitened)


def assign_level(
    levels: Levels, schedule: Schedule, x: Float[Array, " n"], block: Integer[Array, ""]
) -> Integer[Array, ""]:
    """The index of the least active level at which x is wide enough, else `levels.active`."""
    prior_width = contract(x, x) / schedule.ridge

    def higher(search: tuple[Array, Array]) -> tuple[Array, Array]:
        return search[0] + 1, search[1] / 4

    def below(width: Callable[[Array], Array]) -> Callable[[tuple[Array, Array]], Array]:
        return lambda search: (search[0] < levels.active) & (width(search[0]) < search[1])

    # No level is wider than the prior, which rules out the lowest ones for free.
    search = (jnp.int32(0), schedule.threshold**2 / 4)
    search = lax.while_loop(below(lambda _: prior_width), higher, search)
    return lax.while_loop(below(lambda i: squared_width(levels, i, x, block)), higher, search)[0]


def _sums_before(rows: Float[Array, "m n"], weights: Float[Array, " n"]) -> Float[Array, "m n"]:
    """Σ_{k<j} rows[i,k]·weights[k] for each i and j."""
    if len(weights) > LONG:
        return jnp.pad(jnp.cumsum(rows * weights[None], axis=1)[:, :-1], [(0, 0), (1, 0)])
    earlier = np.triu(np.ones((len(weights),) * 2, weights.dtype), 1)
    return contract(rows.T[:, :, None], stored(weights[:, None] * earlier)[:, None])


def _regress(
    factor: Float[Array, "n n"],
    estimate: Float[Array, " n"],
    x: Float[Array, " n"],
    target: Float[Array, ""],
    weight: Float[Array, ""],
) -> tuple[Float[Array, "n n"], Float[Array, " n"], Float[Array, ""]]:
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


def _with_log_det(levels: Levels, schedule: Schedule, index: Array, log_det: Array) -> Levels:
    radius = schedule.radius((index + 1).astype(log_det.dtype), log_det)
    return levels._replace(
        log_det=put(levels.log_det, index, log_det), radius=put(levels.radius, index, radius)
    )


def inherit(
    levels: Levels, schedule: Schedule, sample: Sample, first: Integer[Array, ""]
) -> Levels:
    """Add a sample to the level of index `first` and, at a discount, to those above it."""

    def read(levels: Levels, index: Array) -> tuple[Array, Array, Array]:
        factor = _take_block(levels.factor, index, sample.block)
        return (
            factor,
            _take_block(levels.estimate, index, sample.block),
            take(levels.log_det, index),
        )

    # Each trip reads the next level after its own write, or XLA would copy the whole stack.
    def add(index: Array, state: tuple[Levels, Array, Any]) -> tuple[Levels, Array, Any]:
        levels, weight, (factor, estimate, log_det) = state
        factor, estimate, growth = _regress(
            factor, estimate, sample.regressor, sample.target, weight
        )
        levels = levels._replace(
            factor=_put_block(levels.factor, index, sample.block, factor),
            estimate=_put_block(levels.estimate, index, sample.block, estimate),
        )
        levels = _with_log_det(levels, schedule, index, log_det + growth)
        weight *= schedule.discount((index + 1).astype(weight.dtype))
        return levels, weight, read(levels, index + 1)

    size = len(levels.radius)
    first, stop = jnp.minimum(first, size - 1), jnp.minimum(levels.active + 1, size)
    return lax.fori_loop(first, stop, add, (levels, sample.weight, read(levels, first)))[0]


def activate(levels: Levels, schedule: Schedule, wanted: Bool[Array, ""]) -> Levels:
    """If `wanted` and the stack has room, activate the next level and prepare the one after."""
    size = len(levels.radius)
    levels = levels._replace(active=jnp.minimum(levels.active + wanted.astype(jnp.int32), size))
    share = schedule.discount(levels.active.astype(levels.radius.dtype))
    features = levels.estimate.shape[1]

    # Sums of `share` times those below mean Σ' = share·Σ + (1−share)·λI: scale Σ, then restore
    # the ridge with one sample of target zero along each axis.
    def restore_ridge(axis: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x = (jnp.arange(features, dtype=axis.dtype) == axis).astype(share.dtype)
        factor, estimate, growth = _regress(*state[:2], x, 0 * share, (1 - share) * schedule.ridge)
        return factor, estimate, state[2] + growth

    def derive(block: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        scaled = block[0] / jnp.sqrt(share), block[1], features * jnp.log(share)
        return lax.fori_loop(jnp.int32(0), jnp.int32(features), restore_ridge, scaled)

    def prepare(levels: Levels) -> Levels:
        below, index = levels.active - 1, levels.active
        blocks = (jnp.moveaxis(take(part, below), -1, 0) for part in levels[:2])
        factor, estimate, growth = lax.map(derive, tuple(blocks))
        levels = levels._replace(
            factor=put(levels.factor, index, jnp.moveaxis(factor, 0, -1)),
            estimate=put(levels.estimate, index, estimate.T),
        )
        return _with_log_det(levels, schedule, index, take(levels.log_det, below) + growth.sum())

    return when(wanted & (levels.active < size) & (share > 0), prepare, levels)


def update_levels(
    levels: Levels, schedule: Schedule, sample: Sample
) -> tuple[Levels, Integer[Array, ""]]:
    """Steps 3 and 4 of UPAC-UCLK for one sample: the new stack, and the level l_t from 1."""
    first = assign_level(levels, schedule, sample.regressor, sample.block)
    updated = activate(inherit(levels, schedule, sample, first), schedule, first == levels.active)
    return updated, jnp.minimum(first + 1, len(levels.radius))


def covariances(levels: Levels) -> Float[Array, "L B n n"]:
    """Σ of every level and block, for inspection. Levels past the next one hold the prior."""
    root = jnp.linalg.inv(jnp.moveaxis(levels.factor, -1, 1))
    return jnp.einsum("lbki,lbkj->lbij", root, root, precision=lax.Precision.HIGHEST)


def squared_distance(
    levels: Levels, index: Integer[Array, ""], z: Float[Array, "n #P"]
) -> Float[Array, " #P"]:
    """‖z − ẑ‖² in the Σ norm of one level, for each column of z."""
    factor, error = take(levels.factor, index), z - take(levels.estimate, index)

    def substitute(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        error, squared = state
        row = len(error) - 1 - step
        column = take(factor, row, axis=1)
        whitened = stored(take(error, row) / take(column, row))
        return error - column * whitened[None], squared + whitened**2

    zero = jnp.zeros_like(error[0])
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(error)), substitute, (error, zero))[1]


def contains(levels: Levels, z: Float[Array, "n B"]) -> Bool[Array, ""]:
    """Whether z lies in every active set."""

    def check(index: Array, inside: Array) -> Array:
        distance = jnp.sqrt(squared_distance(levels, index, z).sum())
        # The prior's boundary can pass through z exactly, so allow for rounding.
        slack = 16 * jnp.finfo(z.dtype).eps
        return inside & (distance <= take(levels.radius, index) * (1 + slack) + slack)

    return lax.fori_loop(jnp.int32(0), levels.active, check, jnp.array(True))
