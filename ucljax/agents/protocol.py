"""The agent protocol: all that the simulator knows of an agent."""

import abc
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

from ucljax.confidence.levels import Schedule
from ucljax.core.arrays import take
from ucljax.core.checks import checked_index
from ucljax.core.forms import seed_kernel
from ucljax.core.in_place import in_place
from ucljax.core.streams import Stream
from ucljax.mdp.model import MDP
from ucljax.mdp.sources import Site
from ucljax.mdp.task import Task
from ucljax.planning.iteration import PlanStatus, converge

STATIC = {"static": True}  # marks a field that is compiled in, where the others are traced


class Transitions(NamedTuple):
    """M pairs, and how often each led to each of J next states."""

    states: Integer[Array, " M"]
    actions: Integer[Array, " M"]
    next_states: Integer[Array, "M J"]
    counts: Integer[Array, "M J"]

    @classmethod
    def single(cls, state: Any, action: ArrayLike, next_state: Any) -> "Transitions":
        """One transition, between two indices or two `Site`s."""
        parts = (state, action, next_state)
        arrays = [x if isinstance(x, Site) else jnp.asarray(x, jnp.int32) for x in parts]
        s, a, reached = jax.tree.map(lambda x: jnp.asarray(x)[None], arrays)
        return cls(s, a, jax.tree.map(lambda x: x[None], reached), jnp.ones((1, 1), int))


class Usage(NamedTuple):
    """How far an agent has filled its stack of levels."""

    active_levels: Integer[Array, ""]
    level_samples: Integer[Array, " L"]
    overflow: Integer[Array, ""]  # samples that belonged past the last level
    empty_sets: Integer[Array, ""] | None = None  # counted by the planners that can tell


class Info(NamedTuple):
    """What one `update` did."""

    level: Integer[Array, ""]  # l_t, or 0 for a sample that taught nothing
    sweeps: Integer[Array, ""]
    converged: Bool[Array, ""]
    ok: Bool[Array, ""]  # a valid transition, a converged plan, and sound numbers


