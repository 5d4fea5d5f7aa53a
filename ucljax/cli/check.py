"""`ucljax check`."""

import json as jsonlib
from typing import Any

import numpy as np

from ucljax.cli.context import allow_local_modules
from ucljax.envs.inspection import facts, sampled_facts, table_facts, trap_notice
from ucljax.sweeps.describing.cells import Cell, listed_cells
from ucljax.sweeps.describing.study import Study
from ucljax.sweeps.running.devices import hardware, simulating
from ucljax.sweeps.running.layout import check_model_fits

_SHOWN_PAIRS = 12


def command(source: str, json: bool, **options: Any) -> int:
    """Print the facts of a model; of seed 0's, for a random family."""
    allow_local_modules(source)
    with simulating():
        found = [_facts(cell) for cell in listed_cells(Study.parse({"family": source, **options}))]
    for model in found:
        print(jsonlib.dumps(model) if json else _describe(model))
    return 0


def _facts(cell: Cell) -> dict[str, Any]:
    if cell.family.table is None:
        check_model_fits(cell, hardware().memory)
        mdp = cell.first_model()
        return sampled_facts(mdp) if mdp.task.sources else facts(mdp)
    options: Any = cell.options
    return table_facts(cell.family.table(**options), options["gamma"], options["support"])


def _describe(model: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        if value is None:
            return "undecided, or no action is wrong"
        number: Any = {"float_kind": "{:.6g}".format, "int_kind": str, "str_kind": str}
        return np.array2string(
            np.asarray(value), 78, threshold=100, prefix=" " * 21, formatter=number
        )

    listed = {name: value for name, value in model.items() if name not in ("traps", "unavailable")}
    lines = [f"{name.replace('_', ' '):21}{text(value)}" for name, value in listed.items()]
    if "sources" in model:
        return "\n".join(
            [*lines, "left out: the smallest gap and traps, which need a list of states"]
        )
    pairs = [f"{'':21}state {s}, action {a}" for s, a in model["unavailable"][:_SHOWN_PAIRS]]
    pairs += [f"{'':21}..."] * (model["unavailable_pairs"] > _SHOWN_PAIRS)
    traps = trap_notice(model["traps"]) if model["traps"] else "no trap can be reached"
    return "\n".join([*lines, *pairs, traps])
