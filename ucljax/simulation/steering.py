"""What a probe asks of the loop: where to stop, how short to keep epochs, and what to add up."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ucljax.core.arrays import Count, Scalar


class Loss(NamedTuple):
    """Sums over the rounds of a fork, with G_k the policy gap in its round k."""

    first: Scalar  # G_0
    total: Scalar  # G_0(s_0) + Σ γ^k·(G_k − G_(k−1))(s_k), whose mean is the theorem's gap
    discount: Scalar  # γ^k
    mistakes: Scalar  # Σ decay^k·1{G_k(s_k) > the smallest ε}, over the rounds before `end`
    weight: Scalar  # decay^k
    decay: Scalar
    end: Count

    def after(
        self, round_: Count, gap: Scalar, before: Scalar, gamma: Scalar, errs: Array
    ) -> "Loss":
        """The sums with one more round, in whose state the last policy had the gap `before`."""
        opening = self.discount == 1
        return self._replace(
            first=jnp.where(opening, gap, self.first),
            total=self.total + self.discount * (gap - jnp.where(opening, 0, before)),
            discount=self.discount * gamma,
            mistakes=self.mistakes + jnp.where(errs & (round_ < self.end), self.weight, 0),
            weight=self.weight * self.decay,
        )


class Steering(NamedTuple):
    """The limits of one stretch of play, and its record. With none of them, play is unchanged."""

    stop: Count  # a round. Unlike `until`, it cuts no epoch short
    goal: Count  # of mistakes at the smallest ε, at which play stops
    pause: Count  # after this round, play stops where an epoch would begin
    shortest: Count  # rounds are played singly rather than in a shorter epoch
    per_round: Scalar  # an epoch has at most 1/this rounds
    per_mistake: Scalar  # and expects at most 1/this mistakes
    landed: Count  # where the last epoch of several rounds ended
    epochs: Count
    work: Count  # theirs, in ticks
    loss: Loss

    def gains(self, gains: Float[Array, " *S"], errs: Bool[Array, " *S"], leap: Any) -> Array:
        """Gains that also keep an epoch within the limits on its rounds and mistakes."""
        return jnp.maximum(gains, leap * (self.per_round + jnp.where(errs, self.per_mistake, 0)))


def unsteered(round_: Count, zero: Scalar) -> Steering:
    """No limits and an empty record, in the types of these two."""
    never, none = jnp.full_like(round_, jnp.iinfo(round_.dtype).max), 0 * round_
    loss = Loss(zero, zero, zero + 1, zero, zero + 1, zero, never)
    return Steering(never, never, never, none, zero, zero, none, none, none, loss)
