"""The world of a model whose states cannot be listed. It integrates on particles of its own."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Integer

from ucljax.agents.protocol import Agent
from ucljax.core.arrays import Scalar, contract, greatest, larger, stored, take, total
from ucljax.core.loops import seldom
from ucljax.core.precision import precision_of
from ucljax.core.streams import Stream, substream, uniform
from ucljax.mdp.features import on_sites
from ucljax.mdp.model import MDP, rows_of
from ucljax.mdp.sources import Site, Sources
from ucljax.mdp.task import Task
from ucljax.mdp.values import Dynamics, discounted_sum
from ucljax.planning.iteration import greedy
from ucljax.simulation.chains import pick

_STANDARD_ERRORS = 2
_MOST_IMPROVEMENTS = 200


class Optimum(NamedTuple):
    """V*, as its mean m* under each source."""

    value: Float[Array, " J"]
    error: Scalar  # that its particles leave in an action gap
    smallest_gap: Scalar  # NaN, as no state is the closest call


class Gaps(NamedTuple):
    """A policy's gap in s is A(s,π(s)) + γ·⟨w(s,π(s)), `by_source`⟩."""

    by_source: Float[Array, " J"]  # (I − γM)⁻¹·ā
    worst: Scalar  # on the particles
    error: Scalar  # that they leave in it


class Panel(NamedTuple):
    """Particles, with their true w."""

    view: Task
    weights: Float[Array, "J S"]
    mixing: Float[Array, "J A S"]

    def chosen(self, table: Float[Array, "*J A S"], policy: Integer[Array, " S"]) -> Array:
        """A table at each particle's action."""
        taken = jnp.arange(table.shape[-2], dtype=policy.dtype)[:, None] == policy[None]
        return stored(
            total(jnp.moveaxis(jnp.where(jnp.broadcast_to(taken, table.shape), table, 0), -2, 0))
        )

    def summed(self, mixing: Float[Array, "J S"], rewards: Float[Array, " S"]) -> Array:
        """The discounted sum of `rewards` from each source, where particles move by `mixing`."""
        means = jnp.sum(self.weights[:, None] * jnp.vstack([rewards[None], mixing])[None], axis=2)
        chain = Dynamics(means[:, None, 1:], None, self.view.gamma)
        return discounted_sum(chain, jnp.zeros(len(means), jnp.int32), means[:, :1])

    def error(self, values: Float[Array, " S"]) -> Scalar:
        """A bound on the error of each source's mean of `values`, from its standard error."""
        deviations = values[None] - jnp.sum(self.weights * values[None], axis=1, keepdims=True)
        return _STANDARD_ERRORS * jnp.sqrt(jnp.sum((self.weights * deviations) ** 2, axis=1).max())


def fine_particles(each: int) -> int:
    """How many of each source's particles m* is solved on, if the agent has `each`."""
    return max(4 * each, 8192)


def _mixing(view: Task, theta: Array) -> Float[Array, "J A S"]:
    rows = stored(larger(0, rows_of(view, theta)))
    return stored(rows / total(rows)[None]).reshape(len(rows), -1, view.states)


def _q(view: Task, mixing: Array, value: Float[Array, " J"]) -> Float[Array, "A S"]:
    return view.rewards.T + view.gamma * contract(mixing, value[:, None, None])


def _action_gaps(view: Task, mixing: Array, best: Float[Array, " J"]) -> Float[Array, "A S"]:
    q = stored(_q(view, mixing, best - best.min()))
    gaps = greatest(q)[None] - q
    return jnp.where(gaps <= precision_of(view.dtype).negligible, 0, gaps)


