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
_INTEGRATION = "integration error"
_HIDDEN_IF = {_INTEGRATION: "n/a", _EMPTY_SETS: "n/a", _DISTANCE: "0"}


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


def _by_epsilon(summary: Summary) -> dict[str, list[str]]:
    """The counts, under their headings. N_ε is the theorem's, and nothing else is."""
    settled, quantile = summary["settled"], f"{100 * summary['quantile_level']:.4g}% quantile"
    exact = summary.get("mean_policy_mistakes") or summary["mean_mistakes"]
    policy = {
        "policy count": list(
            map(_estimate, exact, summary["policy_standard_error"], settled, strict=True)
        )
    }
    unknown = [None] * len(settled)
    if summary["config"]["gap"] == "policy":
        quantiles = map(_estimate, summary["quantile_mistakes"], unknown, settled, strict=True)
        return policy | {f"its {quantile}": list(quantiles)}

    def column(name: str, index: int) -> Any:
        return (summary.get(name) or unknown)[index]

    means, tails = [], []
    for i, steady in enumerate(settled):
        mean, tail = column("mean_n_epsilon", i), column("quantile_n_epsilon", i)
        if column("n_epsilon_resolved", i) or mean is None:
            means.append(_estimate(mean, column("n_epsilon_standard_error", i), steady))
            tails.append(_estimate(tail, None, steady))
        else:
            means.append(_range(column("n_epsilon_low", i), column("n_epsilon_high", i), steady))
            low, high = column("quantile_n_epsilon_low", i), column("quantile_n_epsilon_high", i)
            tails.append("n/a" if tail is None else _range(low, high, steady))
        if (low := column("mean_mistakes_low", i)) is not None:
            means[-1] += f"\n({_range(low, column('mean_mistakes_high', i), True)})"
    return {"N_ε": means, f"its {quantile}": tails} | policy


def _marked(entry: str, summary: Summary, epsilon: float) -> str:
    return "≈ " * summary["below_integration_error"][summary["epsilons"].index(epsilon)] + entry


def _range(low: float | None, high: float | None, settled: bool) -> str:
    if low is None:
        return "too few probes"
    first, last = (_number(end and float(f"{end:.2g}")) for end in (low, high))
    return f"over {first}" if high is None else f"{'' if settled else '≥ '}{first} to {last}"


def _rows(summary: Summary) -> dict[str, str]:
    suboptimal = (
        summary[k] for k in ("mean_suboptimal", "suboptimal_standard_error", "suboptimal_settled")
    )
    approximations = (summary["approximation"], summary.get("n_epsilon_approximation"))
    return {
        "suboptimal rounds": _estimate(*suboptimal),
        "smallest gap": "left out"
        if summary["left_out"]
        else _number(summary["mean_smallest_gap"]),
        _INTEGRATION: _number(summary.get("mean_integration_error")),
        _DISTANCE: _number(summary["mean_distance_from_span"]),
        "regret": _estimate(summary["mean_regret"], summary["regret_standard_error"]),
        "coverage": "n/a" if summary["coverage"] is None else f"{summary['coverage']:.2%}",
        _EMPTY_SETS: _number(summary["empty_sets"]),
        "approximation": "\n".join(filter(None, approximations)) or "none",
        "faults": "SEE WARNING" if summary["warnings"] else "none",
        "device": summary["device"],
        "rounds per second": _number(summary["rounds_per_second"]),
        "compilation": f"{summary['compile_seconds']:.1f} s",
    }


def print_summaries(summaries: list[Summary], remedy: str | None) -> None:
    """A table with a column per cell, continued below where the terminal is too narrow.

    `remedy` is the command that would settle its lower bounds, if there is one.
    """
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
        shown = summaries[first : first + across]
        for sections in zip(*(_by_epsilon(summary).items() for summary in shown), strict=True):
            headings, counts = zip(*sections, strict=True)
            table.add_row(
                headings[0] if len(set(headings)) == 1 else "its 1−δ quantile", style="bold"
            )
            for epsilon, *entries in zip(shown[0]["epsilons"], *counts, strict=True):
                entries = [_marked(*pair, epsilon) for pair in zip(entries, shown, strict=True)]
                table.add_row(f"  ε = {epsilon:.6g}", *entries)
        table.add_section()
        columns = [_rows(summary) for summary in shown]
        for row in columns[0]:
            if any(column[row] != _HIDDEN_IF.get(row) for column in columns):
                table.add_row(row, *(column[row] for column in columns))
        console.print(table)
    for note in _notes(summaries):
        console.print(note)
    if not all(all(summary["settled"]) or summary["broken_seeds"] for summary in summaries):
        outside = any(summary["mean_distance_from_span"] for summary in summaries)
        which = "those that can, with a kernel outside the span" if outside else "them"
        console.print(
            f"To settle {which}:" if remedy else "They had not settled at the last round possible."
        )
        console.print(*filter(None, [remedy]), soft_wrap=True, end="\n" if remedy else "")


def _notes(summaries: list[Summary]) -> list[str]:
    def marks(name: str) -> set[bool]:
        return {mark for summary in summaries for mark in summary.get(name, ())}

    notes = {
        "Means over seeds ± one standard error. The policy count holds each round's policy for "
        "ever.": True,
        "≈ marks an ε below the integration error, where no count is exact.": (
            True in marks("below_integration_error")
        ),
        "The smallest gap is left out, as the states cannot be listed.": summaries[0]["left_out"],
        "N_ε, the theorem's count, is for the agent that goes on learning. It adds a correction "
        "from probed rounds.": marks("n_epsilon_resolved"),
        "Its quantile is the policy count's, scaled by the ratio of the means, where one seed's "
        "estimate is too noisy.": True in marks("quantile_is_scaled"),
        "A range is a 95% interval, where probes were too few for a number; add seeds.": (
            False in marks("n_epsilon_resolved")
        ),
        "In brackets: the count if every rollout within two standard errors of ε is decided one "
        "way, or the other.": "mean_mistakes_low" in summaries[0],
        "≥ marks a lower bound: the count still grew by 1% in the last decade of rounds or by 5% "
        "in the last two, or some seed still has that much to learn.": not all(
            all(summary["settled"]) and summary["suboptimal_settled"] for summary in summaries
        ),
    }
    return [note for note, applies in notes.items() if applies]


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
