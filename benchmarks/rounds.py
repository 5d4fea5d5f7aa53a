"""Round by round: `ucljax run mixture` beside the compiled loop, taking turns in one process."""

import itertools

import jax
import numpy as np

import ucljax
from benchmarks.common import SIZES, loop_rate, product, rates, ratios, timed

OPTIONS = (*SIZES, "gamma", "radius_scale", "seeds", "rounds")
TARGETS = [
    *((8, 4, d, 0.9, 0.1, 256, 10_000) for d in (4, 8, 16)),
    (32, 8, 32, 0.9, 0.1, 16, 10_000),
]


def side_by_side(repeats, cases):
    for case in cases:
        options = dict(zip(OPTIONS, case, strict=True))
        turns = [
            (loop_rate(**options), product("mixture", tol=1e-4, **options)[0])
            for _ in range(repeats)
        ]
        theirs, ours = [t[0] for t in turns], [t[1]["rounds_per_second"] for t in turns]
        yield options | {
            "loop, rounds/s": theirs,
            "ucljax, rounds/s": ours,
            "ratio": ratios(ours, theirs),
            "warm-up, s": turns[0][1]["compile_seconds"],
        }


def targets(repeats):
    """The sizes that must reach twice the compiled loop."""
    return side_by_side(repeats, TARGETS)


def other_sizes(repeats):
    """Other sizes, discounts and scales, none of which may fall below the compiled loop."""
    return side_by_side(
        repeats,
        [
            (8, 4, 8, 0.9, 1.0, 256, 10_000),
            (8, 4, 8, 0.999, 0.1, 256, 10_000),
            (8, 4, 8, 0.9, 0.1, 2560, 300),
            (2, 2, 2, 0.9, 0.1, 256, 30_000),
            (2, 2, 64, 0.9, 0.1, 256, 500),
            (5, 3, 6, 0.8, 0.3, 256, 10_000),
            (8, 4, 64, 0.9, 1.0, 256, 500),
            (13, 7, 27, 0.7, 0.1, 256, 500),
            (3, 50, 5, 0.95, 0.1, 256, 3_000),
            (47, 3, 13, 0.5, 1.0, 256, 500),
            (32, 8, 32, 0.9, 0.1, 256, 1_000),
            (32, 8, 32, 0.9, 0.03, 16, 1_000),
            (64, 2, 2, 0.9, 0.1, 256, 1_000),
            (64, 4, 8, 0.9, 0.1, 256, 300),
            (64, 4, 64, 0.9, 0.1, 16, 1_000),
        ],
    )


def linearity(repeats):
    """Time per sweep of the planner, and compile time, against seeds and rounds (d = 4)."""
    for seeds, rounds in [(1, 10**4), (256, 10**4), (2560, 10**4), (256, 10**5), (10**5, 100)]:
        jax.clear_caches()
        ours, line = rates(repeats, "mixture", d=4, radius_scale=0.1, seeds=seeds, rounds=rounds)
        yield {
            "seeds": seeds,
            "rounds": rounds,
            "seconds": ratios(seeds * rounds, ours),
            "ns per sweep": ratios(1e9 * rounds / line["mean_sweeps"], ours),
            "warm-up, s": line["compile_seconds"],
        }


def operations_per_round(states, actions, d, rounds):
    """Floating-point operations that the algorithm calls for, and those left after skipping.

    They are counted from the formulas, with the levels in use read at 50 points of 8 runs.
    """
    agent, keys = ucljax.upac_uclk(0.1, tol=1e-4), jax.random.split(jax.random.key(0), 8)
    models = jax.vmap(lambda key: ucljax.envs.mixture(key, states, actions, d))(keys)
    carry = jax.vmap(ucljax.start, (0, 0, None))(keys, models, agent)
    advance = jax.jit(jax.vmap(ucljax.advance, (0, None)))
    pairs, n = states * actions, d - 1
    regressors, level, rest = 2 * states * d * pairs, (n * n + 5 * n) * pairs, 5 * states * pairs
    nominal = done = 0
    for first, last in itertools.pairwise(np.linspace(0, rounds, 51, dtype=int)):
        before, carry = carry.progress, advance(carry, last)
        state, sweeps = carry.progress.agent_state, carry.progress.sweeps - before.sweeps
        active, dormant = state.levels.active, state.plan.bound.dormant
        samples = (state.levels.samples - before.agent_state.levels.samples)[:, 1:-1]
        updates = 4 * n * n * (samples * (active[:, None] + 1 - np.arange(40)[None])).sum(axis=1)
        nominal += sweeps * (regressors + active * level + rest) + updates
        done += (sweeps - last + first) * regressors + updates
        done += sweeps * ((active - dormant) * level + 3 * n * pairs + rest)
    return float(nominal.mean() / rounds), float(done.mean() / rounds)


def arithmetic(repeats):
    """GFLOP/s achieved, beside the peak of a large float64 matrix product on the same device."""
    square = jax.numpy.ones((3000, 3000))
    peak = 2 * 3000**3 / min(timed(repeats, jax.jit(jax.numpy.matmul), square, square)[1]) / 1e9
    for *sizes, seeds in [(8, 4, 4, 256), (8, 4, 8, 256), (8, 4, 16, 128), (32, 8, 32, 16)]:
        options = dict(zip(SIZES, sizes, strict=True))
        ours, _ = rates(repeats, "mixture", radius_scale=0.1, seeds=seeds, tol=1e-4, **options)
        nominal, done = operations_per_round(*sizes, rounds=10_000)
        yield options | {
            "called for": [nominal * rate / 1e9 for rate in ours],
            "done": [done * rate / 1e9 for rate in ours],
            "peak": peak,
            "done over peak": [done * rate / 1e9 / peak for rate in ours],
        }