def _optimum(panel: Panel, exact: bool) -> Optimum:
    """By policy iteration, whose values only rise."""
    view = panel.view

    def improve(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        policy = jnp.argmax(_q(view, panel.mixing, search[0]), axis=0)
        value = panel.summed(*(panel.chosen(t, policy) for t in (panel.mixing, view.rewards.T)))
        rose = (value - search[0]).max() > precision_of(view.dtype).negligible * view.horizon
        return value, rose, search[2] + 1

    first = jnp.full(len(panel.weights), -1, view.dtype), jnp.array(True), jnp.int32(0)
    value, rising, _ = lax.while_loop(lambda s: s[1] & (s[2] < _MOST_IMPROVEMENTS), improve, first)
    error = panel.error(_q(view, panel.mixing, value).max(axis=0)) * (0 if exact else view.gamma)
    return Optimum(jnp.where(rising, jnp.nan, value), error, jnp.nan * error)


class Referee(NamedTuple):
    """A `World` whose state is a `Site`, and whose `policy` is the action in that one state."""

    solution: Optimum
    panel: Any  # a `Panel` for policies, as large as the agent's
    task: Task  # without its particles
    theta: Float[Array, "d 1"]
    stream: Stream

    @classmethod
    def of(cls, mdp: MDP, stream: Stream) -> "Referee":
        """Draw the particles, and solve the model on them."""
        task, sources = mdp.task, mdp.task.sources
        assert sources is not None
        own, each = substream(stream, -1), task.states // len(sources.weights)

        def panel_of(view: Task, weights: Array) -> Panel:
            return Panel(view, weights, _mixing(view, mdp.theta))

        if sources.exact:
            fine = panel = panel_of(task._replace(sources=None), sources.weights)
        else:
            sites, weights = sources.particles(own, finer := fine_particles(each))
            few = Site(None, sites.features[: task.states], sites.rewards[: task.states])
            fine = panel_of(on_sites(task, sites), weights)
            panel = panel_of(on_sites(task, few), weights[:, : task.states] * (finer / each))
        lean = Sources(sources.draw, sources.describe, sources.weights[:, :1], sources.exact)
        lean_task = on_sites(task, sources.drawn(own, jnp.int32(0)))._replace(sources=lean)
        return cls(_optimum(fine, sources.exact), panel, lean_task, mdp.theta, stream)

    @property
    def sources(self) -> Any:
        """The task's."""
        return self.task.sources

    def outset(self, stream: Stream, first: Array) -> tuple[Site, Array, Gaps]:
        zeros = jnp.zeros_like(self.solution.value)
        return self.sources.drawn(stream, first), jnp.int32(0), Gaps(zeros, zeros[0], zeros[0])

    def gaps_of(self, policy: Integer[Array, " S"]) -> Gaps:
        """Those of a policy, given its actions on the panel."""
        panel, gamma = self.panel, self.task.gamma
        mixing = panel.chosen(panel.mixing, policy)
        lost = panel.chosen(_action_gaps(panel.view, panel.mixing, self.solution.value), policy)
        by_source = panel.summed(mixing, lost)
        gaps = stored(lost + gamma * contract(mixing, by_source[:, None]))
        # Each step's error is that of a mean over sources, which are drawn independently.
        steps = 0 if self.sources.exact else gamma / (1 - gamma) / len(by_source) ** 0.5
        return Gaps(by_source, gaps.max(), steps * panel.error(gaps))

    def judged(self, agent: Agent, task: Task, progress: Any, replanned: Any, wanted: Array) -> Any:
        state = progress.agent_state

        def anew(_: Any) -> tuple[Array, Gaps]:
            policy = greedy(stored(agent.q_on(state, self.panel.view)), state.priority)
            return self.onward(agent, task, progress), self.gaps_of(stored(policy))

        return seldom(wanted & replanned, anew, (progress.policy, progress.gaps), crowd=1)

    def onward(self, agent: Agent, task: Task, progress: Any) -> Array:
        return agent.act(progress.agent_state, self.task, progress.state).astype(jnp.int32)

    def action(self, progress: Any) -> Integer[Array, ""]:
        return progress.policy

    def gap(self, progress: Any) -> Scalar:
        view = on_sites(self.task, progress.state)
        mixing = _mixing(view, self.theta)
        ahead = view.gamma * contract(mixing, progress.gaps.by_source[:, None, None])
        return take(_action_gaps(view, mixing, self.solution.value) + ahead, progress.policy)[0]

    def left_to_learn(
        self, mdp: MDP, progress: Any, excess: Float[Array, " J"]
    ) -> tuple[Array, Array]:
        return excess.max(), progress.gaps.worst

    def integration_error(self, progress: Any) -> Scalar:
        """Two standard errors of the last policy's gaps."""
        return jnp.sqrt(self.solution.error**2 + progress.gaps.error**2)

    def step(self, round_: Array, state: Site, action: Array) -> Site:
        own = substream(self.stream, round_)
        mixing = take(_mixing(on_sites(self.task, state), self.theta), action, axis=1)
        # Cumulative sums, without the last one, which may round to below 1.
        sums = contract(jnp.tri(len(mixing) - 1, len(mixing), dtype=mixing.dtype).T, mixing)
        source = pick(sums, uniform(own, 0, mixing.dtype))
        return self.sources.drawn(substream(own, 1), source)
