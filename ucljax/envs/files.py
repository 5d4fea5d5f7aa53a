"""Models from files: NumPy's .npz, MATLAB's .mat, and rows of text."""

import dataclasses
import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import scipy  # its submodules load on first use
from jax.typing import DTypeLike

from ucljax.envs import inputs
from ucljax.envs.arrays import from_features
from ucljax.envs.inputs import INDICES, Names
from ucljax.envs.tables import Table, table_of
from ucljax.envs.tabular import Support, model_of
from ucljax.mdp.model import MDP
from ucljax.names import tidy_keys

MAX_FILE_BYTES = 2**32  # unpacked
MAX_TEXT_BYTES = 2**29  # reading takes about eight times as much memory

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
FORMATS = (
    "a model file is .npz (NumPy), .mat (MATLAB), or .csv, .tsv or .txt (rows of state, action, "
    "next state, probability and reward)"
)

_SHARED = ("rewards", "gamma", "start", "norm_bound", "layout", "available", "transitions")
_KINDS = {
    "transitions": ("s_indices", "a_indices"),
    "features": ("features", "theta", "successors"),
}
_KNOWN = [*_SHARED, *_KINDS["transitions"], *_KINDS["features"]]
_TOOLBOX = {"p": "transitions", "r": "rewards", "discount": "gamma"}


@dataclasses.dataclass(frozen=True)
class ModelFile:
    """A file's contents: a checked table, or else the arguments of `from_features`."""

    arrays: dict[str, Any]
    table: Table | None

    @property
    def gamma(self) -> float:
        """The file's own discount."""
        return inputs.scalar("gamma", self.arrays.get("gamma", 0.9))

    @property
    def digest(self) -> str:
        """A fingerprint of the contents, whatever the compression or the order of arrays."""
        arrays = self.arrays
        plain = all(isinstance(a, np.ndarray) and a.dtype != object for a in arrays.values())
        if self.table is not None and not (arrays and plain):
            kernel, rewards, start, *_ = self.table
            entries = dict(zip("ijp", scipy.sparse.find(kernel), strict=True))
            arrays = entries | {"rewards": rewards, "start": start, "gamma": self.gamma}
        return joblib.hash({k: np.ascontiguousarray(v) for k, v in arrays.items()})

    def model(self, gamma: float, support: Support | None, dtype: DTypeLike) -> MDP:
        """The model at some γ, which decides what a penalty rules out."""
        if self.table is not None:
            return model_of(self.table, gamma, support, dtype)
        if support is not None:
            raise ValueError("support is an option of tables, and this file has features")
        return from_features(**_arguments(self.arrays | {"gamma": gamma, "dtype": dtype}))


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it holds {size / 2**30:.1f} GiB, and the limit is {limit / 2**30:g} GiB")


def _read_npz(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()), MAX_FILE_BYTES)
    with np.load(path, allow_pickle=False) as file:
        return {k: file[key] for k, key in tidy_keys({k: k for k in file}, _KNOWN, "array").items()}


def _read_mat(path: Path) -> dict[str, Any]:
    """The variables that we know. The rest of a saved workspace is left alone."""
    from scipy.io import matlab

    with path.open("rb") as file:
        try:
            if matlab.matfile_version(file)[0] == 2:
                raise ValueError("it is of version 7.3; save it with save(..., '-v7')")
            listed = {name: (shape, kind) for name, shape, kind in matlab.whosmat(file)}
            names = {name: _TOOLBOX.get(name.lower(), name.lower()) for name in listed}
            wanted = [name for name in listed if names[name] in _KNOWN]
            sizes = [math.prod(listed[name][0]) for name in wanted if listed[name][1] != "sparse"]
            _check_size(8 * sum(sizes), MAX_FILE_BYTES)
            found = matlab.loadmat(file, variable_names=wanted, spmatrix=False)
        except (matlab.MatReadError, TypeError, IndexError) as error:
            raise ValueError(f"it is no MATLAB file, or is damaged ({error})") from None
    arrays = {names[name]: _from_matlab(names[name], found[name]) for name in wanted}
    if len(arrays) < len(wanted):
        raise ValueError(f"two of its variables mean the same: {', '.join(wanted)}")
    if not {"rewards"} < arrays.keys():
        raise ValueError(f"it needs the variables P and R, and has {', '.join(listed) or 'none'}")
    table: Any = arrays.get("features", arrays.get("transitions"))
    if np.ndim(table) == 2 and "s_indices" not in arrays:  # MATLAB drops a last axis of one action
        arrays["transitions"] = [scipy.sparse.csr_array(table)]
    elif np.ndim(table) > 2 and "SSA" in inputs.fitting_layouts(np.shape(table)):
        arrays.setdefault("layout", np.array("SSA"))
    return arrays


def _from_matlab(name: str, value: Any) -> Any:
    """A cell array with one axis, and indices from 0."""
    value = value.ravel() if value.dtype == object else value
    is_index = name in ("successors", "s_indices", "a_indices") or (name, value.size) == (
        "start",
        1,
    )
    if is_index and inputs.numbers(name, value).min() < 1:
        raise ValueError(f"{name} counts from 1 in a MATLAB file, got {value.min():g}")
    return value - 1 if is_index else value


def _arguments(arrays: dict[str, Any]) -> dict[str, Any]:
    if "layout" not in arrays:
        return arrays
    return arrays | {"layout": "".join(arrays["layout"].astype(str).ravel()).upper()}


def _contents(arrays: dict[str, Any], names: Names) -> ModelFile:
    kind = "features" if "features" in arrays else "transitions"
    complete = {"rewards", kind} <= arrays.keys() <= {*_SHARED, *_KINDS[kind]}
    if not complete or not {"theta", "transitions"} & arrays.keys():
        raise ValueError(
            "a model file holds rewards with transitions, or with features and theta, or with "
            f"features and transitions; this one holds {', '.join(arrays) or 'nothing'}"
        )
    if kind == "features":
        return ModelFile(arrays, None)
    given = {k: v for k, v in _arguments(arrays).items() if k != "gamma"}
    return ModelFile(arrays, table_of(**given, names=names))


def read_file(path: str | Path) -> ModelFile:
    """What a model file holds. Nothing is ever unpickled."""
    suffix = (path := Path(path)).suffix.lower()
    try:
        if suffix in TEXT_SUFFIXES:
            from ucljax.envs.rows import read_rows  # pandas is slow to import

            _check_size(path.stat().st_size, MAX_TEXT_BYTES)
            return ModelFile({}, read_rows(path))
        if suffix == ".mat":
            return _contents(_read_mat(path), Names(range(1, 2**31), range(1, 2**31)))
        if suffix == ".npz":
            return _contents(_read_npz(path), INDICES)
        raise ValueError(FORMATS)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}".strip()
        ) from None


def from_file(
    path: str | Path,
    gamma: float | None = None,
    *,
    support: Support | None = None,
    dtype: DTypeLike = float,
) -> MDP:
    """The model in an .npz, .mat, .csv or .tsv file. `gamma` is by default the file's, or 0.9.

    Arrays are named as the arguments of `from_features` or `from_tabular`.

    >>> import tempfile
    >>> path = Path((folder := tempfile.TemporaryDirectory()).name, "swap.csv")
    >>> _ = path.write_text("state,action,next_state,p,reward\\nA,go,B,1,0\\nB,go,A,1,1")
    >>> from_file(path).transitions[:, 0].tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    >>> folder.cleanup()
    """
    file = read_file(path)
    return file.model(file.gamma if gamma is None else gamma, support, dtype)
