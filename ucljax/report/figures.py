"""The figures. Each takes a dataset from `load` or `sweep`, or a selection of it, and an axis."""

import math
from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib import ticker
from matplotlib.axes import Axes

from ucljax.report.drawing import Canvas, literal, scale_for
from ucljax.report.inference import LAWS, fit, fitted_quantities
from ucljax.report.labels import QUANTITIES, coverage_text, exponent_text, labels, number
from ucljax.report.lines import GAP, Line, envelopes, gaps_differ, lines_along
from ucljax.report.results import Results, groups, results_of, varying
from ucljax.sweeps.intervals import Estimate
from ucljax.sweeps.summary import ROLLOUT_RANGE, Cell

Data = xr.Dataset | Results

_AXIS_NAMES = {"gamma": "H = 1/(1−γ)", "radius_scale": "radius scale", "separation": "separation Δ"}
_SCATTERED_SEEDS = 1500
_COVERAGE = "share of seeds that kept coverage"


def _name(results: Results, quantity: str, *, at_epsilon: bool = True) -> str:
    if quantity not in QUANTITIES:
        raise ValueError(f"quantity must be one of {', '.join(QUANTITIES)}, got {quantity!r}")
    name = QUANTITIES[quantity]
    if quantity == "mistakes" and at_epsilon:
        name += f" at ε = {number(results.epsilon)}"
    estimated = results.attributes.get("gap") == "rollout" and quantity != "suboptimal"
    return f"{name} (estimated)" if estimated else name


def _means(cells: Sequence[Cell], quantity: str) -> Estimate:
    return Estimate(*map(np.array, zip(*(cell.mean(quantity) for cell in cells), strict=True)))


def _canvas(ax: Axes, results: Results, series: Sequence[Cell] | Sequence[Line]) -> Canvas:
    """A canvas whose labels give coverage wherever agents are compared or it was lost."""
    options = [one.fixed if isinstance(one, Line) else one.options for one in series]
    members = [one.cells if isinstance(one, Line) else [one] for one in series]
    canvas = Canvas(ax, results, options)
    compared = set(varying(options)) - {*results.model_options, GAP}
    if compared or any(cell.lost_coverage for cells in members for cell in cells):
        for index, cells in enumerate(members):
            canvas.labels[index] += f", coverage {coverage_text(cells)}"
        if canvas.ramp:
            canvas.explain(f"coverage {coverage_text(c for cells in members for c in cells)}")
    return canvas


def _draw_lines(canvas: Canvas, results: Results, lines: Sequence[Line], quantity: str) -> None:
    places = np.concatenate([line.x for line in lines])
    canvas.ax.set_xscale(**scale_for(places))
    canvas.x_ticks = () if lines[0].along == GAP else places.tolist()
    for index, line in enumerate(lines):
        canvas.curve(index, line.x, _means(line.cells, quantity), bars=quantity == "coverage")
        for name in ROLLOUT_RANGE:
            if quantity == "mistakes" and name in line.cells[0].curves:
                canvas.rollout_range(index, line.x, _means(line.cells, name).value)
        if quantity in fitted_quantities(line.along) and not canvas.ramp:
            law = fit(results, line, quantity)
            if not math.isnan(law["exponent"]):
                text = exponent_text(law["exponent"], law["low"], law["high"])
                moving = "; gap not fixed" if law["gap_moves"] else ""
                canvas.labels[index] += f"\nexponent {text}{moving}"


def mistakes_against_epsilon(data: Data, ax: Axes) -> None:
    """N_ε against ε: each cell's mean and 1−δ quantile over seeds."""
    results = results_of(data)
    canvas, order = _canvas(ax, results, results.cells), np.argsort(results.epsilons)
    x = results.epsilons[order]
    ax.set(xscale="log", yscale="log")
    canvas.explain("mean", linestyle="-")
    for index, cell in enumerate(results.cells):
        canvas.curve(index, x, cell.curves["mistakes"].at(np.s_[-1, order]))
        if np.isfinite(cell.quantile.value).any():
            canvas.curve(index, x, cell.quantile.at(order), line="--")
            canvas.explain("1−δ quantile", linestyle="--")
        elif not cell.broken_seeds:
            canvas.explain("too few seeds for a quantile")
        for name in ROLLOUT_RANGE:
            if name in cell.curves:
                canvas.rollout_range(index, x, cell.curves[name].value[-1, order])
    canvas.guide(-2, "theorem: 1/ε²")
    canvas.finish("ε", _name(results, "mistakes", at_epsilon=False))


