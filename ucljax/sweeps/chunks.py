"""Playing one chunk of seeds for a slice of time. Threads and Ray workers both call `play`."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Integer

from ucljax.agents.protocol import Agent
from ucljax.mdp.model import MDP
from ucljax.simulation.carry import Carry, start
from ucljax.simulation.ladder import checkpoints, is_rung
from ucljax.simulation.rollouts import Rollout
from ucljax.simulation.run import Run, climb
from ucljax.simulation.ticks import Progress
from ucljax.sweeps.cells import Cell, seed_keys

Arrays = dict[str, np.ndarray]

_CALL_SECONDS = 0.25  # short enough for Ctrl-C and the progress bar
_LONGEST_CALL_SECONDS = 10.0
_WINDOW = 12  # checkpoints in one call: early ones lie so close that calls would cost the most
_SLACK = 8  # on the sweeps allowed in such a call, since one long plan would void it
_ROWS = 3072  # of measurements that one call returns, over all seeds
_NOT_STORED = ("rounds", "epsilons", "leap")


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Consecutive seeds of one cell, which run as one batch of `width` lanes."""

    cell: Cell
    seeds: range
    width: int
    rounds: int


@dataclasses.dataclass
class Part:
    """What is known of a chunk. Arrays have the seed as their first axis."""

    measured: dict[int, Arrays] = dataclasses.field(default_factory=dict)  # by round
    carry: Arrays | None = None
    # A final round that is off the ladder cuts an epoch or a stratum short, as a longer run
    # would not. Such a carry is kept apart, and serves only runs that end at `detour_end`.
    detour: Arrays | None = None
    detour_end: int = 0

    def missing(self, rounds: int) -> list[int]:
        """The checkpoints of a run of this length that are not measured yet."""
        return [round_ for round_ in checkpoints(rounds) if round_ not in self.measured]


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
    return cell.agent(), np.array(cell.epsilons), cell.leap or None, cell.rollout


_start_batch = jax.jit(start_batch)
_step = jax.jit(jax.vmap(climb, (0, None, 0, None)))


class _Pace:
    """Sizes calls to be short, yet long enough to dwarf their fixed cost."""

    def __init__(self, rows: int) -> None:
        self.sweeps, self.rows, self._shortest = 1, rows, math.inf

    def window(self, ahead: list[int], reached: int) -> list[int]:
        """The next checkpoint, and the rungs after it that one call should reach."""
        last = reached + self.sweeps // 2
        return ahead[:1] + [c for c in ahead[1 : self.rows] if c <= last and is_rung(c)]

    def note(self, seconds: float, sweeps: int) -> None:
        self._shortest = min(self._shortest, seconds)
        room = min(max(_CALL_SECONDS, 8 * self._shortest), _LONGEST_CALL_SECONDS) / seconds
        grown = max(self.sweeps, sweeps * min(room, 64))
        self.sweeps = math.ceil(self.sweeps * room if room < 1 else grown)


def _named_leaves(progress: Progress) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(progress)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _pack(carry: Carry, seeds: int) -> Arrays:
    arrays = _named_leaves(carry.progress) | {"model": carry.setup.world.solution.value.sum(axis=1)}
    # A plan's memo only saves time, and a fresh one gives the same results.
    kept = (name for name in arrays if ".plan.memo." not in name)
    return {name: np.array(_raw(arrays[name]))[:seeds] for name in kept}


