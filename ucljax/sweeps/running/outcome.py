"""A job's lines of `--json`, which the terminal's table shows too."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ucljax.jsonable import plain
from ucljax.mdp.sources import ROUNDS_PER_PARTICLE
from ucljax.simulation.ladder import checkpoints
from ucljax.simulation.rollouts import THEOREM
from ucljax.sweeps import settling, summary
from ucljax.sweeps.describing.cells import Cell
from ucljax.sweeps.measurements import MEASUREMENTS
from ucljax.sweeps.running.devices import simulating
from ucljax.sweeps.running.job import Job
from ucljax.sweeps.storing.manifest import StoredCell
from ucljax.sweeps.storing.parts import tabulated

_SETTINGS = {"instance", "tol", "seeds", "first_seed", "rounds", "gap", "dtype"}


def _summary(job: Job, cell: Cell, entry: StoredCell) -> summary.Cell | None:
    """That of the study's finished seeds, from the rounds that tell if they settled."""
    last, wanted = job.study.rounds, job.study.seed_range
    table: dict[str, Any] = {}
    ladder = np.array(checkpoints(last))
    earlier = (int(ladder[settling.before(ladder, factor)[-1]]) for factor in settling.GROWTH)
    rounds = sorted({1, *earlier, last})
    for seeds, _ in entry.parts(wanted):
        measured = job.store.read_part(entry.name, seeds).measured
        if last in measured:
            shapes = {
                name: (len(seeds), *[len(rounds)] * ("round" in row.dims), *values.shape[1:])
                for name, values in measured[last].items()
                if "level" not in (row := MEASUREMENTS[name]).dims
            }
            rows = np.array(seeds) - wanted.start
            asked = (rows >= 0) & (rows < len(wanted))
            for name, values in tabulated(measured, shapes, rounds, last).items():
                if name not in table:
                    table[name] = np.full((len(wanted), *values.shape[1:]), np.nan)
                table[name][rows[asked]] = values[asked]
    axes = {"seed": wanted, "round": rounds, "epsilon": cell.epsilons}
    return summary.reduced(table | axes, cell.options, entry) if table else None


def _unavailable_pairs(cell: Cell) -> int:
    """In the model of seed 0, or of `instance`."""
    with simulating():
        if cell.outline.task.available is None:
            return 0
        return int(np.sum(~np.asarray(cell.first_model().task.available)))


def _theorems_count(cell: Cell, found: summary.Cell) -> dict[str, Any]:
    if not found.probed_seeds:
        return {"mean_n_epsilon": None, "n_epsilon_standard_error": None, "probed_seeds": 0}
    mean, forks = found.curves["n_epsilon"].at(-1), (cell.rollout or THEOREM).forks
    tail = found.quantile("n_epsilon")
    return {
        "mean_n_epsilon": mean.value,
        "n_epsilon_standard_error": found.error("n_epsilon"),
        "n_epsilon_low": mean.low,
        "n_epsilon_high": mean.high,
        "n_epsilon_resolved": found.resolved,
        "quantile_n_epsilon": tail.value,
        "quantile_n_epsilon_low": tail.low,
        "quantile_n_epsilon_high": tail.high,
        "quantile_is_scaled": found.mostly_noise,
        "n_epsilon_approximation": f"probes of {forks} forks",
        "probed_seeds": found.probed_seeds,
    }


def _line(job: Job, cell: Cell, entry: StoredCell, found: summary.Cell) -> dict[str, Any]:
    approximations = {
        f"leap {cell.leap:g}": cell.leap,
        f"rollout of {(cell.rollout or THEOREM).forks} forks": cell.fixed_probes,
        f"{cell.particles} particles": cell.particles,
    }
    settings, timing = job.study.model_dump(include=_SETTINGS), job.timings[entry.name]
    unprobed = len(found.seeds) - found.probed_seeds - found.broken_seeds
    outrun = cell.particles and job.study.rounds > 2 * ROUNDS_PER_PARTICLE * cell.particles
    notices = {
        "These runs are too short, for their size, to pay for probes, so they have no N_ε; use "
        "10,000 rounds or more, or --gap rollout": job.study.gap == "theorem" and not cell.rollout,
        f"{unprobed:,} seeds were stored without probes, so they have no N_ε; use another --out "
        "for it": cell.rollout and unprobed,
        f"{cell.particles} particles are few for this many rounds, which can cost coverage; "
        "raise --particles": outrun,
    }
    return {
        "config": {"family": cell.family.name, **cell.options, **settings},
        "ignored_options": cell.ignored,
        "unavailable_pairs": _unavailable_pairs(cell),
        "epsilons": list(cell.epsilons),
        "mean_distance_from_span": 0.0,  # unless it is measured
        **{f"mean_{name}": found.average(name) for name in found.finals},
        **_theorems_count(cell, found),
        "standard_error": found.error("mistakes"),
        "quantile_level": 1 - found.delta,
        "quantile_mistakes": found.quantile("mistakes", interval=False).value,
        "policy_standard_error": found.error(found.policy_count),
        "below_integration_error": found.blurred,
        "left_out": ["smallest_gap"] if cell.outline.task.sources else [],
        "settled": found.settled("mistakes")[-1],
        "suboptimal_standard_error": found.error("suboptimal"),
        "suboptimal_settled": found.settled("suboptimal")[-1],
        "regret_standard_error": found.error("regret"),
        "coverage": found.average("covered"),
        "unconverged_plans": found.count("unconverged_plans"),
        "empty_sets": found.count("empty_sets") if "empty_sets" in found.finals else None,
        "overflowed_samples": found.count("overflow"),
        "broken_seeds": found.broken_seeds,
        "finished_seeds": len(found.seeds),
        "approximation": ", ".join(name for name, used in approximations.items() if used) or None,
        "warnings": found.faults + [notice for notice, applies in notices.items() if applies],
        "device": job.hardware.environment["device"],
        "rounds_per_second": timing.rounds_per_second,
        "compile_seconds": timing.compile_seconds,
    }


def summaries(job: Job) -> Iterator[tuple[Cell, StoredCell, summary.Cell]]:
    """Each cell of which some seed has finished, with its summary."""
    for cell, entry in zip(job.cells, job.own_entries(), strict=True):
        if found := _summary(job, cell, entry):
            yield cell, entry, found


def outcomes(job: Job) -> list[dict[str, Any]]:
    """Their lines."""
    return [plain(_line(job, *each)) for each in summaries(job)]
