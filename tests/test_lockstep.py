"""The form of the loop that a GPU gets gives the results of the native one."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from examples.rmax import RMax
from tests.helpers import KEY, drive, keys, long, small
from ucljax.core import loops
from ucljax.core.forms import LOCKSTEP, NATIVE, form
from ucljax.envs import from_tabular, gridworld, hard, mixture
from ucljax.sweeps.describing.sources import AGENTS

AGENT = ucljax.upac_uclk(0.05)
SEEDS = 9


@pytest.fixture(autouse=True)
def few_lanes(monkeypatch):
    """Seeds have to take turns, as thousands do."""
    monkeypatch.setattr(loops, "MIN_LANES", 2)


def drawn(family):
    """Models for both forms alike. Their draws are in float32, which each rounds in its own way."""
    return jax.vmap(family)(keys(SEEDS, 1))


def both_forms(function, *arguments):
    """The native form on a CPU, and the lockstep one on the default device."""
    with form(NATIVE), jax.default_device(jax.devices("cpu")[0]):
        native = jax.jit(function)(*jax.device_put(arguments, jax.devices("cpu")[0]))
    with form(LOCKSTEP):
        return jax.device_get((native, jax.jit(function)(*arguments)))


def assert_same_runs(family, agent, **options):
    def simulate(key, mdp):
        return ucljax.simulate(key, mdp, agent, **options)

    native, lockstep = both_forms(jax.vmap(simulate), keys(SEEDS), drawn(family))
    assert native.regret[:, -1].max() > 0
    assert_same(native, lockstep)
    return native


def assert_same(native, lockstep):
    for ours, theirs in zip(*map(jax.tree.leaves, (lockstep, native)), strict=True):
        if ours.dtype.kind == "f":
            assert_allclose(ours, theirs, rtol=1e-8, atol=1e-9)
        else:
            assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("name", "leap"),
    [
        ("upac-uclk", 0.0),
        *(long(name, 0.0) for name in [*AGENTS, "own"] if name != "upac-uclk"),
        ("psrl", 0.1),
    ],
)
def test_every_agent_agrees(name, leap):
    agent = RMax(20) if name == "own" else AGENTS[name](0.003 if name == "uclk-plus" else 0.05)
    if leap and name == "psrl":
        with form(LOCKSTEP), pytest.raises(ValueError, match="cannot leap"):
            ucljax.simulate(KEY, small(), agent, leap=leap)
    else:
        assert_same_runs(small, agent, rounds=400)


@pytest.mark.long
def test_agrees_where_samples_climb_many_levels_of_a_deep_stack():
    # A large ridge makes regressors narrow, and with one free direction some are far narrower.
    agent = ucljax.upac_uclk(
        0.01, ridge=3000, levels=17, inheritance=lambda level: level / (level + 1)
    )
    run = assert_same_runs(lambda key: mixture(key, 3, 2, 2), agent, rounds=600)
    active = run.active_levels[:, -1]
    assert active.max() > 15
    assert run.overflow.any()


@pytest.mark.long
def test_agrees_on_a_tabular_model_whose_epochs_need_bisection():
    slow = [[[1 - 1e-5, 1e-5], [1 - 2e-5, 2e-5]], [[7e-5, 1 - 7e-5], [3e-5, 1 - 3e-5]]]
    mdp = from_tabular(slow, [0, 1], layout="SAS")
    assert_same_runs(lambda key: mdp, ucljax.upac_uclk(0.1), rounds=10**7, leap=0.5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "agent", "options"),
    [
        (lambda key: gridworld(key, 70, d=3), AGENT, {"rounds": 20}),
        (lambda key: mixture(key, 3, 2, 27), AGENT, {"rounds": 100}),
        (lambda key: hard(key, d=2, gamma=0.5), AGENT, {"rounds": 30, "gap": ucljax.Rollout(2)}),
        (small, ucljax.upac_uclk(0.05, planner="exact", tol=1e-3), {"rounds": 8}),
    ],
    ids=["sparse", "large levels", "rollouts", "exact planner"],
)
def test_other_runs_agree(family, agent, options):
    assert_same_runs(family, agent, **options)


@pytest.mark.long
def test_pauses_agree_under_two_vmaps():
    def paused(key, mdp, scale):
        carry = ucljax.start(key, mdp, ucljax.upac_uclk(scale))
        carry = ucljax.advance(carry, 10**6, max_sweeps=150)
        return ucljax.measure(carry)[1], carry.progress.agent_state.levels

    batches, models = jax.vmap(jax.vmap(paused, (0, 0, None)), (None, None, 0)), drawn(small)
    native, lockstep = both_forms(batches, keys(SEEDS), models, jnp.array([0.05, 0.5]))
    assert (native[0].sweeps == 150).all()
    assert_same(native, lockstep)


@pytest.mark.long
def test_a_callers_own_loop_agrees():
    def play(key, mdp):
        state, info = drive(mdp, AGENT, AGENT.init(key, mdp.task), jax.random.uniform(key, (100,)))
        return state.levels, info

    assert_same(*both_forms(jax.vmap(play), keys(SEEDS), drawn(small)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dice(ucljax.Agent):
    """Acts at random. Its state is a key, and it defines `act` where others define `policy`."""

    def prior(self, key, task, accuracy):
        return key

    def plan_step(self, state, task):
        return state, ucljax.PlanStatus(jnp.array(True), jnp.array(True))

    def act(self, state, task, s):
        return jax.random.randint(jax.random.fold_in(state, s), (), 0, task.actions)

    def observe(self, state, task, transitions):
        return jax.random.split(state)[0], 0 * transitions.states


@pytest.mark.long
def test_an_agent_whose_state_is_a_key_agrees():
    assert_same_runs(small, Dice(), rounds=50)


@pytest.mark.long
def test_a_run_can_change_form_midway():
    first = ucljax.start(KEY, small(), AGENT)
    with form(LOCKSTEP):
        carry = ucljax.advance(first, 100)
    with form(NATIVE):
        carry = ucljax.advance(carry, 200)
    with form(LOCKSTEP):
        carry = ucljax.advance(carry, 300)
    with form(NATIVE):
        ends = [ucljax.measure(ucljax.advance(c, 400))[1] for c in (carry, first)]
    chex.assert_trees_all_close(*ends, rtol=1e-9)


@pytest.mark.long
def test_finished_seeds_give_up_their_lanes():
    needs, turns = np.array([40] + [8] * 15), []

    def count_down(left):
        def step(left):
            jax.debug.callback(lambda: turns.append(1))
            return jnp.maximum(left - 1, 0)

        return loops.in_turns(lambda left: left, step, left, crowd=4)

    with form(LOCKSTEP):
        assert not jax.jit(jax.vmap(count_down))(needs).any()
    jax.effects_barrier()
    assert len(turns) == needs.sum() // 4, "four lanes, none ever idle"
