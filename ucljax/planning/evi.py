"""Multi-level extended value iteration (ML-EVI), one sweep at a time."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer

from ucljax.confidence import Levels
from ucljax.core.arrays import greatest, larger, least, smaller, stored
from ucljax.core.precision import USE_FLOAT64, checked, is_traced, precision_of
from ucljax.mdp.task import Task
from ucljax.planning.bounds import Screen, blank_screen, least_bound


class Plan(NamedTuple):
    """The planner's state. Once it is done, `value` is V_t and `q` came from it."""

    value: Float[Array, " S"]  # relative when centred
    q: Float[Array, "A S"]
    anchor: Float[Array, "K P"]  # W at each successor
    anchor_bound: Float[Array, " P"]  # u ≥ P·W
    screen: Screen
    tol: Float[Array, ""]
    max_sweeps: Integer[Array, ""]
    sweeps: Integer[Array, ""]


class PlanStatus(NamedTuple):
    """A plan that is done but has not converged ran into its limit of sweeps."""

    done: Bool[Array, ""]
    converged: Bool[Array, ""]


def tolerance(
    gamma: ArrayLike, dtype: DTypeLike, accuracy: ArrayLike, tol: ArrayLike | None = None
) -> Float[Array, ""]:
    """`tol`, by default the one that resolves gaps of `accuracy`, if the dtype can reach it."""
    xp = jnp if is_traced(gamma, accuracy, tol) else np
    slack = 1 - xp.asarray(gamma, dtype)
    if tol is None:
        tol = xp.minimum(1e-4, 0.1 * slack * xp.asarray(accuracy, dtype))
    floor = 4 * np.finfo(dtype).eps / slack
    rule = f"at least 4·H roundings of {np.dtype(dtype)} (raise tol or epsilon, lower gamma"
    rule += ")" if np.dtype(dtype) == np.float64 else f", or {USE_FLOAT64})"
    return checked("the planner's tolerance", tol, lambda t: t >= floor, rule)


def first_plan(task: Task, tol: ArrayLike, centred: bool = True) -> Plan:
    """The planner before round one."""
    coordinates = task.centred if centred else task.raw
    tol, pairs = jnp.asarray(tol, task.dtype), task.rewards.size
    # The carried bound can crawl: plans on large grids took several times what a contraction needs.
    max_sweeps = 50 * task.horizon * jnp.log(jnp.maximum(task.horizon / tol, 2)) + 8
    return Plan(
        value=jnp.full(task.states, 0 if centred else task.horizon, task.dtype),
        q=task.rewards.T,
        anchor=jnp.zeros((len(coordinates.base), pairs), task.dtype),
        anchor_bound=jnp.full(pairs, jnp.inf, task.dtype),
        screen=blank_screen(coordinates.features[0], pairs),
        tol=tol,
        max_sweeps=jnp.minimum(max_sweeps, 2**30).astype(jnp.int32),
        sweeps=jnp.int32(0),
    )


def reopen(plan: Plan, changed: Integer[ArrayLike, ""] = 0) -> Plan:
    """Start a new plan from the last one's V, after the levels from index `changed` up moved."""
    return plan._replace(
        anchor_bound=jnp.full_like(plan.anchor_bound, jnp.inf),
        screen=plan.screen._replace(dormant=jnp.minimum(plan.screen.dormant, changed)),
        sweeps=jnp.zeros_like(plan.sweeps),
    )


def evi_sweep(
    task: Task, levels: Levels, plan: Plan, centred: bool = True
) -> tuple[Plan, PlanStatus]:
    """One optimistic backup of every pair: Q = r + γ·min(fresh, carried)."""
    reached = task.at_successors(plan.value)
    known, x = (task.centred if centred else task.raw).regressors(reached)
    high = task.support_max(reached)
    ceiling = jnp.broadcast_to(high - known, plan.anchor_bound.shape)
    bound, screen = least_bound(levels, plan.screen, x, ceiling)
    fresh = larger(task.support_min(reached), jnp.where(bound >= ceiling, high, known + bound))

    # The ellipsoid holds non-kernels, so `fresh` is not monotone in V and alone can cycle.
    carried = stored(plan.anchor_bound + task.support_max(reached - plan.anchor))
    renew = fresh <= carried
    q = task.rewards.T + task.gamma * task.by_action(smaller(carried, fresh))
    q = jnp.where(task.allowed[:, None], q, -jnp.inf)

    backup = stored(greatest(q))
    change = backup - plan.value
    if centred:
        residual, backup = greatest(change) - least(change), backup - least(backup)
    else:
        residual = greatest(jnp.abs(change))
    sweeps = plan.sweeps + 1
    done = ~(residual > plan.tol) | (sweeps >= plan.max_sweeps)
    plan = plan._replace(
        value=jnp.where(done, plan.value, backup),
        q=q,
        anchor=jnp.where(renew[None], reached, plan.anchor),
        anchor_bound=jnp.where(renew, fresh, plan.anchor_bound),
        screen=screen,
        sweeps=sweeps,
    )
    return plan, PlanStatus(done, residual <= plan.tol)


def ml_evi(task: Task, levels: Levels, plan: Plan, centred: bool = True) -> tuple[Plan, PlanStatus]:
    """Plan to convergence over any stack of levels, starting from the V of `plan`."""
    return lax.while_loop(
        lambda state: ~state[1].done,
        lambda state: evi_sweep(task, levels, state[0], centred),
        (reopen(plan), PlanStatus(jnp.array(False), jnp.array(False))),
    )


def greedy(q: Float[Array, "A S"], priority: Integer[Array, " A"]) -> Integer[Array, " S"]:
    """The best action in each state. Among ties, the one of least `priority`."""
    tied = q >= greatest(q)[None] - precision_of(q.dtype).tie
    first = stored(least(jnp.where(tied, priority[:, None], len(q))))
    actions = jnp.arange(len(q), dtype=priority.dtype)[:, None]
    return greatest(jnp.where(priority[:, None] == first[None], actions, 0))


def optimistic_value(task: Task, plan: Plan) -> Float[Array, " S"]:
    """V + H·max(TV − V) of a finished plan: at least V* whenever the sets cover θ*."""
    value = plan.value + task.horizon * jnp.max(plan.q.max(axis=0) - plan.value)
    return task.in_user_units(value)
