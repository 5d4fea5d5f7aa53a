"""The library inside other JAX code: JAX's own tools, and what is refused when tracing."""

import contextlib
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from examples import rmax, span_weighted
from tests.helpers import KEY, drive, keys, long, output_of, python, small
from ucljax.envs import gridworld, hard, riverswim
from ucljax.sweeps.describing.sources import AGENTS

MAKERS = AGENTS | {
    "row": functools.partial(ucljax.upac_uclk, planner="row"),
    "exact": functools.partial(ucljax.upac_uclk, planner="exact"),
    "span-weighted": span_weighted.agent,
    "rmax": lambda _: rmax.RMax(5.0),
}


@contextlib.contextmanager
def strictly():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def own_loop(key, mdp=None, agent=None):
    """The level of each round of a caller's own scan."""
    mdp, agent = mdp or hard(KEY, d=3), agent or ucljax.upac_uclk(0.1)
    task, leaving = mdp.task, mdp.transitions[:, :, 1].T.ravel()

    def step(carry, draw):
        state, s = carry
        action = agent.act(state, task, s)
        here = jax.nn.one_hot(task.pair(s, action), len(leaving), dtype=task.dtype)
        reached = (draw < (here * leaving).sum()).astype(jnp.int32)
        state, info = agent.update(state, task, s, action, reached)
        return (state, reached), info.level

    draws = jax.random.uniform(key, (50,), task.dtype)
    return jax.lax.scan(step, (agent.init(key, task), 0 * draws[0].astype(jnp.int32)), draws)[1]


def regret(key):
    return ucljax.simulate(key, hard(KEY, d=3), ucljax.upac_uclk(0.1), 100).regret


def both(key):
    return own_loop(key), regret(key)


@pytest.mark.parametrize("name", MAKERS)
def test_every_agent_traces_under_the_strict_flags(name):
    def everything(key):
        mdp = hard(key, d=3, dtype=jnp.float32)
        state = agent.init(key, mdp.task)
        shown = (show(state, mdp.task) for show in (agent.estimate, agent.q_values, agent.values))
        return own_loop(key, mdp, agent), ucljax.trace(key, mdp, agent, 10), *shown

    with strictly():
        agent = MAKERS[name](0.1)
        results = jax.eval_shape(everything, KEY)
    assert {leaf.dtype for leaf in jax.tree.leaves(results) if leaf.dtype.kind == "f"} == {
        jnp.dtype("float32")
    }


@pytest.mark.long
@pytest.mark.parametrize("name", MAKERS)
def test_a_healthy_run_passes_debug_nans_and_the_strict_flags(name):
    with strictly(), jax.debug_nans(True):
        mdp, agent = hard(KEY, d=3), MAKERS[name](0.1)
        state, info = agent.update(agent.init(KEY, mdp.task), mdp.task, 0, 1, 1)
        assert info.ok
        assert 0 <= agent.act(state, mdp.task, 0) < 4
        if name not in list(AGENTS)[1:]:  # whose battery of sweeps has these flags
            carry = ucljax.start(KEY, mdp, agent, leap=0.05 * (name not in ("row", "exact")))
            assert ucljax.measure(ucljax.advance(carry, 100))[1].ok


@pytest.mark.long
@pytest.mark.parametrize("gap", ["policy", "theorem"])
@pytest.mark.parametrize(
    "model", [lambda: riverswim(3), lambda: gridworld(KEY, 9, d=2)], ids=["tabular", "sparse"]
)
def test_other_models_and_gaps_trace_under_the_strict_flags(model, gap):
    with strictly():
        mdp, agent = model(), ucljax.upac_uclk()
        run = jax.eval_shape(lambda: ucljax.simulate(KEY, mdp, agent, 10, leap=0.1, gap=gap))
    assert run.regret.dtype == np.float64


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (small, "upac-uclk"),
        long(lambda key: riverswim(3), "upac-uclk"),
        *(long(small, name) for name in ("uclk-plus", "psrl", "mbie-eb", "rmax")),
    ],
)
def test_a_batch_of_scans_equals_each_alone(model, name):
    agent, mdp = MAKERS[name](0.1), model(KEY)

    def play(key):
        return drive(mdp, agent, agent.init(key, mdp.task), jax.random.uniform(key, (100,)))

    batched, alone = jax.jit(jax.vmap(play))(keys(3)), [play(key) for key in keys(3)]
    expected = jax.tree.map(lambda *leaves: np.stack(leaves), *alone)
    chex.assert_trees_all_close(batched, expected, rtol=1e-7, atol=1e-9)


