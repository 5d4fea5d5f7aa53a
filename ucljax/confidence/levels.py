"""The stack of confidence sets, and the assignment of a sample to a level.

Index i is level l = i + 1.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer

from ucljax.confidence.ellipsoid import Ellipsoid
from ucljax.confidence.packed import Packed, is_wide
from ucljax.core.arrays import contract, larger, put, smaller, stored, take
from ucljax.core.checks import check_shapes
from ucljax.core.forms import in_lockstep
from ucljax.core.fusion import HEAVY, apart
from ucljax.core.gradients import lowest
from ucljax.core.loops import each
from ucljax.core.precision import checked, counter, is_traced, positive
from ucljax.core.sharding import local

_SMALL_STACK = 10_000  # entries: reading the inactive levels too costs less than waiting for each


class Schedule(NamedTuple):
    """How the levels are built. Its functions take the level l, counted from 1, as a float."""

    ridge: Float[Array, ""]  # λ
    threshold: Float[Array, ""]  # √d·H: level l takes widths of at least 2^(−l) times this
    radius: Callable[[Array, Array], Array]  # (l, log det(Σ^l/λ)) → β_l
    discount: Callable[[Array], Array]  # l → the share of level l's weight that l+1 inherits

    def in_dtype(self, dtype: DTypeLike) -> "Schedule":
        """The schedule with arrays of one dtype, where a caller may give Python numbers."""
        cast: Callable[..., Array] = functools.partial(jnp.asarray, dtype=dtype)
        check_shapes("a schedule", ridge=(self.ridge, ()), threshold=(self.threshold, ()))
        return Schedule(
            cast(self.ridge),
            cast(self.threshold),
            lambda level, log_det: cast(self.radius(level, log_det)),
            lambda level: cast(self.discount(level)),
        )


class Sample(NamedTuple):
    """Observations that share a regressor: their mean target, total weight and number."""

    regressor: Float[Array, "*M n"]
    target: Float[Array, " *M"]
    weight: Float[Array, " *M"]  # 0: it teaches nothing
    block: Integer[ArrayLike, " *M"] = 0  # `task.block(pair)`
    visits: Integer[ArrayLike, " *M"] = 1


class Levels(NamedTuple):
    """A stack of `Ellipsoid`s. The active ones and the next are kept up to date."""

    estimate: Float[Array, "L n B"]
    factor: Any  # [L, n, n, B], or `Packed` where there are many wide blocks
    radius: Float[Array, " L"]
    log_det: Float[Array, " L"]  # log det(Σ/λ), summed over blocks
    active: Integer[Array, ""]
    samples: Integer[Array, " L+2"]  # by assigned level: 0 for none, and L+1 for past the stack
    backlog: Any = None  # see `inheritance.deferring`

    @property
    def size(self) -> int:
        """L."""
        return len(self.radius)

    def ellipsoid(self, index: ArrayLike, block: ArrayLike | None = None) -> Ellipsoid:
        """The set of one level, or a single block of it."""
        if block is None or self.estimate.shape[-1] == 1:
            estimate, factor, radius = jax.tree.map(lambda part: level_of(part, index), self[:3])
            return Ellipsoid(estimate, stored(factor.factors()) if self.packed else factor, radius)
        first, last = (jnp.asarray(at, jnp.int32) for at in (index, block))
        estimate, factor = (window(part, first, 1, last)[0] for part in self[:2])
        return Ellipsoid(estimate, factor, take(self.radius, index))

    @property
    def packed(self) -> bool:
        """Whether the factors are `Packed`."""
        return isinstance(self.factor, Packed)

    def ellipsoids(self, block: ArrayLike | None = None) -> Ellipsoid:
        """`ellipsoid` of every level, on a leading axis."""
        if self.packed:
            return jax.vmap(lambda index: self.ellipsoid(index, block))(jnp.arange(self.size))
        return _block(Ellipsoid(*self[:3]), block)


def _access(access: Callable[..., Array], part: Array, *args: Any) -> Array:
    if in_lockstep() or part.nbytes < HEAVY:
        return access(part, *args)
    return apart(access, part.nbytes // len(part), part, *args)


def level_of(part: Array, index: ArrayLike) -> Array:
    """One level of one array of a stack."""
    return _access(take, part, index)


def with_level(part: Array, index: ArrayLike, new: Array) -> Array:
    """One array of a stack, with a level replaced."""
    return _access(put, part, index, new)


def _corner(part: Array, first: Array, block: ArrayLike) -> tuple[ArrayLike, ...]:
    return (first, *[0 * first] * (part.ndim - 2), block)[: part.ndim]


def window(part: Array | Packed, first: Array, width: int, block: ArrayLike) -> Array:
    """One block of `width` levels, from one array of a stack."""
    if isinstance(part, Packed):
        return stored(part.window(first, width, block).factors())
    shape = (width, *part.shape[1:-1], 1)[: part.ndim]
    read = functools.partial(lax.dynamic_slice, slice_sizes=shape, allow_negative_indices=False)
    return _access(read, part, _corner(part, first, block))


def with_window(
    part: Array | Packed, first: Array, block: ArrayLike, new: Array, changed: Array
) -> Array | Packed:
    """One array of a stack with a `window` replaced, in which only some levels have `changed`."""
    if isinstance(part, Packed):
        return part.holding(first, block, new, changed[:, None])
    write = functools.partial(lax.dynamic_update_slice, allow_negative_indices=False)
    return _access(write, part, new, _corner(part, first, block))


def _block(whole: Ellipsoid, block: ArrayLike | None) -> Ellipsoid:
    if block is None or whole.estimate.shape[-1] == 1:
        return whole
    estimate, factor = (take(part, block, part.ndim - 1)[..., None] for part in whole[:2])
    return Ellipsoid(estimate, factor, whole.radius)


def prior_levels(schedule: Schedule, size: int, features: int, blocks: int = 1) -> Levels:
    """A stack of `size` levels that has seen nothing: Σ = λI and ẑ = 0, with one level active.

    `features` is the length of a regressor, and `blocks` is `len(task.blocks)`.

    >>> import ucljax
    >>> schedule = ucljax.Schedule(1.0, 4.0, radius=lambda l, log_det: l, discount=lambda l: 0.5)
    >>> print(ucljax.prior_levels(schedule, size=3, features=2).radius)
    [1. 2. 3.]
    """
    for name, count in {"size": size, "features": features, "blocks": blocks}.items():
        checked(name, count, lambda n: n >= 1, "at least 1")
    dtype = jnp.result_type(schedule.ridge, 1.0)
    schedule = schedule._replace(ridge=positive("ridge", schedule.ridge)).in_dtype(dtype)
    factor = jnp.eye(features, dtype=dtype)[:, :, None] / jnp.sqrt(schedule.ridge)
    log_det, shape = jnp.zeros(size, dtype), (size, features, blocks)
    return Levels(
        estimate=jnp.zeros(shape, dtype),
        factor=Packed.blank(factor[0, 0, 0], *shape)
        if is_wide(*shape)
        else jnp.broadcast_to(factor, (size, features, features, blocks)),
        radius=jax.vmap(schedule.radius)(jnp.arange(1, size + 1, dtype=dtype), log_det),
        log_det=log_det,
        active=jnp.int32(1),
        samples=counter(size + 2),
    )


def least_over(
    levels: Levels,
    measure: Callable[[Array, Ellipsoid], Array],
    ceiling: Array,
    first: ArrayLike = 0,
    block: ArrayLike | None = None,
    enough: Callable[[Array], Array] | None = None,
) -> Array:
    """The least of `ceiling` and of `measure(index, set)` over the active levels from `first` up.

    They are taken in order until the result is `enough` or, if small and in lockstep, all at once.
    """
    first = jnp.asarray(first, jnp.int32)
    if levels.size == 1:
        return smaller(ceiling, measure(first, levels.ellipsoid(0, block)))
    if in_lockstep() and levels.ellipsoids(block).factor.size <= _SMALL_STACK:
        return _least_at_once(levels, measure, ceiling, first, block)

    def going(search: tuple[Array, Array]) -> Array:
        return (search[0] < levels.active) & (enough is None or ~enough(search[1]))

    def step(search: tuple[Array, Array]) -> tuple[Array, Array]:
        index, best = search
        return index + 1, smaller(best, measure(index, levels.ellipsoid(index, block)))

    return lax.while_loop(going, step, (first, ceiling))[1]


def _least_at_once(
    levels: Levels,
    measure: Callable[[Array, Ellipsoid], Array],
    ceiling: Array,
    first: ArrayLike = 0,
    block: ArrayLike | None = None,
) -> Array:
    """`least_over` without a loop: it measures every level, and drops the inactive ones."""

    def masked(index: Array, ellipsoid: Ellipsoid) -> Array:
        counts = (first <= index) & (index < levels.active)
        return jnp.where(counts, measure(index, ellipsoid), ceiling)

    indices = jnp.arange(levels.size, dtype=jnp.int32)
    measures = jax.vmap(masked)(indices, levels.ellipsoids(block))
    return smaller(ceiling, lowest(measures))


def fitted(sample: Sample, levels: Levels, *rows: int) -> Sample:
    """One sample, or so many `rows` of them, in the shapes and dtypes of a stack."""
    _, features, blocks = levels.estimate.shape
    x, target, weight = (jnp.asarray(part, levels.radius.dtype) for part in sample[:3])
    check_shapes("the levels", regressor=(x, (*rows, features)))
    check_shapes("the regressors", target=(target, rows), weight=(weight, rows))
    if not is_traced(sample.block):
        rule = f"below {blocks}, the `blocks` given to prior_levels"
        checked("block", sample.block, lambda b: (b >= 0) & (b < blocks), rule)
    block = jnp.broadcast_to(jnp.asarray(sample.block, jnp.int32), rows)
    target = jnp.where((weight == 0) | ((block >= 0) & (block < blocks)), target, jnp.nan)
    return Sample(x, target, weight, block, jnp.broadcast_to(jnp.asarray(sample.visits, int), rows))


def assign_level(levels: Levels, schedule: Schedule, sample: Sample) -> Integer[Array, ""]:
    """l_t: the least active level l at which x has a width of at least 2^(−l)·√d·H.

    It is the next level if there is none, and 0 for a sample that teaches nothing. The width is
    ‖x‖ in the (Σ^l)⁻¹ norm, and √d·H is the schedule's `threshold`.

    >>> import ucljax
    >>> schedule = ucljax.Schedule(1.0, 4.0, radius=lambda l, log_det: l, discount=lambda l: 0.5)
    >>> levels = ucljax.prior_levels(schedule, size=3, features=1)
    >>> [int(ucljax.assign_level(levels, schedule, ucljax.Sample([x], 0, 1))) for x in (3, 1)]
    [1, 2]
    """
    sample, schedule = fitted(sample, levels), schedule.in_dtype(levels.radius.dtype)
    x, beyond = sample.regressor, levels.active + 1
    if levels.size == 1:
        return jnp.asarray(sample.weight != 0, jnp.int32)
    quarters = jnp.asarray(0.25 ** np.arange(1, levels.size + 1), x.dtype)

    def level_if_wide(index: Array, ellipsoid: Ellipsoid) -> Array:
        narrow = ellipsoid.squared_width(x) < schedule.threshold**2 * take(quarters, index)
        return jnp.where(narrow, beyond, index + 1)

    # No level is wider than the prior, which rules out the lowest ones for free.
    ratio = 0.99 * schedule.threshold**2 * schedule.ridge / larger(contract(x, x), 1e-30)
    too_low = (31 - lax.clz(smaller(ratio, 2**30).astype(jnp.int32) | 1)) >> 1  # ⌊log₄⌋
    first = jnp.where(sample.weight != 0, too_low, levels.size)
    level = least_over(levels, level_if_wide, beyond, first, sample.block, lambda at: at < beyond)
    return jnp.where(sample.weight != 0, level, 0)


def covariances(levels: Levels) -> Float[Array, "L B n n"]:
    """Σ of every level and block, for inspection. Levels past the next one hold the prior.

    Σ^l = λI + Σ_t w_t·x_t·x_tᵀ, where w_t is the weight that level l gave sample t.

    >>> import ucljax
    >>> schedule = ucljax.Schedule(4.0, 1.0, radius=lambda l, log_det: l, discount=lambda l: 0.5)
    >>> print(ucljax.covariances(ucljax.prior_levels(schedule, size=3, features=2))[0, 0])
    [[4. 0.]
     [0. 4.]]
    """
    root = jnp.linalg.inv(jnp.moveaxis(levels.ellipsoids().factor, -1, 1))
    return jnp.einsum("lbki,lbkj->lbij", root, root, precision=lax.Precision.HIGHEST)


def pooled(levels: Levels, schedule: Schedule) -> Float[Array, "n B"]:
    """The ridge estimate from every sample at its full weight, whichever level took it.

    No single level will do: high ones have all but forgotten the directions no longer played.
    """
    if levels.size == 1:
        return levels.estimate[0]
    level = jnp.arange(1, levels.size + 1, dtype=levels.radius.dtype)
    top = jnp.minimum(levels.active, levels.size).astype(level.dtype)
    # The share that a level passes on is counted in the next one.
    kept = jnp.where(
        level < top, 1 - jax.vmap(schedule.discount)(level), (level == top).astype(level.dtype)
    )
    sigmas = kept[:, None, None, None] * covariances(levels)
    moment = (sigmas * jnp.swapaxes(levels.estimate, 1, 2)[:, :, None]).sum(axis=(0, 3))
    surplus = (kept.sum() - 1) * schedule.ridge * jnp.eye(moment.shape[1], dtype=level.dtype)
    return jnp.linalg.solve(sigmas.sum(axis=0) - surplus[None], moment[..., None])[..., 0].T


@local
def contains(levels: Levels, z: Float[Array, "n B"]) -> Bool[Array, ""]:
    """Whether z lies in every active set."""
    # The prior's boundary can pass through z exactly, so allow for rounding.
    slack = 16 * jnp.finfo(z.dtype).eps

    def inside(index: Array, ellipsoid: Ellipsoid) -> Array:
        squared = _by_block(levels, index, z) if levels.packed else ellipsoid.squared_distance(z)
        return jnp.sqrt(squared.sum()) <= ellipsoid.radius * (1 + slack) + slack

    return least_over(levels, inside, jnp.array(True))


def _by_block(levels: Levels, index: Array, z: Float[Array, "n B"]) -> Float[Array, " B"]:
    """`squared_distance` in a packed level."""

    def distance(row: tuple[Array, ...]) -> Array:
        block, learnt, point, in_prior = row

        def solved() -> Array:
            return levels.ellipsoid(index, block).squared_distance(point[:, None])[0]

        return lax.cond(learnt, solved, lambda: in_prior)

    error = (z - take(levels.estimate, index)) / take(levels.factor.prior, index)
    blocks = jnp.arange(z.shape[1], dtype=jnp.int32)
    return each(distance, (blocks, take(levels.factor.learnt, index), z.T, contract(error, error)))
