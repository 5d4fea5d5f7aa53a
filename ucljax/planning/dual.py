"""The maximum over an ellipsoid's valid kernels, bounded from above through its dual.

Whitened, the problem is max ⟨g,u⟩ over ‖u‖ ≤ 1 and c + Aᵀu ≥ 0. Every μ ≥ 0 bounds it by
⟨μ,c⟩ + ‖g + Aμ‖, so a planner that stops early stays optimistic.
"""

import abc
import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Integer

from ucljax.confidence.ellipsoid import check_set, ellipsoid_max
from ucljax.confidence.levels import Levels
from ucljax.core.arrays import contract, count_up, larger, put, smaller, stored, take, total
from ucljax.core.checks import check_shapes
from ucljax.core.loops import seldom
from ucljax.core.precision import precision_of
from ucljax.mdp.features import Features
from ucljax.mdp.task import Coordinates, Task
from ucljax.planning.bounds import Bound, Pairs


class Section(NamedTuple):
    """Part of an ellipsoid: centre + factor·u with ‖u‖² ≤ room, which is negative if empty."""

    centre: Float[Array, "n #P"]
    factor: Float[Array, "n n #P"]
    room: Float[Array, " #P"]


class Whitened(NamedTuple):
    """g, A and c of each pair's problem."""

    objective: Float[Array, "n P"]
    rows: Float[Array, "K n #P"]
    margins: Float[Array, "K #P"]


class Answer(NamedTuple):
    """A planner's result for each pair. In the whitened problem, ‖g‖ is 1 or 0."""

    bound: Float[Array, " P"]
    point: Float[Array, "n P"]  # about where the maximum lies
    empty: Bool[Array, " P"]  # proved to hold no valid kernel
    multipliers: Float[Array, "K P"] | None = None  # the next call's warm start


class Planner(abc.ABC):
    """A way to minimise the dual. It is static: equal planners share a compiled program."""

    def check(self, task: Task) -> None:
        """Raise a ValueError if the task is too large for this planner."""
        return

    def cold_start(self, task: Task) -> Float[Array, "K P"] | None:
        """The multipliers to begin with, if the planner keeps any."""
        return None

    def couples_blocks(self, task: Task) -> bool:
        """Whether a pair's bound also depends on the other pairs' blocks of θ."""
        return False

    @abc.abstractmethod
    def constrain(self, task: Task, features: Features, ellipsoid: Section) -> Section:
        """The part of the ellipsoid that the planner's equalities and other blocks leave."""

    @abc.abstractmethod
    def solve(self, problem: Whitened, multipliers: Array | None, shared: bool) -> Answer:
        """Solve the whitened problems. If `shared`, all pairs' rows constrain the same u."""


