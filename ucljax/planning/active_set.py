"""max ⟨g,u⟩ over ‖u‖ ≤ 1 and c + Aᵀu ≥ 0 by active sets, for many objectives at once.

Given the tight constraints W, the maximiser is a closed form: the least-norm point of their face,
plus the rest of the radius along g's projection onto it. A pivot lets go of a constraint whose
multiplier reaches zero, or takes in the most violated one. Each lowers the dual and keeps μ ≥ 0, so
the bound holds wherever the search stops.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Integer

from ucljax.core.arrays import contract, greatest, larger, least, smaller, stored, take
from ucljax.core.checks import check_shapes
from ucljax.core.forms import in_lockstep
from ucljax.core.loops import repeat, when
from ucljax.planning.dual import Answer, Whitened, dual_value, length

_FREE = -1  # a slot of W that holds no constraint
_LANES = 32  # on a CPU, this many pairs pivot together and wait for their slowest
_BATCH_ENTRIES = 2**20  # elsewhere, as many as have this many constraints between them

Vectors = Float[Array, "n P"]
Weights = Float[Array, "W P"]


class _Constraint(NamedTuple):
    name: Integer[Array, " P"]
    row: Vectors
    margin: Float[Array, " P"]


class _Face(NamedTuple):
    """The tight constraints of each pair. A free slot holds zeros."""

    names: Integer[Array, "W P"]
    rows: Float[Array, "W n P"]
    margins: Weights
    inverse: Float[Array, "W n P"]  # the pseudo-inverse of the rows

    def split(self, vectors: Vectors) -> tuple[Weights, Vectors]:
        """A vector as a combination of the rows, and the rest, which lies along the face."""
        weights = _dots(self.inverse, vectors)
        rest = stored(vectors - _combined(self.rows, weights))
        # The second pass removes the rounding of the first.
        return weights, stored(rest - _combined(self.inverse, _dots(self.rows, rest)))

    def without(self, slot: Bool[Array, "W P"]) -> "_Face":
        """The face once the constraint in `slot`, if any, has left."""
        gone = stored(_combined(self.inverse, slot.astype(self.inverse.dtype)))
        shares = stored(_dots(self.inverse, gone) * stored(length(gone) ** -2)[None])
        return _Face(
            jnp.where(slot, _FREE, self.names),
            jnp.where(slot[:, None], 0, self.rows),
            jnp.where(slot, 0, self.margins),
            jnp.where(slot[:, None], 0, self.inverse - shares[:, None] * gone[None]),
        )

    def including(self, slot: Bool[Array, "W P"], new: _Constraint) -> "_Face":
        """The face with a constraint in a free `slot`, if it has one and is independent."""
        weights, rest = self.split(new.row)
        squared = stored(contract(rest, rest))
        enters = stored(greatest(slot) & (squared > (_tolerance(rest) / 4) ** 2))
        added = stored(rest * stored(jnp.where(enters, 1 / squared, 0))[None])
        slot = stored(slot & enters[None])
        return _Face(
            jnp.where(slot, new.name[None], self.names),
            jnp.where(slot[:, None], new.row[None], self.rows),
            jnp.where(slot, new.margin[None], self.margins),
            self.inverse + stored(jnp.where(slot, 1, -weights))[:, None] * added[None],
        )


class _Search(NamedTuple):
    face: _Face
    multipliers: Weights
    point: Vectors  # the maximiser under the constraints met so far
    going: Bool[Array, " P"]
    empty: Bool[Array, " P"]
    pivots: Integer[Array, ""]


class _Table(NamedTuple):
    """All constraints, in G groups of K. Either each pair has one group, or all pairs share all."""

    rows: Float[Array, "K n G #P"]
    margins: Float[Array, "K G #P"]

    def named(self, name: Integer[Array, " P"]) -> _Constraint:
        """Constraint k·G + g of each pair."""
        groups, lanes = self.margins.shape[1:]
        pair = jnp.arange(len(name), dtype=name.dtype) % lanes

        def pick(name: Array, pair: Array) -> tuple[Array, Array]:
            k, g = lax.div(name, jnp.int32(groups)), lax.rem(name, jnp.int32(groups))
            row = lax.dynamic_slice(
                self.rows,
                (k, 0 * k, g, pair),
                (1, self.rows.shape[1], 1, 1),
                allow_negative_indices=False,
            )
            margin = lax.dynamic_slice(
                self.margins, (k, g, pair), (1, 1, 1), allow_negative_indices=False
            )
            return row.ravel(), margin.reshape(())

        return _Constraint(name, *stored(jax.vmap(pick, out_axes=-1)(name, pair)))

    def most_violated(self, point: Vectors) -> _Constraint:
        """The constraint that each pair's point breaks by most, or any if it breaks none."""
        slack = self.margins + contract(jnp.swapaxes(self.rows, 0, 1), point[:, None, None])
        # With its name in the last bits of each violation, a maximum does the work of an argmax.
        bits = lax.bitcast_convert_type(-slack, f"int{8 * slack.dtype.itemsize}")
        count = len(slack) * slack.shape[1]
        names, last = jnp.arange(count, dtype=bits.dtype), 2 ** count.bit_length() - 1
        keys = (bits & ~last) | names.reshape(len(slack), -1, 1)
        return self.named(stored((greatest(stored(greatest(keys))) & last).astype(jnp.int32)))


