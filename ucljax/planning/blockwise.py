"""The closed-form bound of a packed stack, where a width costs far more than the rest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from ucljax.confidence.levels import Levels, least_over
from ucljax.core.arrays import contract, larger, put, smaller, stored, take
from ucljax.core.checks import check_shapes
from ucljax.core.forms import in_lockstep
from ucljax.core.loops import repeat, when
from ucljax.mdp.task import Task
from ucljax.planning.bounds import Bound, Pairs

ByLevel = Float[Array, "L P"]


class Blockwise(NamedTuple):
    """`ClosedForm`, computing the width of a level and pair only if it may give the least bound.

    A width moves by at most ‖F‖ times the path of x, so an old one is good to within its `error`.
    """

    reference: Float[Array, "n #P"]  # the last sweep's x
    means: ByLevel  # ⟨ẑ, x⟩
    widths: ByLevel
    errors: ByLevel  # infinite where the set has changed

    @classmethod
    def blank(cls, x: Float[Array, "n #P"], levels: int, pairs: int) -> "Blockwise":
        """A bound that knows no width."""
        zeros = jnp.zeros((levels, pairs), x.dtype)
        return cls(x, zeros, zeros, zeros + jnp.inf)

    def after_update(self, index: ArrayLike, blocks: Array | None) -> "Blockwise":
        levels, pairs = (jnp.arange(size, dtype=jnp.int32) for size in self.errors.shape)
        changed = (levels >= index)[:, None]
        if blocks is not None:
            changed &= stored((pairs[None] == blocks[:, None]).any(axis=0))[None]
        return self._replace(errors=jnp.where(changed, jnp.inf, self.errors))

    def least(self, task: Task, levels: Levels, x: Array, ceiling: Pairs) -> tuple[Pairs, Bound]:
        factor, pairs = levels.factor, jnp.arange(len(ceiling), dtype=jnp.int32)
        size = stored(jnp.sqrt(contract(x, x)))
        columns = stored(x.T)

        def width(index: Array, pair: Array) -> Array:
            return factor.width(index, pair, take(columns, pair % len(columns)))

        def or_prior(index: Array, widths: Pairs) -> Pairs:
            return jnp.where(take(factor.learnt, index), widths, take(factor.prior, index) * size)

        def maximum(index: Array, _: object) -> Pairs:
            widths = or_prior(index, jax.vmap(width, (None, 0))(index, pairs))
            return contract(take(levels.estimate, index), x) + take(levels.radius, index) * widths

        if in_lockstep():  # some seed always needs each width
            spoilt = self._replace(errors=jnp.full_like(self.errors, jnp.inf))
            return least_over(levels, maximum, ceiling), spoilt

        check_shapes("the levels", plan=(self.errors, (levels.size, len(pairs))))
        moved = stored(jnp.sqrt(contract(x - self.reference, x - self.reference)))
        any_moved = jnp.any(x != self.reference)
        State = tuple[Pairs, Blockwise]

        def holding(
            state: State, index: Array, means: Pairs, widths: Pairs, errors: Pairs
        ) -> State:
            best, known = state
            rows = stored((means, widths, errors))
            above = means + take(levels.radius, index) * (widths + errors)
            tables = (put(table, index, row) for table, row in zip(known[1:], rows, strict=True))
            return smaller(above, best), Blockwise(x, *tables)

        def age(index: Array, state: State) -> State:
            means, widths, errors = (stored(take(table, index)) for table in state[1][1:])
            stale = any_moved | jnp.any(errors == jnp.inf)
            means = when(stale, lambda _: contract(take(levels.estimate, index), x), means)
            errors += take(factor.prior, index) * moved
            errors = jnp.where(take(factor.learnt, index), errors, 0)
            return holding(state, index, means, or_prior(index, widths), errors)

        def settle(index: Array, state: State) -> State:
            means, widths, errors = (stored(take(table, index)) for table in state[1][1:])
            below = means + take(levels.radius, index) * larger(widths - errors, 0)
            contends = stored((errors > 0) & ~(below >= state[0]))

            def after(pair: ArrayLike) -> Array:
                return jnp.where(contends & (pairs > pair), pairs, len(pairs)).min()

            def renew(pair: Array, widths: Pairs) -> tuple[Array, Pairs]:
                return after(pair), put(widths, pair, width(index, pair))

            _, widths = repeat(lambda pair, _: pair < len(pairs), renew, after(-1), widths)
            return holding(state, index, means, widths, jnp.where(contends, 0, errors))

        state = lax.fori_loop(jnp.int32(0), levels.active, age, (ceiling, self))
        return lax.fori_loop(jnp.int32(0), levels.active, settle, state)
