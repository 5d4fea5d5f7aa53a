"""What makes the kernels fast, each against the plain thing that it stands for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.helpers import KEY, drive, features_of, small
from ucljax.confidence.ellipsoid import Ellipsoid
from ucljax.core.forms import LOCKSTEP, NATIVE, form
from ucljax.core.streams import substream
from ucljax.envs import gridworld, riverswim
from ucljax.mdp.features import Features, Memo
from ucljax.planning.bounds import ClosedForm, Screened


@pytest.mark.parametrize("chosen", [NATIVE, LOCKSTEP])
@pytest.mark.parametrize("n", [1, 7, 21, 130])
def test_an_ellipsoid_equals_its_matrix(n, chosen):
    rng = np.random.default_rng(n)
    xs, ys, weights = rng.normal(size=(5, n)), rng.normal(size=5), rng.uniform(0, 9, size=5)
    columns, share = rng.normal(size=(n, 3)), 0.3

    @jax.jit
    def results(fit):
        fit, growths = jax.lax.scan(lambda fit, row: fit.add(*row), fit, (xs, ys, weights))
        thin, change = fit.thinned(jnp.array(share), jnp.array(2.0))
        return [
            (e.maximum(columns), e.squared_width(columns[:, 0]), e.squared_distance(columns), size)
            for e, size in [(fit, growths.sum()), (thin, growths.sum() + change)]
        ]

    with form(chosen):
        found = results(Ellipsoid(np.zeros((n, 1)), np.eye(n)[:, :, None] / np.sqrt(2), 1.5))
    for scale, (maximum, width, distance, log_det) in zip((1, share), found, strict=True):
        sigma = 2 * np.eye(n) + scale * (xs.T * weights) @ xs
        centre = np.linalg.solve(sigma, scale * (xs.T * weights) @ ys)
        widths, away = np.diag(columns.T @ np.linalg.solve(sigma, columns)), columns.T - centre
        assert_allclose(maximum, centre @ columns + 1.5 * np.sqrt(widths), rtol=1e-9)
        assert_allclose(width, widths[0], rtol=1e-9)
        assert_allclose(distance, np.diag(away @ sigma @ away.T), rtol=1e-9)
        assert_allclose(log_det, np.linalg.slogdet(sigma / 2)[1], rtol=1e-9)


@pytest.mark.long
def test_the_screen_equals_the_closed_form():
    mdp, agent, rng = small(), ucljax.upac_uclk(0.3), np.random.default_rng(0)
    task = mdp.task
    state, _ = drive(mdp, agent, agent.init(KEY, task), rng.random(5000))
    levels, x, ceiling = state.levels, state.plan.memo.regressors[1], jnp.full(12, 0.3)
    least = jax.jit(lambda bound, levels, x: bound.least(task, levels, x, ceiling))
    screen, skipped = Screened.blank(x, 12), 0
    for step in range(300):
        x += rng.normal(size=x.shape) * 10 ** rng.uniform(-5, -1)
        if step % 50 in (45, 49):  # for a while, a low level matters
            radius = levels.radius.at[step // 50].multiply(1e-3 if step % 50 == 45 else 1e3)
            levels, screen = levels._replace(radius=radius), screen.after_update(step // 50, None)
        bound, screen = least(screen, levels, x)
        plain = [ucljax.ellipsoid_max(x, *levels.ellipsoid(i)) for i in range(levels.active)]
        assert_allclose(bound, np.min([ceiling, *plain], axis=0), atol=1e-13)
        assert_allclose(bound, least(ClosedForm(), levels, x)[0], atol=1e-13)
        skipped += bool(screen.dormant > 0) and screen.expiry < 64
    assert skipped > 10


@pytest.mark.parametrize("model", [small, lambda: gridworld(KEY, 9, d=3), lambda: riverswim(3)])
def test_the_memo_equals_the_features_and_they_equal_the_sum(model):
    mdp, features, rng = model(), Features(centred=False), np.random.default_rng(0)
    task, memo = mdp.task, Memo.blank(features, mdp.task)
    one, other = rng.random((2, task.states))
    for value in map(jnp.asarray, (0 * one, one, one, other, one)):
        (known, x), memo = memo.at_all_pairs(task, value, task.at_successors(value))
        x = np.broadcast_to(x, (len(x), task.rewards.size))
        sums = np.einsum("sati,t->asi", features_of(mdp), value).reshape(x.shape[1], -1, len(x))
        assert_allclose(x.T, sums.sum(axis=1), atol=1e-14)
        assert_allclose(features.at_pair(task, value, jnp.int32(4))[1], x[:, 4], atol=1e-14)
        assert not known.any()


def test_the_public_kernels_make_the_agent():
    mdp, agent = small(), ucljax.upac_uclk(0.05)
    task, state = mdp.task, agent.init(KEY, mdp.task)
    schedule = agent.schedule(task)
    levels = ucljax.prior_levels(schedule, 40, 3)
    plan, _ = ucljax.ml_evi(task, levels, ucljax.first_plan(task, 1e-4))
    learn = jax.jit(lambda levels, sample: ucljax.update_levels(levels, schedule, sample))
    for s, action, reached in np.random.default_rng(0).integers(3, size=(30, 3)):
        known, x = Features(True).at_pair(task, plan.value, task.pair(s, action))
        levels, level = learn(
            levels, ucljax.Sample(x, plan.value[reached] - known, 1.0, np.int32(0))
        )
        plan, _ = ucljax.ml_evi(task, levels, plan)
        state, info = agent.update(state, task, s, action, reached)
        assert level == info.level
        assert_allclose(plan.q, state.plan.q, atol=1e-12)


def test_the_hash_is_threefry():
    words = np.random.default_rng(0).integers(2**32, size=(50, 4), dtype=np.uint32)
    for key, count in zip(words[:, :2], words[:, 2:] >> 1, strict=True):
        position = int(count[0]) << 32 | int(count[1])
        assert_array_equal(
            substream(tuple(map(jnp.asarray, key)), position), threefry_2x32(key, count)
        )
