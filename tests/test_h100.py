"""The main programs, compiled for an H100 that is not there."""

import jax
import pytest

import ucljax
from benchmarks.h100 import SEEDS, swept
from benchmarks.h100_model import compile_for_h100, loops
from tests.helpers import keys
from ucljax.envs import hard, mixture, riverswim
from ucljax.simulation.loop import CROWD, TURN
from ucljax.sweeps.describing.sources import AGENTS

pytestmark = pytest.mark.h100


def advancing(family, agent):
    carries = jax.eval_shape(
        jax.vmap(lambda key: ucljax.start(key, family(key), agent)), keys(SEEDS)
    )
    return loops(compile_for_h100(jax.vmap(lambda c: ucljax.advance(c, 10_000).progress), carries))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *((mixture, name) for name in AGENTS),
        (lambda key: hard(key, d=3), "upac-uclk"),
    ],
)
def test_a_tick_never_waits_for_the_host_and_moves_under_100_kb(family, name):
    program = advancing(family, AGENTS[name](0.1))
    assert program.inner_waits() == 0
    ticks = [loop for _, loop in program.walk() if loop.trips == TURN]
    assert ticks
    assert max(tick.traffic for tick in ticks) / (SEEDS / CROWD) < 100_000


def test_the_count_of_waits_sees_the_loop_over_large_levels():
    assert advancing(lambda key: riverswim(), ucljax.upac_uclk(0.1)).inner_waits() == 1


def test_a_modelled_sweep_counts_every_round_and_seldom_waits():
    row = swept("hard", 16, 1000, d=2, agent="uclk")
    assert 1 <= row["ticks a step"] < 3.3
    assert row["waits a step"] < 1
