"""`ucljax check`."""

import json as jsonlib
from typing import Any

import numpy as np

from ucljax.cli.context import allow_local_modules
from ucljax.envs.inspection import facts, trap_notice
from ucljax.sweeps.describing.cells import cells_of
from ucljax.sweeps.describing.study import Study
from ucljax.sweeps.running.devices import hardware, simulating
from ucljax.sweeps.running.layout import check_model_fits


def command(source: str, json: bool, **options: Any) -> int:
    """Print the facts of a model; of seed 0's, for a random family."""
    allow_local_modules(source)
    with simulating():
        cells = cells_of(Study.parse({"family": source, **options}))
        for cell in cells:
            check_model_fits(cell, hardware().memory)
        found = [facts(cell.first_model()) for cell in cells]
    for model in found:
        print(jsonlib.dumps(model) if json else _describe(model))
    return 0


def _describe(model: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        if value is None:
            return "none found"
        number: Any = {"float_kind": "{:.6g}".format, "int_kind": str}
        return np.array2string(
            np.asarray(value), 78, threshold=100, prefix=" " * 21, formatter=number
        )

    lines = [
        f"{name.replace('_', ' '):21}{text(value)}"
        for name, value in model.items()
        if name != "traps"
    ]
    return "\n".join(
        [*lines, trap_notice(model["traps"]) if model["traps"] else "no trap can be reached"]
    )
