"""This checkout beside the last release, which comes from its git history."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import command, ratios
from benchmarks.rounds import OPTIONS, TARGETS

RELEASE = "8e92571"
ROOT = Path(__file__).parents[1]
CASES = [
    *(
        "mixture "
        + " ".join(f"--{k.replace('_', '-')} {v}" for k, v in zip(OPTIONS, case, strict=True))
        for case in TARGETS
    ),
    "mixture --d 8 --seeds 128 --rounds 1e7 --leap 0.05",
    "mixture --d 4 --seeds 64 --rounds 1e12 --leap 0.05",
    "hard --d 3 --seeds 512 --rounds 1e12 --leap 0.05",
]
SLOW_CASES = [
    "mixture --planner exact --radius-scale 0.1 --seeds 4 --rounds 300",
    "mixture --planner row --radius-scale 0.1 --seeds 4 --rounds 2000",
    "gym:FrozenLake8x8-v1 --radius-scale 0.01 --seeds 2 --rounds 100",
    "{table} --radius-scale 0.01 --seeds 2 --rounds 100",
    "gridworld --states 1e4 --d 4 --radius-scale 0.03 --seeds 2 --rounds 100",
]
SHORT_CASES = [
    "mixture --seeds 16 --rounds 1000",
    "mixture --seeds 16 --rounds 1000 --leap 0.05",
    "mixture --seeds 1024 --rounds 100",  # a batch of several seeds takes longer to compile
]
STORED_CASES = [
    "mixture --radius-scale 0.1 --seeds 1024 --out OUT",
    "mixture --seeds 50000 --rounds 100 --out OUT",
    "mixture --radius-scale 0.1 --seeds 1024 --dry-run",
]


@contextlib.contextmanager
def released():
    """A folder that holds the release."""
    with tempfile.TemporaryDirectory() as old:
        subprocess.run(["git", "clone", "-qn", ROOT, old], check=True)
        subprocess.run(["git", "checkout", "-q", RELEASE], cwd=old, check=True)
        yield Path(old)


def measured(folder, case, cache):
    """One `ucljax run` of the version in `folder`, with its programs cached in `cache`."""
    environment = {"PYTHONPATH": str(folder), "JAX_COMPILATION_CACHE_DIR": str(cache)}
    environment["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has its bytecode
    with tempfile.TemporaryDirectory() as out:
        arguments = [out if word == "OUT" else word for word in case.split()]
        seconds, peak, (line,) = command(*arguments, cwd=folder, env=os.environ | environment)
    return line | {"seconds": seconds, "MB": peak / 1e6}


def compared(cases, repeats, old):
    """Each case's measurements of this checkout and the release. The first turn compiles."""
    for case in cases:
        with tempfile.TemporaryDirectory() as cache:
            turns = [[measured(f, case, cache) for f in (ROOT, old)] for _ in range(repeats)]
        yield case, lambda name, turns=turns: [[t[i][name] for t in turns] for i in (0, 1)]


def release(repeats):
    """The rate of `ucljax run` over the release's, taking turns."""
    with released() as old:
        for case, both in compared(CASES, repeats, old):
            yield {"ucljax run": case, "ratio": ratios(*both("rounds_per_second"))}


def slow_cases(repeats):
    """The planners and large models beside the release, taking turns."""
    with released() as old:
        rng, table = np.random.default_rng(0), old / "50-states-20-actions.npz"
        kernel, rewards = rng.dirichlet(np.full(50, 0.1), (50, 20)), rng.random((50, 20))
        np.savez(table, transitions=kernel, rewards=rewards)
        for case, both in compared([c.format(table=table) for c in SLOW_CASES], repeats, old):
            (ours, theirs), peaks = both("rounds_per_second"), both("MB")
            yield {
                "ucljax run": case.replace(f"{old}/", ""),
                "rounds/s": ours,
                "over the release's": ratios(ours, theirs),
                "peak MB": peaks[0],
                "the release's": peaks[1],
            }


def stored_sweeps(repeats):
    """Whole commands with cached programs, from start to exit, over the release's."""
    with released() as old:
        for case, both in compared(STORED_CASES, 1 + repeats, old):
            seconds, peaks = ([turns[1:] for turns in both(name)] for name in ("seconds", "MB"))
            yield {"ucljax run": case, "time": ratios(*seconds), "peak memory": ratios(*peaks)}


def waiting(repeats):
    """The seconds of a first compilation, and of a cached short run from start to exit."""
    with released() as old:
        for case, both in compared(SHORT_CASES, 1 + repeats, old):
            (ours, theirs), (first, its_first) = both("seconds"), both("compile_seconds")
            yield {
                "ucljax run": case,
                "compiling": first[0],
                "the release's": its_first[0],
                "cached run": ours[1:],
                "over the release's": ratios(ours[1:], theirs[1:]),
            }
