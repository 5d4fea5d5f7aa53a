"""What every planner shares: a sweep's maximum over actions, the stopping rule, and ties."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

from ucljax.core.arrays import greatest, larger, least, stored
from ucljax.core.checks import check_shapes
from ucljax.core.gradients import highest
from ucljax.core.loops import in_turns, when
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


def checked_tol(tol: ArrayLike | None) -> ArrayLike | None:
    """A user's tolerance, or None for the default."""
    return None if tol is None else positive("tol", tol)


def tolerance(
    gamma: ArrayLike, dtype: DTypeLike, accuracy: ArrayLike, tol: ArrayLike | None = None
) -> Float[Array, ""]:
    """`tol`, by default the one that resolves gaps of `accuracy`, if the dtype can reach it."""
    if tol is None and is_traced(accuracy) and not is_traced(gamma):
        tolerance(gamma, dtype, np.inf)  # the loosest default may be known to be out of reach
    xp = jnp if is_traced(gamma, accuracy, tol) else np
    slack = 1 - xp.asarray(gamma, dtype)
    tol = xp.minimum(1e-4, 0.1 * slack * xp.asarray(accuracy, dtype)) if tol is None else tol
    tol = jnp.asarray(tol, dtype) if xp is jnp else tol
    floor = 4 * float(np.finfo(dtype).eps) / slack
    rule = f"at least 4·H roundings of {np.dtype(dtype)} (raise tol or epsilon, lower gamma"
    rule += ")" if np.dtype(dtype) == np.float64 else f", or {USE_FLOAT64})"
    return checked("the planner's tolerance", tol, lambda t: t >= floor, rule)


def first_iterate(task: Task, tol: ArrayLike, relative: bool = True) -> Iterate:
    """Value iteration before its first sweep: from zero, or from H if values are absolute.

    >>> import jax, ucljax
    >>> task = ucljax.envs.hard(jax.random.key(0), d=2).task
    >>> print(ucljax.first_iterate(task, tol=1e-4, relative=False).value.round(3))
    [10. 10.]
    """
    check_shapes("one task (map a batch with jax.vmap)", rewards=(task.rewards, (None, None)))
    tol = jnp.asarray(positive("tol", tol), task.dtype)
    # The carried bound can crawl: plans on large grids took several times what a contraction needs.
    max_sweeps = 50 * task.horizon * jnp.log(jnp.maximum(task.horizon / tol, 2)) + 8
    first = 0 * tol + (0 if relative else task.horizon)  # a refused tolerance is NaN, and spreads
    return Iterate(
        value=jnp.full(task.value_size, first, task.dtype),
        q=task.rewards.T,
        tol=tol,
        max_sweeps=jnp.minimum(max_sweeps, 2**30).astype(jnp.int32),
        sweeps=jnp.int32(0),
    )


def action_values(task: Task, ahead: Float[Array, " P"]) -> Float[Array, "A S"]:
    """Q = r + γ·`ahead`, where `ahead` stands for P·V by pair.

    >>> import jax, ucljax
    >>> task = ucljax.envs.hard(jax.random.key(0), d=2).task
    >>> print(ucljax.action_values(task, jnp.array([0.0, 0, 10, 10])))
    [[ 0.  1.]
     [ 9. 10.]]
    """
    check_shapes("the task's pairs", ahead=(ahead, [task.rewards.size]))
    return task.rewards.T + task.gamma * task.by_action(ahead)


