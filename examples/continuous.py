"""A model whose state is a point in the plane. From the project's folder:

ucljax run examples.continuous:model --seeds 8 --rounds 1e5 --radius-scale 0.3 --leap 0.1

There are three ponds, and the next state is a Gaussian draw around one of them. An action heads for
a pond, and gets there more often from nearby. How much the current matters instead is unknown.
"""

import jax
import jax.numpy as jnp
import numpy as np

import ucljax

PONDS = np.array([[0.0, 0.0], [2.0, 0.0], [4.0, 1.0]])


def draw(key, pond):
    return jnp.asarray(PONDS)[pond] + 0.6 * jax.random.normal(key, (2,))


def features(point):
    """By action, pond and feature: steering, drifting to the nearest pond, and the current."""
    near = -jnp.sum((PONDS - point[None]) ** 2, axis=1) / 2
    steering = jax.nn.softmax(near[None] + 3 * jnp.eye(3), axis=1)
    drifting, current = jnp.tile(jax.nn.softmax(near), (3, 1)), jnp.eye(3)[jnp.array([1, 0, 0])]
    return jnp.stack([steering, drifting, current], axis=-1)


def rewards(point):
    """The far pond pays best, and resting at the first pays a little."""
    return jnp.exp(-jnp.sum((point - PONDS[2]) ** 2) / 2) * 0.8 + jnp.array([0.2, 0, 0])


def model(key, gamma=0.9, particles=None):
    theta_key, particle_key = jax.random.split(key)
    theta = jax.random.dirichlet(theta_key, jnp.array([4.0, 1, 1]))
    return ucljax.envs.from_sampler(
        particle_key, draw, features, rewards, theta, gamma, particles=particles
    )
