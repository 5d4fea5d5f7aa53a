"""The optimistic bound on ⟨x, z⟩: the least, over the active levels, of a set's maximum."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Integer

from ucljax.confidence.ellipsoid import Ellipsoid
from ucljax.confidence.levels import Levels, least_over
from ucljax.core.arrays import contract, larger, smaller, stored
from ucljax.core.forms import in_lockstep
from ucljax.core.loops import when
from ucljax.mdp.task import Task

Pairs = Float[Array, " P"]

# Sweeps between full evaluations, which let levels that have stopped mattering go dormant.
_SURVEY_PERIOD = 64


class Bound(Protocol):
    """A way to maximise over confidence sets, with whatever it carries from sweep to sweep."""

    def least(self, task: Task, levels: Levels, x: Array, ceiling: Pairs) -> tuple[Pairs, "Bound"]:
        """min(`ceiling`, min_l max over z in set l of ⟨x, z⟩), for each pair's column of x."""

    def after_update(self, index: ArrayLike, blocks: Array | None) -> "Bound":
        """The bound, once the levels from `index` up have changed, in these blocks or in any."""


def _closed_form(levels: Levels, x: Array, ceiling: Pairs, first: ArrayLike = 0) -> Pairs:
    return least_over(levels, lambda _, ellipsoid: ellipsoid.maximum(x), ceiling, first)


class ClosedForm(NamedTuple):
    """The maximum over whole ellipsoids."""

    def least(self, task: Task, levels: Levels, x: Array, ceiling: Pairs) -> tuple[Pairs, Bound]:
        return _closed_form(levels, x, ceiling), self

    def after_update(self, index: ArrayLike, blocks: Array | None) -> Bound:
        return self


class Reversible(ClosedForm):
    """`ClosedForm` in a loop of fixed length, so that it has a reverse mode."""

    def least(self, task: Task, levels: Levels, x: Array, ceiling: Pairs) -> tuple[Pairs, Bound]:
        def visit(best: Pairs, level: tuple[Array, Ellipsoid]) -> tuple[Pairs, None]:
            active, ellipsoid = level
            return lax.cond(active, lambda: smaller(ellipsoid.maximum(x), best), lambda: best), None

        stack = jnp.arange(levels.size, dtype=jnp.int32) < levels.active, levels.ellipsoids()
        return smaller(ceiling, lax.scan(visit, jnp.full_like(ceiling, jnp.inf), stack)[0]), self


class Screened(NamedTuple):
    """`ClosedForm`, skipping the lowest levels while they provably cannot give the least bound.

    For each dormant level and pair, max⟨x,z⟩ ≥ floor − slope·‖x − reference‖.
    """

    dormant: Integer[Array, ""]  # the levels of index below this
    reference: Float[Array, "n #P"]
    floor: Pairs
    slope: Float[Array, ""]  # at least ‖z‖ for every z in a dormant set
    expiry: Integer[Array, ""]  # sweeps until the next survey

    @classmethod
    def blank(cls, x: Float[Array, "n #P"], pairs: int) -> "Screened":
        """A screen with no dormant level, around the regressors x."""
        floor, slope = jnp.full(pairs, jnp.inf, x.dtype), jnp.zeros((), x.dtype)
        return cls(jnp.int32(0), x, floor, slope, jnp.int32(0))

    def after_update(self, index: ArrayLike, blocks: Array | None) -> "Screened":
        return self._replace(dormant=jnp.minimum(self.dormant, index))

    def least(self, task: Task, levels: Levels, x: Array, ceiling: Pairs) -> tuple[Pairs, Bound]:
        if in_lockstep():  # some seed always needs a survey
            return _closed_form(levels, x, ceiling), self
        best = _closed_form(levels, x, ceiling, self.dormant)
        margin, moved = self.floor - best, x - self.reference
        unproven = stored(self.slope**2 * contract(moved, moved) - margin * jnp.abs(margin)) > 0
        stale, aged = jnp.any(unproven) | (self.expiry < 1), self._replace(expiry=self.expiry - 1)
        return when(stale, lambda _: _survey(levels, x, ceiling), (best, aged))


def _survey(levels: Levels, x: Float[Array, "n #P"], ceiling: Pairs) -> tuple[Pairs, Screened]:
    """Evaluate every level from the top, and let those below the last contender go dormant."""

    def visit(step: Array, state: tuple[Pairs, Screened]) -> tuple[Pairs, Screened]:
        (best, screen), index = state, levels.active - 1 - step
        ellipsoid = levels.ellipsoid(index)
        bound = ellipsoid.maximum(x)
        contends = jnp.any(bound < best)
        return smaller(best, bound), screen._replace(
            dormant=jnp.where(contends, index, screen.dormant),
            floor=jnp.where(contends, jnp.inf, smaller(screen.floor, bound)),
            slope=jnp.where(contends, 0, larger(screen.slope, ellipsoid.reach())),
        )

    blank = Screened.blank(x, len(ceiling))
    screen = blank._replace(dormant=levels.active, expiry=jnp.int32(_SURVEY_PERIOD))
    return lax.fori_loop(jnp.int32(0), levels.active, visit, (ceiling, screen))
