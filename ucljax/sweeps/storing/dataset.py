"""A store's results as an xarray dataset."""

import atexit
import contextlib
import math
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xarray as xr

from ucljax.sweeps.storing.manifest import FORMAT_VERSION, Manifest
from ucljax.sweeps.storing.netcdf import UNREADABLE, write_dataset
from ucljax.sweeps.storing.store import DATASET, Store

_EAGER_BYTES = 2**28  # a larger dataset is read from disk on demand


def _open(path: Path) -> xr.Dataset:
    data = xr.open_dataset(path, engine="h5netcdf")
    if data.attrs.get("format_version", math.inf) > FORMAT_VERSION:
        data.close()
        raise ValueError(f"{path} was not written by ucljax, or by a newer release than this one")
    return data


def _read(data: xr.Dataset) -> xr.Dataset:
    if data.nbytes <= _EAGER_BYTES:
        data.load().close()
    return data


def view(store: Store, manifest: Manifest, within: range | None = None) -> xr.Dataset:
    """The dataset of any cells of a store, built from its parts without writing to it."""
    scratch = tempfile.TemporaryDirectory(prefix="ucljax-")
    path = Path(scratch.name) / DATASET
    write_dataset(store, manifest, path, within)
    data = _read(_open(path))
    if data.nbytes <= _EAGER_BYTES:
        scratch.cleanup()
    else:  # arrays taken from the dataset read the file for as long as the process lives
        atexit.register(scratch.cleanup)
    return data


def _current(store: Store) -> xr.Dataset:
    manifest = store.manifest()
    if manifest is None:
        raise ValueError(f"{store.folder} holds no ucljax results")
    with contextlib.suppress(*UNREADABLE), ThreadPoolExecutor(1) as thread:
        data = _open(store.folder / DATASET)
        study = data.attrs["study"]
        shared = len({frozenset(c.options.items()) for c in manifest.cells}) < len(manifest.cells)
        hides_a_cell = shared and manifest.format_version == 1  # it showed only one of them
        if Manifest.parse(study) == manifest and not hides_a_cell:
            digest = thread.submit(store.digest, study)  # while HDF5 decompresses
            _read(data)
            if data.attrs["digest"] == digest.result():
                return data
        data.close()
    return view(store, manifest)


def load(path: str | Path) -> xr.Dataset:
    """Open a store, finished or not, or its netCDF file alone. Runs that are missing are NaN.

    >>> import tempfile, ucljax
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = ucljax.sweep("hard", d=2, seeds=4, rounds=100, out=folder, progress=False)
    ...     ucljax.load(folder)["mistakes"].dims
    ('seed', 'round', 'epsilon')
    """
    store = Store(Path(path))
    if not store.folder.is_file():
        data = _current(store)
    else:
        try:
            data = _read(_open(store.folder))
        except OSError as error:
            raise ValueError(f"{path} is not a netCDF file of results: {error}") from None
    if "damage" in data.attrs:
        warnings.warn(f"{path}: {data.attrs['damage']}", stacklevel=2)
    return data
