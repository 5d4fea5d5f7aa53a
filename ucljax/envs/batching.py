"""Padding, so that models of different sizes share one batch and one compiled program."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ucljax.mdp.model import MDP
from ucljax.mdp.task import Coordinates


def _grow(array: Array, *shape: int, fill: int = 0) -> Array:
    added = [(0, new - old) for old, new in zip(array.shape, shape, strict=True)]
    return jnp.pad(array, added, constant_values=fill)


def pad(mdp: MDP, d: int, free: int, actions: int) -> MDP:
    """The same model with `d` features, `free` centred ones and `actions` actions.

    Added features are zero and added actions are never played, so no result changes.
    """
    task = mdp.task
    width, pairs = len(task.raw.base), actions * task.states
    blocks = pairs if len(task.blocks) > 1 else 1

    def padded(coordinates: Coordinates, size: int) -> Coordinates:
        columns = pairs if coordinates.base.shape[1] == task.rewards.size else 1
        return coordinates._replace(
            base=_grow(coordinates.base, width, columns),
            features=_grow(coordinates.features, width, size, columns),
            basis=_grow(coordinates.basis, d, size),
            offset=_grow(coordinates.offset, d, blocks if coordinates.offset.shape[1] > 1 else 1),
        )

    def repeated(table: Array | None) -> Array | None:
        if table is None:
            return None
        return jnp.pad(table, [(0, 0), (0, pairs - table.shape[1])], mode="edge")

    task = task._replace(
        rewards=_grow(task.rewards, task.states, actions),
        units=task.units._replace(features=_grow(task.units.features, d, fill=1)),
        raw=padded(task.raw, d),
        centred=padded(task.centred, free),
        blocks=jnp.arange(blocks, dtype=jnp.int32),
        support=repeated(task.support),
        successors=repeated(task.successors),
        available=None if task.available is None else _grow(task.available, task.states, actions),
    )
    truth = None if mdp.truth is None else _grow(mdp.truth, width, pairs)
    return mdp._replace(task=task, theta=_grow(mdp.theta, d, blocks), truth=truth)


def stack(mdps: Sequence[MDP]) -> MDP:
    """One batch for `vmap`, from models that may differ in d and in their actions.

    >>> from ucljax.envs import hard
    >>> stack([hard(jax.random.key(0), d) for d in (2, 3)]).task.actions.tolist()
    [2, 4]
    """
    if not mdps:
        raise ValueError("stack needs at least one model")
    tasks = [mdp.task for mdp in mdps]
    if any(task.sources is not None for task in tasks):
        if len({str(jax.tree.map(jnp.shape, mdp)) for mdp in mdps}) > 1:
            raise ValueError(
                "models from samplers can differ only in the values of arrays: hold each number "
                "that varies between them in an array of one or more axes"
            )
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *mdps)
    must_agree: dict[str, set[object]] = {
        "the number of states": {task.states for task in tasks},
        "dtype": {task.dtype.name for task in tasks},
        "the number of successors": {len(task.raw.base) for task in tasks},
        "being sparse": {task.successors is not None for task in tasks},
        "having restarts": {task.restart is not None for task in tasks},
        "having blocks": {len(task.blocks) > 1 for task in tasks},
    }
    for name, values in must_agree.items():
        if len(values) > 1:
            raise ValueError(f"stacked models must agree in {name}, got {sorted(map(str, values))}")

    if any(task.support is not None for task in tasks):
        mdps = [_explicit(m, "support", len(m.task.raw.base), m.task.rewards.size) for m in mdps]
    if any(task.available is not None for task in tasks):
        mdps = [_explicit(mdp, "available", *mdp.task.rewards.shape) for mdp in mdps]
    if any(mdp.truth is not None for mdp in mdps):
        mdps = [mdp._replace(truth=mdp.kernel) for mdp in mdps]
    d, free = map(max, zip(*(task.centred.basis.shape for task in tasks), strict=True))
    actions = max(task.rewards.shape[1] for task in tasks)
    padded = [pad(mdp, d, free, actions) for mdp in mdps]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *padded)


def _explicit(mdp: MDP, mask: str, *shape: int) -> MDP:
    """The same model, with a mask that was None written out."""
    written: Any = {mask: jnp.ones(shape, bool)} if getattr(mdp.task, mask) is None else {}
    return mdp._replace(task=mdp.task._replace(**written))
