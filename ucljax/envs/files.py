"""Models from .npz files."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ucljax.envs import inputs
from ucljax.envs.arrays import from_features, from_tabular
from ucljax.mdp.model import MDP
from ucljax.names import tidy_keys

MAX_FILE_BYTES = 2**32  # unpacked

_SHARED = ("rewards", "gamma", "start", "norm_bound", "layout")
_KINDS = {"transitions": ("transitions",), "features": ("features", "theta", "successors")}


def read_arrays(path: str | Path) -> dict[str, np.ndarray]:
    """The arrays in a model file. Nothing is ever unpickled."""
    known = [*_SHARED, *_KINDS["transitions"], *_KINDS["features"]]
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_FILE_BYTES:
            raise ValueError(f"it unpacks to {size / 2**30:.1f} GiB, and the limit is 4 GiB")
        with np.load(path, allow_pickle=False) as file:
            return {
                name: file[key]
                for name, key in tidy_keys({k: k for k in file}, known, "array").items()
            }
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def from_arrays(arrays: dict[str, np.ndarray]) -> MDP:
    """The model that the arrays of a file describe."""
    kind = "transitions" if "transitions" in arrays else "features"
    needed = {"rewards", *_KINDS[kind]} - {"successors"}
    if not needed <= arrays.keys() <= {*_SHARED, *_KINDS[kind]}:
        raise ValueError(
            "a model file holds features, theta and rewards, or transitions and rewards; "
            f"this one holds {', '.join(arrays) or 'nothing'}"
        )
    given: dict[str, Any] = dict(arrays)
    if "gamma" in given:
        given["gamma"] = inputs.scalar("gamma", given["gamma"])
    if "layout" in given:
        given["layout"] = str(given["layout"].astype(str)).upper()
    return from_tabular(**given) if kind == "transitions" else from_features(**given)


def from_file(path: str | Path) -> MDP:
    """The model in an .npz file, whose arrays are named as the arguments of `from_features` or
    `from_tabular`."""
    return from_arrays(read_arrays(path))
