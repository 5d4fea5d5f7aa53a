"""One model by every way in, against QuantEcon: masks, penalties, formats and sizes."""

import json
import tracemalloc

import jax
import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal
from quantecon.markov import DiscreteDP
from scipy import sparse

import ucljax
from tests.helpers import KEY, keys, refusal, run_json
from tests.test_docs import blocks
from ucljax.cli.main import main
from ucljax.envs import from_features, from_file, from_tabular
from ucljax.envs.inputs import ModelNote
from ucljax.envs.inspection import facts, table_facts
from ucljax.envs.large import iterated
from ucljax.envs.rewards import scaled
from ucljax.envs.tables import table_of

pytestmark = pytest.mark.filterwarnings("ignore::ucljax.envs.inputs.ModelNote")


def inventory(states=4, actions=3, demand=(0.25, 0.5, 0.25)):
    """Order up to the shelf's size, then sell. Gives P, the reward by transition, and the mask."""
    kernel, paid = np.zeros((2, states, actions, states))
    for s, a, sold in np.ndindex(states, actions, len(demand)):
        if s + a < states:
            left = max(s + a - sold, 0)
            kernel[s, a, left] += demand[sold]
            paid[s, a, left] = 4 * (s + a - left) - a - 0.25 * left - (a > 0)
    return kernel, paid, kernel.any(axis=2)


KERNEL, PAID, AVAILABLE = inventory()
REWARDS = (KERNEL * PAID).sum(axis=2)
FILLED = np.where(AVAILABLE[:, :, None], KERNEL, np.eye(4)[:, None])  # a modeller's self-loops
S, A = np.nonzero(AVAILABLE)
HEADER = "state,action,next_state,probability,reward"
ROWS = [(s, a, t, KERNEL[s, a, t], PAID[s, a, t]) for s, a, t in np.argwhere(KERNEL)]


def with_penalty(penalty):
    return np.where(AVAILABLE, REWARDS, -penalty)


def quantecon_values(kernel, rewards, gamma=0.9):
    return DiscreteDP(rewards, kernel, gamma).solve("policy_iteration").v


def by_action(table):
    return [sparse.csr_matrix(table[:, a]) for a in range(table.shape[1])]


def cell_array(table):
    cells = np.empty(table.shape[1], object)
    cells[:] = by_action(table)
    return cells


def text(rows=ROWS, header=HEADER, separator=",", end="\n"):
    lines = [header.replace(",", separator), *(separator.join(map(str, row)) for row in rows)]
    return end.join(lines) + end


def renamed(state, action):
    return [(state(s), action(a), state(t), p, r) for s, a, t, p, r in ROWS]


def saved(path, contents):
    if isinstance(contents, dict):
        scipy.io.savemat(path, contents) if path.suffix == ".mat" else np.savez(path, **contents)
    else:
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


def assert_is_the_model(mdp):
    """Equal arrays give equal gaps, default ε and counts, with every agent and planner."""
    expected = from_tabular(FILLED, REWARDS, available=AVAILABLE)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-12), mdp, expected)
    values = quantecon_values(FILLED, with_penalty(np.inf))
    assert_allclose(ucljax.optimal_value(mdp), values, rtol=1e-10)


