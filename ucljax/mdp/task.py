"""What an agent may know: everything about a linear kernel MDP but θ*.

Axes: S states, A actions, P = A·S pairs (pair = action·S + state), K successors of a pair,
n features in a block, B blocks (1, or P where each pair has its own part of θ).
#P is P, or 1 where all pairs share the entry.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, Shaped

from ucljax.core.arrays import contract, greatest, least, stored, take
from ucljax.mdp.sources import Sources


class Coordinates(NamedTuple):
    """A way to write the kernel as P = base + ⟨features, z⟩, where θ = offset + basis·z."""

    base: Float[Array, "K #P"]
    features: Float[Array, "K n #P"]
    basis: Float[Array, "d n"]
    norm_bound: Float[Array, ""]
    offset: Float[Array, "d #B"]


class Units(NamedTuple):
    """The user's reward is `scale`·r + `shift`, for the r in [0, 1] that agents see."""

    scale: Float[Array, ""]
    shift: Float[Array, ""]
    span: Float[Array, ""]  # the range of the user's rewards, which the default ε follow
    features: Float[Array, " d"]  # what each of the user's features was divided by


class Task(NamedTuple):
    """Rewards, features and discount. Fields that are None make the common case free."""

    rewards: Float[Array, "S A"]
    units: Units
    gamma: Float[Array, ""]
    raw: Coordinates  # φ and θ as given
    centred: Coordinates  # ψ and z: only the directions that keep row sums at one
    dimension: Integer[Array, ""]  # d before padding
    actions: Integer[Array, ""]  # the actions from here on are padding
    blocks: Integer[Array, " B"]  # 0…B−1; its length says how θ is split
    support: Bool[Array, "K P"] | None = None  # None: every successor
    successors: Integer[Array, "K P"] | None = None  # None: successor k is state k
    available: Bool[Array, "S A"] | None = None  # None: every action, in every state
    restart: Float[Array, " S"] | None = None  # successor S stands for a draw from this known law
    sources: Sources | None = None  # the states are particles, and the successors their sources

    @property
    def states(self) -> int:
        """S."""
        return self.rewards.shape[-2]

    @property
    def listed_states(self) -> Integer[Array, " S"]:
        """0…S−1."""
        return jnp.arange(self.states, dtype=jnp.int32)

    @property
    def dtype(self) -> jnp.dtype:
        """The floating-point type that every kernel follows."""
        return self.rewards.dtype

    @property
    def horizon(self) -> Float[Array, ""]:
        """H = 1/(1−γ)."""
        return 1 / (1 - self.gamma)

    @property
    def allowed(self) -> Bool[Array, "#S A"]:
        """Which actions can be played: those that are available, and no padding."""
        real = jnp.arange(self.rewards.shape[-1], dtype=self.actions.dtype)[None] < self.actions
        return real if self.available is None else real & self.available

    def in_user_units(self, value: Float[Array, " S"]) -> Float[Array, " S"]:
        """A discounted value of the agent's rewards, as one of the user's."""
        return self.units.scale * value + self.units.shift * self.horizon

    @property
    def value_size(self) -> int:
        """The length of a planner's V, which has an entry for each state or each source."""
        return self.raw.base.shape[-2] if self.successors is None else self.states

    def integrated(self, value: Float[Array, " S"]) -> Float[Array, " S_or_J"]:
        """V as planners keep it: as it is, or its mean m_j under each source."""
        if self.sources is None:
            return value
        return stored(jnp.sum(self.sources.weights * value[None], axis=1))

    def pair(self, state: ArrayLike, action: ArrayLike) -> Integer[Array, "..."]:
        """The index of (s, a) on the pair axis."""
        return jnp.asarray(action, jnp.int32) * self.states + jnp.asarray(state, jnp.int32)

    def block(self, pair: Integer[Array, ""]) -> Integer[Array, ""]:
        """The block of θ that a pair's features belong to."""
        return pair if len(self.blocks) > 1 else jnp.zeros_like(pair)

    def by_action(self, per_pair: Shaped[Array, " P"]) -> Shaped[Array, "A S"]:
        """The pair axis, split."""
        return per_pair.reshape(-1, self.states)

    def at_successors(self, value: Float[Array, " S"]) -> Float[Array, "K #P"]:
        """V at each successor of each pair."""
        if self.successors is None:
            return value[:, None]
        reached = self.with_restart(value).at[self.successors]
        return stored(reached.get(mode="promise_in_bounds", wrap_negative_indices=False))

    def with_restart(self, value: Float[Array, " S"]) -> Float[Array, " S_or_one_more"]:
        """V at everything that `successors` can name."""
        if self.restart is None:
            return value
        return stored(jnp.append(value, contract(self.restart, value)))

    def successors_of(self, pair: Integer[Array, ""]) -> Integer[Array, " K"]:
        """The state that each successor of one pair is."""
        return self.listed_states if self.successors is None else take(self.successors, pair, 1)

    def leads_to(
        self, pair: Integer[Array, ""], states: Integer[Array, " M"]
    ) -> Bool[Array, "K M"]:
        """Whether each successor of one pair can be each of `states`."""
        listed = self.successors_of(pair)[:, None]
        matches = listed == states.astype(listed.dtype)[None]
        if self.restart is None:
            return matches
        return matches | ((listed == self.states) & (self.restart[states] > 0)[None])

    def support_max(self, values: Float[Array, "K #P"]) -> Float[Array, " #P"]:
        """The greatest of `values` over each pair's support."""
        return greatest(self._on_support(values, -jnp.inf))

    def support_min(self, values: Float[Array, "K #P"]) -> Float[Array, " #P"]:
        """The least of `values` over each pair's support."""
        return least(self._on_support(values, jnp.inf))

    def _on_support(self, values: Array, elsewhere: float) -> Array:
        return values if self.support is None else jnp.where(self.support, values, elsewhere)
