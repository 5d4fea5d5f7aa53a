"""UPAC-UCLK (Chen, He and Gu 2022): optimism over a stack of levels that inherit samples."""

import dataclasses
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Integer, PRNGKeyArray

from ucljax import confidence
from ucljax.agents.greedy import STATIC
from ucljax.agents.optimism import OptimisticAgent, optimistic_settings, self_normalised_radius
from ucljax.agents.protocol import Transitions, Usage
from ucljax.agents.regression import sample_of
from ucljax.core.arrays import count_up, put, take
from ucljax.core.loops import when
from ucljax.core.precision import checked, counter, setting
from ucljax.mdp.task import Task
from ucljax.planning import evi
from ucljax.planning.dual import Planner

Radius = Callable[["UpacUclk", Task, Array, Array], Array]


class UpacState(NamedTuple):
    """Everything that UPAC-UCLK carries from round to round."""

    levels: confidence.Levels
    plan: evi.Plan
    priority: Integer[Array, " A"]  # the seed's order of actions, for ties
    level_samples: Integer[Array, " L"]
    overflow: Integer[Array, ""]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UpacUclk(OptimisticAgent[UpacState]):
    """The agent that `upac_uclk` makes."""

    inheritance: ArrayLike
    levels: int = dataclasses.field(metadata=STATIC)
    radius: Radius = dataclasses.field(metadata=STATIC)
    discount: Callable[[Array], Array] | None = dataclasses.field(metadata=STATIC)

    def schedule(self, task: Task) -> confidence.Schedule:
        return self._schedule(task, self.radius, self.discount or (lambda _: self.inheritance))

    def prior(self, key: PRNGKeyArray, task: Task, accuracy: Float[ArrayLike, ""]) -> UpacState:
        return UpacState(**self.first_fields(key, task, accuracy, self.levels), overflow=counter())

    def observe(
        self, state: UpacState, task: Task, transitions: Transitions
    ) -> tuple[UpacState, Integer[Array, " M"]]:
        schedule, active = self.schedule(task), state.levels.active
        idle = jnp.int32(self.levels + 1)

        # Every level is assigned before any changes, so the order of the pairs is immaterial.
        def classify(row: Transitions) -> tuple[confidence.Sample, Array]:
            sample = sample_of(task, self.coordinates(task), state.plan.value, row)
            return sample, when(
                sample.weight > 0,
                lambda _: confidence.assign_level(
                    state.levels, schedule, sample.regressor, sample.block
                ),
                idle,
            )

        def learn(
            state: UpacState, row: tuple[confidence.Sample, Array, Array]
        ) -> tuple[UpacState, None]:
            sample, first, visits = row

            def add(state: UpacState) -> UpacState:
                index = jnp.minimum(first, self.levels - 1)
                samples = count_up(take(state.level_samples, index), visits)
                # A single level is meant to take everything.
                overflowed = (first > index) & (self.levels > 1)
                return state._replace(
                    levels=confidence.inherit(state.levels, schedule, sample, first),
                    level_samples=put(state.level_samples, index, samples),
                    overflow=count_up(state.overflow, jnp.where(overflowed, visits, 0)),
                )

            return when(first != idle, add, state), None

        samples, first = lax.map(classify, transitions)
        state, _ = lax.scan(learn, state, (samples, first, transitions.counts.sum(axis=1)))
        state = state._replace(
            levels=confidence.activate(state.levels, schedule, jnp.any(first == active)),
            plan=evi.reopen(state.plan, jnp.minimum(first.min(), self.levels - 1)),
        )
        return state, jnp.where(first == idle, 0, jnp.minimum(first + 1, self.levels))

    def gain(
        self, state: UpacState, task: Task, s: Integer[Array, ""], action: Integer[Array, ""]
    ) -> Float[Array, ""]:
        visit = self.regressor(state, task, s, action)
        first = confidence.assign_level(state.levels, self.schedule(task), visit.x, visit.block)
        return visit.squared_width(state.levels, jnp.minimum(first, self.levels - 1))

    def usage(self, state: UpacState) -> Usage:
        return super().usage(state)._replace(overflow=state.overflow)


def upac_uclk(
    radius_scale: ArrayLike = 1.0,
    *,
    delta: ArrayLike = 0.05,
    ridge: ArrayLike = 1.0,
    levels: int = 40,
    centred: bool = True,
    inheritance: ArrayLike | Callable[[Array], Array] = 0.5,
    radius: Radius = self_normalised_radius,
    planner: str | Planner = "closed-form",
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
        planner: "closed-form", "row", "exact", or what `row_planner` returns.
        tol: the planner's tolerance; by default min(10⁻⁴, 0.1·(1−γ)·smallest ε).
    """
    share = 1.0 if callable(inheritance) else inheritance
    return UpacUclk(
        **optimistic_settings(radius_scale, delta, ridge, centred, planner, tol),
        inheritance=setting("inheritance", share, lambda w: (w >= 0) & (w <= 1), "in [0, 1]"),
        levels=checked("levels", operator.index(levels), lambda n: n >= 1, "at least 1"),
        radius=radius,
        discount=inheritance if callable(inheritance) else None,
    )
