"""The programs that a GPU would get. Lowering them needs no GPU."""

import re

import jax
import jax.numpy as jnp
import pytest

import ucljax
from tests.helpers import KEY, drive, keys, python
from ucljax.envs import gridworld, hard, mixture, riverswim
from ucljax.sweeps.sources import AGENTS

SINGLE = jnp.float32


def assert_fit_for_cuda(function):
    """Lower a batch of seeds, and return how many matrix products it has."""
    traced = jax.jit(jax.vmap(function)).trace(keys(64))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search("callback|infeed|outfeed|lapack|xla_cpu", text)
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    return len(products)


@pytest.mark.parametrize(
    ("model", "agent", "options"),
    [
        *((mixture, agent(), {}) for agent in AGENTS.values()),
        (hard, ucljax.upac_uclk(), {"leap": 0.05, "gap": "rollout"}),
        (lambda key: gridworld(key, 1000, d=4), ucljax.upac_uclk(), {}),
        (lambda key: riverswim(), ucljax.upac_uclk(planner="row"), {}),
    ],
)
def test_runs_stay_on_the_device(model, agent, options):
    assert_fit_for_cuda(lambda key: ucljax.simulate(key, model(key), agent, **options))


@pytest.mark.parametrize(("d", "planner"), [(200, "closed-form"), (4, "exact")])
def test_float32_products_ask_for_full_precision(d, planner):
    agent = ucljax.upac_uclk(planner=planner, centred=False)
    assert assert_fit_for_cuda(
        lambda key: ucljax.simulate(key, mixture(key, d=d, dtype=SINGLE), agent)
    )


def test_a_callers_own_loop_stays_on_the_device():
    agent, mdp = ucljax.upac_uclk(), mixture(KEY)
    assert_fit_for_cuda(lambda key: drive(mdp, agent, agent.init(key, mdp.task), jnp.zeros(9)))


def test_the_suite_says_when_there_is_no_gpu(monkeypatch, request):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    process = python("-m", "benchmarks", "--device", "gpu", "--check", cwd=request.config.rootpath)
    out, err = process.communicate(timeout=300)
    assert (process.returncode, out) == (2, "")
    assert "finds no GPU, so nothing was run" in err
