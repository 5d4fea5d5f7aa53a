"""Measurements at checkpoints, and `simulate`, which collects them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

from ucljax.agents.protocol import Agent
from ucljax.core.arrays import count_up, put, take
from ucljax.core.forms import seed_kernel
from ucljax.core.precision import checked, is_traced
from ucljax.core.sharding import local
from ucljax.mdp.model import MDP
from ucljax.mdp.span import distance_from_span
from ucljax.simulation.carry import Carry, advance, check_rounds, start
from ucljax.simulation.ladder import checkpoints
from ucljax.simulation.rollouts import Rollout
from ucljax.simulation.strata import Totals
from ucljax.simulation.ticks import Progress, Setup


class Run(NamedTuple):
    """Totals since round one. `simulate` gives them at C checkpoints, `measure` at one.

    Where a number in the run was not finite, counts are −1 and the regret is NaN.
    """

    rounds: Integer[Array, " *C"]
    mistakes: Integer[Array, "*C E"]  # rounds whose policy gap exceeds ε
    regret: Float[Array, " *C"]
    suboptimal: Integer[Array, " *C"]  # rounds with any gap beyond rounding
    covered: Bool[Array, " *C"] | None  # θ* lay in every active set at every checkpoint so far
    ok: Bool[Array, " *C"]  # no NaN, no unconverged plan and no overflow
    active_levels: Integer[Array, " *C"]
    level_samples: Integer[Array, "*C L"]
    overflow: Integer[Array, " *C"]
    plans: Integer[Array, " *C"]
    sweeps: Integer[Array, " *C"]
    unconverged_plans: Integer[Array, " *C"]
    epsilons: Float[Array, " E"]
    smallest_gap: Float[Array, ""]
    leap: Float[Array, ""]  # η; above 0 the run is an approximation
    empty_sets: Integer[Array, " *C"] | None = None  # of the row and exact planners
    # With the rollout gap, `mistakes` and `regret` are estimates, and these come with them.
    mistakes_error: Float[Array, "*C E"] | None = None  # from probing only some rounds
    regret_error: Float[Array, " *C"] | None = None
    mistakes_low: Integer[Array, "*C E"] | None = None  # if no undecided probe is a mistake
    mistakes_high: Integer[Array, "*C E"] | None = None  # if each is
    policy_mistakes: Integer[Array, "*C E"] | None = None
    policy_regret: Float[Array, " *C"] | None = None
    distance_from_span: Float[Array, ""] | None = None  # of a true kernel that may lie outside it
    # With probes, N_ε: the theorem's count. It is right on average, so one run's can be negative.
    n_epsilon: Float[Array, "*C E"] | None = None
    n_epsilon_error: Float[Array, "*C E"] | None = None
    n_epsilon_step: Float[Array, "*C E"] | None = None  # about what one more probe could add
    # The worst over the states that the last policy can reach. Counts below these may yet grow.
    value_error: Float[Array, " *C"] | None = None  # |Ṽ − V*|
    reachable_gap: Float[Array, " *C"] | None = None
    integration_error: Float[Array, " *C"] | None = None  # in gaps, where states are not listed


def _probed(run: Run, setup: Setup, totals: Totals, sound: Array) -> Run:
    """`run` with the theorem's count. At a fixed number of probes, that also is `mistakes`."""
    task, exact = setup.mdp.task, run.mistakes.astype(run.regret.dtype)
    errors = jnp.where(sound, jnp.sqrt((totals.variance + totals.last**2) / 2), jnp.nan)
    run = run._replace(
        n_epsilon=jnp.where(sound, exact + totals.correction[:-1], jnp.nan),
        n_epsilon_error=errors[:-1],
        n_epsilon_step=totals.exposure / jnp.maximum(exact, 1),
    )
    if setup.rollout.probes is None:
        return run

    def counted(correction: Array) -> Array:
        count = jnp.round(exact + correction).astype(run.rounds.dtype)
        return jnp.where(sound, jnp.clip(count, 0, run.rounds), -1)

    return run._replace(
        mistakes=counted(totals.correction[:-1]),
        mistakes_low=counted(totals.low),
        mistakes_high=counted(totals.high),
        mistakes_error=errors[:-1],
        regret=jnp.maximum(run.regret + task.units.scale * totals.correction[-1], 0),
        regret_error=task.units.scale * errors[-1],
        policy_mistakes=run.mistakes,
        policy_regret=run.regret,
    )


