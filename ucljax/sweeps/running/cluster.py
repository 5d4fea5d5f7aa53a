"""Playing slices on Ray. Parts travel with the tasks, so only the driver needs the store."""

import contextlib
import dataclasses
import logging
import signal
from collections.abc import Iterator
from typing import Any

import numpy as np

from ucljax.envs.inputs import note
from ucljax.sweeps.describing.fingerprints import fingerprint
from ucljax.sweeps.running import devices
from ucljax.sweeps.running.chunks import Chunk
from ucljax.sweeps.running.pools import Slice, Watch, first_round, play_slice
from ucljax.sweeps.storing.parts import Part

try:
    import ray
except ImportError:
    raise ValueError('ray needs the extra of that name: pip install "ucljax[ray]"') from None

_compiled: set[str] = set()  # in each worker process


def _play_remotely(chunk: Chunk, part: Part, keep: bool) -> Slice:
    for source in (chunk.cell.family, chunk.cell.agent_source):
        if source.importable and fingerprint(source.function) != source.fingerprint:
            raise ValueError(f"a Ray worker has another version of {source.name}")
    program = repr((chunk.cell.options, chunk.cell.pad_to, chunk.width))
    seconds = 0.0
    if program not in _compiled:
        seconds = play_slice(first_round(chunk), Part(), lambda _: True, False).seconds
        _compiled.add(program)
    played = play_slice(chunk, part, lambda _: True, keep)
    return dataclasses.replace(played, compile_seconds=seconds)


def task_resources(cluster: dict[str, float]) -> tuple[dict[str, Any], int]:
    """What each task asks for, and how many can run at once."""
    gpus = int(cluster.get("GPU", 0))
    return {"num_cpus": 1, "num_gpus": 1 if gpus else 0}, gpus or int(cluster.get("CPU", 0))


class RayPool:
    """One task per slice. Ray reruns the task of a worker that dies."""

    def __init__(self) -> None:
        cluster = ray.cluster_resources()
        resources, slots = task_resources(cluster)
        self.hardware = ray.get(ray.remote(**resources)(devices.hardware).remote())
        if resources["num_gpus"] and not self.hardware.accelerated:
            note(
                "the cluster has GPUs, but JAX on its workers finds none, so their CPUs are used; "
                'install "ucljax[cuda]" there'
            )
            resources, slots = task_resources(cluster | {"GPU": 0})
        self._remote = ray.remote(**resources, max_calls=0, max_retries=10)(_play_remotely)
        # Spare tasks keep workers busy while the driver writes, and let a cluster scale up.
        self.size = 2 * max(slots, 2)
        self.name = f"Ray, with {slots} x {self.hardware.environment['device']}"

    def play(self, worker: int, chunk: Chunk, part: Part, watch: Watch, keep: bool) -> Slice:
        """Play one slice on any worker. One that is under way at a stop is given up."""
        task = self._remote.remote(chunk, part, keep)
        reached = np.array(min(max(part.measured, default=0), chunk.rounds))
        while not ray.wait([task], timeout=0.25)[0]:
            if not watch(reached):
                ray.cancel(task)
                return Slice(part, 0, 0.0)
        return ray.get(task)


@contextlib.contextmanager
def ray_pool(address: str) -> Iterator[RayPool]:
    """A pool on the cluster at `address`. The caller's own connection is used and left open."""
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            handler = signal.getsignal(signal.SIGTERM)
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except ConnectionError as error:
                raise ValueError(f"cannot reach Ray at {address}: {error}") from None
            finally:  # Ray's own handler would exit before the workers have stored their runs
                if signal.getsignal(signal.SIGTERM) is not handler:
                    signal.signal(signal.SIGTERM, handler)
            stack.callback(ray.shutdown)
        yield RayPool()
