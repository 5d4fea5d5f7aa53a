"""A run as a value: `start` makes a carry, and `advance` moves it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ucljax.agents.protocol import Agent, has_gain
from ucljax.core.forms import seed_kernel
from ucljax.core.precision import USE_FLOAT64, checked, counter, is_traced, precision_of, real
from ucljax.core.streams import stream_of, substream, uniform
from ucljax.mdp.model import MDP
from ucljax.simulation import rollouts, strata
from ucljax.simulation.chains import cumulative, pick
from ucljax.simulation.loop import play_until
from ucljax.simulation.probes import probe_until
from ucljax.simulation.referee import Referee
from ucljax.simulation.rollouts import GAPS, GapEstimate, Rollout
from ucljax.simulation.tally import empty_tally
from ucljax.simulation.ticks import Progress, Setup
from ucljax.simulation.world import World

DEFAULT_EPSILONS = tuple(10 ** (k / 4) for k in range(-8, 5))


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


def checked_leap(leap: ArrayLike, dtype: DTypeLike, agent: Agent[Any]) -> ArrayLike | None:
    """η, or None for a run that goes round by round."""
    leap = checked("leap", leap, lambda eta: (eta >= 0) & (eta <= 1), "in [0, 1]")
    if not is_traced(leap) and np.all(np.asarray(leap) == 0):
        return None
    if not has_gain(agent):
        raise ValueError(f"{type(agent).__name__} has no gain, so it cannot leap: use leap=0")
    if np.dtype(dtype) != np.float64:
        raise ValueError(f"{np.dtype(dtype)} cannot hold the counts of a leap; {USE_FLOAT64}")
    return real(leap)


def start(
    key: PRNGKeyArray,
    mdp: MDP,
    agent: Agent[Any],
    epsilons: Sequence[float] | Float[ArrayLike, " E"] | None = None,
    leap: ArrayLike = 0.0,
    gap: str | Rollout = "policy",
) -> Carry:
    """A run before its first round. See `simulate` for the arguments.

    >>> import ucljax
    >>> key = jax.random.key(0)
    >>> carry = ucljax.start(key, ucljax.envs.hard(key, d=3), ucljax.upac_uclk(), epsilons=[0.1])
    >>> print(carry.progress.round)
    0
    """
    task = mdp.task
    if task.rewards.ndim != 2:
        raise ValueError("this is a batch of models: map over it with jax.vmap")
    xp = jnp if is_traced(epsilons, task.units) else np
    if epsilons is None:
        epsilons = xp.asarray(DEFAULT_EPSILONS) * xp.asarray(task.units.span, float)
    convert = jnp.array if is_traced(epsilons) else np.array
    listed = convert(epsilons, task.dtype, ndmin=1)
    if listed.ndim != 1 or not len(listed):
        raise ValueError(f"epsilons must be a flat list of at least one number, got {epsilons}")
    listed = checked("epsilons", listed, lambda e: (e > 0) & (e < np.inf), "positive and finite")
    agent.check(task.gamma, task.dtype, listed.min() / xp.asarray(task.units.scale))
    agent.check_task(task)
    if not isinstance(gap, Rollout) and gap not in GAPS:
        raise ValueError(f"gap must be policy, theorem, rollout or a Rollout, got {gap!r}")
    rollout = GAPS[gap] if isinstance(gap, str) else gap
    eta = checked_leap(leap, task.dtype, agent)
    return _start(key, mdp, agent, listed, eta, rollout)


@seed_kernel
def _start(key: Array, mdp: MDP, agent: Agent, epsilons: Array, leap: Any, rollout: Any) -> Carry:
    task = mdp.task
    agent_key, world_key, start_key = jax.random.split(key, 3)
    scaled = epsilons / task.units.scale
    thresholds = jnp.append(scaled, precision_of(task.dtype).negligible * task.horizon)
    world: Any = (Referee if task.sources else World).of(mdp, stream_of(world_key))
    first = pick(cumulative(mdp.start), uniform(stream_of(start_key), 0, task.dtype))
    state, policy, gaps = world.outset(substream(stream_of(start_key), 1), first)
    leap = None if leap is None else jnp.asarray(leap, task.dtype)
    progress = Progress(
        agent_state=agent.prior(agent_key, task, scaled.min()),
        round=counter(),
        next_epoch=counter(),
        state=state,
        policy=policy,
        gaps=gaps,
        tally=empty_tally(thresholds),
        covered=jnp.array(True),
        plans=counter(),
        sweeps=counter(),
        unconverged=counter(),
        probes=None,
    )
    setup = Setup(mdp, agent, world, epsilons, thresholds, leap, rollout)
    return Carry(setup, progress._replace(probes=rollout and strata.no_probes(setup, progress)))


def advance(carry: Carry, until: ArrayLike, max_sweeps: ArrayLike | None = None) -> Carry:
    """Play on until `until` rounds are done, or the planner has made `max_sweeps` more sweeps.

    Stopping for `max_sweeps` never changes a result. `until` does when leaping or probing, as
    it ends an epoch and a stratum. A traced `until` past the dtype's limit stops at the limit.

    >>> import ucljax
    >>> key = jax.random.key(0)
    >>> carry = ucljax.start(key, ucljax.envs.hard(key, d=3), ucljax.upac_uclk(), epsilons=[0.1])
    >>> print(ucljax.advance(ucljax.advance(carry, 10), 25).progress.round)
    25
    """
    check_rounds(until, carry.setup.thresholds.dtype)
    return carry._replace(progress=_advance(*carry, jnp.asarray(until).astype(int), max_sweeps))


@seed_kernel
def _advance(setup: Setup, progress: Progress, until: Array, max_sweeps: Any) -> Progress:
    until = jnp.minimum(until, precision_of(setup.thresholds.dtype).max_rounds)
    if setup.rollout is None:
        return play_until(setup, progress, until, max_sweeps).progress
    return probe_until(setup, progress, until, max_sweeps)


def rollout_gap(key: PRNGKeyArray, carry: Carry, rollout: Rollout | None = None) -> GapEstimate:
    """The theorem's gap of a run's coming round, in the user's units, with its standard error.

    It is V*(s_t) − E[Σ_k γ^k·r_(t+k)], for the agent as it goes on learning.

    >>> import ucljax
    >>> key = jax.random.key(0)
    >>> carry = ucljax.start(key, ucljax.envs.hard(key, d=3), ucljax.upac_uclk(), epsilons=[0.1])
    >>> print(f"{ucljax.rollout_gap(key, carry).gap:.2f}")
    2.24
    """
    if carry.setup.leap is not None:
        raise ValueError(
            "rollout_gap needs a run with leap=0: an epoch ends where the agent would never be. "
            'For the count of a leaping run, start it with gap="theorem"'
        )
    estimate = _gap_ahead(*carry, rollout or Rollout(), stream_of(key))
    return GapEstimate(*(carry.setup.mdp.task.units.scale * part for part in estimate))


_gap_ahead = seed_kernel(rollouts.gap_ahead)
