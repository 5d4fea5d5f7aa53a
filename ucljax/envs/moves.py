"""The moves that a Gymnasium environment lists, and whether its steps follow them."""

import collections
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy  # its submodules load on first use
from jaxtyping import Bool, Float, Integer

_WALKED, _PLACED = 5_000, 15_000  # steps
_FALSE_ALARM = 1e-6  # the chance that a right table is refused

Outcome = tuple[Any, float, bool]  # next state, reward, and whether the episode ends
_RESET = None  # in the place of a state and action


class Moves(NamedTuple):
    """The entries of `P` that can happen."""

    origin: Integer[np.ndarray, " N"]
    action: Integer[np.ndarray, " N"]
    target: Integer[np.ndarray, " N"]
    chance: Float[np.ndarray, " N"]
    reward: Float[np.ndarray, " N"]
    ends: Bool[np.ndarray, " N"]
    actions: int
    start: Float[np.ndarray, " S"]
    terminal: Bool[np.ndarray, " S"]  # the states in which episodes only ever end


def moves_of(env: Any) -> Moves:
    """Read P[s][a], which lists (probability, next state, reward, terminated)."""
    inner = getattr(env, "unwrapped", env)
    if not hasattr(inner, "P") or not hasattr(inner, "initial_state_distrib"):
        raise ValueError(f"{env} is not tabular: it needs `P` and `initial_state_distrib`")
    rows, start = inner.P, np.asarray(inner.initial_state_distrib, float)
    listed = [(s, a, *move) for s, row in _items(rows) for a, own in _items(row) for move in own]
    table = np.array([move for move in listed if move[2] != 0], float).T
    (origin, action, target), (chance, reward) = table[[0, 1, 3]].astype(int), table[[2, 4]]
    ends, index = table[5] != 0, np.arange(len(start))
    terminal = np.isin(index, target[ends]) & (start == 0)
    while (live := terminal & np.isin(index, target[~ends & ~terminal[origin]])).any():
        terminal &= ~live
    return Moves(origin, action, target, chance, reward, ends, action.max() + 1, start, terminal)


def _items(rows: Any) -> Any:
    return rows.items() if hasattr(rows, "items") else enumerate(rows)


def _outcome(state: Any, reward: Any = 0, ends: Any = False) -> Outcome:
    reached = (
        int(state)
        if np.ndim(state) == 0 and np.issubdtype(np.asarray(state).dtype, np.integer)
        else f"{state!r:.40}"
    )
    return reached, float(np.float32(reward)), bool(ends)


def _sampled(env: Any, pairs: list[tuple[int, int]]) -> Iterator[tuple[Any, Outcome]]:
    """A random walk, and then every pair in turn if the environment's state `s` can be set."""
    rng, offered = np.random.default_rng(0), collections.defaultdict(list)
    for s, a in pairs:
        offered[s].append(a)
    state, _ = env.reset(seed=0)
    for draw in rng.random(_WALKED):
        if not (actions := offered.get(_outcome(state)[0])):
            yield _RESET, _outcome(state := env.reset()[0])
            continue
        pair = int(state), actions[int(draw * len(actions))]
        state, reward, ends, truncated, _ = env.step(pair[1])
        yield pair, _outcome(state, reward, ends)
        if ends or truncated:
            yield _RESET, _outcome(state := env.reset()[0])
    inner = getattr(env, "unwrapped", env)
    if np.array_equal(getattr(inner, "s", -1), state):  # a walk seldom reaches a far goal
        for index in np.resize(rng.permutation(len(pairs)), min(_PLACED, 200 * len(pairs))):
            yield _RESET, _outcome(env.reset()[0])
            inner.s, action = pairs[index]
            yield pairs[index], _outcome(*env.step(action)[:3])


def check_against_steps(env: Any, moves: Moves) -> None:
    """Refuse an environment whose steps hold an outcome too often or too seldom for its table."""
    listed: dict[Any, Any] = collections.defaultdict(collections.Counter)
    for s, a, target, chance, reward, ends in zip(*(m.tolist() for m in moves[:6]), strict=True):
        if not moves.terminal[s]:
            listed[s, a][_outcome(target, reward, ends)] += chance
    seen: dict[Any, Any] = collections.defaultdict(collections.Counter)
    for pair, outcome in _sampled(copy.deepcopy(env), list(listed)):
        seen[pair][outcome] += 1
    listed[_RESET].update({_outcome(s): moves.start[s] for s in np.flatnonzero(moves.start)})

    tests = [(pair, outcome) for pair in seen for outcome in {**seen[pair], **listed[pair]}]
    totals = {pair: counts.total() for pair, counts in seen.items()}
    hits, tries = np.array([(seen[pair][outcome], totals[pair]) for pair, outcome in tests]).T
    chances = np.array([listed[pair][outcome] for pair, outcome in tests], float).clip(0, 1)
    tails = np.minimum(
        scipy.special.bdtr(hits, tries, chances), scipy.special.bdtrc(hits - 1, tries, chances)
    )
    if tails[worst := tails.argmin()] < _FALSE_ALARM / (2 * len(tests)):
        pair, (state, reward, ends) = tests[worst]
        event = f"a reset gave state {state}"
        if pair is not _RESET:
            event = f"action {pair[1]} in state {pair[0]} gave state {state} and reward {reward:g}"
        raise ValueError(
            f"the table of {env} does not describe it: {event}{', ending the episode,' * ends} "
            f"in {hits[worst]} of {tries[worst]} tries, and the table's chance is "
            f"{chances[worst]:.3g}. A wrapper or an argument changes the environment, but not `P`"
        )
