"""The factors of a stack with many wide blocks, as of a table.

A round changes one block, and a sweep needs few levels of each, so a block's entries lie together.
They take half the room of a square, and a block that holds the prior is never read.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from ucljax.core.arrays import Scalar, contract, stored

WIDE = 13  # features in a block: narrower ones are faster side by side, a level at a time


def is_wide(size: int, features: int, blocks: int) -> bool:
    """Whether a stack of `size` levels is `Packed`."""
    return size > 1 and blocks > 1 and features >= WIDE


class Packed(NamedTuple):
    """Upper triangles F, folded: row i of F comes after row n−1−i, which is written backwards."""

    folded: Float[Array, "L B half n+1"]
    learnt: Bool[Array, "L B"]  # the other blocks hold the prior, whatever `folded` says
    prior: Float[Array, " L"]  # F = prior·I, and no F has a greater norm

    @classmethod
    def blank(cls, prior: Scalar, size: int, features: int, blocks: int) -> "Packed":
        """Factors that have learnt nothing."""
        folded = jnp.zeros((size, blocks, -(-features // 2), features + 1), prior.dtype)
        return cls(folded, jnp.zeros((size, blocks), bool), jnp.full(size, prior))

    def window(self, first: ArrayLike, width: int, block: ArrayLike) -> "Packed":
        """One block of `width` levels."""
        corner, shape = _corner(first, block), (width, 1, *self.folded.shape[2:])
        read = functools.partial(lax.dynamic_slice, allow_negative_indices=False)
        return Packed._make(read(part, corner[: part.ndim], shape[: part.ndim]) for part in self)

    def holding(
        self, first: ArrayLike, block: ArrayLike, factors: Float[Array, "l n n b"], learnt: Array
    ) -> "Packed":
        """These factors with a `window` replaced, of which some levels have `learnt` more."""
        corner = _corner(first, block)
        write = functools.partial(lax.dynamic_update_slice, allow_negative_indices=False)
        folded = stored(fold_up(jnp.moveaxis(factors, -1, 1)))
        learnt = stored(learnt | self.window(first, len(factors), block).learnt)
        return self._replace(
            folded=write(self.folded, folded, corner), learnt=write(self.learnt, learnt, corner[:2])
        )

    def factors(self) -> Float[Array, "*L n n B"]:
        """Every F, in the layout of an `Ellipsoid`."""
        factors = unfold(self.folded)
        diagonal = np.eye(factors.shape[-1], dtype=bool)[(None,) * self.learnt.ndim]
        prior = jnp.where(diagonal, self.prior[..., None, None, None], 0)
        return jnp.moveaxis(jnp.where(self.learnt[..., None, None], factors, prior), -3, -1)

    def width(self, index: ArrayLike, block: ArrayLike, x: Float[Array, " n"]) -> Scalar:
        """‖Fᵀx‖ in a block that has learnt something."""
        rows, n = self.window(index, 1, block).folded[0, 0], len(x)
        half, upper = n // 2, _is_upper(rows)
        top = contract(jnp.where(upper, rows, 0)[:, 1:], x[: len(rows), None])
        bottom = contract(jnp.where(upper, 0, rows)[:half, :half], stored(x[::-1])[:half, None])
        whitened = stored(top) + jnp.pad(stored(bottom)[::-1], (n - half, 0))
        return jnp.sqrt(contract(whitened, whitened))


def _corner(first: ArrayLike, block: ArrayLike) -> list[Array]:
    return [jnp.asarray(at, jnp.int32) for at in (first, block, 0, 0)]


def _is_upper(folded: Array) -> np.ndarray:
    upper = np.triu(np.ones(folded.shape[-2:], bool), 1)
    return upper[(None,) * (folded.ndim - 2)]


def fold_up(factors: Float[Array, "*rest n n"]) -> Float[Array, "*rest half n+1"]:
    """Upper triangles in half the room."""
    n, rest = factors.shape[-1], [(0, 0)] * (factors.ndim - 1)
    top = jnp.pad(factors[..., : n - n // 2, :], [*rest, (1, 0)])
    bottom = jnp.pad(factors[..., n // 2 :, :][..., ::-1, ::-1], [*rest, (0, 1)])
    return jnp.where(_is_upper(top), top, bottom)


def unfold(folded: Float[Array, "*rest half n+1"]) -> Float[Array, "*rest n n"]:
    """The inverse of `fold_up`."""
    n, upper = folded.shape[-1] - 1, _is_upper(folded)
    bottom = jnp.where(upper, 0, folded)[..., : n // 2, :n][..., ::-1, ::-1]
    return jnp.concatenate([jnp.where(upper, folded, 0)[..., 1:], bottom], axis=-2)
