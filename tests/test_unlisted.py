"""Models whose states cannot be listed, against the same models written out."""

import functools
import shlex

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ucljax
from examples import continuous, span_weighted
from tests.helpers import KEY, batch, keys, refusal, run_json
from tests.reference import optimal_value
from tests.test_lockstep import assert_same_runs
from ucljax.cli.main import main
from ucljax.core.fusion import unfusible
from ucljax.envs import bitstrings, from_features, from_sampler
from ucljax.simulation.ticks import play_round

STATES = (np.arange(256)[:, None] >> np.arange(8)[None]) & 1 == 1
SMALL = ["bitstrings", "--bits=20", "--seeds=2", "--radius-scale=0.1", "--leap=0.1"]


@functools.cache
def written_out():
    """Eight bits, and that model's φ [S,A,S,d], rewards and θ* by the family's formulas."""
    mdp = bitstrings(KEY, bits=8)
    (chances,), (slopes, _) = mdp.task.sources.draw.args, mdp.task.sources.describe.args
    logits = (2 * STATES - 1) @ np.asarray(slopes)[0]
    odds = np.exp(logits[:, :-1]).reshape(256, 4, 4, 4)
    laws = np.prod(np.where(STATES[None], chances[:, None], 1 - chances[:, None]), axis=2)
    features = np.einsum("sjai,jt->sati", odds / odds.sum(axis=1, keepdims=True), laws)
    rewards = np.tile(1 / (1 + np.exp(-logits[:, -1:])), 4)
    return mdp, features, rewards, np.asarray(mdp.theta)[:, 0], laws


def gaps_of(policy):
    _, features, rewards, theta, _ = written_out()
    kernel, rows = features @ theta, np.arange(256)
    own = np.linalg.solve(np.eye(256) - 0.9 * kernel[rows, policy], rewards[rows, policy])
    return optimal_value(kernel, rewards, 0.9) - own


@pytest.mark.long
def test_every_state_as_a_particle_is_the_listed_model():
    # The two clip Q to different ranges, which sets this small never reach.
    (mdp, features, rewards, theta, _), agent = (
        written_out(),
        ucljax.upac_uclk(0.003, ridge=4, tol=1e-11),
    )
    listed, rng = (
        from_features(features, theta, rewards, norm_bound=1).task,
        np.random.default_rng(0),
    )
    ours, theirs, s = agent.init(KEY, mdp.task), agent.init(KEY, listed), 0
    act = jax.jit(jax.vmap(lambda state, s: agent.act(state, mdp.task, s), (None, 0)))
    for _ in range(150):
        policy = np.asarray(agent.policy(theirs, listed))
        assert (act(ours, STATES) == policy).all()
        reached = rng.choice(256, p=features[s, policy[s]] @ theta)
        ours, info = agent.update(ours, mdp.task, STATES[s], policy[s], STATES[reached])
        theirs, expected = agent.update(theirs, listed, s, policy[s], reached)
        assert (info.level, info.ok) == (expected.level, True)
        s = reached
    assert_allclose(agent.q_values(ours, mdp.task), agent.q_values(theirs, listed), atol=1e-6)
    assert_allclose(agent.estimate(ours, mdp.task), agent.estimate(theirs, listed), atol=1e-6)
    assert np.ptp(agent.estimate(ours, mdp.task)) > 0.01


@pytest.mark.long
def test_gaps_are_those_of_the_listed_model():
    mdp, agent = written_out()[0], ucljax.upac_uclk(0.1)
    seen = ucljax.trace(KEY, mdp, agent, 20)
    policy = jax.jit(jax.vmap(lambda state, s: agent.act(state, mdp.task, s), (None, 0)))
    state, bits = agent.init(jax.random.split(KEY, 3)[0], mdp.task), np.asarray(seen.states)
    for t in range(19):
        expected = gaps_of(np.asarray(policy(state, STATES)))[bits[t] @ 2 ** np.arange(8)]
        assert_allclose(seen.gaps[t], expected, atol=1e-8)
        state, _ = agent.update(state, mdp.task, bits[t], seen.actions[t], bits[t + 1])
    assert seen.gaps.min() > 0.01


