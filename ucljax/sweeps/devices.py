"""The devices of this process, and what a job needs to know of them."""

import contextlib
import dataclasses
from collections.abc import Iterator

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


def hardware() -> Hardware:
    """That of the current device."""
    device = current_device()
    memory = (device.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().available
    versions = {"ucljax": ucljax.__version__, "jax": jax.__version__}
    return Hardware(is_accelerator(device), int(memory), versions | {"device": device.device_kind})


def worker_devices() -> list[jax.Device]:
    """A device for each worker thread: one per core on a CPU, else one per accelerator."""
    devices = jax.local_devices(backend=current_device().platform)
    count = max(len(devices), 0 if is_accelerator(devices[0]) else joblib.cpu_count())
    return [devices[i % len(devices)] for i in range(count)]


@contextlib.contextmanager
def simulating() -> Iterator[None]:
    """64-bit types, and the current device's form alone, which halves the time of tracing."""
    with jax.enable_x64(True), form(LOCKSTEP if is_accelerator(current_device()) else NATIVE):
        yield
