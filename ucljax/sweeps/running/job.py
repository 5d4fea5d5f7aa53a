"""Running a study: worker threads take chunks, play them in slices and store each slice."""

import collections
import contextlib
import dataclasses
import itertools
import math
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent import futures
from pathlib import Path

import filelock
import jax
import numpy as np

from ucljax.envs.inputs import note
from ucljax.sweeps.describing.cells import cells_of
from ucljax.sweeps.describing.study import Study
from ucljax.sweeps.running import devices, layout
from ucljax.sweeps.running.chunks import Chunk
from ucljax.sweeps.running.pools import LocalPool, Pool, Watch, first_round
from ucljax.sweeps.running.timing import DEEP_TRIAL, Timing, effort, seconds_per_seed
from ucljax.sweeps.running.worker import Worker
from ucljax.sweeps.storing.manifest import Manifest, StoredCell
from ucljax.sweeps.storing.parts import CARRY_VERSION, Part
from ucljax.sweeps.storing.store import Store


class Job:
    """A checked study, laid out in chunks. `prepare` and then `run` carry it out."""

    def __init__(self, study: Study, store: Store, pool: Pool, *, dry: bool = False) -> None:
        self.study, self.store, self.pool, self.hardware = study, store, pool, pool.hardware
        with devices.simulating():
            stored = store.manifest()
            begun = stored.cells[0].options if stored and stored.cells else {}
            self.cells = cells_of(study, begun.get("particles"))
            memory = math.inf if dry and study.ray else self.hardware.memory
            self.cells = [layout.within_budget(cell, study) for cell in self.cells]
            self._sizes = layout.footprints(self.cells, memory)
        self.timings: dict[str, Timing] = collections.defaultdict(Timing)
        self._seconds_per_seed: dict[Hashable, float] = {}
        self._stop = threading.Event()
        self.aim(min(study.rounds, study.max_rounds or study.rounds), dry=dry)

    def aim(self, rounds: int, *, dry: bool = False) -> None:
        """Enter the study in the store with this last round, and find what is left to do."""
        self.study = self.study.model_copy(update={"rounds": rounds})
        with devices.simulating():
            self._enrol()  # first without a lock, which would leave a file in a wrong folder
            if not dry:
                with self.store.lock("manifest"):
                    self.store.write_manifest(self._enrol())
        self.footprints = {e.name: s for e, s in zip(self.entries, self._sizes, strict=True)}
        self.pending: list[Chunk] = []
        self._spent: dict[int, float] = {}
        for name, own in itertools.groupby(self._own_parts(), lambda chunk: chunk.name):
            self._queue(list(own), self.footprints[name])

    def _enrol(self) -> Manifest:
        """The manifest of a store that also holds this study. A conflict is refused."""
        study, first, sizes = self.study, self.cells[0], self._sizes
        settings = study.model_dump(include={"instance", "tol", "dtype"}) | {
            "gap": "rollout" if first.fixed_probes else "policy",  # that of `mistakes`
            "family": first.family.name,
            "epsilon": list(first.epsilons),
            "rollout": vars(first.rollout) if first.fixed_probes else None,
        }
        self.manifest = manifest = self.store.manifest() or Manifest(settings=settings)
        if conflicts := "; ".join(manifest.conflicts(settings, self.cells)):
            raise ValueError(f"{study.out} holds another study: {conflicts}. Use another --out")
        self.entries = manifest.enrol(self.cells)
        for entry, size in zip(self.entries, sizes, strict=True):
            width = layout.part_width(study, len(sizes), size, self.pool.size, self.hardware)
            entry.cover(study.seed_range, width)
            entry.rounds = max(entry.rounds, study.rounds)
        manifest.listed |= bool(study.cell)
        if self.hardware.environment not in manifest.environments:
            manifest.environments.append(self.hardware.environment)
        return manifest

    def _own_parts(self) -> list[Chunk]:
        """A chunk for each part that holds the study's seeds, or its shard's share of them."""
        chunks, pairs = [], zip(self.cells, self.entries, strict=True)
        for cell, entry in {entry.name: (cell, entry) for cell, entry in pairs}.values():
            if cell.pad_to != entry.pad_to:  # stored carries have the shape of the first padding
                cell = dataclasses.replace(cell, pad_to=entry.pad_to)
            for seeds, width in entry.parts(self.study.seed_range):
                chunks.append(Chunk(cell, (seeds,), width, self.study.rounds, entry.name))
        index, count = self.study.shard or (0, 1)
        return chunks[index::count]

    def _queue(self, chunks: list[Chunk], size: layout.Footprint) -> None:
        reached, unfinished = {}, []
        for chunk in chunks:
            part = self.store.read_part(chunk.name, seeds := chunk.parts[0])
            if part.damaged:
                note(f"{self.store.part_path(chunk.name, seeds)} is damaged, so it is redone")
            if part.missing(chunk.rounds):
                known = part.measured if part.version == CARRY_VERSION else ()
                reached[seeds] = min(max(known, default=0), chunk.rounds)
                unfinished.append(chunk.like(part))
        for chunk in unfinished and layout.fitted(unfinished, size, self.pool.size, self.hardware):
            self.pending.append(chunk)
            self._spent[id(chunk)] = effort(chunk, np.array([reached[p] for p in chunk.parts]))

    def own_entries(self) -> list[StoredCell]:
        """The entries as a store of this study alone would have them."""
        seeds, rounds = self.study.seed_range, self.study.rounds
        entries = []
        for cell, entry in zip(self.cells, self.entries, strict=True):
            done = [each for each in entry.finished if each == (seeds.start, seeds.stop, rounds)]
            own = {"options": cell.options, "also": [], "rounds": rounds, "finished": done}
            entries.append(entry.model_copy(update=own))
        return entries

    def note_finished(self) -> None:
        """Record the cells in which this command's seeds have all reached its last round."""
        seeds, rounds = self.study.seed_range, self.study.rounds
        with self.store.lock("manifest"):
            self.manifest = self.store.manifest() or self.manifest
            latest = {entry.name: entry for entry in self.manifest.cells}
            self.entries = [latest[entry.name] for entry in self.entries]
            for entry in self.entries:
                outlines = (self.store.outline(entry, part) for part, _ in entry.parts(seeds))
                if all(rounds in measured for measured, _ in outlines):
                    entry.finished = sorted({*entry.finished, (seeds.start, seeds.stop, rounds)})
            self.store.write_manifest(self.manifest)

    def _program(self, chunk: Chunk) -> Hashable:
        cell = chunk.cell
        return self.footprints[chunk.name].program, cell.pad_to, cell.rollout, chunk.width

    def programs(self) -> dict[Hashable, Chunk]:
        """A pending chunk for each program that has to be compiled."""
        return {self._program(chunk): chunk for chunk in reversed(self.pending)}

    def memory(self) -> int:
        """The bytes that one worker needs for the largest pending chunk."""
        sizes = (c.width * self.footprints[c.name].memory for c in self.pending)
        return max(sizes, default=0)

    @property
    def workers(self) -> int:
        """As many workers as there are chunks for and, on a CPU, memory for."""
        fitting = self.hardware.memory // max(self.memory(), 1)
        shared = isinstance(self.pool, LocalPool) and not self.hardware.accelerated
        return max(1, min(self.pool.size, len(self.pending), fitting if shared else self.pool.size))

    def prepare(self, *, patient: bool = False) -> None:
        """Compile every program on every local device, and time each for the forecast.

        Unless `patient`, it spends seconds on that only where the work would take minutes.
        """
        if not isinstance(self.pool, LocalPool):
            return
        programs = [
            each for each in self.programs().items() if each[0] not in self._seconds_per_seed
        ]
        pool = self.pool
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
                self._seconds_per_seed[program] = self._tried(worker, chunk, patient)

        with self._threads() as threads:
            for share in (compile_share, time_share):
                list(threads.map(share, range(len(places))))
        for chunk in self.pending:
            timing = self.timings[chunk.name]
            timing.compile_seconds = max(timing.compile_seconds, seconds[self._program(chunk)])

    def _tried(self, worker: int, chunk: Chunk, patient: bool) -> float:
        program = self._program(chunk)
        seeds = sum(len(c.seeds) for c in self.pending if self._program(c) == program)

        def play(chunk: Chunk, watch: Watch) -> None:
            self.pool.play(
                worker, chunk, Part(), lambda at: watch(at) and not self._stop.is_set(), False
            )

        def affordable(seconds: float) -> bool:  # in lockstep, few seeds get no further than many
            long = seconds * seeds / self.workers > 10 * DEEP_TRIAL
            return (patient or long) and not self.hardware.accelerated

        return seconds_per_seed(chunk, play, affordable)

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

    def _until_stopped[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        return itertools.takewhile(lambda _: not self._stop.is_set(), items)

    def _work(self, index: int, queue: collections.deque[Chunk]) -> None:
        def watch(reached: np.ndarray) -> bool:
            self._spent[id(chunk)] = effort(chunk, reached)
            return not self._stop.is_set()

        while not self._stop.is_set():
            try:
                chunk = queue.popleft()
            except IndexError:
                return
            worker = Worker(
                index, self.pool, self.store, self.timings[chunk.name], watch, self._stop.is_set
            )
            try:
                worker.finish(chunk, self.study)
                self._spent[id(chunk)] = 1.0
            except filelock.Timeout:  # another process is on it; see later whether it finished
                queue.append(chunk)


@contextlib.contextmanager
def open_job(study: Study, *, dry: bool = False) -> Iterator[Job]:
    """The job of a study. Without `out`, its store lasts as long as the context."""
    with contextlib.ExitStack() as stack:
        pool: Pool
        if study.ray and not dry:
            from ucljax.sweeps.running.cluster import ray_pool

            # JAX would take most of a GPU that Ray also hands out.
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
            pool = stack.enter_context(ray_pool(study.ray))
        else:
            stack.enter_context(jax.default_device(devices.device_for(study)))
            pool = LocalPool()
        folder = study.out or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="ucljax-"))
        )
        yield Job(study, Store(folder), pool, dry=dry)