def test_the_listed_family_is_the_same_model():
    _, features, rewards, theta, laws = written_out()
    listed = bitstrings(KEY, bits=8, listed=True)
    assert_allclose(listed.transitions, features @ theta, atol=1e-12)
    assert_allclose(listed.task.rewards, rewards)
    assert_allclose(listed.start, laws[0])


def test_next_states_follow_the_kernel():
    mdp, features, _, theta, _ = written_out()
    world, site = (
        ucljax.start(KEY, mdp, ucljax.uclk()).setup.world,
        mdp.task.sources.site(STATES[5]),
    )
    step = jax.jit(jax.vmap(lambda t: world.step(t, site, jnp.int32(2)).state))
    counts = np.bincount(np.asarray(step(np.arange(50_000))) @ 2 ** np.arange(8), minlength=256)
    expected = 50_000 * features[5, 2] @ theta
    assert np.abs((counts - expected) / np.sqrt(expected + 1)).max() < 4.5


@pytest.mark.long
def test_the_integration_error_bounds_that_of_the_gaps():
    mdp, agent = bitstrings(KEY, bits=8, particles=32), ucljax.upac_uclk(0.1)

    @jax.jit
    def first_gap(key):
        carry = ucljax.advance(ucljax.start(key, mdp, agent), 1)
        state, error = carry.progress, ucljax.measure(carry)[1].integration_error
        policy = jax.vmap(lambda s: agent.act(state.agent_state, mdp.task, s))(STATES)
        return carry.setup.world.gap(state), error, state.state.state, policy

    found = [jax.device_get(first_gap(key)) for key in keys(20)]
    misses = [abs(gap - gaps_of(pi)[s @ 2 ** np.arange(8)]) / error for gap, error, s, pi in found]
    assert 0.05 < np.sqrt(np.mean(np.square(misses))) < 0.6


@pytest.mark.long
@pytest.mark.parametrize(
    "agent",
    [
        ucljax.uclk_plus(0.002),
        ucljax.psrl(0.1),
        ucljax.ucrl_vtr(0.1, centred=False),
        span_weighted.agent(),
    ],
    ids=["uclk-plus", "psrl", "uncentred ucrl-vtr", "own"],
)
def test_every_linear_agent_learns(agent):
    leap = 0 if isinstance(agent, type(ucljax.psrl())) else 0.1
    run = batch(lambda key: bitstrings(key, 4), agent, 8, rounds=10**5, leap=leap)
    regret = dict(zip(run.rounds[0], run.regret.mean(axis=0), strict=True))
    assert run.ok.all()
    assert (regret[10**5] - regret[10**4]) / 90_000 < regret[100] / 100 / 3


@pytest.mark.long
def test_both_forms_agree():
    family = functools.partial(bitstrings, bits=12, particles=8)
    assert_same_runs(family, ucljax.upac_uclk(0.05), rounds=300)


@pytest.mark.long
def test_a_store_keeps_its_particles_and_names_the_error(tmp_path, capsys):
    options = [*SMALL, "--epsilon=0.001,0.5", "--out", tmp_path]
    (first,) = run_json(capsys, *options, "--rounds=1000")
    assert first["approximation"] == "leap 0.1, 128 particles"
    assert first["below_integration_error"] == [True, False]
    assert first["left_out"] == ["smallest_gap"]
    assert first["probed_seeds"] == 2
    (later,) = run_json(capsys, *options, "--rounds=1e5")
    assert later["config"]["particles"] == 128
    assert any("particles are few" in warning for warning in later["warnings"])
    (whole,) = run_json(capsys, *options[:-2], "--rounds=1e5", "--particles=128")
    assert later["mean_n_epsilon"] == whole["mean_n_epsilon"]
    assert main(["run", *map(str, options), "--rounds=1000"]) == 0
    assert "≈ ≥" in capsys.readouterr().out
    found = ucljax.report.statistics(ucljax.load(tmp_path))
    assert any("Particles stand in" in sentence for sentence in found["approximations"])


def test_what_needs_a_list_is_refused(capsys):
    assert "mbie-eb" in refusal(capsys, "run", *SMALL, "--agent=mbie-eb")
    with pytest.raises(ValueError, match="cannot be listed"):
        ucljax.optimal_value(written_out()[0])


