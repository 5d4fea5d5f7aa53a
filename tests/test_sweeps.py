"""Grids, and the user's own families and agents."""

import functools
import itertools
import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.helpers import output_of, python, refusal, run_json, small
from ucljax.simulation.ladder import checkpoints
from ucljax.sweeps.describing.fingerprints import fingerprint
from ucljax.sweeps.describing.study import Study
from ucljax.sweeps.running import chunks
from ucljax.sweeps.running.chunks import Chunk
from ucljax.sweeps.running.job import open_job
from ucljax.sweeps.running.layout import fitted
from ucljax.sweeps.running.timing import Trial, seconds_per_seed

sweep = functools.partial(ucljax.sweep, seeds=8, rounds=100, progress=False)
SMALL = {"states": 3, "actions": 2, "d": 2, "gap": "policy"}


def test_dimensions_and_labels():
    with jax.enable_x64(False):
        data = sweep("hard", d=3, gamma=[0.9, 0.8], radius_scale=[0.1, 1], first_seed=3)
    assert data["mistakes"].dims == ("gamma", "radius_scale", "seed", "round", "epsilon")
    assert data["seed"].values.tolist() == list(range(3, 11))
    assert (data["d"], data["leap"], data["agent"]) == (3, 0, "upac-uclk")
    alone = sweep("hard", d=3, gamma=0.9, radius_scale=0.1, first_seed=3)
    xr.testing.assert_equal(data.sel(gamma=0.9, radius_scale=0.1), alone)


def test_listed_cells(tmp_path):
    (tmp_path / "s.toml").write_text(
        'family = "hard"\nd = 3\n'
        "[[cell]]\ngamma = 0.8\nseparation = 0.1\n[[cell]]\nridge = [1, 2]\n"
    )
    data = sweep(tmp_path / "s.toml")
    assert data["regret"].dims == ("cell", "seed", "round")
    assert data["gamma"].values.tolist() == [0.8, 0.9, 0.9]
    assert_array_equal(data["separation"], [0.1, np.nan, np.nan])
    assert_array_equal(data["regret"][2], sweep("hard", d=3, ridge=2)["regret"])


def test_many_d_share_few_programs():
    study = Study.parse({"family": "mixture", "d": "2..32", "radius_scale": "0.1,1"})
    with open_job(study, dry=True) as job:
        assert len(job.programs()) == 8
        assert all(0 <= cell.pad_to - cell.options["d"] < 4 for cell in job.cells)


def test_few_epsilons_share_the_defaults_program():
    def programs(**options):
        with open_job(Study.parse({"family": "hard", "d": 3, **options}), dry=True) as job:
            return job.programs().keys()

    assert programs(epsilon=[0.1, 1]) == programs() != programs(epsilon=list(range(1, 20)))


@pytest.mark.usefixtures("brief_sweeps")
@pytest.mark.long
def test_padded_cells_equal_unpadded_ones(monkeypatch):
    monkeypatch.setattr("ucljax.sweeps.describing.cells._BUCKETS", 1)
    options = {"states": 3, "actions": 2, "radius_scale": 0.05, "rounds": 1000, "gap": "policy"}
    padded, alone = sweep("mixture", d=[2, 5], **options).sel(d=2), sweep("mixture", d=2, **options)
    assert_array_equal(padded["mistakes"], alone["mistakes"])
    assert_allclose(padded["regret"], alone["regret"], rtol=1e-12)


@pytest.mark.long
def test_results_do_not_depend_on_the_width_of_chunks(monkeypatch):
    options = SMALL | {"radius_scale": 0.05, "rounds": 1000}
    wide = sweep("mixture", seeds=130, **options)
    monkeypatch.setattr("ucljax.sweeps.running.layout.fitted", fitted)  # without idle lanes
    xr.testing.assert_equal(wide.sel(seed=slice(0, 7)), sweep("mixture", **options))


@pytest.mark.long
@pytest.mark.parametrize("setting", [("_WINDOW", 1), ("_SLACK", 0)], ids=["singly", "voided"])
def test_results_do_not_depend_on_how_checkpoints_share_calls(monkeypatch, setting):
    calls, step = [], chunks._step

    def counted(carry, ladder, steps, sweeps):
        calls.append(steps.max())
        return step(carry, ladder, steps, sweeps)

    monkeypatch.setattr(chunks, "_step", counted)
    monkeypatch.setattr(chunks, "_CALL_SECONDS", 10.0)
    options = SMALL | {"radius_scale": 0.001, "rounds": 900}
    shared = sweep("mixture", **options)
    assert max(calls) > 1
    assert 0 < shared["covered"].mean() < 1
    monkeypatch.setattr(chunks, *setting)
    xr.testing.assert_equal(shared, sweep("mixture", **options))


def test_instance_fixes_the_model_and_not_the_trajectory():
    options = SMALL | {"radius_scale": 0.05}
    fixed, own = sweep("mixture", instance=5, **options), sweep("mixture", **options)
    assert (fixed["smallest_gap"] == own["smallest_gap"].sel(seed=5)).all()
    assert len(np.unique(fixed["sweeps"][:, -1])) > 1


