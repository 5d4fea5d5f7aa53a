"""`ucljax run`."""

import json as jsonlib
import sys
from pathlib import Path
from typing import Any

import platformdirs

from ucljax.sweeps.study import Study, options_of


def _cache_programs() -> None:
    import jax

    if not jax.config.values["jax_compilation_cache_dir"]:
        # Cached programs are executable, so nobody else may write to their folder.
        folder = platformdirs.user_cache_path("ucljax")
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)
        except OSError as error:
            print(f"ucljax: compiled programs will not be cached: {error}", file=sys.stderr)
            return
        jax.config.update("jax_compilation_cache_dir", str(folder / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def command(source: str, json: bool, dry_run: bool, **options: Any) -> int:
    """Run a study and print its summary."""
    study = Study.parse(options_of(source, Study.model_fields) | options)
    # `module:function` may name a file here or beside the study file.
    sys.path += [str(Path.cwd()), str(Path(source).resolve().parent)]
    _cache_programs()

    from ucljax.cli import tables
    from ucljax.sweeps.progress import run_with_progress
    from ucljax.sweeps.runner import open_job
    from ucljax.sweeps.summary import summarise

    with open_job(study, dry=dry_run) as job:
        if dry_run:
            job.prepare()
            outlook = tables.outlook(job)
            print(jsonlib.dumps(outlook) if json else tables.describe(outlook))
            return 0
        run_with_progress(job)
        summaries = [summary for cell in job.cells if (summary := summarise(job, cell))]

    if json:
        for summary in summaries:
            print(jsonlib.dumps(summary))
    else:
        tables.print_summaries(summaries)
    for label, summary in zip(tables.labels(summaries), summaries, strict=True):
        for warning in summary["warnings"]:
            print(f"ucljax: warning: {label}: {warning}", file=sys.stderr)
    if study.out:
        print(f"Results are in {study.out}", file=sys.stderr)
    return int(any(summary["broken_seeds"] for summary in summaries))
