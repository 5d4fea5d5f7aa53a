"""Acting and learning in states that no plan has seen, on a task with sources.

A transition there is restated as one of a tiny listed task, so that estimators need no change.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from ucljax.agents.protocol import Agent, Transitions
from ucljax.core.arrays import Scalar, greatest, larger, stored, take
from ucljax.mdp.features import on_sites
from ucljax.mdp.task import Coordinates, Task
from ucljax.planning.iteration import greedy


class Outlook(NamedTuple):
    """What an agent keeps of its last plan, to evaluate V_t = max_a Q − `shift` anywhere."""

    model: Any  # what Q came from
    shift: Scalar  # the last sweep's mean change in m
    points: Float[Array, " 2*J+2"]  # m ∓ V's standard deviation by source, then V's extremes


def outlook_of(task: Task, plan: Any, model: Any) -> Outlook | None:
    """That of a finished plan; None where states are listed."""
    if task.sources is None:
        return None
    value = stored(greatest(plan.q))
    means = task.integrated(value)
    shift = jnp.mean(means - plan.value)
    spread = jnp.sqrt(larger(task.integrated(value**2) - means**2, 0))
    extremes = jnp.stack([value.min(), value.max()]) - shift
    points = jnp.concatenate([plan.value - spread, plan.value + spread, extremes])
    return Outlook(model, shift, points)


def _q_at(agent: Agent[Any], state: Any, task: Task, s: Any) -> Float[Array, "A 1"]:
    assert task.sources is not None
    return agent.q_on(state, on_sites(task, task.sources.site(s)))


def act(agent: Agent[Any], state: Any, task: Task, s: Any) -> Integer[Array, ""]:
    """The action that maximises Q in any state."""
    return greedy(stored(_q_at(agent, state, task, s)), state.priority)[0]


def restated(
    agent: Agent[Any], state: Any, task: Task, seen: Transitions
) -> tuple[Task, Array, Transitions]:
    """One transition as a listed task, a V on that, and a transition there.

    Its successors are the outlook's points, which give V and V² their means under each source and V
    its range. One more state stands for both ends of the transition.
    """
    site = jax.tree.map(lambda rows: rows[0], seen.states)
    reached = jax.tree.map(lambda rows: rows[0, 0], seen.next_states)
    here, (_, shift, points) = on_sites(task, site), state.outlook

    def halved(table: Array) -> Array:
        half = take(table, seen.actions[0], axis=table.ndim - 1)[..., None] / 2
        return stored(jnp.concatenate([half, half, jnp.zeros((2, *half.shape[1:]), half.dtype)]))

    def at_points(coordinates: Coordinates) -> Coordinates:
        return Coordinates(halved(coordinates.base), halved(coordinates.features), *coordinates[2:])

    listed = here._replace(
        rewards=jnp.broadcast_to(here.rewards, (len(points) + 1, here.rewards.size)),
        raw=at_points(here.raw),
        centred=at_points(here.centred),
        successors=jnp.arange(len(points), dtype=jnp.int32)[:, None],
    )
    target = jnp.clip(_q_at(agent, state, task, reached).max() - shift, points[-2], points[-1])
    row = Transitions.single(len(points), seen.actions[0], len(points))
    return listed, stored(jnp.append(points, target)), row._replace(counts=seen.counts)


def as_listed(
    method: Callable[[Any, Task, Transitions], Any],
    agent: Agent[Any],
    state: Any,
    task: Task,
    seen: Transitions,
) -> Any:
    """`method` of the `restated` transition, with that V in the state's plan."""
    listed, value, row = restated(agent, state, task, seen)
    return method(state._replace(plan=state.plan._replace(value=value)), listed, row)
