"""Timing the product and the compiled loop, and printing the comparison."""

import platform
import statistics
import time

import jax
import joblib
import numba

from benchmarks import compiled_loop
from ucljax.sweeps.progress import run_with_progress
from ucljax.sweeps.runner import open_job
from ucljax.sweeps.study import Study
from ucljax.sweeps.summary import summarise


def product(family, **options):
    """The lines of `ucljax run --json`, with no programs cached from earlier processes."""
    with open_job(Study.parse({"family": family, **options})) as job:
        run_with_progress(job, shown=False)
        return [summarise(job, cell) for cell in job.cells]


def loop_rate(seeds, rounds, states=8, actions=4, d=8, gamma=0.9, radius_scale=0.1, tol=1e-4):
    """The compiled loop's rounds per second on all cores, with its default of 16 levels."""
    arrays = compiled_loop.random_models(seeds, states, actions, d)
    compiled_loop.run_seeds(*arrays, d, gamma, radius_scale, 1, 16, tol)
    began = time.perf_counter()
    compiled_loop.run_seeds(*arrays, d, gamma, radius_scale, rounds, 16, tol)
    return seeds * rounds / (time.perf_counter() - began)


def spread(values, digits=".2f"):
    """The median, and the range of the repeats."""
    return (
        f"{statistics.median(values):{digits}} ({min(values):{digits}} to {max(values):{digits}})"
    )


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*names):
    print(
        f"\n{joblib.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, "
        f"JAX {jax.__version__} on {jax.default_backend()}, Numba {numba.__version__}\n"
    )
    row(*names)
    row(*["---"] * len(names))
