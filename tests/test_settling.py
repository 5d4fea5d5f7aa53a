"""Settled means settled, and `--rounds auto` gets there."""

import jax
import numpy as np
import pytest
import xarray as xr

import ucljax
from tests.helpers import KEY, refusal, run_json
from tests.test_theorems_count import ARGUMENTS, summary, sweep
from ucljax.cli.main import main
from ucljax.sweeps.settling import flat

LEAPING = ["upac-uclk", "uclk", "uclk-plus", "ucrl-vtr", "mbie-eb"]


def rare(key, unreachable=0):
    """State 0 is seldom left, and the rest is soon learnt."""
    to = np.eye(3 + unreachable)
    leave = to[0] * (1 - 1e-9) + to[1] * 1e-9
    moves = [[leave, leave], [to[1], to[2]], *[[to[1], to[1]]] * (1 + unreachable)]
    rewards = [[0, 0], [0.3, 0], [1, 1], *[[0, 0]] * unreachable]
    return ucljax.envs.from_tabular(np.array(moves), np.array(rewards), layout="SAS")


def classic(key, index):
    """RiverSwim or SixArms, padded to one shape so that they share their programs."""
    models = ucljax.stack([ucljax.envs.riverswim(7), ucljax.envs.sixarms()])
    return jax.tree.map(lambda leaf: leaf[index], models)


FAMILIES = {
    "riverswim": {"family": classic, "set": {"index": 0}},
    "sixarms": {"family": classic, "set": {"index": 1}},
    "rare": {"family": rare},
    "mixture": {"family": "mixture", "states": 2, "actions": 4, "d": 3},
    "hard": {"family": "hard", "d": 3},
}


def settled_growth(data):
    """Over a thousand times the rounds, the growth of each count that was shown as settled."""
    found = summary(data)
    early = np.flatnonzero(1000 * found.rounds <= found.rounds[-1])
    late = np.searchsorted(found.rounds, 1000 * found.rounds[early])
    growth = []
    for name in ("mistakes", "suboptimal"):
        value, _, _, settled = found.curves[name]
        growth += list(((value[late] + 1e-9) / (value[early] + 1e-9))[settled[early]])
    return np.array(growth)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*trap")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("agent", [*LEAPING, "psrl"])
def test_no_settled_count_grows(family, agent):
    length = {"rounds": 10**14, "leap": 0.3} if agent in LEAPING else {"rounds": 10**6}
    options = {"seeds": 2, "gap": "policy", "progress": False} | FAMILIES[family] | length
    growth = settled_growth(ucljax.sweep(agent=agent, **options))
    assert (growth <= 1.05).all()
    assert len(growth) or agent in ("psrl", "uclk", "uclk-plus")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*trap")
def test_a_count_is_open_until_a_rare_state_has_been_met():
    options = {"radius_scale": 0.2, "epsilon": 0.1, "leap": 0.05, "gap": "policy"}
    data = ucljax.sweep(rare, seeds=64, rounds=10**12, progress=False, **options)
    curve = summary(data).curves["mistakes"]
    early = curve.at(np.searchsorted(data["round"], 10**7))
    assert early.value < 0.1 * curve.value[-1]
    assert not early.settled
    assert curve.settled[-1]
    # Epochs end on leaving state 0, so they are few, and the wait there keeps its law.
    assert data["plans"].max() < 30_000
    waits = data["suboptimal"].isel(round=-1) / 1e9
    assert abs(waits.mean() - 1) < 3.5 / 8
    assert 0.5 < waits.std() < 1.6


@pytest.mark.usefixtures("brief_sweeps")
@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*trap")
def test_a_state_that_nothing_leads_to_keeps_counts_open():
    options = {"agent": "ucrl-vtr", "leap": 0.1, "rounds": 10**12, "gap": "policy", "seeds": 2}
    data = ucljax.sweep(rare, set={"unreachable": 1}, epsilon=0.1, progress=False, **options)
    assert (data["reachable_gap"][:, -1] == 0).all()
    assert (data["value_error"][:, -1] > 0.1).all()
    assert not summary(data).settled("mistakes").any()


def test_one_quiet_decade_settles_nothing():
    rounds = 10 ** np.arange(7)
    totals = np.array([1.0, 10, 100, 100, 400, 400, 400])
    assert flat(totals, rounds).tolist() == [False] * 6 + [True]


@pytest.mark.long
def test_auto_leaps_until_counts_settle_and_resumes(tmp_path, capsys):
    arguments = [*ARGUMENTS, "--radius-scale=1", "--gap=policy", "--rounds=auto", "--out", tmp_path]
    (short,) = run_json(capsys, *arguments, "--max-rounds=1e6")
    assert short["config"]["rounds"] == 10**6
    assert short["settled"] == [False, False]
    (line,) = run_json(capsys, *arguments)
    rounds = line["config"]["rounds"]
    assert line["config"]["leap"] == 0.05
    assert line["settled"] == [True, True]
    direct = sweep(radius_scale=1, leap=0.05, rounds=rounds, gap="policy")
    xr.testing.assert_equal(ucljax.load(tmp_path), direct)
    assert not summary(direct).settled("mistakes")[-9].all(), "a decade less would have done"
    (again,) = run_json(capsys, *arguments)
    assert again["rounds_per_second"] is None
    assert again["mean_mistakes"] == line["mean_mistakes"]
    assert main(["run", *map(str, arguments), "--leap=0", "--max-rounds=100"]) == 0
    assert capsys.readouterr().out.endswith(f"--out {tmp_path} --leap 0.05 --rounds auto\n")


def test_an_agent_that_cannot_leap_is_not_told_to(capsys):
    arguments = ["--agent=psrl", "--gap=policy", "--leap=0", "--rounds=10", "--seeds=1"]
    assert main(["run", "hard", "--d=3", *arguments]) == 0
    assert capsys.readouterr().out.endswith("--leap 0 --seeds 1 --rounds auto\n")


def test_what_auto_cannot_do_is_refused(capsys, tmp_path):
    assert "needs rounds = auto" in refusal(capsys, "run", "hard", "--max-rounds", 10)
    shard = ["--rounds=auto", "--shard=0/2", "--out", tmp_path]
    assert "give a number" in refusal(capsys, "run", "hard", *shard)


def test_gaps_lost_in_rounding_are_refused():
    with pytest.raises(ValueError, match="float32 cannot tell its gaps from rounding"):
        ucljax.envs.hard(KEY, d=3, separation=1e-7, dtype="float32")
