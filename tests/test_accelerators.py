"""The programs that a GPU would get, and sweeps on a CPU that passes for one."""

import functools
import re
import runpy
import shutil
import threading
import time

import jax
import jax.numpy as jnp
import pytest
import xarray as xr

import ucljax
from tests.helpers import KEY, drive, keys, python, run_json, small
from ucljax.cli.main import main
from ucljax.envs import gridworld, hard, mixture, riverswim
from ucljax.sweeps.describing.sources import AGENTS
from ucljax.sweeps.describing.study import Study
from ucljax.sweeps.running import chunks, devices, pools
from ucljax.sweeps.running.job import open_job
from ucljax.sweeps.storing.store import Store

SINGLE = jnp.float32


def assert_fit_for_cuda(function):
    """Lower a batch of seeds, and return how many matrix products it has."""
    traced = jax.jit(jax.vmap(function)).trace(keys(64))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search("callback|infeed|outfeed|lapack|xla_cpu", text)
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    return len(products)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "agent", "options"),
    [
        *((mixture, agent(), {}) for agent in AGENTS.values()),
        (hard, ucljax.upac_uclk(), {"leap": 0.05, "gap": "rollout"}),
        (lambda key: gridworld(key, 1000, d=4), ucljax.upac_uclk(), {}),
        (lambda key: riverswim(), ucljax.upac_uclk(planner="row"), {}),
    ],
)
def test_runs_stay_on_the_device(model, agent, options):
    assert_fit_for_cuda(lambda key: ucljax.simulate(key, model(key), agent, **options))


@pytest.mark.parametrize(("d", "planner"), [(200, "closed-form"), (4, "exact")])
def test_float32_products_ask_for_full_precision(d, planner):
    agent = ucljax.upac_uclk(planner=planner, centred=False)
    assert assert_fit_for_cuda(
        lambda key: ucljax.simulate(key, mixture(key, d=d, dtype=SINGLE), agent)
    )


def test_a_callers_own_loop_stays_on_the_device():
    agent, mdp = ucljax.upac_uclk(), mixture(KEY)
    assert_fit_for_cuda(lambda key: drive(mdp, agent, agent.init(key, mdp.task), jnp.zeros(9)))


