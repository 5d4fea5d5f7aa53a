"""A family with 2ⁿ states, which are never listed unless they are fewer than the particles."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from ucljax.core.arrays import GROUP, contract, greatest, stored, take, total
from ucljax.core.forms import seed_kernel
from ucljax.core.precision import checked, real
from ucljax.core.streams import normal, stream_of, substream, uniform, uniform_pairs
from ucljax.envs.families import check_sizes, mixed
from ucljax.envs.sampler import MAX_SOURCES, checked_particles
from ucljax.envs.tasks import checked_gamma, knowing_gamma
from ucljax.mdp.model import MDP
from ucljax.mdp.sources import Sources

MAX_BITS, MAX_LISTED_BITS = 10**5, 11


def _draw(chances: Float[Array, "J n"], key: PRNGKeyArray, source: Array) -> Bool[Array, " n"]:
    bits, (high, low) = chances.shape[1], jax.random.key_data(key)
    draws = uniform_pairs((high, low), jnp.int32(0), jnp.arange(-(-bits // 2))).ravel()[:bits]
    return draws.astype(chances.dtype) < take(chances, source)


def _describe(slopes: Array, layout: Float[Array, "J A d"], state: Bool[Array, " n"]) -> Any:
    """`slopes` has a row for each bit, in groups: 2·W/√n for each entry of C, then 2·ρ/√n."""
    signs = 2 * state.astype(slopes.dtype) - 1
    signs = stored(jnp.pad(signs, (0, len(slopes) * GROUP - len(signs))).reshape(-1, GROUP, 1))

    def add_group(group: Array, sums: Array) -> Array:
        return sums + contract(take(slopes, group), take(signs, group))

    sums = lax.fori_loop(jnp.int32(0), jnp.int32(len(slopes)), add_group, 0 * slopes[0, 0])
    logits = sums[:-1].reshape(layout.shape)
    odds = stored(jnp.exp(logits - greatest(logits)[None]))
    features = jnp.swapaxes(odds / total(odds)[None], 0, 1)
    return stored((features, jnp.broadcast_to(jax.nn.sigmoid(sums[-1]), len(features))))


def bitstrings(
    key: PRNGKeyArray,
    bits: int = 100,
    sources: int = 4,
    actions: int = 4,
    d: int = 4,
    gamma: ArrayLike = 0.9,
    particles: int | None = None,
    dtype: DTypeLike = float,
    *,
    listed: bool = False,
) -> MDP:
    """States are strings of n bits, drawn from a mixture of J sources that the action steers.

    Source j sets each bit with a probability from U(0,1). With u = (2s − 1)/√n, feature i of
    source j is C_ji(s,a) = softmax over j of 2·⟨W_aij, u⟩, and r(s) = sigmoid(2·⟨ρ, u⟩), for
    standard normal W and ρ. θ* ~ Dirichlet(1) and B = 1. The first state comes from source 0.

    The agent plans on so many `particles` of each source, 4,096 by default. If that makes 2ⁿ or
    more, it plans on every state instead, and nothing is approximated. `listed` writes the
    same model out as a table, which any agent can use.

    >>> mdp = bitstrings(jax.random.key(0), bits=100, particles=16)
    >>> mdp.task.sources.draw(jax.random.key(1), 0).shape
    (100,)
    """
    check_sizes(bits=bits, sources=sources, actions=actions, d=d)
    most = MAX_LISTED_BITS if listed else MAX_BITS
    checked("bits", bits, lambda n: n <= most, f"at most {most:,}" + " if listed" * listed)
    checked("sources", sources, lambda n: 2 <= n <= MAX_SOURCES, f"from 2 to {MAX_SOURCES}")
    sizes: Any = {
        "bits": bits,
        "layout": (sources, actions, d),
        "each": checked_particles(particles),
    }
    if listed:
        sizes["each"] = 2**bits
    mdp = _bitstrings(key, real(checked_gamma(gamma)), **sizes, dtype=dtype)
    return knowing_gamma(_written_out(mdp) if listed else mdp, gamma)


@jax.jit
def _written_out(mdp: MDP) -> MDP:
    task, laws = mdp.task, mdp.task.sources
    assert laws is not None
    table = task.raw.features.reshape(*task.raw.features.shape[:2], -1, task.states)
    kernels = jnp.einsum("jias,jt->sati", table, laws.weights, precision="highest")
    listed = mixed(kernels, mdp.theta[:, 0], task.rewards[:, 0], task.gamma, task.dimension)
    return listed._replace(start=laws.weights[0])


@seed_kernel
def _bitstrings(
    key: PRNGKeyArray, gamma: Array, *, bits: int, layout: tuple, each: int, dtype: DTypeLike
) -> MDP:
    (count, actions, d), stream = layout, stream_of(key)

    def table(draw: Any, name: int, rows: int, columns: int) -> Array:
        by_row = substream(substream(stream, name), jnp.arange(rows)[:, None])
        return draw(by_row, jnp.arange(columns)[None], jnp.float32).astype(dtype)

    chances = table(uniform, 0, count, bits)
    slopes = table(normal, 1, -(-bits // GROUP) * GROUP, count * actions * d + 1) * (2 / bits**0.5)
    describe = Partial(
        _describe, slopes.reshape(-1, GROUP, slopes.shape[1]), jnp.zeros(layout, dtype)
    )
    exact = 2**bits <= count * each
    laws = Sources(Partial(_draw, chances), describe, chances, exact)
    if exact:
        states = (jnp.arange(2**bits)[:, None] >> jnp.arange(bits)[None]) & 1 == 1
        sites = jax.vmap(laws.site)(states)
        weights = jnp.where(states[None], chances[:, None], 1 - chances[:, None]).prod(axis=2)
    else:
        sites, weights = laws.particles(substream(stream, 3), each)
    theta = -jnp.log(table(uniform, 2, 1, d)[0])
    task, theta, *_ = mixed(sites.features, theta, sites.rewards[:, 0], gamma, jnp.asarray(d))
    task = task._replace(sources=Sources(laws.draw, describe, weights, exact))
    return MDP(task, theta, jnp.eye(1, count, dtype=dtype)[0])
