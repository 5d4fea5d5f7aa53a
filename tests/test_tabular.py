"""Tabular models: blocks, the classic benchmarks and Gymnasium."""

import json
import re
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


@pytest.mark.long
def test_blocks_equal_dense_storage():
    blocks = small_table()
    theta, rewards = np.ravel(blocks.theta.T), blocks.task.rewards
    dense = from_features(features_of(blocks), theta, rewards, norm_bound=np.sqrt(6))
    assert (len(blocks.task.blocks), len(dense.task.blocks), dense.task.dimension) == (6, 1, 18)
    agent = ucljax.upac_uclk(0.05)
    one, other = (ucljax.simulate(KEY, mdp, agent) for mdp in (blocks, dense))
    assert one.regret[-1] > 0
    for name in ("mistakes", "level_samples", "covered", "sweeps"):
        assert_array_equal(getattr(one, name), getattr(other, name))
    assert_allclose(one.regret, other.regret, rtol=1e-9)


@pytest.mark.long
@pytest.mark.parametrize("centred", [True, False])
def test_known_support_equals_one_feature_for_each_possible_transition(centred):
    blocks = riverswim(3, support="known")
    kernel = np.asarray(riverswim(3).transitions)
    features = np.eye(kernel.size)[:, kernel.ravel() > 0].reshape(*kernel.shape, -1)
    rewards = [[5, 0], [0, 0], [0, 3000]]
    dense = from_features(
        features, kernel[kernel > 0], rewards, norm_bound=6**0.5, start=blocks.start
    )
    agent = ucljax.upac_uclk(0.05, centred=centred)
    one, other = (ucljax.simulate(KEY, mdp, agent, 2000, gap="policy") for mdp in (blocks, dense))
    assert one.active_levels[-1] > 2
    for name in ("mistakes", "level_samples", "covered", "sweeps"):
        assert_array_equal(getattr(one, name), getattr(other, name))


@pytest.mark.parametrize("centred", [True, False])
def test_riverswim_agrees_with_numpy_where_plain_iteration_cycles(centred):
    def compare(agent, mdp, state, reference):
        assert_allclose(state.plan.value, reference.value, atol=1e-8)
        assert_allclose(state.levels.radius[0], reference.radius(0))

    follow_reference(riverswim(4), 150, compare=compare, radius_scale=0.03, centred=centred)


@pytest.mark.long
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


def test_reaching_the_goal_matters_by_default():
    env = gymnasium.make("CliffWalking-v1")
    mdp = from_gymnasium(env)
    value = np.asarray(ucljax.optimal_value(mdp))
    assert_allclose(value[36], -(1 - 0.9**13) / 0.1)  # thirteen steps along the cliff
    assert_allclose(value[:47], values_from_table(env.unwrapped, 0.9, False)[:47], atol=1e-8)
    assert traps(mdp) == []


def test_an_environment_takes_its_arguments(capsys):
    assert main(["check", "gym:FrozenLake-v1", "--set", "is_slippery=false,true", "--json"]) == 0
    dry, slippery = map(json.loads, capsys.readouterr().out.splitlines())
    assert_allclose(dry["start_value"], 0.9**5 / (1 - 0.9**6))
    table = gymnasium.make("FrozenLake-v1").unwrapped
    assert_allclose(slippery["start_value"], values_from_table(table, 0.9, True)[0], atol=1e-8)


class Sticky(gymnasium.ActionWrapper):
    def action(self, action):
        return 0 if self.np_random.random() < 0.3 else action


@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (lambda env: gymnasium.wrappers.TransformReward(env, lambda r: 10 * r), "and reward 10"),
        (gymnasium.wrappers.FlattenObservation, "a reset gave state"),
        (Sticky, "the table's chance is"),
    ],
)
def test_a_wrapper_that_the_table_does_not_describe(wrap, cause):
    with pytest.raises(ValueError, match=cause):
        from_gymnasium(wrap(gymnasium.make("FrozenLake8x8-v1")))


def test_a_restart_is_one_successor():
    env = gymnasium.make("Taxi-v4", is_rainy=True)
    mdp, table = from_gymnasium(env, support="known"), env.unwrapped
    assert mdp.theta.shape == (3, 3000)
    assert_allclose(mdp.transitions[16, 5], table.initial_state_distrib)  # a passenger is let out
    # Bellman's equation, in the states that an episode passes through.
    value, live = np.asarray(ucljax.optimal_value(mdp)), [16, *np.flatnonzero(mdp.start)]
    after = lambda s, ends: value @ table.initial_state_distrib if ends else value[s]  # noqa: E731
    q = [
        [
            sum(p * (r + 0.9 * after(t, ends)) for p, t, r, ends in row)
            for row in table.P[s].values()
        ]
        for s in live
    ]
    assert_allclose(np.max(q, axis=1), value[live])
    assert_allclose(mdp.task.at_successors(value)[0, 5 * 500 + 16], after(0, True))


@pytest.mark.long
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


@pytest.mark.long
def test_check_and_run_point_out_traps(capsys):
    arguments = ["gym:FrozenLake-v1", "--set", "episodic=absorb"]
    assert main(["check", *arguments]) == 0
    assert "trap in states 5, 7, 11, 12, 15" in capsys.readouterr().out
    assert main(["run", *arguments, "--seeds=1", "--rounds=10", "--gap=policy"]) == 0
    assert "trap in states 5, 7, 11, 12, 15" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gym:Nothing-v0", "cannot make"),
        ("gym:CartPole-v1", "not tabular"),
        ("gym:FrozenLake-v1 --set episodic=never", "episodic"),
        ("gym:FrozenLake-v1 --d 3", "d is not an option"),
        ("gym:FrozenLake-v1 --set map_name=9x9", "with .*map_name=9x9"),
        ("gym:FrozenLake-v1 --set slippery=false", "slippery is not an option"),
        ("gym:Taxi-v4 --set fickle_passenger=true", "does not describe"),
        ("riverswim --states 1000", "memory.*With --support known it needs"),
        ("mixture --support known", "support is not an option"),
        ("riverswim --states 1e6", "states"),
    ],
)
def test_refusals(capsys, arguments, cause):
    assert re.search(cause, refusal(capsys, "run", *arguments.split()))
