"""What is stored of a `Run`. A new measurement needs a field there and a row here."""

from typing import NamedTuple


class Measurement(NamedTuple):
    """A variable of the dataset."""

    dims: tuple[str, ...]  # after the seed
    description: str
    real: bool = False  # or a count
    optional: bool = False  # in a dataset only if some run has it


_ROUND, _EPSILON = ("round",), ("round", "epsilon")
_PROBING = "standard error from probing only some rounds"
_EXTRA = {"real": True, "optional": True}

MEASUREMENTS = {
    "mistakes": Measurement(_EPSILON, "rounds whose policy gap, or rollout gap, exceeds epsilon"),
    "regret": Measurement(_ROUND, "sum of the gaps", real=True),
    "suboptimal": Measurement(_ROUND, "rounds with any gap beyond rounding"),
    "covered": Measurement(_ROUND, "1 if theta lay in every active set at every checkpoint so far"),
    "ok": Measurement(_ROUND, "1 if there was no NaN, unconverged plan or overflow"),
    "active_levels": Measurement(_ROUND, "levels in use"),
    "overflow": Measurement(_ROUND, "samples that belonged past the last level"),
    "plans": Measurement(_ROUND, "plans made"),
    "sweeps": Measurement(_ROUND, "sweeps of the planner"),
    "unconverged_plans": Measurement(_ROUND, "plans that hit the limit of sweeps"),
    "level_samples": Measurement(("level",), "samples assigned to each level by the last round"),
    "smallest_gap": Measurement((), "least gap of a single wrong action", real=True),
    "distance_from_span": Measurement(
        (), "greatest total variation from the features' fit", real=True, optional=True
    ),
    "empty_sets": Measurement(_ROUND, "levels found without a valid kernel", optional=True),
    "n_epsilon": Measurement(_EPSILON, "the theorem's count, right on average", **_EXTRA),
    "n_epsilon_error": Measurement(_EPSILON, _PROBING, **_EXTRA),
    "n_epsilon_step": Measurement(_EPSILON, "about what one more probe could add", **_EXTRA),
    "value_error": Measurement(_ROUND, "worst error of the agent's values within reach", **_EXTRA),
    "reachable_gap": Measurement(_ROUND, "worst policy gap within reach", **_EXTRA),
    "integration_error": Measurement(_ROUND, "two standard errors of the gaps", **_EXTRA),
    "mistakes_error": Measurement(_EPSILON, _PROBING, **_EXTRA),
    "regret_error": Measurement(_ROUND, _PROBING, **_EXTRA),
    "mistakes_low": Measurement(_EPSILON, "mistakes if no undecided probe is one", optional=True),
    "mistakes_high": Measurement(_EPSILON, "mistakes if each undecided probe is", optional=True),
    "policy_mistakes": Measurement(_EPSILON, "mistakes by the policy gap", optional=True),
    "policy_regret": Measurement(_ROUND, "sum of the policy gaps", **_EXTRA),
}
