"""Running a study: worker threads take chunks, play them in slices and store each slice."""

import collections
import contextlib
import dataclasses
import tempfile
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Protocol

import filelock
import jax
import numpy as np

from ucljax.sweeps import layout
from ucljax.sweeps.cells import cells_of
from ucljax.sweeps.chunks import Chunk, Part, play
from ucljax.sweeps.store import Manifest, Store, cell_name
from ucljax.sweeps.study import Study
from ucljax.sweeps.timing import Timing, Trial, effort

SLICE_SECONDS = 30.0  # the most work that a killed job loses


@dataclasses.dataclass(frozen=True)
class Slice:
    """The outcome of playing a chunk for a while."""

    part: Part
    rounds: int
    seconds: float
    compile_seconds: float = 0.0


class Pool(Protocol):
    """Where chunks are played."""

    size: int
    accelerated: bool
    environment: dict[str, str]

    def play(
        self, worker: int, chunk: Chunk, part: Part, watch: Callable[[np.ndarray], bool], keep: bool
    ) -> Slice:
        """Play one slice, or less if `watch`, told each seed's round, says stop."""


def play_slice(chunk: Chunk, part: Part, watch: Callable[[np.ndarray], bool], keep: bool) -> Slice:
    """Play for up to `SLICE_SECONDS` on the default device."""
    began = time.perf_counter()
    with jax.enable_x64(True):
        part, rounds = play(
            chunk, part, lambda at: watch(at) and time.perf_counter() - began < SLICE_SECONDS, keep
        )
    return Slice(part, rounds, time.perf_counter() - began)


def compile_for(chunk: Chunk) -> float:
    """Compile a chunk's program by playing one round, and return the seconds that took."""
    return play_slice(dataclasses.replace(chunk, rounds=1), Part(), lambda _: True, False).seconds


class LocalPool:
    """The cores or accelerators of this machine."""

    def __init__(self) -> None:
        self.devices = layout.worker_devices()
        self.size, self.accelerated = len(self.devices), self.devices[0].platform != "cpu"
        self.environment = layout.environment()

    def play(
        self, worker: int, chunk: Chunk, part: Part, watch: Callable[[np.ndarray], bool], keep: bool
    ) -> Slice:
        """Play one slice on the worker's device."""
        with jax.default_device(self.devices[worker]):
            return play_slice(chunk, part, watch, keep)


