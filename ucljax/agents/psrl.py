"""Posterior sampling, as a heuristic: follow the optimal policy of a model drawn around ẑ."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

from ucljax.agents import unlisted
from ucljax.agents.protocol import Agent, Transitions
from ucljax.agents.regression import samples_of
from ucljax.agents.upac import update_levels
from ucljax.confidence.levels import Levels, Schedule, prior_levels
from ucljax.core.arrays import contract, count_up, larger, stored, total
from ucljax.core.loops import when
from ucljax.core.precision import counter, non_negative, positive
from ucljax.core.streams import Stream, normal, stream_of, substream, uniform
from ucljax.mdp.features import Features
from ucljax.mdp.task import Task
from ucljax.planning import iteration
from ucljax.planning.iteration import Iterate, PlanStatus


class State(NamedTuple):
    """Everything that PSRL carries from round to round."""

    levels: Levels
    plan: Iterate
    priority: Integer[Array, " A"]
    kernel: Float[Array, "K P"]  # the model drawn last
    planning: Bool[Array, ""]
    stream: Stream
    rounds: Integer[Array, ""]
    outlook: unlisted.Outlook | None = None  # where states cannot be listed; its model is z


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Psrl(Agent[State]):
    """The agent that `psrl` makes."""

    radius_scale: ArrayLike
    ridge: ArrayLike
    features: Features
    tol: ArrayLike | None

    def _schedule(self, task: Task) -> Schedule:
        spread = jnp.asarray(self.radius_scale, task.dtype) * task.horizon / 2
        ridge = jnp.asarray(self.ridge, task.dtype)
        return Schedule(ridge, 0 * ridge, lambda level, log_det: spread, jnp.zeros_like)

    def prior(self, key: PRNGKeyArray, task: Task, accuracy: Float[ArrayLike, ""]) -> State:
        successors, features, _ = self.features.coordinates(task).features.shape
        tol = iteration.tolerance(task.gamma, task.dtype, accuracy, self.tol)
        state = State(
            prior_levels(self._schedule(task), 1, features, len(task.blocks)),
            iteration.first_iterate(task, tol, self.features.centred),
            iteration.action_order(key, task),
            kernel=jnp.zeros((successors, task.rewards.size), task.dtype),
            planning=jnp.array(True),
            stream=substream(stream_of(key), -1),
            rounds=counter(),
        )
        return self._redraw(state, task)

    def draw(self, state: State, task: Task) -> Float[Array, "n B"]:
        """This round's z from N(ẑ, (radius_scale·H/2)²·Σ⁻¹)."""
        factor, estimate = state.levels.factor[0], state.levels.estimate[0]
        by_block = substream(substream(state.stream, state.rounds), task.blocks[None])
        noise = stored(normal(by_block, jnp.arange(len(estimate))[:, None], task.dtype))
        spread = contract(jnp.swapaxes(factor, 0, 1), noise[:, None])
        return stored(estimate + state.levels.radius[0] * spread)

    def _kernel(self, task: Task, z: Float[Array, "n B"]) -> Float[Array, "K P"]:
        base, features, *_ = self.features.coordinates(task)
        rows = base + contract(jnp.swapaxes(features, 0, 1), z[:, None])
        rows = stored(larger(0, jnp.broadcast_to(rows, (len(rows), task.rewards.size))))
        # Only an uncentred row can lose all of its mass.
        anywhere = True if task.support is None else task.support
        rows = stored(jnp.where((total(rows) == 0)[None], jnp.asarray(anywhere, task.dtype), rows))
        sums = stored(larger(total(rows), jnp.finfo(task.dtype).tiny))
        return rows / sums[None]

    def _redraw(self, state: State, task: Task) -> State:
        z, plan = self.draw(state, task), state.plan._replace(sweeps=jnp.int32(0))
        state = state._replace(outlook=unlisted.outlook_of(task, plan, z))
        return state._replace(kernel=self._kernel(task, z), plan=plan, planning=jnp.array(True))

    def _q(self, task: Task, kernel: Array, value: Array) -> Float[Array, "A S"]:
        return iteration.action_values(task, stored(contract(kernel, task.at_successors(value))))

    def q_on(self, state: State, view: Task) -> Float[Array, "A S"]:
        assert state.outlook is not None
        return self._q(view, self._kernel(view, state.outlook.model), state.plan.value)

    def needs_plan(self, state: State) -> Bool[Array, ""]:
        return state.planning

    def plan_step(self, state: State, task: Task) -> tuple[State, PlanStatus]:
        q = self._q(task, state.kernel, state.plan.value)
        plan, status = iteration.finish_sweep(task, state.plan, q, self.features.centred)
        outlook = state.outlook and unlisted.outlook_of(task, plan, state.outlook.model)
        return state._replace(plan=plan, planning=~status.done, outlook=outlook), status

    def observe(self, state: State, task: Task, transitions: Transitions) -> tuple[State, Array]:
        listed, value, rows = task, state.plan.value, transitions
        if task.sources is not None:
            listed, value, rows = unlisted.restated(self, state, task, transitions)
        samples = samples_of(listed, self.features, value, rows)
        levels, assigned = update_levels(state.levels, self._schedule(task), samples)
        played = transitions.counts.sum()
        state = state._replace(levels=levels, rounds=count_up(state.rounds, played))
        lot = uniform(state.stream, -state.rounds, task.dtype)
        due = lot >= task.gamma ** played.astype(task.dtype)
        return when(due, lambda state: self._redraw(state, task), state), assigned

    def fork(self, state: State, stream: Stream) -> State:
        return state._replace(stream=stream)

    def act(self, state: State, task: Task, s: Any) -> Integer[Array, ""]:
        return unlisted.act(self, state, task, s) if task.sources else super().act(state, task, s)

    def policy(self, state: State, task: Task) -> Integer[Array, " S"]:
        if task.sources is not None:
            return super().policy(state, task)
        return iteration.greedy(state.plan.q, state.priority)

    def q_values(self, state: State, task: Task) -> Float[Array, "S A"]:
        return iteration.absolute_q(task, state.plan)

    def estimate(self, state: State, task: Task) -> Float[Array, "..."]:
        return self.features.parameter(task, state.levels.estimate[0])

    def check(self, gamma: ArrayLike, dtype: DTypeLike, accuracy: ArrayLike) -> None:
        iteration.tolerance(gamma, dtype, accuracy, self.tol)

    def sound(self, state: State, task: Task) -> Bool[Array, ""]:
        return iteration.is_finite(state.plan, self.radius_scale, state.levels.factor)


def psrl(
    radius_scale: ArrayLike = 1.0,
    *,
    ridge: ArrayLike = 1.0,
    centred: bool = True,
    tol: ArrayLike | None = None,
) -> Psrl:
    """PSRL, which redraws its model with probability 1−γ each round. It cannot leap.

    The model is z ~ N(ẑ, (radius_scale·H/2)²·Σ⁻¹), with its rows clipped to distributions.

    >>> import ucljax
    >>> task, agent = ucljax.envs.hard(jax.random.key(0), d=3).task, ucljax.psrl()
    >>> print(agent.estimate(agent.init(jax.random.key(1), task), task))
    [0. 0. 1.]
    """
    scale, ridge = non_negative("radius_scale", radius_scale), positive("ridge", ridge)
    return Psrl(scale, ridge, Features(bool(centred)), iteration.checked_tol(tol))
