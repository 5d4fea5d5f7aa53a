"""Carrying a job out, with a progress bar on a terminal and plain lines elsewhere."""

import contextlib
import time
from collections.abc import Callable, Iterator

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from ucljax.envs.inputs import INDICES, note
from ucljax.sweeps.describing.cells import Cell
from ucljax.sweeps.describing.sources import RANDOM_FAMILIES
from ucljax.sweeps.running.devices import simulating
from ucljax.sweeps.running.job import Job

LONG_SECONDS = 180.0
_LINE_SECONDS = 10.0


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
    if any(chunk.cell.leap == 0 for chunk in job.pending):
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
    if family.name in RANDOM_FAMILIES:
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


def run_with_progress(job: Job, *, shown: bool = True) -> None:
    """Compile, run, and leave the store's netCDF file up to date, after an interrupt too."""
    console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, soft_wrap=True)
    _introduce(job.cells, console)
    try:
        if job.pending:
            runs = sum(len(chunk.seeds) for chunk in job.pending)
            console.print(
                f"Compiling, then simulating {runs:,} runs of {job.study.rounds:,} rounds "
                f"on {job.pool.name}."
            )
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
        from ucljax.sweeps.storing.dataset import consolidate  # xarray is slow to import

        job.note_finished()
        consolidate(job.store)
