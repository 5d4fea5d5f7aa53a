"""Exact values: of a fixed policy, and the optimal ones by policy iteration."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Integer, Shaped

from ucljax.core.arrays import contract, put, stored, take
from ucljax.core.forms import in_lockstep
from ucljax.core.gradients import differentiated_as, fixed_point, highest
from ucljax.core.precision import precision_of
from ucljax.core.sharding import local
from ucljax.mdp.model import MDP

# Up to these many states, values come from elimination and from LAPACK; beyond, from iteration.
ELIMINATION_STATES = 64
DENSE_STATES = 512

_TERMS = 4  # of a series, between two tests of its end
_CANDIDATES = 200  # for the smallest gap of a model past `ELIMINATION_STATES`


class Dynamics(NamedTuple):
    """The true kernel, by state and action. Small models are dense, whatever their features."""

    probabilities: Float[Array, "S A K"]
    successors: Integer[Array, "S A K"] | None
    gamma: Float[Array, ""]


class Solution(NamedTuple):
    """A solved model, from which the gap of any policy follows."""

    dynamics: Dynamics
    value: Float[Array, " S"]  # V*
    action_gaps: Float[Array, "S A"]  # V*(s) − Q*(s,a), exactly zero for an optimal action
    smallest_gap: Float[Array, ""]  # infinite where no action is wrong, NaN if undecided


def follow(table: Shaped[Array, "S A *rest"], policy: Integer[Array, " S"]) -> Array:
    """table[s, policy[s]] for every s."""
    return jax.vmap(take)(table, policy)


def _expectation(
    probabilities: Float[Array, "K *rest"],
    successors: Integer[Array, "K *rest"] | None,
    value: Float[Array, " S"],
) -> Float[Array, " *rest"]:
    if successors is None:
        return contract(probabilities, value.reshape(-1, *[1] * (probabilities.ndim - 1)))
    reached = value.at[successors].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return contract(probabilities, reached)


def _by_elimination(system: Float[Array, "S S"], rewards: Float[Array, " S"]) -> Float[Array, " S"]:
    """Gauss-Jordan, where a LAPACK call would cost more. Diagonal dominance spares the pivoting."""
    states = len(system)

    def eliminated(state: Any, rows: Array, column: Array, row: Array) -> Array:
        is_pivot = jnp.arange(states, dtype=jnp.int32)[:, None] == state
        return jnp.where(is_pivot, row[None], rows - column * row[None])

    def narrowing(rows: Array, state: int) -> Array:  # which drops the first column
        row = take(rows, state)
        return eliminated(state, rows[:, 1:], rows[:, :1], row[1:] * (1 / row[0]))

    def in_place(state: Array, rows: Array) -> Array:
        row, column = take(rows, state), stored(take(rows, state, axis=1))
        return eliminated(state, rows, column[:, None], stored(row * (1 / take(row, state))))

    rows = jnp.concatenate([system, rewards[:, None]], axis=1)
    if in_lockstep():
        return functools.reduce(narrowing, range(states), rows)[:, 0]
    return lax.fori_loop(jnp.int32(0), jnp.int32(states), in_place, rows)[:, -1]


def discounted_sum(
    dynamics: Dynamics, policy: Integer[Array, " S"], rewards: Float[Array, "S A"]
) -> Float[Array, " S"]:
    """The value of a policy under non-negative rewards: (I − γ·P_π)⁻¹·r_π."""
    chain, earned = follow(dynamics.probabilities, policy), follow(rewards, policy)
    gamma = dynamics.gamma
    if len(chain) <= DENSE_STATES:
        system = jnp.eye(len(chain), dtype=chain.dtype) - gamma * chain
        solver = _by_elimination if len(chain) <= ELIMINATION_STATES else jnp.linalg.solve
        return solver(system, earned)

    reached = None if dynamics.successors is None else stored(follow(dynamics.successors, policy).T)
    weights = stored(gamma * chain.T)
    # The terms shrink by γ, so what is left out is at most H times the last one.
    enough = 0.01 * precision_of(chain.dtype).negligible * (1 - gamma)

    def add_terms(series: tuple[Array, Array]) -> tuple[Array, Array]:
        summed, term = series
        for _ in range(_TERMS):
            term = stored(_expectation(weights, reached, term))
            summed += term
        return summed, term

    return lax.while_loop(lambda now: jnp.any(now[1] > enough), add_terms, (earned, earned))[0]


def policy_gaps(solution: Solution, policy: Integer[Array, " S"]) -> Float[Array, " S"]:
    """V* − V^π, as the discounted sum of action gaps: nothing cancels, so zero stays zero."""
    return discounted_sum(solution.dynamics, policy, solution.action_gaps)


def _dynamics(mdp: MDP) -> Dynamics:
    task = mdp.task
    if task.successors is None or task.states <= DENSE_STATES:
        return Dynamics(mdp.transitions, None, task.gamma)
    tables = [t.reshape(len(t), -1, task.states).T for t in (mdp.kernel, task.successors)]
    return Dynamics(tables[0], tables[1], task.gamma)


@jax.jit
@local
def solve(mdp: MDP) -> Solution:
    """V*, the action gaps and the model's smallest gap, in the agent's units."""
    task, dynamics = mdp.task, _dynamics(mdp)
    negligible, allowed = precision_of(task.dtype).negligible, task.allowed
    by_successor = jax.tree.map(lambda table: jnp.moveaxis(table, 2, 0), dynamics[:2])

    def improve(search: Any) -> Any:
        policy, _, _, _, step = search
        value = discounted_sum(dynamics, policy, task.rewards)
        # Relative values keep the action gaps accurate when H is large.
        ahead = _expectation(by_successor[0], by_successor[1], value - value.min())
        q = jnp.where(allowed, task.rewards + task.gamma * ahead, -jnp.inf)
        gaps = q.max(axis=1, keepdims=True) - q
        gaps = jnp.where(gaps <= negligible, 0, gaps)
        wrong = follow(gaps, policy) > 0
        policy = jnp.where(wrong, jnp.argmin(gaps, axis=1).astype(jnp.int32), policy)
        return policy, value, gaps, wrong.any(), step + 1

    # A long chain can take a step per state. The bound only guards against rounding cycles.
    blank = jnp.zeros_like(task.rewards)
    first = jnp.broadcast_to(jnp.argmax(allowed, axis=1).astype(jnp.int32), task.states)
    policy, value, gaps, unfinished, _ = lax.while_loop(
        lambda search: search[3] & (search[4] < 1000 + task.states),
        improve,
        (first, blank[:, 0], blank, jnp.array(True), jnp.int32(0)),
    )
    gaps = jnp.where(allowed, gaps, 0)
    smallest = _smallest_gap(dynamics, policy, gaps, negligible * task.horizon)
    return Solution(dynamics, jnp.where(unfinished, jnp.nan, value), gaps, smallest)


def _smallest_gap(
    dynamics: Dynamics, best: Array, action_gaps: Float[Array, "S A"], rounding: Array
) -> Float[Array, ""]:
    """The least gap in s of the optimal policy with one wrong action in s.

    That gap is at least the action gap, so actions are tried in that order until none can win.
    """
    states, actions = action_gaps.shape
    budget = action_gaps.size if states <= ELIMINATION_STATES else _CANDIDATES

    def try_next(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        untried, smallest, tries = search
        pair = jnp.argmin(untried).astype(jnp.int32)
        state = pair // actions
        gap = take(discounted_sum(dynamics, put(best, state, pair % actions), action_gaps), state)
        return put(untried, pair, jnp.inf), jnp.minimum(smallest, gap), tries + 1

    untried = jnp.where(action_gaps > rounding, action_gaps, jnp.inf).ravel()
    untried, smallest, _ = lax.while_loop(
        lambda search: (search[0].min() < search[1]) & (search[2] < budget),
        try_next,
        (untried, jnp.inf + rounding, jnp.int32(0)),
    )
    return jnp.where(untried.min() < smallest, jnp.nan, smallest)


def _by_bellman(value: Float[Array, " S"], mdp: MDP) -> Float[Array, " S"]:
    task, kernel = mdp.task, mdp.kernel

    def backup(value: Array) -> Array:
        ahead = task.by_action(contract(kernel, task.at_successors(value))).T
        return highest(jnp.where(task.allowed, task.rewards + task.gamma * ahead, -jnp.inf).T)

    return fixed_point(backup, value)


@jax.jit
def optimal_value(mdp: MDP) -> Float[Array, " S"]:
    """V*, which solves V(s) = max_a [r(s,a) + γ·P·V(s,a)], in the user's reward units.

    Its derivatives are those of that equation's solution.

    >>> import ucljax
    >>> def value(gamma):
    ...     return ucljax.optimal_value(ucljax.envs.hard(jax.random.key(0), 2, 0.05, gamma))[0]
    >>> print(f"{value(0.9):.2f} {jax.grad(value)(0.9):.1f}")
    4.15 51.1
    """
    value = differentiated_as(_by_bellman)(lambda mdp: solve(mdp).value)(mdp)
    return mdp.task.in_user_units(value)
