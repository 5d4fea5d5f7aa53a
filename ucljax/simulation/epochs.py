"""An epoch: many rounds under one plan. Small models draw it at once, and the others walk it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ucljax.agents.protocol import Transitions
from ucljax.core.arrays import Count, Scalar, take
from ucljax.core.forms import in_lockstep
from ucljax.core.fusion import fused
from ucljax.core.loops import each, when
from ucljax.core.streams import uniform
from ucljax.mdp.task import Task
from ucljax.mdp.values import follow
from ucljax.planning.evi import first_plan, reopen
from ucljax.simulation import leaps
from ucljax.simulation.chains import Path, add_to_cell, cell, pick
from ucljax.simulation.steering import Steering
from ucljax.simulation.ticks import Clock, Progress, Setup, absorb, play_round

_LONGEST_WALK = 2**20  # rounds, since a run cannot be paused within an epoch
_DRAWN_WORK = 16  # in ticks


class Epoch(NamedTuple):
    """An epoch that is yet to be played."""

    length: Count  # about; for a walked one, at most
    play: Callable[[Progress], Progress]


def is_walked(task: Task) -> bool:
    """Whether the task is too large for epochs to be drawn at once."""
    return task.sources is not None or task.states > leaps.MAX_DRAWN_STATES


def steps_per_sweep(task: Task) -> float:
    """How many steps of a walk take about as long as a sweep."""
    return task.rewards.size / (100 if task.sources else 2)


def _apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """Small steps as one native function, since the run around them is too large for one."""
    return function if in_lockstep() else fused(function)


def _gains(setup: Setup, progress: Progress) -> Float[Array, " S"]:
    task, state = setup.mdp.task, progress.agent_state
    pairs = task.listed_states, progress.policy
    return each(lambda pair: setup.agent.gain(state, task, *pair), pairs)


def _absorb_path(setup: Setup, progress: Progress, path: Path, successors: Any) -> Progress:
    states = setup.mdp.task.listed_states
    reached = jnp.broadcast_to(states, path.counts.shape) if successors is None else successors
    seen = Transitions(states, progress.policy, reached, path.counts.astype(int))
    return absorb(setup, progress, seen, progress.gaps, path.end)


def _drawn(setup: Setup, progress: Progress, limit: Count, steering: Steering | None) -> Epoch:
    task, world, policy = setup.mdp.task, setup.world, progress.policy
    gains, leap = _gains(setup, progress), setup.leap
    assert leap is not None
    idle, patience = gains == 0, jnp.round(10 * task.horizon).astype(limit.dtype)
    if steering is not None:
        gains = steering.gains(gains, setup.errs(progress.gaps), leap)
    chain, sums = follow(world.solution.dynamics.probabilities, policy), follow(world.sums, policy)
    chain, sums, length, stops = leaps.course_of(chain, sums, gains, progress.state, leap, limit)

    def play(now: Progress) -> Progress:
        counts, end = leaps.draw_epoch(
            world.stream, now.round, chain, sums, now.state, length, limit, idle, patience
        )
        moved = _absorb_path(setup, now, Path(jnp.where(stops[:, None], 0, counts), end), None)
        wait = leaps.rounds_to_wait(length, limit, task.states)
        return moved._replace(next_epoch=moved.round + wait)

    return Epoch(length, play)


def _walk(setup: Setup, step: Callable, limit: Count, first: Any) -> Any:
    """Take steps, each of which also gives its gain, until the gains add up to η."""
    leap: Any = setup.leap

    def going(walk: tuple[Count, Scalar, Any]) -> Bool[Array, ""]:
        return (walk[0] < jnp.minimum(limit, _LONGEST_WALK)) & jnp.less(walk[1], leap)

    def onward(walk: tuple[Count, Scalar, Any]) -> tuple[Count, Scalar, Any]:
        moved, gain = step(walk[0], walk[2])
        return walk[0] + 1, walk[1] + gain, moved

    return lax.while_loop(going, onward, (0 * limit, 0 * setup.thresholds[0], first))[2]


def _walk_table(setup: Setup, now: Progress, limit: Count, steering: Steering | None) -> Progress:
    """Count the moves, and learn from the counts."""
    world, gains = setup.world, _gains(setup, now)
    if steering is not None:
        gains = steering.gains(gains, setup.errs(now.gaps), setup.leap)
    sums, successors = follow(world.sums, now.policy), world.solution.dynamics.successors
    successors = None if successors is None else follow(successors, now.policy)

    def step(taken: Count, path: Path) -> tuple[Path, Scalar]:
        slot = pick(take(sums, path.end), uniform(world.stream, now.round + taken, sums.dtype))
        counts = add_to_cell(path.counts, jnp.ones((), sums.dtype), path.end, slot)
        reached = slot if successors is None else cell(successors, path.end, slot)
        return Path(counts, reached), take(gains, path.end)

    path = _walk(setup, step, limit, Path(jnp.zeros_like(sums), now.state))
    return _absorb_path(setup, now, path, successors)


def _walk_sites(setup: Setup, now: Progress, limit: Count, steering: Steering | None) -> Progress:
    """Play rounds and learn from each, but keep the plan. No step touches a particle."""
    task, whole = setup.world.task, now.agent_state
    setup = setup._replace(
        mdp=setup.mdp._replace(task=task), world=setup.world._replace(panel=None)
    )
    plan = first_plan(task, 1.0, whole.plan.memo.features.centred)._replace(value=whole.plan.value)

    def walk(setup: Setup, now: Progress, limit: Count, steering: Steering | None) -> Progress:
        def step(_: Count, now: Progress) -> tuple[Progress, Scalar]:
            gain = setup.agent.gain(now.agent_state, setup.mdp.task, now.state, now.policy)
            if steering is not None:
                gain = steering.gains(gain, setup.errs(setup.world.gap(now)), setup.leap)
            return play_round(setup, now), gain

        return _walk(setup, step, limit, now)

    now = _apart(walk)(setup, now._replace(agent_state=whole._replace(plan=plan)), limit, steering)
    return now._replace(agent_state=now.agent_state._replace(plan=reopen(whole.plan)))


def _walked(setup: Setup, progress: Progress, limit: Count, steering: Steering | None) -> Epoch:
    walk, length = _walk_sites if setup.mdp.task.sources else _apart(_walk_table), limit
    if steering is not None:
        zero = jnp.zeros_like(steering.per_round)
        pace = steering.gains(zero, setup.errs(setup.world.gap(progress)), 1)
        length = (1 / jnp.maximum(pace, 1 / _LONGEST_WALK)).astype(limit.dtype)
    return Epoch(jnp.minimum(length, limit), lambda now: walk(setup, now, limit, steering))


def _play_epoch(setup: Setup, clock: Clock) -> Clock:
    progress, steering, task = clock.progress, clock.steering, setup.mdp.task
    now = progress.round
    limit = jnp.where(clock.epoch_due, clock.until - now, 0)  # or idle lanes would play too
    length, play = (_walked if is_walked(task) else _drawn)(setup, progress, limit, steering)
    clock = clock._replace(epoch_due=jnp.array(False))
    if steering is None:
        return clock._replace(progress=play(progress))

    short, pauses = length < steering.shortest, now > steering.pause
    wait = jnp.where(short, now + steering.shortest, progress.next_epoch)
    progress = when(~short & ~pauses, play, progress._replace(next_epoch=wait))
    reached = progress.round
    work = 1 + (reached - now) // max(int(steps_per_sweep(task)), 1)
    steering = steering._replace(
        stop=jnp.where(~short & pauses, now, steering.stop),
        landed=jnp.where(reached > now + 1, reached, steering.landed),
        epochs=steering.epochs + 1,
        work=steering.work + (work if is_walked(task) else _DRAWN_WORK),
    )
    return clock._replace(progress=progress, steering=steering)


def epoch(setup: Setup, clock: Clock) -> Clock:
    """Play an epoch, if the last tick left one due."""
    return (
        clock if setup.leap is None else when(clock.epoch_due, partial(_play_epoch, setup), clock)
    )
