"""Learn features with Optax, from nothing but the optimal values of other rewards and θ.

python examples/learn_features.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ucljax

jax.config.update("jax_enable_x64", True)

S, A, D = 4, 2, 2
rng = np.random.default_rng(0)
true_logits = rng.normal(size=(S, A, S, D))
task = ucljax.task(np.full((S, A, S, D), 1 / S), rng.random((S, A)), gamma=0.8)


def values(logits, problems):
    """V* of each (θ, rewards), where each feature is a kernel: a softmax over next states."""
    known = ucljax.with_features(task, jax.nn.softmax(logits, axis=2))

    def value(theta, rewards):
        return ucljax.optimal_value(ucljax.model(known._replace(rewards=rewards), theta))

    return jax.vmap(value)(*problems)


@jax.jit
def loss(logits, problems):
    return jnp.mean((values(logits, problems) - values(true_logits, problems)) ** 2)


training, held_out = ((rng.dirichlet(np.ones(D), 64), rng.random((64, S, A))) for _ in range(2))
optimiser = optax.adam(0.1)


def step(carry, _):
    logits, state = carry
    updates, state = optimiser.update(jax.grad(loss)(logits, training), state)
    return (optax.apply_updates(logits, updates), state), None


first = jnp.zeros((S, A, S, D))
(logits, _), _ = jax.lax.scan(step, (first, optimiser.init(first)), length=1000)
before, after = (float(loss(at, held_out)) ** 0.5 for at in (first, logits))
error = jnp.abs(jax.nn.softmax(logits, axis=2) - jax.nn.softmax(true_logits, axis=2)).max()
print(f"Error in held-out values: {before:.3f} at first, {after:.1e} after learning")
print(f"Largest error in a feature: {error:.1e}")
