"""Short names for options, cells and numbers."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ucljax.report.results import Results, varying
from ucljax.sweeps.summary import Cell, Options

_SHORT = {"gamma": "γ", "delta": "δ", "separation": "Δ", "radius_scale": "scale"}
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def raised(power: int) -> str:
    """A whole number as a superscript."""
    return str(power).translate(_RAISED)


def scientific(value: float) -> str:
    """Up to three digits times a power of ten."""
    digits, power = f"{value:.2e}".split("e")
    digits = f"{float(digits):g}·".removeprefix("1·").replace("-", "−")
    return f"{digits}10{raised(int(power))}"


def number(value: float | None) -> str:
    """Three digits, with a power of ten where that is shorter."""
    if value is None or not math.isfinite(value):
        return "n/a"
    if value == 0 or 1e-3 <= abs(value) < 1e5:
        return (f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}").replace("-", "−")
    return scientific(value)


def exponent_text(fit: dict[str, Any]) -> str:
    """A fit's exponent and its interval."""
    known = fit["low"] is not None and math.isfinite(fit["low"])
    interval = f"{fit['low']:.2f} to {fit['high']:.2f}" if known else "no interval"
    return f"{fit['exponent']:.2f} ({interval})".replace("-", "−")


def coverage_text(cells: Iterable[Cell]) -> str:
    """The range of the cells' coverage, rounded down so that a loss never reads as 100%."""
    shares = (cell.coverage.value for cell in cells)
    known = [math.floor(round(100 * share, 6)) for share in shares if not math.isnan(share)]
    return "–".join(map(str, sorted({min(known), max(known)}))) + "%" if known else "n/a"


def short(name: str) -> str:
    """An option's name in a label."""
    return _SHORT.get(name, name)


def _setting(name: str, value: Any) -> str:
    if name == "agent":
        return str(value)
    if name == "smallest_gap":
        return f"smallest gap ≈ {number(value)}"
    return f"{short(name)} = {f'{value:g}' if isinstance(value, float) else value}"


def describe(options: Options, names: Iterable[str] | None = None) -> str:
    """The settings of some options, the agent first."""
    chosen = [name for name in (options if names is None else names) if name in options]
    chosen.sort(key=lambda name: name != "agent")
    return ", ".join(_setting(name, options[name]) for name in chosen)


def labels(results: Results, options: Sequence[Options]) -> tuple[str, list[str]]:
    """What the sets of options have in common, and a label that tells each from the others.

    Among several ablations, each names only what it changes from the first.
    """
    differing = varying(options)
    shared = [name for name in (*results.swept, "smallest_gap") if name not in differing]
    ablated = [n for n in differing if n in results.agent_options and n != "radius_scale"]
    baseline = {name: options[0].get(name) for name in ablated if len(ablated) > 1}

    def label(own: Options) -> str:
        names = [n for n in differing if n not in baseline or own.get(n) != baseline[n]]
        return describe(own, dict.fromkeys(["agent", *names] if baseline else names))

    family = str(results.attributes.get("family", "results"))
    alone = describe(options[0], ["agent"]) or family
    return describe(options[0], shared), [
        label(own) or ("default" if differing else alone) for own in options
    ]
