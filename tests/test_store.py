"""Stores that are opened, extended, interrupted and damaged."""

import csv
import errno
import functools
import json
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import ucljax
from tests.helpers import long, output_of, python, refusal, run_json
from ucljax.cli.main import main
from ucljax.sweeps.running import pools
from ucljax.sweeps.running.job import Job
from ucljax.sweeps.storing.manifest import Manifest
from ucljax.sweeps.storing.store import Store

sweep = functools.partial(ucljax.sweep, "hard", d=3, seeds=8, rounds=1000, progress=False)
HARD = ("hard", "--d", 3, "--seeds", 8, "--rounds", 1000)
SAMPLE = Path(__file__).parent / "data" / "format-1"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results"


@pytest.fixture
def played(monkeypatch):
    """The rounds that each stored slice played."""
    rounds, write = [], Job.run

    def counted(job, *arguments):
        write(job, *arguments)
        rounds.append(sum(timing.rounds for timing in job.timings.values()))

    monkeypatch.setattr(Job, "run", counted)
    return rounds


def parts(out):
    return sorted(out.glob("parts/*/*.npz"))


def contents(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_xarray_opens_it_alone(out):
    data = sweep(out=out, gamma=[0.8, 0.9], centred=True)
    with xr.open_dataset(out / "results.nc") as alone:
        xr.testing.assert_identical(alone, data)
    xr.testing.assert_identical(ucljax.load(out / "results.nc"), data)
    xr.testing.assert_equal(data, sweep(gamma=[0.8, 0.9]))
    assert (data.attrs["format_version"], data.attrs["device"]) == (2, "cpu")
    assert data.attrs["ucljax_version"] == ucljax.__version__
    assert json.loads(data.attrs["study"])["settings"]["family"] == "hard"


@pytest.mark.filterwarnings("ignore:.*Missing or damaged")
@pytest.mark.parametrize("without", ["nothing", "results.nc", "parts", "ucljax-store.json"])
@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE.with_name("format-2")], ids=["1", "2"])
def test_the_stored_samples_open_whole(out, sample, without):
    shutil.copytree(sample, out, ignore=shutil.ignore_patterns(without))
    data = ucljax.load(out)
    assert dict(data.sizes) == {"gamma": 2, "seed": 2, "round": 15, "epsilon": 2, "level": 40}
    with xr.open_dataset(sample / "results.nc") as stored:
        xr.testing.assert_equal(data, stored)
    assert data["mistakes"].isel(round=-1, epsilon=0).values.tolist() == [[24, 30], [100, 83]]


def test_a_stopped_extension_of_format_1_hides_nothing(out, monkeypatch):
    shutil.copytree(SAMPLE, out)
    monkeypatch.setattr(Job, "prepare", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        sweep(out=out, gamma=[0.8, 0.9], seeds=3, epsilon=[0.1, 1], radius_scale=0.1)
    data = ucljax.load(out)
    assert data.attrs["format_version"] == 2
    with xr.open_dataset(SAMPLE / "results.nc") as stored:
        xr.testing.assert_equal(data.sel(round=stored["round"], seed=stored["seed"]), stored)


def test_two_cells_of_format_1_in_one_place_both_show(out):
    sweep(out=out, seeds=1)
    sweep(out=out, seeds=1, rounds=50, ridge=2)
    manifest = json.loads((out / "ucljax-store.json").read_text()) | {"format_version": 1}
    manifest["cells"][1]["options"]["ridge"] = 1  # beside 1.0
    store = Store(out)
    for cell, entry in zip(
        manifest["cells"], Manifest.parse(json.dumps(manifest)).cells, strict=True
    ):
        store.write_part(entry.name, range(1), store.read_part(cell["name"], range(1)))
    (out / "ucljax-store.json").write_text(json.dumps(manifest))
    (out / "results.nc").unlink()
    data = ucljax.load(out)
    assert data["regret"].sel(round=[50, 1000]).notnull().all()
    assert ucljax.report.statistics(data)["cells"][0]["rounds"] == 1000


def test_a_lost_part_is_named_by_export_and_report(out, capsys):
    sweep(out=out)
    (out / "results.nc").unlink()
    parts(out)[3].unlink()
    assert main(["export", str(out), str(out / "last.csv"), "--last"]) == 0
    assert "3-4.npz (some of its results are lost)" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="3-4.npz"):
        assert "3-4.npz" in ucljax.report.statistics(ucljax.load(out))["warnings"][0]


