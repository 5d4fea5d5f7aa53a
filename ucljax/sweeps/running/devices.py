"""The devices of this process, and what a job needs to know of them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import jax
import joblib
import psutil

import ucljax
from ucljax.core.forms import LOCKSTEP, NATIVE, form


@dataclasses.dataclass(frozen=True)
class Hardware:
    """One worker's device."""

    accelerated: bool
    memory: int  # the bytes that the workers on it may use
    environment: dict[str, str]  # the versions and the kind of device, which results record


def current_device() -> jax.Device:
    """Where this thread's new arrays go."""
    return jax.numpy.empty(0).device


def is_accelerator(device: jax.Device) -> bool:
    """Whether seeds run in lockstep there."""
    return device.platform != "cpu"


def host_memory(root: Path = Path("/")) -> int:
    """The bytes that this process may still take, under the limits of its cgroups too."""
    room, listing = [psutil.virtual_memory().available], root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, name = line.split(":", 2)
        group, file = (
            Path(name.lstrip("/")),
            "memory.limit_in_bytes" if controller else "memory.max",
        )
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no limit is set there
                limit = int((root / "sys/fs/cgroup" / controller / folder / file).read_text())
                room.append(limit - psutil.Process().memory_info().rss)
    return max(min(room), 0)


def hardware() -> Hardware:
    """That of the current device."""
    device = current_device()
    memory = (device.memory_stats() or {}).get("bytes_limit") or host_memory()
    versions = {"ucljax": ucljax.__version__, "jax": jax.__version__}
    return Hardware(is_accelerator(device), int(memory), versions | {"device": device.device_kind})


def worker_devices() -> list[jax.Device]:
    """A device for each worker thread: one per core on a CPU, else one per accelerator."""
    devices = jax.local_devices(backend=current_device().platform)
    count = max(len(devices), 0 if is_accelerator(devices[0]) else joblib.cpu_count())
    return [devices[i % len(devices)] for i in range(count)]


@contextlib.contextmanager
def simulating() -> Iterator[None]:
    """The settings that results depend on, and one form alone, which halves the time of tracing."""
    chosen = LOCKSTEP if is_accelerator(current_device()) else NATIVE
    keys = jax.default_prng_impl("threefry2x32")
    with jax.enable_x64(True), keys, jax.threefry_partitionable(True), form(chosen):
        yield
