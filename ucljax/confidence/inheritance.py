"""Adding samples to their own levels, and to the higher ones that inherit them."""

import itertools
import operator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Integer

from ucljax.confidence.ellipsoid import Ellipsoid
from ucljax.confidence.levels import (
    Levels,
    Sample,
    Schedule,
    fitted,
    level_of,
    window,
    with_level,
    with_window,
)
from ucljax.confidence.packed import Packed, fold_up
from ucljax.core.arrays import count_up, put, stored, take
from ucljax.core.checks import check_shapes
from ucljax.core.forms import in_lockstep
from ucljax.core.gradients import differentiated_as, opened
from ucljax.core.loops import each, fold, repeat
from ucljax.core.precision import counter
from ucljax.core.sharding import local

_WINDOW = 4  # levels that a seed updates at once in lockstep; natively it is one


class Backlog(NamedTuple):
    """A sample on its way up the stack."""

    sample: Sample  # with the weight that the level of index `due_at` gives it
    due_at: Integer[Array, ""]  # the stack's size, once it has reached every level in use
    activates: Bool[Array, ""]  # it went to the next level, which becomes active at the end


def inherit(
    levels: Levels, schedule: Schedule, samples: Sample, assigned: Integer[Array, " M"]
) -> Levels:
    """Add each sample to its `assigned` level l_t, and to every l above with weight 2^(l_t−l).

    That is Σ^l += w·xxᵀ with ẑ_l refitted, where w is the product of the schedule's discounts from
    l_t to l−1. A level is at most one above the active ones, as `assign_level` gives it.

    >>> import ucljax
    >>> schedule = ucljax.Schedule(1.0, 4.0, radius=lambda l, log_det: l, discount=lambda l: 0.5)
    >>> levels = ucljax.prior_levels(schedule, size=2, features=1)
    >>> levels = ucljax.inherit(levels, schedule, ucljax.Sample([[4]], [0], [1]), jnp.array([1]))
    >>> print(ucljax.covariances(levels).ravel().round(3))
    [17.  9.]
    """
    check_shapes("a batch of samples", assigned=(assigned, [None]))
    samples, assigned = fitted(samples, levels, len(assigned)), jnp.asarray(assigned, jnp.int32)
    schedule = schedule.in_dtype(levels.radius.dtype)

    def count(tally: Array, row: tuple[Array, Array]) -> Array:
        return put(tally, row[0], count_up(take(tally, row[0]), row[1]))

    levels = levels._replace(samples=fold(count, levels.samples, (assigned, samples.visits)))
    first = jnp.where(assigned > 0, jnp.minimum(assigned, levels.size) - 1, levels.size)
    backlogs = Backlog(samples, first, (assigned > levels.active) & (levels.active < levels.size))
    if levels.backlog is not None and len(assigned) == 1:
        return levels._replace(backlog=jax.tree.map(lambda rows: rows[0], backlogs))
    if levels.size == 1:
        return fold(lambda *row: _pass_on(schedule, *row)[0], levels, backlogs)
    number = jnp.ones_like(schedule.ridge)
    rules = opened(schedule.radius, number, number), opened(schedule.discount, number)
    return _climb(levels, Schedule(*schedule[:2], *rules), backlogs)


def _all_at_once(_: Levels, levels: Levels, schedule: Schedule, backlogs: Backlog) -> Levels:
    levels = fold(lambda now, row: _pass_on(schedule, now, row, now.size)[0], levels, backlogs)
    return _activate(schedule, levels, backlogs.activates.any())[0]


@local
@differentiated_as(_all_at_once)
def _climb(levels: Levels, schedule: Schedule, backlogs: Backlog) -> Levels:
    levels = fold(
        lambda *row: repeat(_climbing, partial(_pass_on, schedule), *row)[0], levels, backlogs
    )
    wanted = backlogs.activates.any()
    return repeat(lambda _, wanted: wanted, partial(_activate, schedule), levels, wanted)[0]


def _climbing(levels: Levels, backlog: Backlog) -> Bool[Array, ""]:
    return backlog.due_at < levels.size