def _tolerance(like: Array) -> float:
    """A violation, or a pull on the ball, that is too small to tell from rounding."""
    return float(jnp.finfo(like.dtype).eps) ** 0.7


def _dots(rows: Float[Array, "W n P"], vectors: Vectors) -> Weights:
    return stored(contract(jnp.swapaxes(rows, 0, 1), vectors[:, None]))


def _combined(rows: Float[Array, "W n P"], weights: Weights) -> Vectors:
    return contract(rows, weights[:, None])


def _first(flags: Bool[Array, "W P"]) -> Bool[Array, "W P"]:
    slots = jnp.arange(len(flags), dtype=jnp.int32)[:, None]
    return stored(slots == stored(least(jnp.where(flags, slots, len(flags))))[None])


def _pivot(table: _Table, objective: Vectors, search: _Search) -> _Search:
    face, multipliers, going, tol = (
        search.face,
        search.multipliers,
        search.going,
        _tolerance(objective),
    )
    noise = 16 * float(jnp.finfo(objective.dtype).eps)

    # The maximiser on the face, where g + Aμ = pull·u. A floor on the pull breaks ties by ‖u‖.
    nearest = stored(-_combined(face.inverse, face.margins))
    room = stored(1 - contract(nearest, nearest))
    weights, along = face.split(objective)
    slope = stored(length(along))
    pull = stored(larger(slope * lax.rsqrt(room), tol))
    point = stored(nearest + along * stored(jnp.where(slope > tol, 1 / pull, 0))[None])
    outward = _dots(face.inverse, nearest)  # the dual falls along this if the face misses the ball
    target = stored(pull[None] * outward - weights)
    optimal = stored(going & (room > 0) & (least(target) >= -noise))

    new = table.most_violated(point)
    violation = stored(-new.margin - contract(new.row, point))
    enters = stored(optimal & (violation > tol) & ~greatest(face.names == new.name[None]))
    search = search._replace(
        multipliers=jnp.where(optimal[None], larger(target, 0), multipliers),
        point=jnp.where(optimal[None], point, search.point),
        going=going & (enters | ~optimal),
        pivots=search.pivots + 1,
    )

    def move(search: _Search) -> _Search:
        face, multipliers, _, going, empty, _ = search
        shares, rest = face.split(new.row)
        # A constraint that no point of the face can meet takes the place of a tight one.
        full = least(face.names) != _FREE
        displaces = stored(enters & (full | (2 * length(rest) < violation)))
        leaves = stored(displaces | (going & ~enters))
        heading = jnp.where(room[None] > 0, target - multipliers, outward)
        heading = stored(jnp.where(enters[None], -shares, heading))
        falls = leaves[None] & (heading < jnp.where(enters, -tol, 0)[None])
        ratios = stored(jnp.where(falls, multipliers / -heading, jnp.inf))
        step = stored(least(ratios))
        blocked = stored(step < jnp.inf)
        step = jnp.where(blocked, step, 0)
        endless = leaves & ~blocked  # the dual falls without end
        leaving = _first(falls & (ratios == step[None]))
        face = stored(face.without(leaving))
        slot = _first((face.names == _FREE) & (enters & ~endless)[None])
        face = stored(face.including(slot, new))
        moved = jnp.where(slot, step[None], larger(multipliers + step[None] * heading, 0))
        proved = jnp.where(enters, violation > tol**0.75, room <= 0)
        return search._replace(
            face=face,
            multipliers=jnp.where(face.names == _FREE, 0, moved),
            going=going & ~endless,
            empty=empty | (endless & proved),
        )

    return when(search.going.any(), move, search)


