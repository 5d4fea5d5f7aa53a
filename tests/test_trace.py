"""Looking inside a run: the trace, θ̂, Q and the ellipses."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.helpers import KEY, drive, features_of, reference_for, small, transitions_of
from tests.reference import optimal_value
from ucljax.envs import from_features, from_tabular, hard, riverswim
from ucljax.mdp.features import Features
from ucljax.report.ellipses import outlines


def test_a_trace_agrees_with_numpy_and_with_simulate():
    mdp, agent = small(), ucljax.upac_uclk(0.15)
    seen = jax.device_get(ucljax.trace(KEY, mdp, agent, 300, [0.3, 0.1]))
    run = ucljax.simulate(KEY, mdp, agent, 300, [0.3, 0.1])
    assert_array_equal(seen.rounds, np.arange(1, 301))
    assert_array_equal(np.cumsum(seen.gaps[:, None] > [0.3, 0.1], axis=0), seen.mistakes)
    assert_array_equal(seen.mistakes[run.rounds - 1], run.mistakes)
    assert_allclose(np.cumsum(seen.gaps)[run.rounds - 1], run.regret, rtol=1e-10)
    assert run.mistakes[-1, 1] > 0
    assert seen.ok.all()

    twin = reference_for(mdp, seen.agent_state, radius_scale=0.15)
    kernel, rewards, states = transitions_of(mdp), np.asarray(mdp.task.rewards), np.arange(4)
    best = optimal_value(kernel, rewards, 0.9)
    for t, (s, action, reached) in enumerate(zip(seen.states, seen.actions, seen.states[1:])):  # noqa: B905
        chain, earned = kernel[states, twin.policy], rewards[states, twin.policy]
        gaps = best - np.linalg.solve(np.eye(4) - 0.9 * chain, earned)
        x = twin.basis.T @ (twin.value @ features_of(mdp)[s, action])
        width = np.sqrt(x @ np.linalg.solve(twin.sigma[seen.levels[t] - 1], x))
        assert action == twin.policy[s]
        assert twin.observe([(s, action, reached)]) == [seen.levels[t]]
        assert_allclose([seen.gaps[t], seen.widths[t]], [gaps[s], width], atol=1e-8)
        twin.plan()


@pytest.mark.long
def test_a_leaping_trace_has_simulates_checkpoints():
    mdp, agent = hard(KEY, d=3), ucljax.upac_uclk()
    arguments = KEY, mdp, agent, 10**12, [0.1], 0.05
    seen, run = ucljax.trace(*arguments), ucljax.simulate(*arguments)
    assert_array_equal(seen.rounds, run.rounds)
    assert_array_equal(seen.mistakes, run.mistakes)
    assert_allclose(seen.regret, run.regret, rtol=1e-10)
    assert seen.gaps[:10].max() > 0 == seen.gaps[-1]
    assert np.all(seen.values >= ucljax.optimal_value(mdp)[seen.states] - 1e-9)
    assert_allclose(agent.estimate(seen.agent_state, mdp.task), mdp.theta[:, 0], atol=1e-3)

    figure = ucljax.report.confidence_ellipses(agent, seen.agent_state, mdp)
    assert sum(len(ax.lines) - 1 for ax in figure.axes) == run.active_levels[-1]
    views = [ax.get_xlim()[1] for ax in figure.axes]
    assert views == sorted(views, reverse=True)
    assert views[-1] < views[0] / 100
    plt.close(figure)


@pytest.mark.long
@pytest.mark.parametrize("make", [ucljax.psrl, ucljax.mbie_eb])
def test_a_batch_of_traces_of_other_agents_is_in_the_users_units(make):
    mdp, agent, keys = riverswim(4), make(0.1), jax.random.split(KEY, 3)
    seen, run = (
        jax.vmap(lambda key, play=play: play(key, mdp, agent, 200))(keys)
        for play in (ucljax.trace, ucljax.simulate)
    )
    assert seen.gaps.max() > 100
    assert_allclose(seen.gaps.sum(axis=1), run.regret[:, -1], rtol=1e-10)
    assert (seen.widths is None) == (make is ucljax.psrl)


def test_too_long_a_trace_is_refused():
    with pytest.raises(ValueError, match=r"a trace holds at most 1e\+07 rounds"):
        ucljax.trace(KEY, small(), ucljax.upac_uclk(), 10**9)


@pytest.mark.parametrize("options", [{}, {"inheritance": 0.0}, {"inheritance": 1.0, "ridge": 0.3}])
def test_the_estimate_is_ridge_regression_on_all_samples(options):
    mdp, agent, rng = small(), ucljax.upac_uclk(0.1, **options), np.random.default_rng(0)
    task, basis, centre = mdp.task, np.asarray(mdp.task.centred.basis), np.full(4, 1 / 4)
    state, rows, targets = agent.init(KEY, task), [], []
    for s, action, reached in rng.integers([4, 3, 4], size=(200, 3)):
        value = np.asarray(state.plan.value)
        rows.append(value @ features_of(mdp)[s, action])
        targets.append(value[reached] - rows[-1] @ centre)
        state, _ = agent.update(state, task, s, action, reached)
    x = np.array(rows) @ basis
    z = np.linalg.solve(agent.ridge * np.eye(3) + x.T @ x, x.T @ targets)
    assert state.levels.active > 4
    assert_allclose(agent.estimate(state, task), centre + basis @ z, atol=1e-10)


def test_the_estimate_and_q_are_in_the_users_coordinates_and_units():
    known, scales = small(), np.array([1, 1e4, 1, 1e-4])
    theta, rewards = known.theta[:, 0] / scales, 50 * np.asarray(known.task.rewards) - 20
    with pytest.warns(UserWarning, match="rescaled"):
        mdp = from_features(features_of(known) * scales, theta, rewards)
    agent, task = ucljax.upac_uclk(0.0), mdp.task
    state = agent.init(KEY, task)
    z = task.centred.basis.T @ (mdp.theta - task.centred.offset)
    levels = state.levels._replace(estimate=0 * state.levels.estimate + z[None])
    plan, _ = ucljax.ml_evi(task, levels, ucljax.first_plan(task, 1e-10))
    state, kernel = state._replace(levels=levels, plan=plan), transitions_of(known)
    assert_allclose(agent.estimate(state, task), theta, rtol=1e-8)
    expected = rewards + 0.9 * kernel @ optimal_value(kernel, rewards, 0.9)
    assert_allclose(agent.q_values(state, task), expected, atol=1e-6)


@pytest.mark.long
def test_a_tabular_estimate_is_a_table():
    kernel = np.array([[[0.7, 0.3]], [[0.1, 0.9]]])
    mdp, agent = from_tabular(kernel, [[0.0], [1.0]]), ucljax.upac_uclk()
    state, _ = drive(mdp, agent, agent.init(KEY, mdp.task), jax.random.uniform(KEY, (50_000,)))
    assert_allclose(agent.estimate(state, mdp.task), kernel, atol=0.02)
    rims, truth = outlines(agent, state, mdp, [(0, 0, 1), (1, 0, 1)])
    assert_allclose(truth, [0.3, 0.9])
    assert np.all((rims.min(axis=2) < truth) & (truth < rims.max(axis=2)))


def test_an_outline_is_the_shadow_of_its_set():
    mdp, agent = small(), ucljax.upac_uclk(0.3)
    state, _ = drive(mdp, agent, agent.init(KEY, mdp.task), jax.random.uniform(KEY, (300,)))
    rims, truth = outlines(agent, state, mdp, (3, 1))
    assert_allclose(truth, mdp.theta[[3, 1], 0])
    directions = np.random.default_rng(0).normal(size=(2, 9))
    x = np.asarray(mdp.task.centred.basis)[[3, 1]].T @ directions
    for index, rim in enumerate(rims):
        reach = ucljax.ellipsoid_max(x, *state.levels.ellipsoid(index))
        assert_allclose(((rim.T - 1 / 4) @ directions).max(axis=0), reach, rtol=2e-3, atol=1e-4)
    with pytest.raises(ValueError, match=r"two indices into a θ of shape \(4,\)"):
        outlines(agent, state, mdp, (0, 4))
    with pytest.raises(ValueError, match="MbieEb keeps no confidence ellipsoids"):
        outlines(ucljax.mbie_eb(), state, mdp, (0, 1))


def test_the_span_of_v_counts_every_state_of_a_restart():
    task, value = riverswim(4).task, jnp.array([5.0, 1, 2, 9])
    successors = jnp.tile(jnp.array([[2], [4]], jnp.int32), (1, 8))
    task = task._replace(successors=successors, support=None, restart=jnp.array([0.5, 0.5, 0, 0]))
    assert Features(True).span(task, value, jnp.int32(3)) == 4
