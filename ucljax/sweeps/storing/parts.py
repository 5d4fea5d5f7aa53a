"""What is known of some seeds: their measurements, which last, and carries, which may not."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from ucljax.simulation.ladder import checkpoints
from ucljax.sweeps.measurements import MEASUREMENTS

Arrays = dict[str, np.ndarray]

# Raise it when a carry's meaning changes, or a seed's trajectory. Runs of another are replayed.
CARRY_VERSION = 3


class StaleCarryError(Exception):
    """Stored runs cannot go on from their carry."""


@dataclasses.dataclass
class Part:
    """Arrays have the seed as their first axis."""

    measured: dict[int, Arrays] = dataclasses.field(default_factory=dict)  # by round
    carry: Arrays | None = None
    # A final round that is off the ladder cuts an epoch or a stratum short, as a longer run
    # would not. Such a carry is kept apart, and serves only runs that end at `detour_end`.
    detour: Arrays | None = None
    detour_end: int = 0
    version: int = CARRY_VERSION
    damaged: bool = False  # its file is there, but cannot be read

    def missing(self, rounds: int) -> list[int]:
        """The checkpoints of a run of this length that are not measured yet."""
        return [round_ for round_ in checkpoints(rounds) if round_ not in self.measured]

    def _arrays(self) -> tuple[dict[int, Arrays], Arrays | None, Arrays | None]:
        return self.measured, self.carry, self.detour

    def stage(self) -> Hashable:
        """Parts at one stage can be joined."""
        leaves, structure = jax.tree.flatten(self._arrays())
        return structure, tuple(a.shape[1:] for a in leaves), self.detour_end, self.version

    def rows(self, first: int, end: int) -> "Part":
        """Some of the seeds."""
        arrays = jax.tree.map(lambda array: array[first:end], self._arrays())
        return Part(arrays[0], arrays[1], arrays[2], self.detour_end, self.version)


def joined(parts: Sequence[Part]) -> Part:
    """The seeds of parts that are at one stage, in order."""
    arrays = jax.tree.map(lambda *rows: np.concatenate(rows), *(p._arrays() for p in parts))
    return Part(arrays[0], arrays[1], arrays[2], parts[0].detour_end, parts[0].version)


def tabulated(
    measured: dict[int, Arrays], shapes: dict[str, tuple[int, ...]], rounds: list[int], last: int
) -> Arrays:
    """Measurements as variables of these shapes, with NaN where there is none."""
    table = {name: np.full(shape, np.nan) for name, shape in shapes.items()}
    for column, round_ in enumerate(rounds):
        for name in table.keys() & measured.get(round_, {}).keys():
            values, dims = measured[round_][name], MEASUREMENTS[name].dims
            if "round" in dims:
                table[name][:, column] = values
            elif not dims:
                table[name][:] = values
            elif round_ == last:  # by level, of which a cell can have fewer than the store
                table[name][:] = 0
                table[name][:, : values.shape[1]] = values[:, : table[name].shape[1]]
    return table