def _search(table: _Table, pivots: int, objective: Vectors, wanted: Array, start: Array) -> Answer:
    names = jnp.where(wanted[None], start, _FREE)
    slots = jnp.arange(len(names), dtype=jnp.int32)[:, None]

    def restore(slot: Array, face: _Face) -> tuple[Array, _Face]:
        name = take(names, jnp.minimum(slot, len(names) - 1))
        new = table.named(jnp.maximum(name, 0))
        return slot + 1, face.including((slots == slot) & (name != _FREE)[None], new)

    zeros = jnp.zeros((len(names), *objective.shape), objective.dtype)
    face = _Face(jnp.full_like(names, _FREE), zeros, zeros[:, 0], zeros)
    used = jnp.max(greatest(jnp.where(names == _FREE, 0, slots + 1)))
    _, face = repeat(lambda slot, _: slot < used, restore, jnp.int32(0), face)
    # From equal and small multipliers, the first to leave is the one that is most wrong.
    multipliers = jnp.where(face.names == _FREE, zeros[:, 0], _tolerance(objective))
    first = _Search(face, multipliers, objective, wanted, jnp.zeros_like(wanted), jnp.int32(0))
    face, multipliers, point, _, empty, _ = lax.while_loop(
        lambda search: search.going.any() & (search.pivots <= pivots),
        functools.partial(_pivot, table, objective),
        first,
    )
    # Inside the ball, μ without the floor on the pull is better, and leaves equal bounds equal.
    bound = length(objective)
    for weights in (multipliers, stored(larger(-_dots(face.inverse, objective), 0))):
        pushed = stored(_combined(face.rows, weights))
        bound = smaller(dual_value(weights, face.margins, objective, pushed)[0], bound)
    return Answer(bound, point, empty, jnp.where(wanted[None], face.names, start))


def none_tight(features: int, constraints: int, pairs: int) -> Integer[Array, "W P"]:
    """The start of a search that knows nothing."""
    return jnp.full((min(features, constraints), pairs), _FREE, jnp.int32)


def maximise(
    problem: Whitened, start: Array | None, shared: bool, pivots: int | None = None
) -> Answer:
    """Solve each pair's problem, from the constraints that were tight in an earlier answer.

    If `shared`, each pair has the constraints of all. Of several maximisers, the point is the one
    of least norm.
    """
    objective, rows, margins, wanted = problem
    features, pairs = objective.shape
    rows = jnp.broadcast_to(rows, (*rows.shape[:2], margins.shape[1]))
    constraints = margins.size if shared else len(margins)
    cold = none_tight(features, constraints, pairs)
    start = cold if start is None else start
    check_shapes("this planner's warm start", multipliers=(start, cold.shape))
    pivots = pivots or 50 + 20 * len(cold)

    def solve(lanes: tuple[Array, ...]) -> Answer:
        own = [part[..., None, :] for part in lanes[3:]]
        return _search(_Table(*(own or (rows[..., None], margins[..., None]))), pivots, *lanes[:3])

    parts = (
        objective,
        wanted,
        start,
        *(() if shared or margins.shape[1] == 1 else (rows, margins)),
    )
    width = max(_BATCH_ENTRIES // (constraints * features), 1) if in_lockstep() else _LANES
    batches = pairs // width
    if batches < 2:
        return solve(parts)
    width = -(-pairs // batches)

    def batched(part: Array) -> Array:  # the padding is not wanted
        padded = jnp.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, batches * width - pairs)])
        return jnp.moveaxis(padded.reshape(*part.shape[:-1], batches, width), -2, 0)

    def joined(part: Array) -> Array:
        return jnp.moveaxis(part, 0, -2).reshape(*part.shape[1:-1], -1)[..., :pairs]

    return jax.tree.map(joined, lax.map(solve, jax.tree.map(batched, parts)))