def test_a_batched_update_leaves_its_arguments_alone_and_may_share_them():
    task, agent = small().task, ucljax.upac_uclk(0.1)
    state = agent.init(KEY, task)
    before = jax.device_get(state)
    after, _ = jax.vmap(lambda reached: agent.update(state, task, 0, 1, reached))(jnp.arange(3))
    chex.assert_trees_all_equal(state, before)
    expected = agent.update(state, task, 0, 1, 2)[0]
    chex.assert_trees_all_close(jax.tree.map(lambda leaf: leaf[2], after), expected, atol=1e-12)


@pytest.mark.long
def test_checkify_finds_no_nan_no_bad_index_and_no_division_by_zero():
    error, results = jax.jit(checkify.checkify(both, checkify.all_checks))(KEY)
    assert error.get() is None
    chex.assert_trees_all_close(results, both(KEY))


def test_donation():
    task, agent = small().task, ucljax.upac_uclk(0.1)
    expected = agent.update(agent.init(KEY, task), task, 0, 1, 2)[0]
    state = agent.init(KEY, task)
    after, _ = jax.jit(agent.update, donate_argnums=0)(state, task, 0, 1, 2)
    assert state.levels.factor.is_deleted()
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(task))
    chex.assert_trees_all_close(after, expected, atol=1e-12)


@pytest.mark.long
def test_export_for_two_platforms():
    batch = jax.jit(jax.vmap(both))
    exported = jax.export.export(batch, platforms=["cpu", "cuda"])(keys(2))
    chex.assert_trees_all_close(exported.call(keys(2)), batch(keys(2)))


def on_two_devices():
    mesh, axis = jax.make_mesh((2,), ("seeds",)), PartitionSpec("seeds")
    batch, spread = jax.vmap(both), jax.device_put(keys(4), NamedSharding(mesh, axis))
    expected = jax.device_get(jax.jit(batch)(keys(4)))
    for function in (batch, jax.shard_map(batch, mesh=mesh, in_specs=axis, out_specs=axis)):
        results = jax.jit(function)(spread)
        assert all(len(result.addressable_shards[0].data) == 2 for result in results)
        chex.assert_trees_all_close(jax.device_get(results), expected)


@pytest.mark.long
def test_shard_map_and_sharded_keys():
    setup = "import jax; jax.config.update('jax_num_cpu_devices', 2); import tests.conftest"
    output_of(python("-c", f"{setup}, tests.test_jax_tools as t; t.on_two_devices()"))


def test_first_use_inside_jit_traces_once():
    program = """
import jax, ucljax
f = jax.jit(lambda key: print("traced") or ucljax.envs.hard(key, d=2).theta)
f(jax.random.key(0)), f(jax.random.key(1))
"""
    assert output_of(python("-c", program)).split() == ["traced"]


def test_a_block_outside_the_stack_is_refused_or_spreads_nan():
    task = riverswim(3).task
    schedule = ucljax.upac_uclk().schedule(task)
    levels, sample = ucljax.prior_levels(schedule, 4, 2), ucljax.Sample([1.0, 2.0], 1.0, 1.0, 3)
    with pytest.raises(ValueError, match="block must be below 1, the `blocks` given"):
        ucljax.update_levels(levels, schedule, sample)
    with pytest.raises(ValueError, match="levels does not fit a task with 2 features in each of 6"):
        ucljax.ml_evi(task, levels, ucljax.first_plan(task, 1e-4))
    traced = jax.jit(lambda sample: ucljax.update_levels(levels, schedule, sample))(sample)
    assert np.isnan(traced[0].estimate).any()


def test_a_schedule_of_python_numbers():
    schedule = ucljax.Schedule(1, 4, lambda level, log_det: 2, lambda level: 0.5)
    levels = ucljax.prior_levels(schedule, size=3, features=1)
    levels, level = ucljax.update_levels(levels, schedule, ucljax.Sample([1], 1, 1))
    assert level == 2
    assert_allclose(ucljax.covariances(levels).ravel(), [1, 2, 1.5])
    assert_array_equal(levels.radius, 2)


