"""A table of transitions as people hold it, read into one sparse matrix on the host."""

from typing import Any, NamedTuple

import numpy as np
import scipy  # its submodules load on first use
from jaxtyping import Float, Integer

from ucljax.envs import inputs
from ucljax.envs.inputs import INDICES, Layout, Names
from ucljax.envs.rewards import Rewards, checked_shape, masked, offered

MAX_PAIRS = 2**26

Indices = Integer[np.ndarray, " N"]


class Table(NamedTuple):
    """A checked table. Its memory is linear in the entries and the pairs."""

    kernel: "scipy.sparse.csr_array"  # [P,S], with pair = action·S + state
    rewards: Rewards  # −inf where unavailable
    start: Float[np.ndarray, " S"]
    names: Names = INDICES
    norm_bound: Any = None
    restarts: Float[np.ndarray, " P"] | None = None  # the part of each row that draws from `start`
    penalties: bool = True  # whether a low reward may stand for an unavailable action


def by_state(per_pair: np.ndarray, states: int) -> np.ndarray:
    """[P] as [S,A]."""
    return per_pair.reshape(-1, states).T


def matrix_of(
    origins: Indices, actions: Indices, targets: Indices, values: np.ndarray, shape: tuple[int, int]
) -> scipy.sparse.csr_array:
    """Entries by transition as a [P,S] matrix, where `shape` is (S, A). Repeated ones add up."""
    states, pairs = shape[0], shape[0] * shape[1]
    if pairs > MAX_PAIRS:
        raise ValueError(
            f"{states:,} states and {shape[1]:,} actions make {pairs:,} pairs, and the limit is "
            f"{MAX_PAIRS:,}; number the actions of each state from 0"
        )
    return scipy.sparse.csr_array((values, (actions * states + origins, targets)), (pairs, states))


def _matrix(name: str, value: Any) -> scipy.sparse.csr_array:
    if not scipy.sparse.issparse(value):
        value = inputs.numbers(name, value)
    if value.ndim != 2 or value.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be a real matrix, got {value.dtype} of shape {value.shape}")
    return scipy.sparse.csr_array(value, dtype=float, copy=True)


def _is_by_action(value: Any) -> bool:
    """Whether it is a list of matrices that NumPy cannot make one array of."""
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim == 1
    return isinstance(value, list | tuple) and any(map(scipy.sparse.issparse, value))


def _stacked(name: str, by_action: Any) -> scipy.sparse.csr_array:
    matrices = [_matrix(f"each action's {name}", matrix) for matrix in by_action]
    shapes = sorted({matrix.shape for matrix in matrices})
    if len(shapes) != 1 or shapes[0][0] != shapes[0][1]:
        raise ValueError(f"each action's {name} must have one shape [S,S], got {shapes}")
    return scipy.sparse.vstack(matrices, "csr")


def _flat(table: Float[np.ndarray, "S A S"]) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array(table.swapaxes(0, 1).reshape(-1, len(table)))


def _read_kernel(transitions: Any, layout: Layout) -> tuple[scipy.sparse.csr_array, str]:
    if _is_by_action(transitions):
        return _stacked("transitions", transitions), layout or "ASS"
    if scipy.sparse.issparse(transitions):
        raise ValueError(
            "one sparse matrix of transitions needs s_indices and a_indices, the state and action "
            "of each row; or give a list of [S,S] matrices, one per action"
        )
    table = inputs.numbers("transitions", transitions)
    if table.ndim != 3:
        raise ValueError(
            f"transitions must have shape [S,A,S], [A,S,S] or [S,S,A], got {table.shape}"
        )
    found = inputs.layout_of("transitions", table.shape, layout)
    return _flat(inputs.state_first(table, found)), found


