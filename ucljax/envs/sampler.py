"""A user's own model whose states cannot be listed, from pure functions."""

import dataclasses
import functools
import hashlib
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ucljax.core.precision import checked
from ucljax.core.streams import stream_of
from ucljax.envs import centring, inputs
from ucljax.envs.arrays import checked_theta
from ucljax.envs.tasks import checked_gamma, linear_task
from ucljax.mdp.model import MDP
from ucljax.mdp.sources import DEFAULT_PARTICLES, MAX_PARTICLES, Site, Sources

MAX_SOURCES = 64


def checked_particles(particles: int | None) -> int:
    """The number for each source."""
    each = operator.index(DEFAULT_PARTICLES if particles is None else particles)
    rule = f"from 2 to {MAX_PARTICLES:,}"
    return checked("particles", each, lambda n: 2 <= n <= MAX_PARTICLES, rule)


@dataclasses.dataclass(frozen=True)
class _Program:
    """A traced function of its constants and its arguments. Equal programs compile once."""

    digest: str
    traced: Any = dataclasses.field(compare=False, repr=False)
    trees: tuple[Any, Any]  # of the arguments, and of the result

    def __call__(self, constants: list[Array], *arguments: Any) -> Any:
        given, tree = jax.tree.flatten(arguments)
        wanted = [variable.aval for variable in self.traced.jaxpr.invars]
        shapes = [jnp.shape(leaf) for leaf in given], [aval.shape for aval in wanted]
        if tree != self.trees[0] or shapes[0] != shapes[1]:
            raise ValueError(
                f"a state must be like those that `draw` gives, {self.trees[0]} with the shapes "
                f"{shapes[1]}; got {tree} with {shapes[0]}"
            )
        kinds = (x.dtype for x in (*self.traced.consts, *wanted))
        typed = [_as(x, kind) for x, kind in zip((*constants, *given), kinds, strict=True)]
        split = len(constants)
        results = jax.core.eval_jaxpr(self.traced.jaxpr, typed[:split], *typed[split:])
        return jax.tree.unflatten(self.trees[1], results)


def _as(value: Any, kind: Any) -> Array:
    return value if jnp.issubdtype(kind, jax.dtypes.prng_key) else jnp.asarray(value, kind)


def _as_pytree(function: Callable[..., Any], *examples: Any) -> Partial:
    """A closure whose arrays become leaves, so that models which differ in them share a batch."""
    traced, result = jax.make_jaxpr(function, return_shape=True)(*examples)
    opened = jax.jit(functools.partial(jax.core.eval_jaxpr, traced.jaxpr))
    text = opened.lower(traced.consts, *jax.tree.leaves(examples)).as_text()
    trees = jax.tree.structure(examples), jax.tree.structure(result)
    program = _Program(hashlib.sha256(text.encode()).hexdigest(), traced, trees)
    return Partial(program, [jnp.asarray(constant) for constant in traced.consts])


@functools.partial(jax.jit, static_argnums=2)
def _particles(laws: Sources, key: PRNGKeyArray, each: int) -> tuple[Site, Array]:
    return laws.particles(stream_of(key), each)


