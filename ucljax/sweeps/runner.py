"""Running a study: worker threads take chunks, play them in slices and store each slice."""

import collections
import contextlib
import dataclasses
import itertools
import math
import tempfile
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import TypeVar

import filelock
import jax
import numpy as np

from ucljax.envs.inputs import note
from ucljax.simulation.ladder import is_rung
from ucljax.sweeps import devices, layout
from ucljax.sweeps.cells import cells_of
from ucljax.sweeps.chunks import Chunk, check_same_models
from ucljax.sweeps.parts import CARRY_VERSION, Part, StaleCarryError, joined
from ucljax.sweeps.pools import LocalPool, Pool, Watch, first_round
from ucljax.sweeps.store import Manifest, Store, cell_name
from ucljax.sweeps.study import Study
from ucljax.sweeps.timing import Timing, Trial, effort

Item = TypeVar("Item")

REPLAYING = (
    "some stored runs were made by another version, or their carries no longer fit, so they are "
    "replayed whole. Their results stay until the replay has caught up, and are then replaced"
)


class Job:
    """A checked study, laid out in chunks. `prepare` and then `run` carry it out."""

    def __init__(self, study: Study, store: Store, pool: Pool, *, dry: bool = False) -> None:
        self.study, self.store, self.pool = study, store, pool
        self.hardware = hardware = pool.hardware
        with devices.simulating():
            self.cells = cells_of(study)
            elsewhere = dry and study.ray is not None
            footprints = layout.footprints(self.cells, math.inf if elsewhere else hardware.memory)
        names = [cell_name(cell.options) for cell in self.cells]
        self.footprints = dict(zip(names, footprints, strict=True))
        widths = [
            layout.part_width(study, len(names), size, pool.size, hardware.accelerated)
            for size in footprints
        ]
        self.manifest = layout.enrol(study, self.cells, widths, store.manifest())
        if not dry:
            with store.lock("manifest"):
                self.manifest = self._enrolled(widths)

        self.timings = {name: Timing() for name in names}
        self.pending: list[Chunk] = []
        self._spent: dict[int, float] = {}
        chunks = layout.chunks_of(study, self.cells, self.manifest)
        for name, own in itertools.groupby(chunks, lambda chunk: cell_name(chunk.cell.options)):
            unfinished, reached = [], {}
            for chunk in own:
                part = store.read_part(name, chunk.parts[0])
                if part.missing(chunk.rounds):
                    unfinished.append(chunk)
                    known = part.measured if part.version == CARRY_VERSION else ()
                    reached[chunk.parts[0]] = min(max(known, default=0), chunk.rounds)
            size = self.footprints[name]
            for chunk in unfinished and layout.fitted(unfinished, size, pool.size, hardware):
                self.pending.append(chunk)
                self._spent[id(chunk)] = effort(chunk, np.array([reached[p] for p in chunk.parts]))
        self._seconds_per_seed: dict[Hashable, float] = {}
        self._stop = threading.Event()

    def _enrolled(self, widths: list[int]) -> Manifest:
        stored = self.store.manifest()
        manifest = layout.enrol(self.study, self.cells, widths, stored)
        if self.hardware.environment not in manifest.environments:
            manifest.environments.append(self.hardware.environment)
        self.store.write_manifest(manifest)
        return manifest

    def _program(self, chunk: Chunk) -> Hashable:
        footprint = self.footprints[cell_name(chunk.cell.options)]
        return footprint.program, chunk.cell.pad_to, chunk.width

    def programs(self) -> dict[Hashable, Chunk]:
        """A pending chunk for each program that has to be compiled."""
        return {self._program(chunk): chunk for chunk in reversed(self.pending)}

    def memory(self) -> int:
        """The bytes that one worker needs for the largest pending chunk."""
        sizes = (c.width * self.footprints[cell_name(c.cell.options)].memory for c in self.pending)
        return max(sizes, default=0)

    @property
    def workers(self) -> int:
        """As many workers as there are chunks for and, on a CPU, memory for."""
        fitting = self.hardware.memory // max(self.memory(), 1)
        shared = isinstance(self.pool, LocalPool) and not self.hardware.accelerated
        return max(1, min(self.pool.size, len(self.pending), fitting if shared else self.pool.size))

    def prepare(self) -> None:
        """Compile every program on every local device, and time each for the forecast."""
        if not isinstance(self.pool, LocalPool):
            return
        programs, pool = list(self.programs().items()), self.pool
        places = pool.devices[: self.workers]
        seconds: dict[Hashable, float] = collections.defaultdict(float)

        # Each worker has one program in memory at a time, as it has when the job runs.
        def compile_share(worker: int) -> None:
            peers = [other for other, device in enumerate(places) if device == places[worker]]
            for program, chunk in self._until_stopped(programs[peers.index(worker) :: len(peers)]):
                taken = pool.play(worker, first_round(chunk), Part(), lambda _: True, False).seconds
                seconds[program] = max(seconds[program], taken)

        def time_share(worker: int) -> None:
            for program, chunk in self._until_stopped(programs[worker :: len(places)]):
                trial = Trial(chunk)
                pool.play(worker, chunk, Part(), trial.watch, False)
                self._seconds_per_seed[program] = trial.seconds_per_seed()

        with self._threads() as threads:
            for share in (compile_share, time_share):
                list(threads.map(share, range(len(places))))
        for chunk in self.pending:
            timing = self.timings[cell_name(chunk.cell.options)]
            timing.compile_seconds = seconds[self._program(chunk)]

    def _cost(self, chunk: Chunk) -> float:
        return len(chunk.seeds) * self._seconds_per_seed.get(self._program(chunk), 1.0)

    def forecast(self) -> float | None:
        """The seconds that the pending work will take; None on a cluster, where it is not timed."""
        if self.pending and not self._seconds_per_seed:
            return None
        return sum(self._cost(c) * (1 - self._spent[id(c)]) for c in self.pending) / self.workers

    def run(self, report: Callable[[float], None] = lambda share: None) -> None:
        """Play all pending chunks, and `report` the share that is done a few times a second.

        On an interrupt or an error, workers store what they have before it is raised.
        """
        queue = collections.deque(self.pending)
        costs = np.array([self._cost(chunk) for chunk in self.pending])

        def left() -> float:
            return float(costs @ (1 - np.fromiter(self._spent.values(), float)))

        whole = max(left(), 1e-300)
        with self._threads() as threads:
            running = {threads.submit(self._work, i, queue) for i in range(self.workers)}
            while running:
                ended, running = futures.wait(running, 0.25, futures.FIRST_EXCEPTION)
                for worker in ended:
                    worker.result()
                report(max(0.0, 1 - left() / whole))

    @contextlib.contextmanager
    def _threads(self) -> Iterator[futures.ThreadPoolExecutor]:
        with futures.ThreadPoolExecutor(self.workers) as threads:
            try:
                yield threads
            except BaseException:
                self._stop.set()
                raise

    def _until_stopped(self, items: Iterable[Item]) -> Iterator[Item]:
        return itertools.takewhile(lambda _: not self._stop.is_set(), items)

    def _work(self, worker: int, queue: collections.deque[Chunk]) -> None:
        while not self._stop.is_set():
            try:
                chunk = queue.popleft()
            except IndexError:
                return
            name = cell_name(chunk.cell.options)
            try:
                with contextlib.ExitStack() as held:
                    for seeds in chunk.parts:
                        lock = self.store.lock(f"{name}-{seeds.start}")
                        held.enter_context(lock.acquire(timeout=0.1))
                    self._finish(worker, name, chunk)
            except filelock.Timeout:  # another process is on it; see later whether it finished
                queue.append(chunk)

    def _finish(self, worker: int, name: str, chunk: Chunk) -> None:
        def watch(reached: np.ndarray) -> bool:
            self._spent[id(chunk)] = effort(chunk, reached)
            return not self._stop.is_set()

        for alike, part in self._by_stage(name, chunk):
            keep = self.study.out is not None and (self.study.carries or part.carry is not None)
            try:
                self._play_out(worker, alike, part, watch, keep)
            except StaleCarryError:
                note(REPLAYING)
                self._replay(worker, alike, part, watch, keep)
        if not self._stop.is_set():
            self._spent[id(chunk)] = 1.0

    def _by_stage(self, name: str, chunk: Chunk, replay: bool = False) -> list[tuple[Chunk, Part]]:
        """A chunk's stored parts, joined where they have come equally far."""
        stages: dict[Hashable, dict[range, Part]] = collections.defaultdict(dict)
        for seeds in chunk.parts:
            part = self.store.read_part(name, seeds, carries=True, replay=replay)
            stages[part.stage()][seeds] = part
        return [
            (dataclasses.replace(chunk, parts=tuple(parts)), joined(list(parts.values())))
            for parts in stages.values()
        ]

    def _play_out(
        self, worker: int, chunk: Chunk, part: Part, watch: Watch, keep: bool, replay: bool = False
    ) -> Part:
        """Play slice after slice. Each is written while the device plays the next."""
        name = cell_name(chunk.cell.options)
        timing, began = self.timings[name], None
        ends = np.cumsum([len(seeds) for seeds in chunk.parts])
        written: Iterable[None] = ()

        def write(part: Part, seeds: range, end: int) -> None:
            self.store.write_part(name, seeds, part.rows(end - len(seeds), end), replay)

        with futures.ThreadPoolExecutor() as writers:
            while part.missing(chunk.rounds) and not self._stop.is_set():
                played = self.pool.play(worker, chunk, part, watch, keep)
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

    def _replay(self, worker: int, chunk: Chunk, stale: Part, watch: Watch, keep: bool) -> None:
        """Measure every stored round anew, and only then replace the parts: never a splice."""
        name = cell_name(chunk.cell.options)
        rounds = {chunk.rounds, *stale.measured}
        ends = sorted(end for end in {1, *rounds} if end in (1, max(rounds)) or not is_rung(end))
        for alike, part in self._by_stage(name, chunk, replay=True):
            paths = [self.store.part_path(name, seeds, replay=True) for seeds in alike.parts]
            rows, resumed = np.isin(chunk.seeds, alike.seeds), part.stage() != Part().stage()
            try:
                for end in ends:
                    leg = dataclasses.replace(alike, rounds=end)
                    part = self._play_out(worker, leg, part, watch, keep or end < ends[-1], True)
                    if part.missing(end):
                        return  # stopped
                    if 1 in stale.measured:
                        gaps = stale.measured[1]["smallest_gap"][rows]
                        check_same_models(gaps, part.measured[1]["smallest_gap"])
            except (StaleCarryError, ValueError):
                for path in paths:
                    path.unlink(missing_ok=True)
                if not resumed:  # or the fault may lie in the earlier attempt
                    raise
                self._replay(worker, chunk, stale, watch, keep)
                return
            for path, seeds in zip(paths, alike.parts, strict=True):
                path.replace(self.store.part_path(name, seeds))


@contextlib.contextmanager
def open_job(study: Study, *, dry: bool = False) -> Iterator[Job]:
    """The job of a study. Without `out`, its store lasts as long as the context."""
    with contextlib.ExitStack() as stack:
        pool: Pool
        if study.ray and not dry:
            from ucljax.sweeps.cluster import ray_pool

            # JAX would take most of a GPU that Ray also hands out.
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
            pool = stack.enter_context(ray_pool(study.ray))
        else:
            pool = LocalPool()
        folder = study.out or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="ucljax-"))
        )
        yield Job(study, Store(folder), pool, dry=dry)
