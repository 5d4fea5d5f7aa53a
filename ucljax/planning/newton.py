"""A Newton step between two sweeps, which a large sparse model repays many times over.

Sweeps shrink the error by γ each, as it flows along the greedy policy. Following that flow with the
optimistic kernel held fixed needs one action and no confidence set, so a move costs a fiftieth of a
sweep. Only the next V changes: a plan still ends on a sweep that meets its stopping rule.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ucljax.confidence.levels import Levels
from ucljax.core.arrays import contract, greatest, larger, least, smaller, stored, total
from ucljax.core.loops import when
from ucljax.mdp.task import Task
from ucljax.mdp.values import DENSE_STATES
from ucljax.planning.evi import Plan

# A plan that the first steps do not finish is far from linear, and needs sweeps between them. At
# last it is left to the sweeps, which are sure to converge.
_FIRST, _THEN_EVERY, _LAST = 2, 4, 40
_HORIZONS = 3  # the flow is followed for this many, which leaves e⁻³ of it

Values = Float[Array, " S"]


def hastened(task: Task, levels: Levels, before: Values, plan: Plan, done: Array) -> Plan:
    """The plan after a sweep from the values `before`, with its next V nearer to the solution."""
    if task.successors is None or task.states <= DENSE_STATES or len(task.blocks) > 1:
        return plan

    table = task.successors

    def step(_: Values) -> Values:
        backup = stored(greatest(plan.q))
        greedy = plan.q == backup[None]
        successors = _played(greedy, table)

        def ahead(value: Values) -> Float[Array, "K S"]:
            reached = task.with_restart(value).at[successors]
            return reached.get(mode="promise_in_bounds", wrap_negative_indices=False)

        def follow(_: Array, move: Values) -> Values:
            return stored(residual + contract(weights, ahead(move)))

        # V + move solves the linearised equation: move = TV − V + γ·P·move.
        residual = stored(backup - before)
        shift = stored((greatest(residual) + least(residual)) / 2)  # whose part needs no following
        residual = stored(residual - shift)
        weights = stored(task.gamma * _slopes(task, levels, plan, greedy, stored(ahead(before))))
        moves = jnp.nan_to_num(_HORIZONS * task.horizon).astype(jnp.int32)
        move = lax.fori_loop(jnp.int32(0), moves, follow, residual)
        value = stored(before + move + task.horizon * shift)
        return value - stored(least(value)) if plan.memo.features.centred else value

    due = (plan.sweeps <= _FIRST) | ((plan.sweeps % _THEN_EVERY == 0) & (plan.sweeps <= _LAST))
    return plan._replace(value=when(due & ~done, step, plan.value))


def _played(greedy: Bool[Array, "A S"], table: Array) -> Array:
    """The columns of a table by pair that belong to a greedy action of each state."""
    chosen, *others = jnp.unstack(table.reshape(*table.shape[:-1], *greedy.shape), axis=-2)
    for is_greedy, other in zip(jnp.unstack(greedy)[1:], others, strict=True):
        chosen = jnp.where(lax.broadcast_to_rank(is_greedy, other.ndim), other, chosen)
    return stored(chosen)


def _slopes(
    task: Task, levels: Levels, plan: Plan, greedy: Array, reached: Float[Array, "K S"]
) -> Float[Array, "K S"]:
    """How each state's bound on P·V moves with V at its successors, made a distribution."""
    base, features = (_played(greedy, t) for t in plan.memo.features.coordinates(task)[:2])
    x = stored(contract(features, reached[:, None]))

    def visit(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        point = stored(levels.ellipsoid(index).maximiser(x))
        bound = stored(contract(point, x))
        return smaller(bound, best[0]), jnp.where((bound < best[0])[None], point, best[1])

    first = jnp.full_like(x[0], jnp.inf), jnp.zeros_like(x)
    bound, point = lax.fori_loop(jnp.int32(0), levels.active, visit, first)
    rows = larger(base + contract(jnp.swapaxes(features, 0, 1), point[:, None]), 0)

    # A bound that is carried, or clipped to the range of V, follows a single successor.
    possible = True if task.support is None else _played(greedy, task.support)
    anchor, fresh = _played(greedy, plan.anchor), stored(contract(base, reached) + bound)
    carried = stored(greatest(anchor != reached))
    low = stored(fresh <= least(jnp.where(possible, reached, jnp.inf)))
    high = stored(fresh >= greatest(jnp.where(possible, reached, -jnp.inf)))
    lead = jnp.where(carried[None], reached - anchor, jnp.where(low[None], -reached, reached))
    lead = stored(jnp.where(possible, lead, -jnp.inf))
    single = (lead == stored(greatest(lead))[None]).astype(rows.dtype)
    rows = stored(jnp.where((carried | low | high)[None], single, rows))
    return rows * stored(1 / larger(total(rows), 1))[None]
