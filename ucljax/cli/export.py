"""`ucljax export`."""

from pathlib import Path

from ucljax.sweeps.storing.dataset import load
from ucljax.sweeps.storing.export import export_csv


def command(results: str, csv: str, last: bool) -> int:
    """Write a store as CSV."""
    if Path(csv).suffix.lower() != ".csv":
        raise ValueError(f"the file to write must end in .csv, got {csv}")
    export_csv(load(results), csv, last=last)
    return 0
