"""Modelled H100 costs: programs compiled for a full device, with trips counted on a CPU.

The counted run is the real lockstep program with fewer seeds, and lanes fewer in proportion.
"""

import collections
import functools
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

from benchmarks import flat_tick
from benchmarks.h100_model import BYTES_PER_SECOND, compile_for_h100, counting_trips, loops
from benchmarks.interfaces import own_scan
from ucljax.core import loops as scheduling
from ucljax.core.forms import LOCKSTEP, form
from ucljax.simulation import loop
from ucljax.simulation.run import climb
from ucljax.sweeps.describing.cells import cells_of
from ucljax.sweeps.describing.sources import AGENTS
from ucljax.sweeps.describing.study import Study
from ucljax.sweeps.running import chunks, layout
from ucljax.sweeps.running.devices import Hardware
from ucljax.sweeps.storing.parts import Part

SEEDS = 65_536
HARDWARE = Hardware(accelerated=True, memory=60 * 10**9, environment={})


def widened(batch, width):
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((width, *a.shape[1:]), a.dtype), batch)


class Account:
    """A function of batches and other arguments, which runs on a CPU and adds up H100 costs."""

    def __init__(self, function, batches, *others, width=SEEDS):
        self.calls, self.counted, self.width = 0, collections.Counter(), width
        seeds, tick = len(jax.tree.leaves(batches)[0]), loop.tick

        def counted_tick(*arguments, **options):
            jax.debug.callback(lambda: self.counted.update(["tick"]))
            return tick(*arguments, **options)

        with form(LOCKSTEP), counting_trips():
            self.program = loops(compile_for_h100(function, widened(batches, width), *others))
        with (
            form(LOCKSTEP),
            counting_trips(self.counted),
            mock.patch.object(scheduling, "MIN_LANES", scheduling.MIN_LANES * seeds // width),
            mock.patch.object(loop, "tick", counted_tick),
        ):
            self.compiled = jax.jit(function).lower(batches, *others).compile()

    def __call__(self, *arguments):
        result = jax.block_until_ready(self.compiled(*arguments))
        jax.effects_barrier()
        self.calls += 1
        return result

    def total(self, cost):
        return sum(cost(part) * n for part, n in self.program.executed(self.calls, self.counted))

    def seconds(self):
        return self.total(lambda part: part.traffic) / BYTES_PER_SECOND

    def row(self, steps, ticks):
        """The costs of a step, of which each seed took `steps` in `ticks` of a lane."""
        moved = self.total(lambda part: part.traffic) / self.width / 1e3
        return {
            "batch": self.width,
            "ticks a step": ticks / steps if ticks else "n/a",
            "KB a tick": moved / ticks if ticks else "n/a",
            "KB a step": moved / steps,
            "kernels a step": self.total(lambda part: part.kernels) / steps,
            "waits a step": self.total(lambda part: part.trips is None) / steps,
            "steps/s": self.width * steps / self.seconds(),
        }


def cell_of(family, **options):
    return cells_of(
        Study.parse({"gap": "policy", "family": family, "radius_scale": 0.1, **options})
    )[0]


def swept(family, seeds, rounds, **options):
    """A sweep's own driver, paced by the modelled clock. When leaping, a step is a plan."""
    cell, lanes = cell_of(family, **options), np.arange(seeds)
    carry = jax.jit(chunks.start_batch)(lanes, cell.models(lanes), *chunks.start_arguments(cell))

    def call(batches, ladder, sweeps):
        return jax.vmap(climb, (0, None, 0, None))(batches[0], ladder, batches[1], sweeps)

    (size,) = layout.footprints([cell], HARDWARE.memory)
    width = layout.fitted([chunks.Chunk(cell, (range(SEEDS),), 1, rounds)], size, 1, HARDWARE)[
        0
    ].width
    account = Account(call, (carry, lanes), np.ones(1, int), np.array(1), width=width)
    with (
        form(LOCKSTEP),
        mock.patch.multiple(
            chunks,
            _step=lambda carry, ladder, steps, n: account((carry, steps), ladder, np.array(n)),
            _ROWS=chunks._ROWS * seeds // width,
            time=SimpleNamespace(perf_counter=account.seconds),
        ),
    ):
        chunk = chunks.Chunk(cell, (range(seeds),), seeds, rounds)
        part, _ = chunks.play(chunk, Part(), lambda _: True, keep_carry=False)
    steps = float(part.measured[rounds]["plans"].mean()) if cell.leap else rounds
    ticks = account.counted["tick"] * max(1 / loop.CROWD, min(scheduling.MIN_LANES / width, 1))
    case = " ".join([family, *(f"{name}={value}" for name, value in options.items())])
    return labelled(case, seeds, rounds, account.row(steps, ticks))


def labelled(case, seeds, rounds, row):
    return {"case": case, "seeds run": seeds, "rounds": rounds} | row


def flat(seeds, rounds):
    batch = flat_tick.first_batch(seeds, 8, 4, 8, 0.9, 16)
    account = Account(lambda batch: flat_tick.run(*batch, rounds, 0.9, 0.1, 1e-4), batch)
    return labelled("the flat tick", seeds, rounds, account.row(rounds, int(account(batch)[1])))


def scanned(seeds, rounds):
    cell = cell_of("mixture")
    batches = jax.random.split(jax.random.key(0), seeds), cell.models(np.arange(seeds))
    scan = jax.vmap(functools.partial(own_scan, cell.agent(), rounds))
    account = Account(lambda batches: scan(*batches), batches)
    account(batches)
    return labelled("mixture, a caller's scan", seeds, rounds, account.row(rounds, None))


def h100(repeats):
    """Modelled: the main job, and the flat tick with 16 levels."""
    yield swept("mixture", 256, 10_000)
    yield flat(256, 10_000)


def h100_others(repeats):
    """Modelled: other models, agents and ways in. When leaping, a step is an epoch or a round."""
    yield swept("mixture", 64, 3000, d=4)
    yield swept("mixture", 32, 3000, d=32)
    yield swept("hard", 64, 3000, d=3)
    yield swept("riverswim", 32, 3000)
    yield swept("gridworld", 32, 100, states=100, d=4)
    for agent in list(AGENTS)[1:]:
        yield swept("mixture", 64, 3000, agent=agent)
    yield swept("mixture", 32, 10**7, leap=0.05, radius_scale=1.0)
    yield scanned(128, 1000)
