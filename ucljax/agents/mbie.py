"""MBIE-EB (Strehl and Littman 2008): the empirical kernel and a bonus, blind to features."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

from ucljax.agents.protocol import Agent, Transitions
from ucljax.core.arrays import contract, greatest, larger, least, put, smaller, stored, take
from ucljax.core.loops import fold
from ucljax.core.precision import non_negative, precision_of, probability
from ucljax.mdp.model import MDP
from ucljax.mdp.task import Task
from ucljax.mdp.values import solve
from ucljax.planning import iteration
from ucljax.planning.iteration import Iterate, PlanStatus


class State(NamedTuple):
    """Everything that MBIE-EB carries from round to round."""

    counts: Float[Array, "K P"]
    visits: Float[Array, " P"]
    bonuses: Float[Array, " P"]  # infinite for an untried pair
    plan: Iterate
    priority: Integer[Array, " A"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MbieEb(Agent[State]):
    """The agent that `mbie_eb` makes."""

    radius_scale: ArrayLike
    delta: ArrayLike
    bonus: ArrayLike | None
    tol: ArrayLike | None

    def prior(self, key: PRNGKeyArray, task: Task, accuracy: Float[ArrayLike, ""]) -> State:
        counts = jnp.zeros((len(task.raw.base), task.rewards.size), task.dtype)
        tol = iteration.tolerance(task.gamma, task.dtype, accuracy, self.tol)
        plan = iteration.first_iterate(task, tol, relative=False)
        order = iteration.action_order(key, task)
        return State(counts, counts[0], counts[0] + jnp.inf, plan, order)

    def _bonus(self, task: Task, visits: Float[Array, ""]) -> Float[Array, ""]:
        if self.bonus is None:
            pairs = jnp.broadcast_to(task.allowed, task.rewards.shape).sum(dtype=task.dtype)
            events = pairs * visits * (visits + 1)
            constant = task.horizon / 2 * jnp.sqrt(2 * jnp.log(events / self.delta))
        else:
            constant = jnp.asarray(self.bonus) / task.units.scale
        bonus = (self.radius_scale * constant / jnp.sqrt(visits)).astype(task.dtype)
        return jnp.where(visits > 0, bonus, jnp.inf)

    def _ahead(self, state: State, task: Task, value: Float[Array, " S"]) -> Float[Array, " P"]:
        return contract(state.counts, task.at_successors(value)) / larger(state.visits, 1)

    def plan_step(self, state: State, task: Task) -> tuple[State, PlanStatus]:
        q = iteration.action_values(task, stored(self._ahead(state, task, state.plan.value)))
        # No value exceeds H, or a bonus would make tried pairs look better than untried ones.
        q = smaller(task.horizon, q + task.by_action(state.bonuses))
        plan, status = iteration.finish_sweep(task, state.plan, q, relative=False)

        # A change that all states share would recur for ever, shrinking by γ: add the whole series.
        change = plan.value - state.plan.value
        shared = larger(least(change), 0) + smaller(greatest(change), 0)
        shift = jnp.where(greatest(plan.value) < task.horizon, (task.horizon - 1) * shared, 0)
        value = smaller(task.horizon, plan.value + stored(shift))
        return state._replace(plan=plan._replace(value=value)), status

    def observe(self, state: State, task: Task, transitions: Transitions) -> tuple[State, Array]:
        def count(state: State, row: Transitions) -> State:
            pair = task.pair(row.states, row.actions)
            matches = task.leads_to(pair, row.next_states)
            if task.successors is not None:  # a state may fill several slots
                slots = jnp.arange(len(matches))[:, None]
                matches &= slots == jnp.argmax(matches, axis=0)[None]
            seen = jnp.where(matches, row.counts[None], 0).sum(axis=1).astype(task.dtype)
            column = stored(take(state.counts, pair, axis=1) + seen)
            return state._replace(
                counts=put(state.counts, pair, column, axis=1),
                visits=put(state.visits, pair, column.sum()),
                bonuses=put(state.bonuses, pair, self._bonus(task, column.sum())),
            )

        state = fold(count, state, transitions)
        plan = state.plan._replace(sweeps=jnp.int32(0))
        return state._replace(plan=plan), jnp.zeros_like(transitions.states)

    def gain(self, state: State, task: Task, s: Array, action: Array) -> Float[Array, ""]:
        return 1 / larger(take(state.visits, task.pair(s, action)), 1)

    def covers(self, state: State, task: Task, theta: Float[Array, "d B"]) -> Bool[Array, ""]:
        return self.covers_model(state, MDP(task, theta, jnp.zeros(task.states, task.dtype)))

    def covers_model(self, state: State, mdp: MDP) -> Bool[Array, ""]:
        """Whether every bonus covers its pair's error in P·V*, which is what optimism needs."""
        task, best = mdp.task, solve(mdp).value
        error = contract(mdp.kernel, task.at_successors(best)) - self._ahead(state, task, best)
        return jnp.all(error <= state.bonuses + precision_of(task.dtype).negligible * task.horizon)

    def values(self, state: State, task: Task) -> Float[Array, " S"]:
        return task.in_user_units(state.plan.value)

    def q_values(self, state: State, task: Task) -> Float[Array, "S A"]:
        return task.in_user_units(state.plan.q.T)

    def policy(self, state: State, task: Task) -> Integer[Array, " S"]:
        return iteration.greedy(state.plan.q, state.priority)

    def check(self, gamma: ArrayLike, dtype: DTypeLike, accuracy: ArrayLike) -> None:
        iteration.tolerance(gamma, dtype, accuracy, self.tol)

    def sound(self, state: State, task: Task) -> Bool[Array, ""]:
        within_limit = state.visits.sum() <= precision_of(task.dtype).max_rounds
        finite = iteration.is_finite(state.plan, self.radius_scale)
        return finite & within_limit & ~jnp.isnan(state.bonuses.sum())


def mbie_eb(
    radius_scale: ArrayLike = 1.0,
    *,
    delta: ArrayLike = 0.05,
    bonus: ArrayLike | None = None,
    tol: ArrayLike | None = None,
) -> MbieEb:
    """MBIE-EB, whose bonus is radius_scale·C/√n(s,a).

    C is Hoeffding's (H/2)·√(2·log(SA·n(n+1)/δ)), or the constant `bonus`, in the user's units.

    >>> import jax, ucljax
    >>> task, agent = ucljax.envs.hard(jax.random.key(0), d=3).task, ucljax.mbie_eb()
    >>> print(agent.values(agent.init(jax.random.key(1), task), task).round(2))
    [10. 10.]
    """
    return MbieEb(
        radius_scale=non_negative("radius_scale", radius_scale),
        delta=probability("delta", delta),
        bonus=None if bonus is None else non_negative("bonus", bonus),
        tol=iteration.checked_tol(tol),
    )
