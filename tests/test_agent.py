"""The agent against the NumPy version, and its properties."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ucljax
from tests.helpers import (
    KEY,
    assert_same_state,
    drive,
    features_of,
    follow_reference,
    keys,
    reference_for,
    small,
    transitions_of,
)
from tests.reference import optimal_value
from ucljax.envs import hard, mixture


@pytest.mark.parametrize(
    "options",
    [
        {"radius_scale": 0.15},
        {"radius_scale": 1.0},
        {"radius_scale": 0.02, "ridge": 0.01, "delta": 0.2, "off_policy": 0.3},
        {"radius_scale": 0.15, "inheritance": 0.0},
        {"radius_scale": 0.15, "inheritance": 1.0},
        {"radius_scale": 0.15, "inheritance": 1e-30},
        {"radius_scale": 0.05, "centred": False},
    ],
    ids=str,
)
def test_agrees_with_numpy_on_mixture(options):
    dormant = follow_reference(small(), 400, **options)
    assert dormant >= 3, "the run must exercise the skipping of levels"


@pytest.mark.parametrize("centred", [True, False])
def test_agrees_with_numpy_on_hard(centred):
    follow_reference(hard(KEY, d=3), 300, radius_scale=0.05, centred=centred)


def test_agrees_with_numpy_when_the_stack_overflows():
    follow_reference(small(), 150, radius_scale=0.05, levels=3)


@pytest.mark.long
@pytest.mark.parametrize("d", [40, 140])
def test_agrees_with_numpy_past_the_unrolled_sizes(d):
    follow_reference(mixture(KEY, states=3, actions=2, d=d), 25, radius_scale=0.02)


def test_counts_equal_their_transitions_met_by_one_frozen_agent():
    mdp, agent, rng = small(), ucljax.upac_uclk(0.05), np.random.default_rng(1)
    state = agent.init(KEY, mdp.task)
    reference = reference_for(mdp, state, radius_scale=0.05)
    observe = jax.jit(agent.observe)
    for _ in range(25):
        actions, counts = rng.integers(3, size=4), rng.poisson(0.7, size=(4, 4))
        seen = ucljax.Transitions(np.arange(4), actions, np.tile(np.arange(4), (4, 1)), counts)
        state, _ = observe(state, mdp.task, seen)
        reference.observe(
            [(s, actions[s], t) for s in range(4) for t in range(4) for _ in range(counts[s, t])]
        )
        assert_same_state(agent, mdp, state, reference)


@pytest.mark.parametrize("seed", range(3))
def test_every_level_equals_its_defining_sum(seed):
    rng = np.random.default_rng(seed)
    schedule = ucljax.Schedule(
        ridge=jnp.array(0.5),
        threshold=jnp.array(4.0),
        radius=lambda level, log_det: level + log_det,
        discount=lambda level: 1 / (1 + level),
    )
    levels = ucljax.prior_levels(schedule, size=12, features=3)
    update = jax.jit(lambda levels, sample: ucljax.update_levels(levels, schedule, sample))
    sigma, moment = np.tile(0.5 * np.eye(3), (12, 1, 1)), np.zeros((12, 3))
    for _ in range(300):
        x, y = rng.normal(size=3) * 10 ** rng.uniform(-1, 1), rng.normal()
        levels, first = update(levels, ucljax.Sample(x, y, 1.0, np.int32(0)))
        weight = 1.0
        for level in range(int(first), 13):
            sigma[level - 1] += weight * np.outer(x, x)
            moment[level - 1] += weight * y * x
            weight /= 1 + level
    kept = int(levels.active) + 1
    assert 4 < kept <= 12
    sigma, moment = sigma[:kept], moment[:kept, :, None]
    assert_allclose(ucljax.covariances(levels)[:kept, 0], sigma, rtol=1e-9, atol=1e-9)
    assert_allclose(levels.estimate[:kept], np.linalg.solve(sigma, moment), atol=1e-10)
    log_det = np.linalg.slogdet(sigma / 0.5)[1]
    assert_allclose(levels.radius[:kept], np.arange(1, kept + 1) + log_det, rtol=1e-10)


def test_ellipsoid_max_is_attained_and_never_exceeded():
    rng = np.random.default_rng(0)
    factor, centre, x = (
        np.triu(rng.normal(size=(3, 3))),
        rng.normal(size=3),
        rng.normal(size=(3, 5)),
    )
    sphere = rng.normal(size=(200_000, 3))
    boundary = centre + 2.0 * (sphere / np.linalg.norm(sphere, axis=1, keepdims=True)) @ factor.T
    bound = ucljax.ellipsoid_max(x, centre[:, None], factor[:, :, None], 2.0)
    slack = bound - (boundary @ x).max(axis=0)
    assert np.all((slack > -1e-12) & (slack < 1e-3))


@pytest.mark.parametrize("centred", [True, False])
def test_provable_radius_covers_and_is_optimistic(centred):
    agent = ucljax.upac_uclk(centred=centred)
    for key in keys(5):
        mdp = small(key)
        best = optimal_value(transitions_of(mdp), np.asarray(mdp.task.rewards), 0.9)
        state = agent.init(key, mdp.task)
        for draws in jax.random.uniform(key, (4, 20_000)):
            state, info = drive(mdp, agent, state, draws)
            assert info.ok.all()
            assert agent.covers(state, mdp.task, mdp.theta)
            assert np.all(ucljax.optimistic_value(mdp.task, state.plan) >= best - 1e-9)
        assert not agent.covers(state, mdp.task, mdp.theta + 10 * jnp.eye(4, 1))


def test_ml_evi_on_a_known_model_gives_the_optimal_value():
    mdp = small()
    task, z = mdp.task, mdp.task.centred.basis.T @ mdp.theta
    levels = ucljax.prior_levels(ucljax.upac_uclk(0.0).schedule(task), size=2, features=3)
    levels = levels._replace(estimate=jnp.stack([z, z]))
    plan, status = jax.jit(ucljax.ml_evi)(task, levels, ucljax.first_plan(task, tol=1e-10))
    assert status.converged
    expected = optimal_value(transitions_of(mdp), np.asarray(task.rewards), 0.9)
    assert_allclose(ucljax.optimistic_value(task, plan), expected, atol=1e-7)


@pytest.mark.parametrize("family", [small, lambda key: hard(key, d=3)])
def test_the_task_does_not_depend_on_theta(family):
    mdp = family(KEY)
    assert "theta" not in mdp.task._fields
    # Any other valid θ has the same centring, so nothing in the task can reveal this one.
    task, features = mdp.task, features_of(mdp)
    offset = np.linalg.lstsq(
        features.sum(axis=2).reshape(-1, len(mdp.theta)), np.ones(task.rewards.size)
    )[0]
    assert_allclose(
        task.centred.base.T.reshape(-1, task.states, task.states).swapaxes(0, 1),
        features @ offset,
        atol=1e-12,
    )
    assert_allclose(task.centred.norm_bound**2, task.raw.norm_bound**2 - offset @ offset)


def test_hard_tasks_are_identical_whatever_the_key():
    one, other = hard(jax.random.key(1), d=6), hard(jax.random.key(2), d=6)
    assert not np.array_equal(one.theta, other.theta)
    jax.tree.map(np.testing.assert_array_equal, one.task, other.task)


def test_replaced_radius_and_inheritance_are_used():
    mdp = small()
    agent = ucljax.upac_uclk(
        2.0, radius=lambda agent, task, level, log_det: 0.1 * level, inheritance=lambda _: 0.0
    )
    state, info = agent.update(agent.init(KEY, mdp.task), mdp.task, 0, 0, 1)
    assert_allclose(state.levels.radius[:3], [0.2, 0.4, 0.6])
    assert np.flatnonzero(state.levels.log_det).tolist() == [info.level - 1]


def test_float32_factor_after_a_million_updates():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(10**6, 4)) * [1, 1, 0.3, 0.05] + 0.2).astype(np.float32)
    y = (x @ np.float32([0.3, -0.2, 0.1, 0.5]) + rng.normal(size=10**6)).astype(np.float32)
    one = jnp.float32(1)
    schedule = ucljax.Schedule(one, 0 * one, lambda level, log_det: log_det, lambda level: one / 2)

    def step(levels, row):
        return ucljax.update_levels(levels, schedule, ucljax.Sample(*row, one, np.int32(0)))[
            0
        ], None

    levels, _ = jax.lax.scan(step, ucljax.prior_levels(schedule, 1, 4), (x, y))
    assert levels.factor.dtype == np.float32
    factor, x = np.asarray(levels.factor, float)[0, :, :, 0], x.astype(float)
    sigma = np.eye(4) + x.T @ x
    assert_allclose(np.linalg.eigvalsh(factor.T @ sigma @ factor), 1, atol=5e-3)
    error = np.asarray(levels.estimate, float)[0, :, 0] - np.linalg.solve(sigma, x.T @ y)
    assert np.sqrt(error @ sigma @ error) < 0.05, "against noise of 1 per direction"
    assert_allclose(levels.log_det[0], np.linalg.slogdet(sigma)[1], rtol=5e-3)


@pytest.mark.parametrize("transition", [(4, 0, 0), (0, 3, 0), (0, 0, -1)])
def test_a_transition_outside_the_task_is_never_learnt(transition):
    task, agent = small().task, ucljax.upac_uclk()
    state = agent.init(KEY, task)
    with pytest.raises(ValueError, match="must be from 0 to"):
        agent.update(state, task, *transition)
    after, info = jax.jit(ucljax.Agent.update)(agent, state, task, *transition)
    assert not info.ok
    chex.assert_trees_all_equal(after.levels, state.levels)


def test_info_flags_overflow_and_float32_past_its_limit():
    mdp, agent = small(), ucljax.upac_uclk(0.05, levels=3)
    _, info = drive(mdp, agent, agent.init(KEY, mdp.task), jax.random.uniform(KEY, (50,)))
    assert info.ok[0]
    assert not info.ok[-1]

    task, agent = small(dtype=jnp.float32).task, ucljax.upac_uclk()
    state = agent.init(KEY, task)
    assert agent.update(state, task, 0, 0, 1)[1].ok
    worn = state._replace(levels=state.levels._replace(samples=state.levels.samples + 10**6))
    assert not agent.update(worn, task, 0, 0, 1)[1].ok


@pytest.mark.parametrize(
    "options",
    [
        {"radius_scale": -1},
        {"delta": 0},
        {"ridge": np.nan},
        {"levels": 0},
        {"inheritance": 2},
        {"tol": 0},
    ],
    ids=str,
)
def test_bad_agent_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ucljax.upac_uclk(**options)