def test_check_gives_the_values_by_source(capsys):
    assert main(["check", "bitstrings", "--bits", "8"]) == 0
    assert "left out: the smallest gap" in capsys.readouterr().out


@pytest.mark.long
def test_the_example_with_continuous_states(capsys):
    command = shlex.split(continuous.__doc__.split("ucljax run")[1].split("\n\n")[0])
    (line,) = run_json(capsys, *command, "--gap=policy")
    (early,) = run_json(capsys, *command, "--gap=policy", "--rounds=100", "--particles=512")
    assert line["config"]["particles"] == 512
    assert line["coverage"] == 1
    assert line["mean_regret"] / 10**5 < early["mean_regret"] / 100 / 10


def own(**changes):
    """A state is a dictionary, and action a aims at source a."""
    given = {
        "draw": lambda key, j: {"x": jax.random.normal(key) + j, "from": j},
        "features": lambda s: jnp.stack([jnp.eye(2), jnp.full((2, 2), 0.5)], axis=-1),
        "rewards": lambda s: 10.0 * s["from"] - 2,
        "theta": [0.6, 0.4],
    }
    return from_sampler(KEY, **given | {"reward_range": (-2, 8), "particles": 16} | changes)


@pytest.mark.long
def test_an_own_model_in_a_callers_loop():
    mdp, agent = own(), ucljax.upac_uclk(0.1, planner="exact")
    # Always aiming at source 1 lands there with probability 0.8.
    best = ucljax.start(KEY, mdp, agent).setup.world.solution.value
    assert_allclose(mdp.task.in_user_units(best), np.array([-2, 8]) + 9 * (8 - 2))

    def step(loop, key):
        (state, s), (pick, noise) = loop, jax.random.split(key)
        action = agent.act(state, mdp.task, s)
        source = jnp.where(jax.random.uniform(pick) < 0.8, action, 1 - action)
        reached = {"x": jax.random.normal(noise) + source, "from": source}
        state, info = agent.update(state, mdp.task, s, action, reached)
        return (state, reached), info.ok

    first = agent.init(KEY, mdp.task), {"x": 0.0, "from": jnp.int32(0)}
    loop = jax.jit(jax.vmap(lambda key: jax.lax.scan(step, first, jax.random.split(key, 2000))))
    (states, _), ok = loop(keys(3))
    assert ok.all()
    assert_allclose(
        jax.vmap(agent.estimate, (0, None))(states, mdp.task), [[0.6, 0.4]] * 3, atol=0.06
    )
    with pytest.raises(ValueError, match="like those that `draw` gives"):
        agent.act(first[0], mdp.task, jnp.zeros(2))


def test_a_walk_is_one_native_loop():
    for mdp in (own(), bitstrings(KEY, 20, particles=8)):
        carry = jax.eval_shape(lambda mdp: ucljax.start(KEY, mdp, ucljax.upac_uclk()), mdp)
        assert not unfusible(jax.make_jaxpr(play_round)(*carry).jaxpr)


def test_programs_are_equal_only_if_they_compute_alike():
    def hiding(table):
        return own(rewards=jax.jit(lambda s: jnp.asarray(table)[s["from"]]))

    first, same, other = (hiding(np.array(t)) for t in ([1.0, 2.0], [1.0, 2.0], [1.0, 3.0]))
    paid = jax.jit(lambda mdp: mdp.task.sources.site({"x": 0.0, "from": 1}).rewards[0])
    assert jax.tree.structure(first) == jax.tree.structure(same)
    assert_allclose([paid(first), paid(other)], [0.4, 0.5])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"theta": [0.6, 0.6]}, "sum to 1"),
        ({"theta": [1.0]}, "2 finite numbers"),
        ({"reward_range": (0, 1)}, "reward_range"),
        ({"features": lambda s: jnp.eye(2)}, r"\[actions, sources, d\]"),
        ({"rewards": lambda s: jnp.ones(3)}, "one number or 2"),
        ({"particles": 10**6}, "particles"),
        ({"start": 2}, "start"),
        ({"norm_bound": 0.5}, "norm_bound"),
    ],
)
def test_a_bad_model_is_named(changes, cause):
    with pytest.raises(ValueError, match=cause):
        own(**changes)
