"""Results as a tidy CSV file."""

import math
from pathlib import Path

import pandas as pd
import xarray as xr

from ucljax.sweeps.measurements import MEASUREMENTS
from ucljax.sweeps.storing.grid import last_column, slots
from ucljax.sweeps.storing.store import replacing

_ROWS_AT_ONCE = 2**18


def as_text(value: object) -> object:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def export_csv(data: xr.Dataset, path: str | Path, *, last: bool = False) -> None:
    """Write one row per cell, seed, round and ε. Runs that are missing have no row.

    Args:
        data: from `load` or `sweep`.
        path: the file to write.
        last: only each cell's last round, as in a report.

    Example:
        >>> import tempfile, ucljax
        >>> data = ucljax.sweep("hard", d=[2, 3], seeds=4, rounds=100, progress=False)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ucljax.export_csv(data, path := Path(folder, "last.csv"), last=True)
        ...     len(path.read_text().splitlines()) == 1 + 2 * 4 * data.sizes["epsilon"]
        True
    """
    cells = sorted(slots(data), key=lambda slot: slot[0])
    data = data.drop_dims("level", errors="ignore").assign_coords(family=data.attrs["family"])
    dims = data["mistakes"].dims
    labels = [name for name in data.coords if name not in dims[-3:]]
    columns = [*labels, *dims[-3:], *data.data_vars]
    counts = {name: "Int64" for name, row in MEASUREMENTS.items() if name in data and not row.real}

    with replacing(Path(path)) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        pd.DataFrame(columns=list(map(as_text, columns))).to_csv(file, index=False)
        for place, _, entry in cells:
            cell = data.isel({dim: [i] for dim, i in zip(dims, place, strict=False)})
            measured = cell["plans"].notnull().values.reshape(-1, cell.sizes["round"])
            if (column := last_column(measured, cell["round"].values, entry)) is None:
                continue
            cell = cell.isel(round=[column]) if last else cell
            step = math.ceil(_ROWS_AT_ONCE / (cell.sizes["round"] * cell.sizes["epsilon"]))
            for first in range(0, cell.sizes["seed"], step):
                rows = cell.isel(seed=slice(first, first + step)).to_dataframe(dims).reset_index()
                rows = rows.dropna(subset="plans")[columns].astype(counts)
                for label in labels:
                    if data[label].dtype.kind in "OUT":
                        rows[label] = rows[label].map(as_text)
                rows.to_csv(file, index=False, header=False)
