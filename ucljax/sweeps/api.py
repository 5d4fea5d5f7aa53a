"""`sweep`: a whole study from Python."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xarray as xr

from ucljax.names import tidy_keys
from ucljax.sweeps import dataset, layout
from ucljax.sweeps.progress import run_with_progress
from ucljax.sweeps.runner import open_job
from ucljax.sweeps.store import cell_name
from ucljax.sweeps.study import Study, options_of
from ucljax.sweeps.summary import summarise


def sweep(
    family: str | Path | Callable[..., Any], *, progress: bool = True, **options: Any
) -> xr.Dataset:
    """Run a grid of cells over many seeds, and return the study's results.

    Args:
        family: a family's name, `module:function`, a function, or a TOML study file.
        progress: show progress on standard error.
        **options: those of `ucljax run`, such as `d=[4, 8]`, `seeds=1024` or `out="results"`.

    Example:
        >>> data = sweep("hard", d=[2, 3], seeds=4, rounds=100, progress=False)
        >>> data["mistakes"].dims
        ('d', 'seed', 'round', 'epsilon')
    """
    known = Study.model_fields
    study = Study.parse(options_of(family, known) | tidy_keys(options, known))
    with open_job(study) as job:
        run_with_progress(job, shown=progress)
        for cell in job.cells:
            for warning in (summarise(job, cell) or {}).get("warnings", []):
                warnings.warn(f"{cell.options}: {warning}", stacklevel=2)

        # The same call gives the same dataset, whatever else the store holds.
        stored = {cell.name: cell for cell in job.manifest.cells}
        cells = [
            stored[cell_name(cell.options)].model_copy(update={"rounds": study.rounds})
            for cell in job.cells
        ]
        own = job.manifest.model_copy(update={"cells": cells, "listed": bool(study.cell)})
        seeds = layout.seeds_of(study)
        spans = (span for cell in cells for span in cell.spans)
        whole = own == job.manifest and all(
            seeds.start <= a and b <= seeds.stop for a, b, _ in spans
        )
        return (
            dataset.load(study.out) if study.out and whole else dataset.view(job.store, own, seeds)
        )
