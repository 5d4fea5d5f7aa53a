"""Counter-based random numbers: a draw depends on a stream and a position, and on nothing else."""

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Integer, PRNGKeyArray, UInt32

Stream = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]


def stream_of(key: PRNGKeyArray) -> Stream:
    """The stream of a JAX key of any kind."""
    high, low = jax.random.bits(key, (2,), jnp.uint32)
    return high, low


def substream(stream: Stream, position: Integer[ArrayLike, "..."]) -> Stream:
    """An independent stream per position. Unlike `fold_in`, it uses all 64 bits of it."""
    position = jnp.asarray(position)
    words = (*stream, (position >> 16 >> 16).astype(jnp.uint32), position.astype(jnp.uint32))
    high, low = threefry2x32_p.bind(*jnp.broadcast_arrays(*words))
    return high, low


def uniform(
    stream: Stream, position: Integer[ArrayLike, "..."], dtype: DTypeLike = float
) -> Float[Array, "..."]:
    """A draw from (0, 1) per position. float32 and float64 share their leading bits."""
    high, low = substream(stream, position)
    if jnp.dtype(dtype) == jnp.float32:
        return ((high >> 9).astype(dtype) + 0.5) * 2.0**-23
    return high.astype(dtype) * 2.0**-32 + ((low >> 12).astype(dtype) + 0.5) * 2.0**-52
