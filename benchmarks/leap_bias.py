"""How far leaping moves N_0.1 and the regret from the round-by-round run, on the same seeds."""

import numpy as np

import ucljax
from benchmarks.common import header, row

LEAPS = (0.2, 0.1, 0.05, 0.02)

# family, d, radius scale, seeds, rounds: long enough for most of the mistakes to be made
CASES = [
    ("mixture", 4, 0.1, 1024, 30_000),
    ("mixture", 4, 1.0, 128, 500_000),
    ("hard", 3, 0.1, 8192, 10_000),
    ("hard", 3, 1.0, 256, 500_000),
]


def excess(totals, leap):
    exact = totals.sel(leap=0)
    change = 100 * (totals.sel(leap=leap) - exact) / exact.mean()
    return f"{float(change.mean()):+.1f} ± {float(change.std(ddof=1)) / np.sqrt(len(change)):.1f}"


def main():
    header("family", "radius scale", "rounds", "excess in %", *(f"η = {leap}" for leap in LEAPS))
    for family, d, scale, seeds, rounds in CASES:
        options = {"d": d, "radius_scale": scale, "seeds": seeds, "rounds": rounds}
        data = ucljax.sweep(family, leap=[0, *LEAPS], epsilon=0.1, progress=False, **options)
        last = data.isel(round=-1, epsilon=0)
        for label, name in [("N_0.1", "mistakes"), ("regret", "regret")]:
            row(family, scale, f"{rounds:,}", label, *(excess(last[name], leap) for leap in LEAPS))


if __name__ == "__main__":
    main()
