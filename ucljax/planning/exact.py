"""The `exact` planner: the constraints of every row."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ucljax.core.arrays import contract, larger
from ucljax.mdp.features import Features
from ucljax.mdp.task import Task
from ucljax.planning import active_set, dual
from ucljax.planning.dual import Answer, Section, Whitened

_MAX_ENTRIES = 10**8  # beyond this, one plan takes minutes

_dot = functools.partial(jnp.matmul, precision="highest")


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
        pairs, constraints = task.rewards.size, self._constraints(task)
        if pairs * constraints > _MAX_ENTRIES:
            raise ValueError(
                f"the exact planner takes at most {_MAX_ENTRIES:,} pairs times constraints, and "
                f"this model has {pairs:,} times {constraints:,}; use the row planner"
            )

    def _constraints(self, task: Task) -> int:
        return len(task.raw.base) * (1 if self.couples_blocks(task) else task.rewards.size)

    def cold_start(self, task: Task, features: int) -> Array:
        return active_set.none_tight(features, self._constraints(task), task.rewards.size)

    def couples_blocks(self, task: Task) -> bool:
        return len(task.blocks) > 1

    def constrain(self, task: Task, features: Features, ellipsoid: Section) -> Section:
        if not self.couples_blocks(task):
            return ellipsoid if features.centred else _with_all_row_sums(task, ellipsoid)

        # Blocks share one radius, and each spends some of it on reaching its own valid rows.
        cut = ellipsoid if features.centred else dual.with_own_row_sum(task, ellipsoid)
        constraints = dual.whitened_constraints(features.coordinates(task), cut)
        problem = Whitened(
            jnp.zeros_like(cut.centre), *constraints, jnp.ones(len(task.blocks), bool)
        )
        _, nearest, empty, _ = active_set.maximise(problem, None, shared=False)
        spent = ellipsoid.room - cut.room + larger(cut.room, 0) * contract(nearest, nearest)
        room = cut.room - (spent.sum() - spent)
        return cut._replace(room=jnp.where(empty.any() | (spent.sum() > ellipsoid.room), -1, room))

    def solve(self, problem: Whitened, start: Array, shared: bool) -> Answer:
        answer = active_set.maximise(problem, start, shared)
        return answer._replace(empty=jnp.full_like(answer.empty, answer.empty.any()))
