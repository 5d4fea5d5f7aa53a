"""The marks, colours, scales and keys that all figures share."""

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
from matplotlib.transforms import ScaledTranslation

from ucljax.report.labels import labels, number, scientific, short
from ucljax.report.lines import is_number
from ucljax.report.results import Results, varying
from ucljax.sweeps.intervals import Estimate
from ucljax.sweeps.summary import Options

# Okabe and Ito's palette, without the yellow that fades on white. Markers repeat the distinction.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")
_MARKERS = "osDPXph*"  # triangles are kept for lower bounds
_RAMP = ListedColormap(mpl.colormaps["viridis"](np.linspace(0, 0.9, 256)))
_GREY = "0.35"
_TICK_CHARACTERS, _KEY_CHARACTERS, _NOTE_CHARACTERS = 42, 66, 78  # that fit across a figure
_KEY_CORNER = (-0.55, -0.55)  # in inches from the axis's origin


def literal(text: str, width: int = 60) -> str:
    """Text that Matplotlib shows as it is written, wrapped between settings."""
    lines: list[str] = []
    for part in text.split(", "):
        if lines and len(lines[-1]) + len(part) + 2 <= width:
            lines[-1] += f", {part}"
        else:
            lines += textwrap.wrap(part, width, max_lines=3, placeholder="…")
    return "\n".join(lines).replace("$", r"\$")


def _ramp_option(options: Sequence[Options]) -> str | None:
    """The numeric option that tells many series apart on a colour bar, if there is one."""
    names = varying(options) if len(options) > len(COLOURS) else []
    ordered = len(names) == 1 and all(is_number(own.get(names[0])) for own in options)
    return names[0] if ordered else None


def legible(options: Sequence[Options]) -> bool:
    """Whether one figure can tell these series apart."""
    return len(options) <= len(COLOURS) or _ramp_option(options) is not None


def _log_ticks(axis: Axis, places: Sequence[float] = ()) -> None:
    """Few ticks in plain text, which costs a third of what Matplotlib's own do to draw."""
    low, high = axis.get_view_interval()
    widest = 2 + max((len(number(place)) for place in places), default=0)
    steps = np.diff(axis.get_transform().transform(np.unique(places)))
    locator: Any = axis.get_major_locator()
    if len(places) and steps.min(initial=math.inf) > steps.sum() * widest / _TICK_CHARACTERS:
        locator = ticker.FixedLocator(np.unique(places).tolist())
    elif high < 5 * low:
        locator = ticker.MaxNLocator(5, integer=True)
    else:
        subs = (1, 2, 5) if high < 50 * low else (1, 3) if high < 500 * low else (1,)
        locator.set_params(subs=subs, numticks=8)
    axis.set_major_locator(locator)
    axis.set_minor_locator(ticker.NullLocator())
    powers = high >= max(500 * low, 1e4) and not len(places)
    axis.set_major_formatter(lambda value, _: (scientific if powers and value else number)(value))


def _scale(ax: Axes, name: str, values: np.ndarray, places: Sequence[float]) -> float:
    """Make an axis logarithmic, but for a linear stretch where something on it is near zero.

    Returns where the logarithmic stretch begins, which is at infinity if there is none.
    """
    axis, sizes = getattr(ax, f"{name}axis"), np.abs(values[np.isfinite(values) & (values != 0)])
    low, high = axis.get_data_interval()
    least = max(sizes.min(), min(1, sizes.max() / 1e3)) if len(sizes) else math.inf
    if low > least / 10:
        if high < 1.001 * low:  # values that differ by rounding alone
            axis.set_data_interval(low / 2, high * 2)
        ax.set(**{f"{name}scale": "log"})
    elif sizes.max(initial=0) > 10 * least:
        least = 10 ** math.floor(math.log10(least))
        getattr(ax, f"set_{name}scale")("symlog", linthresh=least, linscale=0.7)
    else:
        axis.set_major_formatter(lambda value, _: number(value))
        return math.inf
    ax.autoscale_view()
    _log_ticks(axis, places)
    if axis.get_scale() == "symlog" and not len(places):  # a tick there would crowd that of 0
        ticks = [tick for tick in axis.get_majorticklocs() if not 0 < abs(tick) < 0.99 * least]
        axis.set_major_locator(ticker.FixedLocator(ticks))
    return least


