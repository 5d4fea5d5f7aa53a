"""N_ε by default: the estimate, its error bars, and what is shown of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.helpers import KEY, keys, run_json
from ucljax.cli.main import main
from ucljax.envs import hard
from ucljax.sweeps.running import layout
from ucljax.sweeps.summary import reduced

EPSILONS = [0.01, 0.1]
ARGUMENTS = ["hard", "--d=3", "--radius-scale=0.1", "--seeds=32", "--epsilon=0.01,0.1"]


def sweep(**options):
    given = {"d": 3, "radius_scale": 0.1, "seeds": 32, "epsilon": EPSILONS} | options
    return ucljax.sweep("hard", progress=False, **given)


def summary(data):
    return reduced({name: data[name].values for name in data.variables}, {}, None)


def intervals_that_cover(data, truth, seeds):
    """The share of disjoint groups of seeds whose 95% interval holds the truth, by ε."""
    groups = (data.isel(seed=slice(i, i + seeds)) for i in range(0, data.sizes["seed"], seeds))
    means = [summary(group).curves["n_epsilon"].at(-1) for group in groups]
    return np.mean([(mean.low <= truth) & (truth <= mean.high) for mean in means], axis=0)


@functools.partial(jax.jit, static_argnums=1)
def by_definition(key, rounds):
    """Whether Δ_t > ε at a uniform round t, times the rounds: no strata, weights or correction."""
    model, run, place, forks = jax.random.split(key, 4)
    carry = ucljax.start(run, hard(model, d=3), ucljax.upac_uclk(0.1), EPSILONS)
    carry = ucljax.advance(carry, jax.random.randint(place, (), 0, rounds))
    return rounds * (ucljax.rollout_gap(forks, carry, ucljax.Rollout(16)).gap > jnp.array(EPSILONS))


@pytest.mark.long
@pytest.mark.usefixtures("optimised")
def test_is_the_count_of_the_definition_with_intervals_that_cover():
    counts = np.asarray(jax.vmap(lambda key: by_definition(key, 2000))(keys(4096)))
    data = sweep(seeds=4096, rounds=2000)
    found = summary(data)
    assert_array_equal(data["n_epsilon"][:32], sweep(rounds=2000)["n_epsilon"])  # narrower batches
    mean, error = found.curves["n_epsilon"].value[-1], found.error("n_epsilon")
    assert (abs(mean - counts.mean(0)) < 3.5 * np.hypot(error, counts.std(0) / 64)).all()
    assert (mean > 1.3 * found.average("mistakes")).all()
    assert (intervals_that_cover(data, mean, 64) >= 0.9).all()


@pytest.mark.long
def test_a_thousand_leaping_seeds_resolve_it():
    options = {"radius_scale": 1, "leap": 0.05, "rounds": 10**12}
    data = sweep(seeds=1024, **options)
    found = summary(data)
    mean = found.curves["n_epsilon"].value[-1]
    assert (found.error("n_epsilon") <= 0.05 * mean).all()
    assert (intervals_that_cover(data, mean, 32) >= 0.9).all()
    assert_array_equal(data["mistakes"][:32], sweep(gap="policy", **options)["mistakes"])


@pytest.mark.long
def test_a_leaping_run_has_the_count_of_one_that_plays_every_round():
    # Late in a run the agent switches often, which forks miss if they start from a long epoch.
    options = {"radius_scale": 0.5, "rounds": 2 * 10**5, "gap": "rollout", "rollout_forks": 8}
    with pytest.warns(UserWarning, match="undecided"):
        data = sweep(seeds=96, leap=[0, 0.05], **options).isel(round=-1).mean("seed")
    plain, leaping = data["n_epsilon"].values
    assert plain[0] > 2.5 * data["policy_mistakes"][0, 0]
    assert_allclose(leaping, plain, rtol=0.08)


def test_probes_leave_the_run_alone_and_a_store_extends(tmp_path):
    data, plain = sweep(rounds=2000), sweep(rounds=2000, gap="policy")
    assert "n_epsilon" not in plain
    xr.testing.assert_equal(data[list(plain)], plain)
    sweep(rounds=100, out=tmp_path)
    sweep(rounds=700, out=tmp_path, gap="policy")  # stored runs go on as they began
    xr.testing.assert_equal(sweep(rounds=2000, out=tmp_path), data)


def test_runs_stored_without_probes_stay_as_they_are(tmp_path, capsys):
    (before,) = run_json(capsys, *ARGUMENTS, "--rounds=100", "--gap=policy", "--out", tmp_path)
    (again,) = run_json(capsys, *ARGUMENTS, "--rounds=100", "--out", tmp_path)
    assert again["mean_n_epsilon"] is None
    assert again["mean_mistakes"] == before["mean_mistakes"]
    (more,) = run_json(capsys, *ARGUMENTS, "--rounds=100", "--seeds=64", "--out", tmp_path)
    assert more["probed_seeds"] == 32
    assert "32 seeds were stored without probes" in more["warnings"][0]
    data = ucljax.load(tmp_path).isel(round=-1)
    assert data["n_epsilon"][:32].isnull().all()
    assert_allclose(more["mean_n_epsilon"], data["n_epsilon"][32:].mean("seed").clip(0, 100))
    assert ucljax.report.statistics(ucljax.load(tmp_path))["names"]["mistakes"] == "policy count"


def test_a_short_run_that_is_slow_to_copy_says_that_it_has_no_probes(monkeypatch, capsys):
    monkeypatch.setattr(layout, "_SMALL_MODEL", 0)
    monkeypatch.setattr(layout, "LARGE_CARRY", 0)
    (line,) = run_json(capsys, *ARGUMENTS, "--rounds=100")
    assert line["mean_n_epsilon"] is None
    assert "too short, for their size" in line["warnings"][0]


def test_a_quantile_is_never_mostly_noise(capsys):
    (line,) = run_json(capsys, *ARGUMENTS, "--rounds=2000", "--seeds=40")
    data = sweep(rounds=2000, seeds=40).isel(round=-1)
    exact = np.quantile(data["mistakes"], 0.95, axis=0, method="inverted_cdf")
    assert line["quantile_mistakes"] == exact.tolist()
    assert line["quantile_is_scaled"] == [True, True]
    ratio = np.divide(line["mean_n_epsilon"], line["mean_mistakes"])
    assert_allclose(line["quantile_n_epsilon"], np.minimum(ratio * exact, 2000))


def test_the_table_names_each_count_and_gives_a_range_for_few_probes(capsys):
    assert main(["run", *ARGUMENTS, "--rounds=2000", "--seeds=4"]) == 0
    lines = capsys.readouterr().out.splitlines()
    names = [line.split("  ")[0].strip() for line in lines]
    theorem, policy = (lines[names.index(name) + 1] for name in ("N_ε", "policy count"))
    assert " to " in theorem
    assert "±" not in theorem
    assert "≥" in policy
    assert "±" in policy
    assert lines[-1].startswith("ucljax run hard --d 3 ")
    assert lines[-1].endswith("--rounds auto")
    assert main(["run", *ARGUMENTS, "--rounds=2000", "--gap=policy"]) == 0
    assert "N_ε" not in capsys.readouterr().out


def test_the_table_shows_the_summarys_interval_of_an_unresolved_quantile(capsys, monkeypatch):
    monkeypatch.setattr("ucljax.sweeps.summary._RESOLVED_SHARE", 0)
    assert main(["run", *ARGUMENTS, "--rounds=2000", "--seeds=128"]) == 0
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    shown = lines[lines.index("its 95% quantile") + 2].partition("≥")[2].replace(",", "")
    tail = summary(sweep(rounds=2000, seeds=128)).quantile("n_epsilon").at(1)
    assert_allclose([float(end) for end in shown.split("to")], tail[1:3], rtol=0.05)


def test_probing_keeps_to_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        run = jax.eval_shape(
            lambda: ucljax.simulate(KEY, hard(KEY, d=2), ucljax.upac_uclk(), 9, [1], 0.1, "theorem")
        )
    assert run.n_epsilon.dtype == float
