"""Random families of models. Sizes are static; keys and real numbers may be traced."""

import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Integer, PRNGKeyArray

from ucljax.core.forms import seed_kernel
from ucljax.core.precision import checked, is_traced, precision_of, real
from ucljax.core.streams import Stream, stream_of, substream, uniform, uniform_pairs
from ucljax.envs.tasks import (
    checked_gamma,
    from_state_zero,
    knowing_gamma,
    linear_task,
    zero_sum_basis,
)
from ucljax.mdp.model import MDP
from ucljax.mdp.span import nearest_theta

HARD_MAX_D = 12
_PIECE = 256


def _gamma_of_a_fifth(stream: Stream, exponentials: Float32[Array, "rows columns"]) -> Array:
    """Gamma(0.2) draws, by Jöhnk's method. JAX's own sampler takes seconds to compile."""
    rows, columns = exponentials.shape
    pieces, offsets = -(-columns // _PIECE), jnp.arange(_PIECE)

    # A piece is tried again until all of it is accepted, so short ones waste fewer draws.
    def betas_of(piece: Array) -> Array:
        row, first = lax.div(piece, pieces), lax.rem(piece, pieces) * _PIECE

        def attempt(search: tuple[Array, Array]) -> tuple[Array, Array]:
            number, betas = search
            u, v = uniform_pairs(substream(stream, number), row, first + offsets)
            both = u**5 + v * jnp.sqrt(jnp.sqrt(v))
            return number + 1, jnp.where((betas < 0) & (both <= 1), u**5 / both, betas)

        undrawn = (jnp.int32(0), jnp.full(_PIECE, -1, jnp.float32))
        return lax.while_loop(lambda search: jnp.any(search[1] < 0), attempt, undrawn)[1]

    betas = lax.map(betas_of, jnp.arange(rows * pieces))
    betas = betas.reshape(rows, -1)[:, :columns]
    return jnp.maximum(betas * exponentials, jnp.finfo(jnp.float32).tiny)


def check_sizes(**sizes: int) -> None:
    """Refuse a size that is no positive integer."""
    for name, size in sizes.items():
        checked(name, operator.index(size), lambda n: n >= 1, "at least 1")


def mixed(
    kernels: Float[Array, "S A K width"],
    weights: Float[Array, " width"],
    rewards: Float[Array, " S"],
    gamma: Array,
    d: Array,
    support: Bool[Array, "S A K"] | None = None,
    successors: Integer[Array, "S A K"] | None = None,
) -> MDP:
    """The mixture of the first d kernels in proportion to `weights`; the rest are padding."""
    width, dtype = len(weights), kernels.dtype
    used = jnp.arange(width) < d
    weights = jnp.where(used, weights, 0).astype(dtype)
    task = linear_task(
        features=jnp.where(used[None, None, None], kernels, 0),
        rewards=jnp.broadcast_to(rewards.astype(dtype)[:, None], kernels.shape[:2]),
        offset=used.astype(dtype) / d.astype(dtype),
        basis=jnp.where(used[None, 1:], zero_sum_basis(width, dtype), 0),
        support=support,
        successors=successors,
        gamma=gamma,
        norm_bound=1.0,
    )
    return from_state_zero(task._replace(dimension=d.astype(jnp.int32)), weights / weights.sum())


def mixture(
    key: PRNGKeyArray,
    states: int = 8,
    actions: int = 4,
    d: int = 8,
    gamma: ArrayLike = 0.9,
    dtype: DTypeLike = float,
    *,
    misspecification: ArrayLike = 0.0,
    pad_to: int | None = None,
) -> MDP:
    """A random mixture of d random kernels.

    φ_i(·|s,a) ~ Dirichlet(0.2), θ* ~ Dirichlet(1), r(s,a) = r(s) ~ U(0,1) and B = 1.
    With `misspecification` ζ, the true kernel is (1−ζ)·⟨φ, θ*⟩ + ζ·Q, for one more random kernel Q
    that no agent is told of, and θ is its least-squares fit.
    `pad_to` pads the same model to that many features, and lets d be traced.

    >>> mixture(jax.random.key(0), states=4, actions=3, d=4).transitions.shape
    (4, 3, 4)
    """
    width = operator.index(d if pad_to is None else pad_to)
    check_sizes(states=states, actions=actions, d=width)
    checked("d", d, lambda n: (n >= 1) & (n <= width), f"from 1 to pad_to = {width}")
    share = checked(
        "misspecification", misspecification, lambda z: (z >= 0) & (z <= 1), "in [0, 1]"
    )
    discount, shape = real(checked_gamma(gamma)), {"states": states, "actions": actions}
    mdp = _mixture(key, discount, jnp.asarray(d), **shape, width=width, dtype=dtype)
    if is_traced(share) or np.any(share):
        other_key = jax.random.fold_in(key, 1)
        other = _mixture(other_key, discount, jnp.asarray(1), **shape, width=1, dtype=dtype)
        mdp = _blended(mdp, other, jnp.asarray(share, mdp.task.dtype))
    return knowing_gamma(mdp, gamma)


@jax.jit
def _blended(mdp: MDP, other: MDP, share: Float[Array, ""]) -> MDP:
    truth = (1 - share) * mdp.kernel + share * other.kernel
    return mdp._replace(theta=nearest_theta(mdp.task, truth), truth=truth)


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
    # A row of float32 draws per feature: a key names one model at any padding and dtype.
    stream = stream_of(key)
    entries = jnp.arange(1 + states * actions * states)
    draws, spare = uniform_pairs(stream, jnp.arange(width)[:, None], entries[None])
    exponentials = -jnp.log(draws)
    gammas = _gamma_of_a_fifth(substream(stream, -1), exponentials[:, 1:]).astype(dtype)
    gammas = gammas.T.reshape(states, actions, states, width)
    kernels = gammas / gammas.sum(axis=2, keepdims=True)
    return mixed(kernels, exponentials[:, 0], spare[0, :states], gamma, d)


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

    >>> leave = hard(jax.random.key(0), d=2, separation=0.05).transitions[0, :, 1]
    >>> print(f"{leave.min():.2f} {leave.max():.2f}")
    0.05 0.15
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
    # A single wrong sign costs 2γH/(1 + 2γ) times Δ/(d−1), which must be clear of rounding.
    kind = jax.dtypes.canonicalize_dtype(dtype)
    least = precision_of(kind).negligible * (d - 1) * (1 + 2 * discount) / discount
    if not is_traced(least):
        rule = f"at least {np.max(least):.1e}, or {kind} cannot tell its gaps from rounding"
        separation = checked("separation", separation, lambda delta: delta >= least, rule)
    return knowing_gamma(_hard(key, real(separation), real(discount), d=d, dtype=dtype), gamma)


@seed_kernel
def _hard(key: PRNGKeyArray, separation: Array, gamma: Array, *, d: int, dtype: DTypeLike) -> MDP:
    signs = np.array(list(itertools.product((-1, 1), repeat=d - 1)))
    steering = np.zeros((2, len(signs), 2, d - 1))
    steering[0] = np.stack([-signs, signs], axis=1)
    leave = 1 - jnp.asarray(gamma, dtype)
    drift = jnp.array([[1 - leave, leave], [leave, 1 - leave]])[:, None, :, None]
    drift = jnp.broadcast_to(drift, (*steering.shape[:3], 1))
    up = uniform(stream_of(key), jnp.arange(d - 1), jnp.float32) < 0.5
    step = jnp.asarray(separation, dtype) / (d - 1)
    axes = jnp.eye(d, dtype=dtype)
    task = linear_task(
        features=jnp.concatenate([jnp.asarray(steering, dtype), drift], axis=3),
        rewards=jnp.broadcast_to(jnp.arange(2, dtype=dtype)[:, None], (2, len(signs))),
        gamma=gamma,
        norm_bound=jnp.sqrt(1 + leave**2),
        offset=axes[-1],
        basis=axes[:, :-1],
        support=None,
        successors=None,
    )
    return from_state_zero(task, jnp.append(jnp.where(up, step, -step), 1))
