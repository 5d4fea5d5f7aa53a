"""Playing a batch of seeds for a slice of time. Threads and Ray workers both call `play`."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Integer

from ucljax.agents.protocol import Agent
from ucljax.core.forms import in_lockstep
from ucljax.mdp.model import MDP
from ucljax.simulation.carry import DEFAULT_EPSILONS, Carry, start
from ucljax.simulation.ladder import checkpoints, is_rung
from ucljax.simulation.rollouts import THEOREM, Rollout
from ucljax.simulation.run import climb
from ucljax.simulation.ticks import Progress, Setup
from ucljax.sweeps.describing.cells import Cell, seed_keys
from ucljax.sweeps.measurements import MEASUREMENTS
from ucljax.sweeps.running.devices import current_device, simulating
from ucljax.sweeps.running.programs import Program
from ucljax.sweeps.storing.parts import CARRY_VERSION, Arrays, Part, StaleCarryError

_CALL_SECONDS = 0.25  # short enough for Ctrl-C and the progress bar
_LOCKSTEP_CALL_SECONDS = 4.0  # a pause makes seeds wait for the slowest
_LONGEST_CALL_SECONDS = 10.0
_LOADING_SECONDS = 1.0  # a program that takes longer is not in the cache
_LARGE_JOB_WIDTH = 32  # narrower chunks are of jobs so short that they would notice a wait
_WINDOW = 12  # checkpoints in one call: early ones lie so close that calls would cost the most
_SLACK = 8  # on the sweeps allowed in such a call, since one long plan would void it
_ROWS = 3072  # of measurements that one call returns, over all seeds
LARGE_CARRY = 2**24  # bytes of a seed, from which a copy costs more than a call per checkpoint
_ANCHOR = "probes.anchor."


@dataclasses.dataclass(frozen=True)
class Chunk:
    """The seeds of some stored parts of one cell. The device takes `width` of them at a time."""

    cell: Cell
    parts: tuple[range, ...]
    width: int
    rounds: int
    name: str = ""  # of the cell in its store
    compiles: bool = False  # it is the first to need its programs

    @property
    def seeds(self) -> np.ndarray:
        """All of them, in order."""
        return np.concatenate([np.arange(part.start, part.stop) for part in self.parts])

    def like(self, stored: Part) -> "Chunk":
        """Stored runs go on with probes or without, as they began, whichever is asked for."""
        if self.cell.fixed_probes or not stored.measured:
            return self
        probed = "n_epsilon" in next(iter(stored.measured.values()))
        cell = dataclasses.replace(self.cell, rollout=THEOREM if probed else None)
        return self if cell.rollout == self.cell.rollout else dataclasses.replace(self, cell=cell)


def start_batch(
    seeds: Integer[Array, " N"],
    models: MDP,
    agent: Agent[Any],
    epsilons: Array,
    leap: Any,
    rollout: Rollout | None,
) -> Carry:
    """`start` for a batch of seeds; `leap` is None for round by round."""
    rest = (agent, epsilons, 0 if leap is None else leap, rollout or "policy")
    return jax.vmap(lambda key, mdp: start(key, mdp, *rest))(seed_keys(seeds)[1], models)


def start_arguments(cell: Cell) -> tuple[Agent[Any], np.ndarray, float | None, Rollout | None]:
    """The arguments of `start_batch` that a cell fixes."""
    # A short list is repeated, so that it shares the default's program.
    epsilons = np.resize(cell.epsilons, max(len(cell.epsilons), len(DEFAULT_EPSILONS)))
    return cell.agent(), epsilons, cell.leap or None, cell.rollout


def batch_shapes(cell: Cell, width: int) -> tuple[MDP, Carry]:
    """The shapes of so many models of a cell, and of their runs."""

    def stacked(tree: Any, seeds: int, first: int) -> Any:
        return jax.tree.map(lambda s: s.update(shape=(seeds, *s.shape[first:])), tree)

    one = np.zeros(1, np.int64), stacked(cell.outline, 1, 0), *start_arguments(cell)
    return stacked(cell.outline, width, 0), stacked(Program(start_batch).shapes(*one), width, 1)


def _climb_batch(setup: Setup, progress: Progress, *rest: Any) -> Any:
    return jax.vmap(climb, (0, None, 0, None))(Carry(setup, progress), *rest)


def bytes_of(tree: Any) -> int:
    """The size of a pytree of arrays, or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _moves_in_place(carry: Carry) -> bool:
    return bytes_of(carry.progress) > LARGE_CARRY * len(carry.progress.round)


def _climber(carry: Carry) -> Program:
    return Program(_climb_batch, (1,) if _moves_in_place(carry) else ())


