"""True kernels outside the span of the features."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.helpers import KEY, features_of, run_json, small
from tests.reference import optimal_value
from ucljax.cli.main import main
from ucljax.envs import from_features, mixture
from ucljax.envs.inputs import ModelNote
from ucljax.mdp.span import distance_from_span

RNG = np.random.default_rng(1)
FEATURES = RNG.dirichlet(np.full(4, 0.3), (4, 3, 4)).swapaxes(2, 3)
THETA, REWARDS = RNG.dirichlet(np.ones(4)), RNG.random((4, 3))
TRUTH = 0.8 * FEATURES @ THETA + 0.2 * RNG.dirichlet(np.ones(4), (4, 3))


def fit(features, truth):
    """Least squares over the θ that sum to one, and the greatest total variation that is left."""
    rows = (features[..., :-1] - features[..., -1:]).reshape(truth.size, -1)
    theta = np.linalg.lstsq(rows, (truth - features[..., -1]).ravel())[0]
    theta = np.append(theta, 1 - theta.sum())
    return theta, np.abs(features @ theta - truth).sum(axis=2).max() / 2


def test_values_come_from_the_true_kernel(capsys, tmp_path):
    theta, distance = fit(FEATURES, TRUTH)
    mdp = from_features(FEATURES, rewards=REWARDS, transitions=TRUTH)
    assert_allclose(mdp.theta[:, 0], theta)
    with pytest.warns(ModelNote, match="theta is replaced"):
        assert_array_equal(
            from_features(FEATURES, THETA, REWARDS, transitions=TRUTH).theta, mdp.theta
        )
    np.savez(tmp_path / "m.npz", features=FEATURES, transitions=TRUTH, rewards=REWARDS)
    assert main(["check", str(tmp_path / "m.npz"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert_allclose(found["optimal_values"], optimal_value(TRUTH, REWARDS, 0.9), rtol=1e-7)
    assert_allclose(found["distance_from_span"], distance)


def test_a_kernel_in_the_span_is_at_no_distance():
    mdp = from_features(FEATURES, rewards=REWARDS, transitions=FEATURES @ THETA)
    assert_allclose(mdp.theta[:, 0], THETA)
    assert distance_from_span(mdp) < 1e-14


def test_unavailable_pairs_stay_out_of_the_fit():
    available = np.arange(3) < np.array([3, 2, 1, 3])[:, None]
    mdp = from_features(FEATURES, rewards=REWARDS, transitions=TRUTH * available[:, :, None])
    theta, distance = fit(FEATURES[available][None], TRUTH[available][None])
    assert_allclose(mdp.theta[:, 0], theta)
    assert_allclose(distance_from_span(mdp), distance)


def test_a_mixture_leaves_its_span_in_proportion():
    exact, far = small(), small(misspecification=1)
    assert exact.truth is None
    for share in (0.01, 0.3):
        mdp = small(misspecification=share)
        jax.tree.map(assert_array_equal, mdp.task, exact.task)
        assert_allclose(mdp.transitions, (1 - share) * exact.transitions + share * far.transitions)
        theta, distance = fit(features_of(mdp), np.asarray(mdp.transitions))
        assert_allclose(mdp.theta[:, 0], theta)
        assert_allclose([distance_from_span(mdp), share * distance_from_span(far)], distance)
    assert_allclose(ucljax.stack([exact, mdp]).truth, np.stack([exact.kernel, mdp.kernel]))
    with pytest.raises(ValueError, match="misspecification must be"):
        small(misspecification=1.5)


@pytest.mark.long
def test_padding_changes_no_misspecified_model():
    plain, padded = (small(misspecification=0.3, pad_to=width) for width in (4, 6))
    assert_allclose(padded.truth, plain.truth)
    assert_allclose(padded.theta, np.pad(plain.theta, [(0, 2), (0, 0)]), atol=1e-12)


@pytest.mark.usefixtures("brief_sweeps")
@pytest.mark.long
def test_a_sweep_gives_the_distance(capsys, tmp_path):
    options = ["--states=4", "--actions=3", "--d=4", "--seeds=1", "--rounds=100", "--gap=policy"]
    lines = run_json(capsys, "mixture", *options, "--misspecification=0,0.5", "--out", tmp_path)
    mdp = mixture(jax.random.split(jax.random.key(0))[0], 4, 3, 4, misspecification=0.5)
    _, distance = fit(features_of(mdp), np.asarray(mdp.transitions))
    assert [line["config"]["misspecification"] for line in lines] == [0, 0.5]
    assert_allclose([line["mean_distance_from_span"] for line in lines], [0, distance])
    assert_allclose(ucljax.load(tmp_path)["distance_from_span"].sel(misspecification=0.5), distance)


@pytest.mark.long
def test_a_run_follows_moves_that_the_features_rule_out():
    """The features know no way into state 1, where only action 0 keeps the reward of 1 coming."""
    features = np.zeros((2, 2, 2, 2))
    features[0, :, 0], features[1, 0, 0], features[1, 1, 1] = 1, 1, 1
    truth = np.array([[[0, 1], [0, 1]], [[0, 1], [1, 0]]])
    mdp = from_features(features, rewards=[0, 1], transitions=truth, layout="SAS")
    run = ucljax.simulate(KEY, mdp, ucljax.upac_uclk(), 100, [0.01], gap="policy")
    assert_allclose(run.distance_from_span, 1)
    # The agent holds to action 1, and so is in state 1 in every other round.
    values, optimal = np.array([0.9, 1]) / (1 - 0.9**2), np.array([9, 10])
    assert_allclose(run.regret[-1], 50 * np.sum(optimal - values))
