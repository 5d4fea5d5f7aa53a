"""What a sweep costs beside its simulation: storing, padding, memory, loading and Ray."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import joblib
import numpy as np

import ucljax
from benchmarks.common import header, product, row


def command(*arguments):
    """The seconds, peak bytes and JSON lines of `ucljax run` in a process of its own."""
    began = time.perf_counter()
    call = [sys.executable, "-m", "ucljax", "run", *map(str, arguments), "--json"]
    with subprocess.Popen(call, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        lines = [json.loads(line) for line in process.stdout]
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - began, usage.ru_maxrss * 1024, lines


def seconds_of(lines):
    return sum(c["config"]["seeds"] * c["config"]["rounds"] / c["rounds_per_second"] for c in lines)


def overhead(folder):
    seeds, agent = 4096, ucljax.upac_uclk(0.1)
    batch = jax.jit(jax.vmap(lambda key: ucljax.simulate(key, ucljax.envs.mixture(key), agent)))

    def bare(first):
        with jax.enable_x64(True):
            return jax.block_until_ready(batch(jax.vmap(jax.random.key)(np.arange(64) + first)))

    bare(0)
    began = time.perf_counter()
    with ThreadPoolExecutor(joblib.cpu_count()) as threads:
        list(threads.map(bare, range(0, seeds, 64)))
    kernel = time.perf_counter() - began

    options = ("mixture", "--radius-scale", 0.1, "--seeds", seeds)
    command(*options, "--rounds", 1)
    start_up = command(*options, "--dry-run")[0]
    whole = command(*options, "--out", folder / "overhead")[0]
    row("start-up with cached programs (a dry run)", f"{start_up:.1f} s")
    row("4,096 seeds: bare `vmap(simulate)` on all cores", f"{kernel:.1f} s")
    row("the same through `ucljax run --out`, after start-up", f"{whole - start_up:.1f} s")


def padding(folder):
    options, sample = {"seeds": 128, "rounds": 2000, "radius_scale": 0.1}, range(2, 33, 5)
    padded = [c for c in product("mixture", d="2..32", **options) if c["config"]["d"] in sample]
    ratio = seconds_of(padded) / seconds_of(product("mixture", d=sample, **options))
    row("every fifth d of `--d 2..32`: time padded over time unpadded", f"{ratio:.2f}")


def memory(folder):
    for seeds in (10_000, 100_000):
        options = ("mixture", "--rounds", 100, "--seeds", seeds)
        command(*options, "--dry-run")
        peak = command(*options, "--out", folder / str(seeds))[1]
        row(f"peak memory, {seeds:,} seeds of 100 rounds", f"{peak / 1e6:.0f} MB")
    began = time.perf_counter()
    ucljax.load(folder / "100000").load()
    row("loading those 100,000 runs into memory", f"{time.perf_counter() - began:.1f} s")


def cluster(folder):
    import ray

    options = {"seeds": 4096, "radius_scale": 0.1}
    local = product("mixture", **options)[0]["rounds_per_second"]
    ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    remote = product("mixture", ray="auto", **options)[0]["rounds_per_second"]
    ray.shutdown()
    row("two Ray workers, over the local rate", f"{remote / local:.2f}")


def main():
    parts = {part.__name__: part for part in (overhead, padding, memory, cluster)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or parts
    header("measure", "result")
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
