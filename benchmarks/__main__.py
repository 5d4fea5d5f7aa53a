"""The benchmark suite. It prints a table per part, and writes every repeat as JSON."""

import argparse
import importlib.metadata
import json
import os
import platform
import statistics
import subprocess
import sys
from pathlib import Path

import cpuinfo
import jax
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import (
    accuracy,
    agents,
    gpu,
    h100,
    interfaces,
    leaping,
    models,
    release,
    reports,
    rounds,
    sweeps,
    unlisted,
)
from benchmarks.common import CORES

SPEED = [
    rounds.targets,
    rounds.other_sizes,
    gpu.peers,
    rounds.linearity,
    rounds.arithmetic,
    interfaces.ways_in,
    interfaces.tools,
    agents.agents,
    agents.planner_calls,
    leaping.leaps,
    leaping.leap_growth,
    leaping.short_leaps,
    sweeps.overhead,
    sweeps.padding,
    sweeps.memory,
    sweeps.cluster,
    models.sweep_cost,
    models.curves,
    models.checking,
    models.known_support,
    unlisted.bits,
    unlisted.walked_grid,
    reports.report,
]
OTHERS = [
    release.release,
    release.slow_cases,
    release.stored_sweeps,
    release.waiting,
    sweeps.forecasts,
    gpu.kernels,
    h100.h100,
    h100.h100_others,
]
ACCURACY = [
    accuracy.leap_bias,
    accuracy.planner_effects,
    accuracy.gaps,
    accuracy.quantiles,
    unlisted.particles,
    unlisted.walk_bias,
]
AGREEMENT_TESTS = "agree or enumeration or true_maximum"


def environment():
    packages = ("ucljax", "jax", "jaxlib", "numba", "optax", "cvxpy", "clarabel")
    return {
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "cores": CORES,
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in packages},
    }


def shown(value):
    """A number to three digits; repeats as their median and range."""
    if isinstance(value, list):
        spread = f" ({shown(min(value))} to {shown(max(value))})" if len(value) > 1 else ""
        return shown(statistics.median(value)) + spread
    if isinstance(value, float):
        return f"{float(f'{value:.3g}'):,.0f}" if 100 <= value < 1e7 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def main(arguments=None):
    parts = {part.__name__: part for part in SPEED + ACCURACY + OTHERS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        help=f"of {', '.join(parts)}; by default all but the last {len(ACCURACY + OTHERS)}",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--check", action="store_true", help="first run the agreement tests there")
    parser.add_argument("--json", type=Path, default="benchmarks.json", help="the file to write")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    # Subprocesses follow the variable, and must find room on a GPU beside this process.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if options.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
    if jax.default_backend() != options.device:
        parser.exit(2, "JAX finds no GPU, so nothing was run. It needs a CUDA build of JAX.\n")
    jax.config.update("jax_enable_x64", True)
    os.environ["JAX_DEFAULT_DEVICE"] = options.device  # or a sweep would choose its own
    jax.config.update("jax_default_device", options.device)
    if options.check:
        tests = [
            sys.executable,
            "-m",
            "pytest",
            "--dist=load",
            "-m",
            "not h100",
            "-k",
            AGREEMENT_TESTS,
        ]
        subprocess.run(tests, check=True, cwd=Path(__file__).parents[1])

    console, results = Console(width=250, markup=False, highlight=False), {}
    machine = environment()
    console.print(", ".join(f"{name}: {value}" for name, value in machine.items()))
    for part in [parts[name] for name in options.parts] or SPEED:
        rows = results[part.__name__] = []
        for row in part(options.repeats):
            rows.append(row)
            print(part.__name__, *map(shown, row.values()), sep=" | ", file=sys.stderr)
        table = Table(*rows[0], box=box.MARKDOWN)
        for row in rows:
            table.add_row(*map(shown, row.values()))
        console.print(f"{part.__name__}: {part.__doc__.splitlines()[0]}", table)
        options.json.write_text(json.dumps({"environment": machine, "parts": results}, indent=1))


if __name__ == "__main__":
    main()
