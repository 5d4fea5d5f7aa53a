"""Sparse models and the gridworld family."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.helpers import KEY, features_of, follow_reference, transitions_of
from tests.reference import optimal_value, policy_value
from ucljax.envs import from_features, gridworld
from ucljax.mdp.values import DENSE_STATES, policy_gaps, solve

AGENT = ucljax.upac_uclk(0.05)


def test_moves_go_to_neighbours_and_mix_valid_kernels():
    features = features_of(gridworld(KEY, states=14, d=3))
    assert features.min() == 0
    assert_allclose(features.sum(axis=2), 1)
    origin, _, target, _ = np.nonzero(features)
    assert (np.abs(origin // 4 - target // 4) + np.abs(origin % 4 - target % 4)).max() == 1
    # In cell 5, a move north succeeds half of the time unless the wind blows north or south.
    north, south = features[5, 0, 1], features[5, 0, 9]
    assert_array_equal(north == 0, south == 0.5)


def test_sparse_agrees_with_numpy():
    follow_reference(gridworld(KEY, states=14, d=3), 200, radius_scale=0.05)


@pytest.mark.long
def test_sparse_equals_dense():
    sparse = gridworld(KEY, 14, d=3)
    dense = from_features(features_of(sparse), sparse.theta, sparse.task.rewards)
    one, other = (
        ucljax.simulate(KEY, mdp, AGENT, 2000, [0.1, 0.01], 0.1) for mdp in (sparse, dense)
    )
    assert one.regret[-1] > 0
    assert_array_equal(one.mistakes, other.mistakes)
    assert_allclose(one.regret, other.regret, rtol=1e-9)


def test_values_by_iteration():
    mdp = gridworld(KEY, DENSE_STATES + 8, d=3)
    kernel, rewards, solution = transitions_of(mdp), np.asarray(mdp.task.rewards), solve(mdp)
    policy = (rewards + 0.9 * kernel @ optimal_value(kernel, rewards, 0.9)).argmax(axis=1)
    best = policy_value(kernel, rewards, 0.9, policy)
    assert_allclose(solution.value, best, atol=1e-10)
    other = np.arange(len(best)) % 4
    assert_allclose(
        policy_gaps(solution, other), best - policy_value(kernel, rewards, 0.9, other), atol=1e-10
    )
    action_gaps = best[:, None] - rewards - 0.9 * kernel @ best
    least = action_gaps[action_gaps > 1e-9].min()
    assert least <= solution.smallest_gap <= 10 * least

    dense = from_features(features_of(mdp), mdp.theta, rewards)
    assert_allclose(ucljax.optimal_value(dense), best, atol=1e-10)


@pytest.mark.long
def test_a_large_run_takes_only_possible_steps_and_measures_their_gaps():
    mdp = gridworld(KEY, DENSE_STATES + 8, d=3)
    kernel, rewards = transitions_of(mdp), np.asarray(mdp.task.rewards)
    carry, regret, best, visited = (
        ucljax.start(KEY, mdp, AGENT),
        0,
        ucljax.optimal_value(mdp),
        set(),
    )
    for t in range(1, 41):
        before, carry = int(carry.progress.state), ucljax.advance(carry, t)
        policy = np.asarray(carry.progress.policy)
        assert kernel[before, policy[before], int(carry.progress.state)] > 0
        regret += best[before] - policy_value(kernel, rewards, 0.9, policy)[before]
        visited.add(before)
    assert len(visited) > 2
    assert_allclose(ucljax.measure(carry)[1].regret, regret, atol=1e-8)


def test_memory_is_linear_in_the_states():
    def size(states):
        carry = jax.eval_shape(lambda key: ucljax.start(key, gridworld(key, states), AGENT), KEY)
        return sum(leaf.size for leaf in jax.tree.leaves(carry))

    assert size(10**5) < 10.01 * size(10**4)
