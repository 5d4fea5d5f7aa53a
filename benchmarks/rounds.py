"""Round by round: `ucljax run` beside the compiled loop, taking turns in one process."""

import argparse
import statistics

from benchmarks.common import header, loop_rate, product, row, spread

# states, actions, d, gamma, radius scale, seeds, rounds
MAIN = [(8, 4, d, 0.9, 0.1, 256, 10_000) for d in (4, 8, 16)]
OTHER = [
    (8, 4, 8, 0.9, 1.0, 256, 10_000),
    (8, 4, 8, 0.99, 0.1, 256, 10_000),
    (2, 2, 2, 0.9, 0.1, 256, 30_000),
    (5, 3, 6, 0.8, 0.3, 256, 10_000),
    (16, 6, 12, 0.95, 0.05, 256, 5_000),
    (8, 4, 64, 0.9, 0.1, 64, 2_000),
    (32, 8, 32, 0.9, 0.1, 32, 2_000),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", action="store_true", help="other sizes, discounts and scales")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    names = ("states", "actions", "d", "gamma", "radius_scale", "seeds", "rounds")
    header(
        "S",
        "A",
        "d",
        "γ",
        "radius scale",
        "loop, rounds/s",
        "ucljax, rounds/s",
        "ratio",
        "compilation",
    )
    for case in OTHER if arguments.other else MAIN:
        options = dict(zip(names, case, strict=True), tol=1e-4)
        turns = [
            (loop_rate(**options), product("mixture", **options)[0])
            for _ in range(arguments.repeats)
        ]
        theirs, ours = [t[0] for t in turns], [t[1]["rounds_per_second"] for t in turns]
        rates = (f"{statistics.median(rates):,.0f}" for rates in (theirs, ours))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        row(*case[:5], *rates, spread(ratios), f"{turns[0][1]['compile_seconds']:.1f} s")


if __name__ == "__main__":
    main()