ARRAYS = {
    "zero rows": lambda: from_tabular(KERNEL, PAID),
    "-inf": lambda: from_tabular(FILLED, with_penalty(np.inf)),
    "-inf by transition": lambda: from_tabular(FILLED, np.where(KERNEL > 0, PAID, -np.inf)),
    "NaN under the mask": lambda: from_tabular(
        np.where(AVAILABLE[:, :, None], KERNEL, np.nan), with_penalty(np.nan), available=AVAILABLE
    ),
    **{
        f"penalty {size:g}": lambda size=size: from_tabular(FILLED, with_penalty(size))
        for size in (30, 1e10, 1e12, 1e20, np.finfo(float).max)
    },
    "[S,S,A]": lambda: from_tabular(KERNEL.swapaxes(1, 2), PAID.swapaxes(1, 2)),
    "sparse": lambda: from_tabular(by_action(KERNEL), REWARDS),
    "sparse rewards": lambda: from_tabular(cell_array(KERNEL), by_action(PAID)),
    "sparse, dense rewards": lambda: from_tabular(by_action(KERNEL), PAID.swapaxes(0, 1)),
    "pairs": lambda: from_tabular(KERNEL[S, A], REWARDS[S, A], s_indices=S, a_indices=A),
    "sparse pairs": lambda: from_tabular(
        sparse.lil_matrix(KERNEL[S, A][::-1]),
        REWARDS[S, A][::-1],
        s_indices=S[::-1],
        a_indices=A[::-1],
    ),
}


@pytest.mark.parametrize("way", ARRAYS)
def test_arrays(way):
    assert_is_the_model(ARRAYS[way]())


LEVELS = ["none", "NA", "süß", "full"]
FILES = {
    "mask.npz": {"transitions": FILLED, "rewards": REWARDS, "available": AVAILABLE},
    "pairs.npz": {
        "transitions": KERNEL[S, A],
        "rewards": REWARDS[S, A],
        "s_indices": S,
        "a_indices": A,
    },
    "dense.mat": {
        "P": FILLED.swapaxes(1, 2),
        "R": with_penalty(np.inf),
        "V": np.ones(9),
        "start": 1,
    },
    "by-transition.mat": {"p": KERNEL.swapaxes(1, 2), "r": PAID.swapaxes(1, 2), "discount": 0.9},
    "cells.mat": {"P": cell_array(KERNEL), "R": cell_array(PAID)},
    "sparse-rewards.mat": {"P": cell_array(KERNEL), "R": sparse.csc_matrix(REWARDS)},
    "plain.csv": text(),
    "tabs.tsv": text(separator="\t", end="\r\n"),
    "spaces.txt": text(header="# s,a,s',p,r", separator=" "),
    "excel.CSV": text(separator=";").replace(".", ",").encode("utf-8-sig"),
    "utf-16.txt": text(separator="\t").encode("utf-16"),
    "craam.csv": text(header="idstatefrom,idaction,idstateto,probability,reward"),
    "reordered.csv": text(
        [row[::-1] for row in ROWS[::-1]], "REWARD, Prob ,Next State,Action,From"
    ),
    "from-1.csv": text(renamed(lambda s: s + 1, lambda a: a + 1.0)),
    "names.csv": text(renamed(LEVELS.__getitem__, lambda a: f'"order {a}, please"')).encode(
        "cp1252"
    ),
    "fractions.csv": text().replace(",0.25,", ",1/4,").replace(",0.5,", ",50%,"),
    "twice.csv": text() + "\n,,,,\n# again, from another export\n" + text(),
    "split.csv": text([(*row[:3], 0.25, row[4]) for row in ROWS for _ in range(int(4 * row[3]))]),
    "title.csv": "Inventory model\n\n"
    + text([(i, *row, "") for i, row in enumerate(ROWS)], f",{HEADER}"),
    "headless.txt": text(separator=" ").partition("\n")[2],
    "minus.csv": text().replace(",-", ",−"),
    "penalty.csv": text([*ROWS, (3, 2, 3, 1, -1e12), (3, 1, 3, 1, "-Inf"), (0, 0, 1, 0, "-inf")]),
}


@pytest.mark.parametrize("name", FILES)
def test_files(tmp_path, name):
    assert_is_the_model(from_file(saved(tmp_path / name, FILES[name])))


@pytest.mark.parametrize(
    "cells", ["0.5;1,000.0", "0,5;1.000", "0,5;1\xa0000,0", "50%;1'000", "1/2;1000,0"]
)
def test_thousands_and_decimal_marks(tmp_path, cells):
    rows = [(0, 0, 0, cells), (0, 0, 0, "1/2", 0)]
    mdp = from_file(saved(tmp_path / "m.csv", text(rows, separator=";")))
    assert_allclose(ucljax.optimal_value(mdp), 5000)