def from_sampler(
    key: PRNGKeyArray,
    draw: Callable[[PRNGKeyArray, Array], Any],
    features: Callable[[Any], Float[Array, "A J d"]],
    rewards: Callable[[Any], Float[Array, " *A"]],
    theta: Float[ArrayLike, " d"],
    gamma: ArrayLike = 0.9,
    norm_bound: float | None = None,
    *,
    reward_range: tuple[float, float] = (0.0, 1.0),
    start: int = 0,
    particles: int | None = None,
    dtype: DTypeLike = float,
) -> MDP:
    """The model P(s'|s,a) = Σ_j w_j(s,a)·ψ_j(s'), with w(s,a) = C(s,a)·θ*, on states of any kind.

    Args:
        key: draws the particles that the agent plans on. The model is checked on those.
        draw: (key, j) → a state from source ψ_j, as any pytree of arrays.
        features: state → C, by action, source and feature. Each w(s,a) must be a distribution.
        rewards: state → the reward of each action, or one for all.
        theta: θ*.
        gamma: the discount.
        norm_bound: B, which the agent is told; by default the greater of 1 and ‖θ*‖.
        reward_range: the least and the greatest reward of any state.
        start: the source of the first state.
        particles: for each source; by default 4,096, which suits 10⁶ rounds.
        dtype: float32 or float64.

    Here a state is a number, and action a aims at source a:

    >>> aim = jnp.stack([jnp.eye(2), jnp.full((2, 2), 0.5)], axis=-1)
    >>> mdp = from_sampler(
    ...     jax.random.key(0), lambda key, j: jax.random.normal(key) + j, lambda s: aim,
    ...     jax.nn.sigmoid, theta=[0.7, 0.3], particles=8,
    ... )
    >>> mdp.task.sources.weights.shape
    (2, 16)
    """
    dtype, each = jax.dtypes.canonicalize_dtype(dtype), checked_particles(particles)
    low, high = (inputs.scalar("reward_range", end) for end in reward_range)
    if not -np.inf < low < high < np.inf:
        raise ValueError(f"reward_range must be finite and rise, got {reward_range}")
    example = jax.random.key(0, impl="threefry2x32"), jnp.int32(0)
    state = jax.eval_shape(draw, *example)
    shape, paid = jax.eval_shape(features, state).shape, jax.eval_shape(rewards, state).shape
    if len(shape) != 3 or not 2 <= shape[1] <= MAX_SOURCES:
        raise ValueError(
            f"features must give [actions, sources, d] with 2 to {MAX_SOURCES} sources, got {shape}"
        )
    if paid not in ((), shape[:1]):
        raise ValueError(f"rewards must give one number or {shape[0]}, got shape {paid}")
    checked("start", operator.index(start), lambda j: 0 <= j < shape[1], "the index of a source")

    def describe(state: Any) -> tuple[Array, Array]:
        unit = (jnp.asarray(rewards(state), dtype) - low) / (high - low)
        return jnp.asarray(features(state), dtype), jnp.broadcast_to(unit, shape[:1])

    blank = jnp.zeros((shape[1], 1), dtype)
    laws = Sources(_as_pytree(draw, *example), _as_pytree(describe, state), blank, False)
    sites, weights = _particles(laws, key, each)
    table = inputs.finite("features", np.asarray(sites.features, float))
    unit, truth = np.asarray(sites.rewards), checked_theta(theta, shape[2])
    outside = ~((unit >= -1e-6) & (unit <= 1 + 1e-6))
    inputs.refuse_any(outside, low + unit * (high - low), "rewards must lie in reward_range")
    rows = inputs.distributions("features @ theta", table @ truth)
    inputs.refuse_any(~rows.any(axis=2), rows.sum(axis=2), "features @ theta must sum to 1")
    norm = float(np.linalg.norm(truth))
    bound = max(1.0, norm) if norm_bound is None else inputs.scalar("norm_bound", norm_bound)
    checked("norm_bound", bound, lambda b: norm * (1 - 1e-6) <= b < np.inf, f"at least {norm:.6g}")

    offset, basis = (jnp.asarray(part, dtype) for part in centring.centre(table))
    discount = checked_gamma(gamma)
    task = linear_task(sites.features, sites.rewards, offset, basis, None, None, discount, bound)
    scale, shift = jnp.asarray(high - low, dtype), jnp.asarray(low, dtype)
    task = task._replace(
        units=task.units._replace(scale=scale, shift=shift, span=scale),
        sources=dataclasses.replace(laws, weights=weights),
    )
    return MDP(task, jnp.asarray(truth[:, None], dtype), jnp.eye(shape[1], dtype=dtype)[start])
