"""Models from Gymnasium's tabular environments."""

from typing import Any, Literal, NamedTuple

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float

from ucljax.envs.arrays import from_tabular
from ucljax.mdp.model import MDP


class Table(NamedTuple):
    """What a tabular environment publishes, under Gymnasium's names."""

    P: Any  # P[s][a] lists (probability, next state, reward, terminated)
    initial_state_distrib: Float[np.ndarray, " S"]


def _made(name: str) -> Any:
    try:
        import gymnasium
    except ImportError:
        raise ValueError("Gymnasium is an extra: install ucljax with [gym]") from None
    try:
        return gymnasium.make(name)
    except (gymnasium.error.Error, ImportError) as error:
        raise ValueError(f"cannot make {name}: {error}") from None


def read_table(env: Any) -> Table:
    """The table of an environment, or of the one with this name."""
    inner = _made(env) if isinstance(env, str) else env
    inner = getattr(inner, "unwrapped", inner)
    if not all(hasattr(inner, name) for name in Table._fields):
        raise ValueError(f"{env} is not tabular: it needs `P` and `initial_state_distrib`")
    return Table(inner.P, np.asarray(inner.initial_state_distrib, float))


def from_gymnasium(
    env: Any,
    gamma: ArrayLike = 0.9,
    *,
    episodic: Literal["restart", "absorb"] = "restart",
    dtype: DTypeLike = float,
) -> MDP:
    """The tabular model of an environment, or of its name. Wrappers and time limits are ignored.

    Args:
        env: has a table `P` and an `initial_state_distrib`, as the toy-text environments do.
        gamma: the discount.
        episodic: what a terminating move does once it has paid its reward. "restart" leads to the
            start distribution, so learning goes on. "absorb" stays for ever at no reward, which
            gives the textbook values; an agent makes no more mistakes there.
        dtype: float32 or float64; by default the widest that is enabled.
    """
    if episodic not in ("restart", "absorb"):
        raise ValueError(f"episodic must be 'restart' or 'absorb', got {episodic!r}")
    rows, start = read_table(env)
    states, actions = len(rows), len(rows[0])
    moves = [(s, a, *move) for s in range(states) for a in range(actions) for move in rows[s][a]]
    table = np.array([move for move in moves if move[2] != 0], float).T
    (origin, action, target), (chance, reward) = table[[0, 1, 3]].astype(int), table[[2, 4]]
    ends, index = table[5] != 0, np.arange(states)

    # A state is terminal if episodes only ever end there. Whatever its own rows say is void.
    terminal = np.isin(index, target[ends]) & (start == 0)
    while (live := terminal & np.isin(index, target[~ends & ~terminal[origin]])).any():
        terminal &= ~live
    if episodic == "absorb" and not terminal[target[ends]].all():  # these ends need a sink
        target = np.where(ends & ~terminal[target], states, target)
        terminal, start, states = np.append(terminal, True), np.append(start, 0), states + 1

    transitions, rewards = np.zeros((states, actions, states)), np.zeros((states, actions))
    restarts = ends & (episodic == "restart")
    np.add.at(rewards, (origin, action), chance * reward)
    np.add.at(transitions, (origin, action, target), np.where(restarts, 0, chance))
    np.add.at(transitions, (origin[restarts], action[restarts]), chance[restarts, None] * start)
    rewards[terminal] = 0
    transitions[terminal] = start if episodic == "restart" else np.eye(states)[terminal, None]
    return from_tabular(transitions, rewards, gamma, start=start, layout="SAS", dtype=dtype)
