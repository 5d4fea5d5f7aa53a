"""Random families of models. Sizes are static; keys and real numbers may be traced."""

import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from ucljax.core.loops import seed_kernel
from ucljax.core.precision import checked, real
from ucljax.mdp.model import MDP, checked_gamma, linear_mdp, zero_sum_basis

HARD_MAX_D = 12


def mixture(
    key: PRNGKeyArray,
    states: int = 8,
    actions: int = 4,
    d: int = 8,
    gamma: ArrayLike = 0.9,
    dtype: DTypeLike = float,
    *,
    pad_to: int | None = None,
) -> MDP:
    """A random mixture of d random kernels.

    φ_i(·|s,a) ~ Dirichlet(0.2), θ* ~ Dirichlet(1), r(s,a) = r(s) ~ U(0,1) and B = 1.
    `pad_to` pads the same model to that many features, and lets d be traced.
    """
    width = operator.index(d if pad_to is None else pad_to)
    for name, size in {"states": states, "actions": actions, "d": width}.items():
        checked(name, operator.index(size), lambda n: n >= 1, "at least 1")
    checked("d", d, lambda n: (n >= 1) & (n <= width), f"from 1 to pad_to = {width}")
    return _mixture(
        key,
        real(checked_gamma(gamma)),
        jnp.asarray(d),
        states=states,
        actions=actions,
        width=width,
        dtype=dtype,
    )


@seed_kernel
def _mixture(
    key: PRNGKeyArray,
    gamma: Array,
    d: Array,
    *,
    states: int,
    actions: int,
    width: int,
    dtype: DTypeLike,
) -> MDP:
    feature_key, reward_key = jax.random.split(key)
    alphas = jnp.append(jnp.full(states * actions * states, 0.2, jnp.float32), np.float32(1))

    # Each feature has its own key and is drawn in float32, so that a key names one model
    # whatever the padding and the dtype.
    def draw(feature: Array) -> Array:
        own_key = jax.random.fold_in(feature_key, feature)
        return jax.random.loggamma(own_key, alphas, dtype=jnp.float32).astype(dtype)

    logs = jax.vmap(draw, out_axes=-1)(jnp.arange(width))
    used = jnp.arange(width) < d
    kernels = jax.nn.softmax(logs[:-1].reshape(states, actions, states, width), axis=2)
    rewards = jax.random.uniform(reward_key, (states, 1), jnp.float32).astype(dtype)
    mdp = linear_mdp(
        features=jnp.where(used[None, None, None], kernels, 0),
        theta=jax.nn.softmax(logs[-1], where=used),
        rewards=jnp.broadcast_to(rewards, (states, actions)),
        gamma=gamma,
        norm_bound=1.0,
        offset=used.astype(dtype) / d.astype(dtype),
        basis=jnp.where(used[None, 1:], zero_sum_basis(width, dtype), 0),
    )
    return mdp._replace(task=mdp.task._replace(dimension=d.astype(jnp.int32)))


def hard(
    key: PRNGKeyArray,
    d: int = 8,
    separation: ArrayLike | None = None,
    gamma: ArrayLike = 0.9,
    dtype: DTypeLike = float,
) -> MDP:
    """The two-state model of the lower bound of Zhou, He and Gu (2021).

    Action a in {±1}^(d−1) leaves the unrewarded state with probability 1 − γ + ⟨a, μ⟩, where μ
    is uniform on {±Δ/(d−1)}^(d−1). The separation Δ is at most min(γ, 1−γ), by default half.
    """
    rule = f"from 2 to {HARD_MAX_D} for hard, which has 2^(d-1) actions"
    checked("d", operator.index(d), lambda n: 2 <= n <= HARD_MAX_D, rule)
    discount = checked("gamma", checked_gamma(gamma), lambda g: g > 0, "above 0 for hard")
    widest = 0.5 - abs(discount - 0.5)
    separation = checked(
        "separation",
        widest / 2 if separation is None else separation,
        # The slack admits 0.1 at γ = 0.9, where 1 − γ rounds to just below it.
        lambda delta: (delta > 0) & (delta <= widest * (1 + 1e-6)),
        "above 0 and at most min(gamma, 1 - gamma)",
    )
    return _hard(key, real(separation), real(discount), d=d, dtype=dtype)


@seed_kernel
def _hard(key: PRNGKeyArray, separation: Array, gamma: Array, *, d: int, dtype: DTypeLike) -> MDP:
    signs = np.array(list(itertools.product((-1, 1), repeat=d - 1)))
    steering = np.zeros((2, len(signs), 2, d - 1))
    steering[0] = np.stack([-signs, signs], axis=1)
    leave = 1 - jnp.asarray(gamma, dtype)
    drift = jnp.array([[1 - leave, leave], [leave, 1 - leave]])[:, None, :, None]
    drift = jnp.broadcast_to(drift, (*steering.shape[:3], 1))
    up = jax.random.uniform(key, (d - 1,), jnp.float32) < 0.5
    step = jnp.asarray(separation, dtype) / (d - 1)
    axes = jnp.eye(d, dtype=dtype)
    return linear_mdp(
        features=jnp.concatenate([jnp.asarray(steering, dtype), drift], axis=3),
        theta=jnp.append(jnp.where(up, step, -step), 1),
        rewards=jnp.broadcast_to(jnp.arange(2, dtype=dtype)[:, None], (2, len(signs))),
        gamma=gamma,
        norm_bound=jnp.sqrt(1 + leave**2),
        offset=axes[-1],
        basis=axes[:, :-1],
    )
