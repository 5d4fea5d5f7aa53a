"""What a sweep costs beside its simulation: storing, padding, memory, loading and Ray."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import ucljax
from benchmarks.common import CORES, command, product, rates, ratios, seconds, timed
from ucljax.sweeps.describing.study import Study
from ucljax.sweeps.running.job import open_job


def seconds_of(lines):
    return sum(c["config"]["seeds"] * c["config"]["rounds"] / c["rounds_per_second"] for c in lines)


def overhead(repeats):
    """Seconds for 2,048 seeds of `mixture`, once programs are cached."""
    seeds, agent = 2048, ucljax.upac_uclk(0.1)
    batch = jax.jit(jax.vmap(lambda key: ucljax.simulate(key, ucljax.envs.mixture(key), agent)))

    def bare(first):
        return jax.block_until_ready(batch(jax.vmap(jax.random.key)(np.arange(64) + first)))

    def whole():
        with tempfile.TemporaryDirectory() as out:
            return command(*options, "--out", out)[0]

    options = ("mixture", "--radius-scale", 0.1, "--seeds", seeds)
    bare(0), command(*options, "--dry-run")
    with ThreadPoolExecutor(CORES) as threads:
        spread_out = [
            seconds(lambda: list(threads.map(bare, range(0, seeds, 64)))) for _ in range(repeats)
        ]
    yield {
        "a dry run, from start to exit": [
            command(*options, "--dry-run")[0] for _ in range(repeats)
        ],
        "bare vmap(simulate) on a thread per core": spread_out,
        "ucljax run --out, from start to exit": [whole() for _ in range(repeats)],
    }


def padding(repeats):
    """Every fifth d of `--d 2..32`."""
    # With one seed, a cell has one core in both studies.
    options, sample = {"seeds": 1, "rounds": 50_000, "radius_scale": 0.1}, range(2, 33, 5)

    def ratio():
        padded = [c for c in product("mixture", d="2..32", **options) if c["config"]["d"] in sample]
        return seconds_of(padded) / seconds_of(product("mixture", d=sample, **options))

    yield {"time padded over time unpadded": [ratio() for _ in range(repeats)]}


def memory(repeats):
    """Stored sweeps of 100 rounds."""
    for seeds in (10_000, 100_000):
        options = ("mixture", "--rounds", 100, "--seeds", seeds)
        command(*options, "--dry-run")
        with tempfile.TemporaryDirectory() as out:
            peak = command(*options, "--out", out)[1]
            _, loading = timed(repeats, lambda out: ucljax.load(out).load(), out)
        yield {"seeds": seeds, "peak MB": peak / 1e6, "loading into memory, s": loading}


def cluster(repeats):
    """1,024 seeds on a Ray cluster made of this machine, in turns with a local run."""
    import ray

    def rate(**where):
        (only,), _ = rates(1, "mixture", seeds=1024, radius_scale=0.1, **where)
        return only

    with ray.init("local", num_cpus=CORES, include_dashboard=False, _node_ip_address="127.0.0.1"):
        rate(ray="auto")  # or one worker would play while the other still compiles
        remote, local = zip(*[(rate(ray="auto"), rate()) for _ in range(repeats)], strict=True)
    yield {"Ray's rate over the local one": ratios(remote, local), "Ray, rounds/s": list(remote)}


LEAPING = {"leap": 0.05, "rounds": 10**12}
FORECAST_CASES = [
    ("mixture", {"radius_scale": 0.1, "seeds": 64, "rounds": 10**5}),
    ("mixture", {"agent": "psrl", "seeds": 32, "rounds": 10**6}),
    ("mixture", {"planner": "exact", "radius_scale": 0.1, "seeds": 8, "rounds": 10**4}),
    ("gridworld", {"states": 1000, "d": 4, "radius_scale": 0.03, "seeds": 4, "rounds": 10**4}),
    ("gym:FrozenLake8x8-v1", {"radius_scale": 0.01, "seeds": 2, "rounds": 30_000}),
    ("mixture", {"d": 4, "states": 32, "seeds": 6, **LEAPING}),
    ("hard", {"d": 3, "gap": "theorem", "seeds": 512, **LEAPING}),
    ("riverswim", {"seeds": 6, **LEAPING}),
    ("sixarms", {"agent": "uclk", "seeds": 256, **LEAPING}),
    ("gym:FrozenLake-v1", {"radius_scale": 0.003, "seeds": 4, **LEAPING, "rounds": 10**7}),
    ("bitstrings", {"radius_scale": 0.1, "seeds": 4, "leap": 0.1, "rounds": 10**6}),
    ("mixture", {"agent": "mbie-eb", "states": 32, "d": 4, "seeds": 8, **LEAPING}),
    ("mixture", {"agent": "uclk-plus", "radius_scale": 0.1, "seeds": 512, **LEAPING}),
    ("mixture", {"agent": "ucrl-vtr", "radius_scale": 0.1, "seeds": 128, "rounds": 10**5}),
]


def forecasts(repeats):
    """The time that `--dry-run` forecasts, over the time then taken. Each case runs once."""
    for family, options in FORECAST_CASES:
        with open_job(Study.parse({"family": family, "gap": "policy", **options})) as job:
            job.prepare(patient=True)
            forecast, taken = job.forecast(), seconds(job.run)
        yield {"case": f"{family} {options}", "seconds": taken, "forecast over": forecast / taken}
