"""Tabular models: blocks, the classic benchmarks and Gymnasium."""

from types import SimpleNamespace

import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.helpers import KEY, batch, features_of, follow_reference, refusal, transitions_of
from tests.reference import optimal_value
from ucljax.cli.main import main
from ucljax.envs import from_features, from_gymnasium, from_tabular, riverswim, sixarms
from ucljax.envs.inspection import traps


def small_table():
    rng = np.random.default_rng(3)
    return from_tabular(rng.dirichlet(np.full(3, 0.5), (3, 2)), [0, 0.2, 1])


@pytest.mark.parametrize("options", [{}, {"leap": 0.1, "rounds": 3000}])
def test_blocks_equal_dense_storage(options):
    blocks = small_table()
    theta, rewards = np.ravel(blocks.theta.T), blocks.task.rewards
    dense = from_features(features_of(blocks), theta, rewards, norm_bound=np.sqrt(6))
    assert (len(blocks.task.blocks), len(dense.task.blocks), dense.task.dimension) == (6, 1, 18)
    agent = ucljax.upac_uclk(0.05)
    one, other = (ucljax.simulate(KEY, mdp, agent, **options) for mdp in (blocks, dense))
    assert one.regret[-1] > 0
    for name in ("mistakes", "level_samples", "covered", "sweeps"):
        assert_array_equal(getattr(one, name), getattr(other, name))
    assert_allclose(one.regret, other.regret, rtol=1e-9)


@pytest.mark.parametrize("centred", [True, False])
def test_riverswim_agrees_with_numpy_where_plain_iteration_cycles(centred):
    def compare(agent, mdp, state, reference):
        assert_allclose(state.plan.value, reference.value, atol=1e-8)
        assert_allclose(state.levels.radius[0], reference.radius(0))

    follow_reference(riverswim(4), 150, compare=compare, radius_scale=0.03, centred=centred)


def test_stacking_tables_with_different_actions():
    rng = np.random.default_rng(0)
    wider = from_tabular(rng.dirichlet(np.ones(3), (3, 4)), rng.random((3, 4)))
    agent = ucljax.upac_uclk(0.05)
    together = jax.vmap(lambda m: ucljax.simulate(KEY, m, agent))(
        ucljax.stack([small_table(), wider])
    )
    assert_array_equal(together.mistakes[0], ucljax.simulate(KEY, small_table(), agent).mistakes)


@pytest.mark.parametrize("states", [2, 6, 15])
def test_riverswim(states):
    kernel, rewards, last = np.zeros((states, 2, states)), np.zeros((states, 2)), states - 1
    for s in range(states):
        kernel[s, 0, max(s - 1, 0)] = 1
        moves = {0: {0: 0.7, 1: 0.3}, last: {-1: 0.7, 0: 0.3}}.get(s, {-1: 0.1, 0: 0.6, 1: 0.3})
        for step, chance in moves.items():
            kernel[s, 1, s + step] = chance
    rewards[0, 0], rewards[last, 1] = 5, 3000
    mdp = riverswim(states, gamma=0.95)
    assert_allclose(transitions_of(mdp), kernel)
    assert_allclose(ucljax.optimal_value(mdp), optimal_value(kernel, rewards, 0.95), rtol=1e-7)
    assert np.flatnonzero(mdp.start).tolist() == [1, 2][: states - 1]


def test_sixarms():
    kernel, rewards = np.zeros((7, 6, 7)), np.zeros((7, 6))
    chances, pay = [1, 0.15, 0.1, 0.05, 0.03, 0.01], [50, 133, 300, 800, 1660, 6000]
    for room, action in np.ndindex(6, 6):
        kernel[0, room, [0, room + 1]] = 1 - chances[room], chances[room]
        stays = action != 4 if room == 0 else action == room
        kernel[room + 1, action, (room + 1) * stays], rewards[room + 1, action] = (
            1,
            pay[room] * stays,
        )
    assert_allclose(transitions_of(sixarms()), kernel)
    assert_allclose(ucljax.optimal_value(sixarms(0.95)), optimal_value(kernel, rewards, 0.95))


def values_from_table(env, gamma, restart):
    """By linear programming: a terminating move is worth its reward, plus a restart if asked."""
    states, actions = len(env.P), len(env.P[0])
    kernel, rewards = np.zeros((states, actions, states)), np.zeros((states, actions))
    for s, a in np.ndindex(states, actions):
        for chance, reached, reward, ends in env.P[s][a]:
            after = restart * env.initial_state_distrib if ends else np.eye(states)[reached]
            kernel[s, a] += chance * after
            rewards[s, a] += chance * reward
    return optimal_value(kernel, rewards, gamma)


# Episodes can both end in state 1 and pass through it.
SHARED_END = SimpleNamespace(
    P={
        0: {0: [(0.5, 1, 3.0, True), (0.5, 1, 0.0, False)], 1: [(1.0, 0, 0.1, False)]},
        1: {0: [(1.0, 0, 1.0, False)], 1: [(1.0, 1, -1.0, False)]},
    },
    initial_state_distrib=np.array([1.0, 0.0]),
)


@pytest.mark.parametrize("episodic", ["restart", "absorb"])
@pytest.mark.parametrize("name", ["FrozenLake-v1", "CliffWalking-v1", None])
def test_gymnasium_values(name, episodic):
    env = gymnasium.make(name) if name else SHARED_END
    table = getattr(env, "unwrapped", env)
    mdp = from_gymnasium(env, 0.9, episodic=episodic)
    ends = {"FrozenLake-v1": [5, 7, 11, 12, 15], "CliffWalking-v1": [47], None: []}[name]
    value = np.asarray(ucljax.optimal_value(mdp))
    expected = values_from_table(table, 0.9, episodic == "restart")
    assert_allclose(np.delete(value[: len(expected)], ends), np.delete(expected, ends), atol=1e-8)
    assert traps(mdp) == ([] if episodic == "restart" else ends or [2])
    if episodic == "absorb":
        assert_allclose(value[traps(mdp)], 0, atol=1e-8)


@pytest.mark.parametrize(
    "model",
    [lambda: riverswim(gamma=0.95), lambda: sixarms(0.95), lambda: from_gymnasium("FrozenLake-v1")],
    ids=["riverswim", "sixarms", "FrozenLake"],
)
def test_no_plan_is_left_unconverged(model):
    mdp = model()
    for scale in (1.0, 0.03):
        run = batch(lambda key: mdp, ucljax.upac_uclk(scale), 2, rounds=2000)
        assert run.ok.all()
        assert scale < 1 or run.covered.all()


def test_check_and_run_point_out_traps(capsys):
    arguments = ["gym:FrozenLake-v1", "--set", "episodic=absorb"]
    assert main(["check", *arguments]) == 0
    assert "trap in states 5, 7, 11, 12, 15" in capsys.readouterr().out
    assert main(["run", *arguments, "--seeds", "1", "--rounds", "10"]) == 0
    assert "trap in states 5, 7, 11, 12, 15" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gym:Nothing-v0", "cannot make"),
        ("gym:CartPole-v1", "not tabular"),
        ("gym:FrozenLake-v1 --set episodic=never", "episodic"),
        ("gym:FrozenLake-v1 --d 3", "d is not an option"),
        ("riverswim --states 1000", "memory"),
        ("riverswim --states 1e6", "states"),
    ],
)
def test_refusals(capsys, arguments, cause):
    assert cause in refusal(capsys, "run", *arguments.split())
