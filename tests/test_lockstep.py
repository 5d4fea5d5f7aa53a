"""The form of the loop that a GPU gets, run on a CPU."""

import jax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.helpers import batch, small

AGENT = ucljax.upac_uclk(0.05)


@pytest.mark.parametrize("leap", [0.0, 0.1])
def test_the_lockstep_form_for_accelerators_gives_the_same(monkeypatch, leap):
    options = {"rounds": 5000 if leap else 300, "leap": leap}
    expected = batch(small, AGENT, 3, **options)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()
    lockstep = batch(small, AGENT, 3, **options)
    jax.clear_caches()
    assert_array_equal(lockstep.mistakes, expected.mistakes)
    assert_allclose(lockstep.regret, expected.regret, rtol=1e-9)
