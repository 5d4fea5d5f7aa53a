"""Runs and their measurements."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from benchmarks import compiled_loop
from tests.helpers import (
    KEY,
    batch,
    keys,
    long,
    output_of,
    python,
    reference_for,
    small,
    transitions_of,
)
from tests.reference import optimal_value, policy_value
from ucljax.core.arrays import count_up
from ucljax.core.streams import stream_of, uniform
from ucljax.envs import mixture
from ucljax.simulation.ladder import checkpoints

AGENT = ucljax.upac_uclk(0.05)


def test_ladder():
    assert checkpoints(1) == (1,)
    assert checkpoints(20) == (1, 2, 3, 4, 6, 7, 10, 13, 18, 20)
    assert checkpoints(10**14)[-9] == 10**13


def test_measurements_equal_a_numpy_run_on_the_same_trajectory():
    mdp, epsilons = small(), np.resize([0.1, 0.01, 0.3], 13)
    kernel, rewards = transitions_of(mdp), np.asarray(mdp.task.rewards)
    best = optimal_value(kernel, rewards, 0.9)
    carry = ucljax.start(KEY, mdp, AGENT, epsilons)
    reference, gaps, s = reference_for(mdp, carry.progress.agent_state, radius_scale=0.05), [], 0
    for draw in np.asarray(uniform(carry.setup.world.stream, np.arange(300))):
        gaps.append(best[s] - policy_value(kernel, rewards, 0.9, reference.policy)[s])
        action = reference.policy[s]
        reached = np.searchsorted(np.cumsum(kernel[s, action]), draw)
        reference.observe([(s, action, reached)])
        reference.plan()
        s = reached

    run, gaps = ucljax.simulate(KEY, mdp, AGENT, 300, epsilons), np.array(gaps)
    at = np.asarray(run.rounds) - 1
    assert tuple(run.rounds) == checkpoints(300)
    assert_array_equal(run.mistakes, np.cumsum(gaps[:, None] > epsilons, axis=0)[at])
    assert_array_equal(run.suboptimal, np.cumsum(gaps > 1e-7)[at])
    assert_allclose(run.regret, np.cumsum(gaps)[at], atol=1e-6)
    assert_array_equal(run.plans, run.rounds)
    assert 0 < run.mistakes[-1, 0] < 300


@pytest.mark.parametrize(
    ("states", "actions", "d", "gamma", "scale"),
    [(4, 3, 4, 0.9, 0.1), (4, 3, 4, 0.7, 1.0), long(4, 3, 4, 0.97, 0.03), long(2, 4, 3, 0.8, 0.2)],
)
def test_agrees_with_the_compiled_loop(states, actions, d, gamma, scale):
    seeds, rounds = 1000, 1500
    arrays = compiled_loop.random_models(seeds, states, actions, d)
    # Seed by seed, since the parallel wrapper would double the time that Numba compiles.
    results = (
        compiled_loop.run_seed(seed, *model, d, gamma, scale, rounds, 16, 1e-4)
        for seed, model in enumerate(zip(*arrays, strict=True))
    )
    theirs = np.array([[*mistakes, regret] for mistakes, regret, _ in results])
    run = batch(
        lambda key: mixture(key, states, actions, d, gamma),
        ucljax.upac_uclk(scale, tol=1e-4),
        seeds,
        rounds=rounds,
        epsilons=compiled_loop.EPSILONS,
    )
    ours = np.column_stack([run.mistakes[:, -1], run.regret[:, -1]])
    error = np.sqrt((ours.var(axis=0) + theirs.var(axis=0)) / seeds)
    assert np.all(np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) <= 4 * error)
    assert error[-1] < 0.05 * ours[:, -1].mean(), "the test must be able to see a bias"


@pytest.mark.long
@pytest.mark.parametrize("sizes", [(4, 3, 1, 0.9), (1, 3, 2, 0.9), (3, 1, 2, 0.9), (4, 3, 4, 0.0)])
def test_nothing_to_learn_gives_no_mistakes(sizes):
    run = ucljax.simulate(KEY, mixture(KEY, *sizes), ucljax.upac_uclk(), rounds=300)
    assert run.ok.all()
    assert run.covered.all()
    assert run.regret[-1] == run.suboptimal[-1] == 0


@pytest.mark.parametrize("gamma", [0.5, 0.9, 0.999])
def test_defaults_are_sound_and_covered(gamma):
    run = batch(lambda key: small(key, gamma=gamma), ucljax.upac_uclk(), 64, rounds=300)
    assert run.ok.all()
    assert run.covered.all()


def test_a_tiny_radius_loses_coverage_for_good():
    covered = batch(small, ucljax.upac_uclk(0.005), 64, rounds=300).covered
    assert covered[:, -1].mean() < 0.5
    assert np.all(np.diff(covered.astype(int)) <= 0)


@pytest.mark.long
def test_a_seed_does_not_depend_on_its_batch():
    def run(key):
        return ucljax.simulate(key, small(key), AGENT, rounds=300)

    together, alone = jax.vmap(run)(keys(64)), run(keys(64)[5])
    chex.assert_trees_all_equal(jax.tree.map(lambda leaf: leaf[5], together), alone)


def test_pausing_changes_nothing():
    whole = ucljax.advance(ucljax.start(KEY, small(), AGENT), 500)
    carry = ucljax.advance(ucljax.start(KEY, small(), AGENT), 123)
    while carry.progress.round < 500:
        carry = ucljax.advance(carry, 500, max_sweeps=37)
    chex.assert_trees_all_equal(carry.progress, whole.progress)


def test_new_numbers_compile_nothing():
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiled.append(event) if "jaxpr_to_mlir" in event else None
    )

    def run(seed, gamma, scale, delta, ridge):
        key, agent = jax.random.key(seed), ucljax.upac_uclk(scale, delta=delta, ridge=ridge)
        return ucljax.simulate(key, small(key, gamma=gamma), agent, rounds=23)

    run(0, 0.9, 0.1, 0.05, 1.0)
    assert compiled
    compiled.clear()
    run(1, np.float64(0.8), 1, 0.1, np.float32(2))
    run(2, 0, 0.3, 0.5, 3)
    assert not compiled


def test_overflow_and_unconverged_plans_are_flagged():
    run = ucljax.simulate(KEY, small(), ucljax.upac_uclk(0.05, levels=3), rounds=300)
    assert run.overflow[-1] > 250
    assert not run.ok[-1]

    carry = ucljax.start(KEY, small(), AGENT)
    state = carry.progress.agent_state
    hurried = state._replace(plan=state.plan._replace(max_sweeps=jnp.int32(1)))
    carry = carry._replace(progress=carry.progress._replace(agent_state=hurried))
    _, run = ucljax.measure(ucljax.advance(carry, 5))
    assert run.unconverged_plans == 5
    assert not run.ok


@pytest.mark.long
def test_float32_agrees_with_float64():
    options = {"rounds": 20_000, "epsilons": [0.1, 0.01]}
    double = batch(small, AGENT, 64, **options)
    with jax.enable_x64(False):
        single = batch(small, AGENT, 64, **options)
    assert single.regret.dtype == np.float32
    assert single.ok.all()
    totals = [np.column_stack([r.mistakes[:, -1], r.regret[:, -1]]) for r in (single, double)]
    excess = totals[0] - totals[1]
    assert np.all(np.abs(excess.mean(axis=0)) <= 3 * excess.std(axis=0) / np.sqrt(64))
    assert np.corrcoef(totals[0][:, -1], totals[1][:, -1])[0, 1] > 0.8, "a key names one model"


@pytest.mark.parametrize(
    ("gamma", "options"), [(0.9, {"rounds": 2**31}), (0.9, {"leap": 0.05}), (0.999, {})], ids=str
)
def test_float32_is_refused_where_it_would_go_wrong(gamma, options):
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        ucljax.simulate(KEY, small(gamma=gamma), AGENT, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"rounds": 0}, {"rounds": 2.5}, {"rounds": 10**14 + 1}, {"rounds": 10**30},
        {"epsilons": []}, {"epsilons": [0.1, -1]}, {"leap": -0.1}, {"leap": np.nan},
    ],
    ids=str,
)  # fmt: skip
def test_bad_run_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ucljax.simulate(KEY, small(), AGENT, **options)


def test_counters_saturate():
    assert count_up(jnp.int32(2**31 - 3), 10) == 2**31 - 1


def test_rounds_two_to_the_32_apart_draw_different_numbers():
    rounds = np.arange(1000)
    draws = np.array([uniform(stream_of(KEY), rounds + shift) for shift in (0, 2**32, 2**40)])
    assert np.abs(np.corrcoef(draws) - np.eye(3)).max() < 0.12


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stubborn(ucljax.Agent):
    """Plays one action. Its scatter and sort cannot be fused."""

    action: int

    def prior(self, key, task, accuracy):
        return jnp.zeros(task.states, int)

    def plan_step(self, state, task):
        return state, ucljax.PlanStatus(jnp.array(True), jnp.array(True))

    def policy(self, state, task):
        return jnp.full(task.states, self.action)

    def observe(self, state, task, transitions):
        return jnp.sort(state.at[transitions.states].add(1)), 0 * transitions.states


def test_a_minimal_agent_runs_and_cannot_leap():
    mdp = small()
    kernel, rewards = transitions_of(mdp), np.asarray(mdp.task.rewards)
    gaps = optimal_value(kernel, rewards, 0.9) - policy_value(kernel, rewards, 0.9, np.ones(4, int))
    stationary = np.linalg.matrix_power(kernel[:, 1], 1000)[0]
    run = ucljax.simulate(KEY, mdp, Stubborn(1), rounds=20_000)
    assert run.covered is None
    assert_allclose(run.regret[-1] / 20_000, stationary @ gaps, rtol=0.02)
    with pytest.raises(ValueError, match="cannot leap"):
        ucljax.simulate(KEY, mdp, Stubborn(1), leap=0.1)


def test_importing_changes_no_setting_and_loads_no_storage():
    script = """
import sys, jax
before = dict(jax.config.values)
import ucljax
ucljax.simulate, ucljax.envs.mixture, ucljax.upac_uclk
assert {name: jax.config.values[name] for name in before} == before
print(sorted({"xarray", "h5py", "ray", "matplotlib", "pandas"} & sys.modules.keys()))
"""
    assert output_of(python("-c", script)).strip() == "[]"