@jax.jit
@local
def measure(carry: Carry) -> tuple[Carry, Run]:
    """Take a checkpoint: test coverage, and read the totals.

    >>> import ucljax
    >>> key = jax.random.key(0)
    >>> carry = ucljax.start(key, ucljax.envs.hard(key, d=3), ucljax.upac_uclk(), epsilons=[0.1])
    >>> carry, totals = ucljax.measure(ucljax.advance(carry, 25))
    >>> print(totals.rounds, totals.covered)
    25 True
    """
    setup, progress = carry
    agent, task, tally = setup.agent, setup.mdp.task, progress.tally
    leap = jnp.zeros((), task.dtype) if setup.leap is None else setup.leap
    inside = agent.covers_model(progress.agent_state, setup.mdp)
    if inside is not None:
        progress = progress._replace(covered=progress.covered & inside)
    probes, usage = progress.probes, agent.usage(progress.agent_state)
    unconverged = count_up(progress.unconverged, probes.totals.unconverged if probes else 0)
    solution = setup.world.solution
    checksum = tally.regret + solution.value.sum() + setup.thresholds.sum()
    sound = agent.sound(progress.agent_state, task) & jnp.isfinite(checksum + leap)

    def counted(counts: Array) -> Array:
        return jnp.where(sound, counts, -1)

    def in_units(gap: Array) -> Array:
        return jnp.where(sound, task.units.scale * gap, jnp.nan)

    values, best = agent.values(progress.agent_state, task), task.in_user_units(solution.value)
    excess = jnp.abs((best if values is None else values) - best) / task.units.scale
    excess, worst_gap = setup.world.left_to_learn(setup.mdp, progress, excess)
    error = setup.world.integration_error(progress)
    run = Run(
        rounds=progress.round,
        mistakes=counted(tally.counts[:-1]),
        regret=in_units(tally.regret),
        suboptimal=counted(tally.counts[-1]),
        covered=None if inside is None else progress.covered,
        ok=sound & (unconverged == 0) & (usage.overflow == 0),
        active_levels=usage.active_levels,
        level_samples=usage.level_samples,
        overflow=usage.overflow,
        plans=progress.plans,
        sweeps=progress.sweeps,
        unconverged_plans=unconverged,
        epsilons=setup.epsilons,
        smallest_gap=task.units.scale * solution.smallest_gap,
        leap=leap,
        empty_sets=usage.empty_sets,
        distance_from_span=distance_from_span(setup.mdp),
        value_error=None if values is None else in_units(excess),
        reachable_gap=in_units(task.horizon if agent.relapses() else worst_gap),
        integration_error=None if error is None else in_units(error),
    )
    return Carry(setup, progress), _probed(run, setup, probes.totals, sound) if probes else run


def simulate(
    key: PRNGKeyArray,
    mdp: MDP,
    agent: Agent[Any],
    rounds: int = 10_000,
    epsilons: Sequence[float] | Float[ArrayLike, " E"] | None = None,
    leap: ArrayLike = 0.0,
    gap: str | Rollout = "policy",
) -> Run:
    """Run one agent on one model, along one trajectory. Batch it with `jax.vmap`.

    Args:
        key: fixes the trajectory and the agent's order of actions.
        mdp: the model. The agent sees only `mdp.task`.
        agent: for example `upac_uclk()`.
        rounds: the length of the run; static, since it sets the number of checkpoints.
        epsilons: the gaps to count mistakes at; by default 0.01 to 10, four to a decade.
        leap: η. 0 plays round by round; above 0, by epochs whose expected gain is at most η.
        gap: "policy" holds each round's policy for ever, and is exact. "theorem" also estimates
            `n_epsilon`, from the gap of the agent that goes on learning, in under twice the time.
            "rollout", or a `Rollout`, takes more probes, and puts the estimate in `mistakes` too.

    With G_t = V*(s_t) − V^π(s_t) for round t's policy π, `mistakes` is Σ_t [G_t > ε], and `regret`
    is Σ_t G_t.

    >>> import ucljax
    >>> key = jax.random.key(0)
    >>> run = ucljax.simulate(key, ucljax.envs.hard(key, d=3), ucljax.upac_uclk(), 10, [0.1, 20])
    >>> print(run.rounds, run.mistakes[-1, 1], run.ok[-1])
    [ 1  2  3  4  6  7 10] 0 True
    """
    ladder = np.array(checkpoints(whole_rounds(rounds, mdp)))
    return _whole_run(start(key, mdp, agent, epsilons, leap, gap), ladder)


def whole_rounds(rounds: int, mdp: MDP) -> int:
    """The length of a run, which has to be known when it is traced."""
    if is_traced(rounds):
        raise ValueError("rounds must be a Python number; to trace it, use start and advance")
    check_rounds(rounds, mdp.task.dtype)
    checked("rounds", rounds, lambda n: (n >= 1) & (n % 1 == 0), "a whole number, at least 1")
    return int(rounds)


@jax.jit
def _whole_run(carry: Carry, ladder: Integer[Array, " C"]) -> Run:
    run = climb(carry, ladder, len(ladder), None)[1]
    fixed = {k: getattr(run, k) for k in ("epsilons", "smallest_gap", "leap", "distance_from_span")}
    return run._replace(**jax.tree.map(lambda column: column[0], fixed))


@seed_kernel
def climb(
    carry: Carry, ladder: Integer[Array, " C"], steps: ArrayLike, max_sweeps: ArrayLike | None
) -> tuple[Progress, Run]:
    """Advance to each of the first `steps` rounds of `ladder`, and measure there.

    A step that needs more than `max_sweeps` ends the climb, and its row shows where.
    """

    def climbing(state: Any) -> Array:
        return state[3] & (state[2] < jnp.asarray(steps, jnp.int32))

    def step(state: Any) -> Any:
        progress, rows, index, _ = state
        until = jnp.where(climbing(state), take(ladder, index), 0)  # in a batch, others may go on
        moved = advance(Carry(carry.setup, progress), until, max_sweeps)
        measured, row = measure(moved)
        arrived = row.rounds == until
        covered = jnp.where(arrived, measured.progress.covered, progress.covered)
        rows = jax.tree.map(lambda column, entry: put(column, index, entry), rows, row)
        return moved.progress._replace(covered=covered), rows, index + 1, arrived

    shapes = jax.eval_shape(measure, carry)[1]
    blank = jax.tree.map(lambda s: jnp.zeros((len(ladder), *s.shape), s.dtype), shapes)
    first = (carry.progress, blank, jnp.int32(0), jnp.array(True))
    return lax.while_loop(climbing, step, first)[:2]
