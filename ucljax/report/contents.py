"""Which figures a study gets, split into panels that stay legible."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ucljax.report import figures
from ucljax.report.drawing import legible
from ucljax.report.inference import LAWS, fit
from ucljax.report.lines import GAP, Line, envelopes, gaps_differ, lines_along, rivals
from ucljax.report.results import Results, groups
from ucljax.sweeps.summary import Cell

_MOST_PANELS = 4
_MOST_FIGURES = 32  # drawing takes most of the time of a report
_MANY_CELLS = 250  # beyond this, panels could only ever show a sample
_MOST_ROWS = 40


class Topic(NamedTuple):
    """A kind of figure, and the cells of each of its panels."""

    name: str
    heading: str
    caption: str
    draw: Callable[..., None]  # of the results and an axis
    panels: list[list[Cell]]
    rows: Callable[[Results], int] = lambda _: 0  # of labels, which set the figure's height


def _split[Item: Any](
    results: Results, series: list[Item], preferred: Sequence[list[Item]] = ()
) -> list[list[Item]]:
    """Cover cells or lines with few panels, each along one option or across agents."""
    if legible([one.options for one in series]):
        return [series] if series else []
    agent_side = set(results.agent_options)
    freedoms = [agent_side, agent_side - {"radius_scale"}, *({n} for n in (*results.swept, GAP))]
    candidates = [*preferred, *(group for free in freedoms for group in groups(series, free))]
    candidates = [group for group in candidates if legible([one.options for one in group])]
    candidates += [[one] for one in series]
    left, panels = set(series), list[list[Item]]()
    while left and len(panels) < _MOST_PANELS:
        panels.append(max(candidates, key=lambda group: len(left.intersection(group))))
        left -= set(panels[-1])
    return panels + [[one] for one in series if one in left]  # for the page to count


def _of_cells(results: Results, cells: list[Cell]) -> list[list[Cell]]:
    lines = (line for n in results.model_options for line in lines_along(results.only(cells), n))
    return _split(results, cells, [line.cells for line in lines if GAP in line.options])


def _of_lines(results: Results, lines: list[Line]) -> list[list[Cell]]:
    return [[cell for line in panel for cell in line.cells] for panel in _split(results, lines)]


def _of_rows(rows: Sequence[list[Cell]]) -> list[list[Cell]]:
    starts = range(0, len(rows), _MOST_ROWS)
    return [[cell for row in rows[i : i + _MOST_ROWS] for cell in row] for i in starts]


def _words(results: Results, quantity: str) -> tuple[str, str]:
    """A quantity in a file's name, and at the start of a heading."""
    name = results.names[quantity]
    return "mistakes" if quantity == results.count else quantity, name[0].upper() + name[1:]


def _against_options(results: Results) -> Iterator[tuple[int, Topic]]:
    """Each with the most points in a law of the count, for the best one to open the page."""
    for number, option in enumerate(results.swept, 1):
        lines = lines_along(results, option)
        # Two values of an agent's option are an ablation, which the agents' figure shows.
        if option not in results.model_options and all(len(line.cells) < 3 for line in lines):
            continue
        axis = "H" if option == "gamma" else option
        name = axis if re.fullmatch(r"[a-z0-9_]{1,40}|H", axis) else f"option-{number}"
        for quantity in (results.count, *["suboptimal"] * (option in LAWS), "regret"):
            lawful = quantity == results.count and option in LAWS
            laws = (fit(results, line, quantity) for line in lines if lawful)
            points = [len(law["points"]) for law in laws if not math.isnan(law["exponent"])]
            file, words = _words(results, quantity)
            yield (
                max(points, default=0),
                Topic(
                    f"{file}-vs-{name}",
                    f"{words} against {axis}",
                    "Means over seeds, at each cell's last round.",
                    functools.partial(figures.against_option, option=option, quantity=quantity),
                    _of_lines(results, lines),
                ),
            )