def envelope(data: Data, ax: Axes) -> None:
    """Suboptimal rounds against the smallest gap, over models.

    Where no option moves the gap alone, every cell is a point, and random models are scattered.
    """
    results = results_of(data)
    lines = envelopes(results)
    canvas = _canvas(ax, results, lines or results.cells)
    ax.set(xscale="log", yscale="log")
    if lines:
        _draw_lines(canvas, results, lines, "suboptimal")
    else:
        canvas.explain("no fit: no option moves the gap alone")
    for index, cell in enumerate([] if lines else results.cells):
        if not 0 < cell.gap < math.inf:
            continue
        canvas.curve(index, np.array([cell.gap]), _means([cell], "suboptimal"))
        shown = slice(max(1, _SCATTERED_SEEDS // len(results.cells)))
        gaps, counts = cell.gaps[shown], cell.finals["suboptimal"][shown]
        visible = (counts > 0) & (gaps > 0)
        if visible.any() and gaps_differ(gaps):
            steady = cell.mean("suboptimal").settled
            marker, colour = "." if steady else "2", canvas.styles[index]["color"]
            canvas.drawn.append((gaps[visible], counts[visible]))
            ax.plot(*canvas.drawn[-1], marker, color=colour, markersize=4, alpha=0.4, zorder=1)
            text = "one seed's model" + ("" if steady else ": a lower bound")
            canvas.explain(text, marker=marker)
    canvas.guide(-2, "theorem: 1/ε²")
    canvas.finish("smallest gap", _name(results, "suboptimal"))


def against_rounds(
    data: Data, ax: Axes, quantity: str = "mistakes", *, epsilon: float | None = None
) -> None:
    """The mean of "mistakes", "suboptimal" or "regret" as rounds go by."""
    results = results_of(data, epsilon)
    name, canvas = _name(results, quantity), _canvas(ax, results, results.cells)
    ax.set(xscale="log", yscale="log")
    for index, cell in enumerate(results.cells):
        canvas.curve(index, cell.rounds.astype(float), cell.curve(quantity), marked=np.s_[-1:])
    if quantity == "regret":
        canvas.guide(0.5, "slope 1/2")
    canvas.finish("rounds", name)


def _lines(results: Results, option: str) -> list[Line]:
    if lines := lines_along(results, option):
        return lines
    raise ValueError(f"no cells differ only in a numeric option {option!r}")


def against_option(
    data: Data, ax: Axes, option: str, quantity: str = "mistakes", *, epsilon: float | None = None
) -> None:
    """The mean of "mistakes", "suboptimal" or "regret" against a swept option; "gamma" gives H."""
    results = results_of(data, epsilon)
    name, lines = _name(results, quantity), _lines(results, option)
    canvas = _canvas(ax, results, lines)
    ax.set_yscale("log")
    _draw_lines(canvas, results, lines, quantity)
    if quantity in fitted_quantities(option):
        variable, exponents = LAWS[option]
        for exponent, dashes in zip(exponents, (":", "-."), strict=False):
            canvas.guide(exponent, f"theorem: {variable}{'⁰¹²³⁴⁵⁶'[exponent]}", dashes)
    canvas.finish(literal(_AXIS_NAMES.get(option, option)), name)


def _bars(canvas: Canvas, series: int, rows: np.ndarray, means: Estimate) -> None:
    """Horizontal intervals, for figures with a row per label."""
    canvas.ax.hlines(rows, means.low, means.high, colors=[canvas.styles[series]["color"]])
    canvas.points(series, means.value, rows, means.settled, bound=">")
    if np.isfinite(means.value).any():
        canvas.drawn.append((means.value, rows))


def _label_rows(ax: Axes, names: Sequence[str]) -> None:
    ax.set_yticks(range(len(names)), [literal(name, 60) for name in names], fontsize="small")
    ax.set_ylim(len(names) - 0.5, -0.5)


def agent_rows(results: Results) -> list[list[Cell]]:
    """The cells of each agent, over models."""
    found = groups([cell.options for cell in results.cells], results.model_options)
    return [[results.cells[index] for index in group] for group in found]


def agents(
    data: Data, ax: Axes, quantity: str = "mistakes", *, epsilon: float | None = None
) -> None:
    """Agents side by side: a row for each with its coverage, and a colour for each model."""
    results = results_of(data, epsilon)
    name, rows = _name(results, quantity), agent_rows(results)

    def part(cell: Cell, of_model: bool) -> dict[str, object]:
        return {n: v for n, v in cell.options.items() if (n in results.model_options) == of_model}

    models = [part(cell, of_model=True) for cell in results.cells]
    series = groups(models, [])
    canvas = Canvas(ax, results, [models[group[0]] for group in series])
    shared, names = labels(results, [part(row[0], of_model=False) for row in rows])
    canvas.title = ", ".join(filter(None, [canvas.title, shared]))
    row_of = {cell: index for index, row in enumerate(rows) for cell in row}
    ax.set_xscale(**scale_for(np.nan_to_num(_means(results.cells, quantity).value, nan=1)))
    for index, group in enumerate(series):
        cells = [results.cells[i] for i in group]
        places = np.array([row_of[c] for c in cells]) + 0.6 * ((index + 0.5) / len(series) - 0.5)
        _bars(canvas, index, places, _means(cells, quantity))
        for end in ROLLOUT_RANGE:
            if quantity == "mistakes" and end in cells[0].curves:
                canvas.rollout_range(index, _means(cells, end).value, places, "|")
    _label_rows(ax, names)
    margin = ax.get_yaxis_transform()
    ax.text(1.03, 1, "coverage", transform=ax.transAxes, va="bottom", fontsize="small")
    for index, row in enumerate(rows):
        weight = "bold" if any(cell.lost_coverage for cell in row) else "normal"
        text = coverage_text(row)
        ax.text(1.03, index, text, transform=margin, va="center", fontsize="small", weight=weight)
    canvas.finish(name, "", named=len(series) > 1, beside=1.22)


def samples_per_level(data: Data, ax: Axes) -> None:
    """The mean number of samples that each level was given by the last round."""
    results = results_of(data)
    cells = [cell for cell in results.cells if has_levels(cell)] or results.cells
    canvas = _canvas(ax, results, cells)
    ax.set_yscale("log")
    for index, cell in enumerate(cells):
        used = np.s_[: len(np.trim_zeros(np.nan_to_num(cell.level_samples.value), "b"))]
        samples = cell.level_samples.at(used)
        canvas.curve(index, np.arange(len(samples.value)) + 1.0, samples)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    canvas.finish("level", "samples")


def has_levels(cell: Cell) -> bool:
    """Whether the cell's agent sorted samples into levels."""
    return not cell.broken_seeds and bool((cell.level_samples.value > 0).any())


def with_sets(results: Results) -> Results:
    """The cells that have a coverage."""
    return results.only(cell for cell in results.cells if not math.isnan(cell.coverage.value))


def coverage(data: Data, ax: Axes, option: str | None = None) -> None:
    """Coverage with binomial intervals, against `option` or else with a row for each cell."""
    results = with_sets(results_of(data))
    if not results.cells:
        raise ValueError("no cell has confidence sets, so there is no coverage to draw")
    if option:
        lines = _lines(results, option)
        canvas = Canvas(ax, results, [line.fixed for line in lines])
        _draw_lines(canvas, results, lines, "coverage")
        axis_labels, rule = (literal(_AXIS_NAMES.get(option, option)), _COVERAGE), ax.axhline
    else:
        canvas = Canvas(ax, results, [{}])
        canvas.title, names = labels(results, [cell.options for cell in results.cells])
        _bars(canvas, 0, np.arange(len(names), dtype=float), _means(results.cells, "coverage"))
        _label_rows(ax, names)
        axis_labels, rule = (_COVERAGE, ""), ax.axvline  # type: ignore[assignment]
    for delta in {cell.delta for cell in results.cells}:
        rule(1 - delta, color="black", linestyle=":", linewidth=1.1)
    canvas.explain("1−δ", color="black", linestyle=":", linewidth=1.1)
    canvas.finish(*axis_labels, named=bool(option))
