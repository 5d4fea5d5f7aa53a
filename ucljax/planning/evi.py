"""Multi-level extended value iteration (ML-EVI), one sweep at a time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Integer

from ucljax.confidence.levels import Levels
from ucljax.confidence.packed import is_wide
from ucljax.core.arrays import larger, smaller, stored
from ucljax.core.checks import check_shapes
from ucljax.core.forms import seed_kernel
from ucljax.core.gradients import differentiated_as, fixed_point
from ucljax.core.precision import counter
from ucljax.core.sharding import local
from ucljax.mdp.features import Features, Memo, Regressors
from ucljax.mdp.task import Task
from ucljax.planning import iteration
from ucljax.planning.blockwise import Blockwise
from ucljax.planning.bounds import Bound, ClosedForm, Reversible, Screened
from ucljax.planning.dual import Planner, Tightened
from ucljax.planning.iteration import PlanStatus, converge, finish_sweep, first_iterate

_REPLAYED = 100  # sweeps that a derivative follows one by one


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
    """The planner before round one: V = 0, or H if not `centred`, and a tolerance on TV − V.

    A `planner` tightens the bounds of a stack of so many `levels`. See `ml_evi` for its use.

    >>> import jax, ucljax
    >>> print(ucljax.first_plan(ucljax.envs.hard(jax.random.key(0)).task, tol=1e-4).value)
    [0. 0.]
    """
    memo, pairs = Memo.blank(Features(centred), task), task.rewards.size
    bound: Bound = ClosedForm() if levels == 1 else Screened.blank(memo.regressors[1], pairs)
    if levels and is_wide(levels, len(memo.regressors[1]), len(task.blocks)):
        bound = Blockwise.blank(memo.regressors[1], levels, pairs)
    if planner:
        planner.check(task)
        multipliers = jnp.stack([planner.cold_start(task, len(memo.regressors[1]))] * (levels or 1))
        bound = Tightened(bound, multipliers, jnp.int32(0), counter(), planner, memo.features)
    anchor = jnp.zeros((len(task.raw.base), pairs), task.dtype)
    return Plan(*first_iterate(task, tol, centred), anchor, anchor[0] + jnp.inf, memo, bound)


def reopen(plan: Plan, changed: Integer[ArrayLike, ""] = 0, blocks: Array | None = None) -> Plan:
    """Start a new plan from the last one's V, after the levels from index `changed` up moved.

    They moved in the listed `blocks`, by default in all.
    """
    return plan._replace(
        anchor_bound=jnp.full_like(plan.anchor_bound, jnp.inf),
        bound=plan.bound.after_update(changed, blocks),
        sweeps=jnp.zeros_like(plan.sweeps),
    )


def _fresh(
    task: Task, levels: Levels, bound: Bound, reached: Array, regressors: Regressors
) -> tuple[Float[Array, " P"], Bound]:
    """min_l max over set l of P·V, clipped to the range of V, which is `reached` at successors."""
    known, x = regressors
    low, high = task.support_min(reached), task.support_max(reached)
    ceiling = jnp.broadcast_to(high - known, task.rewards.size)
    unknown, bound = bound.least(task, levels, x, ceiling)
    return stored(larger(low, jnp.where(unknown >= ceiling, high, known + unknown))), bound


@local
def evi_sweep(task: Task, levels: Levels, plan: Plan) -> tuple[Plan, PlanStatus]:
    """One optimistic backup of every pair: Q = r + γ·min(fresh, carried).

    `fresh` is min_l max over θ in set l of ⟨θ, φ_V⟩, clipped to the range of V. `carried` is
    u + max(V − W), for an earlier W of this plan and its bound u on P·W.

    >>> import jax, ucljax
    >>> task = ucljax.envs.hard(jax.random.key(0), d=3).task
    >>> levels = ucljax.prior_levels(ucljax.upac_uclk().schedule(task), size=4, features=2)
    >>> plan, status = ucljax.evi_sweep(task, levels, ucljax.first_plan(task, tol=1e-4))
    >>> print(plan.value, status.done)
    [0. 1.] False
    """
    features = plan.memo.features.coordinates(task).features.shape[1]
    check_shapes(
        f"a task with {features} features in each of {len(task.blocks)} blocks",
        levels=(levels.estimate, (None, features, len(task.blocks))),
        plan=(plan.anchor, (len(task.raw.base), task.rewards.size)),
    )
    reached = task.at_successors(plan.value)
    regressors, memo = plan.memo.at_all_pairs(task, plan.value, reached)
    return _backup(task, levels, plan._replace(memo=memo), reached, regressors)


def _backup(
    task: Task, levels: Levels, plan: Plan, reached: Array, regressors: Regressors
) -> tuple[Plan, PlanStatus]:
    fresh, bound = _fresh(task, levels, plan.bound, reached, regressors)

    # The ellipsoid holds non-kernels, so `fresh` is not monotone in V and alone can cycle.
    carried = stored(plan.anchor_bound + task.support_max(reached - plan.anchor))
    renew = fresh <= carried
    anchor = jnp.where(renew[None], reached, plan.anchor)
    anchor_bound = jnp.where(renew, fresh, plan.anchor_bound)
    plan = plan._replace(anchor=anchor, anchor_bound=anchor_bound, bound=bound)
    q = iteration.action_values(task, smaller(carried, fresh))
    return finish_sweep(task, plan, q, relative=plan.memo.features.centred)


def optimistic_q(
    task: Task, levels: Levels, value: Array, features: Features, planner: Planner | None
) -> Float[Array, "A S"]:
    """Q under a V that was planned on other states, so that no bound is carried."""
    bound: Bound = ClosedForm()
    if planner:
        bound = first_plan(task, 1.0, features.centred, planner, levels.size).bound
    reached = task.at_successors(value)
    fresh, _ = _fresh(task, levels, bound, reached, features.at_all_pairs(task, reached))
    return iteration.action_values(task, fresh)


def ml_evi(task: Task, levels: Levels, plan: Plan) -> tuple[Plan, PlanStatus]:
    """Solve V = max_a [r + γ·min_l max over θ in set l of ⟨θ, φ_V⟩], from the V of `plan`.

    It repeats `evi_sweep` to convergence. The derivatives of the plan's `value` and `q` are those
    of the equation's solution.

    >>> import jax, ucljax
    >>> task = ucljax.envs.hard(jax.random.key(0), d=3).task
    >>> levels = ucljax.prior_levels(ucljax.upac_uclk().schedule(task), size=4, features=2)
    >>> plan, status = ucljax.ml_evi(task, levels, ucljax.first_plan(task, tol=1e-4))
    >>> print(ucljax.optimistic_value(task, plan).round(2), status.converged)
    [8.26 9.17] True
    """
    return _ml_evi(task, levels, plan)


def _replay(task: Task, levels: Levels, first: Plan, sweeps: Array) -> Plan:
    """The first `sweeps` of a plan, up to `_REPLAYED`, in a loop that has a reverse mode."""

    def sweep(plan: Plan) -> Plan:
        reached = task.at_successors(plan.value)
        regressors = plan.memo.features.at_all_pairs(task, reached)
        return _backup(task, levels, plan, reached, regressors)[0]

    @jax.checkpoint
    def step(plan: Plan, _: None) -> tuple[Plan, None]:
        return lax.cond(plan.sweeps < sweeps, sweep, lambda plan: plan, plan), None

    return lax.scan(step, reopen(first._replace(bound=Reversible())), length=_REPLAYED)[0]


def _at_fixed_point(result: Any, task: Task, levels: Levels, first: Plan) -> Any:
    plan, status = result
    if isinstance(plan.bound, Tightened):
        raise ValueError("only the closed-form planner can be differentiated")
    # A carried bound rests on an earlier iterate W, whose derivative no equation gives. An early W
    # is computed again. A late one is so near V that it is taken to move with it.
    early, features = _replay(task, levels, first, plan.sweeps), plan.memo.features
    lag = lax.stop_gradient(plan.anchor - task.at_successors(plan.value))
    kept = jnp.abs(early.anchor - plan.anchor).max(axis=0) < 1e-3 * jnp.abs(lag).max(axis=0)

    def sweep(value: Array) -> Plan:
        reached = task.at_successors(value)
        near = reached + lag
        fresh, _ = _fresh(task, levels, Reversible(), near, features.at_all_pairs(task, near))
        carried = early.anchor_bound + task.support_max(reached - early.anchor)
        q = iteration.action_values(task, jnp.where(kept, carried, fresh - task.support_min(lag)))
        endless = plan._replace(value=value, tol=-jnp.ones_like(plan.tol), sweeps=jnp.int32(0))
        return finish_sweep(task, endless, q, relative=features.centred)[0]

    value = fixed_point(lambda value: sweep(value).value, plan.value)
    return plan._replace(value=value, q=sweep(value).q), status


@differentiated_as(_at_fixed_point)
@seed_kernel
def _ml_evi(task: Task, levels: Levels, plan: Plan) -> tuple[Plan, PlanStatus]:
    plan = plan._replace(memo=Memo.blank(plan.memo.features, task))  # the task may be another
    return converge(lambda plan: evi_sweep(task, levels, plan), reopen(plan))[:2]


def optimistic_value(task: Task, plan: Plan) -> Float[Array, " S"]:
    """Ṽ = V + H·max(TV − V) of a finished plan, in the user's units.

    It is at least V* whenever the sets cover θ*. With sets of radius 0 around θ*, it is V*:

    >>> import jax, ucljax
    >>> mdp = ucljax.envs.hard(jax.random.key(0), d=2)
    >>> levels = ucljax.prior_levels(ucljax.upac_uclk(0.0).schedule(mdp.task), size=1, features=1)
    >>> levels = levels._replace(estimate=mdp.theta[None, :1])
    >>> plan, _ = ucljax.ml_evi(mdp.task, levels, ucljax.first_plan(mdp.task, tol=1e-5))
    >>> print(ucljax.optimistic_value(mdp.task, plan).round(2), ucljax.optimal_value(mdp).round(2))
    [4.15 7.23] [4.15 7.23]
    """
    return task.in_user_units(plan.value + iteration.missing_constant(task, plan))
