"""What every planner shares: a sweep's maximum over actions, the stopping rule, and ties."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

from ucljax.core.arrays import greatest, least, stored
from ucljax.core.loops import State, in_turns, when
from ucljax.core.precision import USE_FLOAT64, checked, is_traced, positive, precision_of
from ucljax.core.streams import stream_of, substream
from ucljax.mdp.task import Task


class Iterate(NamedTuple):
    """The state of value iteration. Once it is done, `q` came from `value`."""

    value: Float[Array, " S"]
    q: Float[Array, "A S"]
    tol: Float[Array, ""]
    max_sweeps: Integer[Array, ""]
    sweeps: Integer[Array, ""]


class PlanStatus(NamedTuple):
    """A plan that is done but has not converged ran into its limit of sweeps."""

    done: Bool[Array, ""]
    converged: Bool[Array, ""]


Iterating = TypeVar("Iterating", bound=Any)  # an `Iterate`, or a tuple that has its fields


def checked_tol(tol: ArrayLike | None) -> ArrayLike | None:
    """A user's tolerance, or None for the default."""
    return None if tol is None else positive("tol", tol)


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


def first_iterate(task: Task, tol: ArrayLike, relative: bool = True) -> Iterate:
    """Value iteration before its first sweep: from zero, or from H if values are absolute."""
    tol = jnp.asarray(tol, task.dtype)
    # The carried bound can crawl: plans on large grids took several times what a contraction needs.
    max_sweeps = 50 * task.horizon * jnp.log(jnp.maximum(task.horizon / tol, 2)) + 8
    return Iterate(
        value=jnp.full(task.states, 0 if relative else task.horizon, task.dtype),
        q=task.rewards.T,
        tol=tol,
        max_sweeps=jnp.minimum(max_sweeps, 2**30).astype(jnp.int32),
        sweeps=jnp.int32(0),
    )


def action_values(task: Task, ahead: Float[Array, " P"]) -> Float[Array, "A S"]:
    """Q = r + γ·`ahead`, where `ahead` stands for P·V."""
    return task.rewards.T + task.gamma * task.by_action(ahead)


def finish_sweep(
    task: Task, plan: Iterating, q: Float[Array, "A S"], relative: bool = True
) -> tuple[Iterating, PlanStatus]:
    """Take Q's maximum as the next V, unless it is within the tolerance of this one."""
    q = jnp.where(task.allowed.T, q, -jnp.inf)
    backup = stored(greatest(q))
    change = backup - plan.value
    if relative:
        residual, backup = greatest(change) - least(change), backup - least(backup)
    else:
        residual = greatest(jnp.abs(change))
    sweeps = plan.sweeps + 1
    done = ~(residual > plan.tol) | (sweeps >= plan.max_sweeps)
    plan = plan._replace(value=jnp.where(done, plan.value, backup), q=q, sweeps=sweeps)
    return plan, PlanStatus(done, residual <= plan.tol)


def is_finite(plan: Any, *others: ArrayLike) -> Bool[Array, ""]:
    """Whether a plan and other arrays are free of NaN and infinity."""
    return jnp.isfinite(sum(map(jnp.sum, (plan.value, plan.tol, *others))))


def converge(
    sweep: Callable[[State], tuple[State, PlanStatus]], state: State, due: ArrayLike = True
) -> tuple[State, PlanStatus, Integer[Array, ""]]:
    """If a plan is `due`, sweep until it is done. Also gives the number of sweeps."""

    def step(planning: Any) -> Any:
        return when(~planning[1].done, lambda p: (*sweep(p[0]), p[2] + 1), planning)

    kept = jnp.logical_not(due)
    return in_turns(lambda p: ~p[1].done, step, (state, PlanStatus(kept, kept), jnp.int32(0)))


def action_order(key: PRNGKeyArray, task: Task) -> Integer[Array, " A"]:
    """A random priority for each action, which settles ties."""
    # One draw per action, so that padding leaves the order of the real ones alone.
    lots, _ = substream(stream_of(key), jnp.arange(task.rewards.shape[1]))
    return jnp.argsort(jnp.argsort(lots)).astype(jnp.int32)


def greedy(q: Float[Array, "A S"], priority: Integer[Array, " A"]) -> Integer[Array, " S"]:
    """The best action in each state. Among ties, the one of least `priority`."""
    tied = q >= greatest(q)[None] - precision_of(q.dtype).tie
    first = stored(least(jnp.where(tied, priority[:, None], len(q))))
    actions = jnp.arange(len(q), dtype=priority.dtype)[:, None]
    return greatest(jnp.where(priority[:, None] == first[None], actions, 0))
