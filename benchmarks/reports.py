"""The time that `ucljax report` takes on 100,000 synthetic runs, start-up included."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests import synthetic
from ucljax.simulation.ladder import checkpoints

RUNS = 100_000
STUDIES = {
    "2 cells": synthetic.grid(d=[4, 8]),
    "10 cells on three lines": synthetic.three_lines(),
    "31 values of d": synthetic.grid(d=range(2, 33)),
    "1,000 cells": synthetic.grid(
        d=range(2, 27), gamma=[0.7, 0.8, 0.85, 0.9, 0.95], radius_scale=[2**-k for k in range(8)]
    ),
}


def report_seconds(cells, folder, rounds=10**12):
    """With 13 values of ε, from a file that is chunked and compressed as a store's is."""
    seeds, path = -(-RUNS // len(cells)), Path(folder) / "results.nc"
    data = synthetic.dataset(
        cells, seeds, rounds=checkpoints(rounds), epsilons=np.logspace(-3, 0, 13)
    )
    packing = {"zlib": True, "complevel": 1, "shuffle": True, "fletcher32": True}
    encoding = {
        name: packing
        | {"chunksizes": (1, min(256, seeds), *variable.shape[2:])}
        | ({} if name in ("regret", "smallest_gap") else {"dtype": "int64", "_FillValue": -1})
        for name, variable in data.items()
    }
    data.to_netcdf(path, engine="h5netcdf", encoding=encoding)
    del data
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "ucljax", "report", path], check=True, capture_output=True
    )
    return time.perf_counter() - began


def report(repeats):
    """`ucljax report` on 100,000 runs of 10¹² rounds, from start to exit."""
    for name, cells in STUDIES.items():
        with tempfile.TemporaryDirectory() as folder:
            yield {
                "runs as": name,
                "seconds": [report_seconds(cells, folder) for _ in range(repeats)],
            }
