"""The agents to compare with: each against NumPy, then one battery for all."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests import reference_agents
from tests.helpers import (
    KEY,
    assert_same_state,
    features_of,
    long,
    reference_for,
    refusal,
    run_json,
    small,
    transitions_of,
)
from ucljax.core.forms import NATIVE, form
from ucljax.core.fusion import unfusible
from ucljax.envs import from_tabular, gridworld, hard, riverswim
from ucljax.simulation.loop import play_until
from ucljax.sweeps.describing.sources import AGENTS

# Scales at which each agent learns `hard` within a few thousand rounds.
SCALES = dict.fromkeys(AGENTS, 0.1) | {"uclk-plus": 0.003}
HARD = {"d": 3, "seeds": 256, "rounds": 10_000, "epsilon": 0.1, "gap": "policy"}


def trajectory(agent, mdp, rounds):
    """Each round's transition, with the agent's state and info after it."""
    task, rng, kernel = mdp.task, np.random.default_rng(0), transitions_of(mdp).clip(0)
    state, s = agent.init(KEY, task), 0
    for _ in range(rounds):
        action = int(agent.act(state, task, s))
        reached = rng.choice(len(kernel), p=kernel[s, action])
        state, info = agent.update(state, task, s, action, reached)
        assert info.ok
        yield (s, action, reached), state, info
        s = reached


@pytest.mark.parametrize(
    ("name", "twin", "options"),
    [
        ("ucrl-vtr", reference_agents.Vtr, {"radius_scale": 0.15}),
        ("uclk", reference_agents.Uclk, {"radius_scale": 0.15, "ridge": 0.1}),
        ("uclk-plus", reference_agents.UclkPlus, {"radius_scale": 1.0}),
        ("uclk-plus", reference_agents.UclkPlus, {"radius_scale": 0.004, "delta": 0.2}),
        ("uclk-plus", reference_agents.UclkPlus, {"radius_scale": 0.001, "centred": False}),
    ],
)
def test_optimistic_agents_agree_with_numpy(name, twin, options):
    mdp, agent = hard(KEY, d=3), AGENTS[name](**options)
    reference, plans = reference_for(mdp, agent.init(KEY, mdp.task), twin, **options), 0
    for transition, state, info in trajectory(agent, mdp, 300):
        assert transition[1] == reference.policy[transition[0]]
        reference.step(*transition)
        assert info.sweeps == reference.sweeps
        assert_same_state(agent, mdp, state, reference)
        plans += info.sweeps > 0
    assert plans == 300 if name == "ucrl-vtr" else plans < 40
    if options["radius_scale"] == 0.004:
        assert 0 < reference.floored < 300, "both sides of the variance's floor must be met"


@pytest.mark.parametrize("model", [small, lambda: gridworld(KEY, 9, d=2)], ids=["dense", "sparse"])
def test_mbie_agrees_with_numpy(model):
    mdp, agent = model(), ucljax.mbie_eb(0.01, delta=0.1, tol=1e-8)
    rewards, counts = np.asarray(mdp.task.rewards), np.zeros(transitions_of(mdp).shape)
    for t, (transition, state, _) in enumerate(trajectory(agent, mdp, 400)):
        counts[transition] += 1
        if t % 7 == 0:
            expected = reference_agents.mbie_q(counts, rewards, 0.9, 0.01, 0.1)
            assert_allclose(state.plan.q.T, expected, atol=1e-6)
    assert np.median(expected) < 9.9, "the run must get past the cap"


def test_a_constant_bonus_is_in_the_users_units():
    task = from_tabular(np.ones((1, 1, 1)), [[1.0]]).task
    task = task._replace(rewards=0 * task.rewards, units=task.units._replace(scale=3000.0))
    agent = ucljax.mbie_eb(bonus=600.0)
    state = agent.init(KEY, task)
    for _ in range(4):
        state, _ = agent.update(state, task, 0, 0, 0)
    assert_allclose(state.plan.q, 10 * 600 / 3000 / 2, atol=1e-3)


def test_psrl_agrees_with_numpy():
    mdp, agent = small(), ucljax.psrl(0.3, tol=1e-9)
    task, features = mdp.task, features_of(mdp)
    before, draws = agent.init(KEY, task), 0
    fit = reference_for(mdp, before, reference_agents.Vtr)
    basis, offset = np.asarray(task.centred.basis), np.full(4, 1 / 4)
    for transition, state, info in trajectory(agent, mdp, 600):
        fit.value = np.asarray(before.plan.value)
        fit.observe([transition])
        if info.sweeps:
            rows = (features @ (offset + basis @ agent.draw(state, task)[:, 0])).clip(0)
            kernel = rows / rows.sum(axis=2, keepdims=True)
            q = reference_agents.optimal_q(kernel, np.asarray(task.rewards), 0.9)
            assert_allclose(state.plan.q.T - state.plan.q.max(), q - q.max(), atol=1e-6)
        else:
            assert_array_equal(state.plan.q, before.plan.q)
        before, draws = state, draws + (info.sweeps > 0)
    assert abs(draws - 60) < 3 * np.sqrt(600 * 0.1 * 0.9)

    z = jax.vmap(lambda t: agent.draw(state._replace(rounds=t), task))(jnp.arange(20_000))
    errors = np.asarray(z)[:, :, 0] @ basis.T @ fit.basis - fit.estimate(0)
    whitened = errors @ np.linalg.cholesky(fit.sigma[0]) / (0.3 * 10 / 2)
    assert_allclose(whitened.mean(axis=0), 0, atol=0.03)
    assert_allclose(np.cov(whitened.T), np.eye(3), atol=0.04)


def swept(name, **options):
    options = {"radius_scale": SCALES[name], **HARD, **options}
    return ucljax.sweep("hard", agent=name, progress=False, **options)


@pytest.fixture
def strict_flags():
    """For the whole process, since a sweep runs on threads of its own."""
    flags = {"jax_numpy_dtype_promotion": "strict", "jax_debug_nans": True}
    before = {name: getattr(jax.config, name) for name in flags}
    for name, value in flags.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.mark.usefixtures("strict_flags")
@pytest.mark.parametrize(
    "name", [long(name) if name in ("uclk-plus", "ucrl-vtr", "psrl") else name for name in AGENTS]
)
class TestBattery:
    def test_learns(self, name):
        data = swept(name)
        assert data["ok"].all()
        regret = data["regret"].mean("seed")
        early, late = regret.sel(round=100) / 100, regret.diff("round")[-1] / 2501
        assert late < 0.3 * early

    def test_covers_at_the_full_radius_and_not_at_none(self, name):
        covered = swept(name, radius_scale=[1e-5, 1], seeds=128, rounds=300)["covered"]
        if name == "psrl":
            assert covered.isnull().all()
        else:
            assert covered.sel(radius_scale=1).all()
            assert covered.sel(radius_scale=1e-5, round=300).mean() < 0.5

    @pytest.mark.long
    def test_leaps_close_to_round_by_round(self, name):
        if name == "psrl":
            with pytest.raises(ValueError, match="Psrl has no gain, so it cannot leap"):
                swept(name, leap=0.05)
            return
        exact, leaping = (swept(name, leap=leap)["regret"][:, -1] for leap in (0, 0.02))
        error = (leaping - exact).std() / np.sqrt(len(exact))
        assert abs((leaping - exact).mean()) < 4 * error + 0.03 * exact.mean()
        assert swept(name, leap=0.02, rounds=10**9)["ok"].all()

    @pytest.mark.parametrize(
        "model",
        [lambda: small(dtype=jnp.float32), lambda: riverswim(20)],
        ids=["float32", "long sums in blocks"],
    )
    def test_keeps_its_dtypes_and_fuses(self, name, model):
        mdp, agent = model(), AGENTS[name]()
        carry = jax.eval_shape(lambda: ucljax.start(KEY, mdp, agent))
        floats = {leaf.dtype for leaf in jax.tree.leaves(carry.progress) if leaf.dtype.kind == "f"}
        assert floats == {mdp.task.dtype}
        assert not unfusible(jax.make_jaxpr(play_until)(*carry, 10).jaxpr)

    def test_can_be_probed(self, name):
        mdp, agent = hard(KEY, d=3), AGENTS[name]()
        with form(NATIVE):
            carry = jax.eval_shape(lambda: ucljax.start(KEY, mdp, agent, gap="theorem"))
            assert jax.eval_shape(ucljax.advance, carry, 10) == carry

    def test_refuses_a_negative_scale(self, name):
        with pytest.raises(ValueError, match="radius_scale"):
            AGENTS[name](-1)


@pytest.mark.long
@pytest.mark.parametrize("name", ["uclk-plus", "psrl", "mbie-eb"])
def test_simulate_on_a_padded_model_equals_a_sweep(name):
    model_key, key = jax.random.split(KEY)
    models = ucljax.stack([hard(model_key, d=d) for d in (3, 4)])
    padded, agent = jax.tree.map(lambda leaf: leaf[0], models), AGENTS[name](SCALES[name])
    regret = ucljax.simulate(key, padded, agent, 1000, [0.1]).regret
    assert regret[-1] > 0
    assert_allclose(regret, swept(name, rounds=1000)["regret"][0], rtol=1e-9)


@pytest.mark.long
def test_one_level_is_ucrl_vtr():
    one, vtr = swept("upac-uclk", levels=1), swept("ucrl-vtr")
    names = [name for name in one.data_vars if name != "level_samples"]
    xr.testing.assert_allclose(*(d[names].reset_coords(drop=True) for d in (one, vtr)), rtol=1e-9)
    assert not swept("upac-uclk")["mistakes"].equals(one["mistakes"])


def test_agents_meet_the_same_models_and_join_a_store(capsys, tmp_path):
    options = ("hard", "--d", 3, "--rounds", 50, "--gap", "policy", "--out", tmp_path)
    (alone,) = run_json(capsys, *options, "--agent", "uclk", "--seeds", 256)
    lines = run_json(capsys, *options, "--agent", "upac-uclk,UCLK,mbie_eb", "--seeds", 96)
    assert [line["config"]["agent"] for line in lines] == ["upac-uclk", "uclk", "mbie-eb"]
    assert [line["rounds_per_second"] is None for line in lines] == [False, True, False]
    assert set(lines[1]["ignored_options"]) == {"levels", "inheritance"}
    data = ucljax.load(tmp_path)
    assert_allclose(data["regret"].sel(agent="uclk", round=50).mean(), alone["mean_regret"], 1e-12)
    gaps = data["smallest_gap"][:, :96]
    assert gaps.dims == ("agent", "seed")
    assert (gaps == gaps[0]).all()


@pytest.mark.parametrize(
    "arguments", [("uclk", "--levels", 3), ("psrl", "--planner", "row"), ("mbie-eb", "--ridge", 2)]
)
def test_an_option_that_no_agent_takes_is_refused(capsys, arguments):
    message = refusal(capsys, "run", "hard", "--agent", *arguments)
    assert f"{arguments[1][2:]} is not an option of {arguments[0]}" in message
