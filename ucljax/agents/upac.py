"""UPAC-UCLK (Chen, He and Gu 2022): optimism over a stack of levels that inherit samples."""

import dataclasses
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Integer

from ucljax.agents.optimism import Optimist, State, settings
from ucljax.agents.parts import EveryRound, Radius, Ridge, self_normalised_radius
from ucljax.agents.protocol import Transitions
from ucljax.confidence.inheritance import inherit
from ucljax.confidence.levels import Levels, Sample, Schedule, assign_level
from ucljax.core.arrays import take
from ucljax.core.checks import checked_index
from ucljax.core.loops import each
from ucljax.core.precision import checked, setting
from ucljax.mdp.task import Task
from ucljax.planning.dual import Planner
from ucljax.planning.evi import evi_sweep, reopen
from ucljax.planning.iteration import PlanStatus, greedy


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UpacUclk(Optimist):
    """The algorithm. UCLK, UCLK+ and UCRL-VTR are this with one level and other parts."""

    def plan_step(self, state: State, task: Task) -> tuple[State, PlanStatus]:
        """1. Plan: a sweep of ML-EVI, Q = r + γ·min_l max over θ in set l of ⟨θ, φ_V⟩."""
        plan, status = evi_sweep(task, state.levels, state.plan)
        replanning = state.replanning.after_sweep(state.levels, status.done)
        return state._replace(plan=plan, replanning=replanning), status

    def act(self, state: State, task: Task, s: ArrayLike) -> Integer[Array, ""]:
        """2. Act: the action that maximises Q."""
        q = take(state.plan.q, checked_index("s", s, task.states), axis=1)
        return greedy(q[:, None], state.priority)[0]

    def observe(self, state: State, task: Task, transitions: Transitions) -> tuple[State, Array]:
        """Regress V_t(s') on φ_V, and open the next plan."""
        samples = each(lambda row: self.estimator.sample(self, state, task, row), transitions)
        levels, assigned = update_levels(state.levels, self.schedule(task), samples)
        lowest = jnp.where(assigned > 0, assigned - 1, levels.size).min()
        state = state._replace(levels=levels, plan=reopen(state.plan, lowest))
        return self.estimator.after_update(self, state, task, transitions), assigned


def update_levels(levels: Levels, schedule: Schedule, sample: Sample) -> tuple[Levels, Array]:
    """Learn from a sample, or a batch of them: the new stack, and each one's level l_t from 1."""
    if jnp.ndim(sample.regressor) == 1:
        batch = jax.tree.map(lambda part: jnp.asarray(part)[None], sample)
        levels, assigned = update_levels(levels, schedule, batch)
        return levels, assigned[0]
    # 3. Assign: the least level l_t at which φ_V has a width of at least 2^(−l)·√d·H.
    assigned = each(lambda row: assign_level(levels, schedule, row), sample)
    # 4. Inherit: each level l ≥ l_t takes the sample with weight 2^(l_t−l).
    return inherit(levels, schedule, sample, assigned), jnp.minimum(assigned, levels.size)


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
    estimator = Ridge(
        inheritance=setting("inheritance", share, lambda w: (w >= 0) & (w <= 1), "in [0, 1]"),
        levels=checked("levels", operator.index(levels), lambda n: n >= 1, "at least 1"),
        radius=radius,
        discount=inheritance if callable(inheritance) else None,
    )
    shared = settings(radius_scale, delta, ridge, centred, planner, tol)
    return UpacUclk(estimator, EveryRound, *shared)
