"""Branches and loops of one seed, scheduled to suit the form that is being traced.

A batched `while_loop` selects its whole state on every trip, and the host waits at every test.
So in lockstep, `when` is a select, and the loops here touch only what they change.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Shaped

from ucljax.core.forms import in_lockstep

type Step[State] = Callable[[State], State]
Arrays = list[Array]

MIN_LANES = 4096  # a GPU takes about as long over fewer
_SELDOM = 16  # a seldom branch serves one seed in this many at a time


def when[State](condition: Bool[Array, ""] | bool, change: Step[State], state: State) -> State:
    """`change(state)` if `condition`, else `state`."""
    if isinstance(condition, bool):
        return change(state) if condition else state
    if in_lockstep():
        return either(condition, change(state), state)
    return seldom(condition, change, state)


def either(condition: Bool[Array, ""], chosen: Any, other: Any) -> Any:
    """The pytree `chosen` if `condition`, else `other`. Leaves that they share are left alone."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, other)


def seldom[State](
    condition: Array, change: Step[State], state: State, crowd: int = _SELDOM
) -> State:
    """`when`, for a costly change that few seeds need: in lockstep, only those few pay."""

    # Unlike `cond`, a loop of zero or one trips works in place.
    def once(pending: tuple[Array, State]) -> tuple[Array, State]:
        return jnp.array(False), when(not in_lockstep() or pending[0], change, pending[1])

    return in_turns(lambda pending: pending[0], once, (condition, state), crowd)[1]


def each(function: Callable[[Any], Any], rows: Any) -> Any:
    """`function` of every row: one after another, or in lockstep all at once."""
    if in_lockstep():
        return jax.vmap(function)(rows)
    if _is_single(rows):
        return jax.tree.map(lambda result: result[None], function(_first(rows)))
    return lax.map(function, rows)


def fold[State](step: Callable[[State, Any], State], state: State, rows: Any) -> State:
    """`state = step(state, row)` for each row in turn."""
    if _is_single(rows):
        return step(state, _first(rows))
    return lax.scan(lambda state, row: (step(state, row), None), state, rows)[0]


def _is_single(rows: Any) -> bool:  # a round has one row, and `in_place` cannot see into a scan
    return len(jax.tree.leaves(rows)[0]) == 1


def _first(rows: Any) -> Any:
    return jax.tree.map(lambda part: jnp.asarray(part)[0], rows)


@jax.custom_batching.custom_vmap
def share(flag: Shaped[Array, ""]) -> Array:
    """The share of a lockstep batch that raises a flag. It may steer work, but never a result."""
    return flag.astype(jnp.float32)


share.def_vmap(lambda size, batched, flags: (share(flags.mean(dtype=jnp.float32)), False))


def repeat(pending: Callable, step: Callable, *state: Any, burst: int = 0) -> Any:
    """`while pending(*state): state = step(*state)`.

    In lockstep, finished seeds go on stepping, which must be harmless. For a small state, a `burst`
    of that many steps between tests leaves them alone instead.
    """
    if not in_lockstep():
        return lax.while_loop(lambda now: pending(*now), lambda now: step(*now), state)

    def steps(now: Any) -> Any:
        for _ in range(burst):
            now = when(pending(*now), lambda now: step(*now), now)
        return now if burst else step(*now)

    return lax.while_loop(lambda now: share(pending(*now)) > 0, steps, state)


def in_turns[State](
    urgency: Callable, step: Step[State], state: State, crowd: int = _SELDOM
) -> State:
    """`repeat` while `urgency(state)` is not zero, for seeds that need unequal numbers of steps.

    In lockstep, `crowd` seeds share each lane, and every step goes to the most urgent. Finished
    seeds drop out, and slow ones run all the time.
    """
    if not in_lockstep():
        return lax.while_loop(lambda state: urgency(state).astype(bool), step, state)
    leaves, tree = jax.tree.flatten(state)
    # Tracing brings out what a step closes over, which has to go to the lanes too.
    traced = jax.make_jaxpr(lambda state: (after := step(state), urgency(after)))(state)
    ends = zip([*traced.jaxpr.invars, None], traced.jaxpr.outvars, strict=True)
    changed = [before is not after for before, after in ends]

    def move(given: Arrays, leaves: Arrays) -> Arrays:  # the last leaf is the urgency
        return list(jax.core.eval_jaxpr(traced.jaxpr, given, *leaves[:-1]))

    @jax.custom_batching.custom_vmap
    def run(given: Arrays, leaves: Arrays) -> Arrays:
        return lax.while_loop(lambda leaves: leaves[-1].any(), partial(move, given), leaves)

    @run.def_vmap
    def run_batch(seeds: int, batched: Any, given: Arrays, leaves: Arrays) -> Any:
        lanes, axes = max(seeds // crowd, MIN_LANES), jax.tree.map({True: 0}.get, batched)

        def turn(leaves: Arrays) -> Arrays:
            if lanes >= seeds:
                return jax.vmap(move, (axes[0], 0))(given, leaves)
            chosen = jnp.argsort(leaves[-1])[-lanes:]
            own = [part[chosen] if b else part for part, b in zip(given, batched[0], strict=True)]
            after = jax.vmap(move, (axes[0], 0))(own, [leaf[chosen] for leaf in leaves])
            return [
                leaf.at[chosen].set(new, unique_indices=True) if differs else leaf
                for leaf, new, differs in zip(leaves, after, changed, strict=True)
            ]

        leaves = jax.vmap(lambda leaves: leaves, (axes[1],), axis_size=seeds)(leaves)
        return lax.while_loop(lambda now: now[-1].any(), turn, leaves), [True] * len(leaves)

    return jax.tree.unflatten(tree, run(list(traced.consts), [*leaves, urgency(state)])[:-1])
