"""What a store holds, and what made it."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pydantic

from ucljax.sweeps.describing.study import Options

if TYPE_CHECKING:
    from ucljax.sweeps.describing.cells import Cell

FORMAT_VERSION = 2


class _Record(pydantic.BaseModel, ser_json_inf_nan="constants"):
    pass


class StoredCell(_Record):
    """A cell's place in a store. Its parts are fixed once listed, whoever runs them."""

    name: str  # of its folder
    options: Options
    also: list[Options] = []  # other labels, which differ only in options that it ignores
    pad_to: int | None
    rounds: int  # the most that were asked for
    spans: list[tuple[int, int, int]] = []  # first seed, end, seeds per part
    finished: list[tuple[int, int, int]] = []  # first seed, end and rounds of finished commands
    witness: list[float] = []  # of a model from the user's own family

    @property
    def last_round(self) -> int:
        """That of its longest finished command. A longer one that was stopped does not count."""
        return max((rounds for *_, rounds in self.finished), default=self.rounds)

    def parts(self, within: range | None = None) -> Iterator[tuple[range, int]]:
        """The seeds and width of each part, in order; optionally those that touch `within`."""
        for first, end, width in sorted(self.spans):
            for seed in range(first, end, width):
                seeds = range(seed, min(seed + width, end))
                if within is None or (seeds.start < within.stop and within.start < seeds.stop):
                    yield seeds, width

    def cover(self, seeds: range, width: int) -> None:
        """Add spans for those of `seeds` that no part holds yet."""
        free = seeds.start
        for first, end, _ in [*sorted(self.spans), (seeds.stop, seeds.stop, 0)]:
            if free < min(first, seeds.stop):
                self.spans.append((free, min(first, seeds.stop), width))
            free = max(free, end)

    def label(self, options: Options) -> None:
        """Know the cell by these options too."""
        for known in (self.options, *self.also):
            if all(known.get(name, value) == value for name, value in options.items()):
                known |= options | known
                return
        self.also.append(options)


class Manifest(_Record):
    """The settings that all cells share, and the cells."""

    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]
    sources: dict[str, str] = {}  # fingerprints of the user's own code and files
    listed: bool = False  # whether cells were listed one by one
    kinds: dict[str, str] = {}  # whether an option is the "model"'s or the "agent"'s
    environments: list[dict[str, str]] = []
    cells: list[StoredCell] = []

    @classmethod
    def parse(cls, text: str | bytes) -> "Manifest":
        """A manifest of any format up to this one. Format 1 is taken to have finished."""
        fields = json.loads(text)
        if fields["format_version"] > FORMAT_VERSION:
            raise NotImplementedError(
                f"format {fields['format_version']}, and this ucljax reads up to {FORMAT_VERSION}"
            )
        if fields["format_version"] == 1:
            for cell in fields["cells"]:
                cell["name"] = _digest(cell["options"])
                cell["finished"] = [(first, end, cell["rounds"]) for first, end, _ in cell["spans"]]
            # These digests covered ucljax's own code, as it was then.
            sources = fields["sources"].items()
            fields["sources"] = {k: v for k, v in sources if not k.startswith("ucljax.")}
        return cls.model_validate(fields)

    def conflicts(self, settings: dict[str, Any], cells: Sequence["Cell"]) -> list[str]:
        """What keeps a study out of this store."""
        found = [
            f"{name} is {self.settings.get(name)} there and {value} here"
            for name, value in settings.items()
            if self.settings.get(name) != value
        ]
        # Format 1 has only the first half of a fingerprint.
        found += [
            f"{name} has changed since"
            for name, digest in _fingerprints(cells).items()
            if not digest.startswith(self.sources.get(name, ""))
        ]
        if found or not self.cells:
            return found
        oldest = dataclasses.replace(cells[0], options=self.cells[0].options)
        for cell, entry in [(oldest, self.cells[0]), *zip(cells, self.entries(cells), strict=True)]:
            if entry and entry.witness and not np.allclose(cell.witness, entry.witness, 1e-6, 1e-9):
                return [f"{cell.family.name} now makes other models, so its data has changed"]
        return []

    def entries(self, cells: Sequence["Cell"]) -> list[StoredCell | None]:
        """Where each cell is stored: by its label, or else by its own options alone."""
        labelled = {frozenset(entry.options.items()): entry for entry in reversed(self.cells)}
        alike = {
            frozenset(cell.own(entry.options).items()): entry
            for name, cell in {cell.agent_source.name: cell for cell in cells}.items()
            for entry in reversed(self.cells)
            if entry.options["agent"] == name
        }
        return [
            labelled.get(frozenset(cell.options.items()))
            or alike.get(frozenset(cell.own(cell.options).items()))
            for cell in cells
        ]

    def enrol(self, cells: Sequence["Cell"]) -> list[StoredCell]:
        """Each cell's entry, which is new where there was none."""
        self.format_version, self.sources = FORMAT_VERSION, self.sources | _fingerprints(cells)
        new: dict[str, StoredCell] = {}
        entries = []
        for cell, entry in zip(cells, self.entries(cells), strict=True):
            if entry is None:
                name = _digest(cell.own(cell.options))
                blank = StoredCell(name=name, options=cell.options, pad_to=cell.pad_to, rounds=0)
                entry = new.setdefault(name, blank)
            entry.label(cell.options)
            entry.witness = entry.witness or cell.witness
            self.kinds |= dict.fromkeys(cell.agent_source.parameters, "agent")
            entries.append(entry)
        self.kinds |= dict.fromkeys(cells[0].family.parameters, "model")
        self.cells += new.values()
        return entries


def _fingerprints(cells: Sequence["Cell"]) -> dict[str, str]:
    sources = [cells[0].family, *(cell.agent_source for cell in cells)]
    return {source.name: source.fingerprint for source in sources if source.fingerprint}


def _digest(options: Options) -> str:
    return hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()[:16]
