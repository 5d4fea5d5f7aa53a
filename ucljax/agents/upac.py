"""UPAC-UCLK (Chen, He and Gu 2022): optimism over a stack of levels that inherit samples."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Integer

from ucljax.agents import unlisted
from ucljax.agents.optimism import Estimator, Optimist, State, planner_of
from ucljax.agents.parts import EveryRound, OnDoubling, Radius, Ridge, self_normalised_radius
from ucljax.agents.protocol import Transitions
from ucljax.confidence.inheritance import inherit
from ucljax.confidence.levels import Levels, Sample, Schedule, assign_level, fitted
from ucljax.core.arrays import take
from ucljax.core.checks import check_shapes, checked_index
from ucljax.core.loops import each
from ucljax.core.precision import checked, non_negative, positive, probability, setting
from ucljax.mdp.features import Features
from ucljax.mdp.task import Task
from ucljax.planning.dual import Planner
from ucljax.planning.evi import evi_sweep, reopen
from ucljax.planning.iteration import PlanStatus, checked_tol, greedy
from ucljax.planning.newton import hastened


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UpacUclk(Optimist):
    """The algorithm. UCLK, UCLK+ and UCRL-VTR are this with one level and other parts."""

    def plan_step(self, state: State, task: Task) -> tuple[State, PlanStatus]:
        """1. Plan: a sweep of ML-EVI, Q = r + γ·min_l max over θ in set l of ⟨θ, φ_V⟩."""
        plan, status = evi_sweep(task, state.levels, state.plan)
        plan = hastened(task, state.levels, state.plan.value, plan, status.done)
        replanning = state.replanning.after_sweep(state.levels, status.done)
        state = state._replace(plan=plan, replanning=replanning)
        return self.planned(state, task, status.done), status

    def act(self, state: State, task: Task, s: Any) -> Integer[Array, ""]:
        """2. Act: the action that maximises Q."""
        if task.sources is not None:
            return unlisted.act(self, state, task, s)
        check_shapes("the task's [A, S]", plan=(state.plan.q, task.rewards.shape[::-1]))
        q = take(state.plan.q, checked_index("s", s, task.states), axis=1)
        return greedy(q[:, None], state.priority)[0]

    def observe(self, state: State, task: Task, transitions: Transitions) -> tuple[State, Array]:
        """Regress V_t(s') on φ_V, and open the next plan."""
        if task.sources is not None:
            learnt, level = unlisted.as_listed(self.observe, self, state, task, transitions)
            return learnt._replace(plan=learnt.plan._replace(value=state.plan.value)), level
        samples = each(lambda row: self.estimator.sample(self, state, task, row), transitions)
        levels, assigned = update_levels(state.levels, self.schedule(task), samples)
        lowest = jnp.where(assigned > 0, assigned - 1, levels.size).min()
        state = state._replace(levels=levels, plan=reopen(state.plan, lowest, samples.block))
        return self.estimator.after_update(self, state, task, transitions), assigned


def update_levels(levels: Levels, schedule: Schedule, sample: Sample) -> tuple[Levels, Array]:
    """Learn from a sample, or a batch of them: the new stack, and each one's level l_t from 1.

    Each level l ≥ l_t gets Σ^l += 2^(l_t−l)·xxᵀ, and ẑ_l is the ridge estimate under those weights.

    >>> import ucljax
    >>> schedule = ucljax.Schedule(1.0, 4.0, radius=lambda l, log_det: l, discount=lambda l: 0.5)
    >>> levels = ucljax.prior_levels(schedule, size=2, features=1)
    >>> sample = ucljax.Sample(regressor=[3.0], target=2.0, weight=1.0)
    >>> levels, level = ucljax.update_levels(levels, schedule, sample)
    >>> print(level, levels.estimate.ravel().round(3))
    1 [0.6   0.545]
    """
    rows = jnp.asarray(sample.regressor).shape[:-1][:1]
    sample = fitted(sample, levels, *rows)
    if not rows:
        levels, assigned = update_levels(levels, schedule, jax.tree.map(lambda x: x[None], sample))
        return levels, assigned[0]
    # 3. Assign: the least level l_t at which φ_V has a width of at least 2^(−l)·√d·H.
    assigned = each(lambda row: assign_level(levels, schedule, row), sample)
    # 4. Inherit: each level l ≥ l_t takes the sample with weight 2^(l_t−l).
    return inherit(levels, schedule, sample, assigned), jnp.minimum(assigned, levels.size)


def optimist(
    estimator: Estimator,
    radius_scale: ArrayLike = 1.0,
    *,
    delta: ArrayLike = 0.05,
    ridge: ArrayLike = 1.0,
    centred: bool = True,
    planner: str | Planner = "closed-form",
    tol: ArrayLike | None = None,
    on_doubling: bool = False,
) -> UpacUclk:
    """The agent that plays argmax_a min_l Q_l over the sets of an `estimator`.

    It plans in every round or, `on_doubling`, when det Σ has doubled. The other arguments are those
    of `upac_uclk`.

    >>> import ucljax
    >>> published = ucljax.optimist(ucljax.Ridge(inheritance=0.5, levels=40))
    >>> published == ucljax.upac_uclk()
    True
    """
    if on_doubling and estimator.levels > 1:
        raise ValueError(f"on_doubling needs one level, got {estimator.levels}")
    return UpacUclk(
        estimator,
        OnDoubling if on_doubling else EveryRound,
        planner_of(planner),
        Features(bool(centred)),
        non_negative("radius_scale", radius_scale),
        probability("delta", delta),
        positive("ridge", ridge),
        checked_tol(tol),
    )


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
    """The UPAC-UCLK agent. Level l keeps the set ‖z − ẑ_l‖ ≤ β_l in the Σ^l norm, with

        β_l = radius_scale·[(H/2)·√(log det(Σ^l/λ) + 2·log(l(l+1)/δ)) + √λ·B_z].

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

    >>> import ucljax
    >>> task, agent = ucljax.envs.hard(jax.random.key(0), d=3).task, ucljax.upac_uclk()
    >>> state = agent.init(jax.random.key(1), task)
    >>> state, info = agent.update(state, task, 0, agent.act(state, task, 0), 1)
    >>> print(info.level, info.ok)
    2 True
    """
    share = 1.0 if callable(inheritance) else inheritance
    estimator = Ridge(
        inheritance=setting("inheritance", share, lambda w: (w >= 0) & (w <= 1), "in [0, 1]"),
        levels=checked("levels", operator.index(levels), lambda n: n >= 1, "at least 1"),
        radius=radius,
        discount=inheritance if callable(inheritance) else None,
    )
    return optimist(
        estimator, radius_scale, delta=delta, ridge=ridge, centred=centred, planner=planner, tol=tol
    )
