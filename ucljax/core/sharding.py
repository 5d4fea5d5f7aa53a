"""Kernels on a mesh. A seed never needs another's data, so each device runs its own."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
from jax import lax
from jax.sharding import PartitionSpec


def local[Function: Callable[..., Any]](function: Function) -> Function:
    """Let a function of pytrees run on a mesh, and inside `shard_map`.

    There a loop's carry must vary over the same devices before and after a trip, which one that
    starts from a constant does not. So the function is traced as if on one device.
    """

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, named))
        types = [jax.typeof(leaf) for leaf in leaves]
        if not (axes := frozenset().union(*map(_varying, leaves))):
            meshes = (t.sharding.mesh for t in types if not t.sharding.mesh.empty)
            # Constants are made on the current mesh, which a caller need not have set.
            if (mesh := next(meshes, None)) and jax.sharding.get_abstract_mesh().empty:
                with jax.sharding.use_abstract_mesh(mesh):
                    return function(*args, **named)
            return function(*args, **named)
        blank = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
        whole = jax.jit(lambda inputs: function(*inputs[0], **inputs[1]))
        traced, shapes = jax.make_jaxpr(whole, return_shape=True)(jax.tree.unflatten(tree, blank))

        def spread(leaves: list[Any]) -> list[Any]:
            return [lax.pcast(leaf, tuple(axes - _varying(leaf)), to="varying") for leaf in leaves]

        results = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *spread(leaves))
        return jax.tree.unflatten(jax.tree.structure(shapes), spread(results))

    return cast(Function, call)


def _varying(leaf: Any) -> frozenset[str]:
    return jax.typeof(leaf).manual_axis_type.varying


def by_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose `vmap` over a sharded axis gives each device the seeds that it holds."""
    call = jax.custom_batching.custom_vmap(function)

    @call.def_vmap
    def batch(seeds: int, batched: Any, *args: Any) -> Any:
        mapped = by_device(jax.vmap(function, tuple(jax.tree.map({True: 0}.get, batched))))
        leaves = zip(jax.tree.leaves(args), jax.tree.leaves(batched), strict=True)
        shardings = [jax.typeof(leaf).sharding for leaf, has_seeds in leaves if has_seeds]
        if split := next((s for s in shardings if s.spec and s.spec[0]), None):
            own = PartitionSpec(split.spec[0])
            specs = tuple(jax.tree.map({True: own, False: PartitionSpec()}.get, batched))
            args = jax.reshard(args, jax.tree.map(lambda spec: split.update(spec=spec), specs))
            mapped = jax.shard_map(
                mapped, mesh=split.mesh, in_specs=specs, out_specs=own, check_vma=False
            )
        results = mapped(*args)
        return results, jax.tree.map(lambda _: True, results)

    return call
