"""The loop of ticks. Only its scheduling differs between the two forms."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from ucljax.confidence import inheritance
from ucljax.confidence.levels import Levels
from ucljax.core.forms import in_lockstep
from ucljax.core.loops import in_turns, repeat, share, when
from ucljax.core.precision import counter
from ucljax.simulation.epochs import epoch
from ucljax.simulation.steering import Steering
from ucljax.simulation.ticks import Clock, Progress, Setup, tick

CROWD, TURN = 8, 32  # in lockstep: the seeds that share a lane, and the ticks in a turn
_SHALLOW = 16  # levels: seeds run on these alone for as long as they can


def play_until(
    setup: Setup,
    progress: Progress,
    until: Array,
    max_ticks: ArrayLike | None = None,
    steering: Steering | None = None,
) -> Clock:
    """Play until `until` rounds are done, for `max_ticks`, or as far as the `steering` says."""
    clock = Clock(progress, until, counter(), jnp.array(False), jnp.array(False), steering)

    def going(clock: Clock) -> Array:
        now, aim = clock.progress, clock.steering
        goes = (now.round < until) & (max_ticks is None or clock.ticks < max_ticks)
        return goes & (aim is None or (now.round < aim.stop) & (setup.mistakes(now) < aim.goal))

    def on_lowest(depth: int, going: Callable[[Clock], Array], clock: Clock) -> Clock:
        whole = _levels(clock)
        clock = _take_turns(setup, going, _with(clock, inheritance.deferring(whole, depth)))
        return _with(clock, inheritance.rejoined(_levels(clock), whole))

    if not in_lockstep():
        return lax.while_loop(going, lambda clock: epoch(setup, tick(setup, clock)), clock)
    if setup.agent.deferrable(setup.mdp.task) is None:
        return _take_turns(setup, going, clock)
    if setup.leap is None and _levels(clock).size > _SHALLOW:
        clock = on_lowest(_SHALLOW, lambda c: going(c) & (_levels(c).active + 1 < _SHALLOW), clock)
    return on_lowest(_levels(clock).size, going, clock)


def _take_turns(setup: Setup, going: Callable[[Clock], Array], clock: Clock) -> Clock:
    """Ticks of equal work. Rare work waits for the end of a turn, and so does its seed."""
    schedule = setup.agent.deferrable(setup.mdp.task)

    def catch_up(clock: Clock, rare: bool) -> Clock:
        if schedule is None:
            return clock
        levels, behind = inheritance.catch_up(_levels(clock), schedule, rare)
        return _with(clock, levels)._replace(behind=behind)

    def even_tick(ticks: Array, clock: Clock) -> tuple[Array, Clock]:
        clock = catch_up(clock, rare=False)
        free = going(clock) & ~clock.epoch_due & ~clock.behind
        return ticks + 1, when(free, partial(tick, setup, free=free), clock)

    def rounds_left(clock: Clock) -> Array:
        return jnp.where(going(clock) | clock.behind, clock.until - clock.progress.round + 1, 0)

    def few_await_an_epoch(ticks: Array, clock: Clock) -> Array:
        return (ticks < TURN) & (2 * share(clock.epoch_due) < share(rounds_left(clock) > 0))

    def turn(clock: Clock) -> Clock:
        if setup.leap is None:
            clock = lax.fori_loop(0, TURN, lambda *state: even_tick(*state)[1], clock)
        else:
            clock = epoch(setup, repeat(few_await_an_epoch, even_tick, 0, clock)[1])
        return catch_up(clock, rare=True)

    return in_turns(rounds_left, turn, clock, CROWD)


def _levels(clock: Clock) -> Levels:
    return clock.progress.agent_state.levels


def _with(clock: Clock, levels: Levels) -> Clock:
    return clock.moved(agent_state=clock.progress.agent_state._replace(levels=levels))
