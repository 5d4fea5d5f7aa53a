"""Multi-level extended value iteration (ML-EVI), one sweep at a time."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Integer

from ucljax.confidence import Levels
from ucljax.core.arrays import larger, smaller, stored
from ucljax.core.loops import when
from ucljax.mdp.task import Task
from ucljax.planning.bounds import Screen, blank_screen, least_bound
from ucljax.planning.dual import Planner, Tightening, first_tightening, least_valid_bound
from ucljax.planning.iteration import PlanStatus, action_values, finish_sweep, first_iterate


class Memo(NamedTuple):
    """The last V that was swept, with its k and x. Each plan begins by sweeping it again."""

    value: Float[Array, " S"]
    known: Float[Array, " #P"]
    x: Float[Array, "n #P"]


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
    memo: Memo
    tightening: Tightening | None  # None: the closed form alone


def first_plan(
    task: Task,
    tol: ArrayLike,
    centred: bool = True,
    planner: Planner | None = None,
    levels: int = 1,
) -> Plan:
    """The planner before round one. A `planner` tightens the bounds of a stack of `levels`."""
    coordinates, pairs = task.coordinates(centred), task.rewards.size
    return Plan(
        **first_iterate(task, tol, centred)._asdict(),
        anchor=jnp.zeros((len(coordinates.base), pairs), task.dtype),
        anchor_bound=jnp.full(pairs, jnp.inf, task.dtype),
        screen=blank_screen(coordinates.features[0], pairs),
        memo=Memo(
            jnp.full(task.states, jnp.nan, task.dtype), coordinates.base[0], coordinates.features[0]
        ),
        tightening=first_tightening(planner, task, levels) if planner else None,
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
    memo = when(
        jnp.any(plan.value != plan.memo.value),
        lambda _: Memo(plan.value, *task.coordinates(centred).regressors(reached)),
        plan.memo,
    )
    _, known, x = memo
    high = task.support_max(reached)
    ceiling = jnp.broadcast_to(high - known, plan.anchor_bound.shape)
    bound, screen = least_bound(levels, plan.screen, x, ceiling)
    if (tightening := plan.tightening) is not None:
        tight, tightening = least_valid_bound(task, centred, levels, tightening, x)
        bound = smaller(tight, bound)
    fresh = larger(task.support_min(reached), jnp.where(bound >= ceiling, high, known + bound))

    # The ellipsoid holds non-kernels, so `fresh` is not monotone in V and alone can cycle.
    carried = stored(plan.anchor_bound + task.support_max(reached - plan.anchor))
    renew = fresh <= carried
    plan = plan._replace(
        anchor=jnp.where(renew[None], reached, plan.anchor),
        anchor_bound=jnp.where(renew, fresh, plan.anchor_bound),
        screen=screen,
        memo=memo,
        tightening=tightening,
    )
    return finish_sweep(task, plan, action_values(task, smaller(carried, fresh)), centred)


def ml_evi(task: Task, levels: Levels, plan: Plan, centred: bool = True) -> tuple[Plan, PlanStatus]:
    """Plan to convergence over any stack of levels, starting from the V of `plan`."""
    # The caller may have changed the task.
    plan = plan._replace(memo=plan.memo._replace(value=jnp.full_like(plan.value, jnp.nan)))
    return lax.while_loop(
        lambda state: ~state[1].done,
        lambda state: evi_sweep(task, levels, state[0], centred),
        (reopen(plan), PlanStatus(jnp.array(False), jnp.array(False))),
    )


def optimistic_value(task: Task, plan: Plan) -> Float[Array, " S"]:
    """V + H·max(TV − V) of a finished plan: at least V* whenever the sets cover θ*."""
    value = plan.value + task.horizon * jnp.max(plan.q.max(axis=0) - plan.value)
    return task.in_user_units(value)
