"""Posterior sampling, as a heuristic: follow the optimal policy of a model drawn around ẑ."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

from ucljax.agents.greedy import STATIC, GreedyAgent, greedy_settings
from ucljax.agents.protocol import Transitions
from ucljax.agents.regression import absorb, sample_of
from ucljax.confidence import Levels, Schedule, prior_levels
from ucljax.core.arrays import contract, count_up, larger, stored, total
from ucljax.core.loops import when
from ucljax.core.precision import counter, positive
from ucljax.core.streams import Stream, normal, stream_of, substream, uniform
from ucljax.mdp.task import Task
from ucljax.planning import iteration
from ucljax.planning.iteration import Iterate, PlanStatus


class PsrlState(NamedTuple):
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
class Psrl(GreedyAgent[PsrlState]):
    """The agent that `psrl` makes."""

    ridge: ArrayLike
    centred: bool = dataclasses.field(metadata=STATIC)

    def _schedule(self, task: Task) -> Schedule:
        spread = jnp.asarray(self.radius_scale, task.dtype) * task.horizon / 2
        ridge = jnp.asarray(self.ridge, task.dtype)
        return Schedule(ridge, 0 * ridge, lambda level, log_det: spread, jnp.zeros_like)

    def prior(self, key: PRNGKeyArray, task: Task, accuracy: Float[ArrayLike, ""]) -> PsrlState:
        successors, features, _ = task.coordinates(self.centred).features.shape
        state = PsrlState(
            prior_levels(self._schedule(task), 1, features, len(task.blocks)),
            iteration.first_iterate(task, self.tolerance(task, accuracy), self.centred),
            iteration.action_order(key, task),
            kernel=jnp.zeros((successors, task.rewards.size), task.dtype),
            planning=jnp.array(True),
            stream=substream(stream_of(key), -1),
            rounds=counter(),
        )
        return self._redraw(state, task)

    def draw(self, state: PsrlState, task: Task) -> Float[Array, "n B"]:
        """This round's z from N(ẑ, (radius_scale·H/2)²·Σ⁻¹)."""
        factor, estimate = state.levels.factor[0], state.levels.estimate[0]
        by_block = substream(substream(state.stream, state.rounds), task.blocks[None])
        noise = stored(normal(by_block, jnp.arange(len(estimate))[:, None], task.dtype))
        spread = contract(jnp.swapaxes(factor, 0, 1), noise[:, None])
        return stored(estimate + state.levels.radius[0] * spread)

    def _redraw(self, state: PsrlState, task: Task) -> PsrlState:
        base, features, *_ = task.coordinates(self.centred)
        rows = base + contract(jnp.swapaxes(features, 0, 1), self.draw(state, task)[:, None])
        rows = stored(larger(0, jnp.broadcast_to(rows, state.kernel.shape)))
        # Only an uncentred row can lose all of its mass.
        anywhere = True if task.support is None else task.support
        rows = stored(jnp.where((total(rows) == 0)[None], anywhere, rows))
        sums = stored(larger(total(rows), jnp.finfo(task.dtype).tiny))
        return state._replace(
            kernel=rows / sums[None],
            plan=state.plan._replace(sweeps=jnp.int32(0)),
            planning=jnp.array(True),
        )

    def needs_plan(self, state: PsrlState) -> Bool[Array, ""]:
        return state.planning

    def plan_step(self, state: PsrlState, task: Task) -> tuple[PsrlState, PlanStatus]:
        ahead = stored(contract(state.kernel, task.at_successors(state.plan.value)))
        q = iteration.action_values(task, ahead)
        plan, status = iteration.finish_sweep(task, state.plan, q, self.centred)
        return state._replace(plan=plan, planning=~status.done), status

    def observe(
        self, state: PsrlState, task: Task, transitions: Transitions
    ) -> tuple[PsrlState, Integer[Array, " M"]]:
        coordinates, played = task.coordinates(self.centred), transitions.counts.sum()
        samples = lax.map(lambda r: sample_of(task, coordinates, state.plan.value, r), transitions)
        state = state._replace(
            levels=absorb(state.levels, self._schedule(task), samples),
            rounds=count_up(state.rounds, played),
        )
        lot = uniform(state.stream, -state.rounds, task.dtype)
        due = lot >= task.gamma ** played.astype(task.dtype)
        state = when(due, lambda state: self._redraw(state, task), state)
        return state, (samples.weight != 0).astype(jnp.int32)

    def fork(self, state: PsrlState, stream: Stream) -> PsrlState:
        return state._replace(stream=stream)

    def sound(self, state: PsrlState, task: Task) -> Bool[Array, ""]:
        return super().sound(state, task) & jnp.isfinite(state.levels.factor.sum())


def psrl(
    radius_scale: ArrayLike = 1.0,
    *,
    ridge: ArrayLike = 1.0,
    centred: bool = True,
    tol: ArrayLike | None = None,
) -> Psrl:
    """PSRL, which redraws its model with probability 1−γ each round. It cannot leap."""
    return Psrl(
        **greedy_settings(radius_scale, tol), ridge=positive("ridge", ridge), centred=bool(centred)
    )
