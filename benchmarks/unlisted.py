"""Models whose states cannot be listed, and walked epochs."""

import functools
import time
from unittest import mock

import jax
import numpy as np

import ucljax
from benchmarks.common import excess, product, rates, ratios, seconds
from ucljax.simulation import leaps


def bits(repeats):
    """Seconds for 4 seeds of `bitstrings` and 10⁵ rounds, at radius scale 0.1 and η = 0.1."""
    options = {"seeds": 4, "rounds": 10**5, "radius_scale": 0.1, "leap": 0.1, "particles": 128}
    for n in (10, 100, 1000):
        yield {
            "bits": n,
            "seconds": ratios(4e5, rates(repeats, "bitstrings", bits=n, **options)[0]),
        }


def particles(repeats):
    """What the number of particles does to 24 seeds of 10⁵ rounds, on 100 bits."""
    options = {"seeds": 24, "rounds": 10**5, "radius_scale": 0.1, "leap": 0.1, "epsilon": 0.1}
    for line in product("bitstrings", particles=[8, 32, 128, 512], **options):
        yield {
            "particles": line["config"]["particles"],
            "coverage": line["coverage"],
            "regret": f"{line['mean_regret']:,.0f} ± {line['regret_standard_error']:.0f}",
            "integration error": line["mean_integration_error"],
        }


def walked_grid(repeats):
    """`gridworld` with 10⁴ states, leaping to 10⁷ rounds, beside single rounds at its end.

    Late rounds need the fewest sweeps, so the ratio understates that of whole runs.
    """
    key, agent = jax.random.key(0), ucljax.upac_uclk(0.1)
    carry = ucljax.start(key, ucljax.envs.gridworld(key, states=10**4, d=4), agent, leap=0.1)
    jax.block_until_ready(ucljax.advance(carry, 1))
    began = time.perf_counter()
    late = jax.block_until_ready(ucljax.advance(carry, 10**7))
    leaping = 1e7 / (time.perf_counter() - began)
    late = late._replace(setup=late.setup._replace(leap=None))
    late = jax.block_until_ready(ucljax.advance(late, 10**7 + 1))
    singly = 1000 / seconds(ucljax.advance, late, 10**7 + 1001)
    yield {"leaping, rounds/s": leaping, "singly": singly, "ratio": leaping / singly}


def walk_bias(repeats):
    """The excess of walked epochs over round by round, in percent, where both are affordable."""
    for name, family, scale, seeds, rounds in [
        ("mixture", functools.partial(ucljax.envs.mixture, d=4), 0.1, 256, 30_000),
        ("hard", functools.partial(ucljax.envs.hard, d=3), 1.0, 64, 500_000),
        ("bitstrings", functools.partial(ucljax.envs.bitstrings, bits=6), 0.1, 128, 10_000),
    ]:

        def totals(key, leap, family=family, scale=scale, rounds=rounds):
            agent = ucljax.upac_uclk(scale)
            run = ucljax.simulate(key, family(key), agent, rounds, [0.1], leap)
            return run.mistakes[-1, 0], run.regret[-1]

        keys = jax.random.split(jax.random.key(0), seeds)
        exact = np.array(jax.vmap(functools.partial(totals, leap=0))(keys))
        jax.clear_caches()
        with mock.patch.object(leaps, "MAX_DRAWN_STATES", 0):
            walked = jax.jit(jax.vmap(totals, (0, None)))
            found = {leap: np.array(walked(keys, leap)) for leap in (0.2, 0.1, 0.05, 0.02)}
        jax.clear_caches()
        for row, label in enumerate(["policy count", "regret"]):
            yield {"family": name, "radius scale": scale, "rounds": rounds, "of": label} | {
                f"η = {leap}": excess(ours[row], exact[row]) for leap, ours in found.items()
            }
