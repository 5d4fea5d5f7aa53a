"""The rollout gap."""

import copy

import chex
import jax
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.helpers import KEY, keys, reference_for, refusal, run_json, transitions_of
from tests.reference import optimal_value
from ucljax.cli.main import main
from ucljax.envs import hard

GAMMA = 0.5
MDP = hard(KEY, d=2, separation=0.3, gamma=GAMMA)
AGENT = ucljax.upac_uclk(0.1)
OPTIONS = {
    "d": 2,
    "separation": 0.05,
    "gamma": GAMMA,
    "radius_scale": 0.1,
    "epsilon": [0.01, 0.073],
}


def enumerated(agent, kernel, s, depth):
    """The agent's expected reward over `depth` rounds, by following every path."""
    action = agent.policy[s]
    total = agent.rewards[s, action]
    for reached in range(len(kernel)) if depth > 1 else ():
        child = copy.deepcopy(agent)
        child.observe([(s, action, reached)])
        child.plan()
        total += GAMMA * kernel[s, action, reached] * enumerated(child, kernel, reached, depth - 1)
    return total


@pytest.mark.usefixtures("optimised")
def test_equals_exact_enumeration():
    kernel, rollout = transitions_of(MDP), ucljax.Rollout(forks=20_000, bias=0.01)
    best = optimal_value(kernel, np.asarray(MDP.task.rewards), GAMMA)
    orders = {}
    for key in keys(8):
        carry = ucljax.start(key, MDP, AGENT)
        orders[int(carry.progress.agent_state.priority[0])] = carry
    assert len(orders) == 2
    for carry in orders.values():
        agent = reference_for(MDP, carry.progress.agent_state, radius_scale=0.1)
        gap, error = ucljax.rollout_gap(KEY, carry, rollout)
        exact = best[0] - enumerated(agent, kernel, 0, depth=11)
        assert -4 * error - 2**-10 < gap - exact < 4 * error
        policy_gap = ucljax.advance(carry, 1).progress.gaps[0]
        assert abs(gap - policy_gap) > 10 * error, "learning must matter here"


@pytest.mark.long
def test_probes_add_nothing_once_learning_has_stopped():
    frozen = ucljax.upac_uclk(0.0, ridge=1e40)
    runs = jax.vmap(lambda key: ucljax.simulate(key, MDP, frozen, 1000, [0.2], gap="rollout"))(
        keys(20)
    )
    assert runs.policy_mistakes[:, -1].mean() > 100
    for estimate in (runs.n_epsilon, runs.mistakes, runs.mistakes_low, runs.mistakes_high):
        assert_array_equal(estimate, runs.policy_mistakes)
    assert_allclose(runs.regret, runs.policy_regret)


def test_a_leaping_carry_has_no_gap_of_one_round():
    with pytest.raises(ValueError, match="leap=0"):
        ucljax.rollout_gap(KEY, ucljax.start(KEY, MDP, AGENT, leap=0.05))


def test_pausing_changes_nothing():
    first = ucljax.start(KEY, MDP, AGENT, gap="rollout")
    carry, calls = first, 0
    while carry.progress.round < 300:
        carry, calls = ucljax.advance(carry, 300, max_sweeps=500), calls + 1
    assert calls > 10
    chex.assert_trees_all_equal(carry.progress, ucljax.advance(first, 300, 10**9).progress)


@pytest.mark.long
def test_a_sweep_probes_the_policy_run_and_extends(tmp_path):
    def sweep(**options):
        return ucljax.sweep("hard", seeds=16, progress=False, **OPTIONS, **options)

    with pytest.warns(UserWarning, match="rollout noise leaves"):
        data = sweep(rounds=300, gap="rollout")
        sweep(rounds=90, gap="rollout", out=tmp_path)
        xr.testing.assert_equal(sweep(rounds=300, gap="rollout", out=tmp_path), data)
    assert_array_equal(data["policy_mistakes"], sweep(rounds=300, gap="policy")["mistakes"])
    assert (data["mistakes_low"] <= data["mistakes"]).all()
    assert (data["mistakes"] <= data["mistakes_high"]).all()
    assert (data["mistakes_high"] <= data["round"]).all()
    with pytest.raises(ValueError, match="rollout is"):
        sweep(gap="rollout", rollout_forks=8, out=tmp_path)


@pytest.mark.long
def test_the_command_names_the_noise(capsys):
    options = [f"--{k.replace('_', '-')}={str(v).strip('[]')}" for k, v in OPTIONS.items()]
    arguments = ["hard", *options, "--seeds=16", "--rounds=300", "--gap=rollout"]
    (line,) = run_json(capsys, *arguments)
    assert line["approximation"] == "rollout of 32 forks"
    assert line["mean_mistakes_low"][1] < line["mean_mistakes"][1] < line["mean_mistakes_high"][1]
    assert main(["run", *arguments]) == 0
    printed = capsys.readouterr()
    assert "In brackets" in printed.out
    assert "raise --rollout-forks" in printed.err
    assert "need gap = rollout" in refusal(capsys, "run", "hard", "--rollout-forks", 8)


@pytest.mark.parametrize("options", [{"forks": 1}, {"probes": 0}, {"bias": 0}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ucljax.Rollout(**options)
