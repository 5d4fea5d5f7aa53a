"""How long chunks take: forecasts from a short trial, and the measured rate."""

import dataclasses
import math
import time
from collections.abc import Callable

import numpy as np

from ucljax.simulation.epochs import is_walked, steps_per_sweep
from ucljax.sweeps.running.chunks import Chunk

_SHORTEST_TRIAL, _LONGEST_TRIAL, DEEP_TRIAL = 0.15, 1.5, 8.0  # seconds
_SWEEPS_PER_PLAN = 3


def effort(chunk: Chunk, reached: np.ndarray | int) -> float:
    """The share of a chunk's time that is spent once its seeds have reached these rounds."""
    if chunk.cell.fixed_probes:  # they cost the most, and lie evenly on a log scale
        return float(np.mean(np.log1p(reached / 10))) / math.log1p(chunk.rounds / 10)
    if chunk.cell.leap == 0:
        return float(np.mean(reached)) / chunk.rounds
    # Epochs last about η·t/30 rounds, and never less than one.
    knee, task = 100 / chunk.cell.leap, chunk.cell.outline.task
    per_step = 1 / (_SWEEPS_PER_PLAN * steps_per_sweep(task)) if is_walked(task) else 0

    def plans(rounds: np.ndarray | int) -> float:
        return float(np.mean(knee * np.log1p(rounds / knee) + per_step * rounds))

    return plans(reached) / plans(chunk.rounds)


class Trial:
    """Watches the start of a chunk for at least some `seconds`, and extrapolates to its end."""

    def __init__(
        self,
        chunk: Chunk,
        clock: Callable[[], float] = time.perf_counter,
        seconds: float = _SHORTEST_TRIAL,
    ) -> None:
        self._chunk, self._clock, self._seconds = chunk, clock, seconds
        self._times, self.shares = [clock()], [0.0]

    def watch(self, reached: np.ndarray) -> bool:
        """Note a call, and say whether to go on: until calls are mostly work, not fixed cost."""
        self._times.append(self._clock())
        self.shares.append(effort(self._chunk, reached))
        elapsed, calls = self._times[-1] - self._times[0], np.diff(self._times)
        unclear = calls[-1] < 4 * np.median(calls[:9]) and elapsed < _LONGEST_TRIAL
        return bool(elapsed < self._seconds or unclear or np.mean(reached) < 3)

    def seconds_per_seed(self) -> float:
        """The time so far, plus what is left at the pace of the last half of the work."""
        calls, shares, seeds = np.diff(self._times), self.shares, len(self._chunk.seeds)
        # A chunk with idle lanes pays for starting and copying them, which their seeds would share.
        fixed = np.append(calls[0], np.full(len(calls) - 1, calls.min()))
        times = np.cumsum([0, *(calls - max(1 - seeds / self._chunk.width, 0) * fixed)])
        half = max(int(np.searchsorted(shares, shares[-1] / 2)) - 1, 0)
        # A first plan that outlasts the trial is counted as one round.
        pace = (times[-1] - times[half]) / (shares[-1] - shares[half] or effort(self._chunk, 1))
        return float(times[-1] + pace * (1 - shares[-1])) / seeds


def seconds_per_seed(
    chunk: Chunk,
    play: Callable[[Chunk, Callable[[np.ndarray], bool]], object],
    affordable: Callable[[float], bool],
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """A forecast from the chunk's first rounds or, if that finds it `affordable`, from later ones.

    Early rounds say little: plans grow shorter, and epochs longer at a pace that depends on the
    model. So one seed goes on alone, as far as it can in a few seconds.
    """

    def tried(seeds: int | None, seconds: float) -> tuple[float, bool]:
        few = dataclasses.replace(chunk, parts=(chunk.parts[0][:seeds],)) if seeds else chunk
        trial = Trial(few, clock, seconds)
        play(few, trial.watch)
        return trial.seconds_per_seed(), trial.shares[-1] >= 1

    estimate, finished = tried(None, _SHORTEST_TRIAL)
    if finished or not affordable(estimate):
        return estimate
    estimate, finished = tried(1, DEEP_TRIAL)
    # A quick seed is one of many, and its time drowns in that of the calls.
    if finished and (seeds := int(DEEP_TRIAL / 8 / estimate)) > 1:
        return tried(seeds, DEEP_TRIAL)[0]
    return estimate


@dataclasses.dataclass
class Timing:
    """The work done on one cell by this process."""

    rounds: int = 0
    compile_seconds: float = 0.0
    intervals: list[tuple[float, float]] = dataclasses.field(default_factory=list)

    @property
    def rounds_per_second(self) -> float | None:
        """Over all seeds and the time in which any of them ran; None if nothing had to run."""
        seconds, covered = 0.0, -math.inf
        for began, ended in sorted(self.intervals):
            seconds += max(0.0, ended - max(began, covered))
            covered = max(covered, ended)
        return self.rounds / seconds if self.rounds else None
