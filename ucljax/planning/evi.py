"""Multi-level extended value iteration (ML-EVI), one sweep at a time."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer

from ucljax.confidence.levels import Levels
from ucljax.core.arrays import larger, smaller, stored
from ucljax.core.forms import seed_kernel
from ucljax.core.precision import counter
from ucljax.mdp.features import Features, Memo
from ucljax.mdp.task import Task
from ucljax.planning import iteration
from ucljax.planning.bounds import Bound, ClosedForm, Screened
from ucljax.planning.dual import Planner, Tightened
from ucljax.planning.iteration import PlanStatus, converge, finish_sweep, first_iterate


class Plan(NamedTuple):
    """An `Iterate`, and the parts of its sweeps. Once it is done, `value` is V_t."""

    value: Float[Array, " S"]  # relative when centred
    q: Float[Array, "A S"]
    tol: Float[Array, ""]
    max_sweeps: Integer[Array, ""]
    sweeps: Integer[Array, ""]
    anchor: Float[Array, "K P"]  # W at each successor
    anchor_bound: Float[Array, " P"]  # u ≥ P·W
    memo: Memo
    bound: Bound


def first_plan(
    task: Task,
    tol: ArrayLike,
    centred: bool = True,
    planner: Planner | None = None,
    levels: int | None = None,
) -> Plan:
    """The planner before round one. A `planner` tightens the bounds of a stack of `levels`."""
    memo, pairs = Memo.blank(Features(centred), task), task.rewards.size
    bound: Bound = ClosedForm() if levels == 1 else Screened.blank(memo.regressors[1], pairs)
    if planner:
        planner.check(task)
        cold = planner.cold_start(task)
        multipliers = None if cold is None else jnp.stack([cold] * (levels or 1))
        bound = Tightened(bound, multipliers, counter(), planner, memo.features)
    anchor = jnp.zeros((len(task.raw.base), pairs), task.dtype)
    return Plan(*first_iterate(task, tol, centred), anchor, anchor[0] + jnp.inf, memo, bound)


def reopen(plan: Plan, changed: Integer[ArrayLike, ""] = 0) -> Plan:
    """Start a new plan from the last one's V, after the levels from index `changed` up moved."""
    return plan._replace(
        anchor_bound=jnp.full_like(plan.anchor_bound, jnp.inf),
        bound=plan.bound.after_update(changed),
        sweeps=jnp.zeros_like(plan.sweeps),
    )


def evi_sweep(task: Task, levels: Levels, plan: Plan) -> tuple[Plan, PlanStatus]:
    """One optimistic backup of every pair: Q = r + γ·min(fresh, carried)."""
    reached = task.at_successors(plan.value)
    low, high = task.support_min(reached), task.support_max(reached)
    (known, x), memo = plan.memo.at_all_pairs(task, plan.value, reached)
    ceiling = jnp.broadcast_to(high - known, plan.anchor_bound.shape)
    unknown, bound = plan.bound.least(task, levels, x, ceiling)
    fresh = larger(low, jnp.where(unknown >= ceiling, high, known + unknown))

    # The ellipsoid holds non-kernels, so `fresh` is not monotone in V and alone can cycle.
    carried = stored(plan.anchor_bound + task.support_max(reached - plan.anchor))
    renew = fresh <= carried
    anchor = jnp.where(renew[None], reached, plan.anchor)
    anchor_bound = jnp.where(renew, fresh, plan.anchor_bound)
    plan = plan._replace(anchor=anchor, anchor_bound=anchor_bound, memo=memo, bound=bound)
    q = iteration.action_values(task, smaller(carried, fresh))
    return finish_sweep(task, plan, q, relative=memo.features.centred)


def ml_evi(task: Task, levels: Levels, plan: Plan) -> tuple[Plan, PlanStatus]:
    """Plan to convergence over any stack of levels, starting from the V of `plan`."""
    return _ml_evi(task, levels, plan)


@seed_kernel
def _ml_evi(task: Task, levels: Levels, plan: Plan) -> tuple[Plan, PlanStatus]:
    plan = plan._replace(memo=Memo.blank(plan.memo.features, task))  # the task may be another
    return converge(lambda plan: evi_sweep(task, levels, plan), reopen(plan))[:2]


def optimistic_value(task: Task, plan: Plan) -> Float[Array, " S"]:
    """V + H·max(TV − V) of a finished plan: at least V* whenever the sets cover θ*."""
    value = plan.value + task.horizon * jnp.max(plan.q.max(axis=0) - plan.value)
    return task.in_user_units(value)
