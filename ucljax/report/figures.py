"""The figures. Each takes a dataset from `load` or `sweep`, or a selection of it, and an axis.

A `quantity` is "n_epsilon", "mistakes", "suboptimal" or "regret". By default it is N_ε or, unless
every cell has that, the policy count.
"""

import math
from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib import ticker
from matplotlib.axes import Axes

from ucljax.report.drawing import Canvas, literal
from ucljax.report.inference import LAWS, fit, fitted_quantities, remarks
from ucljax.report.labels import coverage_text, exponent_text, labels, number, raised
from ucljax.report.lines import GAP, Line, envelopes, gaps_differ, grouped, lines_along
from ucljax.report.results import COUNTS, Results, results_of, varying
from ucljax.sweeps.intervals import Estimate
from ucljax.sweeps.summary import ROLLOUT_RANGE, Cell

Data = xr.Dataset | Results

_AXIS_NAMES = {"gamma": "H = 1/(1−γ)", "radius_scale": "radius scale", "separation": "separation Δ"}
_SCATTERED_SEEDS = 1500
_COVERAGE = "share of seeds that kept coverage"
_RANGE = "rollout range"
_INVERSE_SQUARE = (-2, "1/ε²")


def _name(results: Results, quantity: str, *, at_epsilon: bool = True) -> str:
    if quantity not in results.names:
        raise ValueError(f"quantity must be one of {', '.join(results.names)}, got {quantity!r}")
    at = f" at ε = {number(results.epsilon)}" if quantity in COUNTS and at_epsilon else ""
    return results.names[quantity].replace("N_ε", r"$N_\varepsilon$") + at


def _means(cells: Sequence[Cell], quantity: str) -> Estimate:
    return Estimate(*map(np.array, zip(*(cell.mean(quantity) for cell in cells), strict=True)))


def _canvas(ax: Axes, results: Results, series: Sequence[Cell] | Sequence[Line]) -> Canvas:
    """A canvas that gives coverage wherever agents are compared or it was lost."""
    options = [one.options for one in series]
    members = [one.cells if isinstance(one, Line) else [one] for one in series]
    canvas, cells = Canvas(ax, results, options), [cell for own in members for cell in own]
    compared = set(varying(options)) - {*results.model_options, GAP}
    if compared or any(cell.lost_coverage for cell in cells):
        texts = [coverage_text(own) for own in members]
        if canvas.ramp or len(set(texts)) == 1:
            canvas.notes.append(f"Coverage: {coverage_text(cells)}.")
        else:
            canvas.labels = [
                f"{a}, coverage {b}" for a, b in zip(canvas.labels, texts, strict=True)
            ]
    return canvas


def _draw_means(
    canvas: Canvas, series: int, x: np.ndarray, cells: Sequence[Cell], quantity: str, line: str
) -> None:
    bars = canvas.sideways or quantity == "coverage"
    canvas.curve(series, x, _means(cells, quantity), line=line, bars=bars)
    if quantity == "mistakes" and ROLLOUT_RANGE[0] in cells[0].curves:
        low, high = (_means(cells, end).value for end in ROLLOUT_RANGE)
        canvas.ends(series, x, low, high, _RANGE)


def _draw_lines(canvas: Canvas, results: Results, lines: Sequence[Line], quantity: str) -> None:
    """Each line, with its fitted law and all that limits the fit."""
    canvas.ticks = () if lines[0].along == GAP else [x for line in lines for x in line.x]
    fitted = quantity in fitted_quantities(results, lines[0].along) and not canvas.ramp
    names, limits = [label.partition(", coverage")[0] for label in canvas.labels], []
    for index, line in enumerate(lines):
        _draw_means(canvas, index, line.x, line.cells, quantity, "-")
        law = fit(results, line, quantity) if fitted else {}
        limits.append(remarks(law) if law else [])
        if not math.isnan(law.get("exponent", math.nan)):
            points = np.geomspace(law["points"][0], law["points"][-1], 16)
            x = 1 / points if line.along == GAP else points
            y = law["factor"] * points ** law["exponent"]
            canvas.mark(index, x, y, "fitted power law", ls="--", lw=0.8)
            canvas.labels[index] += f", exponent {exponent_text(law)}"
    cells = (cell for line in lines for cell in line.cells if not cell.broken_seeds)
    if quantity == "n_epsilon" and not all(cell.resolved[cell.column] for cell in cells):
        canvas.notes.append("Some points had too few probes: read their band, not their marker.")
    shared = [remark for remark in limits[0] if all(remark in own for own in limits)]
    canvas.notes += [f"{remark[0].upper()}{remark[1:]}." for remark in shared]
    for label, own in zip(names, limits, strict=True):
        if rest := [remark for remark in own if remark not in shared]:
            canvas.notes.append(f"{label}: {'; '.join(rest)}.")