def _expected(rewards: Any, kernel: scipy.sparse.csr_array, layout: str) -> Rewards:
    """r(s,a) from rewards per state, per pair or per transition."""
    states = kernel.shape[1]
    shape = (states, kernel.shape[0] // states, states)
    if scipy.sparse.issparse(rewards) and rewards.shape == (states, states) != shape[:2]:
        rewards = [rewards]  # by transition, which fits only a model with one action
    if _is_by_action(rewards) and np.ndim(rewards[0]) == 2:
        paid = _stacked("rewards", rewards)
        if paid.shape != kernel.shape:
            raise ValueError(f"rewards must be {shape[1]} matrices of shape {shape[::2]}")
    else:
        dense = rewards.toarray() if scipy.sparse.issparse(rewards) else rewards
        table = checked_shape(inputs.state_first(inputs.numbers("rewards", dense), layout), shape)
        if table.ndim == 2:
            return table
        paid = _flat(table)
    entries = (kernel > 0).tocoo()
    chances, pay = kernel[entries.coords], paid[entries.coords]
    return by_state(mean_by_row(entries.row, chances, pay, kernel.shape[0]), states)


def mean_by_row(rows: Indices, chances: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """The mean of `values` in each of `size` rows, weighted by `chances`; 0 in an empty row."""
    with np.errstate(invalid="ignore"):  # the NaN of a faulty entry is refused later
        weighted = np.bincount(rows, np.where(chances > 0, chances * values, 0), size)
        return weighted / np.bincount(rows, chances, size).clip(1e-300)


def _from_pairs(
    transitions: Any, rewards: Any, s_indices: Any, a_indices: Any
) -> tuple[scipy.sparse.csr_array, Rewards]:
    """QuantEcon's form: row i of the transitions, and reward i, belong to the i-th listed pair."""
    rows = _matrix("transitions", transitions).tocoo()
    given = {"s_indices": s_indices, "a_indices": a_indices, "rewards": rewards}
    for name, value in given.items():
        given[name] = None if value is None else inputs.numbers(name, value).ravel()
        if value is None or len(given[name]) != rows.shape[0]:
            raise ValueError(
                f"{name} must have {rows.shape[0]:,} entries, one per row of transitions"
            )
    for name, limit in {"s_indices": rows.shape[1], "a_indices": MAX_PAIRS}.items():
        index = given[name]
        if len(bad := index[(index != np.round(index)) | (index < 0) | (index >= limit)]):
            raise ValueError(f"{name} must be whole numbers from 0 to {limit - 1}, got {bad[0]:g}")
    s, a = given["s_indices"].astype(int), given["a_indices"].astype(int)
    shape = (rows.shape[1], int(a.max()) + 1)
    kernel = matrix_of(s[rows.row], a[rows.row], rows.col, rows.data, shape)
    listings = by_state(np.bincount(a * shape[0] + s, minlength=kernel.shape[0]), shape[0])
    inputs.refuse_any(listings > 1, listings, "a pair must be listed once, but the count is")
    paid = np.full(shape, -np.inf)
    paid[s, a] = given["rewards"]
    return kernel, paid


def checked_table(
    kernel: scipy.sparse.csr_array,
    rewards: Rewards,
    start: Any = 0,
    available: Any = None,
    names: Names = INDICES,
) -> Table:
    """The table whose available rows are distributions. Whatever the others held is dropped."""
    states, entries = kernel.shape[1], kernel.tocoo()
    kept = offered(rewards, available).T.ravel()[entries.row] & (entries.data != 0)
    rows, columns, chances = entries.row[kept], entries.col[kept], entries.data[kept]
    faults = {"be finite": ~np.isfinite(chances), "not be negative": chances < inputs.NEGATIVE}
    for rule, faulty in faults.items():
        for i in np.flatnonzero(faulty)[:1]:
            place = names.place(rows[i] % states, rows[i] // states, columns[i])
            raise ValueError(f"transitions must {rule}: {chances[i]:.8g} at {place}")
    sums, counts = (np.bincount(rows, weights, kernel.shape[0]) for weights in (chances, None))
    inputs.check_sums("transitions", by_state(sums, states), by_state(counts, states), names)
    chances = chances.clip(0)
    kernel = scipy.sparse.csr_array(
        (chances / np.bincount(rows, chances)[rows], (rows, columns)), kernel.shape
    )
    kernel.eliminate_zeros()
    rewards = masked(rewards, by_state(counts, states) > 0, names)
    return Table(kernel, rewards, inputs.start_distribution(start, states), names)


def table_of(
    transitions: Any,
    rewards: Any,
    *,
    start: Any = 0,
    available: Any = None,
    layout: Layout = None,
    s_indices: Any = None,
    a_indices: Any = None,
    norm_bound: Any = None,
    names: Names = INDICES,
) -> Table:
    """The table that the arguments of `from_tabular` describe."""
    if s_indices is None and a_indices is None:
        kernel, found = _read_kernel(transitions, layout)
        paid = _expected(rewards, kernel, found)
    else:
        kernel, paid = _from_pairs(transitions, rewards, s_indices, a_indices)
    return checked_table(kernel, paid, start, available, names)._replace(norm_bound=norm_bound)


def starting_in(table: Table, state: Any) -> Table:
    """The table whose runs start in the state of this name or number."""
    names = [str(name) for name in table.names.states[: len(table.start)]]
    if str(state) not in names:
        raise ValueError(f"there is no state {state!r}; the first are {', '.join(names[:5])}")
    return table._replace(start=np.eye(1, len(names), names.index(str(state)))[0])
