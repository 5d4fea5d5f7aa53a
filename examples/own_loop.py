"""Drive the agent from your own `lax.scan`, on an environment with gymnax's reset and step.

python examples/own_loop.py
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import ucljax

jax.config.update("jax_enable_x64", True)

STATES = 6


class Params(NamedTuple):
    obeys: float = 0.3  # the chance that a move goes the way it is told; the agent must learn it


class Corridor:
    """Walk left or right. Standing at the right end pays 1."""

    def reset(self, key, params):
        return jnp.int32(0), jnp.int32(0)

    def step(self, key, position, action, params):
        move = (2 * action - 1) * jnp.where(jax.random.bernoulli(key, params.obeys), 1, -1)
        reached = jnp.clip(position + move, 0, STATES - 1).astype(jnp.int32)
        return reached, reached, 1.0 * (position == STATES - 1), False, {}


def corridor_task():
    """What the agent is told: each move is a mixture of obeying and disobeying."""
    features = np.zeros((STATES, 2, STATES, 2))
    for s, action, disobeys in np.ndindex(STATES, 2, 2):
        move = (2 * action - 1) * (1 - 2 * disobeys)
        features[s, action, np.clip(s + move, 0, STATES - 1), disobeys] = 1
    rewards = np.tile(np.eye(STATES)[-1][:, None], 2)
    return ucljax.task(features, rewards, gamma=0.9, norm_bound=1.0)


env, params, task, agent = Corridor(), Params(), corridor_task(), ucljax.upac_uclk(0.1)


def learn(key, rounds=2000):
    def step(carry, key):
        state, obs, env_state = carry
        action = agent.act(state, task, obs)
        next_obs, env_state, reward, _, _ = env.step(key, env_state, action, params)
        state, info = agent.update(state, task, obs, action, next_obs)
        return (state, next_obs, env_state), (reward, info.ok)

    agent_key, reset_key, step_key = jax.random.split(key, 3)
    first = (agent.init(agent_key, task), *env.reset(reset_key, params))
    return jax.lax.scan(step, first, jax.random.split(step_key, rounds))[1]


rewards, ok = jax.jit(jax.vmap(learn))(jax.random.split(jax.random.key(0), 16))
assert ok.all()
early, late = rewards[:, :20].mean(), rewards[:, -1000:].mean()
print(f"Reward per round: {early:.2f} at first, {late:.2f} later")
