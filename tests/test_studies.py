"""The published study files are valid, and hold fixed what they say."""

from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from ucljax.sweeps.describing.cells import cells_of
from ucljax.sweeps.describing.study import Study, options_of

ROOT = Path(__file__).parents[1]


def study(path):
    options = options_of(path, [*Study.model_fields, "report"])
    assert options.pop("report")
    return Study.parse(options)


@pytest.mark.parametrize("path", sorted(ROOT.glob("studies/*.toml")), ids=lambda path: path.stem)
def test_each_study_is_valid_and_documented(path):
    assert len(cells_of(study(path))) > 1
    assert f"studies/{path.name}" in (ROOT / "docs" / "studies.md").read_text(encoding="utf-8")


def test_the_lines_in_d_and_h_share_one_gap():
    for grid in study(ROOT / "studies" / "scaling.toml").grids()[1:]:
        (d,), (gamma,), (separation,) = (grid[name] for name in ("d", "gamma", "separation"))
        p = 1 - gamma
        best, flipped = (
            gamma * q / p / (p + gamma * p + gamma * q)
            for q in (p + separation, p + separation * (d - 3) / (d - 1))
        )
        assert_allclose(best - flipped, 0.2, rtol=1e-3)
