"""The statistics of a report, on data with known laws."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ucljax
from tests.synthetic import dataset, grid, law, three_lines
from ucljax.report import results, statistics
from ucljax.sweeps import summary
from ucljax.sweeps.intervals import quantile_ranks

STORE = Path(__file__).parent / "data" / "format-1"


def fits(data, quantity="suboptimal", **options):
    found = statistics(data, **options)["fits"]
    return {fit["variable"]: fit for fit in found if fit["quantity"] == quantity}


def warned(found, words):
    return [warning for warning in found["warnings"] if words in warning]


def test_intervals_cover_known_exponents():
    truth, trials = {"1/ε": 2, "d": 1.5, "H": 4}, 100
    found = [fits(dataset(three_lines(), seeds=16, rng=trial)) for trial in range(trials)]
    for variable, exponent in truth.items():
        value, low, high = np.array(
            [[fit[variable][name] for name in ("exponent", "low", "high")] for fit in found]
        ).T
        assert np.mean((low <= exponent) & (exponent <= high)) >= 0.89
        # Nor are they wider than the spread of the estimates calls for.
        assert 0.8 < np.mean(high - low) / (2 * 1.96 * value.std()) < 1.35


def test_seeds_are_resampled_jointly():
    """With no noise but the luck that all cells share, every resample has the same slope."""
    fit = fits(dataset(three_lines(), noise=0))["H"]
    assert_allclose([fit["low"], fit["high"]], 4, atol=1e-4)


def test_fits_hold_the_gap_fixed_or_say_that_it_moves():
    cells = [
        {"d": d, "separation": 0.01 * d / 3 * off} for d, off in [(2, 0.98), (4, 1.02), (8, 1)]
    ]
    held = fits(dataset([*cells, {"d": 5, "separation": 0.0159}]))["d"]
    assert held["points"] == [2, 4, 8]
    assert held["held_fixed"]["smallest_gap"] == pytest.approx(0.1 / 3)
    assert "separation" not in held["held_fixed"]
    assert not held["gap_moves"]

    moving = fits(dataset(grid(d=[2, 4, 8]), noise=0))["d"]
    assert moving["exponent"] == pytest.approx(3.5, abs=1e-4)
    assert moving["held_fixed"]["separation"] == 0.01
    assert "smallest gap moves" in moving["caveats"][0]


def test_lower_bounds_zeros_and_broken_cells_stay_out_of_fits():
    data = dataset(grid(d=[2, 3, 4, 5, 6, 7]), noise=0)
    data["suboptimal"][0, :, -1] *= 1.02
    data["suboptimal"][1] = 0
    data["regret"][2, 5, -1] = np.nan
    found, fit = statistics(data), fits(data)["d"]
    assert fit["points"] == [5, 6, 7]
    assert fit["exponent"] == pytest.approx(3.5, abs=1e-4)
    assert fit["excluded"] == ["d = 2: not settled", "d = 3: zero", "d = 4: broken seeds"]
    assert found["cells"][2]["mistakes"]["value"] is found["cells"][2]["coverage"]["value"] is None
    assert "d = 2" in warned(found, "Not settled")[0]
    assert "d = 4" in warned(found, "Broken")[0]


def test_counts_near_zero_give_no_fit():
    data = dataset(grid(d=[2, 3, 4, 5]), mean=lambda options: 0.8 * options["d"] ** 2, noise=0)
    assert fits(data)["d"]["excluded"] == ["d = 2: near zero", "d = 3: near zero"]
    data["suboptimal"][2, 1:], data["suboptimal"][2, 0] = 0, 1e6  # one seed in 32 is a fluke
    fit = fits(data)["d"]
    assert (fit["exponent"], fit["excluded"][-1]) == (None, "d = 4: near zero")


def test_one_model_gives_no_exponent_in_epsilon():
    found = statistics(dataset([{}]))
    assert found["fits"] == []
    assert warned(found, "No exponent in 1/ε")


def test_few_seeds_or_rare_mistakes_give_no_interval():
    assert fits(dataset(grid(d=[2, 4]), seeds=7))["d"]["low"] is None
    data = dataset(grid(d=[2, 4]))
    data["suboptimal"][0, 5:] = 0
    data["suboptimal"][0, :5] = 1000
    fit = fits(data)["d"]
    assert fit["low"] is fit["high"] is None
    assert "too few seeds made a mistake for an interval" in fit["caveats"]


def test_a_cell_equals_numpy_and_scipy(monkeypatch):
    monkeypatch.setattr(summary, "_SEEDS_AT_ONCE", 64)
    data = dataset([{}], seeds=200)
    data["covered"][0, :15, 3:] = 0
    found = statistics(data.isel(seed=slice(None, None, -1)), epsilon=0.01)
    (cell,), counts = found["cells"], data["mistakes"].sel(epsilon=0.01).values[0, :, -1]

    def numbers(name):
        return [cell[name][field] for field in ("value", "low", "high")]

    student = stats.ttest_1samp(counts, 0).confidence_interval()
    assert_allclose(numbers("mistakes"), [counts.mean(), *student])
    ranked = stats.quantile_test(counts, p=0.95).confidence_interval()
    quantile = np.quantile(counts, 0.95, method="inverted_cdf")
    assert_allclose(numbers("mistakes_quantile"), [quantile, *ranked])
    assert_allclose(
        numbers("coverage"), [0.925, *stats.beta.ppf([0.025, 0.975], [185, 186], [16, 15])]
    )
    assert warned(found, "Lost coverage")


@pytest.mark.parametrize(
    ("seeds", "value", "bound"), [(19, False, False), (20, True, False), (72, True, True)]
)
def test_a_quantile_needs_seeds(seeds, value, bound):
    found = statistics(dataset([{}], seeds))
    quantile = found["cells"][0]["mistakes_quantile"]
    assert (quantile["value"] is not None, quantile["high"] is not None) == (value, bound)
    assert bool(warned(found, "Too few seeds")) != bound


@pytest.mark.parametrize("delta", [0.5, 0.2, 0.05, 0.01])
def test_the_ranks_of_a_quantiles_interval_equal_scipys(delta):
    for seeds in (*range(round(1 / delta), 400, 3), 10**5):
        ranked = stats.quantile_test(np.arange(seeds), p=1 - delta).confidence_interval()
        assert_allclose(quantile_ranks(seeds, delta)[1:], ranked)


def test_a_quantile_can_grow_after_the_mean_has_settled():
    data = dataset([{}], seeds=200)
    data["mistakes"][0, np.argsort(data["mistakes"].values[0, :, -1, 0])[-11:], -1] *= 1.02
    (cell,) = statistics(data)["cells"]
    assert (cell["mistakes"]["settled"], cell["mistakes_quantile"]["settled"]) == (True, False)


def test_differences_are_paired_against_the_first_agent():
    agents = [{"levels": 40}, {"levels": 1}, {"levels": 40, "agent": "psrl"}]
    data = dataset([{"d": d} | agent for d in (3, 4) for agent in agents], seeds=200, noise=0.05)
    data["covered"] = data["covered"].where(data["agent"] != "psrl")
    for name in ("plans", "regret"):
        data[name][1, :50] = np.nan
    found = statistics(data)["differences"]
    assert [(row["held_fixed"], row["agent"], row["reference"]) for row in found] == [
        (f"d = {d}", agent, "upac-uclk")
        for d in (3, 4)
        for agent in ("upac-uclk, levels = 1", "psrl")
    ]
    paired = stats.ttest_rel(*data["regret"].values[[1, 0], 50:, -1]).confidence_interval()
    regret, width = found[0]["regret"], paired.high - paired.low
    assert regret["value"] == pytest.approx(np.mean(paired))
    assert_allclose([regret["low"], regret["high"]], paired, atol=0.06 * width)
    assert (found[0]["seeds"], found[1]["seeds"]) == (150, 200)
    assert (found[1]["coverage"]["value"], found[1]["reference_coverage"]["value"]) == (None, 1)


def test_an_option_of_ones_own_is_an_agents_if_it_leaves_the_models_alone():
    data = dataset(grid(knob=[1, 2]))
    assert len(statistics(data)["differences"]) == 1
    data["smallest_gap"][1] *= 2
    assert statistics(data)["differences"] == []
    assert "knob varies too" in fits(data)["1/ε"]["caveats"][0]


def test_an_unfinished_study_says_so():
    data = dataset(grid(radius_scale=[1.0, 0.5, 0.2, 0.1]))
    for name in ("plans", "regret", "suboptimal", "mistakes"):
        data[name][1, :, 4:] = data[name][2, 10:, 5:] = data[name][3] = np.nan
    found = statistics(data)
    assert [(c["seeds"], c["rounds"]) for c in found["cells"]] == [(32, 1e6), (32, 1e3), (10, 1e6)]
    assert "cells: scale = 0.1)" in warned(found, "nothing has been measured")[0]
    assert "cells: scale = 0.5; scale = 0.2)" in warned(found, "are missing")[0]
    # A count that was still growing at round 1,000 says nothing beside one at 10⁶.
    assert [row["regret"]["value"] is None for row in found["differences"]] == [True, False]


def test_a_grid_with_a_hole_read_in_pieces_equals_its_listed_cells(monkeypatch):
    listed = dataset(grid(d=[2, 4], gamma=[0.8, 0.9])[:-1])
    gridded = listed.set_index(cell=["d", "gamma"]).unstack().transpose("d", "gamma", ...)
    expected = statistics(listed)
    monkeypatch.setattr(results, "_BYTES_AT_ONCE", 1)
    assert statistics(gridded) == expected


def test_the_default_epsilon_is_the_smallest_that_can_be_fitted():
    data = dataset(grid(d=[2, 3]), mean=lambda options: 10 * law(options))
    assert statistics(data)["epsilon"] == 0.001
    data["mistakes"][0, :, -1, 0] *= 2
    assert statistics(data)["epsilon"] == 0.01
    more = dataset(grid(d=[2, 3, 4]))
    more["mistakes"][2, :, -1, 0] *= 2
    assert statistics(more)["epsilon"] == 0.01
    mostly_zero = dataset(grid(d=[2, 3, 20, 21, 22]))
    mostly_zero["mistakes"][:, :, -1, 0] *= 2
    assert statistics(mostly_zero)["epsilon"] == 0.001


def test_approximations_are_named():
    data = dataset([{"leap": 0.05}]).assign_attrs(gap="rollout")
    data = data.assign(mistakes_low=data["mistakes"] / 2, mistakes_high=data["mistakes"] * 2)
    found = statistics(data)
    leaping, rollouts = found["approximations"]
    assert "0.05" in leaping
    assert "estimates" in rollouts
    (cell,) = found["cells"]
    assert cell["mistakes_high"] == 2 * cell["mistakes"]["value"] == 4 * cell["mistakes_low"]


def test_a_real_store_and_a_selection_of_it():
    data = ucljax.load(STORE)
    found = statistics(data, epsilon=0.1)
    json.dumps(found, allow_nan=False)
    expected = data["mistakes"].sel(epsilon=0.1, round=100).mean("seed")
    assert_allclose([cell["mistakes"]["value"] for cell in found["cells"]], expected)
    assert not warned(found, "Unfinished")
    (alone,) = statistics(data.sel(gamma=0.9), epsilon=0.1)["cells"]
    assert alone["mistakes"] == found["cells"][1]["mistakes"]
    with pytest.raises(ValueError, match="with a list"):
        statistics(data.sel(epsilon=0.1))
