"""Leaping: its speed beside the compiled loop, its growth with the rounds, and its worst case."""

from benchmarks.common import header, loop_rate, product, row


def seconds(family, seeds, rounds, **options):
    return (
        seeds
        * rounds
        / product(family, seeds=seeds, rounds=rounds, **options)[0]["rounds_per_second"]
    )


def against_the_loop():
    header(
        "family",
        "d",
        "seeds",
        "rounds",
        "seconds",
        "times the loop's rate",
        "loop rounds in that time",
    )
    for family, d, seeds, rounds in [
        ("mixture", 8, 256, 10**7),
        ("hard", 3, 1024, 10**12),
        ("mixture", 4, 1024, 10**12),
    ]:
        rate, taken = loop_rate(128, 10_000), seconds(family, seeds, rounds, d=d, leap=0.05)
        row(
            family,
            d,
            seeds,
            f"{rounds:.0e}",
            f"{taken:.1f}",
            f"{seeds * rounds / taken / rate:.3g}",
            f"{taken * rate:.3g}",
        )


def growth():
    exponents = (6, 8, 10, 12, 14)
    header("S (mixture, d = 4), seconds for 8 seeds", *(f"1e{e}" for e in exponents))
    for states in (8, 32):
        row(
            states,
            *(
                f"{seconds('mixture', 8, 10**e, states=states, d=4, leap=0.05):.2f}"
                for e in exponents
            ),
        )


def worst_case():
    leaps = (1e-6, 1e-4, 1e-3, 0.01, 0.05)
    header("time over that of η = 0, at 1e4 rounds", *(f"η = {leap:g}" for leap in leaps))
    for family, seeds, sizes in [
        ("hard", 512, {"d": 3}),
        ("mixture", 128, {}),
        ("mixture", 32, {"states": 32, "d": 4}),
    ]:
        times = [
            seconds(family, seeds, 10**4, radius_scale=0.1, leap=leap, **sizes)
            for leap in (0, *leaps)
        ]
        row(f"{family} {sizes or ''}", *(f"{taken / times[0]:.2f}" for taken in times[1:]))


if __name__ == "__main__":
    against_the_loop()
    growth()
    worst_case()
