"""Sweeps on a real Ray cluster, started on loopback."""

import contextlib
import signal
import threading
import time
from functools import partial

import jax
import psutil
import pytest
import ray
import xarray as xr

import ucljax
from ucljax.sweeps.describing.study import Study
from ucljax.sweeps.running.cluster import task_resources
from ucljax.sweeps.running.job import open_job


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    context = ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    yield context.address_info["address"]
    ray.shutdown()


@pytest.mark.long
def test_a_killed_worker_changes_no_result(cluster, tmp_path):
    options = {"d": 3, "seeds": 8, "rounds": 10**6, "progress": False}
    killed, ended = [], threading.Event()

    def kill_a_busy_worker():
        while not killed and not ended.is_set():
            time.sleep(0.02)
            if list(tmp_path.glob("parts/*/*.npz")):
                for child in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        if not killed and "_play_remotely" in " ".join(child.cmdline()):
                            child.kill()
                            killed.append(child.pid)

    killer = threading.Thread(target=kill_a_busy_worker)
    killer.start()
    try:
        remote = ucljax.sweep("hard", ray=cluster, out=tmp_path, **options)
    finally:
        ended.set()
        killer.join()
    assert killed
    xr.testing.assert_equal(remote, ucljax.sweep("hard", **options))


@pytest.mark.long
def test_a_gpu_that_jax_cannot_use_is_named_and_the_driver_keeps_its_handler(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    local = {"num_cpus": 2, "num_gpus": 1, "include_dashboard": False}
    monkeypatch.setattr(ray, "init", partial(ray.init, **local, _node_ip_address="127.0.0.1"))
    handler = signal.getsignal(signal.SIGTERM)
    with (
        pytest.warns(UserWarning, match=r"ucljax\[cuda\]"),
        open_job(Study.parse({"family": "hard", "d": 3, "ray": "local"})) as job,
    ):
        assert job.pool.name == "Ray, with 2 x cpu"
        assert signal.getsignal(signal.SIGTERM) is handler
        assert jax.config.jax_default_device == jax.devices("cpu")[0]


def test_tasks_ask_for_gpus_where_there_are_some():
    assert task_resources({"CPU": 64.0, "GPU": 4.0}) == ({"num_cpus": 1, "num_gpus": 1}, 4)
    assert task_resources({"CPU": 64.0}) == ({"num_cpus": 1, "num_gpus": 0}, 64)