class Agent[State](abc.ABC):
    """An algorithm, as a pytree: its numbers are traced and its functions static."""

    @abc.abstractmethod
    def prior(self, key: PRNGKeyArray, task: Task, accuracy: Float[ArrayLike, ""]) -> State:
        """The state before any planning. Gaps as small as `accuracy` will be measured."""

    @abc.abstractmethod
    def plan_step(self, state: State, task: Task) -> tuple[State, PlanStatus]:
        """One sweep of planning."""

    def act(self, state: State, task: Task, s: ArrayLike) -> Integer[Array, ""]:
        """The action in state s, once the plan is done. An agent defines this or `policy`."""
        if type(self).policy is Agent.policy:
            raise TypeError(f"{type(self).__name__} must define act or policy")
        return take(self.policy(state, task), checked_index("s", s, task.states))

    def policy(self, state: State, task: Task) -> Integer[Array, " S"]:
        """The action in each state."""
        if task.sources is not None:
            raise ValueError("a policy has no table where states cannot be listed: use act")
        return jax.vmap(lambda s: self.act(state, task, s))(task.listed_states)

    @abc.abstractmethod
    def observe(
        self, state: State, task: Task, transitions: Transitions
    ) -> tuple[State, Integer[Array, " M"]]:
        """Learn, and open a new plan. Also gives each pair's level, 0 where it has none."""

    def needs_plan(self, state: State) -> Bool[Array, ""] | bool:
        """False while the agent keeps its last plan, so that `plan_step` is not called."""
        return True

    def gain(self, state: State, task: Task, s: Array, action: Array) -> Float[Array, ""]:
        """The relative information that one visit to (s, a) adds. Leaping needs it."""
        raise NotImplementedError

    def covers(self, state: State, task: Task, theta: Float[Array, "d B"]) -> Array | None:
        """Whether θ lies in the agent's confidence sets; None if it keeps none."""
        return None

    def covers_model(self, state: State, mdp: MDP) -> Array | None:
        """`covers` in a run. An agent that is blind to features judges by the true kernel."""
        return self.covers(state, mdp.task, mdp.theta)

    def values(self, state: State, task: Task) -> Float[Array, " S"] | None:
        """Ṽ, the optimistic value of the last plan in the user's units; None if it has none."""
        return None

    def q_values(self, state: State, task: Task) -> Float[Array, "S A"] | None:
        """The Q that the agent acts on, in the user's units, and −∞ for an unavailable action."""
        return None

    def q_on(self, state: State, view: Task) -> Float[Array, "A S"]:
        """The last plan's Q in the states of a `view`. Models from `from_sampler` need it."""
        raise NotImplementedError

    def check_task(self, task: Task) -> None:
        """Raise a ValueError if the agent cannot work on this kind of task."""
        if task.sources is not None and type(self).q_on is Agent.q_on:
            raise ValueError(
                f"{type(self).__name__} needs a table of states, as mbie-eb does, "
                "and this model's states cannot be listed"
            )

    def estimate(self, state: State, task: Task) -> Float[Array, "..."] | None:
        """θ̂ in the user's coordinates: [d], or the table [S,A,S] for a tabular task."""
        return None

    def relapses(self) -> bool:
        """Whether a bad policy can return after any quiet spell, so that no count ever settles."""
        return False

    def fork(self, state: State, stream: Stream) -> State:
        """A copy for a rollout. An agent that draws random numbers takes them from `stream`."""
        return state

    def deferrable(self, task: Task) -> Schedule | None:
        """The schedule of `state.levels`, if updates to them may wait until the next sweep."""
        return None

    def usage(self, state: State) -> Usage:
        """The use of the agent's levels, if it has any."""
        return Usage(jnp.int32(0), jnp.zeros(0, int), jnp.zeros((), int))

    def check(self, gamma: ArrayLike, dtype: DTypeLike, accuracy: ArrayLike) -> None:
        """Raise a ValueError if the agent cannot work at this discount, dtype and accuracy."""
        return

    def sound(self, state: State, task: Task) -> Bool[Array, ""]:
        """False once the state's numbers cannot be trusted."""
        return jnp.array(True)

    def init(self, key: PRNGKeyArray, task: Task, accuracy: ArrayLike = 0.01) -> State:
        """The state in round one, planned and ready to act."""
        self.check(task.gamma, task.dtype, accuracy)
        self.check_task(task)
        return _init(self, key, task, accuracy)

    def update(
        self, state: State, task: Task, s: Any, action: ArrayLike, s_next: Any
    ) -> tuple[State, Info]:
        """Learn from any transition, on the policy or off it, and plan for the next round."""
        if task.sources is None:
            s = checked_index("s", s, task.states)
            s_next = checked_index("s_next", s_next, task.states)
        else:
            s, s_next = task.sources.site(s), task.sources.site(s_next)
        action = checked_index("action", action, task.rewards.shape[1])
        return _update(state, self, task, Transitions.single(s, action, s_next))


def has_gain(agent: Agent[Any]) -> bool:
    """Whether an agent defines `gain`, and so can leap."""
    return type(agent).gain is not Agent.gain


def finish_plan[State](
    agent: Agent[State], state: State, task: Task
) -> tuple[State, PlanStatus, Array]:
    """The state once any plan that is due has been made, its status, and the sweeps it took."""
    return converge(lambda state: agent.plan_step(state, task), state, agent.needs_plan(state))


@seed_kernel
def _init[State](agent: Agent[State], key: PRNGKeyArray, task: Task, accuracy: ArrayLike) -> State:
    return finish_plan(agent, agent.prior(key, task, accuracy), task)[0]


def _is_possible(task: Task, s: Array, action: Array, s_next: Array) -> Bool[Array, ""]:
    """Whether the task has these states, and its mask and features allow the move."""
    possible = (s >= 0) & (s < task.states)
    if task.available is not None:
        possible &= take(take(task.available, s), action)
    pair = task.pair(s, action)
    slots = task.leads_to(pair, s_next[None])[:, 0]
    if task.support is not None:
        slots &= take(task.support, pair, axis=1)
    return possible & slots.any() & (s_next >= 0) & (s_next < task.states)


@functools.partial(seed_kernel, native=in_place)
def _update(state: Any, agent: Agent[Any], task: Task, seen: Transitions) -> tuple[Any, Info]:
    exists = (seen.actions[0] >= 0) & (seen.actions[0] < task.actions)
    if task.sources is None:
        exists &= _is_possible(task, seen.states[0], seen.actions[0], seen.next_states[0, 0])
    state, level = agent.observe(state, task, seen._replace(counts=exists.astype(int)[None, None]))
    state, status, sweeps = finish_plan(agent, state, task)
    ok = exists & status.converged & agent.sound(state, task) & (agent.usage(state).overflow == 0)
    return state, Info(level[0], sweeps, status.converged, ok)
