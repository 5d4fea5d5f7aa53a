"""The folder of results: a manifest, and files of seeds that are only ever replaced whole."""

import contextlib
import errno
import hashlib
import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from ucljax.simulation.ladder import is_rung
from ucljax.sweeps.storing.manifest import Manifest, StoredCell
from ucljax.sweeps.storing.parts import Arrays, Part

MANIFEST = "ucljax-store.json"
DATASET = "results.nc"

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that replaces `path` once it is whole and on disk. Hold `path`'s lock."""
    scratch = path.with_name(path.name + ".partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


class Store:
    """A folder that any number of processes read and write."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser()

    def lock(self, name: str, timeout: float = -1) -> contextlib.AbstractContextManager[Any]:
        """Take a lock of the operating system, which ends with its process."""
        lock = filelock.FileLock(self.folder / "locks" / name, fallback_to_soft=False)
        try:
            return lock.acquire(timeout)
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise ValueError(f"a store needs flock, which {self.folder} lacks") from None
            raise

    def manifest(self) -> Manifest | None:
        """The manifest, or None if the folder holds no store."""
        if self.folder.is_file():
            raise ValueError(f"{self.folder} is a file, but a store is a folder")
        if not any((self.folder / name).exists() for name in (MANIFEST, DATASET, "parts")):
            return None
        manifest = self._read_manifest()
        for cell in manifest.cells if manifest.format_version == 1 else ():
            cell.finished = []
            for first, end, _ in cell.spans:
                parts = cell.parts(range(first, end))
                rounds = set.intersection(*(self.outline(cell, seeds)[0] for seeds, _ in parts))
                ends = (r for r in sorted(rounds) if r == cell.rounds or not is_rung(r))
                cell.finished += [(first, end, round_) for round_ in ends]
        return manifest

    def _read_manifest(self) -> Manifest:
        path = self.folder / MANIFEST
        try:
            with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                return Manifest.parse(path.read_bytes())
            import h5netcdf

            unreadable = contextlib.suppress(OSError, ValueError, KeyError)
            with unreadable, h5netcdf.File(self.folder / DATASET) as file:  # which holds a copy
                return Manifest.parse(file.attrs["study"])
        except NotImplementedError as error:
            raise ValueError(f"{path} has {error}: upgrade ucljax") from None
        raise ValueError(
            f"{path} is missing or damaged, so the folder's other files are left alone; "
            "restore it or choose another folder"
        )

    def write_manifest(self, manifest: Manifest) -> None:
        """Replace the manifest. Hold the lock "manifest"."""
        with replacing(self.folder / MANIFEST) as scratch:
            scratch.write_text(manifest.model_dump_json(indent=1), encoding="utf-8")

    def part_path(self, cell: str, seeds: range, replay: bool = False) -> Path:
        """Where a part is kept, or the `replay` that will take its place once it is whole."""
        suffix = "replay" if replay else "npz"
        return self.folder / "parts" / cell / f"{seeds.start}-{seeds.stop}.{suffix}"

    def outline(self, cell: StoredCell, seeds: range) -> tuple[set[int], list[str]]:
        """The rounds and the measurements that a part lists."""
        with _reading(), zipfile.ZipFile(self.part_path(cell.name, seeds)) as archive:
            names = (name.removesuffix(".npy") for name in archive.namelist())
            return set(_member(archive, "rounds").tolist()), list(_within("run.", names))
        return set(), []

    def read_part(
        self, cell: str, seeds: range, *, carries: bool = False, replay: bool = False
    ) -> Part:
        """What is absent or fails its checksum counts as not yet run."""
        path = self.part_path(cell, seeds, replay)
        part = Part(damaged=path.exists())
        with _reading(), zipfile.ZipFile(path) as archive:

            def group(prefix: str) -> Arrays:
                return {name: _member(archive, prefix + name) for name in _within(prefix, names)}

            identity, *names = _member(archive, "contents").tolist()
            if identity != f"{cell}/{path.stem}.npz":
                return part
            totals, rounds = group("run."), _member(archive, "rounds").tolist()
            part.version = int(_member(archive, "carry_version")) if "carry_version" in names else 1
            part.measured = {
                round_: {name: values[:, i] for name, values in totals.items()}
                for i, round_ in enumerate(rounds)
            }
            part.damaged = False
            if carries:
                end = _member(archive, "detour_end")
                part.carry, part.detour_end = group("carry.") or None, int(end)
                part.detour = group("detour.") or None
        return part

    def write_part(self, cell: str, seeds: range, part: Part, replay: bool = False) -> None:
        """Replace a part. Hold its lock."""
        path, rounds = self.part_path(cell, seeds, replay), sorted(part.measured)
        totals = list(part.measured[rounds[0]]) if rounds else []
        arrays: dict[str, Any] = {
            "rounds": np.array(rounds, np.int64),
            "detour_end": part.detour_end,
            "carry_version": part.version,
            **{f"run.{k}": np.stack([part.measured[r][k] for r in rounds], 1) for k in totals},
            **{f"carry.{name}": array for name, array in (part.carry or {}).items()},
            **{f"detour.{name}": array for name, array in (part.detour or {}).items()},
        }
        arrays["contents"] = [f"{cell}/{path.stem}.npz", *arrays]
        path.parent.mkdir(parents=True, exist_ok=True)
        # An .npz, at a faster level of compression than NumPy's own.
        with (
            replacing(path) as scratch,
            zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)

    def digest(self, study: str) -> str:
        """A digest of a manifest's text and of the checksums in each of its parts."""
        digest = hashlib.sha256(study.encode())
        for cell in Manifest.parse(study).cells:
            for seeds, _ in cell.parts():
                with _reading(), zipfile.ZipFile(self.part_path(cell.name, seeds)) as archive:
                    digest.update(repr([member.CRC for member in archive.infolist()]).encode())
        return digest.hexdigest()


def _member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Only a member that is read to its end has its checksum tested.
    return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)


def _within(prefix: str, names: Any) -> Iterator[str]:
    return (name.removeprefix(prefix) for name in names if name.startswith(prefix))


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Pass over absence and damage, such as a negative offset, but not a failure of the disk."""
    try:
        with contextlib.suppress(FileNotFoundError, *_DAMAGE):
            yield
    except OSError as error:
        if error.errno not in (None, errno.EINVAL):
            raise
