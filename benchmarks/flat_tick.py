"""UPAC-UCLK, round by round, as one branch-free JAX tick over all seeds and levels.

The peer on a GPU: what a careful engineer would write for one in a day.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.compiled_loop import EPSILONS, centre, optimal_value, random_mixture

once = lax.optimization_barrier
TICKS_PER_TEST = 64  # the host waits for the device at each test of the loop


class Model(NamedTuple):
    base: Array  # [S, P], with pair = action·S + state
    psi: Array  # [S, n, P]
    kernel: Array  # [P, S]
    rewards: Array  # [A, S]
    best_value: Array  # [S]
    bound: Array


class State(NamedTuple):
    inverse: Array  # [n(n+1)/2, L]: the lower triangle of each level's Σ⁻¹
    estimate: Array  # [n, L]
    log_det: Array  # [L]
    active: Array
    value: Array  # [S]
    anchor: Array  # [S, P]
    anchor_bound: Array  # [P]
    state: Array
    round: Array
    key: Array
    mistakes: Array
    regret: Array


def triangle(n):
    return [(i, j) for i in range(n) for j in range(i + 1)]


def solve(system, right):
    """Gauss-Jordan elimination, which needs no pivots as the system is diagonally dominant."""
    table = jnp.concatenate([system, right[:, None]], axis=1)
    for k in range(len(right)):
        row = table[k, 1:] / table[k, 0]
        table = jnp.where(
            jnp.arange(len(right))[:, None] == k, row, table[:, 1:] - table[:, :1] * row
        )
    return table[:, 0]


def tick(model, old, rounds, gamma, scale, tol):
    """One sweep and, where the plan is done, one round."""
    states, n, _ = model.psi.shape
    horizon, level, value = 1 / (1 - gamma), jnp.arange(1.0, len(old.log_det) + 1), old.value
    entry = {pair: old.inverse[k] for k, pair in enumerate(triangle(n))}

    x = once(sum(model.psi[k] * value[k] for k in range(states)))
    known = sum(model.base[k] * value[k] for k in range(states))
    union = 2 * jnp.log(level * (level + 1) / 0.05)
    radius = once(scale * (horizon / 2 * jnp.sqrt(old.log_det + union) + model.bound))
    width2 = sum((1 + (i != j)) * entry[i, j][:, None] * (x[i] * x[j]) for i, j in entry)
    upper = sum(old.estimate[i][:, None] * x[i] for i in range(n))
    upper += radius[:, None] * jnp.sqrt(jnp.maximum(width2, 0))
    least = jnp.where((level <= old.active)[:, None], upper, jnp.inf).min(axis=0)
    fresh = jnp.clip(known + least, value.min(), value.max())
    carried = old.anchor_bound + functools.reduce(jnp.maximum, value[:, None] - old.anchor)
    q = model.rewards + gamma * once(jnp.minimum(fresh, carried)).reshape(-1, states)
    backup, pairs = q.max(axis=0), q.argmax(axis=0) * states + jnp.arange(states)
    done = jnp.ptp(backup - value) <= tol

    pair, draw = pairs[old.state], jax.random.uniform(jax.random.fold_in(old.key, old.round))
    reached = jnp.sum(draw >= jnp.cumsum(model.kernel[pair])[:-1])
    own_value = solve(jnp.eye(states) - gamma * model.kernel[pairs], model.rewards.ravel()[pairs])
    gap = (model.best_value - own_value)[old.state]
    plays = done & (old.round < rounds)
    seen, target, plays, reached, gap = once(
        (x[:, pair], value[reached] - known[pair], plays, reached, gap)
    )

    rows = [sum(entry[max(i, j), min(i, j)] * seen[j] for j in range(n)) for i in range(n)]
    direction = once(jnp.stack(rows))
    spread = sum(direction[i] * seen[i] for i in range(n))
    wide = spread >= 0.25**level * (n + 1) * horizon**2
    first = 1 + jnp.argmax(wide | (level > old.active) | (level == level[-1]))
    learns = plays & (seen @ seen > 1e-24)
    weight = jnp.where(learns & (level >= first), 2.0 ** (first - level), 0)
    step = once(weight / (1 + weight * spread))
    error = target - sum(old.estimate[i] * seen[i] for i in range(n))
    i, j = (jnp.array(indices) for indices in zip(*entry, strict=True))
    return State(
        inverse=old.inverse - step * direction[i] * direction[j],
        estimate=old.estimate + step * error * direction,
        log_det=old.log_det + jnp.log1p(weight * spread),
        active=jnp.where(learns, jnp.maximum(old.active, first), old.active),
        value=jnp.where(done, value, backup - backup.min()),
        anchor=jnp.where(fresh <= carried, value[:, None], old.anchor),
        anchor_bound=jnp.where(done, jnp.inf, jnp.where(fresh <= carried, fresh, old.anchor_bound)),
        state=jnp.where(plays, reached, old.state),
        round=old.round + plays,
        key=old.key,
        mistakes=old.mistakes + (plays & (gap > EPSILONS)),
        regret=old.regret + plays * gap,
    )


def run(models, first, rounds, gamma, scale, tol):
    """The last states, and the ticks that the slowest seed took."""
    step = jax.vmap(lambda model, old: tick(model, old, rounds, gamma, scale, tol))

    def stretch(carry):
        return lax.fori_loop(0, TICKS_PER_TEST, lambda _, s: step(models, s), carry[0]), carry[
            1
        ] + TICKS_PER_TEST

    return lax.while_loop(lambda carry: carry[0].round.min() < rounds, stretch, (first, 0))


def first_batch(seeds, states, actions, d, gamma, levels):
    pairs, n = states * actions, d - 1

    def model(seed):
        features, theta, rewards = random_mixture(seed, states, actions, d)
        kernel, (base, psi, bound) = features @ theta, centre(features, 1.0)
        return Model(
            base.transpose(2, 1, 0).reshape(states, pairs),
            psi.transpose(2, 3, 1, 0).reshape(states, n, pairs),
            kernel.transpose(1, 0, 2).reshape(pairs, states),
            rewards.T,
            optimal_value(kernel, rewards, gamma),
            bound,
        )

    def prior(key):
        identity = jnp.array([[float(i == j)] * levels for i, j in triangle(n)])
        zero, zeros = jnp.zeros((), int), jnp.zeros
        return State(
            identity,
            zeros((n, levels)),
            zeros(levels),
            zero + 1,
            zeros(states),
            zeros((states, pairs)),
            jnp.full(pairs, jnp.inf),
            zero,
            zero,
            key,
            zeros(len(EPSILONS), int),
            zeros(()),
        )

    models = Model(*(jnp.asarray(column) for column in zip(*map(model, range(seeds)), strict=True)))
    return models, jax.vmap(prior)(jax.random.split(jax.random.key(0), seeds))