def test_a_move_that_the_features_rule_out_is_not_ok_and_not_learnt():
    features = np.stack([np.eye(3), np.roll(np.eye(3), 1, axis=1)], axis=-1)[:, None]
    task, agent = ucljax.task(features, np.array([0.0, 0.5, 1.0])), ucljax.upac_uclk()
    state = agent.init(KEY, task)
    assert agent.update(state, task, 0, 0, 1)[1].ok
    after, info = agent.update(state, task, 0, 0, 2)
    assert not info.ok
    chex.assert_trees_all_equal(after.levels, state.levels)


def test_float32_at_a_long_horizon_gives_no_action():
    task, agent = hard(KEY, d=2, gamma=0.99, dtype=jnp.float32).task, ucljax.upac_uclk()

    def first_action(task):
        return agent.act(agent.init(KEY, task), task, 0)

    with pytest.raises(ValueError, match="use float64"):
        jax.jit(functools.partial(first_action, task))()
    assert jax.jit(first_action)(task) == -1


def mismatches():
    mdp, other, agent = small(), hard(KEY, d=3), ucljax.upac_uclk()
    task, schedule, ones = mdp.task, agent.schedule(mdp.task), jnp.ones
    levels, plan = ucljax.prior_levels(schedule, 4, 3), ucljax.first_plan(task, 1e-4)
    sample, ball = ucljax.Sample(ones(3), 1.0, 1.0), (ones((3, 1)), ones((3, 3, 1)), 1.0)
    state = agent.prior(KEY, task, 0.1)
    return [
        ("estimate", lambda: ucljax.ellipsoid_max(ones((1, 5)), *ball)),
        ("x", lambda: ucljax.ellipsoid_max(ones(3), *ball)),
        ("radius", lambda: ucljax.ellipsoid_max(ones((3, 5)), *ball[:2], ones(5))),
        ("x", lambda: ucljax.valid_max(ucljax.ExactPlanner(), task, ones((3, 5)), *ball)),
        ("regressor", lambda: ucljax.update_levels(levels, schedule, ucljax.Sample(ones(1), 1, 1))),
        ("target", lambda: ucljax.assign_level(levels, schedule, sample._replace(target=ones(2)))),
        ("assigned", lambda: ucljax.inherit(levels, schedule, sample, jnp.int32(1))),
        ("levels", lambda: ucljax.ml_evi(task, ucljax.prior_levels(schedule, 4, 1), plan)),
        ("plan", lambda: ucljax.evi_sweep(task, levels, ucljax.first_plan(other.task, 1e-4))),
        ("plan", lambda: ucljax.optimistic_value(other.task, plan)),
        ("ahead", lambda: ucljax.action_values(task, ones(4))),
        ("q", lambda: ucljax.finish_sweep(task, plan, ones((4, 3)))),
        ("q", lambda: ucljax.greedy(ones((3, 4)), jnp.arange(1))),
        ("theta", lambda: ucljax.optimal_value(mdp._replace(theta=other.theta))),
        ("theta", lambda: ucljax.model(task, ones(3))),
        ("theta", lambda: agent.covers(state, task, ones((1, 1)))),
        ("features", lambda: ucljax.with_features(task, ones((4, 3, 4, 1)))),
        ("plan", lambda: agent.act(state, other.task, 0)),
        ("regressor", lambda: agent.update(state, other.task, 0, 0, 0)),
    ]


def test_a_shape_that_does_not_fit_is_named_when_tracing():
    for name, call in mismatches():
        with pytest.raises(ValueError, match=f"{name} does not fit"):
            jax.eval_shape(call)


def test_mbie_is_judged_by_the_true_kernel():
    mdp, agent = hard(KEY, d=2), ucljax.mbie_eb()
    outside = mdp._replace(truth=mdp.kernel[::-1])
    state, _ = drive(outside, agent, agent.init(KEY, mdp.task), jax.random.uniform(KEY, (10**5,)))
    assert agent.covers_model(state, outside)
    assert not agent.covers_model(state, mdp)