def _step(carry: Carry, ladder: np.ndarray, steps: np.ndarray, sweeps: int) -> Any:
    """`climb` for a batch. It uses up a carry that `_moves_in_place`."""
    return _climber(carry)(*carry, ladder, steps, sweeps)


def _rows(chunk: Chunk, carry: Carry) -> int:
    """The most checkpoints in one call. One with several may be void, and needs its old carry."""
    if chunk.cell.fixed_probes or _moves_in_place(carry):
        return 1
    return min(max(_ROWS // chunk.width, 1), _WINDOW)


def _compile_programs(chunk: Chunk) -> None:
    """Compile the program that climbs and, beside it, those that draw and start.

    A large job loads cached ones in turn, which takes 0.3 s longer and 30 MB less.
    """
    cell, seeds = chunk.cell, np.resize(chunk.seeds, chunk.width)
    (models, carry), device = batch_shapes(cell, chunk.width), current_device()
    climbing = _climber(carry).lowered(*carry, np.ones(_rows(chunk, carry), int), 0 * seeds, 1)
    ready = threading.Event()

    def others() -> None:
        if not ready.wait(_LOADING_SECONDS if chunk.width >= _LARGE_JOB_WIDTH else 0):
            with jax.default_device(device), simulating():
                Program(start_batch).lowered(seeds, models, *start_arguments(cell)).compile()
                cell.models(seeds)

    with futures.ThreadPoolExecutor(1) as thread:
        beside = thread.submit(others)
        climbing.compile()
        ready.set()
    beside.result()


class _Pace:
    """Sizes calls to be short, yet long enough to dwarf their fixed cost."""

    def __init__(self, rows: int) -> None:
        self.sweeps, self.rows, self._shortest = 1, rows, math.inf
        self._seconds = _LOCKSTEP_CALL_SECONDS if in_lockstep() else _CALL_SECONDS

    def window(self, ahead: list[int], reached: int) -> list[int]:
        """The next checkpoint, and the rungs after it that one call should reach."""
        last = reached + self.sweeps // 2
        return ahead[:1] + [c for c in ahead[1 : self.rows] if c <= last and is_rung(c)]

    def note(self, seconds: float, sweeps: int) -> None:
        self._shortest = min(self._shortest, seconds)
        room = min(max(self._seconds, 8 * self._shortest), _LONGEST_CALL_SECONDS) / seconds
        grown = max(self.sweeps, sweeps * min(room, 64))
        self.sweeps = math.ceil(self.sweeps * room if room < 1 else grown)


def _named_leaves(progress: Progress) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(progress)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _pack(carry: Carry) -> Arrays:
    model = carry.setup.world.solution.value.sum(axis=1)
    arrays = _named_leaves(carry.progress) | {"model": model}
    # A plan's memo only saves time, and a fresh one gives the same results.
    return {name: np.asarray(_raw(a)) for name, a in arrays.items() if ".plan.memo." not in name}


def _is_key(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _raw(leaf: Array) -> Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def check_same_models(stored: np.ndarray, drawn: np.ndarray) -> None:
    """Refuse to go on unless a number that depends on each seed's model is as it was."""
    if not np.allclose(stored, drawn, rtol=1e-4, equal_nan=True):
        raise ValueError(
            "the stored runs cannot go on: their models differ from the ones built now. "
            "Use the versions that the store names, or another --out"
        )


def _unpack(saved: Arrays, carry: Carry) -> Carry:
    """`carry` with its first seeds moved on to where `saved` left them."""
    fresh, seeds = _pack(carry), len(saved["round"])
    check_same_models(saved["model"], fresh["model"][:seeds])
    saved = {_ANCHOR + k: a for k, a in saved.items() if _ANCHOR + k in fresh} | saved
    layouts = [{name: (a.shape[1:], a.dtype) for name, a in x.items()} for x in (saved, fresh)]
    if layouts[0] != layouts[1]:
        raise StaleCarryError
    leaves = _named_leaves(carry.progress)
    for name in leaves.keys() & saved.keys():
        merged = jnp.asarray(np.concatenate([saved[name], fresh[name][seeds:]]))
        leaves[name] = jax.random.wrap_key_data(merged) if _is_key(leaves[name]) else merged
    structure = jax.tree.structure(carry.progress)
    return carry._replace(progress=jax.tree.unflatten(structure, leaves.values()))


class _Batch:
    """A chunk's runs, in pieces of its width. If there are several, they wait on the host."""

    def __init__(self, chunk: Chunk, saved: Arrays | None) -> None:
        cell, seeds, width = chunk.cell, chunk.seeds, chunk.width
        self._count, self._lanes = len(seeds), np.arange(width)
        self._park = jax.device_get if len(seeds) > width else lambda carry: carry
        self.pieces: dict[int, Carry] = {}
        for first in range(0, len(seeds), width):
            own = seeds[np.minimum(first + self._lanes, len(seeds) - 1)]
            carry = Program(start_batch)(own, cell.models(own), *start_arguments(cell))
            if saved:
                carry = _unpack({k: a[first : first + width] for k, a in saved.items()}, carry)
            self.pieces[first] = self._park(carry)

    def gathered(self, pieces: Iterable[Any]) -> Any:
        """Arrays by piece, as arrays by seed."""
        return jax.tree.map(lambda *rows: np.concatenate(rows)[: self._count], *pieces)

    def packed(self) -> Arrays:
        """The carries, to be stored."""
        arrays = self.gathered(map(_pack, self.pieces.values()))
        midway = np.any(arrays.get("probes.work", 0))  # or the anchor is the run itself
        return {name: a for name, a in arrays.items() if midway or not name.startswith(_ANCHOR)}

    def totals(self, pieces: dict[int, Carry]) -> tuple[np.ndarray, np.ndarray]:
        """Each seed's rounds and sweeps."""
        return self.gathered((c.progress.round, c.progress.sweeps) for c in pieces.values())

    def climbed(self, window: list[int], rows: int, sweeps: int) -> tuple[dict[int, Carry], Arrays]:
        """The pieces after one call each, and their measurements."""
        moved, runs = {}, []
        for first, carry in self.pieces.items():
            steps = np.where(first + self._lanes < self._count, len(window), 0)
            covered = np.array(carry.progress.covered)
            progress, run = self._park(_step(carry, np.resize(window, rows), steps, sweeps))
            if not is_rung(window[0]):  # a longer run has no other test of coverage
                progress = progress._replace(covered=covered)
            moved[first] = carry._replace(progress=progress)
            runs.append({name: getattr(run, name) for name in MEASUREMENTS})
        return moved, self.gathered(runs)


def _record(part: Part, window: list[int], run: Arrays, epsilons: int) -> None:
    fields = {
        name: rows[..., :epsilons] if "epsilon" in MEASUREMENTS[name].dims else rows
        for name, rows in run.items()
        if rows is not None
    }
    for row, checkpoint in enumerate(window):
        part.measured.setdefault(checkpoint, {k: rows[:, row].copy() for k, rows in fields.items()})


def play(
    chunk: Chunk,
    part: Part,
    carry_on: Callable[[np.ndarray], bool],
    keep_carry: bool = True,
) -> tuple[Part, int]:
    """Play until the chunk is done, or until `carry_on`, told each seed's round, says no.

    Returns the new part and the rounds played. Call it while `devices.simulating`.
    """
    cell, part = chunk.cell, dataclasses.replace(part, measured=dict(part.measured))
    on_detour = part.detour is not None and part.detour_end == chunk.rounds
    saved = part.detour if on_detour else part.carry
    if part.version != CARRY_VERSION or (saved and not {"round", "model"} <= saved.keys()):
        raise StaleCarryError
    if chunk.compiles:
        _compile_programs(chunk)
    usable = saved and saved["round"].max() <= part.missing(chunk.rounds)[0]
    batch = _Batch(chunk, saved if usable else None)
    first, swept = batch.totals(batch.pieces)
    reached = first

    def keep(detour: bool) -> None:
        if detour:
            part.detour, part.detour_end = batch.packed(), chunk.rounds
        elif part.carry is None or reached.sum() >= part.carry["round"].sum():
            part.carry = batch.packed()

    ahead = [c for c in checkpoints(chunk.rounds) if c >= first.max()]
    if ahead[0] == first.min() and ahead[0] in part.measured:
        del ahead[0]  # or a slice of one call would never get further
    rows = _rows(chunk, batch.pieces[0])
    pace, going, detour = _Pace(rows), True, False
    while ahead and going:
        window = pace.window(ahead, int(reached.min()))
        if (cell.leap > 0 or cell.rollout is not None) and not is_rung(window[0]) and not detour:
            detour = True
            if not on_detour:
                keep(detour=False)
        began = time.perf_counter()
        moved, run = batch.climbed(window, rows, pace.sweeps * (_SLACK if window[1:] else 1))
        now, sweeps = batch.totals(moved)
        arrived = now.min() == window[-1]
        most = int(np.max(sweeps - swept)) if arrived else pace.sweeps
        pace.note(time.perf_counter() - began, most)
        if arrived:
            _record(part, window, run, len(cell.epsilons))
            del ahead[: len(window)]
        elif len(window) > 1:  # seeds must not part at a checkpoint, so this call is void
            pace.rows = 1
            continue
        batch.pieces, reached, swept = moved, now, sweeps
        going = carry_on(reached)

    if not part.missing(chunk.rounds) and (detour or not keep_carry):
        part.detour = None
        part.carry = part.carry if keep_carry else None
    else:
        keep(detour)
    return part, int((reached - first).astype(object).sum())
