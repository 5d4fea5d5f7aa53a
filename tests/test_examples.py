"""Every example runs as its docstring says."""

import runpy
import shlex
from pathlib import Path

import jax
import pytest

import ucljax
from examples import rmax, span_weighted
from tests.helpers import KEY, run_json, small
from ucljax.core.fusion import unfusible
from ucljax.simulation.loop import play_until

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_each_example_has_a_test():
    tested = {"rmax", "own_loop", "span_weighted", "learn_features", "continuous"}
    assert {path.stem for path in EXAMPLES.glob("*.py")} == tested


@pytest.mark.usefixtures("brief_sweeps")
@pytest.mark.long
def test_own_agent(capsys):
    assert len((EXAMPLES / "rmax.py").read_text().splitlines()) < 60
    lines = run_json(capsys, *shlex.split(rmax.__doc__.split("ucljax run")[1]))
    few, many = (line for line in lines if line["config"]["agent"] != "upac-uclk")
    assert (few["config"]["visits"], many["config"]["visits"]) == (100, 10_000)
    # With few visits it can stay wrong for ever. With many, it stops after trying each action.
    assert not few["settled"][0]
    assert many["settled"][0]
    assert 3 * 10_000 < many["mean_mistakes"][0] < 8 * 10_000


def test_own_agent_runs_as_one_native_loop():
    carry = jax.eval_shape(lambda: ucljax.start(KEY, small(), rmax.RMax(), leap=0.1))
    assert not unfusible(jax.make_jaxpr(play_until)(*carry, jax.numpy.array(10)).jaxpr)


def test_own_loop(capsys):
    rewards = runpy.run_path(str(EXAMPLES / "own_loop.py"))["rewards"]
    assert "Reward per round" in capsys.readouterr().out
    # Always stepping right with chance 0.7 gives a geometric law on the corridor.
    odds = 0.7 / 0.3
    assert abs(rewards[:, -1000:].mean() - odds**5 / sum(odds**k for k in range(6))) < 0.03


@pytest.mark.usefixtures("brief_sweeps")
@pytest.mark.long
def test_an_agent_with_features_sweeps_leaps_and_covers(capsys):
    assert len((EXAMPLES / "span_weighted.py").read_text().splitlines()) <= 40
    command = shlex.split(span_weighted.__doc__.split("ucljax run")[1].split("\n\n")[0])
    published, weighted = run_json(capsys, *command)
    assert weighted["coverage"] == 1
    assert 0 < weighted["mean_mistakes"][0] < published["mean_mistakes"][0] / 10


def test_learning_features():
    found = runpy.run_path(str(EXAMPLES / "learn_features.py"))
    assert found["before"] > 0.1
    assert found["error"] < 0.01
