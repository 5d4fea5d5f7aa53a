"""The folder of results: a manifest, and one file per chunk that is only ever replaced whole."""

import contextlib
import errno
import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pydantic

from ucljax.sweeps.parts import Arrays, Part
from ucljax.sweeps.study import Scalar

FORMAT_VERSION = 1
MANIFEST = "ucljax-store.json"
DATASET = "results.nc"

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)


class StoredCell(pydantic.BaseModel):
    """A cell's place in a store. Its chunks are fixed once listed, whoever runs them."""

    options: dict[str, Scalar]
    pad_to: int | None
    rounds: int
    spans: list[tuple[int, int, int]] = []  # first seed, end, seeds per chunk

    @property
    def name(self) -> str:
        """The name of the cell's folder."""
        return cell_name(self.options)

    def chunks(self, within: range | None = None) -> Iterator[tuple[range, int]]:
        """The seeds and width of each chunk, in order; optionally those that touch `within`."""
        for first, end, width in sorted(self.spans):
            for seed in range(first, end, width):
                seeds = range(seed, min(seed + width, end))
                if within is None or (seeds.start < within.stop and within.start < seeds.stop):
                    yield seeds, width

    def cover(self, seeds: range, width: int) -> None:
        """Add spans for those of `seeds` that no chunk holds yet."""
        free = seeds.start
        for first, end, _ in [*sorted(self.spans), (seeds.stop, seeds.stop, 0)]:
            if free < min(first, seeds.stop):
                self.spans.append((free, min(first, seeds.stop), width))
            free = max(free, end)


class Manifest(pydantic.BaseModel):
    """What a store holds, and what made it."""

    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]  # what all cells share
    sources: dict[str, str]  # fingerprints of the user's own code and files
    listed: bool  # whether cells were listed one by one
    environments: list[dict[str, str]] = []
    cells: list[StoredCell] = []


def cell_name(options: dict[str, Scalar]) -> str:
    """A digest of a cell's options."""
    return hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()[:16]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that replaces `path` once it is whole and on disk. Hold `path`'s lock."""
    scratch = path.with_name(path.name + ".partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


class Store:
    """A folder that any number of processes read and write."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser()

    def lock(self, name: str) -> filelock.BaseFileLock:
        """A lock held by the operating system, so it ends with its process."""
        return filelock.FileLock(self.folder / "locks" / name)

    def manifest(self) -> Manifest | None:
        """The manifest, or None if the folder holds no store."""
        path = self.folder / MANIFEST
        if self.folder.is_file():
            raise ValueError(f"{self.folder} is a file, but a store is a folder")
        if not path.exists() and not any((self.folder / n).exists() for n in (DATASET, "parts")):
            return None
        try:
            return _parse_manifest(path.read_bytes(), path)
        except (FileNotFoundError, json.JSONDecodeError, UnicodeError, pydantic.ValidationError):
            import h5netcdf

        try:  # the dataset holds a copy
            with h5netcdf.File(self.folder / DATASET) as file:
                return _parse_manifest(file.attrs["study"], path)
        except (OSError, KeyError, json.JSONDecodeError, pydantic.ValidationError):
            raise ValueError(
                f"{path} is missing or damaged, so the folder's other files are left alone; "
                "restore it or choose another folder"
            ) from None

    def write_manifest(self, manifest: Manifest) -> None:
        """Replace the manifest. Hold the lock "manifest"."""
        if (self.folder / DATASET).exists() and not (self.folder / "parts").exists():
            raise ValueError(
                f"{self.folder} has lost its parts folder, so {DATASET} is the only copy of its "
                "results and is left alone; choose another folder"
            )
        with replacing(self.folder / MANIFEST) as scratch:
            scratch.write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
        (self.folder / "parts").mkdir(exist_ok=True)

    def part_path(self, cell: str, seeds: range, replay: bool = False) -> Path:
        """Where a part is kept, or the `replay` that will take its place once it is whole."""
        suffix = "replay" if replay else "npz"
        return self.folder / "parts" / cell / f"{seeds.start}-{seeds.stop}.{suffix}"

    def read_part(
        self, cell: str, seeds: range, *, carries: bool = False, replay: bool = False
    ) -> Part:
        """What is absent or fails its checksum counts as not yet run."""
        path, part = self.part_path(cell, seeds, replay), Part()
        with (
            contextlib.suppress(FileNotFoundError, *_DAMAGE),
            path.open("rb") as file,
            _seeking_safely(),
            zipfile.ZipFile(file) as archive,
        ):

            def read(name: str) -> np.ndarray:
                # Only a member that is read to its end has its checksum tested.
                return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)

            def group(prefix: str) -> Arrays:
                return {n.removeprefix(prefix): read(n) for n in names if n.startswith(prefix)}

            identity, *names = read("contents").tolist()
            if identity != f"{cell}/{path.stem}.npz":
                return part
            totals = group("run.")
            part.version = int(read("carry_version")) if "carry_version" in names else 1
            part.measured = {
                int(round_): {name: values[:, i] for name, values in totals.items()}
                for i, round_ in enumerate(read("rounds"))
            }
            if carries:
                part.carry = group("carry.") or None
                part.detour, part.detour_end = group("detour.") or None, int(read("detour_end"))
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

    def digest(self, manifest: Manifest) -> str:
        """A digest of the manifest and of the checksums in every part."""
        digest = hashlib.sha256(manifest.model_dump_json().encode())
        for cell in manifest.cells:
            for seeds, _ in cell.chunks():
                with (
                    contextlib.suppress(OSError, *_DAMAGE),
                    zipfile.ZipFile(self.part_path(cell.name, seeds)) as archive,
                ):
                    digest.update(repr([member.CRC for member in archive.infolist()]).encode())
        return digest.hexdigest()


@contextlib.contextmanager
def _seeking_safely() -> Iterator[None]:
    """A damaged archive can hold a negative offset, which is damage and no failure of the disk."""
    try:
        yield
    except OSError as error:
        if error.errno not in (None, errno.EINVAL):
            raise


def _parse_manifest(text: str | bytes, path: Path) -> Manifest:
    fields = json.loads(text)
    if isinstance(fields, dict) and fields.get("format_version", 0) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {fields['format_version']}, and this ucljax reads up to "
            f"{FORMAT_VERSION}: upgrade ucljax"
        )
    return Manifest.model_validate(fields)
