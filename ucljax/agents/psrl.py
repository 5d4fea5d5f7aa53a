"""Posterior sampling, as a heuristic: follow the optimal policy of a model drawn around ẑ."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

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

    def _redraw(self, state: State, task: Task) -> State:
        base, features, *_ = self.features.coordinates(task)
        rows = base + contract(jnp.swapaxes(features, 0, 1), self.draw(state, task)[:, None])
        rows = stored(larger(0, jnp.broadcast_to(rows, state.kernel.shape)))
        # Only an uncentred row can lose all of its mass.
        anywhere = True if task.support is None else task.support
        rows = stored(jnp.where((total(rows) == 0)[None], jnp.asarray(anywhere, task.dtype), rows))
        sums = stored(larger(total(rows), jnp.finfo(task.dtype).tiny))
        plan = state.plan._replace(sweeps=jnp.int32(0))
        return state._replace(kernel=rows / sums[None], plan=plan, planning=jnp.array(True))

    def needs_plan(self, state: State) -> Bool[Array, ""]:
        return state.planning

    def plan_step(self, state: State, task: Task) -> tuple[State, PlanStatus]:
        ahead = stored(contract(state.kernel, task.at_successors(state.plan.value)))
        q = iteration.action_values(task, ahead)
        plan, status = iteration.finish_sweep(task, state.plan, q, self.features.centred)
        return state._replace(plan=plan, planning=~status.done), status

    def observe(self, state: State, task: Task, transitions: Transitions) -> tuple[State, Array]:
        samples = samples_of(task, self.features, state.plan.value, transitions)
        levels, assigned = update_levels(state.levels, self._schedule(task), samples)
        played = transitions.counts.sum()
        state = state._replace(levels=levels, rounds=count_up(state.rounds, played))
        lot = uniform(state.stream, -state.rounds, task.dtype)
        due = lot >= task.gamma ** played.astype(task.dtype)
        return when(due, lambda state: self._redraw(state, task), state), assigned

    def fork(self, state: State, stream: Stream) -> State:
        return state._replace(stream=stream)

    def policy(self, state: State, task: Task) -> Integer[Array, " S"]:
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
