"""One step of a run: a sweep if one is due and, once the plan is done, a round."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Integer

from ucljax.agents.protocol import Agent, Transitions
from ucljax.core.arrays import count_up
from ucljax.core.loops import when
from ucljax.core.streams import Stream
from ucljax.mdp.model import MDP
from ucljax.simulation.tally import Tally, record


class Setup(NamedTuple):
    """The part of a run that never changes."""

    mdp: MDP
    agent: Agent[Any]
    world: Any  # a `World`, or a `Referee`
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
    state: Any  # an index, or a `Site`
    policy: Integer[Array, " *S"]  # the last one played, as the world keeps it
    gaps: Any  # of that policy, likewise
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


def absorb(setup: Setup, progress: Progress, seen: Transitions, gaps: Array, end: Any) -> Progress:
    """The run once it has `seen` these rows, each with its gap, and has come to the state `end`."""
    visits, task = seen.counts.sum(axis=1), setup.mdp.task
    return progress._replace(
        agent_state=setup.agent.observe(progress.agent_state, task, seen)[0],
        round=progress.round + visits.sum(),
        state=end,
        tally=record(progress.tally, setup.thresholds, gaps, visits),
    )


def play_round(setup: Setup, progress: Progress) -> Progress:
    """Act, move and learn."""
    world, action = setup.world, setup.world.action(progress)
    reached = world.step(progress.round, progress.state, action)
    seen = Transitions.single(progress.state, action, reached)
    # Before learning, which can change the policy of an agent that draws its models.
    policy = world.onward(setup.agent, setup.mdp.task, progress._replace(state=reached))
    return absorb(setup, progress, seen, world.gap(progress)[None], reached)._replace(policy=policy)


def tick(setup: Setup, clock: Clock, free: ArrayLike = True) -> Clock:
    """At most one sweep, so that no seed waits for another's plan. It is void unless `free`."""
    agent, task, world = setup.agent, setup.mdp.task, setup.world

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
        before, steering = clock.progress, clock.steering
        policy, gaps = world.judged(agent, task, before, due, planned & free)
        progress = before._replace(policy=policy, gaps=gaps)
        if steering is not None:
            gap, last = world.gap(progress), world.gap(before)
            loss = steering.loss.after(progress.round, gap, last, task.gamma, setup.errs(gap))
            clock = clock._replace(steering=steering._replace(loss=loss))
        singly = setup.leap is None or progress.round < progress.next_epoch
        progress = when(singly, partial(play_round, setup), progress)
        return clock._replace(progress=progress, epoch_due=jnp.logical_not(singly))

    due = agent.needs_plan(clock.progress.agent_state)
    progress, planned = when(due, sweep, (clock.progress, jnp.array(True)))
    return when(planned, play, clock._replace(progress=progress, ticks=clock.ticks + 1))