def test_the_form_follows_the_platform_and_not_the_default_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    carry = jax.eval_shape(lambda: ucljax.start(KEY, small(), ucljax.uclk()))
    traced = jax.jit(ucljax.advance).trace(carry, 10)
    for platform in ("cpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("xla_cpu_small_call" in text) == (platform == "cpu")


sweep = functools.partial(
    ucljax.sweep, "hard", d=2, agent="uclk", seeds=16, gap="policy", progress=False
)


def fake_gpu(monkeypatch, memory=6 * 10**10):
    hardware = devices.Hardware(True, memory, devices.hardware().environment | {"device": "Fake"})
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    monkeypatch.setattr(devices, "hardware", lambda: hardware)


@pytest.fixture
def widths(monkeypatch):
    """Those of the batches that reach the device."""
    seen, step = set(), chunks._step

    def spy(carry, *rest):
        seen.add(len(carry.progress.round))
        return step(carry, *rest)

    monkeypatch.setattr(chunks, "_step", spy)
    return seen


def test_every_shard_gets_its_share_as_one_batch(monkeypatch, tmp_path):
    fake_gpu(monkeypatch)
    seen = []
    for shard in range(16):
        options = {"family": "mixture", "seeds": 65_536, "out": tmp_path, "shard": f"{shard}/16"}
        with open_job(Study.parse(options)) as job:
            (chunk,) = job.pending
        assert chunk.width == len(chunk.seeds) == 4096
        seen += chunk.seeds.tolist()
    assert sorted(seen) == list(range(65_536))


@pytest.mark.long
def test_a_store_begun_on_a_cpu_fills_a_gpu(monkeypatch, tmp_path, widths, capsys):
    expected = sweep(rounds=300)
    sweep(rounds=100, out=tmp_path)
    sweep(rounds=200, out=tmp_path, seeds=3)
    assert len(list(tmp_path.glob("parts/*/*"))) >= 8
    fake_gpu(monkeypatch)
    widths.clear()
    xr.testing.assert_allclose(sweep(rounds=300, out=tmp_path), expected, rtol=1e-9)
    assert widths == {16}

    arguments = ["hard", "--d=2", "--agent=uclk", "--seeds=16", "--rounds=10", "--gap=policy"]
    assert run_json(capsys, *arguments)[0]["device"] == "Fake"
    assert main(["run", *arguments]) == 0
    printed = capsys.readouterr()
    assert "on 1 x Fake" in printed.err
    assert re.search("device +Fake", printed.out)


@pytest.mark.long
def test_a_store_begun_on_a_large_gpu_fits_a_small_one(monkeypatch, tmp_path, widths):
    expected = sweep(rounds=300, seeds=40)
    with monkeypatch.context() as patch:
        patch.setattr("ucljax.sweeps.running.layout.part_width", lambda *_: 64)
        patch.setattr("ucljax.sweeps.running.layout._PART_SEEDS", 16)
        sweep(rounds=100, seeds=40, out=tmp_path)
    study = Study.parse({"family": "hard", "d": 2, "agent": "uclk", "gap": "policy"})
    with open_job(study, dry=True) as job:
        (size,) = job.footprints.values()
    fake_gpu(monkeypatch, memory=2 * 16 * size.memory)
    widths.clear()
    xr.testing.assert_allclose(sweep(rounds=300, seeds=40, out=tmp_path), expected, rtol=1e-9)
    assert widths == {16}
    assert len(list(tmp_path.glob("parts/*/*"))) == 1


MANY = {"family": "mixture", "seeds": 8192, "gap": "policy"}


@pytest.fixture
def card(monkeypatch):
    """The default device of a machine with four cores."""
    monkeypatch.setattr(devices, "current_device", lambda: "card")
    monkeypatch.setattr(devices.joblib, "cpu_count", lambda: 4)
    with jax.default_device(None):
        yield "card"


@pytest.mark.parametrize(
    ("options", "suits"),
    [
        ({}, True),
        ({"rounds": "auto", "leap": 0}, True),
        ({"shard": "0/2", "out": "results"}, True),
        ({"shard": "0/3", "out": "results"}, False),
        ({"seeds": 4095}, False),
        ({"gap": "theorem"}, False),
        ({"rounds": "auto"}, False),
        ({"cell": [{"d": 2}, {"leap": 0.05}]}, False),
        ({"device": "CPU"}, False),
    ],
)
def test_only_many_even_seeds_go_to_a_gpu(card, options, suits):
    chosen = devices.device_for(Study.parse(MANY | options))
    assert chosen == (card if suits else jax.devices("cpu")[0])


def test_a_callers_default_device_is_kept(card):
    with jax.default_device(jax.devices()[0]):
        assert devices.device_for(Study.parse({"family": "hard", "seeds": 1})) == card


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is a GPU")
def test_a_missing_gpu_is_refused_before_anything_is_stored(tmp_path, capsys):
    assert main(["run", "hard", "--device", "gpu", "--out", str(tmp_path / "results")]) == 2
    assert "finds no GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_familys_own_option_may_be_called_device():
    assert Study.parse({"family": "own:family", "set": {"device": 3}}).lists() == {"device": (3,)}


def test_each_gpu_has_one_program_at_a_time(monkeypatch):
    fake_gpu(monkeypatch)
    monkeypatch.setattr(devices, "worker_devices", lambda: ["first", "second"])
    busy, calls = {worker: threading.Lock() for worker in (0, 1)}, []

    def play(pool, worker, chunk, part, watch, keep):
        assert busy[worker].acquire(blocking=False)
        time.sleep(0.02)
        watch(chunk.seeds * 0 + 1)
        calls.append((worker, chunk.rounds))
        busy[worker].release()
        return pools.Slice(part, 0, 0.0)

    monkeypatch.setattr(pools.LocalPool, "play", play)
    with open_job(Study.parse({"family": "hard", "d": "2..5", "rounds": 99}), dry=True) as job:
        job.prepare()
    assert sorted(calls) == [(w, n) for w in (0, 1) for n in [1] * 4 + [99] * 2]


def test_the_device_plays_on_while_a_slice_is_stored(monkeypatch, tmp_path):
    resumed, overlaps, play, write = threading.Event(), [], pools.play, Store.write_part

    def counted(chunk, part, *rest):
        if part.carry is not None:
            resumed.set()
        return play(chunk, part, *rest)

    def slow(*arguments):
        if not overlaps:
            overlaps.append(resumed.wait(timeout=20))
        write(*arguments)

    monkeypatch.setattr(pools, "SLICE_SECONDS", 0)
    monkeypatch.setattr(pools, "play", counted)
    monkeypatch.setattr(Store, "write_part", slow)
    sweep(rounds=30, seeds=1, out=tmp_path)
    assert overlaps == [True]


@pytest.mark.parametrize("listed", ["GPU 0: NVIDIA H100 (UUID: GPU-1)", "No devices found.", None])
def test_the_launcher_installs_cuda_where_there_is_a_card(monkeypatch, tmp_path, request, listed):
    if listed:
        (tmp_path / "nvidia-smi").write_text(f"#!{shutil.which('sh')}\necho '{listed}'\n")
        (tmp_path / "nvidia-smi").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    extras = runpy.run_path(request.config.rootpath / "scripts" / "launch.py")["extras"]
    assert extras("ucljax", h100=False) == ["cuda"] * ("H100" in str(listed))


def test_the_suite_says_when_there_is_no_gpu(monkeypatch, request):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    process = python("-m", "benchmarks", "--device", "gpu", "--check", cwd=request.config.rootpath)
    out, err = process.communicate(timeout=300)
    assert (process.returncode, out) == (2, "")
    assert "finds no GPU, so nothing was run" in err
