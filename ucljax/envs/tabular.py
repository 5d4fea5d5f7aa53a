"""Tables as models with one-hot features, where each pair has its own block of θ."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # its submodules load on first use
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Integer

from ucljax.envs import inputs
from ucljax.envs.inputs import Layout
from ucljax.envs.rewards import Scaled, scaled
from ucljax.envs.tables import Table, table_of
from ucljax.envs.tasks import checked_gamma, knowing_gamma, zero_sum_basis
from ucljax.mdp.model import MDP
from ucljax.mdp.task import Coordinates, Task, Units
from ucljax.mdp.values import DENSE_STATES

Support = Literal["unknown", "known"]

# Of θ, or of the features. An agent's levels take hundreds of times as much.
MAX_ENTRIES = 2**26


class Blocks(NamedTuple):
    """What an agent is told of a table, before any array of its model is made."""

    rows: "scipy.sparse.csr_array"  # each pair's θ, by successor; successor S is a restart
    sizes: Integer[np.ndarray, " P"]  # the successors that the agent allows for; 0 if unavailable
    norm_bound: float
    rewards: Scaled

    def fits(self, support: Support) -> bool:
        """Whether the model's own arrays are within the limit."""
        return (
            int(self.sizes.max()) ** (2 if support == "known" else 1) * len(self.sizes)
            <= MAX_ENTRIES
        )


def blocks_of(table: Table, gamma: ArrayLike, support: Support, dtype: DTypeLike) -> Blocks:
    """Mask the table at this γ, and size its blocks."""
    if support not in ("unknown", "known"):
        raise ValueError(f"support must be 'unknown' or 'known', got {support!r}")
    checked_gamma(gamma)
    rewards = scaled(table.rewards, gamma if table.penalties else None, dtype, table.names)
    played = rewards.available.T.ravel()
    rows = _with_restarts(table) if support == "known" else table.kernel
    rows = scipy.sparse.diags_array(played.astype(float), format="csr") @ rows
    rows.sort_indices()
    sizes = np.diff(rows.indptr) if support == "known" else played * len(table.start)
    norm, norm_bound = np.linalg.norm(rows.data), table.norm_bound
    bound = np.sqrt(played.sum()) if norm_bound is None else inputs.scalar("norm_bound", norm_bound)
    if not norm * (1 - 1e-5) <= bound < np.inf:
        raise ValueError(
            f"the transitions have norm {norm:.6g}, so norm_bound cannot be {bound:.6g}"
        )
    return Blocks(rows, sizes, float(bound), rewards)


def _with_restarts(table: Table) -> scipy.sparse.csr_array:
    """The kernel, in which a restart is one successor wherever an agent can recognise it."""
    first = table.start > 0
    if table.restarts is None or first.sum() == 1 or len(first) > DENSE_STATES:
        return table.kernel
    lumped = (table.restarts > 0) & (np.abs(table.kernel @ first - table.restarts) < 1e-12)
    rest = table.kernel - table.kernel.multiply(np.outer(lumped, first))
    return scipy.sparse.hstack(
        [rest, scipy.sparse.csr_array((lumped * table.restarts)[:, None])], "csr"
    )


@jax.jit
def _one_hot_task(
    rewards: Float[Array, "S A"], used: Bool[Array, "K #P"], gamma: Any, bound: Any, free: Any
) -> Task:
    """Successor k of a pair has feature k. Each pair uses the first few, and `free` bounds ‖z‖."""
    width, dtype = len(used), rewards.dtype
    axes, one = jnp.eye(width, dtype=dtype), jnp.ones((), dtype)
    # Helmert's first k − 1 vectors involve only the first k entries, so all blocks share them.
    # Where there is nothing to learn, one idle direction keeps the shapes non-empty.
    basis = zero_sum_basis(width, dtype) if width > 1 else 0 * axes
    used = used.astype(dtype)
    uniform = used / used.sum(axis=0, keepdims=True).clip(1)
    raw = axes[:, :, None] * used[None]
    centred = basis[:, :, None] * used[None, -basis.shape[1] :]
    return Task(
        rewards=rewards,
        units=Units(one, 0 * one, one, jnp.ones(width, dtype)),
        gamma=jnp.asarray(gamma, dtype),
        raw=Coordinates(0 * uniform, raw, axes, jnp.asarray(bound, dtype), 0 * uniform[:, :1]),
        centred=Coordinates(uniform, centred, basis, jnp.asarray(free, dtype), uniform),
        dimension=jnp.int32(width * rewards.size),
        actions=jnp.int32(rewards.shape[1]),
        blocks=jnp.arange(rewards.size, dtype=jnp.int32),
    )