def test_the_stored_sample_extends_like_a_new_run(out):
    shutil.copytree(SAMPLE, out)
    options = {"gamma": [0.8, 0.9], "seeds": 2, "epsilon": [0.1, 1], "radius_scale": 0.1}
    with pytest.warns(UserWarning, match="replayed whole"):
        xr.testing.assert_equal(sweep(out=out, **options), sweep(gap="policy", **options))
    with xr.open_dataset(SAMPLE / "results.nc") as stored:
        kept = ucljax.load(out).sel(round=stored["round"])
        xr.testing.assert_equal(kept["mistakes"], stored["mistakes"])


def rewrite_parts(out, change):
    store = Store(out)
    for path in parts(out):
        place = path.parent.name, range(*map(int, path.stem.split("-")))
        part = store.read_part(*place, carries=True)
        change(part)
        store.write_part(*place, part)


def from_another_version(part):
    part.version = 1
    for totals in part.measured.values():
        totals["regret"] = totals["regret"] + 1


@pytest.mark.parametrize("leap", [0, long(0.05)])
@pytest.mark.parametrize(
    "change",
    [
        from_another_version,
        lambda part: part.carry.pop("gaps"),
        lambda part: part.carry.pop("round"),
        lambda part: part.carry.update(policy=part.carry["policy"][:, :1]),
    ],
    ids=["version", "missing array", "missing round", "shape"],
)
def test_a_carry_that_does_not_fit_is_replayed_whole(out, capsys, change, leap):
    options = {"leap": leap, "radius_scale": 0.01}
    short = sweep(out=out, rounds=2000, **options)
    rewrite_parts(out, change)
    arguments = [*HARD, "--rounds", 5000, "--leap", leap, "--radius-scale", 0.01, "--out", out]
    assert main(["run", *map(str, arguments)]) == 0
    assert capsys.readouterr().err.count("replayed whole") == 1
    xr.testing.assert_equal(sweep(out=out, rounds=5000, **options), sweep(rounds=5000, **options))
    off_ladder = {"round": 2000}
    xr.testing.assert_equal(
        sweep(out=out, rounds=2000, **options).sel(off_ladder)["regret"],
        short.sel(off_ladder)["regret"],
    )
    assert not list(out.rglob("*.replay"))


def test_a_stopped_replay_leaves_the_stored_results_and_goes_on(out, monkeypatch, played):
    sweep(out=out)
    rewrite_parts(out, from_another_version)
    before, play = ucljax.load(out)["regret"], pools.LocalPool.play

    def stopping(pool, worker, chunk, part, watch, keep):
        if 100 in part.measured and part.version != 1:
            raise KeyboardInterrupt
        return play(pool, worker, chunk, part, watch, keep)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="replayed whole"):
        patch.setattr(pools, "SLICE_SECONDS", 0)
        patch.setattr(pools.LocalPool, "play", stopping)
        with pytest.raises(KeyboardInterrupt):
            sweep(out=out, rounds=2000)
    xr.testing.assert_equal(ucljax.load(out)["regret"].sel(round=before["round"]), before)
    with pytest.warns(UserWarning, match="replayed whole"):
        resumed = sweep(out=out, rounds=2000)
    assert played[-1] < 8 * 2000
    xr.testing.assert_equal(resumed, sweep(rounds=2000))


def test_a_replay_on_other_models_is_refused(out):
    def other_models(part):
        part.version = 1
        part.measured[1]["smallest_gap"] = part.measured[1]["smallest_gap"] * 2

    sweep(out=out, seeds=1)
    rewrite_parts(out, other_models)
    before = [path.read_bytes() for path in parts(out)]
    with pytest.warns(UserWarning, match="replayed"), pytest.raises(ValueError, match="models"):
        sweep(out=out, rounds=2000, seeds=1)
    assert [path.read_bytes() for path in parts(out)] == before
    assert not list(out.rglob("*.replay"))


