"""Counter-based random numbers: a draw depends on a stream and a position, and on nothing else."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Float32, Integer, PRNGKeyArray, UInt32

from ucljax.core.arrays import stored

Stream = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]


def stream_of(key: PRNGKeyArray) -> Stream:
    """The stream of a JAX key of any kind."""
    high, low = jax.random.bits(key, (2,), jnp.uint32)
    return high, low


def substream(stream: Stream, position: Integer[ArrayLike, "..."]) -> Stream:
    """An independent stream per position. Unlike `fold_in`, it uses all 64 bits of it."""
    position = jnp.asarray(position)
    return _hash(stream, position >> 16 >> 16, position)


@jax.jit
def _hash(stream: Stream, high: Array, low: Array) -> Stream:
    """Threefry-2x32-20, unrolled. JAX's is a loop on a CPU, which slows leaping by a third."""
    *keys, a, b = jnp.broadcast_arrays(*stream, high.astype(jnp.uint32), low.astype(jnp.uint32))
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = a + keys[0], b + keys[1]
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a += b
            b = a ^ (b << turn | b >> (32 - turn))
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return stored((a, b))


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
