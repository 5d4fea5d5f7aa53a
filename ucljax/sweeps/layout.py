"""Fitting a study to the machine and to its store: chunk sizes, programs and conflicts."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from ucljax.simulation.bisection import MAX_DOUBLINGS
from ucljax.simulation.ladder import checkpoints
from ucljax.sweeps.cells import Cell
from ucljax.sweeps.chunks import Chunk, start_arguments, start_batch
from ucljax.sweeps.devices import Hardware
from ucljax.sweeps.store import Manifest, StoredCell, cell_name
from ucljax.sweeps.study import Study

_COPIES = 4  # of a carry: the model as drawn, a call's input and output, and its scratch space
_PART_BYTES = 2**26
_PART_SEEDS = 256
_ACCELERATOR_PARTS = 4  # times larger, so that few files fill a device
_ACCELERATOR_WIDTH = 2**16
_PARTS_PER_WORKER = 8  # so that workers finish together
_OPEN_LOCKS = 512  # one a part, and a process may hold only about a thousand files open


@dataclasses.dataclass(frozen=True)
class Footprint:
    """What one seed of a cell takes, in bytes, and which compiled program runs it."""

    program: Hashable
    memory: int
    carry: int


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _structure(tree: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(getattr(leaf, "shape", ()) for leaf in leaves)


def footprints(cells: list[Cell], memory: float) -> list[Footprint]:
    """The footprint of each cell. One that cannot fit into `memory` is refused."""
    known: dict[Hashable, Footprint] = {}
    found = []
    for cell in cells:
        arguments = start_arguments(cell)
        program = _structure((cell.outline, arguments))
        if program not in known:
            task = cell.outline.task
            check_model_fits(cell, memory)
            batch = jax.tree.map(
                lambda s: jax.ShapeDtypeStruct((1, *s.shape), s.dtype), cell.outline
            )
            carry = jax.eval_shape(start_batch, np.zeros(1, np.int64), batch, *arguments)
            samplers = 16 * (task.states + MAX_DOUBLINGS) * task.states**2 if cell.leap else 0
            known[program] = Footprint(
                program, _COPIES * _bytes(carry) + samplers, _bytes(carry.progress)
            )
            _check_fit(cell, known[program].memory, memory)
        found.append(known[program])
    return found


def check_model_fits(cell: Cell, memory: float) -> None:
    """Refuse a cell whose model alone is too large for this machine."""
    _check_fit(cell, _COPIES * _bytes(cell.outline), memory)


def _check_fit(cell: Cell, needed: int, memory: float) -> None:
    if needed > memory:
        sizes = {k: v for k, v in cell.options.items() if k in ("states", "actions", "d", "levels")}
        raise ValueError(
            f"one seed with {', '.join(f'{k} = {v}' for k, v in sizes.items())} needs at least "
            f"{needed / 1e9:,.1f} GB of memory, and {memory / 1e9:.1f} GB is free"
        )


def _power_of_two(limit: int) -> int:
    """Widths are powers of two, so that few programs are ever compiled."""
    return 1 << max(limit, 1).bit_length() - 1


def part_width(study: Study, cells: int, size: Footprint, workers: int, accelerated: bool) -> int:
    """The seeds in a new part: few enough for every worker of every shard to get some."""
    parts = _PARTS_PER_WORKER * workers * (study.shard or (0, 1))[1]
    most = min(_PART_SEEDS, _PART_BYTES // size.memory) * (_ACCELERATOR_PARTS if accelerated else 1)
    return _power_of_two(min(study.seeds, study.seeds * cells // parts, most))


def fitted(chunks: list[Chunk], size: Footprint, workers: int, hardware: Hardware) -> list[Chunk]:
    """One cell's chunks, regrouped for the hardware at hand, whichever began the store."""
    if not hardware.accelerated:
        most = _power_of_two(min(_PART_SEEDS, _PART_BYTES // size.memory))
        return [dataclasses.replace(chunk, width=min(chunk.width, most)) for chunk in chunks]
    share = -(-sum(len(chunk.seeds) for chunk in chunks) // workers)
    most = min(2 * share - 1, _ACCELERATOR_WIDTH, hardware.memory // 2 // size.memory)
    groups: list[list[range]] = []
    room = 0
    for (seeds,) in (chunk.parts for chunk in chunks):
        if len(seeds) > room or len(groups[-1]) >= _OPEN_LOCKS // workers:
            groups.append([])
            room = _power_of_two(most)
        groups[-1].append(seeds)
        room -= len(seeds)
    width = _power_of_two(min(most, 2 * max(sum(map(len, group)) for group in groups) - 1))
    return [dataclasses.replace(chunks[0], parts=tuple(group), width=width) for group in groups]


def result_bytes(cell: Cell, rounds: int) -> int:
    """The size of one seed's measurements, before compression."""
    return (
        8
        * len(checkpoints(rounds))
        * (
            len(cell.epsilons) * (5 if cell.rollout else 1)
            + int(cell.options.get("levels", 0))
            + 10
        )
    )


def enrol(study: Study, cells: list[Cell], widths: list[int], stored: Manifest | None) -> Manifest:
    """The manifest of a store that also holds this study. A conflict is refused."""
    first = cells[0]
    settings = {
        "family": first.family.name,
        "instance": study.instance,
        "epsilon": list(first.epsilons),
        "tol": study.tol,
        "gap": study.gap,
        "rollout": first.rollout and dataclasses.asdict(first.rollout),
        "dtype": study.dtype,
    }
    sources = [first.family, *(cell.agent_source for cell in cells)]
    prints = {source.name: source.fingerprint for source in sources if source.fingerprint}
    manifest = (
        stored.model_copy(deep=True)
        if stored
        else Manifest(settings=settings, sources={}, listed=False)
    )
    conflicts = [
        f"{name} is {manifest.settings.get(name)} there and {value} here"
        for name, value in settings.items()
        if manifest.settings.get(name) != value
    ] + [
        f"{name} has changed since"
        for name, digest in prints.items()
        if manifest.sources.get(name, digest) != digest
    ]
    if conflicts:
        raise ValueError(
            f"{study.out} holds another study: {'; '.join(conflicts)}. Use another --out"
        )

    manifest.sources |= prints
    manifest.listed |= bool(study.cell)
    by_name = {cell.name: cell for cell in manifest.cells}
    for cell, width in zip(cells, widths, strict=True):
        new = StoredCell(options=cell.options, pad_to=cell.pad_to, rounds=study.rounds)
        entry = by_name.setdefault(new.name, new)
        entry.rounds = max(entry.rounds, study.rounds)
        entry.cover(seeds_of(study), width)
    manifest.cells = list(by_name.values())
    return manifest


def seeds_of(study: Study) -> range:
    """The study's seeds."""
    return range(study.first_seed, study.first_seed + study.seeds)


def chunks_of(study: Study, cells: list[Cell], manifest: Manifest) -> list[Chunk]:
    """A chunk for each part that holds the study's seeds, or its shard's share of them."""
    by_name = {cell.name: cell for cell in manifest.cells}
    chunks = []
    for cell in cells:
        entry = by_name[cell_name(cell.options)]
        # Stored carries have the shape that the cell was first padded to.
        padded = (
            cell if cell.pad_to == entry.pad_to else dataclasses.replace(cell, pad_to=entry.pad_to)
        )
        chunks += [
            Chunk(padded, (seeds,), width, study.rounds)
            for seeds, width in entry.chunks(seeds_of(study))
        ]
    index, count = study.shard or (0, 1)
    return chunks[index::count]
