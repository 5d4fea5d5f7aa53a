"""Which cells belong on one line, and which agents are compared."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ucljax.report.results import Results, groups, varying
from ucljax.sweeps.summary import Cell, Options

GAP = "smallest_gap"
GAP_TOLERANCE = 1.05  # the largest ratio of gaps that count as the same

_SIZES = ("d", "gamma", "states", "actions")


@dataclasses.dataclass(eq=False)
class Line:
    """Cells in increasing order of `along`, an option or the smallest gap."""

    along: str
    options: Options  # that are held fixed
    cells: list[Cell]

    @property
    def x(self) -> np.ndarray:
        """Each cell's place on the line. That of γ is H."""
        if self.along == GAP:
            return np.array([cell.gap for cell in self.cells])
        values = np.array([cell.options[self.along] for cell in self.cells], float)
        return 1 / (1 - values) if self.along == "gamma" else values


def is_number(value: object) -> bool:
    """Whether an option's value has a place on an axis."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def gaps_differ(gaps: np.ndarray) -> bool:
    """Whether gaps differ beyond the tolerance, anywhere down the first axis."""
    return bool((gaps.max(axis=0) > GAP_TOLERANCE * gaps.min(axis=0)).any())


def grouped(cells: Sequence[Cell], free: Sequence[str], along: str = "") -> Iterator[Line]:
    """The sets of cells that differ only in the `free` options, in the study's order."""
    for group in groups(cells, free):
        yield Line(along, {n: v for n, v in group[0].options.items() if n not in free}, group)


def _gap_options(results: Results) -> list[str]:
    """The options that move the gap of a model of one size: `separation`, or a user's own."""
    return [name for name in results.model_options if name not in _SIZES]


def _with_gaps(cells: Sequence[Cell]) -> list[Cell]:
    return sorted((cell for cell in cells if 0 < cell.gap < math.inf), key=lambda cell: cell.gap)


def _at_one_gap(cells: list[Cell], option: str) -> Iterator[list[Cell]]:
    """Disjoint sets of cells with the same gap and distinct values of `option`, largest first."""
    while cells := _with_gaps(cells):
        gaps = np.array([cell.gap for cell in cells])
        ends = np.searchsorted(gaps, GAP_TOLERANCE * gaps, side="right")
        windows = (cells[start:end] for start, end in enumerate(ends))
        window = max(
            windows, key=lambda w: (len({c.options[option] for c in w}), w[0].gap / w[-1].gap)
        )
        middle = window[len(window) // 2].gap
        nearest_last = sorted(window, key=lambda cell: -abs(cell.gap - middle))
        chosen = {cell.options[option]: cell for cell in nearest_last}
        if len(chosen) < 2:
            return
        yield list(chosen.values())
        cells = [cell for cell in cells if cell not in window]


def lines_along(results: Results, option: str) -> list[Line]:
    """Cells that differ in `option` alone, or also in what keeps their smallest gap the same."""
    cells = [cell for cell in results.cells if is_number(cell.options.get(option))]
    found = [line for line in grouped(cells, [option], option) if len(line.cells) > 1]
    if option in _SIZES and (compensating := _gap_options(results)):
        found[:0] = [
            Line(option, line.options | {GAP: float(np.mean([cell.gap for cell in held]))}, held)
            for line in grouped(cells, [option, *compensating])
            for held in _at_one_gap(line.cells, option)
            if len(varying([cell.options for cell in held])) > 1
        ]
    for line in found:
        line.cells.sort(key=lambda cell: cell.options[option])
    # Two cells of longer lines can share a separation or a gap by chance.
    on_longer = {cell for line in found if len(line.cells) > 2 for cell in line.cells}
    return [line for line in found if len(line.cells) > 2 or on_longer.isdisjoint(line.cells)]


def envelopes(results: Results) -> list[Line]:
    """Models of one size and discount, met by one agent, whose smallest gaps differ."""
    sets = grouped(results.cells, _gap_options(results))
    lines = (Line(GAP, line.options, _with_gaps(line.cells)) for line in sets)
    return [line for line in lines if line.cells and gaps_differ(line.x)]


def rivals(results: Results) -> list[Line]:
    """Each model that several agents met, with their cells. The first is the reference."""
    return [line for line in grouped(results.cells, results.agent_options) if len(line.cells) > 1]
