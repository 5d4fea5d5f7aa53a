"""The row and exact planners against CVXPY."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.convex import confidence_set, valid_maxima
from tests.helpers import KEY, refusal, run_json, small, transitions_of
from tests.reference import optimal_value
from ucljax.envs import from_tabular, hard
from ucljax.mdp.features import Features

PLANNERS = {"row": ucljax.row_planner(), "exact": ucljax.ExactPlanner()}
CVXPY_ERROR = 2e-6

# The longest half-axis in θ, and the ratio of the longest to the shortest.
SETS = {"large": (30, 3), "medium": (1, 10), "small": (0.2, 3), "nearly singular": (5, 1e7)}
MODELS = {
    "mixture": small,
    "hard, with zero rows": lambda: hard(KEY, d=3),
    "tabular": lambda: from_tabular(
        np.random.default_rng(3).dirichlet(np.full(3, 0.3), (3, 2)), [0, 0.2, 1]
    ),
}


@functools.partial(jax.jit, static_argnames=("planner", "centred"))
def bounds(planner, task, value, ellipsoid, centred=True, multipliers=None):
    """The planner's bound on P·V, the closed form's, and the planner's whole answer."""
    known, x = Features(centred).at_all_pairs(task, value[:, None])
    answer = ucljax.valid_max(planner, task, x, *ellipsoid, multipliers, centred)
    return known + answer.bound, known + ucljax.ellipsoid_max(x, *ellipsoid), answer


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", PLANNERS)
def test_between_the_true_maximum_and_the_closed_form(name, model, centred):
    mdp, rng, saved = MODELS[model](), np.random.default_rng(0), 0
    for size, condition in SETS.values():
        value = rng.permutation(np.linspace(0, 1, mdp.task.states))
        ellipsoid = confidence_set(mdp, rng, size, centred, condition)
        truth = valid_maxima(mdp, value, *ellipsoid, centred, own_row=name == "row")
        ours, closed, answer = bounds(PLANNERS[name], mdp.task, value, ellipsoid, centred)
        assert not answer.empty.any()
        assert np.all((truth - CVXPY_ERROR <= ours) & (ours <= closed + 1e-12))
        assert_allclose(ours, truth, atol=CVXPY_ERROR, rtol=0)
        saved = max(saved, np.max(closed - ours))
    assert saved > 1


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", PLANNERS)
def test_an_empty_set_gets_the_closed_form(name, model, centred):
    mdp, rng, found = MODELS[model](), np.random.default_rng(1), 0
    value = np.linspace(0, 1, mdp.task.states)
    for shift in (3, 10, 100):
        ellipsoid = confidence_set(mdp, rng, 0.3, centred, condition=2, shift=shift)
        truth = valid_maxima(mdp, value, *ellipsoid, centred, own_row=name == "row")
        ours, closed, answer = bounds(PLANNERS[name], mdp.task, value, ellipsoid, centred)
        assert_array_equal(answer.empty, np.isnan(truth))
        assert_allclose(ours, np.where(answer.empty, closed, truth), atol=CVXPY_ERROR)
        found += answer.empty.sum()
    assert found


@pytest.mark.parametrize("name", PLANNERS)
def test_a_zero_regressor_and_a_zero_radius(name):
    mdp, planner = small(), PLANNERS[name]
    ellipsoid = confidence_set(mdp, np.random.default_rng(0), 3.0, shift=0)
    for constant in (0.0, 2.0):
        assert_allclose(bounds(planner, mdp.task, np.full(4, constant), ellipsoid)[0], constant)
    value = np.arange(4.0)
    ours, _, answer = bounds(planner, mdp.task, value, (*ellipsoid[:2], 0.0))
    assert_allclose(ours, (transitions_of(mdp) @ value).T.ravel())
    assert not answer.empty.any()


@pytest.mark.parametrize("name", PLANNERS)
def test_a_valid_kernel_attains_the_bound_from_any_warm_start(name):
    # 65 pairs make two batches, with padding. Tied values make the maximiser one of many.
    mdp, rng = ucljax.envs.mixture(KEY, states=5, actions=13, d=7), np.random.default_rng(2)
    base, features = map(np.asarray, mdp.task.centred[:2])
    start = PLANNERS[name].cold_start(mdp.task, 6)
    for trial, (size, condition) in enumerate(20 * [*SETS.values(), (1e3, 1e4)]):
        value = rng.random(5).round(trial % 3)
        estimate, factor, _ = ellipsoid = confidence_set(mdp, rng, size, condition=condition)
        ours, _, answer = bounds(PLANNERS[name], mdp.task, value, ellipsoid, True, start)
        point, start = np.asarray(answer.point), answer.multipliers
        kernels = base[:, :, None] + np.einsum("knp,nq->kpq", features, point)
        own = np.einsum("kpp->kp", kernels)
        assert (own if name == "row" else kernels).min() > -1e-7
        assert (
            np.linalg.norm(np.linalg.solve(factor[..., 0], point - estimate), axis=0).max()
            < 1 + 1e-6
        )
        assert_allclose(ours, value @ own, atol=1e-7)


