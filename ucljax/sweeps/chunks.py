"""Playing one chunk of seeds for a slice of time. Threads and Ray workers both call `play`."""

import dataclasses
import functools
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
from ucljax.simulation.carry import Carry, advance, start
from ucljax.simulation.ladder import checkpoints, is_rung
from ucljax.simulation.loop import Progress, Setup
from ucljax.simulation.rollouts import Rollout
from ucljax.simulation.run import Run, measure
from ucljax.sweeps.cells import Cell, seed_keys

Arrays = dict[str, np.ndarray]

_CALL_SECONDS = 0.25  # short enough for Ctrl-C and the progress bar
_LONGEST_CALL_SECONDS = 10.0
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


@functools.partial(jax.jit, donate_argnames="progress")
def _step(
    setup: Setup, progress: Progress, until: Integer[Array, " N"], max_sweeps: int
) -> Progress:
    return jax.vmap(advance, (0, 0, None))(Carry(setup, progress), until, max_sweeps).progress


@jax.jit
def _measure(carry: Carry) -> tuple[Array, Run]:
    measured, run = jax.vmap(measure)(carry)
    return measured.progress.covered, run


class _Pace:
    """Sizes calls to be short, yet long enough to dwarf their fixed cost."""

    def __init__(self) -> None:
        self.sweeps, self._shortest = 1, math.inf

    def note(self, seconds: float, used_up: bool) -> None:
        self._shortest = min(self._shortest, seconds)
        room = min(max(_CALL_SECONDS, 8 * self._shortest), _LONGEST_CALL_SECONDS) / seconds
        if used_up or room < 1:
            self.sweeps = math.ceil(self.sweeps * min(room, 16))


def _named_leaves(progress: Progress) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(progress)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _pack(carry: Carry, seeds: int) -> Arrays:
    arrays = _named_leaves(carry.progress) | {"model": carry.setup.solution.value.sum(axis=1)}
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

    pace, going, detour = _Pace(), True, False
    for checkpoint in (c for c in checkpoints(chunk.rounds) if c >= first.max()):
        rung = is_rung(checkpoint)
        detour = (cell.leap > 0 or cell.rollout is not None) and not rung
        if detour and not on_detour:
            keep(detour=False)
        until = np.where(lanes < count, checkpoint, 0)
        while going and reached.min() < checkpoint:
            began = time.perf_counter()
            carry = carry._replace(progress=_step(*carry, until, pace.sweeps))
            reached = np.array(carry.progress.round)[:count]
            pace.note(time.perf_counter() - began, reached.min() < checkpoint)
            going = carry_on(reached)
        if reached.min() < checkpoint:
            break
        covered, run = _measure(carry)
        totals = {k: v for k, v in run._asdict().items() if k not in _NOT_STORED and v is not None}
        part.measured.setdefault(checkpoint, {k: np.array(v)[:count] for k, v in totals.items()})
        if rung:  # a longer run has no other test of coverage
            carry = carry._replace(progress=carry.progress._replace(covered=covered))

    if not part.missing(chunk.rounds) and (detour or not keep_carry):
        part.detour = None
        part.carry = part.carry if keep_carry else None
    else:
        keep(detour)
    return part, int((reached - first).astype(object).sum())
