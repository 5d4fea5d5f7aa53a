"""Fitting a study to the machine: programs, memory, and the sizes of parts and chunks."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax

from ucljax.simulation.bisection import MAX_DOUBLINGS
from ucljax.simulation.epochs import is_walked
from ucljax.simulation.referee import fine_particles
from ucljax.sweeps.describing.cells import Cell
from ucljax.sweeps.describing.study import Study
from ucljax.sweeps.running.chunks import LARGE_CARRY, Chunk, batch_shapes, bytes_of, start_arguments
from ucljax.sweeps.running.devices import Hardware

_ROUNDS_TO_COPY = 10**4  # which pay for the copies of a large carry that probes make
_SMALL_MODEL = 2**20  # bytes: unless it is a table, its run is small too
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


def _structure(tree: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(getattr(leaf, "shape", ()) for leaf in leaves)


def _footprint(cell: Cell) -> Footprint:
    task, arguments = cell.outline.task, start_arguments(cell)
    _, carry = batch_shapes(cell, 1)
    samplers = 16 * (task.states + MAX_DOUBLINGS) * task.states**2 if cell.leap else 0
    if is_walked(task):  # the referee's particles, instead
        samplers = (
            3 * bytes_of(task.raw) * fine_particles(cell.particles) // cell.particles
            if cell.particles
            else 0
        )
    program = _structure((cell.outline, arguments))
    return Footprint(program, _COPIES * bytes_of(carry) + samplers, bytes_of(carry.progress))


def footprints(cells: list[Cell], memory: float) -> list[Footprint]:
    """The footprint of each cell. One that cannot fit into `memory` is refused."""
    known: dict[Hashable, Footprint] = {}
    found = []
    for cell in cells:
        program = _structure((cell.outline, start_arguments(cell)))
        if program not in known:
            check_model_fits(cell, memory)
            size = known[program] = _footprint(cell)
            if size.memory > memory:
                raise _too_large(cell, size.memory, memory, _ways_to_fit(cell, size.memory, memory))
        found.append(known[program])
    return found


def within_budget(cell: Cell, study: Study) -> Cell:
    """The cell, without probes if copying its runs for them would take longer than playing them."""
    if study.gap != "theorem" or study.until_settled or study.rounds >= _ROUNDS_TO_COPY:
        return cell
    plain = dataclasses.replace(cell, rollout=None)
    large = bytes_of(cell.outline) > _SMALL_MODEL or cell.outline.task.blocks.size > 1
    return plain if large and _footprint(plain).carry > LARGE_CARRY else cell


def check_model_fits(cell: Cell, memory: float) -> None:
    """Refuse a cell whose model alone is too large for this machine."""
    if (needed := _COPIES * bytes_of(cell.outline)) > memory:
        raise _too_large(cell, needed, memory, None)


def _ways_to_fit(cell: Cell, needed: int, memory: float) -> str | None:
    """Options under which a cell fits, those that change least first."""

    def size(**changes: Any) -> float:
        try:
            return _footprint(dataclasses.replace(cell, options=cell.options | changes)).memory
        except ValueError:  # the model itself is past a limit
            return math.inf

    changes: dict[str, Any] = {}
    least: float = needed
    for name, value in {"support": "known", "leap": 0, "levels": 1}.items():
        if least > memory and cell.own(cell.options).get(name, value) != value:
            before, least = least, min(least, size(**changes, **{name: value}))
            changes |= {name: value} if least < 0.9 * before or least <= memory else {}
    if least > memory:
        return None
    if "levels" in changes:  # memory is linear in them; leave some to spare
        each = (before - least) / (int(cell.options["levels"]) - 1)
        changes["levels"] += int(0.9 * (memory - least) / each)
        least += each * (changes["levels"] - 1)
    options = " ".join(f"--{name} {value}" for name, value in changes.items())
    return f"With {options} it needs {least / 1e9:.2g} GB"


def _too_large(cell: Cell, needed: int, memory: float, way_out: str | None) -> ValueError:
    sizes = {k: v for k, v in cell.options.items() if k in ("states", "actions", "d", "levels")}
    smaller = ", ".join(f"--{name}" for name in sizes if name in cell.family.parameters)
    way_out = way_out or (f"Lower {smaller}" if smaller else "No option makes it fit")
    return ValueError(
        f"one seed with {', '.join(f'{k} = {v}' for k, v in sizes.items())} needs at least "
        f"{needed / 1e9:,.1f} GB of memory, and {memory / 1e9:.1f} GB is free. {way_out}"
    )


def _power_of_two(limit: int) -> int:
    """Widths are powers of two, so that few programs are ever compiled."""
    return 1 << max(limit, 1).bit_length() - 1


def _cpu_width(size: Footprint, hardware: Hardware) -> int:
    return _power_of_two(min(_PART_SEEDS, min(_PART_BYTES, hardware.memory // 2) // size.memory))


def part_width(study: Study, cells: int, size: Footprint, workers: int, hardware: Hardware) -> int:
    """The seeds in a new part: few enough for every worker of every shard to get some."""
    parts = _PARTS_PER_WORKER * workers * (study.shard or (0, 1))[1]
    most = _cpu_width(size, hardware) * (_ACCELERATOR_PARTS if hardware.accelerated else 1)
    return _power_of_two(min(study.seeds, study.seeds * cells // parts, most))


def fitted(chunks: list[Chunk], size: Footprint, workers: int, hardware: Hardware) -> list[Chunk]:
    """One cell's chunks, regrouped for the hardware at hand, whichever began the store."""
    if not hardware.accelerated:
        most = _cpu_width(size, hardware)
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
