"""The marks, colours and keys that all figures share."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.lines import Line2D

from ucljax.report.labels import labels, number, scientific, short
from ucljax.report.lines import is_number
from ucljax.report.results import Results, varying
from ucljax.sweeps.intervals import Estimate
from ucljax.sweeps.summary import Options

# Okabe and Ito's palette, without the yellow that fades on white. Markers repeat the distinction.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")
_MARKERS = "osDPXph*d"  # triangles are kept for lower bounds
_RAMP = ListedColormap(mpl.colormaps["viridis"](np.linspace(0, 0.9, 256)))
_GREY = "0.35"
_LABEL_WIDTH = 44
_MOST_TICKS = 8
_CHARACTERS_ACROSS = 42


def literal(text: str, width: int = _LABEL_WIDTH) -> str:
    """Text that Matplotlib shows as it is written, wrapped between settings."""
    lines: list[str] = []
    for part in text.split(", "):
        if lines and len(lines[-1]) + len(part) + 2 <= width:
            lines[-1] += f", {part}"
        else:
            lines += textwrap.wrap(part, width, max_lines=3, placeholder="…")
    return "\n".join(lines).replace("$", r"\$")


def ramp_option(options: Sequence[Options]) -> str | None:
    """The numeric option that tells many series apart on a colour bar, if there is one."""
    names = varying(options) if len(options) > len(COLOURS) else []
    ordered = len(names) == 1 and all(is_number(own.get(names[0])) for own in options)
    return names[0] if ordered else None


def legible(options: Sequence[Options]) -> bool:
    """Whether one figure can tell these series apart."""
    return len(options) <= len(COLOURS) or ramp_option(options) is not None


def _log_ticks(axis: Axis, places: Sequence[float]) -> None:
    """Few ticks in plain text, which costs a third of what Matplotlib's own do to draw."""
    low, high = axis.get_view_interval()
    steps = np.diff(np.log(np.unique(places)))
    widest = 2 + max((len(number(place)) for place in places), default=0)
    locator: ticker.Locator
    if len(places) and steps.min(initial=math.inf) > steps.sum() * widest / _CHARACTERS_ACROSS:
        locator = ticker.FixedLocator(np.unique(places).tolist())
    elif high < 5 * low:
        locator = ticker.MaxNLocator(5, integer=True)
    else:
        subs = (1, 2, 5) if high < 50 * low else (1, 3) if high < 500 * low else (1,)
        locator = ticker.LogLocator(subs=subs, numticks=_MOST_TICKS)
    axis.set_major_locator(locator)
    axis.set_minor_locator(ticker.NullLocator())
    powers = high >= 500 * low and not len(places)
    axis.set_major_formatter(lambda value, _: (scientific if powers else number)(value))


def scale_for(values: np.ndarray) -> dict[str, Any]:
    """The arguments of a logarithmic scale, which has a linear stretch if a value needs one."""
    if not (values <= 0).any():
        return {"value": "log"}
    return {"value": "symlog", "linthresh": np.abs(values[values != 0]).min(initial=1)}


