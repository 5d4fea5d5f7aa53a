"""Leaping runs against round-by-round ones."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.helpers import KEY, batch
from ucljax.envs import gridworld, hard, mixture
from ucljax.simulation import leaps
from ucljax.simulation.ladder import checkpoints

FAMILIES = {"mixture": lambda key: mixture(key, 4, 3, 4), "hard": lambda key: hard(key, d=3)}


@pytest.mark.long
def test_a_tiny_leap_is_the_round_by_round_run():
    options = {"family": FAMILIES["mixture"], "agent": ucljax.upac_uclk(0.1), "seeds": 128}
    exact = batch(**options, rounds=30_000, epsilons=[0.1])
    leaping = batch(**options, rounds=30_000, epsilons=[0.1], leap=1e-12)
    assert_array_equal(leaping.mistakes, exact.mistakes)
    assert_allclose(leaping.regret, exact.regret, rtol=1e-9)


@pytest.mark.long
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("scale", [0.1, 1.0])
def test_bias_is_within_its_bound(name, scale):
    def totals(leap):
        agent = ucljax.upac_uclk(scale)
        run = batch(FAMILIES[name], agent, 128, rounds=30_000, epsilons=[0.1], leap=leap)
        assert (run.leap == leap).all()
        assert leap == 0 or run.plans[:, -1].mean() < 25_000
        return np.column_stack([run.mistakes[:, -1], run.regret[:, -1]])

    exact = totals(0.0)
    for leap, bound in [(0.05, 0.05), (0.02, 0.02)]:
        excess = totals(leap) - exact
        error = excess.std(axis=0) / np.sqrt(len(excess))
        assert np.all(np.abs(excess.mean(axis=0)) <= bound * exact.mean(axis=0) + 3 * error)


@pytest.mark.long
@pytest.mark.parametrize("name", FAMILIES)
def test_ten_to_the_14_rounds_stay_exact_and_covered(name):
    run = batch(FAMILIES[name], ucljax.upac_uclk(), 8, rounds=10**14, epsilons=[0.01], leap=0.05)
    assert (run.rounds == checkpoints(10**14)).all()
    assert run.ok.all()
    assert run.covered.all()
    assert run.mistakes.dtype == np.int64
    if name == "mixture":  # every round teaches something there
        assert_array_equal(run.level_samples.sum(axis=2), run.rounds)
    # A log det that is finite, as `ok` requires, means that Σ is definite.
    assert run.plans[:, -1].max() < 30_000


@pytest.mark.long
@pytest.mark.parametrize(
    ("separation", "expected"), [(0.05, 1.58e5), (0.005, 1.48e7), (0.0005, 1.33e9)]
)
def test_the_envelope_of_an_independent_prototype(separation, expected):
    def family(key):
        return hard(key, 3, separation)

    run = batch(family, ucljax.upac_uclk(), 128, rounds=10**12, epsilons=[0.01], leap=0.05)
    assert_allclose(run.suboptimal[:, -1].mean(), expected, rtol=0.05)


def walked_totals(leap, seeds=256, rounds=30_000):
    run = batch(FAMILIES["hard"], ucljax.upac_uclk(0.3), seeds, rounds, [0.1], leap)
    assert run.ok.all()
    return np.column_stack([run.mistakes[:, -1], run.regret[:, -1], run.plans[:, -1]])


@pytest.mark.long
def test_the_bias_of_walked_epochs_is_within_the_same_bound(monkeypatch):
    exact = walked_totals(0.0)
    # A stack of another size is another program, so that no drawn epoch is taken from a cache.
    monkeypatch.setattr(leaps, "MAX_DRAWN_STATES", 0)
    monkeypatch.setattr(ucljax, "upac_uclk", functools.partial(ucljax.upac_uclk, levels=31))
    for leap, bound in [(0.05, 0.05), (0.02, 0.02)]:
        excess = walked_totals(leap) - exact
        error = excess.std(axis=0) / np.sqrt(len(excess))
        assert np.all((np.abs(excess.mean(axis=0)) <= bound * exact.mean(axis=0) + 3 * error)[:2])
        assert excess[:, 2].mean() < -0.7 * 30_000


@pytest.mark.long
def test_a_large_sparse_model_leaps():
    mdp, agent = gridworld(KEY, states=600, d=3), ucljax.upac_uclk(0.03)
    plain, tiny, leaping = (ucljax.simulate(KEY, mdp, agent, 300, leap=x) for x in (0, 1e-30, 0.5))
    assert_allclose(tiny.regret, plain.regret, rtol=1e-3)
    assert leaping.ok.all()
    assert leaping.rounds[-1] == 300


def test_an_epoch_never_stops_in_its_first_state():
    # State 0 teaches much and is left for good, so it would pass for a rare state.
    chain, gains = jnp.array([[0.0, 1], [0, 1]]), jnp.array([0.05, 1e-9])
    course = leaps.course_of(chain, chain.cumsum(1), gains, jnp.int32(0), 0.1, jnp.array(10**12))
    assert not course.stops.any()
    assert course.length == 2**25