def _agents(results: Results) -> Iterator[Topic]:
    panels = [
        rows
        for cells in _of_lines(results, rivals(results))
        for rows in _of_rows(groups(cells, results.model_options))
    ]
    for quantity in (results.count, "regret"):
        file, words = _words(results, quantity)
        yield Topic(
            f"agents-{file}",
            f"{words}, with agents side by side",
            "Means at each cell's last round. Coverage is bold where it is below 1−δ, and n/a "
            "for an agent without confidence sets.",
            functools.partial(figures.agents, quantity=quantity),
            panels,
            lambda panel: len(groups(panel.cells, panel.model_options)),
        )


def _coverage(results: Results) -> Topic:
    """Against an option whose lines pass through every cell, the radius scale if it can be."""
    covered = figures.with_sets(results)
    caption = "Whether θ* lay in every set at every checkpoint, with Clopper-Pearson intervals."
    topic = Topic("coverage", "Coverage", caption, figures.coverage, [])
    spanning = {
        option: lines
        for option in results.swept
        if (lines := lines_along(covered, option))
        and len({cell for line in lines for cell in line.cells}) == len(covered.cells)
    }
    lengths = {option: max(len(line.cells) for line in lines) for option, lines in spanning.items()}
    option = "radius_scale"
    if lengths.get(option, 0) < 3:
        option = max(lengths, key=lengths.__getitem__, default=option)
    if lengths.get(option, 0) >= 3:
        draw = functools.partial(figures.coverage, option=option)
        return topic._replace(draw=draw, panels=_of_lines(results, spanning[option]))
    rows = _of_rows([[cell] for cell in covered.cells])
    return topic._replace(panels=rows, rows=lambda panel: len(panel.cells))


def topics(results: Results) -> list[tuple[Topic, int]]:
    """The topics that have panels, each with the number of cells that did not fit in them."""
    by_cell = _of_cells(results, results.cells)
    spread = [p for p in by_cell if gaps_differ(np.concatenate([cell.gaps for cell in p]))]
    swept = sorted(_against_options(results), key=lambda pair: -pair[0])
    found = [
        *(topic for points, topic in swept if points),
        Topic(
            "mistakes-vs-epsilon",
            f"{_words(results, results.count)[1]} against ε",
            "The theorem bounds the 1−δ quantile. One model's curve flattens once ε is below its "
            "smallest gap, so no exponent is fitted here.",
            figures.mistakes_against_epsilon,
            by_cell,
        ),
        Topic(
            "envelope",
            "The envelope over models",
            "One model's count stops growing as ε falls below its gaps, so the 1/ε² law shows "
            "across models.",
            figures.envelope,
            _of_lines(results, envelopes(results)) or spread or by_cell[:1],
        ),
        *(
            Topic(
                f"{_words(results, quantity)[0]}-vs-rounds",
                f"{_words(results, quantity)[1]} against rounds",
                "Means over seeds. A filled marker ends a total that has settled.",
                functools.partial(figures.against_rounds, quantity=quantity),
                by_cell,
            )
            for quantity in (results.count, "regret")
        ),
        *(topic for points, topic in swept if not points),
        *_agents(results),
        Topic(
            "samples-per-level",
            "Samples per level",
            "By the last round, for agents that have levels.",
            figures.samples_per_level,
            _of_cells(results, list(filter(figures.has_levels, results.cells))),
        ),
        _coverage(results),
    ]
    most = _MOST_PANELS if len(results.cells) <= _MANY_CELLS else 1
    while most > 1 and sum(len(topic.panels[:most]) for topic in found) > _MOST_FIGURES:
        most -= 1

    def omitted(topic: Topic) -> int:
        return len(set().union(*topic.panels[most:]).difference(*topic.panels[:most]))

    return [(t._replace(panels=t.panels[:most]), omitted(t)) for t in found if t.panels]
