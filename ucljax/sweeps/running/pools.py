"""Where chunks are played: here, the cores or accelerators of this machine."""

import dataclasses
import time
from collections.abc import Callable
from typing import Protocol

import jax
import numpy as np

from ucljax.sweeps.running import devices
from ucljax.sweeps.running.chunks import Chunk, play
from ucljax.sweeps.storing.parts import Part

SLICE_SECONDS = 30.0  # about the most work that a killed job loses

Watch = Callable[[np.ndarray], bool]


@dataclasses.dataclass(frozen=True)
class Slice:
    """The outcome of playing a chunk for a while."""

    part: Part
    rounds: int
    seconds: float
    compile_seconds: float = 0.0


class Pool(Protocol):
    """Workers with one kind of hardware."""

    size: int
    name: str
    hardware: devices.Hardware

    def play(self, worker: int, chunk: Chunk, part: Part, watch: Watch, keep: bool) -> Slice:
        """Play one slice, or less if `watch`, told each seed's round, says stop."""


def play_slice(chunk: Chunk, part: Part, watch: Watch, keep: bool) -> Slice:
    """Play for up to `SLICE_SECONDS` on the default device."""
    began = time.perf_counter()
    with devices.simulating():
        part, rounds = play(
            chunk, part, lambda at: watch(at) and time.perf_counter() - began < SLICE_SECONDS, keep
        )
    return Slice(part, rounds, time.perf_counter() - began)


def first_round(chunk: Chunk) -> Chunk:
    """A chunk that takes no time but that of compiling this one's program."""
    return dataclasses.replace(chunk, parts=(chunk.parts[0][:1],), rounds=1, compiles=True)


class LocalPool:
    """The cores or accelerators of this machine."""

    def __init__(self) -> None:
        self.devices, self.hardware = devices.worker_devices(), devices.hardware()
        self.size, kind = len(self.devices), self.hardware.environment["device"]
        cores = f"{self.size} CPU core{'s' * (self.size > 1)}"
        self.name = f"{self.size} x {kind}" if self.hardware.accelerated else cores

    def play(self, worker: int, chunk: Chunk, part: Part, watch: Watch, keep: bool) -> Slice:
        """Play one slice on the worker's device."""
        with jax.default_device(self.devices[worker]):
            return play_slice(chunk, part, watch, keep)