def _pass_on(
    schedule: Schedule, levels: Levels, backlog: Backlog, width: int = 0
) -> tuple[Levels, Backlog]:
    """Add a sample to the next window of levels."""
    sample, width = backlog.sample, width or min(_WINDOW if in_lockstep() else 1, levels.size)
    start = jnp.minimum(backlog.due_at, levels.size - width)
    indices = start + jnp.arange(width, dtype=start.dtype)
    level, reached = (indices + 1).astype(levels.radius.dtype), indices >= backlog.due_at
    shares = jnp.where(reached, jax.vmap(schedule.discount)(level), 1)
    *weights, rest = itertools.accumulate(shares, operator.mul, initial=sample.weight)

    def add(row: tuple[Array, ...]) -> tuple[Array, ...]:
        *fit, log_det, level, weight, due = row
        after, growth = Ellipsoid(*fit).add(*sample[:2], jnp.where(due, weight, 0))
        radius = jnp.where(due, schedule.radius(level, log_det + growth), after.radius)
        return *after[:2], radius, log_det + growth

    due = reached & (indices <= levels.active)
    before = (stored(window(part, start, width, sample.block)) for part in levels[:4])
    added = each(add, (*before, level, jnp.stack(weights), due))
    parts = (
        with_window(part, start, sample.block, new, due)
        for part, new in zip(levels, added, strict=False)
    )
    index = jnp.where(start + width > levels.active, levels.size, start + width)
    backlog = Backlog(sample._replace(weight=rest), index, backlog.activates)
    return Levels._make([*parts, *levels[4:]]), backlog


def _activate(schedule: Schedule, levels: Levels, wanted: Array) -> tuple[Levels, Array]:
    """If `wanted`, activate the next level, and derive the one after it from that."""
    top, dtype = levels.active, levels.radius.dtype
    share = schedule.discount((top + 1).astype(dtype))
    *fit, growth = _thinned(levels, top, jnp.where(share > 0, share, 1), schedule.ridge)
    log_det = take(levels.log_det, top) + growth
    derived = (*fit, schedule.radius((top + 2).astype(dtype), log_det), log_det)
    changes = wanted & (top + 1 < levels.size) & (share > 0)
    parts = jax.tree.map(
        lambda part, new: with_level(
            part, top + 1, jnp.where(changes, new, level_of(part, top + 1))
        ),
        levels[:4],
        derived,
    )
    return Levels._make([*parts, top + wanted.astype(top.dtype), *levels[5:]]), jnp.array(False)


def _thinned(levels: Levels, index: Array, share: Array, ridge: Array) -> tuple[Array, Any, Array]:
    """`Ellipsoid.thinned` of a level, in the stack's layout: ẑ, F and log det's growth."""
    if not levels.packed:
        above, growth = levels.ellipsoid(index).thinned(share, ridge)
        return *above[:2], growth

    def thin(row: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        block, learnt, estimate = row

        def changed() -> tuple[Array, Array, Array]:
            above, growth = levels.ellipsoid(index, block).thinned(share, ridge)
            return above.estimate[:, 0], fold_up(above.factor[..., 0]), growth

        blank = jnp.zeros(levels.factor.folded.shape[2:], share.dtype)
        return lax.cond(learnt, changed, lambda: (estimate, blank, 0 * share))  # a prior stays one

    learnt, prior = (take(part, index) for part in levels.factor[1:])
    rows = jnp.arange(len(learnt), dtype=jnp.int32), learnt, take(levels.estimate, index).T
    estimate, folded, growth = each(thin, rows)
    return estimate.T, Packed(folded, learnt, prior), growth.sum()


def deferring(levels: Levels, depth: int) -> Levels:
    """The lowest `depth` levels, as a stack in which `inherit` leaves a sample to `catch_up`."""
    zero = jnp.zeros_like(levels.estimate[0, :, 0])
    nothing = Sample(zero, zero[0], zero[0], jnp.int32(0), counter())
    idle = Backlog(nothing, jnp.int32(depth), jnp.array(False))
    return Levels._make([*jax.tree.map(lambda part: part[:depth], levels[:4]), *levels[4:-1], idle])


def rejoined(lowest: Levels, whole: Levels) -> Levels:
    """The whole stack, after its `deferring` part has moved on and caught up."""
    parts = jax.tree.map(lambda a, b: jnp.concatenate([a, b[lowest.size :]]), lowest[:4], whole[:4])
    return Levels._make([*parts, *lowest[4:-1], None])


def catch_up(levels: Levels, schedule: Schedule, rare: bool) -> tuple[Levels, Bool[Array, ""]]:
    """A fixed amount of the backlog: a window, or the `rare` activation. Also if any is left."""
    backlog, schedule = levels.backlog, schedule.in_dtype(levels.radius.dtype)
    if rare:
        wanted = backlog.activates & ~_climbing(levels, backlog)
        levels, _ = _activate(schedule, levels, wanted)
        backlog = backlog._replace(activates=backlog.activates & ~wanted)
    else:
        levels, backlog = _pass_on(schedule, levels, backlog)
    return levels._replace(backlog=backlog), _climbing(levels, backlog) | backlog.activates
