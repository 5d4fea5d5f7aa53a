"""States that cannot be listed: P(s'|s,a) = Σ_j w_j(s,a)·ψ_j(s'), with w(s,a) = C(s,a)·θ*.

The *sources* ψ_j are known laws that can be sampled. A task of this kind lists *particles* drawn
from them in place of states, and its successors are the J sources.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Integer

from ucljax.core.streams import Stream, substream

ROUNDS_PER_PARTICLE = 250  # of a source: with more, integration starts to cost coverage
DEFAULT_PARTICLES = 4096
MAX_PARTICLES = 2**16

_FEWEST_PARTICLES = 128
_AT_ONCE = 128


class Site(NamedTuple):
    """A state, with all that agents and the world use of it."""

    state: Any
    features: Float[Array, "*S A J d"]  # C
    rewards: Float[Array, "*S A"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sources:
    """The functions are `jax.tree_util.Partial`s, so that their numbers are traced."""

    draw: Callable[[Array, Array], Any]  # (key, source) → state
    describe: Callable[[Any], tuple[Array, Array]]  # state → C and the rewards
    weights: Float[Array, "J S"]  # of each particle in each source
    exact: bool = dataclasses.field(metadata={"static": True})  # the particles are all the states

    def site(self, state: Any) -> Site:
        """What there is to know of a state."""
        return state if isinstance(state, Site) else Site(state, *self.describe(state))

    def drawn(self, stream: Stream, source: Integer[Array, ""]) -> Site:
        """A draw from one source."""
        key = jax.random.wrap_key_data(jnp.stack(stream), impl="threefry2x32")
        return self.site(self.draw(key, source))

    def particles(self, stream: Stream, each: int) -> tuple[Site, Float[Array, "J S"]]:
        """So many draws from each source in turn, without their states, and their weights."""
        count = len(self.weights)

        def particle(index: Array) -> Site:
            source = lax.rem(index, jnp.int32(count))
            return self.drawn(substream(stream, index), source)._replace(state=None)

        indices = jnp.arange(count * each, dtype=jnp.int32)
        weights = jnp.tile(jnp.eye(count, dtype=self.weights.dtype), (1, each)) / each
        return lax.map(particle, indices, batch_size=_AT_ONCE), weights


def particles_for(rounds: int) -> int:
    """The particles of each source that keep coverage for so many rounds: a power of two."""
    needed = max(-(-rounds // ROUNDS_PER_PARTICLE), _FEWEST_PARTICLES)
    return min(1 << (needed - 1).bit_length(), MAX_PARTICLES)
