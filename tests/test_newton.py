"""Plans of a large sparse model, with Newton steps between their sweeps."""

import jax
import numpy as np
import pytest

import ucljax
from tests.helpers import KEY
from tests.test_lockstep import assert_same, both_forms
from ucljax.envs import gridworld

TOL = 1e-6


def numpy_backup(task, levels, value, centred):
    """max_a [r + γ·min_l max over set l of P·V], clipped to the range of V at the successors."""
    base, features = map(np.asarray, (task.centred if centred else task.raw)[:2])
    reached = value[np.asarray(task.successors)]
    x, active = np.einsum("knp,kp->np", features, reached), int(levels.active)
    estimate, factor, radius = (np.asarray(part)[:active] for part in levels[:3])
    widths = np.linalg.norm(np.einsum("lij,ip->ljp", factor[..., 0], x), axis=1)
    bound = (base * reached).sum(0) + (estimate[..., 0] @ x + radius[:, None] * widths).min(0)
    possible = np.where(task.support, reached, np.nan)
    ahead = bound.clip(np.nanmin(possible, axis=0), np.nanmax(possible, axis=0))
    return (np.asarray(task.rewards).T + 0.9 * ahead.reshape(4, -1)).max(axis=0)


@pytest.mark.long
@pytest.mark.parametrize("centred", [True, False])
def test_they_reach_the_solution_of_plain_sweeps_in_far_fewer(centred):
    mdp, agent = (
        gridworld(KEY, 529, d=3),
        ucljax.upac_uclk(0.01 if centred else 0.1, centred=centred, tol=TOL),
    )
    task, carry = mdp.task, ucljax.advance(ucljax.start(KEY, mdp, agent), 300)
    state, sweeps = carry.progress.agent_state, np.zeros(2)
    with jax.numpy_dtype_promotion("strict"):
        for s in range(0, 500, 50):
            before = state.plan
            state, info = agent.update(state, task, s, 0, task.successors[0, s])
            plain, _ = ucljax.ml_evi(task, state.levels, before)
            assert info.converged
            # In some states the bound is a carried one, which depends on the way taken.
            value = np.asarray(state.plan.value)
            change = numpy_backup(task, state.levels, value, centred) - value
            assert np.median(change) - change.min() <= 2 * TOL
            assert np.abs(value - plain.value).mean() < (2e-5 if centred else 2e-3)
            sweeps += int(info.sweeps), int(plain.sweeps)
    assert (6 if centred else 1.5) * sweeps[0] < sweeps[1]


@pytest.mark.long
def test_large_sets_converge_and_stay_optimistic_in_both_forms():
    mdp, agent = gridworld(KEY, 529, d=3), ucljax.upac_uclk()
    carries = both_forms(lambda carry: ucljax.advance(carry, 20), ucljax.start(KEY, mdp, agent))
    native, lockstep = (ucljax.measure(carry)[1] for carry in carries)
    assert_same(native, lockstep)
    assert native.ok & native.covered
    state, _ = agent.update(carries[0].progress.agent_state, mdp.task, 0, 0, 0)
    assert np.all(agent.values(state, mdp.task) >= ucljax.optimal_value(mdp) - 1e-9)
