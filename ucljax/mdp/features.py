"""The features as an operator V → (k, x), such that P·V = k + ⟨x, z⟩.

Planners and estimators get their regressors from this alone.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ucljax.core.arrays import Count, contract, greatest, stored, take
from ucljax.core.checks import check_shapes
from ucljax.core.forms import in_lockstep
from ucljax.core.loops import when
from ucljax.mdp.model import dense_table, rows_of
from ucljax.mdp.sources import Site
from ucljax.mdp.task import Coordinates, Task

Regressors = tuple[Float[Array, " *P"], Float[Array, "n *P"]]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Features:
    """Sums over listed successors, dense or sparse. Whether they are centred is decided here."""

    centred: bool

    def coordinates(self, task: Task) -> Coordinates:
        """The centred features, or the raw ones."""
        return task.centred if self.centred else task.raw

    def parameter(self, task: Task, z: Float[Array, "n B"]) -> Float[Array, "..."]:
        """θ = θ₀ + N·z in the user's coordinates: [d], or [S,A,S] where each pair has a block."""
        coordinates = self.coordinates(task)
        theta = coordinates.offset + contract(coordinates.basis.T[:, :, None], z[:, None])
        if len(task.blocks) > 1:
            return dense_table(task, rows_of(task, theta))
        return theta[:, 0] / task.units.features

    def at_pair(self, task: Task, value: Float[Array, " S"], pair: Count) -> Regressors:
        """k and x of one pair."""
        base, features, *_ = self.coordinates(task)
        reached = _reached(task, value, pair)
        known = contract(take(base, pair, axis=1), reached)
        return known, contract(take(features, pair, axis=2), reached[:, None])

    def span(self, task: Task, value: Float[Array, " S"], pair: Count) -> Float[Array, ""]:
        """max V − min V over the successors that one pair can have."""
        possible = True if task.support is None else take(task.support, pair, axis=1)

        def highest(value: Array) -> Array:
            if task.restart is not None:  # a restart ends in one of its states, not at their mean
                value = jnp.append(value, greatest(jnp.where(task.restart > 0, value, -jnp.inf)))
            reached = value if task.successors is None else value[task.successors_of(pair)]
            return greatest(jnp.where(possible, reached, -jnp.inf))

        return highest(value) + highest(-value)

    def at_all_pairs(self, task: Task, reached: Float[Array, "K #P"]) -> Regressors:
        """k and x of every pair, given V at each successor."""
        base, features, *_ = self.coordinates(task)
        return stored(contract(base, reached)), stored(contract(features, reached[:, None]))


def with_features(task: Task, features: Float[ArrayLike, "S A K d"]) -> Task:
    """The task with other features φ, which may be traced, as when they are being learnt.

    They must keep the old ones' shape, support and row sums Σ_s' φ(s'|s,a), so that the centring
    P = φθ₀ + ⟨φN, z⟩ still holds with the same θ₀ and N. Their values are trusted.

    >>> import numpy as np, ucljax
    >>> task = ucljax.task(np.full((2, 1, 2, 1), 0.5), rewards=np.array([[0.0], [1.0]]))
    >>> def value(logits):
    ...     moved = ucljax.with_features(task, jax.nn.softmax(logits, axis=2))
    ...     return ucljax.optimal_value(ucljax.model(moved, [1.0]))[0]
    >>> print(f"{jax.grad(value)(jnp.zeros((2, 1, 2, 1)))[0, 0, 1, 0]:.2f}")
    1.24
    """
    if len(task.blocks) > 1:
        raise ValueError("the features of a tabular task are one-hot, and cannot be replaced")
    features, shape = jnp.asarray(features, task.dtype), task.raw.features.shape[:2]
    check_shapes("this task", features=(features, (*task.rewards.shape, *shape)))
    return _featuring(task, features)


def on_sites(task: Task, sites: Site) -> Task:
    """A task with sources, as seen from other states: one, or a batch."""
    rewards = sites.rewards.reshape(-1, sites.rewards.shape[-1])
    features = sites.features.reshape(-1, *sites.features.shape[-3:])
    raw = task.raw._replace(base=jnp.zeros((features.shape[2], 1), task.dtype))
    return _featuring(task._replace(rewards=rewards, raw=raw, sources=None), features)


def _featuring(task: Task, features: Float[Array, "S A K d"]) -> Task:
    raw = features.transpose(2, 3, 1, 0).reshape(*features.shape[2:], -1)
    raw = stored(raw / task.units.features[None, :, None])
    by_feature, centred = jnp.swapaxes(raw, 0, 1), task.centred
    centred = centred._replace(
        base=contract(by_feature, centred.offset[:, None]),
        features=contract(by_feature[:, :, None], centred.basis[:, None, :, None]),
    )
    return task._replace(raw=task.raw._replace(features=raw), centred=centred)


def _reached(task: Task, value: Float[Array, " S"], pair: Count) -> Float[Array, " K"]:
    return value if task.successors is None else task.with_restart(value)[task.successors_of(pair)]


class Memo(NamedTuple):
    """`Features.at_all_pairs` and its last answer, as a plan begins on the last one's V."""

    features: Features
    value: Float[Array, " S"]
    regressors: Regressors

    @classmethod
    def blank(cls, features: Features, task: Task) -> "Memo":
        """The memo of V = 0."""
        zeros = jnp.zeros(task.value_size, task.dtype)
        return cls(features, zeros, features.at_all_pairs(task, task.at_successors(zeros)))

    def at_all_pairs(self, task: Task, value: Array, reached: Array) -> tuple[Regressors, "Memo"]:
        """k and x under `value`, which is `reached` at each successor, and the next memo."""

        def renew(_: Memo) -> Memo:
            return Memo(self.features, value, self.features.at_all_pairs(task, reached))

        if in_lockstep():  # some seed always has a new V
            return renew(self).regressors, self
        memo = when(jnp.any(value != self.value), renew, self)
        return memo.regressors, memo
