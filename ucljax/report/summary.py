"""The statistics of a study, as plain JSON."""

from typing import Any

import numpy as np
import xarray as xr

from ucljax.jsonable import plain
from ucljax.report.inference import LAWS, difference, fit, fitted_quantities
from ucljax.report.labels import labels
from ucljax.report.lines import GAP, envelopes, lines_along, rivals
from ucljax.report.results import Results, results_of
from ucljax.sweeps.intervals import CONFIDENCE, quantile_ranks
from ucljax.sweeps.summary import ROLLOUT_RANGE, Cell

_NAMED_CELLS = 4


def _coverage(cell: Cell) -> dict[str, float]:
    return dict(zip(("value", "low", "high"), cell.coverage, strict=False))


def _row(results: Results, cell: Cell, label: str) -> dict[str, Any]:
    return {
        "label": label,
        "options": cell.options,
        "rounds": cell.rounds[-1],
        "planned_rounds": cell.planned_rounds,
        "seeds": len(cell.seeds),
        "planned_seeds": cell.planned_seeds,
        "broken_seeds": cell.broken_seeds,
        "smallest_gap": cell.gap,
        **{name: cell.mean(name)._asdict() for name in results.names},
        **{
            f"{name}_quantile": {
                "level": 1 - cell.delta,
                **cell.quantile(name).at(cell.column)._asdict(),
            }
            for name in (results.count, "mistakes")
        },
        "resolved": not cell.probed_seeds or cell.resolved[cell.column],
        **{name: cell.mean(name).value for name in ROLLOUT_RANGE if name in cell.curves},
        "coverage": _coverage(cell),
    }


def _approximations(results: Results) -> list[str]:
    leaps = sorted({cell.options.get("leap", 0) for cell in results.cells} - {0})
    found = [f"Leaping, at η = {leap:g}: the agent plans once an epoch." for leap in leaps]
    errors = [float(cell.average("integration_error")) for cell in results.cells]
    if (error := np.nanmax([0, *errors])) > 0:
        found.append(
            f"Particles stand in for the states, and leave an error of up to {error:.2g} in gaps. "
            "No count is exact at a smaller ε, and the smallest gap is left out."
        )
    if results.attributes.get("gap") == "rollout":
        found.append(
            "Rollout gaps: N_ε and regret are estimates. The rollout range is the count if every "
            "rollout within its noise of ε is decided one way or the other. Suboptimal rounds are "
            "those of the policy gap."
        )
    elif results.count == "n_epsilon":
        found.append(
            "N_ε is the theorem's count: the exact policy count, which holds each round's policy "
            "for ever, plus a correction from probed rounds. Intervals include the probes' noise."
        )
    else:
        found.append(
            "The policy count stands in for N_ε, which some or all of these runs lack. It takes "
            "the round's policy, held for ever, for the agent's own, and can be several times less."
        )
    if any(cell.probed_seeds and cell.mostly_noise.any() for cell in results.cells):
        found.append(
            "One seed's N_ε is mostly probing noise, so its quantile is that of the policy count, "
            "scaled by the ratio of the two means."
        )
    return found


def _notices(results: Results, cell: Cell) -> list[str]:
    no_quantile, _, unbounded = np.isnan(quantile_ranks(len(cell.seeds), cell.delta))
    found = {
        "Lost coverage: under 1−δ of the seeds kept it, so the theorem does not apply": (
            cell.lost_coverage
        ),
        "Some seeds lost coverage, though no more than δ of them": (
            cell.coverage.value < 1 and not cell.lost_coverage
        ),
        "Not settled: some counts are lower bounds, and stay out of fits": (
            "not settled" in map(cell.unfit, (results.count, "suboptimal"))
        ),
        "Too few probes to resolve N_ε, so only its range is given; add seeds": (
            cell.probed_seeds and not cell.broken_seeds and not cell.resolved[cell.column]
        ),
        "Too few seeds for the 1−δ quantile, which needs 1/δ": no_quantile,
        "Too few seeds to bound the 1−δ quantile from above, which needs about 3.7/δ": (
            unbounded and not no_quantile
        ),
        "Some plans met an empty confidence set": cell.count("empty_sets"),
    }
    return [*cell.faults, *(notice for notice, applies in found.items() if applies)]


def _warnings(results: Results, names: list[str]) -> list[str]:
    affected = {"Unfinished: nothing has been measured": names[len(results.cells) :]}
    for name, cell in zip(names, results.cells, strict=False):
        for notice in _notices(results, cell):
            affected.setdefault(notice, []).append(name)

    def listed(cells: list[str]) -> str:
        if len(cells) == len(names):
            return "in every cell"
        rest = f"; and {len(cells) - _NAMED_CELLS:,} more" if len(cells) > _NAMED_CELLS else ""
        return f"in {len(cells):,} of {len(names):,} cells: {'; '.join(cells[:_NAMED_CELLS])}{rest}"

    notices = [f"{notice} ({listed(cells)})." for notice, cells in affected.items() if cells]
    return [*filter(None, [results.attributes.get("damage")]), *notices]


def statistics(data: xr.Dataset | Results, *, epsilon: float | None = None) -> dict[str, Any]:
    """Each cell's totals, the fitted exponents and the paired differences, as in `--json`.

    Args:
        data: from `load` or `sweep`, or a selection of it.
        epsilon: the ε of N_ε; by default the smallest at which the most cells can be fitted.

    Example:
        >>> import ucljax
        >>> data = ucljax.sweep("hard", d=[2, 3], seeds=4, rounds=100, progress=False)
        >>> [cell["seeds"] for cell in ucljax.report.statistics(data)["cells"]]
        [4, 4]
    """
    results = results_of(data, epsilon)
    _, names = labels(results, [cell.options for cell in results.cells] + results.unstarted)
    lines = {
        name: envelopes(results) if name == GAP else lines_along(results, name) for name in LAWS
    }
    warnings = _warnings(results, names)
    for option, found in lines.items():
        if not found and option in (GAP, *results.swept):
            varied = "the smallest gap, as by separation" if option == GAP else option
            warnings.append(f"No exponent in {LAWS[option][0]}: no cells differ only in {varied}.")

    differences = []
    for group in (model.cells for model in rivals(results)):
        shared, (reference, *others) = labels(results, [cell.options for cell in group])
        differences += [
            {
                "held_fixed": shared,
                "agent": name,
                "reference": reference,
                "options": cell.options,
                **difference(cell, group[0], list(results.names)),
                "coverage": _coverage(cell),
                "reference_coverage": _coverage(group[0]),
            }
            for cell, name in zip(group[1:], others, strict=True)
        ]
    found_statistics = {
        "family": results.attributes.get("family"),
        "epsilon": results.epsilon,
        "count": results.count,
        "names": results.names,
        "confidence": CONFIDENCE,
        "approximations": _approximations(results),
        "warnings": warnings,
        "cells": [_row(results, *pair) for pair in zip(results.cells, names, strict=False)],
        "fits": [
            fit(results, line, quantity)
            for option, found in lines.items()
            for line in found
            for quantity in fitted_quantities(results, option)
        ],
        "differences": differences,
    }
    return plain(found_statistics)
