"""Adding samples to their own levels, and to the higher ones that inherit them."""

import itertools
import operator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Integer

from ucljax.confidence.ellipsoid import Ellipsoid
from ucljax.confidence.levels import Levels, Sample, Schedule
from ucljax.core.arrays import count_up, put, stored, take
from ucljax.core.forms import in_lockstep
from ucljax.core.loops import each, repeat
from ucljax.core.precision import counter

_WINDOW = 4  # levels that a seed updates at once in lockstep; natively it is one


class Backlog(NamedTuple):
    """A sample on its way up the stack."""

    sample: Sample  # with the weight that the level of index `due_at` gives it
    due_at: Integer[Array, ""]  # the stack's size, once it has reached every level in use
    activates: Bool[Array, ""]  # it went to the next level, which becomes active at the end


def inherit(
    levels: Levels, schedule: Schedule, samples: Sample, assigned: Integer[Array, " M"]
) -> Levels:
    """Add each sample to its `assigned` level l_t, and to every l above with weight 2^(l_t−l)."""

    def count(tally: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        return put(tally, row[0], count_up(take(tally, row[0]), row[1])), None

    visits = jnp.broadcast_to(samples.visits, assigned.shape)
    levels = levels._replace(samples=lax.scan(count, levels.samples, (assigned, visits))[0])
    first = jnp.where(assigned > 0, jnp.minimum(assigned, levels.size) - 1, levels.size)
    backlogs = Backlog(samples, first, (assigned > levels.active) & (levels.active < levels.size))
    if levels.backlog is not None and len(assigned) == 1:
        return levels._replace(backlog=jax.tree.map(lambda rows: rows[0], backlogs))

    def climb(levels: Levels, backlog: Backlog) -> tuple[Levels, None]:
        return repeat(_climbing, partial(_pass_on, schedule), levels, backlog)[0], None

    if levels.size == 1:
        return lax.scan(lambda *row: (_pass_on(schedule, *row)[0], None), levels, backlogs)[0]
    levels, wanted = lax.scan(climb, levels, backlogs)[0], backlogs.activates.any()
    return repeat(lambda _, wanted: wanted, partial(_activate, schedule), levels, wanted)[0]


def _climbing(levels: Levels, backlog: Backlog) -> Bool[Array, ""]:
    return backlog.due_at < levels.size


def _pass_on(schedule: Schedule, levels: Levels, backlog: Backlog) -> tuple[Levels, Backlog]:
    """Add a sample to the next window of levels."""
    sample, width = backlog.sample, min(_WINDOW if in_lockstep() else 1, levels.size)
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

    def corner(part: Array) -> tuple[Array, ...]:
        return (start, *[0 * start] * (part.ndim - 2), sample.block)[: part.ndim]

    def window(part: Array) -> Array:
        shape = (width, *part.shape[1:-1], 1)[: part.ndim]
        return stored(lax.dynamic_slice(part, corner(part), shape, allow_negative_indices=False))

    due = reached & (indices <= levels.active)
    added = each(add, (*map(window, levels[:4]), level, jnp.stack(weights), due))
    parts = (
        lax.dynamic_update_slice(part, new, corner(part), allow_negative_indices=False)
        for part, new in zip(levels, added, strict=False)
    )
    index = jnp.where(start + width > levels.active, levels.size, start + width)
    backlog = Backlog(sample._replace(weight=rest), index, backlog.activates)
    return Levels._make([*parts, *levels[4:]]), backlog


def _activate(schedule: Schedule, levels: Levels, wanted: Array) -> tuple[Levels, Array]:
    """If `wanted`, activate the next level, and derive the one after it from that."""
    top, dtype = levels.active, levels.radius.dtype
    share = jnp.asarray(schedule.discount((top + 1).astype(dtype)), dtype)
    above, growth = levels.ellipsoid(top).thinned(share, schedule.ridge)
    log_det = take(levels.log_det, top) + growth
    derived = (*above[:2], schedule.radius((top + 2).astype(dtype), log_det), log_det)
    changes = wanted & (top + 1 < levels.size) & (share > 0)
    parts = (
        put(part, top + 1, jnp.where(changes, new, take(part, top + 1)))
        for part, new in zip(levels, derived, strict=False)
    )
    return Levels._make([*parts, top + wanted.astype(top.dtype), *levels[5:]]), jnp.array(False)


def deferring(levels: Levels, depth: int) -> Levels:
    """The lowest `depth` levels, as a stack in which `inherit` leaves a sample to `catch_up`."""
    zero = jnp.zeros_like(levels.estimate[0, :, 0])
    nothing = Sample(zero, zero[0], zero[0], jnp.int32(0), counter())
    idle = Backlog(nothing, jnp.int32(depth), jnp.array(False))
    return Levels._make([*(part[:depth] for part in levels[:4]), *levels[4:-1], idle])


def rejoined(lowest: Levels, whole: Levels) -> Levels:
    """The whole stack, after its `deferring` part has moved on and caught up."""
    parts = (jnp.concatenate([lowest[i], whole[i][lowest.size :]]) for i in range(4))
    return Levels._make([*parts, *lowest[4:-1], None])


def catch_up(levels: Levels, schedule: Schedule, rare: bool) -> tuple[Levels, Bool[Array, ""]]:
    """A fixed amount of the backlog: a window, or the `rare` activation. Also if any is left."""
    backlog = levels.backlog
    if rare:
        wanted = backlog.activates & ~_climbing(levels, backlog)
        levels, _ = _activate(schedule, levels, wanted)
        backlog = backlog._replace(activates=backlog.activates & ~wanted)
    else:
        levels, backlog = _pass_on(schedule, levels, backlog)
    return levels._replace(backlog=backlog), _climbing(levels, backlog) | backlog.activates