class Canvas:
    """An axis, a style for each series, and the key that explains what was drawn."""

    def __init__(self, ax: Axes, results: Results, series: Sequence[Options]) -> None:
        self.ax = ax
        self.title, self.labels = labels(results, series)
        self.ramp = ramp_option(series)
        self.key: dict[str, Line2D] = {}
        self.drawn: list[tuple[np.ndarray, np.ndarray]] = []
        self.styles: list[dict[str, Any]] = [
            {"color": COLOURS[i % len(COLOURS)], "marker": _MARKERS[i % len(_MARKERS)]}
            for i in range(len(series))
        ]
        if self.ramp:
            values = np.array([own[self.ramp] for own in series], float)
            scale = LogNorm if 0 < 20 * values.min() < values.max() else Normalize
            self.shades = ScalarMappable(scale(values.min(), values.max()), _RAMP)
            self.styles = [{"color": c, "marker": "o"} for c in self.shades.to_rgba(values)]
        self.x_ticks: Sequence[float] = ()
        self.size = 3.0 if self.ramp else 4.5

    def explain(self, text: str, **style: Any) -> None:
        """Add an entry to the key, once."""
        self.key.setdefault(text, Line2D([], [], **{"color": _GREY, "linestyle": "", **style}))

    def points(self, series: int, x: Any, y: Any, settled: Any, bound: str = "^") -> None:
        """Filled markers for totals, and hollow triangles for lower bounds."""
        style, steady = self.styles[series], np.broadcast_to(settled, np.shape(x))
        self.ax.plot(x[steady], y[steady], linestyle="", markersize=self.size, **style)
        growing = ~steady & np.isfinite(x + y)
        if growing.any():
            hollow: dict[str, Any] = {"marker": bound, "markerfacecolor": "white", "zorder": 3}
            size = self.size + 1.5
            self.ax.plot(
                x[growing], y[growing], linestyle="", color=style["color"], ms=size, **hollow
            )
            self.explain("not settled: a lower bound", **hollow)

    def curve(
        self,
        series: int,
        x: Any,
        estimate: Estimate,
        marked: Any = np.s_[:],
        line: str = "-",
        *,
        bars: bool = False,
    ) -> None:
        """A line with its band or bars, and markers at the indices `marked`."""
        colour, y = self.styles[series]["color"], np.asarray(estimate.value, float)
        if self.ax.get_yscale() == "log":
            if (y[marked] == 0).any():
                self.explain("zeros are not drawn")
            y = np.where(y > 0, y, math.nan)
        shown = np.isfinite(y)
        if not shown.any():
            return
        self.drawn.append((x[shown], y[shown]))
        self.ax.plot(x, y, color=colour, linestyle=line, linewidth=0.8 if self.ramp else 1.3)
        low, high = estimate.low, estimate.high
        if bars or shown.sum() == 1:  # a band needs two points
            self.ax.vlines(x[shown], low[shown], high[shown], colors=[colour], linewidth=1)
        else:
            opacity = 0.08 if self.ramp or line != "-" else 0.2
            self.ax.fill_between(x, low, high, shown, color=colour, alpha=opacity, linewidth=0)
        settled = np.broadcast_to(estimate.settled, y.shape)
        self.points(series, x[marked], y[marked], settled[marked])

    def rollout_range(self, series: int, x: Any, y: Any, marker: str = "_") -> None:
        """Ticks at the least and the most that noisy rollouts allow."""
        counts = x if marker == "|" else y
        colour = self.styles[series]["color"]
        self.ax.plot(x[counts > 0], y[counts > 0], marker, color=colour, markersize=8)
        self.explain("rollout range", marker=marker)

    def guide(self, slope: float, text: str, line: Any = ":") -> None:
        """A power law that passes just above the data."""
        if not self.drawn:
            return
        x, y = np.concatenate(self.drawn, axis=1)
        if x.max() < 1.001 * x.min():
            return
        nearest = np.argmax(np.log(y) - slope * np.log(x))
        anchor, ends = (x[nearest], 1.5 * y[nearest]), np.array([x.min(), x.max()])
        # The guide may widen the limits only a little: a steep one would flatten the data.
        heights = anchor[1] * (ends / anchor[0]) ** slope
        self.ax.add_artist(Line2D(ends, heights, color=_GREY, linestyle=line, linewidth=1.1))
        self.ax.update_datalim([(anchor[0], min(heights.max(), 5 * anchor[1]))])
        self.ax.autoscale_view()
        self.explain(text, linestyle=line, linewidth=1.1)

    def finish(
        self, x_label: str, y_label: str, *, named: bool = True, beside: float = 1.02
    ) -> None:
        """Add the labels, the key and the colour bar, which go to the right of the axis."""
        ax = self.ax
        ax.set(xlabel=x_label, ylabel=y_label)
        ax.set_title(literal(self.title, 60), loc="left", fontsize="medium")
        ax.grid(color="0.92", linewidth=0.6)
        ax.set_axisbelow(True)
        ax.spines[["top", "right"]].set_visible(False)
        if not self.drawn:
            ax.set(xscale="linear", yscale="linear", xticks=[], yticks=[])
            ax.text(0.5, 0.5, "nothing above zero to draw", ha="center", transform=ax.transAxes)
        axes = ((ax.xaxis, self.x_ticks), (ax.yaxis, ()))
        logarithmic = [(axis, places) for axis, places in axes if axis.get_scale() == "log"]
        for axis, _ in logarithmic:
            low, high = axis.get_data_interval()
            if high < 1.001 * low:  # values that differ by rounding alone
                axis.set_data_interval(low / 2, high * 2)
        for axis, places in logarithmic:
            _log_ticks(axis, places)
        # Remarks that have no mark come last.
        entries = sorted(self.key.items(), key=lambda e: e[1].get_marker() == e[1].get_linestyle())
        if self.ramp:
            bar = ax.figure.colorbar(
                self.shades, cax=ax.inset_axes((beside + 0.02, 0, 0.035, 0.55))
            )
            if isinstance(self.shades.norm, LogNorm):
                _log_ticks(bar.ax.yaxis, ())
            bar.set_label(literal(short(self.ramp)))
        elif named:
            entries[:0] = [
                (label, Line2D([], [], markersize=self.size, **style))
                for label, style in zip(self.labels, self.styles, strict=True)
            ]
        if entries:
            ax.legend(
                [handle for _, handle in entries],
                ["\n".join(map(literal, text.split("\n"))) for text, _ in entries],
                loc="upper left",
                bbox_to_anchor=(beside, 1),
                frameon=False,
                fontsize="small",
                borderaxespad=0,
            )
