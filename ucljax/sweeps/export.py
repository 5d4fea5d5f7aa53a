"""Results as a tidy CSV file."""

import itertools
import math
from pathlib import Path

import xarray as xr

from ucljax.sweeps.store import replacing
from ucljax.sweeps.variables import REAL

_ROWS_AT_ONCE = 2**18


def as_text(value: object) -> object:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def export_csv(data: xr.Dataset, path: str | Path, *, last: bool = False) -> None:
    """Write one row per cell, seed, round and ε. Runs that are missing have no row.

    Args:
        data: from `load` or `sweep`.
        path: the file to write.
        last: only the last round.
    """
    data = data.drop_dims("level", errors="ignore").assign_coords(family=data.attrs["family"])
    if last:
        data = data.isel(round=[-1])
    dims = data["mistakes"].dims
    step = math.ceil(_ROWS_AT_ONCE / (data.sizes["round"] * data.sizes["epsilon"]))
    starts = [range(0, data.sizes[dim], step if dim == "seed" else 1) for dim in dims[:-2]]
    labels = [name for name in data.coords if name not in dims[-3:]]
    columns = [*labels, *dims[-3:], *data.data_vars]
    counts = dict.fromkeys((name for name in data.data_vars if name not in REAL), "Int64")

    with replacing(Path(path)) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        for number, corner in enumerate(itertools.product(*starts)):
            window = {
                dim: slice(i, i + r.step) for dim, i, r in zip(dims, corner, starts, strict=False)
            }
            rows = data.isel(window).to_dataframe(dims).reset_index().dropna(subset="plans")
            rows = rows[columns].astype(counts).rename(columns=as_text)
            for label in labels:
                if data[label].dtype.kind in "OUT":
                    rows[as_text(label)] = rows[as_text(label)].map(as_text)
            rows.to_csv(file, index=False, header=number == 0)