class Canvas:
    """An axis, a style for each series, and the key and notes that explain what was drawn.

    Estimates go up the axis, against places along it; or across it, if it is `sideways`.
    """

    def __init__(
        self, ax: Axes, results: Results, series: Sequence[Options], *, sideways: bool = False
    ) -> None:
        self.ax, self.sideways, self.ramp = ax, sideways, _ramp_option(series)
        self.title, self.labels = labels(results, series)
        self.key: dict[str, Line2D] = {}
        self.notes: list[str] = []
        self.guides: list[tuple[float, str]] = []  # the slope and the name of power laws
        self.ticks: Sequence[float] = ()
        self._drawn = np.empty((2, 0))
        looks: Any = zip(COLOURS * len(series), _MARKERS * len(series), strict=True)
        if self.ramp:
            values = np.array([own[self.ramp] for own in series], float)
            scale = LogNorm if 0 < 20 * values.min() < values.max() else Normalize
            self._shades = ScalarMappable(scale(values.min(), values.max()), _RAMP)
            looks = ((colour, "o") for colour in self._shades.to_rgba(values))
        self.styles = [{"color": c, "marker": m, "ms": 3 if self.ramp else 4.5} for c, m in looks]

    def explain(self, text: str, **style: Any) -> None:
        """Add an entry to the key, once."""
        self.key.setdefault(text, Line2D([], [], **{"color": _GREY, "ls": "", **style}))

    def mark(self, series: int, x: Any, y: Any, meaning: str = "", **style: Any) -> None:
        """Plot in a series' colour, and give the key what the mark means."""
        if np.isfinite(x + y).any():
            self._drawn = np.hstack([self._drawn, [x, y]])
            look = {"color": self.styles[series]["color"], "ls": "", **style}
            self.ax.plot(*((y, x) if self.sideways else (x, y)), **look)
            if meaning:
                self.explain(meaning, **style)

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
        """A line with its band or bars. The points `marked` are filled, unless they are bounds."""
        style, (y, low, high, settled) = self.styles[series], np.broadcast_arrays(*estimate)
        known = np.isfinite(y + low + high)
        ranged = np.isnan(y) & np.isfinite(low + high)
        banded = known & np.convolve(known, [1, 0, 1])[1:-1].astype(bool) & (not bars)
        if line:
            self.mark(series, x, y, ls=line, lw=0.8 if self.ramp else 1.3)
        if banded.any():
            opacity = 0.08 if self.ramp or line != "-" else 0.2
            self.ax.fill_between(x, low, high, banded, color=style["color"], alpha=opacity, lw=0)
        if (barred := known & ~banded | ranged).any():
            draw = self.ax.hlines if self.sideways else self.ax.vlines
            draw(x[barred], low[barred], high[barred], colors=[style["color"]], lw=1)
        self.ends(series, x[ranged], low[ranged], high[ranged], "not resolved: a range")
        x, y, settled = x[marked], y[marked], settled[marked]
        self.mark(series, x[settled], y[settled], **style)
        hollow = {"marker": ">" if self.sideways else "^", "mfc": "white", "ms": style["ms"] + 1.5}
        self.mark(series, x[~settled], y[~settled], "not settled: a lower bound", **hollow)

    def ends(self, series: int, x: Any, low: Any, high: Any, meaning: str) -> None:
        """Ticks at the ends of ranges."""
        marker = "|" if self.sideways else "_"
        self.mark(series, np.r_[x, x], np.r_[low, high], meaning, marker=marker, ms=8)

    def _guide(self, slope: float, name: str, dashes: str, least: float) -> None:
        """A short stroke in the corner below the data, where it cannot be taken for a bound."""
        x, y = np.log(self._drawn[:, (self._drawn[0] > 0) & (self._drawn[1] >= least)])
        if len(x) and np.ptp(x) > 1e-3 and np.ptp(y) > 1e-3:
            run = np.array([0, min(np.ptp(x), np.ptp(y) / abs(slope)) / 4])
            along = x.max() - run[::-1] if slope > 0 else x.min() + run[::-1]
            stroke: dict[str, Any] = {"color": _GREY, "ls": dashes, "lw": 1.2}
            self.ax.add_artist(Line2D(*np.exp([along, y.min() + abs(slope) * run]), **stroke))
            self.explain(f"slope of {name}", **stroke)

    def finish(self, x_label: str, y_label: str, *, log: str = "xy", named: bool = True) -> None:
        """Scale the axes in `log`, and add the labels. The key and the notes go underneath."""
        ax = self.ax
        ax.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
        ax.set_title(literal(self.title), loc="left", fontsize="medium")
        ax.grid(color="0.92", linewidth=0.6)
        ax.spines[["top", "right"]].set_visible(False)
        drawn = dict(zip("yx" if self.sideways else "xy", self._drawn, strict=True))
        least = {n: _scale(ax, n, drawn[n], self.ticks if n == "x" else ()) for n in log}
        for (slope, name), dashes in zip(self.guides, (":", "-."), strict=False):
            self._guide(slope, name, dashes, least["y"])
        entries = list(self.key.items())
        if self.ramp:
            bar = ax.inset_axes((1.26 if self.sideways else 1.04, 0, 0.035, 1))
            ax.figure.colorbar(self._shades, cax=bar, label=literal(short(self.ramp)))
            if isinstance(self._shades.norm, LogNorm):
                _log_ticks(bar.yaxis)
        elif named:
            entries[:0] = zip(self.labels, (Line2D([], [], **s) for s in self.styles), strict=False)
        texts = [literal(text) for text, _ in entries]
        key = ax.legend(
            [handle for _, handle in entries],
            texts,
            ncols=max(1, _KEY_CHARACTERS // (8 + max(map(len, texts), default=0))),
            loc="upper left",
            bbox_to_anchor=(0, 0),
            bbox_transform=ax.transAxes
            + ScaledTranslation(*_KEY_CORNER, ax.figure.dpi_scale_trans),
            frameon=False,
            fontsize="small",
            borderaxespad=0,
        )
        if self.notes:
            notes = "\n".join(textwrap.fill(note, _NOTE_CHARACTERS) for note in self.notes)
            ax.annotate(notes, (0, 0), xycoords=key, va="top", size=7.5, parse_math=False)
