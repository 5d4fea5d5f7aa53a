"""Random histories of a store, against a dictionary of what should be in it."""

import csv
import functools
import shutil
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import hypothesis
import hypothesis.strategies as st
import jax
import pytest
import xarray as xr
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import ucljax
from ucljax.simulation.ladder import checkpoints
from ucljax.sweeps.running import layout, pools

GAMMAS = (0.5, 0.7)
COMMANDS = st.fixed_dictionaries(
    {
        "gamma": st.lists(st.sampled_from(GAMMAS), min_size=1, unique=True),
        "first_seed": st.integers(0, 2),
        "seeds": st.integers(1, 2),
        "rounds": st.sampled_from([5, 10, 25, 40]),
    }
)


@functools.cache
def truth(gamma, seed, rounds):
    """The regret at a round, from the library alone."""
    model_key, key = jax.random.split(jax.random.key(seed))
    carry = ucljax.start(key, ucljax.envs.hard(model_key, 2, gamma=gamma), ucljax.uclk(0.1), [0.1])
    return float(ucljax.measure(ucljax.advance(carry, rounds))[1].regret)


def regrets(data):
    rows = data["regret"].to_dataframe().reset_index().dropna(subset="regret")
    return {(row.gamma, row.seed, row.round): row.regret for row in rows.itertuples()}


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.out = Path(tempfile.mkdtemp()) / "results"
        self.stored, self.finished = set(), {}  # runs by round; each cell's last finished round

    def teardown(self):
        shutil.rmtree(self.out.parent)

    def sweep(self, command, **more):
        options = {"d": 2, "agent": "uclk", "radius_scale": 0.1, "epsilon": 0.1, "out": self.out}
        with mock.patch.object(layout, "part_width", lambda *_: 2):
            return ucljax.sweep("hard", gap="policy", progress=False, **options, **command, **more)

    def complete(self, command):
        for gamma in command["gamma"]:
            self.finished[gamma] = max(self.finished.get(gamma, 0), command["rounds"])
            seeds = range(command["first_seed"], command["first_seed"] + command["seeds"])
            self.stored |= {(gamma, s, r) for s in seeds for r in checkpoints(command["rounds"])}

    @rule(command=COMMANDS)
    def run_or_extend(self, command):
        assert self.sweep(command)["regret"].notnull().all()
        self.complete(command)

    @rule(command=COMMANDS, order=st.permutations(range(2)))
    def shard(self, command, order):
        for index in order:
            self.sweep(command, shard=f"{index}/2")
        self.complete(command)

    @rule(command=COMMANDS, at=st.sampled_from([3, 13, 42]))
    def stop_a_longer_run(self, command, at):
        play = pools.LocalPool.play

        def stopping(pool, worker, chunk, part, watch, keep):
            if at in part.measured:
                raise KeyboardInterrupt
            return play(pool, worker, chunk, part, watch, keep)

        with (
            mock.patch.object(pools, "SLICE_SECONDS", 0),
            mock.patch.object(pools.LocalPool, "play", stopping),
            pytest.raises(KeyboardInterrupt),
        ):
            self.sweep(command | {"rounds": 10**9})

    @precondition(lambda self: any(self.out.glob("parts/*/*.npz")))
    @rule(choice=st.integers(0, 7), keep=st.sampled_from([None, 0, 300]))
    def damage_a_part(self, choice, keep):
        paths = sorted(self.out.glob("parts/*/*.npz"))
        path = paths[choice % len(paths)]
        path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
        if keep is not None:
            assert "damaged" in ucljax.load(self.out).attrs["damage"]

    @precondition(lambda self: self.out.exists())
    @rule()
    def damage_the_manifest(self):
        (self.out / "ucljax-store.json").write_text("{")

    @precondition(lambda self: self.finished)
    @rule(last=st.booleans())
    def export(self, last):
        path = self.out.with_name("rows.csv")
        ucljax.export_csv(ucljax.load(self.out), path, last=last)
        with path.open() as file:
            rows = {
                (float(r["gamma"]), int(r["seed"]), int(r["round"])) for r in csv.DictReader(file)
            }
        wanted = {run for run in self.stored if not last or run[2] == self.finished.get(run[0])}
        assert rows >= wanted

    @precondition(lambda self: self.finished)
    @rule()
    def report(self):
        cells = ucljax.report.statistics(ucljax.load(self.out))["cells"]
        rounds = {cell["options"]["gamma"]: cell["rounds"] for cell in cells}
        assert rounds.items() >= self.finished.items()

    @invariant()
    def everything_is_there_and_right(self):
        if self.out.exists():
            with xr.open_dataset(self.out / "results.nc") as alone:
                for found in (regrets(alone), regrets(ucljax.load(self.out))):
                    assert found.keys() >= self.stored
                    assert found == pytest.approx({run: truth(*run) for run in found})
            self.stored |= found.keys()


def test_no_history_loses_a_result():
    settings = hypothesis.settings(
        max_examples=6,
        stateful_step_count=12,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        hypothesis.stateful.run_state_machine_as_test(History, settings=settings)
