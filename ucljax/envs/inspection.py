"""Facts about a model that a user should know before trusting a run on it."""

import warnings
from typing import Any

import jax
import numpy as np
import scipy  # its submodules load on first use
from jaxtyping import Float

from ucljax.core.streams import stream_of
from ucljax.envs.centring import effective_dimension
from ucljax.envs.inputs import INDICES, ModelNote, Names
from ucljax.envs.large import iterated
from ucljax.envs.rewards import Mask, Scaled, scaled
from ucljax.envs.tables import Table
from ucljax.envs.tabular import MAX_ENTRIES, Support, blocks_of, model_of
from ucljax.mdp.model import MDP
from ucljax.mdp.span import distance_from_span
from ucljax.mdp.values import DENSE_STATES, solve
from ucljax.simulation.referee import Referee

Values = tuple[Float[np.ndarray, " S"], float]  # V* and the smallest gap

_LISTED_PAIRS = 1000


def _available(mdp: MDP) -> Mask:
    return np.broadcast_to(mdp.task.allowed, mdp.task.rewards.shape)


def _kernel(mdp: MDP) -> scipy.sparse.csr_array:
    task, chances = mdp.task, np.asarray(mdp.kernel)
    slot, pair = np.nonzero(chances)
    target = slot if task.successors is None else np.asarray(task.successors)[slot, pair]
    shape = (chances.shape[1], task.states + 1)
    kernel = scipy.sparse.csr_array((chances[slot, pair].astype(float), (pair, target)), shape)
    restart = np.zeros(task.states) if task.restart is None else np.asarray(task.restart)
    return kernel @ scipy.sparse.vstack([scipy.sparse.eye_array(task.states), restart[None]], "csr")


def _traps(kernel: scipy.sparse.csr_array, available: Mask, start: np.ndarray) -> list[int]:
    pair, target = kernel.nonzero()
    played = available.T.ravel()[pair]
    origin, target = pair[played] % len(start), target[played]
    graph = scipy.sparse.csr_matrix((np.ones(len(origin)), (origin, target)), (len(start),) * 2)
    reachable = np.isfinite(
        scipy.sparse.csgraph.dijkstra(graph, indices=np.flatnonzero(start), min_only=True)
    )
    _, component = scipy.sparse.csgraph.connected_components(graph, connection="strong")
    leaking = component[origin][component[origin] != component[target]]
    closed = reachable & ~np.isin(component, leaking)
    whole = len(np.unique(component[reachable])) == 1
    return [] if whole else np.flatnonzero(closed).tolist()


def traps(mdp: MDP) -> list[int]:
    """The states that can be reached from the start, and that cut the agent off for good."""
    return _traps(_kernel(mdp), _available(mdp), np.asarray(mdp.start))


def trap_notice(states: list[Any]) -> str:
    """What traps mean for the counts."""
    listed = ", ".join(map(str, states[:12])) + (", ..." if len(states) > 12 else "")
    return (
        f"absorbing trap in states {listed}: a run has no resets, so an agent that gets there "
        "never returns, and may make no more mistakes however little it has learnt"
    )


def mask_notice(available: Mask, names: Names) -> str:
    """Which pairs no agent can play."""
    masked = f"{np.sum(~available):,} of {available.size:,}"
    return f"{masked} state-action pairs are unavailable: {names.pairs(~available)}"


def sizes(mdp: MDP) -> dict[str, Any]:
    """The sizes and constants that the agent is given."""
    task = mdp.task
    return {
        "states": task.states,
        "actions": int(task.actions),
        "successors": len(task.raw.base),
        "d": int(task.dimension),
        "gamma": float(task.gamma),
        "norm_bound": float(task.raw.norm_bound),
    }


def _in_user_units(found: Values, rewards: Scaled, gamma: float) -> Values:
    value = rewards.scale * np.asarray(found[0]) + rewards.shift / (1 - gamma)
    return value, rewards.scale * float(found[1])