def _is_key(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _raw(leaf: Array) -> Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _unpack(saved: Arrays, carry: Carry) -> Carry:
    """`carry` with its first seeds moved on to where `saved` left them."""
    fresh = _pack(carry, len(carry.progress.round))
    layout = [{name: a.shape[1:] for name, a in arrays.items()} for arrays in (saved, fresh)]
    seeds = len(saved["round"])
    if layout[0] != layout[1] or not np.allclose(saved["model"], fresh["model"][:seeds], rtol=1e-4):
        raise ValueError(
            "the stored runs cannot go on: their models or agents differ from the ones built now. "
            "Use the versions that the store names, or another --out"
        )
    leaves = _named_leaves(carry.progress)
    for name in leaves.keys() & saved.keys():
        merged = jnp.asarray(np.concatenate([saved[name], fresh[name][seeds:]]))
        leaves[name] = jax.random.wrap_key_data(merged) if _is_key(leaves[name]) else merged
    structure = jax.tree.structure(carry.progress)
    return carry._replace(progress=jax.tree.unflatten(structure, leaves.values()))


def _record(part: Part, window: list[int], run: Run, seeds: int) -> None:
    fields = {k: v for k, v in run._asdict().items() if k not in _NOT_STORED and v is not None}
    for row, checkpoint in enumerate(window):
        totals = {name: np.asarray(rows)[:seeds, row].copy() for name, rows in fields.items()}
        part.measured.setdefault(checkpoint, totals)


def play(
    chunk: Chunk,
    part: Part,
    carry_on: Callable[[np.ndarray], bool],
    keep_carry: bool = True,
) -> tuple[Part, int]:
    """Play until the chunk is done, or until `carry_on`, told each seed's round, says no.

    Returns the new part and the rounds played. Call it with 64-bit types on.
    """
    cell, count = chunk.cell, len(chunk.seeds)
    lanes = np.arange(chunk.width)
    seeds = chunk.seeds.start + np.minimum(lanes, count - 1)
    carry = _start_batch(seeds, cell.models(seeds), *start_arguments(cell))
    part = dataclasses.replace(part, measured=dict(part.measured))

    on_detour = part.detour is not None and part.detour_end == chunk.rounds
    saved = part.detour if on_detour else part.carry
    if saved and saved["round"].max() <= part.missing(chunk.rounds)[0]:
        carry = _unpack(saved, carry)
    reached = first = np.array(carry.progress.round)[:count]

    def keep(detour: bool) -> None:
        if detour:
            part.detour, part.detour_end = _pack(carry, count), chunk.rounds
        elif part.carry is None or reached.sum() >= part.carry["round"].sum():
            part.carry = _pack(carry, count)

    ahead = [c for c in checkpoints(chunk.rounds) if c >= first.max()]
    if ahead[0] == first.min() and ahead[0] in part.measured:
        del ahead[0]  # or a slice of one call would never get further
    rows = 1 if cell.rollout else min(max(_ROWS // chunk.width, 1), _WINDOW)
    pace, going, detour = _Pace(rows), True, False
    while ahead and going:
        window = pace.window(ahead, int(reached.min()))
        rung = is_rung(window[0])
        if (cell.leap > 0 or cell.rollout is not None) and not rung and not detour:
            detour = True
            if not on_detour:
                keep(detour=False)
        began = time.perf_counter()
        ladder, steps = np.resize(window, rows), np.where(lanes < count, len(window), 0)
        progress, run = _step(carry, ladder, steps, pace.sweeps * (_SLACK if window[1:] else 1))
        now = np.array(progress.round)[:count]
        arrived = now.min() == window[-1]
        sweeps = np.max(np.asarray(progress.sweeps) - np.asarray(carry.progress.sweeps))
        pace.note(time.perf_counter() - began, int(sweeps) if arrived else pace.sweeps)
        if arrived:
            _record(part, window, run, count)
            del ahead[: len(window)]
        elif len(window) > 1:  # seeds must not part at a checkpoint, so this call is void
            pace.rows = 1
            continue
        if not rung:  # a longer run has no other test of coverage
            progress = progress._replace(covered=carry.progress.covered)
        carry, reached = carry._replace(progress=progress), now
        going = carry_on(reached)

    if not part.missing(chunk.rounds) and (detour or not keep_carry):
        part.detour = None
        part.carry = part.carry if keep_carry else None
    else:
        keep(detour)
    return part, int((reached - first).astype(object).sum())
