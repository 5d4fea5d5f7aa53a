"""Exact values: of a fixed policy, and the optimal ones by policy iteration."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Integer, Shaped

from ucljax.core.arrays import contract, take
from ucljax.core.precision import precision_of
from ucljax.mdp.model import MDP

# Policy iteration needs a handful of steps; the bound only guards against rounding cycles.
_MAX_IMPROVEMENTS = 1000
_LAPACK_STATES = 64


class Solution(NamedTuple):
    """A solved model, from which the gap of any policy follows."""

    transitions: Float[Array, "S A S"]
    gamma: Float[Array, ""]
    value: Float[Array, " S"]  # V*
    action_gaps: Float[Array, "S A"]  # V*(s) − Q*(s,a), exactly zero for an optimal action
    smallest_gap: Float[Array, ""]  # infinite where no action is wrong


def follow(table: Shaped[Array, "S A *rest"], policy: Integer[Array, " S"]) -> Array:
    """table[s, policy[s]] for every s."""
    return jax.vmap(take)(table, policy)


def discounted_sum(
    chain: Float[Array, "S S"], gamma: Float[Array, ""], rewards: Float[Array, "S R"]
) -> Float[Array, "S R"]:
    """(I − γ·chain)⁻¹·rewards."""
    states = len(chain)
    system = jnp.eye(states, dtype=chain.dtype) - gamma * chain
    if states > _LAPACK_STATES:
        return jnp.linalg.solve(system, rewards)

    # Gauss-Jordan, as a LAPACK call costs more than a small solve. The system is diagonally
    # dominant, so it needs no pivoting.
    def eliminate(state: Array, rows: Array) -> Array:
        row = take(rows, state)
        row = (row * (1 / take(row, state)))[None]
        is_pivot = jnp.arange(states, dtype=state.dtype)[:, None] == state
        return jnp.where(is_pivot, row, rows - take(rows, state, axis=1)[:, None] * row)

    rows = jnp.concatenate([system, rewards], axis=1)
    return lax.fori_loop(jnp.int32(0), jnp.int32(states), eliminate, rows)[:, states:]


def policy_gaps(solution: Solution, policy: Integer[Array, " S"]) -> Float[Array, " S"]:
    """V* − V^π, as the discounted sum of action gaps: nothing cancels, so zero stays zero."""
    action_gaps = follow(solution.action_gaps, policy)[:, None]
    return discounted_sum(follow(solution.transitions, policy), solution.gamma, action_gaps)[:, 0]


@jax.jit
def solve(mdp: MDP) -> Solution:
    """V*, the action gaps and the model's smallest gap."""
    task, transitions = mdp.task, mdp.transitions
    rounding = precision_of(task.dtype).negligible * task.horizon
    allowed = task.allowed[None]
    by_successor = jnp.moveaxis(transitions, 2, 0)

    def improve(search: tuple[Array, ...]) -> tuple[Array, ...]:
        policy, _, _, _, step = search
        rewards = follow(task.rewards, policy)[:, None]
        value = discounted_sum(follow(transitions, policy), task.gamma, rewards)
        # Relative values keep the action gaps accurate when H is large.
        ahead = contract(by_successor, (value - value.min())[:, None])
        q = jnp.where(allowed, task.rewards + task.gamma * ahead, -jnp.inf)
        gaps = q.max(axis=1, keepdims=True) - q
        gaps = jnp.where(gaps <= rounding / task.horizon, 0, gaps)
        wrong = follow(gaps, policy) > 0
        policy = jnp.where(wrong, jnp.argmin(gaps, axis=1).astype(jnp.int32), policy)
        return policy, value[:, 0], gaps, wrong.any(), step + 1

    blank = jnp.zeros_like(task.rewards)
    policy, value, gaps, unfinished, _ = lax.while_loop(
        lambda search: search[3] & (search[4] < _MAX_IMPROVEMENTS),
        improve,
        (jnp.zeros(task.states, jnp.int32), blank[:, 0], blank, jnp.array(True), jnp.int32(0)),
    )
    value = jnp.where(unfinished, jnp.nan, value)
    gaps = jnp.where(allowed, gaps, 0)
    own_gaps = _single_action_gaps(transitions, task.gamma, policy, gaps)
    smallest = _least_where(own_gaps > rounding, own_gaps)
    return Solution(transitions, task.gamma, value, gaps, smallest)


def _least_where(mask: Bool[Array, "..."], values: Float[Array, "..."]) -> Float[Array, ""]:
    return jnp.where(mask, values, jnp.inf).min()


def _single_action_gaps(
    transitions: Float[Array, "S A S"],
    gamma: Float[Array, ""],
    best: Integer[Array, " S"],
    action_gaps: Float[Array, "S A"],
) -> Float[Array, "S A"]:
    """The gap in s of the optimal policy with a in place of its action in s."""
    chain = follow(transitions, best)
    visits = discounted_sum(chain, gamma, jnp.eye(len(chain), dtype=chain.dtype))
    # One changed row changes the discounted visits to s by the Sherman-Morrison formula.
    shift = jnp.sum((transitions - chain[:, None]) * visits.T[:, None], axis=2)
    return action_gaps * jnp.diagonal(visits)[:, None] / (1 - gamma * shift)


def optimal_value(mdp: MDP) -> Float[Array, " S"]:
    """V*, the optimal discounted value of each state, in the user's reward units."""
    units = mdp.task.units
    return units.scale * solve(mdp).value + units.shift * mdp.task.horizon
