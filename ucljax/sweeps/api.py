"""`sweep`: a whole study from Python."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xarray as xr

from ucljax.simulation.ladder import checkpoints
from ucljax.sweeps.describing.study import Study, options_of, overridden
from ucljax.sweeps.running.job import open_job
from ucljax.sweeps.running.outcome import outcomes
from ucljax.sweeps.running.progress import run_with_progress
from ucljax.sweeps.storing import dataset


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
    study = overridden(options_of(family, Study.model_fields), options)
    with open_job(study) as job:
        run_with_progress(job, shown=progress)
        study = job.study
        for line in outcomes(job):
            for warning in line["warnings"]:
                warnings.warn(f"{line['config']}: {warning}", stacklevel=2)
        # The same call gives the same dataset, whatever else the store holds.
        own = job.manifest.model_copy(
            update={"cells": job.own_entries(), "listed": bool(study.cell)}
        )
        if study.out and own == job.manifest:
            data = dataset.load(study.out)
            asked = study.seeds, len(checkpoints(study.rounds))
            if (data.sizes["seed"], data.sizes["round"]) == asked:
                return data
        return dataset.view(job.store, own, study.seed_range)