def dual_value(
    multipliers: Float[Array, "m ..."],
    margins: Float[Array, "m ..."],
    objective: Float[Array, "n ..."],
    pushed: Float[Array, "n ..."],
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """The dual's value, given `pushed` = Aμ, and a lower bound on ‖u‖ over all valid u.

    The ball holds no valid point once the second exceeds 1.
    """
    paid = contract(multipliers, margins)
    return paid + length(objective + pushed), -paid / length(pushed)


def length(vectors: Float[Array, "n ..."]) -> Float[Array, "..."]:
    """The norm of each column, kept just above zero so that it can divide."""
    return jnp.sqrt(contract(vectors, vectors) + jnp.finfo(vectors.dtype).tiny)


def _apply(factor: Float[Array, "n n #P"], u: Float[Array, "n #P"]) -> Float[Array, "n #P"]:
    return stored(contract(jnp.swapaxes(factor, 0, 1), u[:, None]))


def sliced(ellipsoid: Section, normal: Float[Array, "n #P"], level: Float[Array, " #P"]) -> Section:
    """The ellipsoid's points with ⟨normal, z⟩ = level. A zero normal cuts nothing.

    This is the dual's minimum over the equality's free multiplier.
    """
    centre, factor, room = ellipsoid
    whitened = stored(contract(factor, normal[:, None]))
    size = stored(length(whitened))
    offset = jnp.where(contract(normal, normal) > 0, (level - contract(normal, centre)) / size, 0)
    unit = whitened / size[None]
    axis = _apply(factor, unit)
    return Section(
        centre + offset[None] * axis, factor - axis[:, None] * unit[None], room - offset**2
    )


def with_own_row_sum(task: Task, ellipsoid: Section) -> Section:
    """For each pair, the θ of an uncentred ellipsoid that make its row sum to one."""
    return sliced(ellipsoid, total(task.raw.features), jnp.ones(1, task.dtype))


def whitened_constraints(
    coordinates: Coordinates, ellipsoid: Section
) -> tuple[Float[Array, "K n #P"], Float[Array, "K #P"]]:
    """P ≥ 0 as unit rows A and margins c, for the ellipsoid mapped to the unit ball."""
    by_feature = jnp.swapaxes(coordinates.features, 0, 1)
    rows = stored(contract(by_feature[:, :, None], ellipsoid.factor[:, None]))
    sizes = stored(length(jnp.swapaxes(rows, 0, 1)))
    # The slack keeps a row that is zero up to rounding from passing for a constraint.
    slack = precision_of(rows.dtype).negligible
    margins = coordinates.base + contract(by_feature, ellipsoid.centre[:, None]) + slack
    margins /= sizes * jnp.sqrt(larger(ellipsoid.room, 0))[None]
    # Past ±1 a constraint misses the ball or excludes it, however far it is.
    return stored(rows / sizes[:, None]), stored(smaller(larger(margins, -2), 2))


def valid_max(
    planner: Planner,
    task: Task,
    x: Float[Array, "n #P"],
    estimate: Float[Array, "n B"],
    factor: Float[Array, "n n B"],
    radius: Float[Array, ""],
    multipliers: Float[Array, "K P"] | None = None,
    centred: bool = True,
) -> Answer:
    """`ellipsoid_max` over the valid kernels alone; where there is none, `ellipsoid_max` itself.

    The bound is never below the true maximum, and never above the closed form. It is
    max ⟨x,z⟩ over ‖z − ẑ‖_Σ ≤ β and P_z ≥ 0, for each pair's column of x.

    >>> import ucljax
    >>> task = ucljax.envs.hard(jax.random.key(0), d=2).task  # valid while |z| ≤ 0.1
    >>> ball = jnp.zeros((1, 1)), jnp.ones((1, 1, 1)), 1.0
    >>> answer = ucljax.valid_max(ucljax.ExactPlanner(), task, jnp.ones((1, 4)), *ball)
    >>> print(answer.bound.round(3))
    [0.1 0.1 0.1 0.1]
    """
    check_set(x, estimate, factor, radius)
    shape = Features(centred).coordinates(task).features.shape[1], len(task.blocks)
    check_shapes("the task", estimate=(estimate, shape), x=(x, (None, {1, task.rewards.size})))
    x, features = jnp.broadcast_to(x, (len(x), task.rewards.size)), Features(centred)
    whole = Section(estimate, factor, jnp.asarray(radius, x.dtype)[None] ** 2)
    ellipsoid = planner.constrain(task, features, whole)
    objective, reach = contract(ellipsoid.factor, x[:, None]), jnp.sqrt(larger(ellipsoid.room, 0))
    size = stored(length(stored(objective)))
    constraints = whitened_constraints(features.coordinates(task), ellipsoid)
    problem = Whitened(stored(objective / size[None]), *constraints)
    start = planner.cold_start(task) if multipliers is None else multipliers
    answer = planner.solve(problem, start, shared=len(task.blocks) == 1)
    empty = answer.empty | (ellipsoid.room < 0)
    bound = contract(ellipsoid.centre, x) + reach * size * answer.bound
    closed = ellipsoid_max(x, estimate, factor, radius)
    return answer._replace(
        bound=jnp.where(empty, closed, smaller(bound, closed)),
        point=ellipsoid.centre + reach[None] * _apply(ellipsoid.factor, answer.point),
        empty=empty,
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tightened:
    """The `Bound` of a planner: the least `valid_max` over the levels, where that is tighter."""

    loose: Bound
    multipliers: Float[Array, "L K P"] | None
    empty_sets: Integer[Array, ""]  # levels that a sweep found without a valid kernel
    planner: Planner = dataclasses.field(metadata={"static": True})
    features: Features

    def after_update(self, index: ArrayLike) -> "Tightened":
        return dataclasses.replace(self, loose=self.loose.after_update(index))

    def least(self, task: Task, levels: Levels, x: Array, ceiling: Pairs) -> tuple[Pairs, Bound]:
        planner, centred = self.planner, self.features.centred
        Search = tuple[Pairs, Array, Array, Array | None, Array]

        def solve(index: Array, search: Search) -> Search:
            best, points, known, warm, empty_sets = search
            start = None if warm is None else take(warm, index)
            answer = valid_max(planner, task, x, *levels.ellipsoid(index), start, centred)
            if warm is not None and answer.multipliers is not None:
                warm = put(warm, index, answer.multipliers)
            better = answer.bound < best
            points = jnp.where(better[None], answer.point, points)
            known = jnp.where(better, ~answer.empty & (not planner.couples_blocks(task)), known)
            empty_sets = count_up(empty_sets, answer.empty.any())
            return smaller(answer.bound, best), points, known, warm, empty_sets

        # A level that holds the best maximisers so far cannot do better, so it is not solved.
        def visit(step: Array, search: Search) -> Search:
            index = levels.active - 1 - step
            ellipsoid = levels.ellipsoid(index)
            inside = ellipsoid.squared_distance(search[1]) <= ellipsoid.radius**2
            return seldom(~(inside & search[2]).all(), functools.partial(solve, index), search)

        nowhere = jnp.zeros((len(x), len(ceiling)), x.dtype), jnp.zeros(len(ceiling), bool)
        unsolved = (jnp.full_like(ceiling, jnp.inf), *nowhere, self.multipliers, self.empty_sets)
        tight, *_, warm, empty = lax.fori_loop(jnp.int32(0), levels.active, visit, unsolved)
        bound, loose = self.loose.least(task, levels, x, ceiling)
        return smaller(tight, bound), Tightened(loose, warm, empty, planner, self.features)
