"""On a real device: the rate beside both peers, and where its time goes."""

import collections
import tempfile
from pathlib import Path

import jax

import ucljax
from benchmarks import flat_tick
from benchmarks.common import loop_rate, rates, ratios, seconds


def size():
    """Seeds and rounds: the full job on a GPU, and a trial on a CPU."""
    return (512, 300) if jax.default_backend() == "cpu" else (2**16, 10_000)


def peers(repeats):
    """`mixture` at d = 8, beside the compiled loop on two cores and the flat tick on the device."""
    seeds, rounds = size()
    ours, line = rates(repeats, "mixture", radius_scale=0.1, seeds=seeds, rounds=rounds, tol=1e-4)
    loop = [loop_rate(1024, rounds, cores=2) for _ in range(repeats)]
    flat = jax.jit(lambda batch: flat_tick.run(*batch, rounds, 0.9, 0.1, 1e-4))
    few = seeds // 8  # it waits for its slowest seed, so more seeds only slow it down
    batch = flat_tick.first_batch(few, 8, 4, 8, 0.9, 16)
    compiled = flat.lower(batch).compile()
    taken = [seconds(compiled, batch) for _ in range(repeats)]
    yield {
        "seeds": seeds,
        "rounds": rounds,
        "ucljax, rounds/s": ours,
        "over the loop": ratios(ours, loop),
        "over the flat tick": ratios(ours, ratios(few * rounds, taken)),
        "warm-up, s": line["compile_seconds"],
    }


def kernels(repeats):
    """The twenty kernels that take longest in 30 rounds of that job, from JAX's profiler."""
    agent, keys = ucljax.upac_uclk(0.1), jax.random.split(jax.random.key(0), size()[0])
    carry = jax.jit(jax.vmap(lambda key: ucljax.start(key, ucljax.envs.mixture(key), agent)))(keys)
    advance = jax.jit(jax.vmap(ucljax.advance, (0, None)))
    carry = jax.block_until_ready(advance(carry, 1000))
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(advance(carry, 1030))
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    spent, calls = collections.Counter(), collections.Counter()
    plane = "/host:CPU" if jax.default_backend() == "cpu" else "/device:GPU:0"
    for line in profile.find_plane_with_name(plane).lines:
        for event in line.events:
            spent[event.name] += event.duration_ns / 1e6
            calls[event.name] += 1
    for name, milliseconds in spent.most_common(20):
        yield {"kernel": name[:80], "calls": calls[name], "ms": milliseconds}
