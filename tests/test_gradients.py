"""Reverse-mode derivatives against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ucljax
from tests.helpers import KEY, drive, features_of, long, small
from ucljax.envs import gridworld, hard, riverswim


def assert_gradients(function, *point, rtol=1e-5, step=1e-6):
    """Along a random direction in each argument, for a random weighting of the results."""
    rng, point = np.random.default_rng(0), [np.asarray(part, float) for part in point]
    weights = rng.normal(size=jax.eval_shape(function, *point).shape)
    both = jax.jit(jax.value_and_grad(lambda point: jnp.sum(weights * function(*point))))
    for i, gradient in enumerate(both(point)[1]):
        move = step * rng.normal(size=point[i].shape)
        up, down = (both([*point[:i], point[i] + m, *point[i + 1 :]])[0] for m in (move, -move))
        assert abs(up - down) > 1e-4 * step, f"argument {i} must matter"
        assert_allclose(np.sum(gradient * move), (up - down) / 2, rtol, err_msg=f"argument {i}")


def changed(task, logits, rewards, gamma):
    moved = ucljax.with_features(task, jax.nn.softmax(logits, axis=2))
    return moved._replace(rewards=jnp.broadcast_to(rewards, task.rewards.shape), gamma=gamma)


def test_optimal_value():
    mdp = small()

    def value(theta, *parts):
        return ucljax.optimal_value(ucljax.model(changed(mdp.task, *parts), theta))

    assert_gradients(value, mdp.theta[:, 0], np.log(features_of(mdp)), mdp.task.rewards, 0.9)


def test_hard_has_the_slopes_of_its_closed_form():
    def closed_form(separation, gamma):
        rise, fall = 1 - gamma + separation, 1 - gamma
        return gamma * rise / ((1 - gamma) * (1 - gamma * (1 - rise - fall)))

    def value(separation, gamma):
        return ucljax.optimal_value(hard(KEY, 3, separation, gamma))[0]

    found, expected = (jax.jit(jax.grad(f, (0, 1)))(0.03, 0.8) for f in (value, closed_form))
    assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.long
def test_optimal_value_of_a_large_sparse_model():
    mdp = gridworld(KEY, 625, d=3)

    def value(logits, gamma):
        task = mdp.task._replace(gamma=gamma)
        return ucljax.optimal_value(ucljax.model(task, jax.nn.softmax(logits)))

    assert_gradients(value, np.log(mdp.theta[:, 0]), 0.9, rtol=1e-4)


def learnt(mdp, agent, rounds=300):
    return drive(mdp, agent, agent.init(KEY, mdp.task), jax.random.uniform(KEY, (rounds,)))[
        0
    ].levels


@pytest.mark.parametrize(("centred", "seed"), [(True, 3), long(False, 1)])
def test_optimistic_value_also_where_a_bound_is_carried(centred, seed):
    mdp = small(jax.random.key(seed))
    levels = learnt(mdp, ucljax.upac_uclk(0.1, centred=centred))
    upper = np.triu(np.ones(levels.factor.shape[1:3]))[None, ..., None]

    def planned(estimate, factor, scale, *parts):
        task = changed(mdp.task, *parts)
        sets = levels._replace(
            estimate=estimate, factor=factor * upper, radius=scale * levels.radius
        )
        return task, ucljax.ml_evi(task, sets, ucljax.first_plan(task, 1e-13, centred))[0]

    # Rewards go by state, as actions tie in the first sweep, which is a kink in one pair's reward.
    point = *levels[:2], 0.5, np.log(features_of(mdp)), mdp.task.rewards[:, :1], 0.9
    plan = jax.jit(planned)(*point)[1]
    assert np.abs(plan.anchor - plan.value[:, None]).max() > 0.01
    assert_gradients(lambda *point: ucljax.optimistic_value(*planned(*point)), *point)


@pytest.mark.long
def test_optimistic_value_of_a_sparse_model_with_long_sums():
    mdp = gridworld(KEY, 25, d=3)
    levels = learnt(mdp, ucljax.upac_uclk(0.02))

    def value(scale, rewards, gamma):
        task = mdp.task._replace(rewards=rewards, gamma=gamma)
        sets = levels._replace(radius=scale * levels.radius)
        return ucljax.optimistic_value(
            task, ucljax.ml_evi(task, sets, ucljax.first_plan(task, 1e-13))[0]
        )

    rewards = np.random.default_rng(1).random((25, 4))
    assert_gradients(value, 0.5, rewards, 0.9)


def test_a_tighter_planner_is_refused():
    task = riverswim(3).task
    agent = ucljax.upac_uclk(planner="row", levels=1)
    state = agent.prior(KEY, task, 0.1)

    def value(radius):
        return ucljax.ml_evi(task, state.levels._replace(radius=radius), state.plan)[0].value[0]

    with pytest.raises(ValueError, match="only the closed-form planner"):
        jax.eval_shape(jax.grad(value), state.levels.radius)


def test_ellipsoid_max_also_at_zero():
    rng = np.random.default_rng(0)
    x, centre, factor = rng.normal(size=(3, 2)), rng.normal(size=(3, 1)), rng.normal(size=(3, 3, 1))
    assert_gradients(ucljax.ellipsoid_max, x, centre, factor, 2.0)
    slopes = jax.grad(lambda *a: ucljax.ellipsoid_max(*a).sum(), range(4))(
        0 * x, centre, factor, 2.0
    )
    assert_allclose(slopes[0], np.tile(centre, 2))
    assert not any(np.any(slope) for slope in slopes[1:])


@pytest.mark.parametrize("share", [0.5, long(0.0)])
def test_update_levels(share):
    task, rng = small().task, np.random.default_rng(0)

    def stack(x, y, weight, scale, ridge, gamma):
        agent = ucljax.upac_uclk(scale, ridge=ridge, inheritance=share)
        schedule = agent.schedule(task._replace(gamma=gamma))

        def learn(levels, row):
            return ucljax.update_levels(levels, schedule, ucljax.Sample(*row))

        levels = jax.lax.scan(learn, ucljax.prior_levels(schedule, 6, 3), (x, y, weight))[0]
        return jnp.concatenate([part.ravel() for part in levels[:4]])

    x = 3 * rng.normal(size=(20, 3))
    assert_gradients(stack, x, rng.normal(size=20), rng.uniform(1, 2, 20), 0.5, 0.7, 0.9)
