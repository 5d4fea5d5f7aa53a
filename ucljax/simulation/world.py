"""The true model as a run meets it: next states, and what a policy loses. No agent sees it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Integer

from ucljax.core.arrays import take
from ucljax.core.streams import Stream, uniform
from ucljax.mdp.values import Solution, follow
from ucljax.simulation.chains import cell, pick


class World(NamedTuple):
    """A solved model, and the random numbers of one trajectory in it."""

    solution: Solution
    sums: Float[Array, "S A K"]  # cumulative transition probabilities
    stream: Stream

    def step(self, round_: Array, state: Array, action: Array) -> Integer[Array, ""]:
        """The state that an action leads to in this round."""
        draw = uniform(self.stream, round_, self.sums.dtype)
        reached = pick(take(take(self.sums, state), action), draw)
        successors = self.solution.dynamics.successors
        return reached if successors is None else cell(successors, state, action, reached)

    def reachable(self, policy: Integer[Array, " S"], state: Array) -> Bool[Array, " S"]:
        """The states that a policy can lead to from `state`, however unlikely."""
        dynamics = self.solution.dynamics
        moves = follow(dynamics.probabilities, policy) > 0
        successors = None if dynamics.successors is None else follow(dynamics.successors, policy)

        def spread(search: tuple[Array, Array]) -> tuple[Array, Array]:
            known, taken = search[0], moves & search[0][:, None]
            more = (
                known | taken.any(axis=0) if successors is None else known.at[successors].max(taken)
            )
            return more, jnp.any(more != known)

        first = jnp.arange(len(policy), dtype=state.dtype) == state
        return lax.while_loop(lambda search: search[1], spread, (first, jnp.array(True)))[0]