def test_actions_that_tie_get_equal_bounds():
    mdp = hard(KEY, d=3)  # a large set holds the best kernel for each action
    ellipsoid = confidence_set(mdp, np.random.default_rng(0), 30.0, condition=3, shift=0.2)
    ours = bounds(PLANNERS["exact"], mdp.task, np.arange(2.0), ellipsoid)[0]
    assert np.ptp(ours.reshape(4, 2)[:, 0]) < 1e-13


def test_pivots_that_stop_early_stay_optimistic_and_go_on_from_there():
    mdp, value, planner = small(), np.arange(4.0), ucljax.row_planner(steps=1)
    ellipsoid = confidence_set(mdp, np.random.default_rng(0), 30.0)
    truth = valid_maxima(mdp, value, *ellipsoid, True, own_row=True)
    start, errors = planner.cold_start(mdp.task, 3), []
    for _ in range(10):
        ours, _, answer = bounds(planner, mdp.task, value, ellipsoid, True, start)
        start = answer.multipliers
        errors.append(ours - truth)
    assert np.min(errors) > -CVXPY_ERROR
    assert errors[-1].max() < CVXPY_ERROR < 0.1 < errors[0].max()


@pytest.mark.parametrize("name", PLANNERS)
def test_float32_is_within_a_thousandth(name):
    mdp, rng, value = small(), np.random.default_rng(4), np.linspace(0, 1, 4)
    for size, condition in 5 * list(SETS.values()):
        problem = mdp.task, value, confidence_set(mdp, rng, size, condition=condition)
        single = jax.tree.map(
            lambda a: np.float32(a) if jnp.result_type(a).kind == "f" else a, problem
        )
        ours = bounds(PLANNERS[name], *single)[0]
        assert ours.dtype == np.float32
        assert_allclose(ours, bounds(PLANNERS[name], *problem)[0], atol=1e-3)


@pytest.mark.parametrize("optimiser", [optax.sgd(0.1, momentum=0.5), optax.lbfgs()])
def test_the_callers_optimiser_goes_on_from_its_warm_start(optimiser):
    mdp, value, planner = small(), np.arange(4.0), ucljax.row_planner(optimiser, steps=3)
    ellipsoid = confidence_set(mdp, np.random.default_rng(0), 1.0)
    truth = valid_maxima(mdp, value, *ellipsoid, True, own_row=True)
    multipliers, errors = jnp.zeros((4, 12)), []
    for _ in range(100):
        ours, _, answer = bounds(planner, mdp.task, value, ellipsoid, True, multipliers)
        multipliers = answer.multipliers
        errors.append(np.max(ours - truth))
        assert np.all(ours >= truth - CVXPY_ERROR)
    assert errors[-1] < 3e-3 < errors[0]


@pytest.mark.long
@pytest.mark.parametrize("name", PLANNERS)
def test_an_agent_stays_optimistic_and_skips_no_level_that_matters(name):
    mdp, agent = small(), ucljax.upac_uclk(0.1, planner=name)
    task, carry = mdp.task, ucljax.start(KEY, mdp, agent)
    best = optimal_value(transitions_of(mdp), np.asarray(task.rewards), 0.9)
    plan, saved = jax.jit(ucljax.ml_evi), 0
    for until in (30, 100, 300):
        carry, run = ucljax.measure(ucljax.advance(carry, until))
        assert run.ok & run.covered
        levels = carry.progress.agent_state.levels
        tight, loose = (
            plan(task, levels, ucljax.first_plan(task, 1e-6, planner=planner, levels=40))[0]
            for planner in (PLANNERS[name], None)
        )
        values = [ucljax.optimistic_value(task, p) for p in (tight, loose)]
        assert np.all((best - 1e-6 <= values[0]) & (values[0] <= values[1] + 1e-6))
        saved = max(saved, np.min(values[1] - values[0]))
        each = [
            bounds(PLANNERS[name], task, tight.value, levels.ellipsoid(i))[0]
            for i in range(levels.active)
        ]
        ahead = np.min(each, axis=0).clip(0, tight.value.max()).reshape(3, 4)
        assert_allclose(tight.q, task.rewards.T + 0.9 * ahead, atol=1e-7)
    assert saved > 0.01


@pytest.mark.usefixtures("brief_sweeps")
@pytest.mark.long
def test_empty_sets_are_counted(capsys):
    options = (
        "--d",
        2,
        "--seeds",
        8,
        "--rounds",
        100,
        "--agent",
        "uclk",
        "--planner",
        "Exact",
        "--gap",
        "policy",
    )
    tiny, full = run_json(capsys, "hard", *options, "--radius-scale", "0.001,1")
    assert tiny["empty_sets"] > 0 == full["empty_sets"]
    assert tiny["unconverged_plans"] == full["unconverged_plans"] == 0


def test_an_unknown_planner_is_refused():
    with pytest.raises(ValueError, match="planner must be closed-form, row, exact"):
        ucljax.upac_uclk(planner="best")


def test_exact_refuses_a_model_that_it_could_never_finish(capsys):
    message = refusal(capsys, "run", "gridworld", "--states", 1200, "--planner", "exact")
    assert "use the row planner" in message
