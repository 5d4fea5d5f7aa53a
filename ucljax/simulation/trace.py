"""One run, round by round."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

from ucljax.agents.protocol import Agent, Transitions, finish_plan, has_gain
from ucljax.core.arrays import take
from ucljax.core.forms import seed_kernel
from ucljax.mdp.model import MDP
from ucljax.simulation.carry import Carry, advance, start
from ucljax.simulation.ladder import checkpoints
from ucljax.simulation.run import measure, whole_rounds

MAX_ROWS = 10**7  # about 2 GB


class Trace(NamedTuple):
    """A row for each round, in the user's units. A leaping run has one for each checkpoint.

    That row shows the state that the run is in then, and what its last policy does there.
    """

    rounds: Integer[Array, " T"]  # t, from 1
    states: Any  # s_t: indices, or the pytrees of a model from `from_sampler`
    actions: Integer[Array, " T"]  # a_t
    levels: Integer[Array, " T"]  # l_t, or 0 for a sample that teaches nothing
    widths: Float[Array, " T"] | None  # √gain: ‖x_t‖ in the inverse norm of Σ at level l_t
    values: Float[Array, " T"] | None  # Ṽ_t(s_t), where states are listed
    gaps: Float[Array, " T"]  # V*(s_t) − V^π(s_t), for the round's policy π
    regret: Float[Array, " T"]  # this and the next two are the totals of `Run`
    mistakes: Integer[Array, "T E"]
    ok: Bool[Array, " T"]
    epsilons: Float[Array, " E"] | None = None
    agent_state: Any = None  # after the last round, with its next plan made


def trace(
    key: PRNGKeyArray,
    mdp: MDP,
    agent: Agent[Any],
    rounds: int = 1000,
    epsilons: Sequence[float] | Float[ArrayLike, " E"] | None = None,
    leap: ArrayLike = 0.0,
) -> Trace:
    """The run that `simulate` makes from the same arguments, as a `Trace`.

    Round by round, its regret is Σ_t gap_t, and its mistakes are Σ_t [gap_t > ε].

    >>> import jax, ucljax
    >>> key, agent = jax.random.key(0), ucljax.upac_uclk()
    >>> seen = ucljax.trace(key, ucljax.envs.hard(key, d=3), agent, rounds=100)
    >>> print(seen.states.shape, seen.levels[0], jnp.isclose(seen.gaps.sum(), seen.regret[-1]))
    (100,) 2 True
    """
    rounds, carry = whole_rounds(rounds, mdp), start(key, mdp, agent, epsilons, leap)
    if carry.setup.leap is not None:
        return _trace(carry, jnp.array(checkpoints(rounds)))
    if rounds > MAX_ROWS:
        raise ValueError(f"a trace holds at most {MAX_ROWS:.0e} rounds, got {rounds}: use leap")
    return _trace(carry, jnp.arange(1, rounds + 1))


@seed_kernel
def _trace(carry: Carry, stops: Integer[Array, " T"]) -> Trace:
    setup = carry.setup
    agent, task, world = setup.agent, setup.mdp.task, setup.world

    def step(before: Any, until: Array) -> tuple[Any, Trace]:
        moved = advance(Carry(setup, before), until)
        after, totals = moved.progress, measure(moved)[1]
        now = before if setup.leap is None else after
        # The loop never rests between planning and learning, so the plan is made again here.
        planned = finish_plan(agent, now.agent_state, task)[0]
        s, played = now.state, after._replace(state=now.state)
        played = played._replace(
            policy=world.onward(agent, task, played._replace(agent_state=planned))
        )
        action = world.action(played)
        level = agent.observe(planned, task, Transitions.single(s, action, after.state))[1][0]
        values = agent.values(planned, task)
        return after, Trace(
            rounds=totals.rounds,
            states=s.state if task.sources else s,
            actions=action,
            levels=level,
            widths=jnp.sqrt(agent.gain(planned, task, s, action)) if has_gain(agent) else None,
            values=None if values is None or task.sources else take(values, s),
            gaps=task.units.scale * world.gap(played),
            regret=totals.regret,
            mistakes=totals.mistakes,
            ok=totals.ok,
        )

    last, rows = lax.scan(step, carry.progress, stops)
    planned = finish_plan(agent, last.agent_state, task)[0]
    return rows._replace(epsilons=setup.epsilons, agent_state=planned)
