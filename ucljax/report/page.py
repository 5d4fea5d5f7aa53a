"""The files of a report: the page, its figures and its tables."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

import ucljax
from ucljax.report import labels
from ucljax.report.contents import Topic, topics
from ucljax.report.folder import replace_files
from ucljax.report.results import Results, results_of
from ucljax.report.summary import statistics
from ucljax.sweeps.storing.export import as_text

PAGE = "report.html"

_TABLES = ("cells", "fits", "differences")
_STYLE = {"font.size": 10, "pdf.fonttype": 42}  # publishers refuse Matplotlib's Type 3 fonts
_AXIS_INCHES = (3.6, 2.7)
_ROW_INCHES = 0.22
_DPI = 300


def _render(topic: Topic, panel: Results) -> dict[str, bytes]:
    """A panel as PNG and PDF, unless it is empty. Labels add to the axis's fixed size."""
    width, height = _AXIS_INCHES
    rows = topic.rows(panel)
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((width, _ROW_INCHES * max(rows, 9) if rows else height), dpi=_DPI)
        topic.draw(panel, ax := figure.add_axes((0, 0, 1, 1)))
        if not ax.has_data():
            return {}
        box = figure.get_tightbbox().padded(0.06)  # type: ignore[call-arg]
        buffers = {"png": io.BytesIO(), "pdf": io.BytesIO()}
        figure.savefig(buffers["png"], format="png", bbox_inches=box)
        figure.savefig(
            buffers["pdf"], format="pdf", bbox_inches=box, metadata={"CreationDate": None}
        )
    return {suffix: buffer.getvalue() for suffix, buffer in buffers.items()}


def _csv(records: list[dict[str, Any]]) -> bytes:
    def entry(value: Any) -> Any:
        return as_text("; ".join(map(str, value)) if isinstance(value, list) else value)

    table = pd.json_normalize(records).map(entry).rename(columns=as_text)
    return table.to_csv(index=False).encode()


def _page(results: Results, found: dict[str, Any], sections: list[dict[str, Any]]) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ucljax.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    options = results.cells[0].options
    shared = {name: value for name, value in options.items() if name not in results.swept}
    settings = {n: results.attributes.get(n) for n in ("instance", "tol", "dtype")}
    return (
        environment.get_template("page.html.jinja")
        .render(
            found,
            sections=sections,
            labels=labels,
            shared=shared | {name: value for name, value in settings.items() if value is not None},
            swept=results.swept,
            attributes=results.attributes,
            version=ucljax.__version__,
        )
        .encode()
    )


def write_report(
    data: xr.Dataset, folder: str | Path, *, epsilon: float | None = None
) -> dict[str, Any]:
    """Write report.html, each figure as PDF and PNG, and the statistics as JSON and CSV.

    Args:
        data: from `load` or `sweep`, or a selection of it.
        folder: where to write. An earlier report there is replaced, and other files are kept.
        epsilon: the ε of N_ε; by default the smallest at which the most cells can be fitted.

    Returns:
        The statistics.

    Example:
        >>> import tempfile, ucljax
        >>> data = ucljax.sweep("hard", d=[2, 3], seeds=4, rounds=100, progress=False)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = ucljax.report.write_report(data.sel(d=2), folder)
        ...     Path(folder, "report.html").exists()
        True
    """
    results = results_of(data, epsilon)
    found = statistics(results)
    files = {"statistics.json": json.dumps(found, indent=1).encode()}
    files |= {f"{name}.csv": _csv(found[name]) for name in _TABLES if found[name]}
    sections = []
    for topic, omitted in topics(results):
        images = {}
        for number, cells in enumerate(topic.panels, 1):
            name = f"{topic.name}-{number}" if len(topic.panels) > 1 else topic.name
            if rendered := _render(topic, results.only(cells)):
                files |= {f"{name}.{suffix}": content for suffix, content in rendered.items()}
                images[name] = base64.b64encode(rendered["png"]).decode()
        if images:
            sections.append({"topic": topic, "images": images, "omitted": omitted})
    files[PAGE] = _page(results, found, sections)
    replace_files(Path(folder).expanduser(), files)
    return found
