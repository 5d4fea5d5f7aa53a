"""The `exact` planner: every constraint, by a primal-dual interior point method."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Integer

from ucljax.core.arrays import larger, smaller
from ucljax.mdp.features import Features
from ucljax.mdp.task import Task
from ucljax.planning import dual
from ucljax.planning.dual import Answer, Section, Whitened

_CENTRING, _STEP_FRACTION, _MAX_STEPS = 0.2, 0.95, 80
_MAX_ENTRIES = 10**8  # beyond this, one sweep takes minutes
_BATCH_ENTRIES = 2**20  # pairs are solved in batches of about this many entries of A

_dot = functools.partial(jnp.matmul, precision="highest")


class _Search(NamedTuple):
    """The last slack and multiplier are those of the ball, ½(1 − ‖u‖²) ≥ 0."""

    point: Float[Array, " n"]
    slacks: Float[Array, " m+1"]
    multipliers: Float[Array, " m+1"]
    bound: Float[Array, ""]  # the least dual value seen
    distance: Float[Array, ""]  # the greatest lower bound seen on the distance to a valid point
    steps: Integer[Array, ""]
    going: Bool[Array, ""]


def _interior_point(
    objective: Float[Array, " n"], rows: Float[Array, "n m"], margins: Float[Array, " m"], pull: int
) -> _Search:
    """Maximise ⟨g,u⟩ − pull·‖u‖²/2 over the valid part of the ball, from an infeasible start."""
    tol = jnp.finfo(rows.dtype).eps ** 0.6

    def step(search: _Search) -> _Search:
        u, slacks, multipliers = search[:3]
        residual = jnp.append(margins + _dot(u, rows), (1 - _dot(u, u)) / 2) - slacks
        inverse = 1 / slacks
        weights, target = multipliers * inverse, _CENTRING * jnp.mean(slacks * multipliers)
        hessian = _dot(rows * weights[None, :-1], rows.T) + weights[-1] * jnp.outer(u, u)
        hessian += (pull + multipliers[-1]) * jnp.eye(len(u), dtype=u.dtype)
        force = target * inverse - weights * residual
        gradient = objective - (pull + force[-1]) * u + _dot(rows, force[:-1])
        move = jax.scipy.linalg.solve(hessian, gradient, assume_a="pos")
        slack_move = residual + jnp.append(_dot(move, rows), -_dot(u, move))
        multiplier_move = target * inverse - multipliers - weights * slack_move
        shrinkage = jnp.max(larger(-slack_move * inverse, -multiplier_move / multipliers))
        share = _STEP_FRACTION / jnp.maximum(shrinkage, _STEP_FRACTION)

        slacks, multipliers = slacks + share * slack_move, multipliers + share * multiplier_move
        bound, distance = dual.dual_value(
            multipliers[:-1], margins, objective, _dot(rows, multipliers[:-1])
        )
        error = _dot(slacks, multipliers) + jnp.max(jnp.abs(residual))
        # A failed factorisation gives NaN, which ends the search and leaves its best values.
        return _Search(
            jnp.where(jnp.isfinite(error), u + share * move, u),
            slacks,
            multipliers,
            smaller(bound, search.bound),
            larger(distance, search.distance),
            search.steps + 1,
            (error > tol) & (distance <= 1) & (search.steps < _MAX_STEPS),
        )

    slacks = jnp.append(jnp.maximum(margins, 0.1), 0.5)
    multipliers = 1 / (len(slacks) * slacks)
    free = jnp.all(margins + _dot(objective, rows) >= 0)  # then the closed form is the answer
    bound = dual.length(objective)
    first = (jnp.where(free, objective, 0), slacks, multipliers, bound, 0 * bound, jnp.int32(0))
    return lax.while_loop(lambda search: search.going, step, _Search(*first, ~free))


def _solve_all(whitened: Whitened, shared: bool, pull: int = 0) -> tuple[Array, Array, Array]:
    """The bound, the point and the distance of each pair."""
    objective, rows, margins = whitened
    features, pairs = objective.shape
    together = jnp.swapaxes(rows, 0, 1).reshape(features, -1), margins.ravel()
    own = () if shared else (jnp.broadcast_to(rows.T, (pairs, *rows.T.shape[1:])), margins.T)

    def solve(problem: tuple[Array, ...]) -> tuple[Array, Array, Array]:
        rows, margins = problem[1:] or together
        search = _interior_point(problem[0], rows, margins, pull)
        return search.bound, search.point, search.distance

    # Equal batches, as a remainder would be compiled a second time.
    most = max(1, _BATCH_ENTRIES // (rows.size if shared else rows[..., 0].size))
    batch = max(size for size in range(1, min(most, pairs) + 1) if pairs % size == 0)
    return lax.map(solve, (objective.T, *own), batch_size=batch)


def _with_all_row_sums(task: Task, ellipsoid: Section) -> Section:
    """The θ of an uncentred ellipsoid that make every row sum to one."""
    sums, free = task.raw.features.sum(axis=0).T, task.centred.basis
    # Along the free directions, row sums differ from zero by rounding alone.
    left, singular, right = jnp.linalg.svd(sums - _dot(_dot(sums, free), free.T), False)
    binding = singular > singular[0] * jnp.sqrt(jnp.finfo(task.dtype).eps)
    normals = jnp.where(binding[:, None], right, 0)[:, :, None]
    levels = jnp.where(binding, left.sum(axis=0) / singular, 0)[:, None]
    return lax.scan(lambda e, cut: (dual.sliced(e, *cut), None), ellipsoid, (normals, levels))[0]


@dataclasses.dataclass(frozen=True)
class ExactPlanner(dual.Planner):
    """The reference planner: the maximum over the θ whose rows are all distributions."""

    def check(self, task: Task) -> None:
        pairs = task.rewards.size
        constraints = len(task.raw.base) * (1 if self.couples_blocks(task) else pairs)
        if pairs * constraints > _MAX_ENTRIES:
            raise ValueError(
                f"the exact planner takes at most {_MAX_ENTRIES:,} pairs times constraints, and "
                f"this model has {pairs:,} times {constraints:,}; use the row planner"
            )

    def couples_blocks(self, task: Task) -> bool:
        return len(task.blocks) > 1

    def constrain(self, task: Task, features: Features, ellipsoid: Section) -> Section:
        if not self.couples_blocks(task):
            return ellipsoid if features.centred else _with_all_row_sums(task, ellipsoid)

        # Blocks share one radius, and each spends some of it on reaching its own valid rows.
        cut = ellipsoid if features.centred else dual.with_own_row_sum(task, ellipsoid)
        constraints = dual.whitened_constraints(features.coordinates(task), cut)
        distance = _solve_all(Whitened(jnp.zeros_like(cut.centre), *constraints), False, pull=1)[2]
        spent = ellipsoid.room - cut.room + larger(cut.room, 0) * distance**2
        room = cut.room - (spent.sum() - spent)
        return cut._replace(room=jnp.where(spent.sum() > ellipsoid.room, -1, room))

    def solve(self, problem: Whitened, multipliers: Array | None, shared: bool) -> Answer:
        bound, points, distance = _solve_all(problem, shared)
        return Answer(bound, points.T, jnp.full(len(bound), jnp.any(distance > 1)))