def model_of(
    table: Table,
    gamma: ArrayLike = 0.9,
    support: Support | None = "unknown",
    dtype: DTypeLike = float,
) -> MDP:
    """The model of a checked table. See `from_tabular` for the arguments."""
    pairs, states = table.kernel.shape
    if support is None:
        support = "known" if states * pairs > MAX_ENTRIES else "unknown"
        if support == "known":
            inputs.note(
                f"blocks over all {states:,} states cannot be stored, so support='known' is used: "
                "an agent is told which successors are possible"
            )
    blocks = blocks_of(table, gamma, support, dtype)
    rows, sizes, bound, rewards = blocks
    width = int(sizes.max())
    if not blocks.fits(support):
        known = blocks_of(table, gamma, "known", dtype)
        way_out = "--support known makes the blocks smaller"
        if not known.fits("known"):
            place = table.names.place(*divmod(int(known.sizes.argmax()), states)[::-1])
            way_out = f"no option helps, as {place} has {known.sizes.max():,} successors"
        raise ValueError(
            f"{pairs:,} blocks of {width:,} successors need {8e-9 * pairs * width**2:,.1f} GB of "
            f"memory for each level; {way_out}. `ucljax check` takes the table as it is"
        )

    used, sparsity = np.ones((width, 1), bool), {}
    theta, entries = np.zeros((width, pairs)), rows.tocoo()
    slots = entries.col
    if support == "known":
        used, slots = (
            np.arange(width)[:, None] < sizes,
            np.arange(rows.nnz) - rows.indptr[entries.row],
        )
        successors = np.tile(np.arange(pairs, dtype=np.int32) % states, (width, 1))
        successors[slots, entries.row] = entries.col
        restart = table.start if rows.shape[1] > states else None
        # An unavailable pair stays where it is, so that its bounds are finite.
        possible = used | (np.arange(width) == 0)[:, None]
        sparsity = {"support": possible, "successors": successors, "restart": restart}
    theta[slots, entries.row] = entries.data
    free = np.sqrt(max(bound**2 - np.sum(1 / sizes[sizes > 0]), 0))
    task = _one_hot_task(inputs.on_device(rewards.rewards, dtype), used, gamma, bound, free)
    task = task._replace(dimension=jnp.int32(sizes.sum()), **inputs.on_device(sparsity, dtype))
    mdp = MDP(rewards.given_to(task), *inputs.on_device((theta, table.start), dtype))
    return knowing_gamma(mdp, gamma)


def from_tabular(
    transitions: Any,
    rewards: Any,
    gamma: ArrayLike = 0.9,
    *,
    norm_bound: float | None = None,
    start: ArrayLike = 0,
    available: Bool[ArrayLike, "S A"] | None = None,
    support: Support | None = None,
    layout: Layout = None,
    s_indices: Integer[ArrayLike, " L"] | None = None,
    a_indices: Integer[ArrayLike, " L"] | None = None,
    dtype: DTypeLike = float,
) -> MDP:
    """A table of transitions, as a model with one-hot features: P(s'|s,a) = θ[s', (s,a)].

    Args:
        transitions: an array in some `layout`, a list of one SciPy sparse [S,S] matrix per action,
            or an [L,S] matrix with a row for each pair in `s_indices` and `a_indices`.
        rewards: as for `from_features`, or a sparse matrix per action, or [L].
        norm_bound: by default √(the number of available pairs), which holds for every table.
        support: "known" tells the agent which successors are possible. The default is "unknown"
            unless S²A is over 2²⁶, and a note then says so.
        s_indices: the state of each row, as in QuantEcon. A pair that is left out is unavailable.
        a_indices: the action of each row.

    The other arguments are those of `from_features`.

    >>> from scipy import sparse
    >>> stay, swap = sparse.eye_array(2), sparse.csr_array([[0, 1], [1, 0]])
    >>> mdp = from_tabular([stay, swap], [[1, 0.5], [1.2, -np.inf]])
    >>> mdp.task.available.tolist()
    [[True, True], [True, False]]
    """
    table = table_of(
        transitions,
        rewards,
        start=start,
        available=available,
        layout=layout,
        s_indices=s_indices,
        a_indices=a_indices,
        norm_bound=norm_bound,
    )
    return model_of(table, gamma, support, dtype)
