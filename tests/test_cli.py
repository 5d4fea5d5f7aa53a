"""The command line."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ucljax
from tests.helpers import output_of, python, refusal, run_json
from ucljax.cli.main import main
from ucljax.sweeps.settling import steady

HARD = ("hard", "--d", 3, "--seeds", 8, "--radius-scale", 0.1)
POLICY = (*HARD, "--gap", "policy")  # which compiles in half the time


def test_json_equals_the_library_on_the_documented_keys(capsys):
    lines = run_json(
        capsys,
        *HARD,
        "--gamma",
        "0.9,0.8",
        "--epsilon",
        "0.1,3,0.3",
        "--first-seed",
        5,
        "--rounds",
        "1e4",
    )

    def run(seed, gamma):
        model_key, key = jax.random.split(jax.random.key(seed))
        mdp = ucljax.envs.hard(model_key, 3, gamma=gamma)
        return ucljax.simulate(key, mdp, ucljax.upac_uclk(0.1), 10_000, [0.1, 3, 0.3])

    for line, gamma in zip(lines, (0.9, 0.8), strict=True):
        runs = jax.vmap(run, (0, None))(np.arange(5, 13), gamma)
        mistakes = np.asarray(runs.mistakes[:, -1])
        assert (line["config"]["gamma"], line["epsilons"]) == (gamma, [0.1, 3, 0.3])
        assert_allclose(line["mean_mistakes"], mistakes.mean(axis=0))
        assert_allclose(line["standard_error"], mistakes.std(axis=0, ddof=1) / np.sqrt(8))
        assert_allclose(line["mean_regret"], runs.regret[:, -1].mean())
        assert_allclose(line["mean_suboptimal"], runs.suboptimal[:, -1].mean())
        assert line["coverage"] == runs.covered[:, -1].mean()
        assert line["settled"] == [False, True, False]
        assert line["unconverged_plans"] == 0
        assert line["rounds_per_second"] > 0
        assert line["compile_seconds"] > 0


def test_settled():
    verdicts = steady(np.array([100.9, 101.1, 0, 1, 5]), np.array([100, 100, 0, 0, np.nan]))
    assert verdicts.tolist() == [True, False, True, False, False]


def table_row(capsys, label, *arguments):
    assert main(["run", *map(str, arguments)]) == 0
    printed = capsys.readouterr()
    return next(line for line in printed.out.splitlines() if label in line), printed.err


def test_the_table_marks_lower_bounds(capsys):
    assert "≥" in table_row(capsys, "ε = 0.1 ", *HARD, "--rounds", 100)[0]
    assert "≥" not in table_row(capsys, "ε = 0.1 ", *HARD, "--rounds", "1e12", "--leap", 0.05)[0]


def test_overflow_is_no_ordinary_result(capsys):
    row, warning = table_row(capsys, "faults", *POLICY, "--levels", 2, "--rounds", 100)
    assert "WARNING" in row
    assert "--levels" in warning


def test_a_nan_is_no_ordinary_result(capsys):
    assert main(["run", *map(str, HARD), "--ridge", "1e-320", "--rounds", "10", "--json"]) == 1
    line = json.loads(capsys.readouterr().out)
    assert line["mean_regret"] is line["mean_mistakes"][0] is None
    assert line["broken_seeds"] == 8


def test_leaping_and_one_seed_are_recorded(capsys):
    (line,) = run_json(capsys, "hard", "--d", 3, "--seeds", 1, "--leap", 0.05, "--rounds", "1e9")
    assert line["config"]["leap"] == 0.05
    assert "0.05" in line["approximation"]
    assert line["standard_error"][0] is None


@pytest.mark.long
def test_float32_runs(capsys):
    single, double = (
        run_json(capsys, *POLICY, "--dtype", t, "--rounds", 100)[0] for t in ("float32", "float64")
    )
    assert_allclose(single["mean_regret"], double["mean_regret"], rtol=0.1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("mixture --gamma 1", "gamma"),
        ("mixture --gamma -0.1", "gamma"),
        ("hard --separation 0.2", "separation"),
        ("hard --d 3,13", "actions"),
        ("mixture --seeds 0", "seeds"),
        ("mixtures", "did you mean 'mixture'"),
        ("mixture --separation 0.01", "separation is not an option of mixture"),
        ("hard --states 3", "states is not an option of hard"),
        ("mixture --states 1e5", "memory"),
        ("mixture --d 1e5", "memory"),
        ("mixture --states 1e6 --actions 1e5 --d 1e5", "memory"),
        ("mixture --rounds 2e14 --leap 0.05", "rounds"),
        ("mixture --dtype float32 --leap 0.05", "--dtype float64"),
        ("mixture --dtype float32 --rounds 1e7", "--dtype float64"),
        ("mixture --dtype float32 --gamma 0.999", "--dtype float64"),
        ("mixture --tol 1e-20", "tol"),
        ("mixture --epsilon 0", "epsilon"),
        ("mixture --agent nobody", "unknown agent"),
        ("mixture --set depth=1", "depth"),
        ("nowhere:family", "cannot import"),
        ("absent.toml", "absent.toml"),
    ],
)
def test_bad_input(capsys, arguments, cause):
    assert cause in refusal(capsys, "run", *arguments.split())


def test_check_refuses_what_cannot_fit(capsys):
    assert "memory" in refusal(capsys, "check", "mixture", "--states", "1e5")


def test_a_quoted_switch_in_a_study_file_is_not_ignored(capsys, tmp_path):
    (tmp_path / "study.toml").write_text('family = "hard"\ndry-run = "true"\n')
    assert "dry_run must be true or false" in refusal(capsys, "run", tmp_path / "study.toml")


def test_dry_run_writes_nothing(capsys, tmp_path):
    (outlook,) = run_json(
        capsys, *HARD, "--gamma", "0.8,0.9", "--rounds", "1e9", "--dry-run", "--out", tmp_path / "r"
    )
    assert (outlook["cells"], outlook["runs"], outlook["programs"]) == (2, 16, 1)
    assert min(outlook[name] for name in ("memory_bytes", "disk_bytes", "seconds")) > 0
    assert not (tmp_path / "r").exists()


def test_a_long_run_says_so_and_stops_on_request():
    process = python("-m", "ucljax", "run", *HARD, "--rounds", "1e12")
    notice = next(line for line in process.stderr if "will take" in line)
    process.terminate()
    assert "--leap" in notice
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 143


def test_help_does_not_load_jax():
    script = """
import contextlib, sys
from ucljax.cli.main import main
with contextlib.suppress(SystemExit):
    main(["run", "--help"])
assert "jax" not in sys.modules
"""
    assert "--radius-scale" in output_of(python("-c", script))


@pytest.mark.long
def test_programs_are_cached_privately(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    output_of(python("-m", "ucljax", "run", *POLICY, "--agent", "mbie-eb", "--rounds", 1))
    assert (tmp_path / "ucljax").stat().st_mode & 0o777 == 0o700
    assert list((tmp_path / "ucljax" / "programs").glob("jit_call*"))
