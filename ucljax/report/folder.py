"""Replacing an earlier report in a folder that may hold the user's own files too."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from ucljax.sweeps.storing.store import replacing

_RECORD = ".ucljax-report.json"  # the names of the files that a report wrote


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def _record(folder: Path, names: Iterable[str]) -> None:
    _write(folder / _RECORD, json.dumps(sorted(names)).encode())


def replace_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, and delete what an earlier report wrote. Nothing else is touched."""
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise ValueError(f"{folder} cannot be a folder, because a file is in the way")
    folder.mkdir(parents=True, exist_ok=True)
    present = {path.name for path in folder.iterdir()}
    try:
        earlier = present & set(json.loads((folder / _RECORD).read_bytes()))
    except FileNotFoundError, ValueError, TypeError:
        earlier = set()
    for name in sorted(present & files.keys() - earlier):
        raise ValueError(
            f"{folder / name} is not from an earlier report, so it is left alone; "
            "move it or choose another folder"
        )
    _record(folder, earlier | files.keys())  # first, so that an interruption orphans nothing
    for name in earlier - files.keys():
        (folder / name).unlink()
    for name, content in files.items():
        _write(folder / name, content)
    _record(folder, files)
