"""What the parts share: the ways into ucljax, the compiled loop, and timing.

A part is a function of the number of repeats that yields rows. A list in a row holds one value
per repeat.
"""

import json
import subprocess
import sys
import time

import jax
import joblib
import numba
import numpy as np

from benchmarks import compiled_loop
from ucljax.sweeps.describing.study import Study
from ucljax.sweeps.running.job import open_job
from ucljax.sweeps.running.outcome import outcomes
from ucljax.sweeps.running.progress import run_with_progress

CORES = joblib.cpu_count()
SIZES = ("states", "actions", "d")

# A child's peak memory begins at its parent's, so a small process stands between.
_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def seconds(function, *arguments):
    """The time of one call, until its arrays are ready."""
    began = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - began


def timed(repeats, function, *arguments):
    """The seconds of a first call, which compiles, and those of each repeat."""
    first, *rest = (seconds(function, *arguments) for _ in range(1 + repeats))
    return first, rest


def product(family, **options):
    """The lines of `ucljax run --json`, in this process. Warm-up is in `compile_seconds`.

    Here and in `command`, speed is that of the policy count unless a gap is named.
    """
    with open_job(Study.parse({"family": family, "gap": "policy", **options})) as job:
        run_with_progress(job, shown=False)
        return outcomes(job)


def rates(repeats, family, **options):
    """The rounds per second of each repeat of one cell, and the first one's whole line."""
    lines = [product(family, **options)[0] for _ in range(repeats)]
    return [line["rounds_per_second"] for line in lines], lines[0]


def command(*arguments, verb="run", **process):
    """The seconds, peak bytes and JSON lines of a command in a process of its own."""
    began = time.perf_counter()
    policy = ["--gap=policy"] * (verb == "run")
    call = [sys.executable, "-m", "ucljax", verb, *policy, *map(str, arguments), "--json"]
    call = [sys.executable, "-c", _PEAK, *call]
    printed = subprocess.run(call, capture_output=True, check=True, **process)
    *lines, peak = map(json.loads, printed.stdout.splitlines())
    return time.perf_counter() - began, peak * 1024, lines


def loop_rate(
    seeds, rounds, states=8, actions=4, d=8, gamma=0.9, radius_scale=0.1, tol=1e-4, cores=CORES
):
    """The compiled loop's rounds per second, with its default of 16 levels."""
    numba.set_num_threads(min(cores, numba.config.NUMBA_NUM_THREADS))
    arrays = compiled_loop.random_models(seeds, states, actions, d)

    def run(rounds):
        return compiled_loop.run_seeds(*arrays, d, gamma, radius_scale, rounds, 16, tol)

    run(1)
    return seeds * rounds / seconds(run, rounds)


def ratios(ours, theirs):
    """Repeat by repeat."""
    return np.divide(ours, theirs).tolist()


def excess(totals, reference):
    """The paired difference of two results by seed, in percent ± one standard error."""
    change = 100 * (totals - reference) / reference.mean()
    return f"{float(change.mean()):+.1f} ± {float(change.std(ddof=1)) / np.sqrt(len(change)):.1f}"
