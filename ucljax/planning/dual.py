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
from jaxtyping import Array, Bool, Float, Integer

from ucljax.confidence import Levels, squared_distance
from ucljax.core.arrays import contract, count_up, larger, put, smaller, stored, take, total
from ucljax.core.loops import when
from ucljax.core.precision import counter, precision_of
from ucljax.mdp.task import Coordinates, Task
from ucljax.planning.bounds import ellipsoid_max


class Ellipsoid(NamedTuple):
    """The points centre + factor·u with ‖u‖² ≤ room, which is negative for an empty set."""

    centre: Float[Array, "n #P"]
    factor: Float[Array, "n n #P"]
    room: Float[Array, " #P"]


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
    def constrain(self, task: Task, centred: bool, ellipsoid: Ellipsoid) -> Ellipsoid:
        """The part of the ellipsoid that the planner's equalities and other blocks leave."""

    @abc.abstractmethod
    def solve(
        self,
        objective: Float[Array, "n P"],
        rows: Float[Array, "K n #P"],
        margins: Float[Array, "K #P"],
        multipliers: Float[Array, "K P"] | None,
        shared: bool,
    ) -> Answer:
        """Solve the whitened problems. If `shared`, all pairs' rows constrain the same u."""


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["multipliers", "empty_sets"],
    meta_fields=["planner"],
)
@dataclasses.dataclass(frozen=True)
class Tightening:
    """What a planner carries from sweep to sweep."""

    planner: Planner
    multipliers: Float[Array, "L K P"] | None
    empty_sets: Integer[Array, ""]  # levels that a sweep found without a valid kernel


def first_tightening(planner: Planner, task: Task, levels: int) -> Tightening:
    """The planner's state for a stack of this size, before any sweep."""
    planner.check(task)
    cold = planner.cold_start(task)
    return Tightening(planner, None if cold is None else jnp.stack([cold] * levels), counter())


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


def sliced(
    ellipsoid: Ellipsoid, normal: Float[Array, "n #P"], level: Float[Array, " #P"]
) -> Ellipsoid:
    """The ellipsoid's points with ⟨normal, z⟩ = level. A zero normal cuts nothing.

    This is the dual's minimum over the equality's free multiplier.
    """
    centre, factor, room = ellipsoid
    whitened = stored(contract(factor, normal[:, None]))
    size = stored(length(whitened))
    offset = jnp.where(contract(normal, normal) > 0, (level - contract(normal, centre)) / size, 0)
    unit = whitened / size[None]
    axis = _apply(factor, unit)
    return Ellipsoid(
        centre + offset[None] * axis, factor - axis[:, None] * unit[None], room - offset**2
    )


def with_own_row_sum(task: Task, ellipsoid: Ellipsoid) -> Ellipsoid:
    """For each pair, the θ of an uncentred ellipsoid that make its row sum to one."""
    return sliced(ellipsoid, total(task.raw.features), jnp.ones(1, task.dtype))


def whitened_constraints(
    coordinates: Coordinates, ellipsoid: Ellipsoid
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

    The bound is never below the true maximum, and never above the closed form.
    """
    x = jnp.broadcast_to(x, (len(x), task.rewards.size))
    whole = Ellipsoid(estimate, factor, jnp.asarray(radius, x.dtype)[None] ** 2)
    ellipsoid = planner.constrain(task, centred, whole)
    objective, reach = contract(ellipsoid.factor, x[:, None]), jnp.sqrt(larger(ellipsoid.room, 0))
    size = stored(length(stored(objective)))
    answer = planner.solve(
        stored(objective / size[None]),
        *whitened_constraints(task.coordinates(centred), ellipsoid),
        planner.cold_start(task) if multipliers is None else multipliers,
        shared=len(task.blocks) == 1,
    )
    empty = answer.empty | (ellipsoid.room < 0)
    bound = contract(ellipsoid.centre, x) + reach * size * answer.bound
    closed = ellipsoid_max(x, estimate, factor, radius)
    return answer._replace(
        bound=jnp.where(empty, closed, smaller(bound, closed)),
        point=ellipsoid.centre + reach[None] * _apply(ellipsoid.factor, answer.point),
        empty=empty,
    )


def least_valid_bound(
    task: Task, centred: bool, levels: Levels, tightening: Tightening, x: Float[Array, "n #P"]
) -> tuple[Float[Array, " P"], Tightening]:
    """The least `valid_max` over the active levels.

    A level that holds the best maximisers so far cannot do better, so it is not solved.
    """
    planner, pairs = tightening.planner, task.rewards.size
    Search = tuple[Array, Array, Tightening]

    def solve(index: Array, search: Search) -> Search:
        best, points, tightening = search
        warm = tightening.multipliers
        estimate, factor, radius = levels.ellipsoid(index)
        start = None if warm is None else take(warm, index)
        answer = valid_max(planner, task, x, estimate, factor, radius, start, centred)
        if warm is not None and answer.multipliers is not None:
            warm = put(warm, index, answer.multipliers)
        found = jnp.where(answer.empty[None] | planner.couples_blocks(task), jnp.nan, answer.point)
        return (
            smaller(answer.bound, best),
            jnp.where((answer.bound < best)[None], found, points),
            Tightening(planner, warm, count_up(tightening.empty_sets, answer.empty.any())),
        )

    def visit(step: Array, search: Search) -> Search:
        index = levels.active - 1 - step
        inside = squared_distance(levels, index, search[1]) <= take(levels.radius, index) ** 2
        return when(~inside.all(), functools.partial(solve, index), search)

    unsolved = jnp.full(pairs, jnp.inf, x.dtype), jnp.full((len(x), pairs), jnp.nan, x.dtype)
    best, _, tightening = lax.fori_loop(jnp.int32(0), levels.active, visit, (*unsolved, tightening))
    return best, tightening