def mistakes_against_epsilon(data: Data, ax: Axes) -> None:
    """N_ε against ε: each cell's mean and 1−δ quantile over seeds.

    >>> import matplotlib.figure, ucljax
    >>> data = ucljax.sweep("hard", d=[2, 3], seeds=4, rounds=100, progress=False)
    >>> ax = matplotlib.figure.Figure().subplots()
    >>> ucljax.report.mistakes_against_epsilon(data, ax)
    >>> ax.get_xlabel()
    'ε'
    """
    results = results_of(data)
    canvas, order = _canvas(ax, results, results.cells), np.argsort(results.epsilons)
    x = results.epsilons[order]
    canvas.explain("mean", ls="-")
    for index, cell in enumerate(results.cells):
        canvas.curve(index, x, cell.curves[results.count].at(np.s_[-1, order]))
        if np.isfinite((quantile := cell.quantile(results.count)).value).any():
            canvas.curve(index, x, quantile.at(order), line="--")
            canvas.explain("1−δ quantile", ls="--")
        if results.count == "mistakes" and ROLLOUT_RANGE[0] in cell.curves:
            low, high = (cell.curves[end].value[-1, order] for end in ROLLOUT_RANGE)
            canvas.ends(index, x, low, high, _RANGE)
    if any(len(cell.seeds) * cell.delta < 1 - 1e-9 for cell in results.cells):
        canvas.notes.append("Too few seeds for a quantile.")
    elif results.names[results.count] == "N_ε" and any(c.mostly_noise.any() for c in results.cells):
        canvas.notes.append("Quantiles are the policy count's, scaled by the ratio of the means.")
    canvas.guides = [_INVERSE_SQUARE]
    canvas.finish("ε", _name(results, results.count, at_epsilon=False))