def finish_sweep[Iterating: Any](
    task: Task, plan: Iterating, q: Float[Array, "A S"], relative: bool = True
) -> tuple[Iterating, PlanStatus]:
    """Take TV = max_a Q as the next V, unless it is within the tolerance of this one.

    The distance is max |TV − V|. For `relative` values, whose least is kept at 0, it is the span.

    >>> import jax, ucljax
    >>> task = ucljax.envs.hard(jax.random.key(0), d=2).task
    >>> plan, status = ucljax.finish_sweep(task, ucljax.first_iterate(task, 1e-4), task.rewards.T)
    >>> print(plan.value, status.done)
    [0. 1.] False
    """
    check_shapes("the task's [A, S]", q=(q, task.rewards.shape[::-1]))
    check_shapes("the task's states", plan=(plan.value, [task.value_size]))
    q = jnp.where(task.allowed.T, q, -jnp.inf)
    backup = task.integrated(stored(greatest(q)))
    change = backup - plan.value
    if relative:
        residual, backup = greatest(change) - least(change), backup - least(backup)
    else:
        residual = greatest(jnp.abs(change))
    sweeps = plan.sweeps + 1
    done = ~(residual > plan.tol) | (sweeps >= plan.max_sweeps)
    plan = plan._replace(value=jnp.where(done, plan.value, backup), q=q, sweeps=sweeps)
    return plan, PlanStatus(done, residual <= plan.tol)


def missing_constant(task: Task, plan: Any) -> Float[Array, ""]:
    """H·max(TV − V): what a finished plan's relative V lacks of the value that it stands for."""
    check_shapes("the task's [A, S]", plan=(plan.q, task.rewards.shape[::-1]))
    return task.horizon * highest(task.integrated(highest(plan.q)) - plan.value)


def absolute_q(task: Task, plan: Any) -> Float[Array, "S A"]:
    """A finished plan's Q, in the user's units."""
    return task.in_user_units(plan.q.T + task.gamma * missing_constant(task, plan))


def is_finite(plan: Any, *others: ArrayLike) -> Bool[Array, ""]:
    """Whether a plan and other arrays are free of NaN and infinity."""
    return jnp.isfinite(
        sum(jnp.sum(part).astype(plan.value.dtype) for part in (plan.value, plan.tol, *others))
    )


def converge[State](
    sweep: Callable[[State], tuple[State, PlanStatus]], state: State, due: ArrayLike = True
) -> tuple[State, PlanStatus, Integer[Array, ""]]:
    """If a plan is `due`, sweep until it is done. Also gives the number of sweeps."""

    def step(planning: Any) -> Any:
        return when(~planning[1].done, lambda p: (*sweep(p[0]), p[2] + 1), planning)

    kept = jnp.logical_not(due)
    return in_turns(lambda p: ~p[1].done, step, (state, PlanStatus(kept, kept), jnp.int32(0)))


def action_order(key: PRNGKeyArray, task: Task) -> Integer[Array, " A"]:
    """A random priority for each action, which settles ties in `greedy`.

    >>> import jax, ucljax
    >>> task = ucljax.envs.hard(jax.random.key(0), d=2).task
    >>> sorted(ucljax.action_order(jax.random.key(1), task).tolist())
    [0, 1]
    """
    # One draw per action, so that padding leaves the order of the real ones alone.
    lots, _ = substream(stream_of(key), jnp.arange(task.rewards.shape[1]))
    return jnp.argsort(jnp.argsort(lots)).astype(jnp.int32)


def greedy(q: Float[Array, "A S"], priority: Integer[Array, " A"]) -> Integer[Array, " S"]:
    """The best action in each state. Among ties, the one of least `priority`.

    That is argmax_a Q, or −1 where Q is NaN.

    >>> import ucljax
    >>> print(ucljax.greedy(jnp.array([[2.0, 5], [1, 5]]), priority=jnp.array([1, 0])))
    [0 1]
    """
    check_shapes("one priority for each action", q=(q, (len(priority), None)))
    tied = q >= larger(jnp.finfo(q.dtype).min, greatest(q))[None] - precision_of(q.dtype).tie
    first = stored(least(jnp.where(tied, priority[:, None], len(q))))
    actions = jnp.arange(len(q), dtype=priority.dtype)[:, None]
    return greatest(jnp.where(priority[:, None] == first[None], actions, -1))
