"""The variables of a dataset of results."""

# name: (the dimensions after the seed, description)
VARIABLES = {
    "mistakes": (("round", "epsilon"), "rounds whose gap exceeds epsilon"),
    "regret": (("round",), "sum of the gaps"),
    "suboptimal": (("round",), "rounds with any gap beyond rounding"),
    "covered": (("round",), "1 if theta lay in every active set at every checkpoint so far"),
    "ok": (("round",), "1 if there was no NaN, unconverged plan or overflow"),
    "active_levels": (("round",), "levels in use"),
    "overflow": (("round",), "samples that belonged past the last level"),
    "plans": (("round",), "plans made"),
    "sweeps": (("round",), "sweeps of the planner"),
    "unconverged_plans": (("round",), "plans that hit the limit of sweeps"),
    "level_samples": (("level",), "samples assigned to each level by the cell's last round"),
    "smallest_gap": ((), "least gap of a single wrong action"),
}
TIGHTENING_VARIABLES = {
    "empty_sets": (("round",), "levels that a sweep found without a valid kernel"),
}
ROLLOUT_VARIABLES = {
    "mistakes_error": (("round", "epsilon"), "standard error from probing only some rounds"),
    "regret_error": (("round",), "standard error from probing only some rounds"),
    "mistakes_low": (("round", "epsilon"), "mistakes if no undecided probe is one"),
    "mistakes_high": (("round", "epsilon"), "mistakes if every undecided probe is one"),
    "policy_mistakes": (("round", "epsilon"), "rounds whose policy gap exceeds epsilon"),
    "policy_regret": (("round",), "sum of the policy gaps"),
}
ALL_VARIABLES = VARIABLES | TIGHTENING_VARIABLES | ROLLOUT_VARIABLES
# The others are counts.
REAL = ("regret", "smallest_gap", "mistakes_error", "regret_error", "policy_regret")
