"""The features as an operator V → (k, x), such that P·V = k + ⟨x, z⟩.

Planners and estimators get their regressors from this alone. It is the place for another way to
integrate V, such as over particles.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ucljax.core.arrays import Count, contract, greatest, least, stored, take
from ucljax.core.forms import in_lockstep
from ucljax.core.loops import when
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

    def at_pair(self, task: Task, value: Float[Array, " S"], pair: Count) -> Regressors:
        """k and x of one pair."""
        base, features, *_ = self.coordinates(task)
        reached = _reached(task, value, pair)
        known = contract(take(base, pair, axis=1), reached)
        return known, contract(take(features, pair, axis=2), reached[:, None])

    def span(self, task: Task, value: Float[Array, " S"], pair: Count) -> Float[Array, ""]:
        """max V − min V over the successors that one pair can have."""
        reached = _reached(task, value, pair)
        possible = True if task.support is None else take(task.support, pair, axis=1)
        high = greatest(jnp.where(possible, reached, -jnp.inf))
        return high - least(jnp.where(possible, reached, jnp.inf))

    def at_all_pairs(self, task: Task, reached: Float[Array, "K #P"]) -> Regressors:
        """k and x of every pair, given V at each successor."""
        base, features, *_ = self.coordinates(task)
        return stored(contract(base, reached)), stored(contract(features, reached[:, None]))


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
        zeros = jnp.zeros(task.states, task.dtype)
        return cls(features, zeros, features.at_all_pairs(task, task.at_successors(zeros)))

    def at_all_pairs(self, task: Task, value: Array, reached: Array) -> tuple[Regressors, "Memo"]:
        """k and x under `value`, which is `reached` at each successor, and the next memo."""

        def renew(_: Memo) -> Memo:
            return Memo(self.features, value, self.features.at_all_pairs(task, reached))

        if in_lockstep():  # some seed always has a new V
            return renew(self).regressors, self
        memo = when(jnp.any(value != self.value), renew, self)
        return memo.regressors, memo
