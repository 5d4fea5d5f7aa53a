"""Bringing the stored parts of a chunk to their last round."""

import collections
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent import futures

import numpy as np

from ucljax.envs.inputs import note
from ucljax.simulation.ladder import is_rung
from ucljax.sweeps.describing.study import Study
from ucljax.sweeps.running.chunks import Chunk, check_same_models
from ucljax.sweeps.running.pools import Pool, Watch
from ucljax.sweeps.running.timing import Timing
from ucljax.sweeps.storing.parts import Part, StaleCarryError, joined
from ucljax.sweeps.storing.store import Store

REPLAYING = (
    "some stored runs were made by another version, or their carries no longer fit, so they are "
    "replayed whole. Their results stay until the replay has caught up, and are then replaced"
)


@dataclasses.dataclass
class Worker:
    """One of a pool's workers, on one chunk."""

    index: int
    pool: Pool
    store: Store
    timing: Timing
    watch: Watch  # is told each seed's round, and says whether to go on
    stopped: Callable[[], bool]

    def finish(self, chunk: Chunk, study: Study) -> None:
        """Raises filelock's Timeout if another process is on one of the parts."""
        with contextlib.ExitStack() as held:
            for seeds in chunk.parts:
                held.enter_context(self.store.lock(f"{chunk.name}-{seeds.start}", timeout=0.1))
            for alike, part in self._by_stage(chunk):
                keep = study.out is not None and (study.carries or part.carry is not None)
                keep |= study.until_settled
                try:
                    self._play_out(alike, part, keep)
                except StaleCarryError:
                    note(REPLAYING)
                    self._replay(alike, part, keep)

    def _by_stage(self, chunk: Chunk, replay: bool = False) -> list[tuple[Chunk, Part]]:
        """A chunk's stored parts, joined where they have come equally far."""
        stages: dict[Hashable, dict[range, Part]] = collections.defaultdict(dict)
        for seeds in chunk.parts:
            part = self.store.read_part(chunk.name, seeds, carries=True, replay=replay)
            stages[part.stage()][seeds] = part
        return [
            (dataclasses.replace(chunk, parts=tuple(parts)).like(part), part)
            for parts in stages.values()
            for part in [joined(list(parts.values()))]
        ]

    def _play_out(self, chunk: Chunk, part: Part, keep: bool, replay: bool = False) -> Part:
        """Play slice after slice. Each is written while the device plays the next."""
        timing, began = self.timing, None
        ends = np.cumsum([len(seeds) for seeds in chunk.parts])
        written: Iterable[None] = ()

        def write(part: Part, seeds: range, end: int) -> None:
            self.store.write_part(chunk.name, seeds, part.rows(end - len(seeds), end), replay)

        with futures.ThreadPoolExecutor() as writers:
            while part.missing(chunk.rounds) and not self.stopped():
                played = self.pool.play(self.index, chunk, part, self.watch, keep)
                part, began = played.part, time.perf_counter() - played.seconds
                list(written)
                written = writers.map(write, itertools.repeat(part), chunk.parts, ends)
                timing.intervals.append((began, time.perf_counter()))
                timing.rounds += played.rounds
                timing.compile_seconds = max(timing.compile_seconds, played.compile_seconds)
            list(written)
        if began is not None:
            timing.intervals.append((began, time.perf_counter()))
        return part

    def _replay(self, chunk: Chunk, stale: Part, keep: bool) -> None:
        """Measure every stored round anew, and only then replace the parts: never a splice."""
        rounds = {chunk.rounds, *stale.measured}
        ends = sorted(end for end in {1, *rounds} if end in (1, max(rounds)) or not is_rung(end))
        for alike, part in self._by_stage(chunk, replay=True):
            paths = [self.store.part_path(chunk.name, seeds, replay=True) for seeds in alike.parts]
            rows, resumed = np.isin(chunk.seeds, alike.seeds), part.stage() != Part().stage()
            try:
                for end in ends:
                    leg = dataclasses.replace(alike, rounds=end)
                    part = self._play_out(leg, part, keep or end < ends[-1], True)
                    if part.missing(end):
                        return  # stopped
                    if 1 in stale.measured:
                        gaps = stale.measured[1]["smallest_gap"][rows]
                        check_same_models(gaps, part.measured[1]["smallest_gap"])
            except StaleCarryError, ValueError:
                for path in paths:
                    path.unlink(missing_ok=True)
                if not resumed:  # or the fault may lie in the earlier attempt
                    raise
                self._replay(chunk, stale, keep)
                return
            for path, seeds in zip(paths, alike.parts, strict=True):
                path.replace(self.store.part_path(chunk.name, seeds))
