"""What each shortcut does to the results, on the same seeds as the thing it stands for."""

import tempfile

import ucljax
from benchmarks.common import excess, product

LEAPS = (0.2, 0.1, 0.05, 0.02)


def leap_bias(repeats):
    """The excess of leaping over round by round, in percent."""
    # Long enough for most of the mistakes to be made.
    for family, d, scale, seeds, rounds in [
        ("mixture", 4, 0.1, 1024, 30_000),
        ("mixture", 4, 1.0, 128, 500_000),
        ("hard", 3, 0.1, 8192, 10_000),
        ("hard", 3, 1.0, 256, 500_000),
    ]:
        options = {"d": d, "radius_scale": scale, "seeds": seeds, "rounds": rounds}
        data = ucljax.sweep(family, leap=[0, *LEAPS], epsilon=0.1, progress=False, **options)
        last = data.isel(round=-1, epsilon=0)
        for label, totals in [("N_0.1", last["mistakes"]), ("regret", last["regret"])]:
            yield {"family": family, "radius scale": scale, "rounds": rounds, "of": label} | {
                f"η = {leap}": excess(totals.sel(leap=leap), totals.sel(leap=0)) for leap in LEAPS
            }


def planner_effects(repeats):
    """What the tighter planners change, in percent of the closed form's result, at η = 0.2."""
    for family, options in [
        ("mixture", {"states": 4, "actions": 3, "d": 4, "radius_scale": 1.0, "seeds": 64}),
        ("mixture", {"states": 4, "actions": 3, "d": 4, "radius_scale": 0.1, "seeds": 64}),
        ("mixture", {"radius_scale": 0.1, "seeds": 8}),
        ("hard", {"d": 3, "radius_scale": 1.0, "seeds": 64}),
    ]:
        study = {"planner": "closed-form,row,exact", "rounds": 10**7, "leap": 0.2, "epsilon": 0.1}
        with tempfile.TemporaryDirectory() as out:
            closed, *tight = product(family, out=out, **study, **options)
            last = ucljax.load(out).isel(round=-1, epsilon=0)
        for line in tight:
            name = line["config"]["planner"]
            ours, theirs = last.sel(planner=name), last.sel(planner="closed-form")
            yield {
                "case": f"{family} {options}",
                "planner": name,
                "closed form's N_0.1": closed["mean_mistakes"][0],
                "N_0.1": excess(ours["mistakes"], theirs["mistakes"]),
                "regret": excess(ours["regret"], theirs["regret"]),
                "time, over the closed form's": closed["rounds_per_second"]
                / line["rounds_per_second"],
            }


def gaps(repeats):
    """The rollout gap's excess over the policy gap on the same trajectories, in percent."""
    for family, d, scale, rounds, leap in [
        ("mixture", 4, 0.1, 10**5, 0),
        ("mixture", 4, 0.1, 10**5, 0.05),
        ("mixture", 4, 1.0, 10**8, 0.05),
        ("hard", 3, 1.0, 10**6, 0),
        ("hard", 3, 1.0, 10**6, 0.05),
        ("hard", 3, 1.0, 10**9, 0.05),
    ]:
        options = {"d": d, "radius_scale": scale, "rounds": rounds, "leap": leap, "seeds": 128}
        study = {"gap": "rollout", "epsilon": [0.01, 0.1, 1], "rollout_probes": 8}
        last = ucljax.sweep(family, progress=False, **study, **options).isel(round=-1)
        row = {"family": family, "radius scale": scale, "rounds": rounds, "η": leap}
        for epsilon in study["epsilon"]:
            at = last.sel(epsilon=epsilon)
            undecided = (at["mistakes_high"] - at["mistakes_low"]).mean() / at["mistakes"].mean()
            change = excess(at["mistakes"], at["policy_mistakes"])
            row[f"N_{epsilon}"] = f"{change} ({float(undecided):.0%} undecided)"
        yield row | {"regret": excess(last["regret"], last["policy_regret"])}