def test_names_that_differ_only_in_case_are_pointed_out(tmp_path):
    path = saved(tmp_path / "m.csv", text([("on", "go", "On", 1, 0), ("On", "go", "on", 1, 1)]))
    with pytest.warns(ModelNote, match="kept apart: on, On"):
        assert from_file(path).task.states == 2


def test_a_matlab_table_with_as_many_actions_as_states(tmp_path):
    kernel, paid, _ = inventory(3, 3)
    path = saved(tmp_path / "m.mat", {"P": kernel.swapaxes(1, 2), "R": paid.swapaxes(1, 2)})
    assert_allclose(from_file(path).transitions, kernel)


BAD_FILES = {
    "model.xlsx": ("", "a model file is .npz (NumPy), .mat (MATLAB), or .csv"),
    "empty.csv": ("", "no column for the state"),
    "headless.csv": (text([(*row, 0) for row in ROWS], "0,0,0,1,0,0"), "needs a header"),
    "two-states.csv": (text(header=HEADER.replace("next_", "")), "several columns for the state"),
    "header.csv": (HEADER, "no rows"),
    "hole.csv": (text([*ROWS[:2], (0, 1, "", 0.25, 1)]), "line 4 has no next state"),
    "commas.csv": (text().replace(".", ","), "line 2"),
    "word.csv": (text([(0, 0, 0, "one", 1)]), "line 2: the probability 'one'"),
    "thousands.csv": (text([(0, 0, 0, 1, '"1,250"')]), "line 2: the reward '1,250' may have"),
    "marks.csv": (text([(0, 0, 0, "1,0", "1.25")], separator=";"), "decimal mark"),
    "negative.csv": (text([(0, 0, 0, 1.5, 1), (0, 0, 0, -0.5, 1)]), "line 3: the probability"),
    "short.csv": (text(renamed(LEVELS.__getitem__, str)[:-1]), "0.75 at state full, action 0"),
    "end.csv": (text([("start", "go", "goal", 1, 1)]), "state goal has no available action"),
    "text.mat": ("P = [1]" * 30, "cannot read"),
    "other.mat": ({"T": KERNEL, "R": REWARDS}, "needs the variables P and R, and has T, R"),
    "sums.mat": ({"P": KERNEL.swapaxes(1, 2) / 2, "R": REWARDS}, "0.5 at state 1, action 1"),
    "hdf5.mat": (b"MATLAB 7.3".ljust(124) + b"\0\2IM", "'-v7'"),
    "stuck.npz": (
        {"transitions": FILLED, "rewards": REWARDS, "available": AVAILABLE * [0, 1, 1]},
        "state 3 has no available action",
    ),
    "far.npz": (
        {"transitions": KERNEL, "rewards": REWARDS - 1e12 * (np.arange(4) == 3)[:, None]},
        "too far apart for float64: beside -1e+12 at state 3",
    ),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files(capsys, tmp_path, name):
    contents, cause = BAD_FILES[name]
    assert cause in refusal(capsys, "check", saved(tmp_path / name, contents))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: from_tabular(sparse.csr_array(KERNEL[S, A]), REWARDS), "needs s_indices"),
        (lambda: from_tabular([*by_action(KERNEL), sparse.eye(3)], REWARDS), "one shape"),
        (lambda: from_tabular(KERNEL[S, A], REWARDS[S, A], s_indices=S), "a_indices must have 9"),
        (lambda: from_tabular(KERNEL[S, A], S, s_indices=S + 1, a_indices=A), "0 to 3, got 4"),
        (lambda: from_tabular(KERNEL[S, A], S, s_indices=S, a_indices=0 * A), "listed once"),
        (lambda: from_tabular(KERNEL, REWARDS, available=AVAILABLE.T), "available must have"),
        (lambda: from_tabular(KERNEL, REWARDS, support="yes"), "support must be"),
        (lambda: from_tabular(KERNEL, REWARDS + 1e6 * np.eye(4, 3), dtype="float32"), "float64"),
        (lambda: from_tabular(KERNEL, 1e308 * np.array([1, -1, 1, 1])), "too far apart"),
        (lambda: from_tabular(KERNEL, 1e3 + REWARDS + 1e12 * np.eye(4, 3, -3)), "too far apart"),
        (lambda: from_tabular(by_action(KERNEL), sparse.eye(4)), "must be 3 matrices"),
    ],
)
def test_bad_arrays(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


def checked(capsys, *arguments):
    assert main(["check", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


# Action 0 stays, and action 1 changes state.
MOVES = np.stack([np.eye(2), np.eye(2)[::-1], np.eye(2)], axis=1)


@pytest.mark.parametrize(("unit", "penalty"), [(1, 10), (1, 1e10), (1e-11, 0), (1e-11, 1)])
def test_values_and_gaps_in_closed_form(capsys, tmp_path, unit, penalty):
    rewards = [[unit, 0.5 * unit, -penalty], [1.2 * unit, 0.5 * unit, -penalty]]
    model = checked(capsys, saved(tmp_path / "m.npz", {"transitions": MOVES, "rewards": rewards}))
    assert_allclose(model["optimal_values"], [11.3 * unit, 12 * unit])
    assert_allclose(model["smallest_gap"], 1.3 * unit)
    assert model["unavailable"] == [[0, 2], [1, 2]] * (penalty > 0)


def test_the_discount_decides_what_a_penalty_rules_out(capsys, tmp_path):
    rewards = [[1, 0.5, -1], [1.2, 0.5, -1]]  # the margin is 0.2·γH
    path = saved(tmp_path / "m.npz", {"transitions": MOVES, "rewards": rewards})
    with pytest.warns(ModelNote, match="masked: state 0, action 2; state 1, action 2"):
        from_file(path)
    found = [checked(capsys, path, "--gamma", gamma)["unavailable"] for gamma in (0.91, 0.95)]
    assert found == [[[1, 2]], []]


def test_a_penalty_on_a_whole_state_stays_and_is_pointed_out():
    rewards = REWARDS - 1e6 * (np.arange(4) == 3)[:, None]
    with pytest.warns(ModelNote, match="at state 3, action 0 dwarfs the others"):
        mdp = from_tabular(KERNEL, rewards)
    expected = quantecon_values(FILLED, np.where(AVAILABLE, rewards, -np.inf))
    assert_allclose(ucljax.optimal_value(mdp), expected, rtol=1e-8)


@pytest.mark.filterwarnings("error::ucljax.envs.inputs.ModelNote")
def test_rewards_that_are_merely_spread_pass_in_silence():
    rng = np.random.default_rng(0)
    for rewards in (rng.uniform(-1e3, 1e3, (2000, 1)), np.exp(-np.arange(2000.0))[:, None]):
        assert_array_equal(scaled(rewards, 0.9, "float32").available, True)


def test_the_classics_keep_every_action():
    for family in (ucljax.envs.riverswim, ucljax.envs.sixarms):
        assert family(gamma=0.1).task.available is None


def test_masking_a_penalty_changes_no_value():
    rng, masked = np.random.default_rng(0), 0
    for gamma in np.repeat([0.1, 0.5, 0.8], 10):
        kernel, rewards = (
            rng.dirichlet(np.full(4, 0.1), (4, 3)),
            -(rng.exponential(size=(4, 3)) ** 2),
        )
        found = facts(from_tabular(kernel, rewards, gamma))
        assert_allclose(found["optimal_values"], quantecon_values(kernel, rewards, gamma))
        masked += found["unavailable_pairs"]
    assert masked > 50


BASES = np.random.default_rng(0).dirichlet(np.full(4, 0.3), (4, 3, 2)).swapaxes(2, 3)


def test_features_take_every_kind_of_mask():
    theta, holed = [0.3, 0.7], BASES * AVAILABLE[:, :, None, None]
    mdp = from_features(BASES, theta, REWARDS, available=AVAILABLE)
    assert_allclose(
        ucljax.optimal_value(mdp), quantecon_values(BASES @ theta, with_penalty(np.inf))
    )
    for features, rewards in [
        (holed, REWARDS),
        *((BASES, with_penalty(p)) for p in (np.inf, 1e12)),
    ]:
        jax.tree.map(assert_array_equal, from_features(features, theta, rewards), mdp)
        jax.tree.map(assert_array_equal, ucljax.task(features, rewards), mdp.task)
    jax.tree.map(assert_array_equal, ucljax.task(BASES, REWARDS, available=AVAILABLE), mdp.task)


def test_a_traced_theta():
    def value(theta):
        return from_features(BASES, theta, REWARDS, norm_bound=1, available=AVAILABLE).transitions

    theta = np.array([0.3, 0.7])
    assert_allclose(jax.jit(value)(theta)[AVAILABLE], (BASES @ theta)[AVAILABLE])


def test_stacking_masked_models_with_others():
    models = [from_tabular(KERNEL, PAID), from_tabular(KERNEL[:, :1], PAID[:, :1])]
    values = jax.vmap(ucljax.optimal_value)(ucljax.stack(models))
    assert_allclose(values[0], quantecon_values(FILLED, with_penalty(np.inf)))
    assert_allclose(values[1], quantecon_values(KERNEL[:, :1], REWARDS[:, :1]), atol=1e-12)


AGENTS = {
    "upac-uclk": ucljax.upac_uclk(0.05),
    "uncentred": ucljax.upac_uclk(0.05, centred=False),
    "row": ucljax.upac_uclk(0.05, planner="row"),
    "exact": ucljax.upac_uclk(0.05, planner="exact"),
    "uclk": ucljax.uclk(0.05),
    "ucrl-vtr": ucljax.ucrl_vtr(0.05),
    "uclk-plus": ucljax.uclk_plus(0.05),
    "psrl": ucljax.psrl(0.05),
    "mbie-eb": ucljax.mbie_eb(0.05),
}


@pytest.mark.long
@pytest.mark.parametrize("name", AGENTS)
def test_no_agent_plays_an_unavailable_action(name):
    """Such an action is never tried, so it would stay the most promising one."""
    mdp, agent = from_tabular(KERNEL, PAID, support="known"), AGENTS[name]

    def step(carry, key):
        state, s = carry
        action = agent.act(state, mdp.task, s)
        reached = jax.random.choice(key, 4, p=mdp.transitions[s, action])
        state, info = agent.update(state, mdp.task, s, action, reached)
        return (state, reached), (agent.policy(state, mdp.task), info.ok)

    _, (policies, ok) = jax.lax.scan(step, (agent.init(KEY, mdp.task), 0), keys(200))
    assert ok.all()
    assert AVAILABLE[np.arange(4), policies].all()


@pytest.mark.long
@pytest.mark.parametrize("name", ["uncentred", "psrl"])
def test_an_action_that_is_nowhere_available_is_as_if_absent(name):
    wider = np.concatenate([KERNEL, FILLED[:, :1]], axis=1), np.append(REWARDS, [[-1e12]] * 4, 1)
    one, other = (
        ucljax.simulate(KEY, from_tabular(*t, layout="SAS"), AGENTS[name], 300)
        for t in (wider, (KERNEL, PAID))
    )
    assert one.ok.all()
    assert one.regret[-1] > 0
    assert_array_equal(one.mistakes, other.mistakes)
    assert_array_equal(one.covered, other.covered)


@pytest.mark.usefixtures("brief_sweeps")
@pytest.mark.long
def test_running_a_table(capsys, tmp_path):
    path = saved(tmp_path / "stock.csv", text(renamed(LEVELS.__getitem__, str)))
    options = [
        "--seeds=1",
        "--rounds=300",
        "--radius-scale=0.05",
        "--gap=policy",
        "--support=known",
    ]
    assert main(["run", str(path), *options, "--set", "start_state=full", "--json"]) == 0
    out, err = capsys.readouterr()
    assert "3 of 12 state-action pairs are unavailable: state süß, action 2; state full" in err
    line = json.loads(out)
    assert (line["config"]["support"], line["unavailable_pairs"]) == ("known", 3)
    assert_allclose(line["epsilons"][0], 0.01 * np.ptp(REWARDS[AVAILABLE]))
    arrays = {"transitions": FILLED, "rewards": with_penalty(1e12), "start": 3}
    (same,) = run_json(capsys, saved(tmp_path / "stock.npz", arrays), *options)
    assert same["mean_mistakes"] == line["mean_mistakes"]
    assert same["mean_mistakes"][0] > 0


@pytest.mark.parametrize("support", ["unknown", "known"])
def test_a_table_has_the_facts_of_its_model(support):
    ours = table_facts(table_of(KERNEL, PAID), 0.9, support)
    theirs = facts(from_tabular(KERNEL, PAID, support=support))
    assert list(ours) == list(theirs)
    for name, value in theirs.items():
        assert_allclose(ours[name], value)


@pytest.mark.parametrize("gamma", [0, 0.5, 0.99])
def test_iteration_agrees_with_the_direct_solver(gamma):
    table, direct = table_of(KERNEL, PAID), facts(from_tabular(KERNEL, PAID, gamma))
    rewards = scaled(table.rewards, gamma, float)
    values, gap = iterated(table.kernel, rewards, gamma)
    values = rewards.scale * values + rewards.shift / (1 - gamma)
    assert_allclose(values, quantecon_values(FILLED, with_penalty(np.inf), gamma), atol=1e-9)
    assert_allclose(rewards.scale * gap, direct["smallest_gap"] or np.inf, rtol=1e-8)


def test_a_large_sparse_table_is_never_made_dense(capsys, tmp_path):
    states, rng = 20_000, np.random.default_rng(0)
    wear = sparse.diags_array([0.5, 0.5], offsets=[0, 1], shape=(states, states)).tolil()
    wear[-1, -1] = 1
    repair = sparse.csr_array(
        (np.ones(states), (range(states), np.arange(states) // 2)), wear.shape
    )
    rewards = rng.random((states, 2))
    pairs = np.tile(np.arange(states), 2), np.repeat([0, 1], states)
    dp = DiscreteDP(rewards.T.ravel(), sparse.vstack([wear, repair], "csr"), 0.9, *pairs)
    expected = dp.solve("value_iteration", epsilon=1e-10, max_iter=1000).v
    cells = np.empty(2, object)
    cells[:] = [wear.tocsc(), repair]
    path = saved(tmp_path / "wear.mat", {"P": cells, "R": rewards})

    tracemalloc.start()
    with pytest.warns(ModelNote, match="support='known' is used"):
        mdp = from_tabular([wear, repair], rewards)
    found = checked(capsys, path)
    assert "--support known makes" in refusal(capsys, "run", path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e8  # one dense [S,S] matrix takes 3.2e9
    assert mdp.theta.shape == (2, 2 * states)
    assert_allclose(found["optimal_values"], expected, atol=1e-9)
    assert_allclose(ucljax.optimal_value(mdp), expected, atol=1e-9)


def test_the_table_in_the_docs(tmp_path):
    mdp = from_file(saved(tmp_path / "stock.csv", blocks("docs/models.md", "csv")[0]))
    kernel = np.array([[[1, 0], [0.2, 0.8]], [[0.1, 0.9], [0, 1]]])
    assert_allclose(ucljax.optimal_value(mdp), quantecon_values(kernel, [[1, -2], [3, -np.inf]]))
