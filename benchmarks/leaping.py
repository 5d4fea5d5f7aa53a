"""Leaping: its speed beside the compiled loop, its growth with the rounds, and its worst case."""

import statistics

from benchmarks.common import loop_rate, rates, ratios


def durations(repeats, family, seeds, rounds, **options):
    return ratios(seeds * rounds, rates(repeats, family, seeds=seeds, rounds=rounds, **options)[0])


def leaps(repeats):
    """At η = 0.05 and radius scale 1, beside the compiled loop at d = 8."""
    for family, d, seeds, rounds in [
        ("mixture", 8, 256, 10**7),
        ("hard", 3, 1024, 10**12),
        ("mixture", 4, 256, 10**12),
    ]:
        rate, taken = (
            loop_rate(128, 10_000),
            durations(repeats, family, seeds, rounds, d=d, leap=0.05),
        )
        yield {
            "family": family,
            "d": d,
            "seeds": seeds,
            "rounds": float(rounds),
            "seconds": taken,
            "times the loop's rate": ratios(seeds * rounds / rate, taken),
        }


def leap_growth(repeats):
    """Seconds for 8 seeds of `mixture` with d = 4, by the number of rounds."""
    for states in (8, 32):
        yield {"states": states} | {
            f"1e{e}": durations(repeats, "mixture", 8, 10**e, states=states, d=4, leap=0.05)
            for e in (6, 10, 14)
        }


def short_leaps(repeats):
    """Time over that of η = 0 at 10⁴ rounds, where epochs are too short to help."""
    for family, seeds, sizes in [
        ("hard", 512, {"d": 3}),
        ("mixture", 128, {}),
        ("mixture", 32, {"states": 32, "d": 4}),
    ]:
        times = {
            leap: durations(repeats, family, seeds, 10**4, radius_scale=0.1, leap=leap, **sizes)
            for leap in (0, 1e-6, 1e-3, 0.01, 0.05)
        }
        plain = statistics.median(times.pop(0))
        yield {"case": f"{family} {sizes or ''}"} | {
            f"η = {leap:g}": ratios(taken, plain) for leap, taken in times.items()
        }
