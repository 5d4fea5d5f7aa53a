"""UPAC-UCLK (Chen, He and Gu 2022): optimism over a stack of levels that inherit samples."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

from ucljax import confidence
from ucljax.agents.protocol import Agent, Transitions, Usage
from ucljax.core.arrays import contract, count_up, put, take
from ucljax.core.loops import when
from ucljax.core.precision import checked, counter, is_traced, precision_of
from ucljax.core.streams import stream_of, substream
from ucljax.mdp.task import Coordinates, Task
from ucljax.planning import evi

Radius = Callable[["UpacUclk", Task, Array, Array], Array]


class UpacState(NamedTuple):
    """Everything that UPAC-UCLK carries from round to round."""

    levels: confidence.Levels
    plan: evi.Plan
    priority: Integer[Array, " A"]  # the seed's order of actions, for ties
    level_samples: Integer[Array, " L"]
    overflow: Integer[Array, ""]


def self_normalised_radius(
    agent: "UpacUclk", task: Task, level: Float[Array, ""], log_det: Float[Array, ""]
) -> Float[Array, ""]:
    """(H/2)·√(log det(Σ^l/λ) + 2·log(l(l+1)/δ)) + √λ·B_z, which `radius_scale` multiplies."""
    union = 2 * jnp.log(level * (level + 1) / jnp.asarray(agent.delta, task.dtype))
    bias = jnp.sqrt(jnp.asarray(agent.ridge, task.dtype)) * agent.coordinates(task).norm_bound
    return task.horizon / 2 * jnp.sqrt(log_det + union) + bias


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["radius_scale", "delta", "ridge", "inheritance", "tol"],
    meta_fields=["levels", "centred", "radius", "discount"],
)
@dataclasses.dataclass(frozen=True)
class UpacUclk(Agent[UpacState]):
    """The agent that `upac_uclk` makes."""

    radius_scale: ArrayLike
    delta: ArrayLike
    ridge: ArrayLike
    inheritance: ArrayLike
    tol: ArrayLike | None
    levels: int
    centred: bool
    radius: Radius
    discount: Callable[[Array], Array] | None

    def coordinates(self, task: Task) -> Coordinates:
        """The features that this agent regresses on."""
        return task.centred if self.centred else task.raw

    def schedule(self, task: Task) -> confidence.Schedule:
        """The rules of this agent's stack of levels on a task."""
        cast = functools.partial(jnp.asarray, dtype=task.dtype)
        return confidence.Schedule(
            ridge=cast(self.ridge),
            threshold=jnp.sqrt(cast(task.dimension)) * task.horizon,
            radius=lambda *args: cast(self.radius_scale) * cast(self.radius(self, task, *args)),
            discount=lambda level: cast(
                self.discount(level) if self.discount else self.inheritance
            ),
        )

    def check(self, gamma: ArrayLike, dtype: DTypeLike, accuracy: ArrayLike) -> None:
        evi.tolerance(gamma, dtype, accuracy, self.tol)

    def prior(self, key: PRNGKeyArray, task: Task, accuracy: Float[ArrayLike, ""]) -> UpacState:
        features = self.coordinates(task).features.shape[1]
        tol = evi.tolerance(task.gamma, task.dtype, accuracy, self.tol)
        # One draw per action, so that padding leaves the order of the real ones alone.
        lots, _ = substream(stream_of(key), jnp.arange(task.rewards.shape[1]))
        return UpacState(
            confidence.prior_levels(self.schedule(task), self.levels, features, len(task.blocks)),
            evi.first_plan(task, tol, self.centred),
            priority=jnp.argsort(jnp.argsort(lots)).astype(jnp.int32),
            level_samples=counter(self.levels),
            overflow=counter(),
        )

    def plan_step(self, state: UpacState, task: Task) -> tuple[UpacState, evi.PlanStatus]:
        plan, status = evi.evi_sweep(task, state.levels, state.plan, self.centred)
        return state._replace(plan=plan), status

    def policy(self, state: UpacState, task: Task) -> Integer[Array, " S"]:
        return evi.greedy(state.plan.q, state.priority)

    def observe(
        self, state: UpacState, task: Task, transitions: Transitions
    ) -> tuple[UpacState, Integer[Array, " M"]]:
        schedule, active = self.schedule(task), state.levels.active
        pairs = task.pair(transitions.states, transitions.actions)
        visits = transitions.counts.sum(axis=1)
        idle = jnp.int32(self.levels + 1)

        # Every level is assigned before any changes, so the order of the pairs is immaterial.
        def classify(row: tuple[Array, ...]) -> tuple[confidence.Sample, Array]:
            pair, next_states, counts, visits = row
            known, x, informative = self._regressor(state, task, pair)
            weight = visits.astype(task.dtype)
            reached = jnp.sum(counts.astype(task.dtype) * state.plan.value[next_states])
            sample = confidence.Sample(
                x, reached / jnp.maximum(weight, 1) - known, weight, task.block(pair)
            )
            first = when(
                informative & (visits > 0),
                lambda _: confidence.assign_level(state.levels, schedule, x, sample.block),
                idle,
            )
            return sample, first

        def learn(
            state: UpacState, row: tuple[confidence.Sample, Array, Array]
        ) -> tuple[UpacState, None]:
            sample, first, visits = row

            def add(state: UpacState) -> UpacState:
                index = jnp.minimum(first, self.levels - 1)
                samples = count_up(take(state.level_samples, index), visits)
                return state._replace(
                    levels=confidence.inherit(state.levels, schedule, sample, first),
                    level_samples=put(state.level_samples, index, samples),
                    overflow=count_up(state.overflow, jnp.where(first > index, visits, 0)),
                )

            return when(first != idle, add, state), None

        samples, first = lax.map(
            classify, (pairs, transitions.next_states, transitions.counts, visits)
        )
        state, _ = lax.scan(learn, state, (samples, first, visits))
        state = state._replace(
            levels=confidence.activate(state.levels, schedule, jnp.any(first == active)),
            plan=evi.reopen(state.plan, jnp.minimum(first.min(), self.levels - 1)),
        )
        return state, jnp.where(first == idle, 0, jnp.minimum(first + 1, self.levels))

    def gain(
        self, state: UpacState, task: Task, s: Integer[Array, ""], action: Integer[Array, ""]
    ) -> Float[Array, ""]:
        pair = task.pair(s, action)
        _, x, informative = self._regressor(state, task, pair)
        first = confidence.assign_level(state.levels, self.schedule(task), x, task.block(pair))
        own = jnp.minimum(first, self.levels - 1)
        width = confidence.squared_width(state.levels, own, x, task.block(pair))
        return jnp.where(informative, width, 0)

    def covers(self, state: UpacState, task: Task, theta: Float[Array, "d B"]) -> Bool[Array, ""]:
        z = contract(self.coordinates(task).basis[:, :, None], theta[:, None])
        return confidence.contains(state.levels, z)

    def usage(self, state: UpacState) -> Usage:
        return Usage(state.levels.active, state.level_samples, state.overflow)

    def sound(self, state: UpacState, task: Task) -> Bool[Array, ""]:
        # A NaN in any level or sample reaches the radius or the estimate of the top level.
        top = jnp.minimum(state.levels.active, self.levels - 1)
        checksum = state.levels.radius.sum() + take(state.levels.estimate, top).sum()
        samples = state.level_samples.astype(task.dtype).sum()
        within_limit = samples <= precision_of(task.dtype).max_rounds
        return jnp.isfinite(checksum + state.plan.value.sum() + state.plan.tol) & within_limit

    def _regressor(
        self, state: UpacState, task: Task, pair: Integer[Array, ""]
    ) -> tuple[Float[Array, ""], Float[Array, " n"], Bool[Array, ""]]:
        """k and x of one pair under V_t, and whether x is more than rounding."""
        coordinates, value = self.coordinates(task), state.plan.value
        reached = value if task.successors is None else value[task.successors_of(pair)]
        known = contract(take(coordinates.base, pair, axis=1), reached)
        x = contract(take(coordinates.features, pair, axis=2), reached[:, None])
        rounding = precision_of(task.dtype).negligible * task.horizon
        return known, x, ~(contract(x, x) <= rounding**2)


