"""Datasets laid out as `load` gives them, with known laws and no simulation."""

import itertools
import json

import numpy as np
import xarray as xr

DEFAULTS = {"d": 3, "gamma": 0.9, "separation": 0.01, "agent": "upac-uclk", "delta": 0.05}
EPSILONS = (0.001, 0.01, 0.1, 1.0)
ROUNDS = 10 ** np.arange(7)


def gap_of(options):
    return 10 * options["separation"] / options["d"] / (10 * (1 - options["gamma"]))


def law(options):
    """Suboptimal rounds: exponents 2 in 1/gap, 1.5 in d and 4 in H."""
    return options["d"] ** 1.5 / (1 - options["gamma"]) ** 4 / gap_of(options) ** 2


def grid(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def dataset(cells, seeds=32, mean=law, noise=0.3, rng=0, rounds=ROUNDS, epsilons=EPSILONS):
    """Listed cells whose counts stop growing two decades before the end.

    A seed's counts are `mean(options)` times two skewed factors of mean 1. One is the same in all
    cells, as the luck of its model would be.
    """
    rng, rounds, epsilons = np.random.default_rng(rng), np.asarray(rounds), np.asarray(epsilons)
    cells = [DEFAULTS | cell for cell in cells]
    shape = (len(cells), seeds)
    luck = rng.gamma(4, 1 / 4, seeds) * rng.lognormal(-(noise**2) / 2, noise, shape)
    totals = np.array([mean(cell) for cell in cells])[:, None] * luck
    suboptimal = np.round(totals[..., None] * np.minimum(100 * rounds / rounds[-1], 1))
    gaps = np.array([gap_of(cell) for cell in cells])
    above = 1.0 * (gaps[:, None] > epsilons)[:, None, None]
    by_round = ("cell", "seed", "round")
    names = dict.fromkeys(name for cell in cells for name in cell)
    columns = {name: [cell.get(name, np.nan) for cell in cells] for name in names}
    plans = [{"options": c, "rounds": int(rounds[-1]), "spans": [[0, seeds, seeds]]} for c in cells]
    return xr.Dataset(
        {
            "mistakes": ((*by_round, "epsilon"), suboptimal[..., None] * above),
            "suboptimal": (by_round, suboptimal),
            "regret": (by_round, suboptimal * gaps[:, None, None]),
            "covered": (by_round, np.ones_like(suboptimal)),
            "plans": (by_round, np.ones_like(suboptimal)),
            "level_samples": (("cell", "seed", "level"), luck[..., None] * [10, 40, 160, 0]),
            "smallest_gap": (("cell", "seed"), np.repeat(gaps[:, None], seeds, 1)),
        },
        {
            **{n: ("cell", v) if len(set(v)) > 1 else v[0] for n, v in columns.items()},
            "cell": np.arange(len(cells)),
            "seed": np.arange(seeds),
            "round": rounds,
            "epsilon": epsilons,
            "level": [1, 2, 3, 4],
        },
        {"family": "synthetic", "gap": "policy", "format_version": 1}
        | {"study": json.dumps({"cells": plans})},
    )


def three_lines():
    """The gap, d and γ varied in turn, the last two at one gap."""
    return [
        *grid(separation=[0.01, 0.03, 0.003, 0.001]),
        *({"d": d, "separation": 0.01 * d / 3} for d in (2, 6, 9)),
        *({"gamma": g, "separation": 0.1 * (1 - g)} for g in (0.7, 0.8, 0.95)),
    ]
