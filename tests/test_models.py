"""The families, exact values and padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.helpers import KEY, features_of, keys, transitions_of
from tests.reference import optimal_value, policy_value
from ucljax.envs import hard, mixture
from ucljax.mdp.values import policy_gaps, solve


def test_mixture_has_its_stated_distribution():
    models = jax.vmap(lambda key: mixture(key, 4, 3, 4))(keys(4000))
    features = np.asarray(models.task.raw.features)
    assert_allclose(features.sum(axis=1), 1, atol=1e-14)
    samples = [
        (features[:, 0].ravel(), scipy.stats.beta(0.2, 0.6)),
        (models.theta[:, 2, 0], scipy.stats.beta(1, 3)),
        (models.task.rewards[:, :, 1].ravel(), scipy.stats.uniform()),
    ]
    for values, law in samples:
        assert scipy.stats.kstest(values, law.cdf).pvalue > 1e-3
    columns = np.column_stack(
        [features[:, 0, :, 0], models.theta[:, 0], models.task.rewards[:, :, 0]]
    )
    assert np.abs(np.corrcoef(columns.T) - np.eye(9)).max() < 0.07


def test_a_key_names_one_mixture_at_any_dtype_and_padding():
    mdp = mixture(KEY, 4, 3, 4)
    with jax.enable_x64(False):
        single = np.asarray(mixture(KEY, 4, 3, 4).transitions)
    assert single.dtype == np.float32
    assert_allclose(single, mdp.transitions, atol=1e-6)
    padded = mixture(KEY, 4, 3, 4, pad_to=6)
    assert_allclose(padded.transitions, mdp.transitions, atol=1e-15)
    assert_allclose(padded.task.centred.features[:, :3], mdp.task.centred.features, atol=1e-15)
    assert not padded.task.centred.features[:, 3:].any()
    assert padded.task.dimension == 4


@pytest.mark.parametrize(("states", "gamma"), [(4, 0.0), (4, 0.9), (4, 0.999), (70, 0.95)])
def test_exact_values(states, gamma):
    for key in keys(3):
        mdp = mixture(key, states, 3, 4, gamma)
        kernel, rewards = transitions_of(mdp), np.asarray(mdp.task.rewards)
        best = optimal_value(kernel, rewards, gamma)
        assert_allclose(ucljax.optimal_value(mdp), best, rtol=1e-7)
        policy = np.arange(states) % 3
        gaps = best - policy_value(kernel, rewards, gamma, policy)
        assert_allclose(policy_gaps(solve(mdp), policy), gaps, atol=1e-6)


def test_smallest_gap_by_trying_every_single_change():
    for key in keys(5):
        mdp = mixture(key, 4, 3, 4)
        kernel, rewards = transitions_of(mdp), np.asarray(mdp.task.rewards)
        best = optimal_value(kernel, rewards, 0.9)
        policy = (rewards + 0.9 * kernel @ best).argmax(axis=1)
        gaps = [
            best[s] - policy_value(kernel, rewards, 0.9, np.where(np.arange(4) == s, a, policy))[s]
            for s in range(4)
            for a in range(3)
            if a != policy[s]
        ]
        assert_allclose(solve(mdp).smallest_gap, min(gaps), atol=1e-8)


@pytest.mark.parametrize(
    ("d", "gamma", "separation"), [(3, 0.9, 0.1), (3, 0.3, 0.2), (6, 0.99, None)]
)
def test_hard_matches_its_closed_form(d, gamma, separation):
    mdp, p = hard(KEY, d, separation, gamma), 1 - gamma
    separation = separation or p / 2

    def value(leave):
        return gamma * leave / p / (p + gamma * p + gamma * leave)

    assert_allclose(ucljax.optimal_value(mdp)[0], value(p + separation))
    next_best = p + separation - 2 * separation / (d - 1)
    assert_allclose(solve(mdp).smallest_gap, value(p + separation) - value(next_best))
    assert features_of(mdp).shape == (2, 2 ** (d - 1), 2, d)
    assert_allclose(transitions_of(mdp).sum(axis=2), 1)
    assert np.linalg.norm(mdp.theta) <= mdp.task.raw.norm_bound


@pytest.mark.long
def test_padding_changes_no_result():
    models = [hard(KEY, d=3), mixture(KEY, 2, 3, 2), mixture(KEY, 2, 6, 5)]
    agent = ucljax.upac_uclk(0.05)

    def run(mdp):
        return ucljax.simulate(KEY, mdp, agent, rounds=1000)

    together = jax.vmap(run)(ucljax.stack(models))
    for i, mdp in enumerate(models[:2]):
        alone = run(mdp)
        assert alone.regret[-1] > 0
        assert_array_equal(together.mistakes[i], alone.mistakes)
        assert_array_equal(together.level_samples[i], alone.level_samples)
        assert_allclose(together.regret[i], alone.regret, rtol=1e-12)
        assert_allclose(together.smallest_gap[i], alone.smallest_gap, rtol=1e-12)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: mixture(KEY, gamma=1.0), "gamma"),
        (lambda: mixture(KEY, gamma=np.nan), "gamma"),
        (lambda: mixture(KEY, states=0), "states"),
        (lambda: hard(KEY, d=13), "actions"),
        (lambda: hard(KEY, d=1), "d must"),
        (lambda: hard(KEY, separation=0.11), "separation"),
        (lambda: hard(KEY, gamma=0.0), "gamma"),
        (lambda: ucljax.stack([hard(KEY, d=3), mixture(KEY, 4, 3, 4)]), "states"),
        (lambda: ucljax.stack([]), "at least one"),
    ],
)
def test_bad_models_are_refused(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


@pytest.mark.long
def test_bad_traced_numbers_make_no_ordinary_result():
    def run(separation, gamma, delta):
        agent = ucljax.upac_uclk(delta=delta)
        return ucljax.simulate(KEY, hard(KEY, 3, separation, gamma), agent, rounds=10)

    cases = jnp.array([[0.05, 0.9, 0.1], [0.5, 0.9, 0.1], [0.05, 1.5, 0.1], [0.05, 0.9, -1.0]])
    runs = jax.vmap(run)(*cases.T)
    assert runs.ok[:, -1].tolist() == [True, False, False, False]
    assert np.isnan(runs.regret[1:]).all()
    assert (runs.mistakes[1:] == -1).all()
