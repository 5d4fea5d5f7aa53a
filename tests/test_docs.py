"""The examples in the docs run."""

import re
import runpy
from pathlib import Path

import pytest

import ucljax
from tests.helpers import long, run_json

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        long("docs/interface.md"),
        "docs/sweeps.md",
        "docs/planners.md",
        "docs/models.md",
        "docs/unlisted.md",
    ],
)
def test_python_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {})
    assert capsys.readouterr().out


def test_the_study_file(tmp_path, capsys):
    (tmp_path / "study.toml").write_text(blocks("docs/sweeps.md", "toml")[0])
    lines = run_json(capsys, tmp_path / "study.toml", "--seeds", 2)
    assert [line["config"]["separation"] for line in lines] == [0.05, 0.005, 0.001]
    assert (tmp_path / "results" / "results.nc").exists()


@pytest.mark.long
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tutorial.py").write_text("\n".join(blocks("docs/tutorial.md", "python")), "utf-8")
    found = runpy.run_path("tutorial.py")
    assert (found["seen"].mistakes == found["run"].mistakes).all()
    assert found["last"]["covered"].all()
    published, weighted = found["last"]["mistakes"].mean("seed")
    assert 50 < published / weighted < 200
    assert {path.name for path in tmp_path.glob("*.png")} == {"ellipses.png", "mistakes.png"}


def test_every_public_function_has_an_example():
    modules = ucljax, ucljax.envs, ucljax.report
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    functions = {name: f for name, f in public.items() if callable(f) and not isinstance(f, type)}
    assert len(functions) > 40
    assert not [name for name, function in functions.items() if ">>>" not in function.__doc__]
