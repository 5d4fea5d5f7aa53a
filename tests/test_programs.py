"""Traced programs are kept between commands, and never outlive the code that made them."""

import jax
import numpy as np
import pytest

from ucljax.sweeps.describing.sources import names_own_code
from ucljax.sweeps.describing.study import Study
from ucljax.sweeps.running import programs
from ucljax.sweeps.running.programs import Program, kept_in

TRACES = []


class Scaled:
    """Each instance is new to JAX's caches, as a function is in a new process."""

    __name__ = "scaled"

    def __call__(self, arrays, factor):
        TRACES.append(1)
        return jax.tree.map(lambda array: factor * array, arrays)


def traces_in_a_command(folder, arrays, factor=2.0):
    TRACES.clear()
    with kept_in(folder):
        result = Program(Scaled())(arrays, factor)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, factor * b), result, arrays)
    return len(TRACES)


def test_a_program_is_traced_once_for_each_structure_shape_and_version(tmp_path, monkeypatch):
    row = np.arange(3.0)
    assert traces_in_a_command(tmp_path, {"a": row}) == 1
    assert traces_in_a_command(tmp_path, {"a": row + 1}, 5.0) == 0
    for other in ({"b": row}, {"a": row[:2]}, {"a": row.astype("float32")}):
        assert traces_in_a_command(tmp_path, other) == 1
    monkeypatch.setattr(programs, "_own_code", lambda: "edited")
    assert traces_in_a_command(tmp_path, {"a": row}) == 1


def test_a_damaged_program_is_traced_again_and_a_missing_folder_does_no_harm(tmp_path):
    traces_in_a_command(tmp_path, np.ones(2))
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert [traces_in_a_command(tmp_path, np.ones(2)) for _ in range(2)] == [1, 0]
    assert traces_in_a_command(tmp_path / "missing", np.ones(2)) == 1


@pytest.mark.parametrize(
    ("options", "own"),
    [
        ({"family": "Mixture", "agent": "UCLK,psrl"}, False),
        ({"family": "gym:FrozenLake-v1"}, False),
        ({"family": "models/lake.npz"}, False),
        ({"family": "mine:family"}, True),
        ({"family": "hard", "agent": "uclk,mine:agent"}, True),
        ({"family": "hard", "cell": [{"d": 2}, {"agent": "mine:agent"}]}, True),
    ],
)
def test_a_users_own_code_is_told_from_ours(options, own):
    assert names_own_code(Study.parse(options)) == own
