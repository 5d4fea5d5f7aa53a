"""One step of a run: a sweep if one is due and, once the plan is done, a round or an epoch."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Integer

from ucljax.agents.protocol import Agent, Transitions
from ucljax.core.arrays import count_up, take
from ucljax.core.loops import each, seldom, when
from ucljax.core.streams import Stream
from ucljax.mdp.model import MDP
from ucljax.mdp.values import ELIMINATION_STATES, follow, policy_gaps
from ucljax.simulation import leaps
from ucljax.simulation.steering import Steering
from ucljax.simulation.tally import Tally, record
from ucljax.simulation.world import World


class Setup(NamedTuple):
    """The part of a run that never changes."""

    mdp: MDP
    agent: Agent[Any]
    world: World
    epsilons: Float[Array, " E"]  # in the user's units
    thresholds: Float[Array, " E+1"]  # each ε in the agent's units, then the size of rounding
    leap: Float[Array, ""] | None  # None: round by round
    rollout: Any  # a `Rollout`, or None for the policy gap

    def drawing_from(self, stream: Stream) -> "Setup":
        """The same run, with other random numbers."""
        return self._replace(world=self.world._replace(stream=stream))

    def errs(self, gaps: Array) -> Array:
        """Whether gaps are mistakes at the smallest ε."""
        return gaps > self.thresholds[:-1].min()

    def mistakes(self, progress: "Progress") -> Integer[Array, ""]:
        """The policy count at the smallest ε."""
        return progress.tally.counts[:-1].max()


class Progress(NamedTuple):
    """The part of a run that moves. Its size does not grow with the rounds."""

    agent_state: Any
    round: Integer[Array, ""]  # rounds played
    next_epoch: Integer[Array, ""]  # when leaping, rounds before this one are played singly
    state: Integer[Array, ""]
    policy: Integer[Array, " S"]  # the last one played
    gaps: Float[Array, " S"]  # of that policy
    tally: Tally
    covered: Bool[Array, ""]
    plans: Integer[Array, ""]
    sweeps: Integer[Array, ""]
    unconverged: Integer[Array, ""]
    probes: Any  # `Probes`, or None


class Clock(NamedTuple):
    """A run on its way to a round."""

    progress: Progress
    until: Integer[Array, ""]
    ticks: Integer[Array, ""]
    epoch_due: Bool[Array, ""]
    behind: Bool[Array, ""]  # the agent's levels have yet to catch up on the last round
    steering: Any = None  # a `Steering`, in a run that is probed

    def moved(self, **changes: Any) -> "Clock":
        """The clock with these fields of its progress replaced."""
        return self._replace(progress=self.progress._replace(**changes))


def _absorb(setup: Setup, progress: Progress, seen: Transitions, reached: Array) -> Progress:
    visits = seen.counts.sum(axis=1)
    return progress._replace(
        agent_state=setup.agent.observe(progress.agent_state, setup.mdp.task, seen)[0],
        round=progress.round + visits.sum(),
        state=reached,
        tally=record(progress.tally, setup.thresholds, progress.gaps[seen.states], visits),
    )


def _play_round(setup: Setup, progress: Progress) -> Progress:
    action = take(progress.policy, progress.state)
    reached = setup.world.step(progress.round, progress.state, action)
    return _absorb(setup, progress, Transitions.single(progress.state, action, reached), reached)


def _play_epoch(setup: Setup, leap: Array, clock: Clock) -> Clock:
    progress, task, world = clock.progress, setup.mdp.task, setup.world
    states, policy, now = task.listed_states, progress.policy, progress.round
    gains = each(lambda pair: setup.agent.gain(progress.agent_state, task, *pair), (states, policy))
    chain, sums = follow(world.solution.dynamics.probabilities, policy), follow(world.sums, policy)
    limit = jnp.where(clock.epoch_due, clock.until - now, 0)  # or idle lanes would draw too
    idle, patience = gains == 0, jnp.round(10 * task.horizon).astype(limit.dtype)
    steering: Steering | None = clock.steering
    if steering is not None:
        gains = steering.gains(gains, setup.errs(progress.gaps), leap)
    chain, sums, length, stops = leaps.course_of(chain, sums, gains, progress.state, leap, limit)
    clock = clock._replace(epoch_due=jnp.array(False))

    def play(clock: Clock) -> Clock:
        counts, end = leaps.draw_epoch(
            world.stream, now, chain, sums, progress.state, length, limit, idle, patience
        )
        counts = jnp.where(stops[:, None], 0, counts)
        seen = Transitions(
            states, policy, jnp.broadcast_to(states, chain.shape), counts.astype(int)
        )
        moved = _absorb(setup, clock.progress, seen, end)
        wait = leaps.rounds_to_wait(length, limit, task.states)
        return clock._replace(progress=moved._replace(next_epoch=moved.round + wait))

    if steering is None:
        return play(clock)
    short, pauses = length < steering.shortest, now > steering.pause
    clock = clock.moved(next_epoch=jnp.where(short, now + steering.shortest, progress.next_epoch))
    clock = when(~short & ~pauses, play, clock)
    reached = clock.progress.round
    steering = steering._replace(
        stop=jnp.where(~short & pauses, now, steering.stop),
        landed=jnp.where(reached > now + 1, reached, steering.landed),
        epochs=steering.epochs + 1,
    )
    return clock._replace(steering=steering)


def epoch(setup: Setup, clock: Clock) -> Clock:
    """Play an epoch, if the last tick left one due."""
    if setup.leap is None:
        return clock
    return when(clock.epoch_due, partial(_play_epoch, setup, setup.leap), clock)


def tick(setup: Setup, clock: Clock, free: ArrayLike = True) -> Clock:
    """At most one sweep, so that no seed waits for another's plan. It is void unless `free`."""
    agent, task, solution = setup.agent, setup.mdp.task, setup.world.solution

    def sweep(state: tuple[Progress, Array]) -> tuple[Progress, Array]:
        progress = state[0]
        agent_state, status = agent.plan_step(progress.agent_state, task)
        return progress._replace(
            agent_state=agent_state,
            sweeps=count_up(progress.sweeps, 1),
            plans=progress.plans + status.done.astype(progress.plans.dtype),
            unconverged=count_up(progress.unconverged, status.done & ~status.converged),
        ), status.done

    def play(clock: Clock) -> Clock:
        progress, steering = clock.progress, clock.steering
        policy = agent.policy(progress.agent_state, task).astype(jnp.int32)
        changed = jnp.any(policy != progress.policy) & planned & free
        branch = when if task.states <= ELIMINATION_STATES else seldom
        gaps = branch(changed, lambda _: policy_gaps(solution, policy), progress.gaps)
        if steering is not None:
            gap, before = take(gaps, progress.state), take(progress.gaps, progress.state)
            loss = steering.loss.after(progress.round, gap, before, task.gamma, setup.errs(gap))
            clock = clock._replace(steering=steering._replace(loss=loss))
        progress = progress._replace(policy=policy, gaps=gaps)
        singly = setup.leap is None or progress.round < progress.next_epoch
        progress = when(singly, partial(_play_round, setup), progress)
        return clock._replace(progress=progress, epoch_due=jnp.logical_not(singly))

    due = agent.needs_plan(clock.progress.agent_state)
    progress, planned = when(due, sweep, (clock.progress, jnp.array(True)))
    return when(planned, play, clock._replace(progress=progress, ticks=clock.ticks + 1))
