"""UCLK+ (Zhou, Gu and Szepesvári 2021): UCLK with inverse-variance weights and Bernstein radii."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer

from ucljax.agents.optimism import Estimator, Optimist, State
from ucljax.agents.protocol import Transitions
from ucljax.agents.regression import information, sample_of, samples_of
from ucljax.agents.upac import UpacUclk, optimist, update_levels
from ucljax.confidence.levels import Levels, Sample, Schedule
from ucljax.core.arrays import contract, count_up, least
from ucljax.core.precision import counter, precision_of
from ucljax.mdp.task import Task
from ucljax.planning.dual import Planner


class Moments(NamedTuple):
    """What UCLK+ keeps beside its weighted regression."""

    squares: Levels  # the unweighted regression on V²
    rounds: Integer[Array, ""]
    reach: Float[Array, ""]  # κ ≥ ‖x_V‖ for V in [0, 1]
    radii: Float[Array, " 3"]  # this round's β̂, β̌ and β̃


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Bernstein(Estimator):
    """Regression with weights 1/σ̄², for an upper estimate σ̄² of the variance of V(s')."""

    def schedule(self, agent: Optimist, task: Task) -> Schedule:
        # B is 0 where there is nothing to learn. The radius follows the round, not log det.
        bound = jnp.maximum(agent.coordinates(task).norm_bound, precision_of(task.dtype).negligible)
        return Schedule(1 / bound**2, 0 * bound, lambda _, log_det: 0 * log_det, jnp.zeros_like)

    def start(self, agent: Optimist, state: State, task: Task) -> State:
        features = agent.coordinates(task).features
        # V = ½ + w with |w| ≤ ½, and the triangle inequality.
        spread = jnp.linalg.norm(features, axis=1).sum(axis=0)
        reach = jnp.max(jnp.linalg.norm(features.sum(axis=0), axis=0) + spread) / 2
        return self._with_radii(agent, state, task, state.levels, counter(), reach)

    def _with_radii(self, agent: Optimist, state: State, task: Task, *memory: Any) -> State:
        squares, rounds, reach = memory
        t, d = rounds.astype(task.dtype) + 1, task.dimension.astype(task.dtype)
        union = jnp.log(12 * t**2 / jnp.asarray(agent.delta, task.dtype))
        growth, squared = t * reach**2 / agent.schedule(task).ridge, task.horizon**2
        planning = 8 * jnp.sqrt(d * jnp.log1p(growth) * union)
        second = 8 * squared * jnp.sqrt(d * jnp.log1p(growth * squared**2 / d) * union)
        rest = 4 * jnp.sqrt(d) * union + 1  # √λ·B = 1
        radii = [planning + rest, jnp.sqrt(d) * planning + rest, second + 4 * squared * union + 1]
        scaled = jnp.asarray(agent.radius_scale, task.dtype) * jnp.stack(radii)
        levels = state.levels._replace(radius=scaled[:1])
        return state._replace(levels=levels, memory=Moments(squares, rounds, reach, scaled))

    def sample(self, agent: Optimist, state: State, task: Task, row: Transitions) -> Sample:
        pair, horizon, radii = task.pair(row.states, row.actions), task.horizon, state.memory.radii

        def moment(levels: Levels, power: int) -> tuple[Array, Array]:
            known, x = agent.features.at_pair(task, _shifted(state) ** power, pair)
            fit = levels.ellipsoid(0, task.block(pair))
            mean = jnp.clip(known + contract(fit.estimate[:, 0], x), 0, horizon**power)
            return mean, jnp.sqrt(fit.squared_width(x))

        (mean, width), (square, square_width) = moment(state.levels, 1), moment(state.memory[0], 2)
        errors = 2 * horizon * radii[1] * width, radii[2] * square_width
        estimate = square - mean**2 + sum(jnp.minimum(horizon**2, error) for error in errors)
        variance = jnp.maximum(horizon**2 / task.dimension.astype(task.dtype), estimate)
        sample = sample_of(task, agent.features, state.plan.value, row)
        return sample._replace(weight=sample.weight / variance)

    def after_update(self, agent: Optimist, state: State, task: Task, seen: Transitions) -> State:
        squares, rounds, reach, _ = state.memory
        samples = samples_of(task, agent.features, _shifted(state) ** 2, seen)
        squares = update_levels(squares, agent.schedule(task), samples)[0]
        rounds = count_up(rounds, seen.counts.sum())
        return self._with_radii(agent, state, task, squares, rounds, reach)

    def gain(self, agent: Optimist, state: State, task: Task, row: Transitions) -> Array:
        square = sample_of(task, agent.features, _shifted(state) ** 2, row)
        weighted = information(state.levels, 0, self.sample(agent, state, task, row))
        return jnp.maximum(weighted, information(state.memory.squares, 0, square))


def _shifted(state: State) -> Float[Array, " S"]:
    return state.plan.value - least(state.plan.value)


def uclk_plus(
    radius_scale: ArrayLike = 1.0,
    *,
    delta: ArrayLike = 0.05,
    centred: bool = True,
    planner: str | Planner = "closed-form",
    tol: ArrayLike | None = None,
) -> UpacUclk:
    """UCLK+, with the arguments of `upac_uclk`. λ is 1/B², and all three radii are scaled.

    It is `uclk` with Σ = λI + Σ_t x_t·x_tᵀ/σ̄_t², where σ̄_t² bounds the variance of V(s').

    >>> import jax, ucljax
    >>> task, agent = ucljax.envs.hard(jax.random.key(0), d=3).task, ucljax.uclk_plus()
    >>> print(agent.values(agent.init(jax.random.key(1), task), task).round(2))
    [8.26 9.17]
    """
    shared: dict[str, Any] = {"delta": delta, "centred": centred, "planner": planner, "tol": tol}
    return optimist(Bernstein(), radius_scale, on_doubling=True, **shared)
