"""A run as a value: `start` makes a carry, and `advance` moves it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

from ucljax.agents.protocol import Agent, Transitions
from ucljax.core.arrays import count_up, take
from ucljax.core.loops import seed_kernel, when
from ucljax.core.precision import USE_FLOAT64, checked, counter, is_traced, precision_of, real
from ucljax.core.streams import Stream, stream_of, uniform
from ucljax.mdp.model import MDP
from ucljax.mdp.values import Solution, follow, policy_gaps, solve
from ucljax.simulation import leaps
from ucljax.simulation.chains import cell, cumulative, pick
from ucljax.simulation.tally import Tally, empty_tally, record

DEFAULT_EPSILONS = tuple(10 ** (k / 4) for k in range(-8, 5))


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


class Carry(NamedTuple):
    """A whole run, at some round."""

    setup: Setup
    progress: Progress


def check_rounds(rounds: ArrayLike, dtype: DTypeLike) -> None:
    """Refuse more rounds than the dtype can carry."""
    limit = precision_of(dtype).max_rounds
    rule = f"from 0 to {limit:.0e} in {np.dtype(dtype)}"
    if np.dtype(dtype) != np.float64:
        rule += f" (for more, {USE_FLOAT64})"
    if not is_traced(rounds):
        checked("rounds", rounds, lambda n: (n >= 0) & (n <= limit), rule)


def checked_leap(leap: ArrayLike, dtype: DTypeLike, states: int) -> ArrayLike | None:
    """η, or None for a run that goes round by round."""
    leap = checked("leap", leap, lambda eta: (eta >= 0) & (eta <= 1), "in [0, 1]")
    if not is_traced(leap) and np.all(np.asarray(leap) == 0):
        return None
    if np.dtype(dtype) != np.float64:
        raise ValueError(f"{np.dtype(dtype)} cannot hold the counts of a leap; {USE_FLOAT64}")
    if states > leaps.MAX_LEAP_STATES:
        raise ValueError(f"leap needs at most {leaps.MAX_LEAP_STATES} states, got {states}")
    return real(leap)


def start(
    key: PRNGKeyArray,
    mdp: MDP,
    agent: Agent[Any],
    epsilons: Sequence[float] | Float[ArrayLike, " E"] | None = None,
    leap: ArrayLike = 0.0,
) -> Carry:
    """A run before its first round. See `simulate` for the arguments."""
    task = mdp.task
    if task.rewards.ndim != 2:
        raise ValueError("this is a batch of models: map over it with jax.vmap")
    xp = jnp if is_traced(epsilons, task.units) else np
    if epsilons is None:
        epsilons = xp.asarray(DEFAULT_EPSILONS) * xp.asarray(task.units.span)
    convert = jnp.array if is_traced(epsilons) else np.array
    listed = convert(epsilons, task.dtype, ndmin=1)
    if listed.ndim != 1 or not len(listed):
        raise ValueError(f"epsilons must be a flat list of at least one number, got {epsilons}")
    listed = checked("epsilons", listed, lambda e: (e > 0) & (e < np.inf), "positive and finite")
    agent.check(task.gamma, task.dtype, listed.min() / xp.asarray(task.units.scale))
    return _start(key, mdp, agent, listed, checked_leap(leap, task.dtype, task.states))


@seed_kernel
def _start(key: PRNGKeyArray, mdp: MDP, agent: Agent[Any], epsilons: Array, leap: Any) -> Carry:
    task = mdp.task
    agent_key, world_key, start_key = jax.random.split(key, 3)
    solution = solve(mdp)
    scaled = epsilons / task.units.scale
    thresholds = jnp.append(scaled, precision_of(task.dtype).negligible * task.horizon)
    setup = Setup(
        mdp,
        agent,
        solution,
        sums=cumulative(solution.dynamics.probabilities),
        epsilons=epsilons,
        thresholds=thresholds,
        leap=None if leap is None else jnp.asarray(leap, task.dtype),
        stream=stream_of(world_key),
    )
    progress = Progress(
        agent_state=agent.prior(agent_key, task, scaled.min()),
        round=counter(),
        next_epoch=counter(),
        state=pick(cumulative(mdp.start), uniform(stream_of(start_key), 0, task.dtype)),
        policy=jnp.full(task.states, -1, jnp.int32),
        gaps=jnp.zeros(task.states, task.dtype),
        tally=empty_tally(thresholds),
        covered=jnp.array(True),
        plans=counter(),
        sweeps=counter(),
        unconverged=counter(),
    )
    return Carry(setup, progress)


def advance(carry: Carry, until: ArrayLike, max_sweeps: ArrayLike | None = None) -> Carry:
    """Play on until `until` rounds are done, or the planner has made `max_sweeps` more sweeps.

    Stopping for `max_sweeps` never changes a result. `until` does when leaping, as it ends an
    epoch. A traced `until` past the dtype's limit stops at the limit.
    """
    check_rounds(until, carry.setup.thresholds.dtype)
    return carry._replace(progress=_advance(*carry, jnp.asarray(until).astype(int), max_sweeps))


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


@seed_kernel
def _advance(
    setup: Setup, progress: Progress, until: Array, max_sweeps: ArrayLike | None
) -> Progress:
    agent, task = setup.agent, setup.mdp.task
    until = jnp.minimum(until, precision_of(task.dtype).max_rounds)

    def play(progress: Progress) -> Progress:
        policy = agent.policy(progress.agent_state, task).astype(jnp.int32)
        changed = jnp.any(policy != progress.policy)
        gaps = when(changed, lambda _: policy_gaps(setup.solution, policy), progress.gaps)
        progress = progress._replace(policy=policy, gaps=gaps, plans=progress.plans + 1)
        if setup.leap is None:
            return _play_round(setup, progress)
        leaping = progress.round >= progress.next_epoch
        progress = when(~leaping, partial(_play_round, setup), progress)
        return when(leaping, partial(_play_epoch, setup, setup.leap, until), progress)

    # One sweep per tick, so that in a batch no seed waits for another's plan.
    def tick(ticking: tuple[Progress, Array]) -> tuple[Progress, Array]:
        progress, ticks = ticking
        agent_state, status = agent.plan_step(progress.agent_state, task)
        progress = progress._replace(
            agent_state=agent_state,
            sweeps=count_up(progress.sweeps, 1),
            unconverged=count_up(progress.unconverged, status.done & ~status.converged),
        )
        return when(status.done, play, progress), ticks + 1

    def unfinished(ticking: tuple[Progress, Array]) -> Array:
        return (ticking[0].round < until) & (max_sweeps is None or ticking[1] < max_sweeps)

    return lax.while_loop(unfinished, tick, (progress, counter()))[0]
