"""What `ucljax run` prints for people."""

import math
from typing import Any

from rich import box, filesize
from rich.console import Console
from rich.table import Table

from ucljax.simulation.ladder import checkpoints
from ucljax.sweeps.measurements import MEASUREMENTS
from ucljax.sweeps.running.job import Job
from ucljax.sweeps.running.progress import duration

Summary = dict[str, Any]

_COLUMN_WIDTH = 24
_EMPTY_SETS, _DISTANCE = "sets without a kernel", "distance from the span"
_HIDDEN_IF = {_EMPTY_SETS: "n/a", _DISTANCE: "0"}


def _number(value: float | None) -> str:
    if value is None:
        return "n/a"
    if abs(value) >= 1e6:
        return f"{value:.3e}".replace("e+0", "e").replace("e+", "e")
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _estimate(mean: float | None, error: float | None, settled: bool = True) -> str:
    bound = "" if settled or mean is None else "≥ "
    spread = "" if error is None else f" ± {_number(float(f'{error:.2g}')).replace('00e', 'e')}"
    return bound + _number(mean) + spread


def _swept(summaries: list[Summary]) -> list[str]:
    configs = [summary["config"] for summary in summaries]
    names = dict.fromkeys(name for config in configs for name in config)
    return [name for name in names if len({config.get(name) for config in configs}) > 1]


def labels(summaries: list[Summary]) -> list[str]:
    """A short name for each cell, from the options in which cells differ."""
    swept, configs = _swept(summaries), [summary["config"] for summary in summaries]
    return [", ".join(f"{n} = {c.get(n)}" for n in swept) or c["family"] for c in configs]


def _rows(summary: Summary) -> dict[str, str]:
    counts = zip(
        *(summary[k] for k in ("epsilons", "mean_mistakes", "standard_error", "settled")),
        strict=True,
    )
    suboptimal = (
        summary[k] for k in ("mean_suboptimal", "suboptimal_standard_error", "suboptimal_settled")
    )
    mistakes = [_estimate(*count) for _, *count in counts]
    if "mean_mistakes_low" in summary:
        ranges = zip(summary["mean_mistakes_low"], summary["mean_mistakes_high"], strict=True)
        mistakes = [
            f"{count}\n({_number(low)} to {_number(high)})"
            for count, (low, high) in zip(mistakes, ranges, strict=True)
        ]
    return {
        **{f"N_ε, ε = {e:.6g}": n for e, n in zip(summary["epsilons"], mistakes, strict=True)},
        "suboptimal rounds": _estimate(*suboptimal),
        "smallest gap": _number(summary["mean_smallest_gap"]),
        _DISTANCE: _number(summary["mean_distance_from_span"]),
        "regret": _estimate(summary["mean_regret"], summary["regret_standard_error"]),
        "coverage": "n/a" if summary["coverage"] is None else f"{summary['coverage']:.2%}",
        _EMPTY_SETS: _number(summary["empty_sets"]),
        "approximation": summary["approximation"] or "none",
        "faults": "SEE WARNING" if summary["warnings"] else "none",
        "device": summary["device"],
        "rounds per second": _number(summary["rounds_per_second"]),
        "compilation": f"{summary['compile_seconds']:.1f} s",
    }


def print_summaries(summaries: list[Summary]) -> None:
    """A table with a column per cell, continued below where the terminal is too narrow."""
    if not summaries:
        return
    console = Console(markup=False, highlight=False, emoji=False)
    swept, names = _swept(summaries), labels(summaries)
    hidden = set(swept).union(set.intersection(*(set(s["ignored_options"]) for s in summaries)))
    shared = {k: v for k, v in summaries[0]["config"].items() if k not in hidden and v is not None}
    console.print(", ".join(f"{name}={value}" for name, value in shared.items()))
    across = max(3, console.width // _COLUMN_WIDTH - 1)
    for first in range(0, len(summaries), across):
        table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for name in names[first : first + across]:
            table.add_column(name.replace(", ", "\n"), justify="right", overflow="fold")
        columns = [_rows(summary) for summary in summaries[first : first + across]]
        for row in columns[0]:
            if any(column[row] != _HIDDEN_IF.get(row) for column in columns):
                table.add_row(row, *(column[row] for column in columns))
        console.print(table)
    console.print("Means over seeds ± one standard error. ≥ marks a lower bound: the count grew by")
    console.print("1% or more in the last decade of rounds, so it has not settled.")
    if "mean_mistakes_low" in summaries[0]:
        console.print("In brackets: the count if every rollout within two standard errors of ε")
        console.print("is decided one way, or the other.")


def outlook(job: Job) -> Summary:
    """The size of a prepared job."""
    study = job.study
    first, rounds = job.cells[0], len(checkpoints(study.rounds))
    sizes = {
        "round": 1,
        "epsilon": len(first.epsilons),
        "level": int(first.options.get("levels", 0)),
    }
    rows = (row for row in MEASUREMENTS.values() if first.rollout or not row.optional)
    results = 2 * 8 * rounds * sum(math.prod(sizes[dim] for dim in row.dims) for row in rows)
    per_seed = (results + study.carries * size.carry for size in job.footprints.values())
    return {
        "cells": len(job.cells),
        "runs": len(job.cells) * study.seeds,
        "pending_chunks": len(job.pending),
        "programs": len(job.programs()),
        "workers": job.workers,
        "device": job.pool.hardware.environment["device"],
        "memory_bytes": job.workers * job.memory(),
        "disk_bytes": study.seeds * sum(per_seed),
        "seconds": job.forecast(),
    }


def describe(outlook: Summary) -> str:
    """`outlook` in words."""
    memory, disk = (filesize.decimal(outlook[f"{name}_bytes"]) for name in ("memory", "disk"))
    return (
        f"cells     {outlook['cells']:,}\n"
        f"runs      {outlook['runs']:,}, with {outlook['pending_chunks']:,} chunks still to do\n"
        f"programs  {outlook['programs']}\n"
        f"memory    {memory} beside JAX's own, for {outlook['workers']} workers\n"
        f"disk      {disk} with --out, before compression\n"
        f"time      about {duration(outlook['seconds'])} on this {outlook['device']}, once compiled"
    )
