"""The simulator's loop: plan, play a round or an epoch, learn."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Integer

from ucljax.agents.protocol import Agent, Transitions
from ucljax.core.arrays import count_up, take
from ucljax.core.loops import when
from ucljax.core.precision import counter
from ucljax.core.streams import Stream, uniform
from ucljax.mdp.model import MDP
from ucljax.mdp.values import Solution, follow, policy_gaps
from ucljax.simulation import leaps
from ucljax.simulation.chains import cell, pick
from ucljax.simulation.tally import Probes, Tally, record


class Setup(NamedTuple):
    """The part of a run that never changes."""

    mdp: MDP
    agent: Agent[Any]
    solution: Solution
    sums: Float[Array, "S A K"]  # cumulative transition probabilities
    epsilons: Float[Array, " E"]  # in the user's units
    thresholds: Float[Array, " E+1"]  # each ε in the agent's units, then the size of rounding
    leap: Float[Array, ""] | None  # None: round by round
    stream: Stream
    rollout: Any  # a `Rollout`, or None for the policy gap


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
    probes: Probes | None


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
    draw = uniform(setup.stream, progress.round, setup.sums.dtype)
    reached = pick(take(take(setup.sums, progress.state), action), draw)
    if (successors := setup.solution.dynamics.successors) is not None:
        reached = cell(successors, progress.state, action, reached)
    return _absorb(setup, progress, Transitions.single(progress.state, action, reached), reached)


def _play_epoch(setup: Setup, leap: Array, until: Array, progress: Progress) -> Progress:
    task, policy, state = setup.mdp.task, progress.policy, progress.state
    states = jnp.arange(task.states, dtype=jnp.int32)
    gains = lax.map(
        lambda pair: setup.agent.gain(progress.agent_state, task, *pair), (states, policy)
    )
    chain, limit = follow(setup.solution.dynamics.probabilities, policy), until - progress.round
    if setup.rollout is not None:
        leap = leaps.tapered(leap, limit, until)
    length = leaps.epoch_length(chain, gains, state, leap, limit)
    path = leaps.draw_epoch(
        setup.stream,
        progress.round,
        chain,
        follow(setup.sums, policy),
        state,
        length=length,
        limit=limit,
        idle=gains == 0,
        patience=jnp.round(10 * task.horizon).astype(limit.dtype),
    )
    seen = Transitions(
        states, policy, jnp.broadcast_to(states, chain.shape), path.counts.astype(int)
    )
    progress = _absorb(setup, progress, seen, path.end)
    return progress._replace(
        next_epoch=progress.round + leaps.rounds_to_wait(length, limit, task.states)
    )


def play_until(
    setup: Setup, progress: Progress, until: Array, max_ticks: ArrayLike | None = None
) -> tuple[Progress, Integer[Array, ""]]:
    """Play until `until` rounds are done, or for `max_ticks`. Also gives the ticks taken.

    A tick makes at most one sweep, so that in a batch no seed waits for another's plan.
    """
    agent, task = setup.agent, setup.mdp.task

    def sweep(state: tuple[Progress, Array]) -> tuple[Progress, Array]:
        progress = state[0]
        agent_state, status = agent.plan_step(progress.agent_state, task)
        return progress._replace(
            agent_state=agent_state,
            sweeps=count_up(progress.sweeps, 1),
            plans=progress.plans + status.done,
            unconverged=count_up(progress.unconverged, status.done & ~status.converged),
        ), status.done

    def play(progress: Progress) -> Progress:
        policy = agent.policy(progress.agent_state, task).astype(jnp.int32)
        changed = jnp.any(policy != progress.policy)
        gaps = when(changed, lambda _: policy_gaps(setup.solution, policy), progress.gaps)
        progress = progress._replace(policy=policy, gaps=gaps)
        if setup.leap is None:
            return _play_round(setup, progress)
        leaping = progress.round >= progress.next_epoch
        progress = when(~leaping, partial(_play_round, setup), progress)
        return when(leaping, partial(_play_epoch, setup, setup.leap, until), progress)

    def tick(ticking: tuple[Progress, Array]) -> tuple[Progress, Array]:
        progress, ticks = ticking
        due = agent.needs_plan(progress.agent_state)
        progress, planned = when(due, sweep, (progress, jnp.array(True)))
        return when(planned, play, progress), ticks + 1

    def unfinished(ticking: tuple[Progress, Array]) -> Array:
        return (ticking[0].round < until) & (max_ticks is None or ticking[1] < max_ticks)

    return lax.while_loop(unfinished, tick, (progress, counter()))