class Job:
    """A checked study, laid out in chunks. `prepare` and then `run` carry it out."""

    def __init__(self, study: Study, store: Store, pool: Pool, *, dry: bool = False) -> None:
        self.study, self.store, self.pool = study, store, pool
        with jax.enable_x64(True):
            self.cells = cells_of(study)
            footprints = layout.footprints(self.cells, remote=study.ray is not None)
        names = [cell_name(cell.options) for cell in self.cells]
        self.footprints = dict(zip(names, footprints, strict=True))
        widths = [
            layout.chunk_width(study, len(names), f, pool.size, pool.accelerated)
            for f in footprints
        ]
        self.manifest = layout.enrol(study, self.cells, widths, store.manifest())
        if not dry:
            with store.lock("manifest"):
                self.manifest = self._enrolled(widths)

        self.timings = {name: Timing() for name in names}
        self.pending: list[Chunk] = []
        self._spent: dict[int, float] = {}
        for chunk in layout.chunks_of(study, self.cells, self.manifest):
            part = store.read_part(cell_name(chunk.cell.options), chunk.seeds)
            if part.missing(chunk.rounds):
                self.pending.append(chunk)
                self._spent[id(chunk)] = effort(
                    chunk, min(max(part.measured, default=0), chunk.rounds)
                )
        self._seconds_per_seed: dict[Hashable, float] = {}
        self._stop = threading.Event()

    def _enrolled(self, widths: list[int]) -> Manifest:
        stored = self.store.manifest()
        manifest = layout.enrol(self.study, self.cells, widths, stored)
        if self.pool.environment not in manifest.environments:
            manifest.environments.append(self.pool.environment)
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
        fitting = layout.free_memory() // max(self.memory(), 1)
        shared = isinstance(self.pool, LocalPool) and not self.pool.accelerated
        return max(1, min(self.pool.size, len(self.pending), fitting if shared else self.pool.size))

    def prepare(self) -> None:
        """Compile every program on every local device, and time each for the forecast."""
        if not isinstance(self.pool, LocalPool):
            return
        programs, pool = self.programs(), self.pool

        def compile_everywhere(chunk: Chunk) -> float:
            seconds = 0.0
            for device in dict.fromkeys(pool.devices[: self.workers]):
                with jax.default_device(device):
                    seconds += compile_for(chunk)
            return seconds

        with _threads(self.workers) as threads:
            seconds = dict(
                zip(programs, threads.map(compile_everywhere, programs.values()), strict=True)
            )
            self._seconds_per_seed = dict(
                zip(programs, threads.map(self._probe, programs.values()), strict=True)
            )
        for chunk in self.pending:
            self.timings[cell_name(chunk.cell.options)].compile_seconds = seconds[
                self._program(chunk)
            ]

    def _probe(self, chunk: Chunk) -> float:
        trial = Trial(chunk)
        self.pool.play(0, chunk, Part(), trial.watch, False)
        return trial.seconds_per_seed()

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
        with _threads(self.workers) as threads:
            running = {threads.submit(self._work, i, queue) for i in range(self.workers)}
            try:
                while running:
                    ended, running = futures.wait(running, 0.25, futures.FIRST_EXCEPTION)
                    for worker in ended:
                        worker.result()
                    report(max(0.0, 1 - left() / whole))
            finally:
                self._stop.set()

    def _work(self, worker: int, queue: collections.deque[Chunk]) -> None:
        while not self._stop.is_set():
            try:
                chunk = queue.popleft()
            except IndexError:
                return
            name = cell_name(chunk.cell.options)
            try:
                with self.store.lock(f"{name}-{chunk.seeds.start}").acquire(timeout=0.1):
                    self._finish(worker, name, chunk)
            except filelock.Timeout:  # another process is on it; see later whether it finished
                queue.append(chunk)

    def _finish(self, worker: int, name: str, chunk: Chunk) -> None:
        def watch(reached: np.ndarray) -> bool:
            self._spent[id(chunk)] = effort(chunk, reached)
            return not self._stop.is_set()

        part, timing = self.store.read_part(name, chunk.seeds, carries=True), self.timings[name]
        keep = self.study.out is not None and (self.study.carries or part.carry is not None)
        while part.missing(chunk.rounds) and not self._stop.is_set():
            played = self.pool.play(worker, chunk, part, watch, keep)
            part, now = played.part, time.perf_counter()
            self.store.write_part(name, chunk.seeds, part)
            timing.intervals.append((now - played.seconds, time.perf_counter()))
            timing.rounds += played.rounds
            timing.compile_seconds = max(timing.compile_seconds, played.compile_seconds)
        if not part.missing(chunk.rounds):
            self._spent[id(chunk)] = 1.0


@contextlib.contextmanager
def _threads(count: int) -> Iterator[futures.ThreadPoolExecutor]:
    threads = futures.ThreadPoolExecutor(count)
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


@contextlib.contextmanager
def open_job(study: Study, *, dry: bool = False) -> Iterator[Job]:
    """The job of a study. Without `out`, its store lasts as long as the context."""
    with contextlib.ExitStack() as stack:
        pool: Pool = LocalPool()
        if study.ray and not dry:
            from ucljax.sweeps.cluster import ray_pool

            pool = stack.enter_context(ray_pool(study.ray))
        folder = study.out or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="ucljax-"))
        )
        yield Job(study, Store(folder), pool, dry=dry)
