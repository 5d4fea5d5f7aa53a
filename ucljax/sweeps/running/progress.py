"""Carrying a job out, with a progress bar on a terminal and plain lines elsewhere."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from ucljax.core.precision import precision_of
from ucljax.envs.inputs import INDICES, note
from ucljax.mdp.sources import ROUNDS_PER_PARTICLE
from ucljax.simulation.epochs import is_walked
from ucljax.sweeps.describing.cells import Cell
from ucljax.sweeps.describing.sources import RANDOM_FAMILIES
from ucljax.sweeps.running.devices import simulating
from ucljax.sweeps.running.job import Job
from ucljax.sweeps.running.outcome import summaries

LONG_SECONDS = 180.0
_LINE_SECONDS = 10.0
_MOST_SINGLE_ROUNDS = 10**8  # where `auto` stops if each is played: minutes a seed


def duration(seconds: float) -> str:
    """A rough length of time in its natural unit."""
    for unit, size in [("years", 31_557_600), ("days", 86_400), ("hours", 3_600), ("minutes", 60)]:
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"


def forecast_notice(job: Job) -> str | None:
    """A warning for a run that will take more than a few minutes."""
    seconds = job.forecast()
    if seconds is None or seconds < LONG_SECONDS:
        return None
    notice = f"This will take about {duration(seconds)}."
    if any(chunk.cell.leap == 0 and chunk.cell.can_leap for chunk in job.pending):
        notice += " --leap 0.05 makes long runs far faster, at a bias of a few percent."
    return notice if job.study.out else notice + " With --out FOLDER it can be stopped and resumed."


@contextlib.contextmanager
def _meter(console: Console) -> Iterator[Callable[[float], None]]:
    if console.is_terminal:
        columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
        with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task("Simulating", total=1.0)
            yield lambda share: bar.update(task, completed=share)
        return

    began = printed = time.monotonic()

    def line(share: float) -> None:
        nonlocal printed
        now = time.monotonic()
        # Ever rarer lines keep the log of a long job short.
        if share > 0 and now - printed >= max(_LINE_SECONDS, (now - began) / 20):
            console.print(
                f"{share:.0%} done, about {duration((now - began) * (1 / share - 1))} left"
            )
            printed = now

    yield line


def _introduce(cells: list[Cell], console: Console) -> None:
    """Show what the agent is given and warn of traps, for models that are not random built-ins."""
    family = cells[0].family
    if family.name in RANDOM_FAMILIES or cells[0].outline.task.sources:
        return
    from ucljax.envs import inspection  # SciPy's graphs are slow to import

    distinct = {
        repr([cell.options.get(name) for name in family.parameters]): cell for cell in cells
    }
    for cell in distinct.values():
        with simulating():
            mdp = cell.first_model()
            console.print(
                "Model: " + ", ".join(f"{k}={v:.8g}" for k, v in inspection.sizes(mdp).items())
            )
            names = family.table(**cell.options).names if family.table else INDICES
            if mdp.task.available is not None:
                console.print(inspection.mask_notice(np.asarray(mdp.task.available), names))
            if traps := inspection.traps(mdp):
                note(inspection.trap_notice([names.states[state] for state in traps]))


def _within_reach(cell: Cell) -> float:
    """The rounds at which `auto` gives up on a cell."""
    if cell.particles:
        return 10 ** round(math.log10(ROUNDS_PER_PARTICLE * cell.particles))
    return _MOST_SINGLE_ROUNDS if not cell.leap or is_walked(cell.outline.task) else math.inf


def _decades(job: Job) -> Iterator[None]:
    """Aim the job at its one last round, or at each decade until its counts have settled."""
    study = job.study
    if not study.until_settled:
        yield
        return
    most = precision_of(study.dtype).max_rounds
    limit = int(min(study.max_rounds or min(map(_within_reach, job.cells)), most))
    for decade in itertools.count():
        job.aim(min(study.rounds * 10**decade, limit))
        yield
        job.note_finished()
        cells = (cell for *_, cell in summaries(job) if not cell.broken_seeds)
        if job.study.rounds == limit or all(cell.settled("mistakes")[-1].all() for cell in cells):
            return


def run_with_progress(job: Job, *, shown: bool = True) -> None:
    """Compile, run, and leave the store's netCDF file up to date, after an interrupt too."""
    console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, soft_wrap=True)
    _introduce(job.cells, console)
    begun = False
    try:
        for _ in _decades(job):
            if not job.pending:
                continue
            runs, rounds = sum(len(chunk.seeds) for chunk in job.pending), job.study.rounds
            first = f"Compiling, then simulating {runs:,} runs of {rounds:,} rounds on"
            later = f"Some counts have not settled; going on to {rounds:,} rounds."
            console.print(later if begun else f"{first} {job.pool.name}.")
            begun = True
            job.prepare()
            if notice := forecast_notice(job):
                console.print(notice)
            with _meter(console) as report:
                job.run(report)
    except KeyboardInterrupt:
        _consolidate(job)
        raise
    _consolidate(job)


def _consolidate(job: Job) -> None:
    if job.study.out:
        from ucljax.sweeps.storing.netcdf import consolidate  # HDF5 is slow to import

        job.note_finished()
        consolidate(job.store)
