"""R-max (Brafman and Tennenholtz 2002), as an agent of your own. From the project's folder:

ucljax run hard --d 3 --agent upac-uclk,examples.rmax:RMax --set visits=100,10000 \
    --seeds 64 --rounds 1e7 --leap 0.05 --epsilon 0.1
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import ucljax


class State(NamedTuple):
    counts: jax.Array  # [S, P]: next state by pair
    plan: Any
    priority: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RMax(ucljax.Agent):
    visits: float = 100  # until it has had this many, a pair is taken to pay 1 for ever

    def prior(self, key, task, accuracy):
        plan = ucljax.first_iterate(task, 0.1 * accuracy / task.horizon, relative=False)
        counts = jnp.zeros((task.states, task.rewards.size), task.dtype)
        return State(counts, plan, ucljax.action_order(key, task))

    def plan_step(self, state, task):
        visits = state.counts.sum(axis=0)
        q = ucljax.action_values(task, state.plan.value @ state.counts / jnp.maximum(visits, 1))
        q = jnp.where(task.by_action(visits >= self.visits), q, task.horizon)
        plan, status = ucljax.finish_sweep(task, state.plan, q, relative=False)
        return state._replace(plan=plan), status

    def policy(self, state, task):
        return ucljax.greedy(state.plan.q, state.priority)

    def observe(self, state, task, transitions):
        # One-hot products, because `.at[].add` is a scatter, which would unfuse the CPU loop.
        pairs = task.pair(transitions.states, transitions.actions)
        reached = jax.nn.one_hot(transitions.next_states, task.states, dtype=task.dtype)
        seen = jnp.sum(transitions.counts.astype(task.dtype)[:, :, None] * reached, axis=1).T
        seen = seen @ jax.nn.one_hot(pairs, task.rewards.size, dtype=task.dtype)
        seen = jnp.where(state.counts.sum(axis=0, keepdims=True) < self.visits, seen, 0)
        plan = state.plan._replace(sweeps=jnp.int32(0))
        return State(state.counts + seen, plan, state.priority), jnp.zeros_like(pairs)

    def gain(self, state, task, s, action):
        missing = self.visits - state.counts[:, task.pair(s, action)].sum()
        return jnp.where(missing > 0, 1 / missing, 0)