@pytest.mark.parametrize(
    ("more", "extra_rounds"),
    [
        ({}, 0),
        ({"seeds": 11}, 3000),
        ({"first_seed": 6}, 6000),
        ({"gamma": [0.9, 0.8]}, 8000),
        ({"rounds": 2500}, 12_000),
        ({"rounds": 100, "seeds": 3}, 0),
        ({"rounds": 500}, 4000),
    ],
    ids=str,
)
def test_extending_redoes_nothing_and_loses_nothing(out, played, more, extra_rounds):
    before = sweep(out=out)
    extended = sweep(out=out, **more)
    assert sum(played) == 8000 + extra_rounds
    xr.testing.assert_equal(extended, sweep(**more))
    xr.testing.assert_equal(sweep(out=out), before)


@pytest.mark.parametrize("leap", [0, 0.05])
@pytest.mark.parametrize("carries", [True, False])
def test_lengthening_from_off_the_ladder_is_exact(out, leap, carries):
    options = {"leap": leap, "radius_scale": 0.01}
    sweep(out=out, rounds=20_000, carries=carries, **options)
    assert any("carry.round" in np.load(path) for path in parts(out)) == carries
    sweep(out=out, rounds=50_000, **options)
    expected = sweep(rounds=50_000, **options)
    xr.testing.assert_equal(ucljax.load(out).drop_sel(round=20_000), expected)


@pytest.mark.parametrize("leap", [0, 1])
def test_storing_after_every_call_changes_nothing(out, monkeypatch, leap):
    options = {"leap": leap, "radius_scale": 0.01, "seeds": 1, "rounds": 30}
    expected = sweep(**options)
    monkeypatch.setattr(pools, "SLICE_SECONDS", 0)
    xr.testing.assert_equal(sweep(out=out, **options), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--epsilon 0.5", "epsilon"),
        ("--dtype float32", "dtype"),
        ("--tol 1e-6", "tol"),
        ("--instance 1", "instance"),
    ],
)
def test_conflicts_are_named_and_change_nothing(out, capsys, options, cause):
    sweep(out=out)
    before = contents(out)
    assert cause in refusal(capsys, "run", *HARD, "--out", out, *options.split())
    assert "family" in refusal(capsys, "run", "mixture", "--out", out)
    assert contents(out) == before


def test_other_files_are_never_overwritten(out, capsys):
    out.mkdir()
    (out / "results.nc").write_text("mine")
    assert "left alone" in refusal(capsys, "run", *HARD, "--out", out)
    assert "is a file" in refusal(capsys, "run", *HARD, "--out", out / "results.nc")
    assert contents(out) == {out / "results.nc": b"mine"}


def test_a_dataset_without_its_parts_loses_nothing(out):
    before = sweep(out=out)
    shutil.rmtree(out / "parts")
    sweep(out=out, gamma=0.5)
    with pytest.warns(UserWarning, match="0-1.npz .results.nc has its results"):
        xr.testing.assert_equal(ucljax.load(out).sel(gamma=0.9), before)


def test_a_newer_format_is_refused(out):
    shutil.copytree(SAMPLE, out)
    (out / "ucljax-store.json").write_text('{"format_version": 3}')
    with pytest.raises(ValueError, match="upgrade"):
        ucljax.load(out)


def test_damaged_files_are_found_and_redone(out, played, recwarn):
    expected, paths = sweep(out=out), parts(out)
    paths[0].write_bytes(b"")
    paths[1].write_bytes(paths[1].read_bytes()[:-50])
    paths[2].write_bytes(paths[3].read_bytes())
    data = paths[4].read_bytes()
    spot = data.index(b"run.mistakes") + 90
    paths[4].write_bytes(data[:spot] + bytes([data[spot] ^ 255]) + data[spot + 1 :])
    (out / "ucljax-store.json").write_text("{")
    xr.testing.assert_equal(sweep(out=out), expected)
    assert played == [8000, 4000]
    assert sum("is damaged" in str(warning.message) for warning in recwarn) == 4
    (out / "results.nc").write_bytes(b"junk")
    xr.testing.assert_equal(ucljax.load(out), expected)


