"""`ucljax run`."""

import contextlib
import json as jsonlib
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from ucljax.cli.context import allow_local_modules, cache_programs, leave_accelerators_alone
from ucljax.sweeps.describing.study import Study, options_of, overridden


def _flag(options: dict[str, Any], name: str) -> bool:
    """Take a study file's switch out of its options."""
    value = options.pop(name, False)
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false without quotes, got {value!r}")
    return value


def _remedy(source: str, options: dict[str, Any], study: Study, can_leap: bool) -> str | None:
    """The same command, going on until its counts settle. None if this one went as far as any."""
    kept = {k: v for k, v in options.items() if k not in ("rounds", "max_rounds", "shard")}
    if study.leap == (0,) and can_leap:
        kept["leap"] = "0.05"
    elif study.until_settled and not study.max_rounds:
        return None
    words = ["ucljax", "run", source]
    for name, values in (kept | {"rounds": "auto"}).items():
        for value in values if isinstance(values, list) else [values]:
            words += [f"--{name.replace('_', '-')}", value]
    return shlex.join(words)


def command(source: str, json: bool, dry_run: bool, report: bool, **options: Any) -> int:
    """Run a study and print its summary."""
    given = options_of(source, [*Study.model_fields, "json", "dry_run", "report"])
    json, dry_run = _flag(given, "json") or json, _flag(given, "dry_run") or dry_run
    report = _flag(given, "report") or report
    study = overridden(given, options)
    if report and not study.out:
        name = re.sub(r"\W+", "-", Path(source).stem)
        study = study.model_copy(update={"out": Path(f"results-{name}")})
    allow_local_modules(source)
    cache = cache_programs()
    if study.device == "cpu" or (study.ray and not dry_run):
        leave_accelerators_alone()

    from ucljax.cli import tables
    from ucljax.sweeps.describing.sources import names_own_code
    from ucljax.sweeps.running.job import open_job
    from ucljax.sweeps.running.outcome import outcomes
    from ucljax.sweeps.running.programs import kept_in
    from ucljax.sweeps.running.progress import run_with_progress

    keeping = kept_in(cache) if cache and not names_own_code(study) else contextlib.nullcontext()
    with keeping, open_job(study, dry=dry_run) as job:
        if dry_run:
            job.prepare(patient=True)
            outlook = tables.outlook(job)
            print(jsonlib.dumps(outlook) if json else tables.describe(outlook))
            return 0
        run_with_progress(job)
        summaries = outcomes(job)

    if json:
        for summary in summaries:
            print(jsonlib.dumps(summary))
    else:
        can_leap = all(cell.can_leap for cell in job.cells)
        tables.print_summaries(summaries, _remedy(source, options, study, can_leap))
    for label, summary in zip(tables.labels(summaries), summaries, strict=True):
        for warning in summary["warnings"]:
            print(f"ucljax: warning: {label}: {warning}", file=sys.stderr)
    if study.out:
        print(f"Results are in {study.out}", file=sys.stderr)
        if report:
            from ucljax.cli.report import report_on

            with job.store.lock("report"):  # shards may end together
                print(report_on(study.out)[1], file=sys.stderr)
    return int(any(summary["broken_seeds"] for summary in summaries))
