"""One step of many seeds on a CPU, made in the arrays that hold their states.

`lax.map` copies each seed's state out and back, which costs far more than a step that changes a
few levels. Here the one-seed program is run again with each array standing for a row of its batch,
so that slices read the batch and updates write to it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array, ArrayLike

from ucljax.core.arrays import stored
from ucljax.core.forms import NATIVE, form
from ucljax.core.fusion import apart, fused


class _Row(NamedTuple):
    """One seed's part of a batched array."""

    table: Array
    seed: Array
    leaf: int | None  # which leaf of the state the table is; None if it must not be written

    def holding(self, value: "_Value") -> "_Row":
        if isinstance(value, _Row) and value.leaf == self.leaf:
            return value
        return self.updated(stored(_read(value)), [0] * (self.table.ndim - 1))

    def sliced(self, corner: Sequence[ArrayLike], shape: Sequence[int]) -> Array:
        piece = (1, *shape)
        read = functools.partial(lax.dynamic_slice, slice_sizes=piece, allow_negative_indices=False)
        return apart(
            read, math.prod(piece) * self.table.dtype.itemsize, self.table, self._at(corner)
        )[0]

    def updated(self, update: Array, corner: Sequence[ArrayLike]) -> "_Row":
        write = functools.partial(lax.dynamic_update_slice, allow_negative_indices=False)
        table = apart(write, update.nbytes, self.table, update[None], self._at(corner))
        return self._replace(table=table)

    def _at(self, corner: Sequence[ArrayLike]) -> list[Array]:
        return [self.seed, *(jnp.asarray(index, self.seed.dtype) for index in corner)]


_Value = _Row | Array


def _read(value: _Value) -> Array:
    if not isinstance(value, _Row):
        return jnp.asarray(value)
    return value.sliced([0] * (value.table.ndim - 1), value.table.shape[1:])


def _evaluate(closed: Any, arguments: Sequence[_Value]) -> list[_Value]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))
    last_use = {id(variable): step for step in jaxpr.eqns for variable in step.invars}
    last_use |= {id(variable): None for variable in jaxpr.outvars}

    def operand(variable: Any, step: JaxprEqn | None) -> _Value:
        value = variable.val if isinstance(variable, Literal) else known[variable]
        # A write to a table that is still needed would copy all of it.
        needed = isinstance(value, _Row) and last_use[id(variable)] is not step
        return value._replace(leaf=None) if needed else value

    for step in jaxpr.eqns:
        results = _apply(step, [operand(variable, step) for variable in step.invars])
        known.update(zip(step.outvars, results, strict=True))
    return [operand(variable, None) for variable in jaxpr.outvars]


def _apply(step: JaxprEqn, operands: list[Any]) -> Sequence[_Value]:
    name, params = step.primitive.name, step.params
    if any(isinstance(operand, _Row) for operand in operands):
        if name == "jit":
            return _evaluate(params["jaxpr"], operands)
        if name == "xla_metadata_value":
            return operands
        if name == "while":
            return _loop(operands, **params)
        if name == "dynamic_update_slice" and _is_writable(row := operands[0]):
            update, *corner = map(_read, operands[1:])
            return [row.updated(update, corner)]
        if name == "dynamic_slice" and isinstance(row := operands[0], _Row):
            return [row.sliced(list(map(_read, operands[1:])), params["slice_sizes"])]
    with step.ctx.manager:
        results = step.primitive.bind(
            *map(_read, operands), **step.primitive.get_bind_params(params)
        )
    return results if step.primitive.multiple_results else [results]


def _is_writable(value: _Value) -> bool:
    return isinstance(value, _Row) and value.leaf is not None


def _loop(
    operands: list[Any], cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> list[_Value]:
    given = operands[cond_nconsts : cond_nconsts + body_nconsts]
    first = [x if _is_writable(x) else _read(x) for x in operands[cond_nconsts + body_nconsts :]]

    def opened(carry: list[Array]) -> list[_Value]:
        pairs = zip(first, carry, strict=True)
        return [old._replace(table=new) if isinstance(old, _Row) else new for old, new in pairs]

    def going(carry: list[Array]) -> Array:
        return _read(_evaluate(cond_jaxpr, [*operands[:cond_nconsts], *opened(carry)])[0])

    def trip(carry: list[Array]) -> list[Array]:
        before = opened(carry)
        return _written(before, _evaluate(body_jaxpr, [*given, *before]))

    return opened(lax.while_loop(going, trip, _written(first, first)))


def _written(before: Sequence[_Value], after: Sequence[_Value]) -> list[Array]:
    pairs = zip(before, after, strict=True)
    return [old.holding(new).table if isinstance(old, _Row) else _read(new) for old, new in pairs]


def _step_each(step: Callable[..., Any], batched: Any, states: Any, *others: Any) -> Any:
    tables, given, has_seeds = map(jax.tree.leaves, (states, others, batched))
    own = jax.tree.map(lambda leaf, b: leaf[0] if b else leaf, others, tuple(batched))
    one = jax.tree.map(lambda table: table[0], states)
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(one, *own)
    seeds = len(tables[0])
    tables += [jnp.zeros((seeds, *part.shape), part.dtype) for part in jax.tree.leaves(shapes[1])]

    def visit(seed: Array, tables: list[Array]) -> list[Array]:
        rows = [_Row(table, seed, leaf) for leaf, table in enumerate(tables)]
        rest = [_Row(x, seed, None) if b else x for x, b in zip(given, has_seeds, strict=True)]
        return _written(rows, _evaluate(traced, [*rows[: len(jax.tree.leaves(one))], *rest]))

    tables = lax.fori_loop(jnp.int32(0), jnp.int32(seeds), visit, tables)
    return jax.tree.unflatten(jax.tree.structure(shapes), tables)


def in_place(step: Callable[..., Any]) -> Callable[..., Any]:
    """The native form of `step(state, *others) -> (state, report)`, for `seed_kernel`."""
    call = jax.custom_batching.custom_vmap(fused(step))

    @call.def_vmap
    def batch(seeds: int, batched: Any, states: Any, *others: Any) -> Any:
        axes = jax.tree.map({True: 0}.get, batched[0])
        states = jax.vmap(lambda state: state, (axes,), axis_size=seeds)(states)
        with form(NATIVE):
            sweep = fused(functools.partial(_step_each, step, batched[1:]))
            results = jax.custom_batching.sequential_vmap(sweep)(states, *others)
        return results, jax.tree.map(lambda _: True, results)

    return call
