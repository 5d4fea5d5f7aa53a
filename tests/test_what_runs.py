"""What runs is what was asked for, and two different things never share a cell."""

import dataclasses
import functools
import json
from functools import partial

import jax
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import ucljax
from tests.helpers import refusal, run_json
from ucljax.cli.main import main
from ucljax.sweeps.describing.cells import cells_of
from ucljax.sweeps.describing.fingerprints import fingerprint
from ucljax.sweeps.describing.study import Study

sweep = functools.partial(ucljax.sweep, seeds=8, rounds=100, gap="policy", progress=False)


def model(key, cap=1.0, g=0.9):
    return ucljax.envs.hard(key, d=3, gamma=g, separation=0.05 / min(cap, 4))


def test_a_partial_keeps_its_planner_unless_the_study_names_another():
    agent = partial(ucljax.upac_uclk, planner="exact", radius_scale=0.3)
    (cell,) = cells_of(Study.parse({"family": "hard", "agent": agent}))
    assert cell.agent() == ucljax.upac_uclk(0.3, planner="exact")
    assert (cell.options["planner"], cell.options["radius_scale"]) == ("exact", 0.3)
    (cell,) = cells_of(Study.parse({"family": "hard", "agent": agent, "planner": "row"}))
    assert cell.agent() == ucljax.upac_uclk(0.3, planner="row")


@pytest.mark.long
def test_partials_of_one_function_are_different_agents():
    none, full = (partial(ucljax.upac_uclk, inheritance=lambda level, w=w: w) for w in (0.0, 1.0))
    data = sweep("hard", d=3, radius_scale=0.1, agent=["upac-uclk", none, full])
    expected = sweep("hard", d=3, radius_scale=0.1, inheritance=[0.5, 0, 1])["regret"]
    for name, share in zip(data["agent"].values, (0.5, 0, 1), strict=True):
        found = data["regret"].sel(agent=name).dropna("inheritance", how="all")
        assert_allclose(found[0], expected.sel(inheritance=share))
    assert len(np.unique(expected[:, :, -1].mean("seed"))) == 3


def test_no_default_crosses_between_a_family_and_an_agent():
    def informed(d, gamma=0.5):
        return ucljax.upac_uclk(d * gamma)

    (cell,) = cells_of(Study.parse({"family": "hard", "agent": informed}))
    assert (cell.options["gamma"], cell.agent().radius_scale) == (0.9, 8 * 0.9)

    def family(key, delta=0.01):
        return ucljax.envs.hard(key, 3, delta)

    with pytest.raises(ValueError, match=r"both take 'delta', with the defaults 0.01 and 0.05"):
        cells_of(Study.parse({"family": family}))


def test_overridden_cells_keep_to_the_limits(tmp_path):
    (tmp_path / "s.toml").write_text('family = "mixture"\n' + "[[cell]]\nd = 2\n" * 3)
    with pytest.raises(ValueError, match="15,000 cells"):
        sweep(tmp_path / "s.toml", d="1..5000")


def test_a_command_overrides_a_file_name_by_name(tmp_path, capsys):
    head = f'family = "{__name__}:model"\nseeds = 8\nrounds = 10\n'
    (tmp_path / "set.toml").write_text(head + "[set]\ncap = 2\ng = 0.8\n")
    (line,) = run_json(capsys, tmp_path / "set.toml", "--set", "cap=3")
    assert (line["config"]["cap"], line["config"]["g"]) == (3, 0.8)

    cells = "[[cell]]\nradius_scale = 0.1\nset = {cap = 2, g = 0.8}\n[[cell]]\nradius-scale = 1\n"
    (tmp_path / "cells.toml").write_text(head + cells)
    lines = run_json(capsys, tmp_path / "cells.toml", "--radius-scale", 0.5, "--set", "cap=3")
    found = [[line["config"][name] for name in ("radius_scale", "cap", "g")] for line in lines]
    assert found == [[0.5, 3, 0.8], [0.5, 3, 0.9]]
    assert sweep(tmp_path / "cells.toml", radius_scale=0.5)["radius_scale"] == 0.5


