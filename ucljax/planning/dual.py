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
    wanted: Bool[Array, " P"]  # the other pairs may be left with any bound


class Answer(NamedTuple):
    """A planner's result for each pair. In the whitened problem, ‖g‖ is 1 or 0."""

    bound: Float[Array, " P"]
    point: Float[Array, "n P"]  # about where the maximum lies
    empty: Bool[Array, " P"]  # proved to hold no valid kernel
    multipliers: Array  # the next call's warm start: μ, or the names of its positive entries


class Planner(abc.ABC):
    """A way to minimise the dual. It is static: equal planners share a compiled program."""

    def check(self, task: Task) -> None:
        """Raise a ValueError if the task is too large for this planner."""
        return

    @abc.abstractmethod
    def cold_start(self, task: Task, features: int) -> Array:
        """μ = 0, in the form of this planner's warm start."""

    def couples_blocks(self, task: Task) -> bool:
        """Whether a pair's bound also depends on the other pairs' blocks of θ."""
        return False

    @abc.abstractmethod
    def constrain(self, task: Task, features: Features, ellipsoid: Section) -> Section:
        """The part of the ellipsoid that the planner's equalities and other blocks leave."""

    @abc.abstractmethod
    def solve(self, problem: Whitened, start: Array, shared: bool) -> Answer:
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
    multipliers: Array | None = None,
    centred: bool = True,
    wanted: Bool[ArrayLike, " #P"] = True,
) -> Answer:
    """`ellipsoid_max` over the valid kernels alone; where there is none, `ellipsoid_max` itself.

    The bound is never below the true maximum, and never above the closed form. It is
    max ⟨x,z⟩ over ‖z − ẑ‖_Σ ≤ β and P_z ≥ 0, for each pair's column of x. Pairs that are not
    `wanted` may get a looser bound.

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
    problem = Whitened(
        stored(objective / size[None]), *constraints, jnp.broadcast_to(wanted, size.shape)
    )
    start = planner.cold_start(task, len(x)) if multipliers is None else multipliers
    answer = planner.solve(problem, start, shared=len(task.blocks) == 1)
    empty = answer.empty | (ellipsoid.room < 0)
    bound = contract(ellipsoid.centre, x) + reach * size * answer.bound
    closed = ellipsoid_max(x, estimate, factor, radius)
    return answer._replace(
        bound=jnp.where(empty, closed, smaller(bound, closed)),
        point=ellipsoid.centre + reach[None] * _apply(ellipsoid.factor, answer.point),
        empty=empty,
    )


class _Best(NamedTuple):
    """The least bound of the levels visited so far."""

    bound: Pairs
    point: Float[Array, "n P"]
    valid: Bool[Array, " P"]  # the point is a valid kernel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tightened:
    """The `Bound` of a planner: the least `valid_max` over the levels, where that is tighter."""

    loose: Bound
    multipliers: Array  # each level's warm start
    leader: Integer[Array, ""]  # the level that gave most of the last sweep's bounds
    empty_sets: Integer[Array, ""]  # levels that a sweep found without a valid kernel
    planner: Planner = dataclasses.field(metadata={"static": True})
    features: Features

    def after_update(self, index: ArrayLike, blocks: Array | None) -> "Tightened":
        return dataclasses.replace(self, loose=self.loose.after_update(index, blocks))

    def least(self, task: Task, levels: Levels, x: Array, ceiling: Pairs) -> tuple[Pairs, Bound]:
        planner, centred = self.planner, self.features.centred
        Search = tuple[_Best, Array, Array, Array]

        def solve(index: Array, wanted: Array, search: Search) -> Search:
            best, warm, leader, empty_sets = search
            ellipsoid, start = levels.ellipsoid(index), take(warm, index)
            answer = valid_max(planner, task, x, *ellipsoid, start, centred, wanted)
            better = stored(wanted & (answer.bound < best.bound))
            best = _Best(
                jnp.where(better, answer.bound, best.bound),
                jnp.where(better[None], answer.point, best.point),
                jnp.where(better, ~answer.empty & (not planner.couples_blocks(task)), best.valid),
            )
            leader = jnp.where(2 * better.sum() > len(better), index, leader)
            warm = put(warm, index, answer.multipliers)
            return best, warm, leader, count_up(empty_sets, answer.empty.any())

        # A level that holds a pair's best maximiser so far cannot do better for that pair.
        def visit(step: Array, search: Search) -> Search:
            index = (self.leader + step) % levels.active
            ellipsoid, best = levels.ellipsoid(index), search[0]
            inside = ellipsoid.squared_distance(best.point) <= ellipsoid.radius**2
            wanted = stored(~(inside & best.valid))
            return seldom(wanted.any(), functools.partial(solve, index, wanted), search)

        nowhere = jnp.zeros((len(x), len(ceiling)), x.dtype), jnp.zeros(len(ceiling), bool)
        unsolved = _Best(jnp.full_like(ceiling, jnp.inf), *nowhere)
        first = unsolved, self.multipliers, self.leader, self.empty_sets
        best, warm, leader, empty = lax.fori_loop(jnp.int32(0), levels.active, visit, first)
        bound, loose = self.loose.least(task, levels, x, ceiling)
        tightened = Tightened(loose, warm, leader, empty, planner, self.features)
        return smaller(best.bound, bound), tightened