def upac_uclk(
    radius_scale: ArrayLike = 1.0,
    *,
    delta: ArrayLike = 0.05,
    ridge: ArrayLike = 1.0,
    levels: int = 40,
    centred: bool = True,
    inheritance: ArrayLike | Callable[[Array], Array] = 0.5,
    radius: Radius = self_normalised_radius,
    tol: ArrayLike | None = None,
) -> UpacUclk:
    """The UPAC-UCLK agent.

    Args:
        radius_scale: multiplies the radius β. Coverage is proved from 1 up.
        delta: δ, the probability that some set ever misses θ*.
        ridge: λ, the regulariser.
        levels: the size of the stack.
        centred: learn only the part of θ that row sums leave open.
        inheritance: the share of level l's weight that level l+1 inherits, in [0, 1];
            a number, or a function of l.
        radius: β before scaling, as a function of (agent, task, l, log det(Σ^l/λ)).
        tol: the planner's tolerance; by default min(10⁻⁴, 0.1·(1−γ)·smallest ε).
    """

    def positive(name: str, value: ArrayLike) -> ArrayLike:
        return number(name, value, lambda v: (v > 0) & (v < math.inf), "positive and finite")

    def number(name: str, value: ArrayLike, valid: Callable[[Any], Any], rule: str) -> Any:
        # Python floats take the model's dtype, and any of them shares a compiled program.
        value = checked(name, value, valid, rule)
        return value if is_traced(value) or np.ndim(value) else float(np.asarray(value))

    share = 1.0 if callable(inheritance) else inheritance
    return UpacUclk(
        radius_scale=number(
            "radius_scale",
            radius_scale,
            lambda r: (r >= 0) & (r < math.inf),
            "finite and at least 0",
        ),
        delta=number("delta", delta, lambda p: (p > 0) & (p < 1), "in (0, 1)"),
        ridge=positive("ridge", ridge),
        inheritance=number("inheritance", share, lambda w: (w >= 0) & (w <= 1), "in [0, 1]"),
        tol=None if tol is None else positive("tol", tol),
        levels=checked("levels", operator.index(levels), lambda n: n >= 1, "at least 1"),
        centred=bool(centred),
        radius=radius,
        discount=inheritance if callable(inheritance) else None,
    )
