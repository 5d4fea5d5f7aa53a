"""`ucljax report`."""

import json as jsonlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ucljax.report.inference import remarks
from ucljax.report.labels import describe, exponent_text
from ucljax.report.page import PAGE, write_report
from ucljax.report.results import renamed
from ucljax.sweeps.storing.dataset import load
from ucljax.sweeps.storing.store import DATASET


def _default_folder(results: Path) -> Path:
    if not results.is_file():
        return results / "report"
    return results.with_name("report" if results.name == DATASET else f"{results.stem}-report")


def report_on(
    results: str | Path,
    out: str | None = None,
    epsilon: float | None = None,
    rename: Sequence[str] = (),
) -> tuple[dict[str, Any], str]:
    """Write a report, and return its statistics and the line that says where it is."""
    folder = Path(out) if out else _default_folder(Path(results).expanduser())
    if not all("=" in pair for pair in rename):
        raise ValueError("rename needs the form AGENT=NAME")
    names = {old.strip(): new.strip() for old, new in (pair.split("=", 1) for pair in rename)}
    with load(results) as data:
        found = write_report(renamed(data, names), folder, epsilon=epsilon)
    return found, f"The report is in {folder / PAGE}"


def command(
    results: str, json: bool, out: str | None, epsilon: float | None, rename: list[str]
) -> int:
    """Write a report, and print its exponents or all its statistics."""
    found, whereabouts = report_on(results, out, epsilon, rename)
    if json:
        print(jsonlib.dumps(found))
    for fit in [] if json else found["fits"]:
        if fit["exponent"] is not None:
            at = "" if fit["epsilon"] is None else f" at ε = {fit['epsilon']:g}"
            name = found["names"][fit["quantity"]]
            print(f"Exponent of {name}{at} in {fit['variable']}: {exponent_text(fit)}")
            print(f"held fixed: {describe(fit['held_fixed'])}", *remarks(fit), "", sep="\n")
    for warning in found["warnings"]:
        print(f"ucljax: warning: {warning}", file=sys.stderr)
    print(whereabouts, file=sys.stderr)
    return 0
