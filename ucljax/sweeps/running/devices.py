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
from ucljax.sweeps.describing.study import Study

_SEEDS_PER_CORE = 1024  # with fewer in a cell, the cores finish before a GPU does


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


def suits_an_accelerator(study: Study) -> bool:
    """Whether seeds are many, and work evenly: at epochs and probes, all wait for the slowest."""
    leaps = (grid.get("leap", [study.until_settled]) for grid in study.grids())
    seeds = study.seeds / (study.shard or (0, 1))[1]
    even = study.gap == "policy" and not any(map(any, leaps))
    return even and seeds >= _SEEDS_PER_CORE * joblib.cpu_count()


def device_for(study: Study) -> jax.Device:
    """The first device of the kind that a study runs on. JAX's own settings overrule `auto`."""
    settings = jax.config.values
    fixed = settings["jax_default_device"] or "cpu" not in (settings["jax_platforms"] or "cpu")
    if study.device == "auto" and (fixed or suits_an_accelerator(study)):
        return current_device()
    kind = "gpu" if study.device == "gpu" else "cpu"
    try:
        return jax.local_devices(backend=kind)[0]
    except RuntimeError as error:
        remedy = 'install "ucljax[cuda]", and unset' if kind == "gpu" else "unset"
        raise ValueError(f"JAX finds no {kind.upper()}: {remedy} JAX_PLATFORMS") from error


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