def envelope(data: Data, ax: Axes) -> None:
    """Suboptimal rounds against the smallest gap, over models.

    Where no option moves the gap alone, every cell is a point, and random models are scattered.

    >>> import matplotlib.figure, ucljax
    >>> data = ucljax.sweep("hard", d=[2, 3], seeds=4, rounds=100, progress=False)
    >>> ax = matplotlib.figure.Figure().subplots()
    >>> ucljax.report.envelope(data, ax)
    >>> ax.get_xlabel()
    'smallest gap'
    """
    results = results_of(data)
    lines = envelopes(results)
    canvas = _canvas(ax, results, lines or results.cells)
    if lines:
        _draw_lines(canvas, results, lines, "suboptimal")
    else:
        canvas.notes.append("No fit: no option moves the gap alone.")
    for index, cell in enumerate([] if lines else results.cells):
        if not 0 < cell.gap < math.inf or cell.broken_seeds:
            continue
        shown = np.flatnonzero(cell.gaps > 0)[: max(1, _SCATTERED_SEEDS // len(results.cells))]
        if gaps_differ(cell.gaps[shown]):
            steady, counts = cell.mean("suboptimal").settled, cell.finals["suboptimal"][shown]
            text = "one seed's model" + ("" if steady else ": a lower bound")
            style = {"marker": "." if steady else "2", "ms": 4, "alpha": 0.4, "zorder": 1}
            canvas.mark(index, cell.gaps[shown], counts, text, **style)
        _draw_means(canvas, index, np.array([cell.gap]), [cell], "suboptimal", "")
    canvas.guides = [_INVERSE_SQUARE]
    canvas.finish("smallest gap", _name(results, "suboptimal"))


def against_rounds(
    data: Data, ax: Axes, quantity: str | None = None, *, epsilon: float | None = None
) -> None:
    """A quantity's mean as rounds go by.

    >>> import matplotlib.figure, ucljax
    >>> data = ucljax.sweep("hard", d=[2, 3], seeds=4, rounds=100, progress=False)
    >>> ax = matplotlib.figure.Figure().subplots()
    >>> ucljax.report.against_rounds(data, ax, "regret")
    >>> ax.get_xlabel()
    'rounds'
    """
    results = results_of(data, epsilon)
    quantity = quantity or results.count
    name, canvas = _name(results, quantity), _canvas(ax, results, results.cells)
    for index, cell in enumerate(results.cells):
        canvas.curve(index, cell.rounds.astype(float), cell.curve(quantity), marked=np.s_[-1:])
    canvas.guides = [(0.5, "√rounds")] if quantity == "regret" else []
    canvas.finish("rounds", name)


def _lines(results: Results, option: str) -> list[Line]:
    if lines := lines_along(results, option):
        return lines
    raise ValueError(f"no cells differ only in a numeric option {option!r}")


def against_option(
    data: Data, ax: Axes, option: str, quantity: str | None = None, *, epsilon: float | None = None
) -> None:
    """A quantity's mean against a swept option; "gamma" gives H.

    >>> import matplotlib.figure, ucljax
    >>> data = ucljax.sweep("hard", d=[2, 3], seeds=4, rounds=100, progress=False)
    >>> ax = matplotlib.figure.Figure().subplots()
    >>> ucljax.report.against_option(data, ax, "d", "regret")
    >>> ax.get_xlabel()
    'd'
    """
    results = results_of(data, epsilon)
    quantity = quantity or results.count
    name, lines = _name(results, quantity), _lines(results, option)
    canvas = _canvas(ax, results, lines)
    _draw_lines(canvas, results, lines, quantity)
    if quantity in fitted_quantities(results, option):
        variable, exponents = LAWS[option]
        canvas.guides = [(exponent, variable + raised(exponent)) for exponent in exponents]
    canvas.finish(literal(_AXIS_NAMES.get(option, option)), name)


def _label_rows(ax: Axes, names: Sequence[str]) -> None:
    ax.set_yticks(range(len(names)), list(map(literal, names)), fontsize="small")
    ax.set_ylim(len(names) - 0.5, -0.5)


def agents(
    data: Data, ax: Axes, quantity: str | None = None, *, epsilon: float | None = None
) -> None:
    """Agents side by side: a row for each with its coverage, and a colour for each model.

    >>> import matplotlib.figure, ucljax
    >>> data = ucljax.sweep("hard", d=[2, 3], seeds=4, rounds=100, progress=False)
    >>> ax = matplotlib.figure.Figure().subplots()
    >>> ucljax.report.agents(data, ax, "regret")
    >>> ax.get_xlabel()
    'regret'
    """
    results = results_of(data, epsilon)
    quantity = quantity or results.count
    name, rows = _name(results, quantity), list(grouped(results.cells, results.model_options))
    models = list(grouped(results.cells, results.agent_options))
    canvas = Canvas(ax, results, [model.options for model in models], sideways=True)
    shared, names = labels(results, [row.options for row in rows])
    canvas.title = ", ".join(filter(None, [canvas.title, shared]))
    row_of = {cell: index for index, row in enumerate(rows) for cell in row.cells}
    for index, model in enumerate(models):
        places = np.array([row_of[cell] for cell in model.cells])
        shift = 0.6 * ((index + 0.5) / len(models) - 0.5)
        _draw_means(canvas, index, places + shift, model.cells, quantity, "")
    _label_rows(ax, names)
    margin = ax.get_yaxis_transform()
    ax.text(1.03, 1, "coverage", transform=ax.transAxes, va="bottom", fontsize="small")
    for index, row in enumerate(rows):
        weight = "bold" if any(cell.lost_coverage for cell in row.cells) else "normal"
        text = coverage_text(row.cells)
        ax.text(1.03, index, text, transform=margin, va="center", fontsize="small", weight=weight)
    canvas.finish(name, "", log="x", named=len(models) > 1)


def samples_per_level(data: Data, ax: Axes) -> None:
    """The mean number of samples that each level was given by the last round.

    >>> import matplotlib.figure, ucljax
    >>> data = ucljax.sweep("hard", d=[2, 3], seeds=4, rounds=100, progress=False)
    >>> ax = matplotlib.figure.Figure().subplots()
    >>> ucljax.report.samples_per_level(data, ax)
    >>> ax.get_xlabel()
    'level'
    """
    results = results_of(data)
    cells = [cell for cell in results.cells if has_levels(cell)] or results.cells
    canvas = _canvas(ax, results, cells)
    for index, cell in enumerate(cells):
        used = len(np.trim_zeros(np.nan_to_num(cell.level_samples.value), "b")) or 1
        canvas.curve(index, np.arange(used) + 1.0, cell.level_samples.at(np.s_[:used]))
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    canvas.finish("level", "samples", log="y")


def has_levels(cell: Cell) -> bool:
    """Whether the cell's agent sorted samples into levels."""
    return not cell.broken_seeds and bool((cell.level_samples.value > 0).any())


def with_sets(results: Results) -> Results:
    """The cells that have a coverage."""
    return results.only(cell for cell in results.cells if not math.isnan(cell.coverage.value))


def coverage(data: Data, ax: Axes, option: str | None = None) -> None:
    """Coverage with binomial intervals, against `option` or else with a row for each cell.

    >>> import matplotlib.figure, ucljax
    >>> data = ucljax.sweep("hard", d=[2, 3], seeds=4, rounds=100, progress=False)
    >>> ax = matplotlib.figure.Figure().subplots()
    >>> ucljax.report.coverage(data, ax)
    >>> ax.get_xlabel()
    'share of seeds that kept coverage'
    """
    results = with_sets(results_of(data))
    if not results.cells:
        raise ValueError("no cell has confidence sets, so there is no coverage to draw")
    lines = _lines(results, option) if option else []
    canvas = Canvas(ax, results, [line.options for line in lines] or [{}], sideways=not option)
    for delta in {cell.delta for cell in results.cells}:
        (ax.axhline if option else ax.axvline)(1 - delta, color="black", ls=":", lw=1.1)
    canvas.explain("1−δ", color="black", ls=":", lw=1.1)
    if option:
        _draw_lines(canvas, results, lines, "coverage")
        canvas.finish(literal(_AXIS_NAMES.get(option, option)), _COVERAGE, log="x")
    else:
        canvas.title, names = labels(results, [cell.options for cell in results.cells])
        _draw_means(canvas, 0, np.arange(len(names), dtype=float), results.cells, "coverage", "")
        _label_rows(ax, names)
        canvas.finish(_COVERAGE, "", log="", named=False)
