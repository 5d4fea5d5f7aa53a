"""How an optimistic agent is put together from parts, and what it reports. `upac.py` runs it."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

from ucljax.agents import unlisted
from ucljax.agents.protocol import STATIC, Agent, Transitions, Usage
from ucljax.confidence.levels import Levels, Sample, Schedule, contains, pooled, prior_levels
from ucljax.core.arrays import contract, take
from ucljax.core.checks import check_shapes
from ucljax.core.loops import when
from ucljax.core.precision import precision_of
from ucljax.mdp.features import Features
from ucljax.mdp.task import Coordinates, Task
from ucljax.planning.dual import Planner
from ucljax.planning.evi import Plan, first_plan, optimistic_q, optimistic_value
from ucljax.planning.exact import ExactPlanner
from ucljax.planning.iteration import absolute_q, action_order, is_finite, tolerance
from ucljax.planning.row import row_planner


class State(NamedTuple):
    """Everything that an optimistic agent carries from round to round."""

    levels: Levels
    plan: Plan
    priority: Integer[Array, " A"]  # the seed's order of actions, for ties
    replanning: Any  # a rule, with `due` and `after_sweep`
    memory: Any = None  # the estimator's own
    outlook: unlisted.Outlook | None = None  # where states cannot be listed


class Estimator(abc.ABC):
    """How transitions become weighted samples, and the sets around their fit."""

    levels: int = 1

    @abc.abstractmethod
    def schedule(self, agent: "Optimist", task: Task) -> Schedule:
        """The rules of the levels."""

    @abc.abstractmethod
    def sample(self, agent: "Optimist", state: State, task: Task, row: Transitions) -> Sample:
        """One row of transitions, regressed on the plan's V."""

    @abc.abstractmethod
    def gain(self, agent: "Optimist", state: State, task: Task, row: Transitions) -> Array:
        """The relative information in one row."""

    def start(self, agent: "Optimist", state: State, task: Task) -> State:
        """The first state, with the estimator's `memory`."""
        return state

    def after_update(self, agent: "Optimist", state: State, task: Task, seen: Transitions) -> State:
        """The state once the levels have learnt what was `seen`."""
        return state


@dataclasses.dataclass(frozen=True)
class Optimist(Agent[State]):
    """An estimator, a bound (the closed form, tightened by any `planner`), and when to replan."""

    estimator: Estimator
    replanning: Callable[[], Any] = dataclasses.field(metadata=STATIC)
    planner: Planner | None = dataclasses.field(metadata=STATIC)
    features: Features
    radius_scale: ArrayLike
    delta: ArrayLike
    ridge: ArrayLike
    tol: ArrayLike | None

    def coordinates(self, task: Task) -> Coordinates:
        """The features that this agent regresses on."""
        return self.features.coordinates(task)

    def schedule(self, task: Task) -> Schedule:
        """The rules of this agent's levels on a task."""
        return self.estimator.schedule(self, task)

    def prior(self, key: PRNGKeyArray, task: Task, accuracy: Float[ArrayLike, ""]) -> State:
        size, features = self.estimator.levels, self.coordinates(task).features.shape[1]
        tol = tolerance(task.gamma, task.dtype, accuracy, self.tol)
        state = State(
            prior_levels(self.schedule(task), size, features, len(task.blocks)),
            first_plan(task, tol, self.features.centred, self.planner, size),
            action_order(key, task),
            jax.tree.map(lambda number: jnp.asarray(number, task.dtype), self.replanning()),
        )
        return self.planned(self.estimator.start(self, state, task), task, True)

    def planned(self, state: State, task: Task, done: Any) -> State:
        """The state with the outlook of its plan, if that is `done` and the task has sources."""
        if task.sources is None:
            return state

        def renewed(_: Any) -> Any:
            return unlisted.outlook_of(task, state.plan, state.levels)

        return state._replace(outlook=when(done, renewed, state.outlook))

    def q_on(self, state: State, view: Task) -> Float[Array, "A S"]:
        assert state.outlook is not None
        sets, value = state.outlook.model, state.plan.value
        return optimistic_q(view, sets, value, self.features, self.planner)

    def needs_plan(self, state: State) -> Bool[Array, ""] | bool:
        return state.replanning.due(state.levels)

    def gain(self, state: State, task: Task, s: Array, action: Array) -> Float[Array, ""]:
        def of(state: State, task: Task, visit: Transitions) -> Array:
            return self.estimator.gain(self, state, task, jax.tree.map(lambda x: x[0], visit))

        visit = Transitions.single(s, action, s)
        if task.sources is not None:
            return unlisted.as_listed(of, self, state, task, visit)
        return of(state, task, visit)

    def relapses(self) -> bool:
        return self.replanning().relapses

    def deferrable(self, task: Task) -> Schedule | None:
        stacked = self.estimator.levels > 1 and task.sources is None
        return self.schedule(task) if stacked else None

    def covers(self, state: State, task: Task, theta: Float[Array, "d B"]) -> Bool[Array, ""]:
        coordinates = self.coordinates(task)
        check_shapes("this task", theta=(theta, (len(coordinates.basis), len(task.blocks))))
        z = contract(coordinates.basis[:, :, None], (theta - coordinates.offset)[:, None])
        return contains(state.levels, z)

    def values(self, state: State, task: Task) -> Float[Array, " S"]:
        return optimistic_value(task, state.plan)

    def q_values(self, state: State, task: Task) -> Float[Array, "S A"]:
        return absolute_q(task, state.plan)

    def estimate(self, state: State, task: Task) -> Float[Array, "..."]:
        return self.features.parameter(task, pooled(state.levels, self.schedule(task)))

    def usage(self, state: State) -> Usage:
        within, overflow = state.levels.samples[1:-1], state.levels.samples[-1]
        samples = jnp.append(within[:-1], within[-1] + overflow)  # the last level takes those too
        empty_sets = getattr(state.plan.bound, "empty_sets", None)
        return Usage(state.levels.active, samples, overflow, empty_sets)

    def check(self, gamma: ArrayLike, dtype: DTypeLike, accuracy: ArrayLike) -> None:
        tolerance(gamma, dtype, accuracy, self.tol)

    def sound(self, state: State, task: Task) -> Bool[Array, ""]:
        # A NaN in any level or sample reaches the radius or the estimate of the top level.
        levels = state.levels
        top = take(levels.estimate, jnp.minimum(levels.active, levels.size - 1))
        samples = levels.samples[1:].astype(task.dtype).sum()
        within_limit = samples <= precision_of(task.dtype).max_rounds
        return is_finite(state.plan, self.radius_scale, levels.radius, top) & within_limit


def planner_of(planner: str | Planner) -> Planner | None:
    """The planner that a user names; None for the closed form."""
    if planner == "row":
        return row_planner()
    if planner in ("closed-form", "exact"):
        return ExactPlanner() if planner == "exact" else None
    if not isinstance(planner, Planner):
        raise ValueError(f"planner must be closed-form, row, exact or a Planner, got {planner!r}")
    return planner
