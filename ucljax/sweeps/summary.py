"""A cell's results at its last round, over seeds."""

import math
from typing import Any

import numpy as np

from ucljax.jsonable import plain
from ucljax.simulation.ladder import checkpoints
from ucljax.sweeps import layout
from ucljax.sweeps.cells import Cell
from ucljax.sweeps.parts import Arrays
from ucljax.sweeps.runner import Job
from ucljax.sweeps.settling import settled
from ucljax.sweeps.store import cell_name

_UNDECIDED_SHARE = 0.1
_COUNTS = ("mistakes", "suboptimal")


def _finished(job: Job, cell: Cell) -> Arrays:
    """Totals of the study's finished seeds, with the counts of a decade before."""
    rounds, wanted = job.study.rounds, layout.seeds_of(job.study)
    before = max((c for c in checkpoints(rounds) if 10 * c <= rounds), default=None)
    stored = next(c for c in job.manifest.cells if c.options == cell.options)
    pieces = []
    for seeds, _ in stored.chunks(wanted):
        measured = job.store.read_part(stored.name, seeds).measured
        if rounds in measured:
            totals = {name: v for name, v in measured[rounds].items() if name != "level_samples"}
            totals |= {f"earlier_{name}": measured[before][name] for name in _COUNTS if before}
            rows = [seed in wanted for seed in seeds]
            pieces.append({name: values[rows] for name, values in totals.items()})
    return {name: np.concatenate([p[name] for p in pieces]) for name in (pieces or [{}])[0]}


def summarise(job: Job, cell: Cell) -> dict[str, Any] | None:
    """One cell's line of `--json`; None if no seed of it has finished."""
    study, totals = job.study, _finished(job, cell)
    if not totals:
        return None
    seeds, broken = len(totals["regret"]), ~np.isfinite(totals["regret"])

    def mean(name: str) -> np.ndarray:
        return totals[name].mean(axis=0) * (math.nan if broken.any() else 1)

    def error(name: str) -> np.ndarray:
        if seeds == 1 or broken.any():
            return mean(name) * math.nan
        return totals[name].std(axis=0, ddof=1) / math.sqrt(seeds)

    def is_settled(name: str) -> np.ndarray:
        earlier = f"earlier_{name}"
        return settled(mean(name), mean(earlier) if earlier in totals else mean(name) * math.nan)

    unconverged, overflow = totals["unconverged_plans"].sum(), totals["overflow"].sum(dtype=float)
    faults = {
        f"{broken.sum()} seeds met a NaN or an infinity, so there are no means": broken.any(),
        f"{unconverged} plans did not converge; raise --tol": unconverged,
        f"{overflow:.0f} samples overflowed the stack of levels; raise --levels": overflow,
        f"only {seeds} of {study.seeds} seeds have finished": seeds < study.seeds,
    }
    rollout, approximations = {}, [f"leap {cell.leap:g}"] if cell.leap else []
    if cell.rollout:
        names = ("mistakes_low", "mistakes_high", "policy_mistakes", "policy_regret")
        rollout = {f"mean_{name}": mean(name) for name in names}
        approximations.append(f"rollout of {cell.rollout.forks} forks")
        undecided = mean("mistakes_high") - mean("mistakes_low")
        noisy = np.array(cell.epsilons)[undecided > _UNDECIDED_SHARE * mean("mistakes")]
        message = (
            f"at epsilon = {', '.join(f'{e:.3g}' for e in noisy)}, rollout noise leaves over "
            f"{_UNDECIDED_SHARE:.0%} of the count undecided; raise --rollout-forks"
        )
        faults[message] = len(noisy)
    settings = {"instance", "tol", "seeds", "first_seed", "rounds", "gap", "dtype"}
    timing = job.timings[cell_name(cell.options)]
    summary = {
        "config": {
            "family": cell.family.name,
            **cell.options,
            **study.model_dump(include=settings),
        },
        "ignored_options": cell.ignored,
        "epsilons": list(cell.epsilons),
        "mean_mistakes": mean("mistakes"),
        "standard_error": error("mistakes"),
        "settled": is_settled("mistakes"),
        "mean_suboptimal": mean("suboptimal"),
        "suboptimal_standard_error": error("suboptimal"),
        "suboptimal_settled": is_settled("suboptimal"),
        "mean_regret": mean("regret"),
        "regret_standard_error": error("regret"),
        **rollout,
        "mean_smallest_gap": mean("smallest_gap"),
        "coverage": mean("covered") if "covered" in totals else None,
        "mean_active_levels": mean("active_levels"),
        "mean_plans": mean("plans"),
        "mean_sweeps": mean("sweeps"),
        "unconverged_plans": unconverged,
        "empty_sets": totals["empty_sets"].sum() if "empty_sets" in totals else None,
        "overflowed_samples": int(overflow),
        "broken_seeds": broken.sum(),
        "finished_seeds": seeds,
        "approximation": ", ".join(approximations) or None,
        "warnings": [message for message, present in faults.items() if present],
        "device": job.pool.hardware.environment["device"],
        "rounds_per_second": timing.rounds_per_second,
        "compile_seconds": timing.compile_seconds,
    }
    return plain(summary)
