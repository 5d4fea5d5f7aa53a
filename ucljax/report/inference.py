"""Fitted exponents and paired differences."""

import math
import warnings
from typing import Any

import numpy as np
from scipy.stats import DegenerateDataWarning

from ucljax.report.labels import describe, number
from ucljax.report.lines import GAP, Line, gaps_differ
from ucljax.report.results import COUNTS, NEAR_ZERO, Results, shared_seeds, unfit, varying
from ucljax.sweeps.intervals import LEAST_BOOTSTRAP_SEEDS, MISSING, Estimate, bootstrapped
from ucljax.sweeps.summary import Cell

# option: (the variable of the power law, the theorem's exponents)
LAWS: dict[str, tuple[str, tuple[int, ...]]] = {
    GAP: ("1/ε", (2,)),
    "d": ("d", (2,)),
    "gamma": ("H", (4, 6)),
    "states": ("S", ()),
}

_BENT = 0.5  # the spread of exponents between neighbours that deserves a remark


def fitted_quantities(results: Results, option: str) -> list[str]:
    """One model's N_ε flattens in ε, so the envelope is the only fit in ε."""
    counts = [name for name in COUNTS if name in results.names and option != GAP]
    return [*counts, "suboptimal"] if option in LAWS else []


def _slopes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Least-squares slopes of log y on log x, down the first axis; NaN where a y is zero."""
    centred = np.log(x) - np.log(x).mean(axis=0)
    return (centred * np.log(np.where(y > 0, y, math.nan))).sum(axis=0) / (centred**2).sum(axis=0)


def _power_law(line: Line, quantity: str, seeds: np.ndarray) -> tuple[Estimate, float, Any]:
    """The exponent, the factor before the power, and the exponents between neighbouring cells."""
    counts = np.array([cell.by_seed(quantity, seeds) for cell in line.cells])
    if line.along == GAP:  # a mean gap is as random as a mean count
        places, sign = np.array([cell.by_seed(GAP, seeds) for cell in line.cells]), -1
    else:
        places, sign = np.broadcast_to(line.x[:, None], counts.shape), 1
    rows = np.concatenate([places, counts])
    with warnings.catch_warnings(), np.errstate(divide="ignore", invalid="ignore"):
        # A resample with no mistakes in some cell has no exponent, so there is no interval.
        warnings.simplefilter("ignore", DegenerateDataWarning)
        exponent = bootstrapped(rows, lambda means: sign * _slopes(*np.split(means, 2)))
        x, y = np.log(np.split(rows.mean(axis=1), 2))
        return (
            exponent,
            np.exp(np.mean(y - sign * exponent.value * x)),
            sign * np.diff(y) / np.diff(x),
        )


def _gap_moves(line: Line, seeds: np.ndarray) -> bool:
    """Whether some seed's smallest gap changes along a fit in another variable."""
    if line.along == GAP or GAP in line.options or not len(seeds):
        return False
    return gaps_differ(np.array([cell.by_seed(GAP, seeds) for cell in line.cells]))


def _caveats(line: Line, seeds: np.ndarray, exponent: Estimate, local: np.ndarray) -> list[str]:
    others = [
        n for n in varying([c.options for c in line.cells]) if n not in ("separation", line.along)
    ]
    ends = " to ".join(number(cell.gap) for cell in (line.cells[0], line.cells[-1]))
    few = len(seeds) < LEAST_BOOTSTRAP_SEEDS
    found = {
        f"the smallest gap moves along this fit (its mean from {ends}), and the exponent "
        "includes its effect": _gap_moves(line, seeds),
        f"{', '.join(others)} varies too, and may change more than the gap": others,
        "two points cannot show that the law is a power": len(line.cells) == 2,
        f"between neighbouring points the exponent runs from {local.min():.2f} to "
        f"{local.max():.2f}": np.ptp(local) > _BENT,
        f"an interval needs {LEAST_BOOTSTRAP_SEEDS} seeds": few,
        "too few seeds made a mistake for an interval": not few and math.isnan(exponent.low),
        f"only the {len(seeds)} seeds that all cells share are used": any(
            len(cell.seeds) > len(seeds) for cell in line.cells
        ),
        "coverage is below 1−δ in some cells": any(cell.lost_coverage for cell in line.cells),
    }
    return [remark for remark, applies in found.items() if applies]


def fit(results: Results, line: Line, quantity: str) -> dict[str, Any]:
    """The power law of a total along a line, through its points that are fit for one."""
    key = (line.along, quantity, *line.cells)
    if key in results.fits:
        return results.fits[key]
    used = Line(line.along, line.options, [c for c in line.cells if not unfit(c, quantity)])
    seeds = shared_seeds(used.cells) if used.cells else np.array([])
    exponent, factor = MISSING, math.nan
    if len(used.cells) < 2:
        caveats = [f"no fit: fewer than two counts are settled and clearly above {NEAR_ZERO}"]
    elif line.along == GAP and not gaps_differ(used.x):
        caveats = ["no fit: the settled counts all have the same smallest gap"]
    elif not len(seeds):
        caveats = ["no fit: the cells share no seeds"]
    else:
        exponent, factor, local = _power_law(used, quantity, seeds)
        caveats = _caveats(used, seeds, exponent, local)
        if quantity in COUNTS and results.epsilon >= min(cell.gap for cell in used.cells):
            caveats.append("ε is not below every smallest gap, so only the worse policies count")
    variable, theorem = LAWS[line.along]
    along = varying([cell.options for cell in line.cells])
    results.fits[key] = {
        "variable": variable,
        "quantity": quantity,
        "epsilon": results.epsilon if quantity in COUNTS else None,
        "exponent": exponent.value,
        "low": exponent.low,
        "high": exponent.high,
        "factor": factor,
        "theorem": list(theorem),
        "held_fixed": line.options,
        "points": (1 / used.x if line.along == GAP else used.x).tolist(),
        "smallest_gaps": [cell.gap for cell in used.cells],
        "gap_moves": _gap_moves(used, seeds),
        "seeds": len(seeds),
        "excluded": [
            f"{describe(cell.options, along)}: {reason}"
            for cell in line.cells
            if (reason := unfit(cell, quantity))
        ],
        "caveats": caveats,
    }
    return results.fits[key]


def remarks(law: dict[str, Any]) -> list[str]:
    """All that a reader of a fit must be told."""
    left_out = f"some points are left out of the fit ({'; '.join(law['excluded'])})"
    return law["caveats"] + [left_out] * bool(law["excluded"] and len(law["points"]) > 1)


def difference(cell: Cell, reference: Cell, totals: list[str]) -> dict[str, Any]:
    """Each total of `cell` minus that of `reference`, paired by seed."""
    pair = (cell, reference)
    seeds = shared_seeds(pair)
    found = dict.fromkeys(totals, MISSING)
    if len(seeds) and not any(c.broken_seeds for c in pair):
        rows = np.array([cell.by_seed(q, seeds) - reference.by_seed(q, seeds) for q in totals])
        means = bootstrapped(rows, lambda means: means)
        for row, quantity in enumerate(totals):
            steady = all(c.mean(quantity).settled for c in pair)
            # Counts that are still growing can be compared only at one round.
            if steady or cell.rounds[-1] == reference.rounds[-1]:
                found[quantity] = means.at(row)._replace(settled=steady)
    return {"seeds": len(seeds), **{name: found[name]._asdict() for name in totals}}