def test_equal_numbers_are_one_cell_and_infinity_is_a_number(tmp_path, capsys):
    first = sweep(model, out=tmp_path)
    sweep(model, out=tmp_path, set={"cap": [1, 2, "inf"]}, rounds=178)
    data = ucljax.load(tmp_path)
    assert data["cap"].values.tolist() == [1, 2, np.inf]
    assert_array_equal(data["regret"].sel(cap=1, round=first["round"]), first["regret"])
    assert len(list(tmp_path.glob("parts/*"))) == 3
    assert "NaN" in refusal(capsys, "run", f"{__name__}:model", "--set", "cap=nan")


def careful(caution=1.0):
    return ucljax.upac_uclk(caution)


def test_options_that_a_cell_ignores_neither_rename_nor_repeat_it(tmp_path):
    alone = sweep("hard", d=3, out=tmp_path)
    both = sweep("hard", d=3, agent=["upac-uclk", careful], set={"caution": [1, 2]}, out=tmp_path)
    assert len(list(tmp_path.glob("parts/*"))) == 3
    xr.testing.assert_equal(ucljax.load(tmp_path).transpose(*both["regret"].dims, ...), both)
    for caution in (1, 2):
        assert_array_equal(both["regret"].sel(agent="upac-uclk", caution=caution), alone["regret"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("jax_default_prng_impl", "rbg"),
        ("jax_threefry_partitionable", False),
        ("jax_random_seed_offset", 5),
    ],
)
def test_a_seed_names_one_model_whatever_the_settings(name, value):
    expected, before = sweep("hard", d=3), jax.config.values[name]
    jax.config.update(name, value)
    try:
        xr.testing.assert_equal(sweep("hard", d=3), expected)
    finally:
        jax.config.update(name, before)


def test_a_changed_file_that_a_family_opens_is_refused(tmp_path):
    name = str(tmp_path / "separation.txt")

    def family(key, gamma=0.9):
        return ucljax.envs.hard(key, 3, float(np.loadtxt(name)), gamma)

    np.savetxt(name, [0.05])
    sweep(family, out=tmp_path / "results")
    np.savetxt(name, [0.0499])
    for more in ({"seeds": 9}, {"gamma": 0.8}):
        with pytest.raises(ValueError, match="now makes other models"):
            sweep(family, out=tmp_path / "results", **more)


def test_a_fingerprint_covers_special_methods():
    def made(factor):
        @dataclasses.dataclass
        class Own:
            scale: float = 1.0

            def __post_init__(self):
                self.scale *= factor

        return fingerprint(Own)

    assert made(1) == made(1) != made(2)


def test_cost_follows_the_cells_and_not_the_product_of_their_options(tmp_path):
    values = np.linspace(0.05, 0.5, 4).tolist()
    options = ("gamma", "radius_scale", "delta", "ridge")
    for option in options:
        sweep("hard", d=3, rounds=3, out=tmp_path / "s", **{option: values})
    data = ucljax.load(tmp_path / "s")
    assert data["regret"].dims == ("cell", "seed", "round")
    assert data.sizes["cell"] == 16
    assert data["regret"].notnull().all()


def test_the_terminal_and_the_page_agree(tmp_path, capsys):
    options = ["--d=3", "--seeds=8", "--rounds=100", "--levels=2", "--gap=policy"]
    (line,) = run_json(capsys, "hard", *options, "--out", tmp_path)
    found = ucljax.report.statistics(ucljax.load(tmp_path), epsilon=0.01)
    (cell,) = found["cells"]
    assert cell["mistakes"]["value"] == line["mean_mistakes"][0]
    assert cell["mistakes"]["settled"] == line["settled"][0]
    assert cell["regret"]["value"] == pytest.approx(line["mean_regret"], rel=1e-14)
    (fault,) = line["warnings"]
    assert f"{fault} (in every cell)." in found["warnings"]
    assert json.dumps(line, allow_nan=False)


def misshapen(key):
    return np.zeros(2) + np.zeros(3)


def test_a_users_exception_keeps_its_traceback_and_our_refusal_is_a_message(capsys):
    with pytest.raises(ValueError, match="broadcast"):
        main(["run", f"{__name__}:misshapen"])
    assert "gamma" in refusal(capsys, "run", f"{__name__}:model", "--set", "g=2")
