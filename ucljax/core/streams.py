"""Counter-based random numbers: a draw depends on a stream and a position, and on nothing else."""

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Float32, Integer, PRNGKeyArray, UInt32

Stream = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]


def stream_of(key: PRNGKeyArray) -> Stream:
    """The stream of a JAX key of any kind."""
    high, low = jax.random.bits(key, (2,), jnp.uint32)
    return high, low


def substream(stream: Stream, position: Integer[ArrayLike, "..."]) -> Stream:
    """An independent stream per position. Unlike `fold_in`, it uses all 64 bits of it."""
    position = jnp.asarray(position)
    return _hash(stream, position >> 16 >> 16, position)


def _hash(stream: Stream, high: Array, low: Array) -> Stream:
    words = jnp.broadcast_arrays(*stream, high.astype(jnp.uint32), low.astype(jnp.uint32))
    # Flat, or LLVM spends seconds unrolling the short inner axes.
    high, low = threefry2x32_p.bind(*(word.ravel() if word.ndim else word for word in words))
    return high.reshape(words[0].shape), low.reshape(words[0].shape)


def _single(word: UInt32[Array, "..."]) -> Float32[Array, "..."]:
    return ((word >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def uniform_pairs(
    stream: Stream, row: Integer[Array, "..."], column: Integer[Array, "..."]
) -> Float32[Array, "2 ..."]:
    """Two draws from (0, 1) for each place in a table."""
    return _single(jnp.stack(_hash(stream, row, column)))


def uniform(
    stream: Stream, position: Integer[ArrayLike, "..."], dtype: DTypeLike = float
) -> Float[Array, "..."]:
    """A draw from (0, 1) per position. float32 and float64 share their leading bits."""
    high, low = substream(stream, position)
    if jnp.dtype(dtype) == jnp.float32:
        return _single(high)
    return high.astype(dtype) * 2.0**-32 + ((low >> 12).astype(dtype) + 0.5) * 2.0**-52


def normal(
    stream: Stream, position: Integer[ArrayLike, "..."], dtype: DTypeLike = float
) -> Float[Array, "..."]:
    """A standard normal draw per position."""
    return 2**0.5 * jax.lax.erf_inv(2 * uniform(stream, position, dtype) - 1)
