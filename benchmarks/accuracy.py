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
        options = {"d": d, "radius_scale": scale, "seeds": seeds, "rounds": rounds, "gap": "policy"}
        data = ucljax.sweep(family, leap=[0, *LEAPS], epsilon=0.1, progress=False, **options)
        last = data.isel(round=-1, epsilon=0)
        for label, totals in [("policy count", last["mistakes"]), ("regret", last["regret"])]:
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
    """N_ε by default, with 1,024 seeds, beside the policy count and a heavily probed reference."""
    for family, d, scale, rounds, leap in [
        ("hard", 3, 0.1, 10**4, 0),
        ("hard", 3, 1.0, 10**12, 0.05),
        ("mixture", 4, 0.1, 10**4, 0),
        ("mixture", 4, 0.1, 10**12, 0.05),
    ]:
        options = {"d": d, "radius_scale": scale, "rounds": rounds, "leap": leap}
        options |= {"epsilon": [0.01, 0.1], "seeds": 1024}
        plain, ours = (product(family, gap=gap, **options)[0] for gap in ("policy", "theorem"))
        heavy = {"gap": "rollout", "rollout_forks": 64, "rollout_probes": 1, "seeds": 128}
        (reference,) = product(family, **options | heavy)
        row = {"family": family, "radius scale": scale, "rounds": float(rounds), "η": leap}
        row["time"] = plain["rounds_per_second"] / ours["rounds_per_second"]
        for i, epsilon in enumerate(options["epsilon"]):
            mean, error = ours["mean_n_epsilon"][i], ours["n_epsilon_standard_error"][i]
            row[f"N_{epsilon} over the policy count"] = mean / ours["mean_mistakes"][i]
            row[f"its standard error at {epsilon}"] = f"{error / mean:.1%}"
            row[f"the reference's at {epsilon}"] = (
                reference["mean_n_epsilon"][i] / reference["mean_policy_mistakes"][i]
            )
        yield row


def quantiles(repeats):
    """The scaled 95% quantile of N_ε over that of the same 100 runs, each probed densely."""
    for family, d in [("hard", 3), ("mixture", 4)]:
        options = {"d": d, "radius_scale": 0.1, "rounds": 5000, "epsilon": [0.01, 0.1]}
        dense = {"gap": "rollout", "rollout_forks": 16, "rollout_probes": 16, "seeds": 100}
        last = ucljax.sweep(family, progress=False, **options, **dense).isel(round=-1)
        theorem, policy = last["n_epsilon"], last["policy_mistakes"]
        scaled = policy.quantile(0.95, "seed") * theorem.mean("seed") / policy.mean("seed")
        ratio = (scaled / theorem.quantile(0.95, "seed")).values
        yield {"family": family, "ε = 0.01": float(ratio[0]), "ε = 0.1": float(ratio[1])}
