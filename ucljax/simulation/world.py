"""The true model as a run meets it: next states, and what a policy loses. No agent sees it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Integer

from ucljax.agents.protocol import Agent
from ucljax.core.arrays import take
from ucljax.core.loops import seldom, when
from ucljax.core.streams import Stream, uniform
from ucljax.mdp.model import MDP
from ucljax.mdp.task import Task
from ucljax.mdp.values import ELIMINATION_STATES, Solution, follow, policy_gaps, solve
from ucljax.simulation.chains import cell, cumulative, pick


class World(NamedTuple):
    """A solved model, and the random numbers of one trajectory in it.

    A run keeps a `policy` and its `gaps`, which only its world reads. Here they are tables.
    """

    solution: Solution
    sums: Float[Array, "S A K"]  # cumulative transition probabilities
    stream: Stream

    @classmethod
    def of(cls, mdp: MDP, stream: Stream) -> "World":
        """Solve a model."""
        solution = solve(mdp)
        return cls(solution, cumulative(solution.dynamics.probabilities), stream)

    def outset(self, stream: Stream, first: Array) -> tuple[Array, Array, Array]:
        """The state, the policy and the gaps before round one, given the draw from `mdp.start`."""
        value = self.solution.value
        return first, jnp.full(len(value), -1, jnp.int32), jnp.zeros_like(value)

    def judged(self, agent: Agent, task: Task, progress: Any, replanned: Any, wanted: Array) -> Any:
        """The agent's policy and, if they are `wanted`, its gaps."""
        policy = agent.policy(progress.agent_state, task).astype(jnp.int32)
        changed = jnp.any(policy != progress.policy) & wanted
        branch = when if task.states <= ELIMINATION_STATES else seldom
        return policy, branch(changed, lambda _: policy_gaps(self.solution, policy), progress.gaps)

    def onward(self, agent: Agent, task: Task, progress: Any) -> Array:
        """The same policy, once the run has moved to another state."""
        return progress.policy

    def action(self, progress: Any) -> Integer[Array, ""]:
        """The policy's action in the run's state."""
        return take(progress.policy, progress.state)

    def gap(self, progress: Any) -> Float[Array, ""]:
        """The policy's gap there."""
        return take(progress.gaps, progress.state)

    def left_to_learn(self, mdp: MDP, progress: Any, excess: Array) -> tuple[Array, Array]:
        """The greatest `excess` and the greatest gap, over the states within the policy's reach.

        A table without known support also plans on moves to states that nothing leads to. Their
        values are never learnt, and bring back bad actions, so their `excess` counts too.
        """
        task, (probabilities, successors, _) = mdp.task, self.solution.dynamics
        policy = jnp.maximum(progress.policy, 0)
        counted = reachable = _reachable(
            task.listed_states == progress.state.astype(jnp.int32),
            follow(probabilities, policy) > 0,
            None if successors is None else follow(successors, policy),
        )
        if len(task.blocks) > 1 and task.successors is None:
            moves = jnp.any((probabilities > 0) & task.allowed[:, :, None], axis=1)
            counted |= ~_reachable(mdp.start > 0, moves, None)
        return jnp.where(counted, excess, 0).max(), jnp.where(reachable, progress.gaps, 0).max()

    def integration_error(self, progress: Any) -> None:
        """There is none."""

    def step(self, round_: Array, state: Array, action: Array) -> Integer[Array, ""]:
        """The state that an action leads to in this round."""
        draw = uniform(self.stream, round_, self.sums.dtype)
        reached = pick(take(take(self.sums, state), action), draw)
        successors = self.solution.dynamics.successors
        return reached if successors is None else cell(successors, state, action, reached)


def _reachable(
    first: Bool[Array, " S"], moves: Bool[Array, "S K"], successors: Integer[Array, "S K"] | None
) -> Bool[Array, " S"]:
    """The states that some `moves` lead to from the `first` ones, however unlikely."""

    def spread(search: tuple[Array, Array]) -> tuple[Array, Array]:
        known, taken = search[0], moves & search[0][:, None]
        more = known | taken.any(axis=0) if successors is None else known.at[successors].max(taken)
        return more, jnp.any(more != known)

    return lax.while_loop(lambda search: search[1], spread, (first, jnp.array(True)))[0]
