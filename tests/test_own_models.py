"""Models from arrays and files."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.helpers import KEY, drive, follow_reference, refusal, run_json
from tests.reference import optimal_value
from ucljax.cli.main import main
from ucljax.envs import from_features, from_tabular
from ucljax.envs.inputs import ModelNote
from ucljax.envs.inspection import facts

RNG = np.random.default_rng(0)
FEATURES = RNG.dirichlet(np.full(4, 0.3), (4, 3, 4)).swapaxes(2, 3)
THETA = RNG.dirichlet(np.ones(4))
KERNEL = FEATURES @ THETA
REWARDS = RNG.random((4, 3))
VALUE = optimal_value(KERNEL, REWARDS, 0.9)
AGENT = ucljax.upac_uclk(0.1)


def run(mdp, **options):
    return ucljax.simulate(KEY, mdp, AGENT, **{"rounds": 1000} | options)


@pytest.mark.long
@pytest.mark.parametrize(
    "rewards",
    [
        REWARDS,
        REWARDS[:, 0],
        -1e6 * REWARDS,
        REWARDS + 1e3,
        np.full((4, 3), -7),
        RNG.normal(size=(4, 3, 4)),
    ],
    ids=["pairs", "states", "negative", "shifted", "constant", "transitions"],
)
def test_values_in_the_users_units(rewards):
    expected = (KERNEL * rewards.reshape(*rewards.shape, *[1] * (3 - rewards.ndim))).sum(axis=2)
    swapped = rewards.swapaxes(0, 1) if rewards.ndim == 3 else rewards
    for mdp in [
        from_features(FEATURES, THETA, rewards),
        from_tabular(KERNEL, rewards),
        from_tabular(KERNEL.swapaxes(0, 1).tolist(), swapped),
        from_features(FEATURES.swapaxes(0, 1), THETA, swapped),
    ]:
        assert_allclose(ucljax.optimal_value(mdp), optimal_value(KERNEL, expected, 0.9), rtol=1e-7)
        assert run(mdp).ok.all()


def test_results_follow_the_units():
    unit = (REWARDS - REWARDS.min()) / np.ptp(REWARDS)
    plain, scaled = (run(from_features(FEATURES, THETA, r)) for r in (unit, 500 * unit - 70))
    assert plain.mistakes[-1, 0] > 0
    assert_array_equal(scaled.mistakes, plain.mistakes)
    for name in ("epsilons", "regret", "smallest_gap"):
        assert_allclose(getattr(scaled, name), 500 * getattr(plain, name), rtol=1e-9)


def test_an_ambiguous_layout_is_said():
    kernel, rewards = RNG.dirichlet(np.ones(3), (3, 3)), RNG.random((3, 3))
    with pytest.warns(ModelNote, match=r"read as \[S,A,S\]"):
        assert_allclose(from_tabular(kernel, rewards).transitions, kernel)
    assert_allclose(from_tabular(kernel, rewards, layout="ASS").transitions, kernel.swapaxes(0, 1))


@pytest.mark.parametrize("rounded", [np.float32, lambda array: array.round(6)])
def test_rounded_rows_are_accepted_and_reveal_nothing(rounded):
    mdp = from_features(rounded(FEATURES), rounded(THETA), REWARDS)
    assert facts(mdp)["effective_dimension"] == 3
    assert_allclose(mdp.task.centred.features.sum(axis=0), 0, atol=1e-15)
    for model in (mdp, from_tabular(rounded(KERNEL), REWARDS)):
        assert_allclose(model.transitions.sum(axis=2), 1, atol=1e-15)
        assert_allclose(ucljax.optimal_value(model), VALUE, atol=1e-4)
    assert_allclose(from_tabular(np.full((3, 1, 3), 0.333333), [0, 1, 0]).transitions, 1 / 3)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (
            lambda: from_tabular(changed(KERNEL, (2, 1), KERNEL[2, 1] * 0.999), REWARDS),
            "sum to 1.*state 2, action 1",
        ),
        (
            lambda: from_tabular(changed(KERNEL, (2, 1), [1.1, -0.1, 0, 0]), REWARDS),
            "negative.*state 2, action 1",
        ),
        (
            lambda: from_tabular(changed(KERNEL, (3, 0, 1), np.nan).swapaxes(0, 1), REWARDS),
            "finite.*state 3, action 0",
        ),
        (
            lambda: from_tabular(KERNEL, changed(REWARDS, (1, 2), np.inf)),
            "rewards.*state 1, action 2",
        ),
        (lambda: from_tabular(KERNEL, REWARDS.T), "rewards must have shape"),
        (lambda: from_tabular(KERNEL[:, :, :2], REWARDS), "axes"),
        (lambda: from_tabular(KERNEL[0], REWARDS), "shape"),
        (lambda: from_tabular([[[1], [0.5, 0.5]]], REWARDS), "lengths"),
        (lambda: from_tabular(KERNEL.astype(str), REWARDS), "real numbers"),
        (lambda: from_tabular(KERNEL, REWARDS, start=4), "start"),
        (lambda: from_tabular(KERNEL, REWARDS, start=[1, 1, 0, 0]), "start"),
        (lambda: from_tabular(KERNEL, REWARDS, gamma=1), "gamma"),
        (lambda: from_tabular(KERNEL, REWARDS, norm_bound=1), "norm_bound"),
        (lambda: from_features(FEATURES, THETA, REWARDS, norm_bound=0.5), "above norm_bound"),
        (lambda: from_features(FEATURES, 2 * THETA, REWARDS), "sum to 1.*state 0, action 0"),
        (lambda: from_features(FEATURES, THETA[:3], REWARDS), "theta must be 4"),
        (
            lambda: from_features(changed(FEATURES, (1, 2, 0, 3), np.nan), THETA, REWARDS),
            "state 1, action 2",
        ),
        (
            lambda: from_features(FEATURES, THETA, REWARDS, successors=np.full((4, 3, 4), 4)),
            "successors",
        ),
        (
            lambda: ucljax.task(changed(FEATURES, (1, 2), 0.01), REWARDS),
            "no theta.*state 1, action 2",
        ),
        (lambda: ucljax.task(FEATURES, REWARDS, norm_bound=0.1), "at least 0.5"),
        (lambda: ucljax.task(FEATURES, KERNEL), r"\[S,A\]"),
    ],
)
def test_faults_are_located(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ucljax.envs.inputs.ModelNote")
@pytest.mark.parametrize(
    ("features", "theta"),
    [
        (FEATURES[..., [0, 1, 2, 3, 3]], THETA[[0, 1, 2, 3, 3]] * [1, 1, 1, 0.5, 0.5]),
        (np.pad(FEATURES, [(0, 0)] * 3 + [(0, 1)]), np.append(THETA, 0)),
        (FEATURES * [1e-9, 1, 1e9, 1e4], THETA / [1e-9, 1, 1e9, 1e4]),
        (FEATURES * 1e-12, THETA * 1e12),
    ],
    ids=["redundant", "zero", "mixed scales", "tiny"],
)
def test_awkward_features_are_learnt(features, theta):
    mdp = from_features(features, theta, REWARDS)
    assert facts(mdp)["effective_dimension"] == 3
    assert_allclose(ucljax.optimal_value(mdp), VALUE, rtol=1e-7)
    assert np.linalg.norm(mdp.theta) <= mdp.task.raw.norm_bound
    result = run(mdp, rounds=100_000)
    assert result.ok.all()
    assert result.covered.all()
    rate = np.diff(result.regret) / np.diff(result.rounds)
    assert rate[-1] < 0.2 * rate[:12].mean()


def test_general_centring_agrees_with_numpy():
    # Row sums of rank 2, and transitions that are known to be impossible.
    kernels = np.where(np.eye(4)[:, None, :, None], 0, FEATURES)
    kernels /= kernels.sum(axis=2, keepdims=True)
    part = RNG.random((4, 3, 1))
    features = np.stack(
        [part * kernels[..., 0], (1 - part) * kernels[..., 1], *kernels.T[2:].swapaxes(1, 3)], -1
    )
    mdp = from_features(features, [0.4, 0.4, 0.5, 0.1], REWARDS)
    assert facts(mdp)["effective_dimension"] == 2
    follow_reference(mdp, 200, radius_scale=0.05)


def test_a_task_drives_the_same_agent_as_the_model():
    mdp, task = from_features(FEATURES, THETA, REWARDS), ucljax.task(FEATURES, REWARDS, 0.9, 1.0)
    jax.tree.map(assert_array_equal, task, mdp.task)
    state, info = drive(mdp, AGENT, AGENT.init(KEY, task), jax.random.uniform(KEY, (20_000,)))
    assert info.ok.all()
    best = (REWARDS + 0.9 * KERNEL @ VALUE).argmax(axis=1)
    assert_array_equal(AGENT.policy(state, task), best)


def test_the_start_distribution_is_followed():
    mdp = from_features(FEATURES, THETA, REWARDS, start=[0, 0.25, 0, 0.75])
    states = jax.vmap(lambda key: ucljax.start(key, mdp, AGENT).progress.state)(
        jax.random.split(KEY, 4000)
    )
    assert_allclose(np.bincount(states) / 4000, [0, 0.25, 0, 0.75], atol=0.03)


def checked(capsys, *arguments):
    assert main(["check", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "arrays",
    [
        {"features": FEATURES, "theta": THETA, "rewards": REWARDS},
        {"Transitions": KERNEL.swapaxes(0, 1), "Rewards": REWARDS},
        {"features": FEATURES[:, :, ::-1], "theta": THETA[:, None], "rewards": REWARDS,
         "successors": np.tile([3, 2, 1, 0], (4, 3, 1)), "norm-bound": 3},
    ],
    ids=["features", "transitions", "sparse"],
)  # fmt: skip
def test_files(capsys, tmp_path, arrays):
    path = tmp_path / "model.npz"
    np.savez_compressed(path, **arrays, gamma=[0.8], start=2)
    model = checked(capsys, path)
    assert_allclose(model["optimal_values"], optimal_value(KERNEL, REWARDS, 0.8), rtol=1e-7)
    assert (model["states"], model["actions"], model["traps"]) == (4, 3, [])
    assert model["start_value"] == model["optimal_values"][2]
    assert_allclose(checked(capsys, path, "--gamma", 0.9)["optimal_values"], VALUE, rtol=1e-7)


@pytest.mark.usefixtures("brief_sweeps")
@pytest.mark.long
def test_running_a_file_and_changing_it(capsys, tmp_path):
    path = tmp_path / "model.npz"
    arguments = (path, "--seeds", 2, "--rounds", 100, "--gap=policy", "--out", tmp_path / "results")
    np.savez(path, features=FEATURES, theta=THETA, rewards=100 * REWARDS)
    assert main(["run", *map(str, arguments)]) == 0
    assert "norm_bound=1" in capsys.readouterr().err
    np.savez_compressed(path, rewards=100 * REWARDS, features=FEATURES, theta=THETA)
    (line,) = run_json(capsys, *arguments)
    assert_allclose(line["epsilons"][0], np.ptp(REWARDS))
    np.savez(path, features=FEATURES, theta=THETA[::-1], rewards=100 * REWARDS)
    assert "model.npz has changed" in refusal(capsys, "run", *arguments)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda p: None, "No such file"),
        (lambda p: p.write_text("1,2,3"), "not a zip"),
        (lambda p: np.savez(p, transitions=np.array([{}]), rewards=REWARDS), "pickle"),
        (lambda p: np.savez(p, transitions=KERNEL, reward=REWARDS), "did you mean 'rewards'"),
        (lambda p: np.savez(p, features=FEATURES, rewards=REWARDS), "this one holds"),
        (lambda p: np.savez(p, transitions=KERNEL, theta=THETA, rewards=REWARDS), "this one holds"),
        (lambda p: np.savez(p, transitions=KERNEL, rewards=REWARDS, gamma=[0.9, 0.8]), "gamma"),
    ],
)
def test_bad_files(capsys, tmp_path, write, cause):
    write(tmp_path / "model.npz")
    assert cause in refusal(capsys, "check", tmp_path / "model.npz")


def on_the_host(key, concentration=0.3):
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    return from_features(FEATURES, rng.dirichlet(np.full(4, concentration)), REWARDS)


@pytest.mark.usefixtures("brief_sweeps")
@pytest.mark.long
def test_a_family_that_computes_on_the_host():
    options = {"seeds": 3, "rounds": 1000, "radius_scale": 0.1, "progress": False}
    data = ucljax.sweep(on_the_host, set={"concentration": [0.3, 2.0]}, epsilon=0.01, **options)
    model_key, key = jax.random.split(jax.random.key(2))
    expected = ucljax.simulate(key, on_the_host(model_key, 2.0), AGENT, 1000, [0.01])
    assert_allclose(data["regret"].sel(concentration=2.0, seed=2), expected.regret)
