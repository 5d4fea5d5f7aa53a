"""Models from Gymnasium's tabular environments."""

import inspect
from typing import Any, Literal, get_args

import numpy as np
import scipy  # its submodules load on first use
from jax.typing import DTypeLike
from jaxtyping import ArrayLike

from ucljax.envs import inputs
from ucljax.envs.inspection import solved
from ucljax.envs.moves import Moves, check_against_steps, moves_of
from ucljax.envs.tables import Table, by_state, checked_table, matrix_of, mean_by_row
from ucljax.envs.tabular import Support, model_of
from ucljax.envs.tasks import checked_gamma
from ucljax.mdp.model import MDP

Episodic = Literal["restart", "refund", "absorb"]


def made(name: str, **arguments: Any) -> Any:
    """`gymnasium.make`, with its failures as ValueErrors."""
    try:
        import gymnasium
    except ImportError:
        raise ValueError("Gymnasium is an extra: install ucljax with [gym]") from None
    try:
        return gymnasium.make(name, **arguments)
    except (gymnasium.error.Error, ImportError, TypeError, KeyError, ValueError) as error:
        given = f" with {', '.join(f'{k}={v}' for k, v in arguments.items())}" * bool(arguments)
        raise ValueError(f"cannot make {name}{given}: {error!r}") from None


def arguments_of(env: Any) -> dict[str, Any]:
    """The arguments of a made environment that may shape its table, with their values."""
    parameters = inspect.signature(type(env.unwrapped)).parameters.values()
    named = {p.name: p.default for p in parameters if p.default is not p.empty} | env.spec.kwargs
    return {name: value for name, value in named.items() if name != "render_mode"}


def default_episodic(moves: Moves) -> Episodic:
    """ "refund" where an end is worth reaching or avoiding only as it stops the rewards."""
    steps, ends = (
        moves.reward[~moves.ends & ~moves.terminal[moves.origin]],
        moves.reward[moves.ends],
    )
    matters = not len(steps) or not len(ends) or steps.max() == 0 or ends.max() > steps.max()
    return "restart" if matters else "refund"


def table_of_moves(moves: Moves, gamma: ArrayLike, episodic: Episodic | None) -> Table:
    """The table of an environment in which runs go on for ever. See `from_gymnasium`."""
    episodic = default_episodic(moves) if episodic is None else episodic
    if episodic not in get_args(Episodic):
        raise ValueError(f"episodic must be 'restart', 'refund' or 'absorb', got {episodic!r}")
    start, terminal, target = moves.start, moves.terminal, moves.target
    if episodic == "absorb" and not terminal[target[moves.ends]].all():  # these ends need a sink
        target = np.where(moves.ends & ~terminal[target], len(start), target)
        terminal, start = np.append(terminal, True), np.append(start, 0)

    # Whatever a terminal state's own rows say is void: each of its actions ends at no reward.
    shape, live = (len(start), moves.actions), ~terminal[moves.origin]
    s, a = np.nonzero(np.broadcast_to(terminal[:, None], shape))
    own = (moves.origin, moves.action, target, moves.chance, moves.reward, moves.ends)
    origin, action, target, chance, reward, ends = (
        np.append(column[live], np.broadcast_to(void, s.shape))
        for column, void in zip(own, (s, a, s, 1.0, 0.0, True), strict=True)
    )
    pairs, size = action * shape[0] + origin, shape[0] * shape[1]
    rewards = by_state(mean_by_row(pairs, chance, reward, size), shape[0])
    if episodic == "absorb":
        return checked_table(matrix_of(origin, action, target, chance, shape), rewards, start)

    restarts = np.bincount(pairs, chance * ends, size)
    kernel = matrix_of(origin, action, target, chance * ~ends, shape)
    kernel += scipy.sparse.csr_array(restarts[:, None]) @ scipy.sparse.csr_array(start[None])
    if episodic == "refund":
        discount = inputs.scalar("gamma", checked_gamma(gamma))
        values, _ = solved(table_of_moves(moves, discount, "absorb"), discount)
        rewards = rewards - discount * (values[: len(start)] @ start) * by_state(restarts, shape[0])
    return checked_table(kernel, rewards, start)._replace(restarts=restarts)


def checked_moves(env: Any) -> Moves:
    """The moves that an environment lists, if its steps agree with them."""
    moves = moves_of(env)
    if hasattr(env, "step"):
        check_against_steps(env, moves)
    return moves


def from_gymnasium(
    env: Any,
    gamma: ArrayLike = 0.9,
    *,
    episodic: Episodic | None = None,
    support: Support | None = None,
    dtype: DTypeLike = float,
) -> MDP:
    """The tabular model of an environment, or of its name. Time limits are ignored.

    Args:
        env: has a table `P` and an `initial_state_distrib`, as the toy-text environments do. It is
            refused if sampled steps, through any wrappers, disagree with them.
        gamma: the discount.
        episodic: what a terminating move does once it has paid its reward. "restart" leads to the
            start distribution, so learning goes on. "absorb" stays for ever at no reward, which
            gives the textbook values; an agent makes no more mistakes there. "refund" restarts,
            and also pays −γ·E[V*(start)], which keeps the textbook values. The default is
            "restart" or, where an end would then not matter, "refund".
        support: "known" tells the agent which successors are possible.
        dtype: float32 or float64; by default the widest that is enabled.

    >>> from_gymnasium("FrozenLake-v1", support="known").theta.shape  # successors, and pairs
    (3, 64)
    """
    moves = checked_moves(made(env) if isinstance(env, str) else env)
    return model_of(table_of_moves(moves, gamma, episodic), gamma, support, dtype)