def _exactly(mdp: MDP) -> Values:
    solution = solve(mdp)
    return np.asarray(solution.value), float(solution.smallest_gap)


def solved(table: Table, gamma: float) -> Values:
    """V* and the smallest gap of a table of any size, in the user's units."""
    pairs, states = table.kernel.shape
    with warnings.catch_warnings(action="ignore", category=ModelNote), jax.enable_x64():
        rewards = scaled(table.rewards, gamma, float, table.names)
        if states <= DENSE_STATES and states * pairs <= MAX_ENTRIES:
            return _in_user_units(_exactly(model_of(table, gamma)), rewards, gamma)
    return _in_user_units(iterated(table.kernel, rewards, gamma), rewards, gamma)


def _values_and_structure(
    kernel: scipy.sparse.csr_array, rewards: Scaled, start: np.ndarray, found: Values, names: Names
) -> dict[str, Any]:
    paid = rewards.scale * rewards.rewards[rewards.available] + rewards.shift
    masked, states = np.argwhere(~rewards.available), list(names.states[: len(start)])
    return {
        "reward_range": [float(paid.min()), float(paid.max())],
        "start_value": float(start @ found[0]),
        **({"state_names": states} if states != list(range(len(start))) else {}),
        "optimal_values": found[0].tolist(),
        "smallest_gap": found[1] if np.isfinite(found[1]) else None,
        "unavailable_pairs": len(masked),
        "unavailable": [[names.states[s], names.actions[a]] for s, a in masked[:_LISTED_PAIRS]],
        "traps": [names.states[s] for s in _traps(kernel, rewards.available, start)],
    }


def facts(mdp: MDP) -> dict[str, Any]:
    """Sizes, exact values, masked pairs and traps, in the user's reward units."""
    task, kernel, gamma = mdp.task, _kernel(mdp), float(mdp.task.gamma)
    rewards = Scaled(np.asarray(task.rewards), _available(mdp), *map(float, task.units[:3]))
    found = _exactly(mdp) if task.states <= DENSE_STATES else iterated(kernel, rewards, gamma)
    found = _in_user_units(found, rewards, gamma)
    free = int(task.dimension) - int(rewards.available.sum())  # a table's row loses one
    if len(task.blocks) == 1:
        free = effective_dimension(np.asarray(task.centred.features))
    distance = distance_from_span(mdp)
    return {
        **sizes(mdp),
        "effective_dimension": free,
        **({} if distance is None else {"distance_from_span": float(distance)}),
        **_values_and_structure(kernel, rewards, np.asarray(mdp.start), found, INDICES),
    }


def sampled_facts(mdp: MDP) -> dict[str, Any]:
    """Those of a model whose states cannot be listed, with V*'s mean under each source."""
    task, best = mdp.task, jax.jit(Referee.of)(mdp, stream_of(jax.random.key(0))).solution
    values = np.asarray(task.in_user_units(best.value))
    return {
        "sources": task.value_size,
        "particles_in_all": task.states,
        **{name: v for name, v in sizes(mdp).items() if name not in ("states", "successors")},
        "effective_dimension": effective_dimension(np.asarray(task.centred.features)),
        "start_value": float(np.asarray(mdp.start) @ values),
        "values_by_source": values.tolist(),
        "integration_error": float(task.units.scale * best.error),
    }


def table_facts(table: Table, gamma: float, support: Support) -> dict[str, Any]:
    """The `facts` of a table's model, which need not fit into memory."""
    _, widths, bound, rewards = blocks_of(table, gamma, support, float)
    found = solved(table, gamma)
    return {
        "states": len(table.start),
        "actions": table.rewards.shape[1],
        "successors": int(widths.max()),
        "d": int(widths.sum()),
        "gamma": gamma,
        "norm_bound": bound,
        "effective_dimension": int(widths.sum() - np.count_nonzero(widths)),
        **_values_and_structure(table.kernel, rewards, table.start, found, table.names),
    }
