"""This checkout beside the last release, which comes from its git history."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import ratios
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


def rate(folder, case):
    call = [sys.executable, "-m", "ucljax", "run", *case.split(), "--json"]
    done = subprocess.run(call, cwd=folder, capture_output=True, check=True)
    return json.loads(done.stdout)["rounds_per_second"]


def release(repeats):
    """The rate of `ucljax run` over the release's, taking turns."""
    with tempfile.TemporaryDirectory() as old:
        subprocess.run(["git", "clone", "-qn", ROOT, old], check=True)
        subprocess.run(["git", "checkout", "-q", RELEASE], cwd=old, check=True)
        for case in CASES:
            turns = [(rate(ROOT, case), rate(old, case)) for _ in range(repeats)]
            yield {"ucljax run": case, "ratio": ratios(*zip(*turns, strict=True))}