OWN = """
import ucljax

STRETCH = {stretch}

def family(key, gamma=0.9, width=0.05):
    return ucljax.envs.hard(key, 3, STRETCH * width, gamma)

def agent(caution=1.0):
    return ucljax.upac_uclk({factor} * caution)
"""


@pytest.mark.long
def test_own_family_and_agent_and_their_changes(tmp_path):
    def run(stretch, factor):
        (tmp_path / "mine.py").write_text(OWN.format(stretch=stretch, factor=factor))
        arguments = "mine:family --agent upac-uclk,mine:agent --set width=0.025 --set caution=2"
        options = "--seeds 8 --rounds 100 --out results --json"
        return python("-B", "-m", "ucljax", "run", *f"{arguments} {options}".split(), cwd=tmp_path)

    built_in, own = map(json.loads, output_of(run(2, 0.5)).splitlines())
    expected = sweep("hard", d=3, separation=0.05)["regret"][:, -1].mean()
    assert_allclose([built_in["mean_regret"], own["mean_regret"]], expected)
    for changed, name in [((3, 0.5), "mine:family"), ((2, 0.25), "mine:agent")]:
        process = run(*changed)
        assert f"{name} has changed" in process.communicate()[1]
        assert process.returncode == 2


def test_fingerprints_follow_closures_helpers_and_classes():
    def make(scale, table):
        class Holder:
            @property
            def value(self):
                return table

        def helper():
            return scale * Holder().value

        return lambda key: helper()

    prints = [fingerprint(make(*given)) for given in [(1, np.zeros(5000))] * 2]
    assert prints[0] == prints[1]
    prints += [
        fingerprint(make(2, np.zeros(5000))),
        fingerprint(make(1, np.eye(1, 5000, 2500)[0])),
        fingerprint(functools.partial(make(1, np.zeros(5000)), 1)),
    ]
    assert len(set(prints)) == 4


def test_reading_annotations_leaves_a_fingerprint_alone():
    class Settings:
        scale: float = 1.0

    before = fingerprint(Settings)
    assert Settings.__annotations__ == {"scale": float}
    assert fingerprint(Settings) == before


def needy(key, size):
    return size


def test_bad_own_functions(capsys):
    assert "needs a value for 'size'" in refusal(capsys, "run", f"{__name__}:needy")
    assert "not a ucljax.MDP" in refusal(capsys, "run", f"{__name__}:needy", "--set", "size=1")


@pytest.mark.long
def test_all_devices_are_used_and_agree(capsys, monkeypatch):
    arguments = [
        "hard",
        "--d",
        "3",
        "--seeds=16",
        "--rounds=1000",
        "--agent=mbie-eb",
        "--gap=policy",
    ]
    script = f"""
import jax
from ucljax.cli.main import main
from ucljax.sweeps.running import chunks
used, step = set(), chunks._step
def spy(*arguments):
    result = step(*arguments)
    if arguments[1].max() == 1000:
        used.update(result[0].round.devices())
    return result
chunks._step = spy
main(["run", *{arguments}, "--json"])
assert used == set(jax.devices()) and len(used) == 3, used
"""
    (expected,) = run_json(capsys, *arguments)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "3")
    line = json.loads(output_of(python("-c", script)))
    assert line["mean_regret"] == expected["mean_regret"]


def test_faults_reach_python_callers_as_warnings():
    with pytest.warns(UserWarning, match="overflowed"):
        assert not sweep("hard", d=3, levels=2, gap="policy")["ok"][:, -1].any()


@pytest.mark.parametrize("call_cost", [0.001, 0.02])
def test_the_forecast_sees_past_the_fixed_cost_of_a_call(call_cost):
    now, played = 0.0, 0
    trial = Trial(
        Chunk(SimpleNamespace(fixed_probes=False, leap=0), (range(100),), 100, rounds=10**9),
        lambda: now,
    )
    for reached in checkpoints(10**9):  # at 1 µs a round and seed
        now, played = now + call_cost + 1e-4 * (reached - played), reached
        if not trial.watch(np.full(100, reached)):
            break
    assert now < 2
    assert 1000 <= trial.seconds_per_seed() < 1500


@pytest.mark.parametrize("knee", [1e3, 1e5, 1e7])
def test_the_forecast_follows_a_few_seeds_to_where_epochs_grow(knee):
    now, cell = 0.0, SimpleNamespace(fixed_probes=False, leap=0.05, outline=small())

    def seconds(rounds):  # of a seed: 20 ns a round, and then a fixed time for each decade
        return 2e-8 * knee * np.log1p(rounds / knee)

    def play(chunk, watch):
        nonlocal now
        now += 0.05
        for before, reached in itertools.pairwise((0, *checkpoints(chunk.rounds))):
            now += 0.003 + len(chunk.seeds) * (seconds(reached) - seconds(before))
            if not watch(np.full(len(chunk.seeds), reached)):
                return

    chunk = Chunk(cell, (range(256),), 256, rounds=10**14)
    true = seconds(1e14) + (0.05 + 0.003 * len(checkpoints(10**14))) / 256
    hasty, patient = (
        seconds_per_seed(chunk, play, lambda _, b=b: b, lambda: now) for b in (False, True)
    )
    assert 0.5 < patient / true < 2
    assert knee < 1e7 or hasty < true / 3