def test_no_flipped_byte_is_read_as_a_result(out):
    sweep(out=out, seeds=1, rounds=2)
    store, (path,) = Store(out), parts(out)
    whole, data = store.read_part(path.parent.name, range(1), carries=True), path.read_bytes()
    for spot in range(0, len(data), 37):
        path.write_bytes(data[:spot] + bytes([data[spot] ^ 255]) + data[spot + 1 :])
        part = store.read_part(path.parent.name, range(1), carries=True)
        np.testing.assert_equal(part.measured or whole.measured, whole.measured)
        np.testing.assert_equal(part.carry or whole.carry, whole.carry)


def test_shards_are_disjoint_and_missing_runs_are_not_zeros(out, capsys, played):
    (line,) = run_json(capsys, *HARD, "--out", out, "--shard", "1/3")
    partial = ucljax.load(out)["mistakes"].isel(round=-1)
    assert partial.notnull().all("epsilon").values.tolist() == [s % 3 == 1 for s in range(8)]
    assert line["finished_seeds"] == 3
    assert_allclose(line["mean_mistakes"], partial.mean("seed"))
    for shard in ("2/3", "3/3"):
        run_json(capsys, *HARD, "--out", out, "--shard", shard)
    assert sum(played) == 8000
    xr.testing.assert_equal(ucljax.load(out), sweep())


def test_a_full_disk_loses_nothing(out, capsys, monkeypatch):
    before = sweep(out=out)

    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with monkeypatch.context() as patch:
        patch.setattr(np, "save", full)
        assert main(["run", *map(str, HARD), "--rounds", "2000", "--out", str(out)]) == 1
    assert "No space left" in capsys.readouterr().err
    assert not list(out.rglob("*.partial"))
    kept = ucljax.load(out).sel(round=before["round"])
    xr.testing.assert_equal(kept["mistakes"], before["mistakes"])
    xr.testing.assert_equal(sweep(out=out, rounds=2000), sweep(rounds=2000))


LONG = {"seeds": 2, "rounds": 4_000_000}


@functools.cache
def uninterrupted():
    return sweep(**LONG)


def start_long(out):
    script = "import signal, sys; from ucljax.cli.main import main\n"
    script += "from ucljax.sweeps.running import pools\n"
    # A shell starts its background jobs with SIGINT ignored.
    script += "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    script += "pools.SLICE_SECONDS = 0.2; sys.exit(main())"
    return python(
        "-c", script, "run", "hard", "--d", 3, "--seeds", 2, "--rounds", "4e6", "--out", out
    )


@pytest.mark.parametrize("number", [signal.SIGINT, long(signal.SIGTERM), signal.SIGKILL])
def test_a_run_stopped_midway_goes_on_exactly(out, played, number):
    process = start_long(out)
    while not parts(out) and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(number)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == (-9 if number == signal.SIGKILL else 128 + number)

    regret = ucljax.load(out)["regret"]
    assert regret[:, 0].notnull().any()
    assert regret[:, -1].isnull().all()
    resumed = sweep(out=out, **LONG)
    assert 0 < played[0] < 8_000_000
    xr.testing.assert_equal(resumed, uninterrupted())


def test_the_same_command_twice_at_once(out):
    for process in [start_long(out), start_long(out)]:
        assert "regret" in output_of(process)
    xr.testing.assert_equal(ucljax.load(out), uninterrupted())


def labelled(label="plain"):
    return ucljax.upac_uclk()


def test_csv_is_tidy_and_keeps_text_as_text(out, tmp_path):
    sweep(out=out, agent=labelled, set={"label": ["=1+1"]}, epsilon=[0.1, 1], rounds=3)
    sweep(out=out, agent=labelled, set={"label": ["b"]}, epsilon=[0.1, 1], rounds=3, seeds=2)
    assert main(["export", str(out), str(tmp_path / "all.csv")]) == 0
    with (tmp_path / "all.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == (8 + 2) * 3 * 2
    assert {row["label"] for row in rows} == {"'=1+1", "b"}
    row = rows[-2]
    run = ucljax.load(out).sel(label="b", seed=1, round=3, epsilon=0.1)
    assert (row["family"], row["seed"], row["round"], row["epsilon"]) == ("hard", "1", "3", "0.1")
    assert (int(row["mistakes"]), float(row["regret"])) == (run["mistakes"], run["regret"])
