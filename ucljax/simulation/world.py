"""The true model as a run meets it: next states, and what a policy loses. No agent sees it."""

from typing import NamedTuple

from jaxtyping import Array, Float, Integer

from ucljax.core.arrays import take
from ucljax.core.streams import Stream, uniform
from ucljax.mdp.values import Solution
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
