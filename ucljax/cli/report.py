"""`ucljax report`."""

import json as jsonlib
import sys
from pathlib import Path
from typing import Any

from ucljax.report.labels import QUANTITIES, describe, exponent_text
from ucljax.report.page import PAGE, write_report
from ucljax.sweeps.storing.dataset import load
from ucljax.sweeps.storing.store import DATASET


def _default_folder(results: Path) -> Path:
    if not results.is_file():
        return results / "report"
    return results.with_name("report" if results.name == DATASET else f"{results.stem}-report")


def report_on(
    results: str | Path, out: str | None = None, epsilon: float | None = None
) -> tuple[dict[str, Any], str]:
    """Write a report, and return its statistics and the line that says where it is."""
    folder = Path(out) if out else _default_folder(Path(results).expanduser())
    with load(results) as data:
        return write_report(data, folder, epsilon=epsilon), f"The report is in {folder / PAGE}"


def command(results: str, json: bool, out: str | None, epsilon: float | None) -> int:
    """Write a report, and print its exponents or all its statistics."""
    found, whereabouts = report_on(results, out, epsilon)
    if json:
        print(jsonlib.dumps(found))
    for fit in [] if json else found["fits"]:
        if fit["exponent"] is not None:
            at = "" if fit["epsilon"] is None else f" at ε = {fit['epsilon']:g}"
            exponent = exponent_text(fit["exponent"], fit["low"], fit["high"])
            print(f"Exponent of {QUANTITIES[fit['quantity']]}{at} in {fit['variable']}: {exponent}")
            print(
                f"held fixed: {describe(fit['held_fixed'])}", *fit["caveats"], sep="\n", end="\n\n"
            )
    for warning in found["warnings"]:
        print(f"ucljax: warning: {warning}", file=sys.stderr)
    print(whereabouts, file=sys.stderr)
    return 0
