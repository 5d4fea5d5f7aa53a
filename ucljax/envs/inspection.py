"""Facts about a model that a user should know before trusting a run on it."""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from ucljax.envs.centring import effective_dimension
from ucljax.mdp.model import MDP
from ucljax.mdp.values import solve


def traps(mdp: MDP) -> list[int]:
    """The states that can be reached from the start, and that cut the agent off for good."""
    task = mdp.task
    slot, pair = np.nonzero(np.asarray(mdp.kernel))
    origin = pair % task.states
    target = slot if task.successors is None else np.asarray(task.successors)[slot, pair]
    graph = scipy.sparse.csr_matrix((np.ones(len(pair)), (origin, target)), (task.states,) * 2)
    starts = np.flatnonzero(np.asarray(mdp.start))
    reachable = np.isfinite(csgraph.dijkstra(graph, indices=starts, min_only=True))
    _, component = csgraph.connected_components(graph, connection="strong")
    leaking = component[origin][component[origin] != component[target]]
    closed = reachable & ~np.isin(component, leaking)
    whole = len(np.unique(component[reachable])) == 1
    return [] if whole else np.flatnonzero(closed).tolist()


def trap_notice(states: list[int]) -> str:
    """What traps mean for the counts."""
    listed = ", ".join(map(str, states[:12])) + (", ..." if len(states) > 12 else "")
    return (
        f"absorbing trap in states {listed}: a run has no resets, so an agent that gets there "
        "never returns, and may make no more mistakes however little it has learnt"
    )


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


def facts(mdp: MDP) -> dict[str, Any]:
    """Sizes, exact values and traps, in the user's reward units."""
    task = mdp.task
    rewards = np.asarray(task.rewards) * float(task.units.scale) + float(task.units.shift)
    solution = solve(mdp)
    values = np.asarray(task.in_user_units(solution.value))
    smallest = float(task.units.scale * solution.smallest_gap)
    return sizes(mdp) | {
        "effective_dimension": len(task.blocks)
        * effective_dimension(np.asarray(task.centred.features)),
        "reward_range": [rewards.min(), rewards.max()],
        "start_value": float(np.asarray(mdp.start) @ values),
        "optimal_values": values.tolist(),
        "smallest_gap": smallest if np.isfinite(smallest) else None,
        "traps": traps(mdp),
    }
