"""The packed stack of a table with wide blocks, against NumPy and the plain layout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.helpers import KEY, drive, run_json
from tests.test_gradients import assert_gradients
from tests.test_lockstep import assert_same, both_forms
from ucljax.confidence import packed
from ucljax.confidence.levels import contains
from ucljax.planning.blockwise import Blockwise
from ucljax.sweeps.running import chunks

SCHEDULE = ucljax.Schedule(2.0, 9.0, lambda level, log_det: level + log_det, lambda level: 0.5)


def table(**options):
    rng = np.random.default_rng(5)
    kernel = rng.dirichlet(np.full(14, 0.2), (14, 2))
    kernel[:, 1, 0] = 0
    kernel /= kernel.sum(axis=2, keepdims=True)
    return ucljax.envs.from_tabular(kernel, rng.random((14, 2)), **options)


@pytest.mark.parametrize("n", [13, 14])
def test_the_sets_and_their_bound_equal_numpy(n):
    rng, size, blocks = np.random.default_rng(n), 8, 4  # the last block never learns
    levels, x = ucljax.prior_levels(SCHEDULE, size, n, blocks), rng.normal(size=(n, blocks))
    sigma, moment = np.tile(2 * np.eye(n), (size, blocks, 1, 1)), np.zeros((size, blocks, n))
    bound, ceiling, spared = Blockwise.blank(jnp.asarray(x), size, blocks), np.full(blocks, 9.0), 0
    assert levels.packed

    @jax.jit
    def step(levels, bound, sample, x):
        levels, level = ucljax.update_levels(levels, SCHEDULE, sample)
        bound = bound.after_update(jnp.where(level > 0, level - 1, size), sample.block[None])
        return levels, level, *bound.least(None, levels, x, ceiling)

    for _ in range(200):
        regressor, block = rng.normal(size=n) * 10 ** rng.uniform(-1, 0.3), rng.integers(blocks - 1)
        sample = ucljax.Sample(regressor, rng.normal(), float(rng.random() < 0.3), block)
        x += rng.normal(size=x.shape) * rng.choice([0, 1e-3, 0.3])
        levels, level, least, bound = step(levels, bound, sample, x)
        for index in range(level - 1, size) if level else ():
            weight = 0.5 ** (index + 1 - int(level))
            sigma[index, block] += weight * np.outer(regressor, regressor)
            moment[index, block] += weight * regressor * sample.target
        active = int(levels.active)
        inverse = np.linalg.inv(sigma[:active])
        centres = np.einsum("lbij,lbj->lbi", inverse, moment[:active])
        radii = np.arange(1, active + 1) + np.linalg.slogdet(sigma[:active] / 2)[1].sum(axis=1)
        widths = np.sqrt(np.einsum("ib,lbij,jb->lb", x, inverse, x))
        maxima = np.einsum("lbi,ib->lb", centres, x) + radii[:, None] * widths
        assert_allclose(least, np.minimum(maxima.min(axis=0), ceiling), rtol=1e-10)
        spared += int((bound.errors[:active] > 0).sum())
    assert active > 3
    assert spared > 200
    assert_allclose(ucljax.covariances(levels)[:active], sigma[:active], atol=1e-10)

    for z in np.geomspace(0.01, 1, 20)[:, None, None] * rng.normal(size=(n, blocks)):
        errors = z.T - centres
        squared = np.einsum("lbi,lbij,lbj->l", errors, sigma[:active], errors)
        assert jax.jit(contains)(levels, z) == np.all(squared <= radii**2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("support", "planner", "options"),
    [
        ("unknown", "row", {"rounds": 50}),
        ("known", "closed-form", {"rounds": 5000, "leap": 0.3}),
    ],
)
def test_a_run_equals_one_on_the_plain_layout(support, planner, options, monkeypatch):
    def run(levels):  # of another size, so that it is traced anew
        agent = ucljax.upac_uclk(0.003, levels=levels, planner=planner)
        return ucljax.simulate(KEY, table(support=support), agent, gap="policy", **options)

    ours = run(30)
    monkeypatch.setattr(packed, "WIDE", 10**6)
    plain = run(31)
    assert ours.regret[-1] > 0
    for name in ("mistakes", "active_levels", "covered", "sweeps"):
        assert_array_equal(getattr(ours, name), getattr(plain, name))
    assert_allclose(ours.regret, plain.regret, rtol=1e-9)


@pytest.mark.long
def test_lockstep_agrees_and_hands_over_to_the_native_form():
    carry = ucljax.start(KEY, table(), ucljax.upac_uclk(0.003, levels=20), gap="policy")
    carry = ucljax.advance(carry, 100)
    native, lockstep = both_forms(lambda carry: ucljax.advance(carry, 200), carry)
    assert_same(*(ucljax.measure(ucljax.advance(c, 300))[1] for c in (native, lockstep)))


@pytest.mark.long
def test_a_callers_batch_of_loops_is_strictly_typed_and_equals_one_loop():
    mdp, agent = table(), ucljax.upac_uclk(0.003, levels=20)
    state, draws = agent.init(KEY, mdp.task), np.random.default_rng(0).random((2, 100))
    with jax.numpy_dtype_promotion("strict"):
        both = jax.vmap(lambda draws: drive(mdp, agent, state, draws)[0])(draws)
    assert_allclose(both.plan.q[1], drive(mdp, agent, state, draws[1])[0].plan.q, atol=1e-9)


@pytest.mark.long
def test_gradients_pass_through_the_packed_stack():
    rng = np.random.default_rng(0)

    def maxima(regressors, ridge):
        schedule = SCHEDULE._replace(ridge=ridge)
        levels = ucljax.prior_levels(schedule, size=4, features=13, blocks=3)
        samples = ucljax.Sample(regressors, np.ones(3), np.ones(3), np.array([0, 1, 0]))
        levels = ucljax.inherit(levels, schedule, samples, np.array([1, 2, 2]))
        return ucljax.ellipsoid_max(jnp.ones((13, 3)), *levels.ellipsoid(2))

    assert_gradients(maxima, rng.normal(size=(3, 13)), 2.0)


@pytest.mark.usefixtures("brief_sweeps")
@pytest.mark.long
def test_a_large_carry_moves_in_place_to_the_same_results(capsys, monkeypatch, tmp_path):
    def results(*options):
        (line,) = run_json(capsys, "hard", "--d", 2, "--seeds", 2, "--gap", "policy", *options)
        return line["mean_regret"], line["mean_mistakes"]

    expected = results("--rounds", 70)
    monkeypatch.setattr(chunks, "LARGE_CARRY", 0)
    results("--rounds", 25, "--out", tmp_path / "store")
    assert results("--rounds", 70, "--out", tmp_path / "store") == expected
