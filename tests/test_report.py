"""The figures, the page and the commands that write them."""

import base64
import csv
import itertools
import json
import re
import shutil
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose

from tests.helpers import refusal
from tests.synthetic import dataset, grid, three_lines
from tests.test_docs import blocks
from ucljax import report
from ucljax.cli.main import main
from ucljax.report import page
from ucljax.report.contents import topics
from ucljax.report.results import results_of

STORE = Path(__file__).parent / "data" / "format-1"
HOSTILE = ["_hidden", r"$\nonsense{$", "<script>alert(1)</script>", "=1+1"]


@pytest.fixture
def store(tmp_path):
    return shutil.copytree(STORE, tmp_path / "results")


@pytest.fixture
def undrawn(monkeypatch):
    """Rendering takes most of a report's time, and these tests are about the rest."""
    monkeypatch.setattr(page, "_render", lambda topic, panel: {"png": b"", "pdf": b""})


def drawn(figure, data, *arguments, **options):
    ax = Figure().add_subplot()
    figure(data, ax, *arguments, **options)
    return ax


def key(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def notes(ax):
    return " ".join(text.get_text() for text in ax.texts).replace("\n", " ")


def lines(ax, **style):
    matching = (
        line for line in ax.lines if all(mpl.artist.get(line, k) == v for k, v in style.items())
    )
    return [line.get_xydata() for line in matching]


def slope(points):
    return np.polyfit(*np.log(points).T, 1)[0]


def test_mistakes_against_epsilon():
    data = dataset([{"separation": 0.9}], seeds=40, epsilons=[1.0, 0.01, 0.1], mean=lambda _: 1e4)
    ax = drawn(report.mistakes_against_epsilon, data)
    last = data["mistakes"].isel(cell=0, round=-1).sortby("epsilon")
    assert_allclose(lines(ax, linestyle="-")[0].T, [last["epsilon"], last.mean("seed")])
    assert_allclose(lines(ax, linestyle="--")[0][:, 1], np.sort(last, axis=0)[37])
    assert slope(*lines(ax, linestyle=":")) == pytest.approx(-2)
    assert "Too few seeds for a quantile" in notes(
        drawn(report.mistakes_against_epsilon, data.isel(seed=range(19)))
    )


def test_lines_have_their_laws_and_the_theorems_guides():
    data = dataset(three_lines(), noise=0)
    for ax, slopes in [
        (drawn(report.envelope, data), [-2, -2, -2]),
        (drawn(report.against_option, data, "d", "suboptimal"), [1.5, 1.5, 2]),
        (drawn(report.against_option, data, "gamma"), [4, 4, 4, 6]),
    ]:
        found = [
            points for style in ("-", "--", ":", "-.") for points in lines(ax, linestyle=style)
        ]
        assert_allclose(list(map(slope, found)), slopes, atol=1e-3)
        points, law, guide = found[:3]
        assert_allclose(np.sort(law[[0, -1]], axis=0), np.sort(points[[0, -1]], axis=0), rtol=1e-3)
        # A guide lies below the data, and so does not read as a bound.
        assert (np.log(guide[:, 1]) < np.interp(np.log(guide[:, 0]), *np.log(points).T)).all()
    assert ax.get_title("left") == "d = 3, smallest gap ≈ 0.0333"


def test_lower_bounds_are_marked():
    data = dataset(grid(d=[2, 3, 4]))
    data["mistakes"][1, :, -1] *= 2
    ax = drawn(report.against_option, data, "d", epsilon=0.01)
    assert lines(ax, marker="^")[0][:, 0].tolist() == [3]
    assert lines(ax, marker="o")[0][:, 0].tolist() == [2, 4]
    assert "not settled: a lower bound" in key(ax)


def test_every_limit_of_a_fit_is_on_its_figure():
    data = dataset(grid(agent=["one", "other"], d=[2, 3, 4]))
    data["mistakes"][1, :, -1] *= 2
    ax = drawn(report.against_option, data, "d", epsilon=0.01)
    fits = [f for f in report.statistics(data, epsilon=0.01)["fits"] if f["quantity"] == "mistakes"]
    limits = [limit for fit in fits for limit in fit["caveats"] + fit["excluded"]]
    assert {"two points cannot show that the law is a power", "d = 3: not settled"} < set(limits)
    assert all(limit[1:] in notes(ax) for limit in limits)
    assert "one: two points" in notes(ax)
    assert "other: two points" not in notes(ax)


@pytest.mark.parametrize("figure", [report.against_option, report.agents])
@pytest.mark.parametrize("rare", [0, 1, 3])
def test_zeros_and_wide_intervals_stay_on_the_axis(figure, rare):
    data = dataset(grid(d=[2, 3, 4], agent=["one", "other"]))
    data["mistakes"][0, rare:] = 0
    ax = drawn(figure, data, *["d"] * (figure is report.against_option), epsilon=0.01)
    marks = [line.get_xydata() for line in ax.lines if line.get_marker() in tuple("osD")]
    assert sum(map(len, marks)) == 6
    marks += [path.vertices for band in ax.collections for path in band.get_paths()]
    inside = (ax.transData - ax.transAxes).transform(np.concatenate(marks))
    assert ((inside >= 0) & (inside <= 1)).all()


def test_the_key_and_the_notes_leave_the_width_to_the_axis():
    figure = Figure((4.5, 6), layout="constrained")
    data = dataset(grid(agent=["a long name for an agent", "other"], d=[2, 3]))
    report.against_option(data, ax := figure.add_subplot(), "d")
    figure.draw_without_rendering()
    assert ax.get_position().width > 0.75
    below = [artist.get_window_extent() for artist in (ax.xaxis.label, ax.get_legend(), *ax.texts)]
    assert all(upper.y0 >= lower.y1 - 1 >= 0 for upper, lower in itertools.pairwise(below))


def test_an_agent_can_be_renamed(store, capsys, undrawn):
    data = dataset(grid(agent=["mine:agent", "upac-uclk"]))
    named = report.renamed(report.renamed(data, {"mine:agent": "Mine"}), {"upac-uclk": "Theirs"})
    assert key(drawn(report.against_rounds, named)) == ["Mine", "Theirs"]
    (row,) = report.statistics(named)["differences"]
    assert (row["agent"], row["reference"]) == ("Theirs", "Mine")
    with pytest.raises(ValueError, match="name of its own"):
        report.renamed(data, {"mine:agent": "upac-uclk"})
    assert main(["report", str(store), "--json", "--rename", "upac-uclk = UPAC, η=1"]) == 0
    assert json.loads(capsys.readouterr().out)["cells"][0]["options"]["agent"] == "UPAC, η=1"
    assert "choose from upac-uclk" in refusal(capsys, "report", store, "--rename", "upac=A")
    assert "AGENT=NAME" in refusal(capsys, "report", store, "--rename", "A")


def test_the_page_opens_on_the_law_with_the_most_points():
    cells = [*grid(gamma=[0.8, 0.95]), *grid(d=[2, 3, 4, 5])]
    assert topics(results_of(dataset(cells)))[0][0].name == "mistakes-vs-d"
    faint = dataset(cells, mean=lambda _: 5)
    assert topics(results_of(faint))[0][0].name == "mistakes-vs-epsilon"


def test_thirty_values_of_d_share_a_colour_bar():
    ax = drawn(report.against_rounds, dataset(grid(d=range(2, 32))), "regret")
    assert len({tuple(line.get_color()) for line in ax.lines if line.get_linestyle() == "-"}) == 30
    assert [bar.get_ylabel() for bar in ax.child_axes] == ["d"]
    assert len(key(ax)) == 1


def test_comparisons_show_coverage():
    data = dataset(grid(agent=["upac-uclk", "psrl"], radius_scale=[0.0, 0.1, 1.0]), seeds=1000)
    data["covered"][0], data["covered"][1, 0], data["covered"][3:] = 0, 0, np.nan
    shown = [text.get_text() for text in drawn(report.agents, data).texts]
    assert shown == ["coverage", "0%", "99%", "100%", *["n/a"] * 3]
    ax = drawn(report.against_option, data, "radius_scale", "regret")
    assert key(ax) == ["upac-uclk, coverage 0–100%", "psrl, coverage n/a"]
    ax = drawn(report.coverage, data, "radius_scale")
    assert_allclose(lines(ax, linestyle="-"), [[[0, 0], [0.1, 0.999], [1, 1]]])
    assert_allclose(lines(ax, linestyle=":")[0][:, 1], 0.95)


def test_names_are_drawn_as_written():
    data = dataset(grid(agent=HOSTILE))
    for figure in (report.samples_per_level, report.agents, report.coverage):
        ax = drawn(figure, data)
        ax.figure.draw_without_rendering()  # raises on the second name, if it is read as math
        shown = [text.get_text().replace(r"\$", "$") for text in ax.findobj(Text)]
        assert all(any(text.startswith(name) for text in shown) for name in HOSTILE)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", ["zero", "broken"])
def test_figures_with_nothing_to_draw(fault, tmp_path):
    data = dataset(grid(d=[2, 3], agent=["a", "b"]), seeds=1, mean=lambda _: 0)
    if fault == "broken":
        data["regret"][:] = np.nan
    results = results_of(data)
    for topic, _ in topics(results):
        if "regret" not in topic.name:
            ax = drawn(topic.draw, results.only(topic.panels[0]))
            ax.figure.draw_without_rendering()
            assert ax.has_data() == (fault == "zero")
    if fault == "broken":  # an empty panel is left out
        report.write_report(data, tmp_path)
        assert not list(tmp_path.glob("*.png"))


def test_panels_follow_the_lines_of_a_study_and_count_what_they_omit():
    def first_topic(cells):
        found = topics(results_of(dataset(cells, seeds=2)))
        return next(pair for pair in found if pair[0].name == "mistakes-vs-epsilon")

    topic, omitted = first_topic(three_lines())
    varied = [
        {n for n in ("d", "gamma") if len({c.options[n] for c in p}) > 1} for p in topic.panels
    ]
    assert (varied, omitted) == ([{"d"}, {"gamma"}, set()], 0)
    topic, omitted = first_topic(grid(d=range(2, 12), gamma=np.arange(1, 10) / 10))
    assert [len(panel) for panel in topic.panels] == [10] * len(topic.panels)
    assert omitted == 90 - 10 * len(topic.panels) > 0
    crowded = dataset(grid(agent="abc", d=[4, 8], radius_scale=np.arange(1, 11) / 10), seeds=2)
    (envelope,) = (t for t, _ in topics(results_of(crowded)) if t.name == "envelope")
    assert max(map(len, envelope.panels)) <= 10


def test_names_stay_text_on_the_page_and_in_tables(tmp_path, undrawn):
    data = dataset(grid(agent=HOSTILE, **{"../<b>": [1, 2, 3]})).assign_attrs(family=HOSTILE[2])
    report.write_report(data, tmp_path)
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in html
    assert not re.search("<script|/<b>", html)
    for name in ("cells", "differences"):
        with (tmp_path / f"{name}.csv").open(encoding="utf-8") as file:
            entries = {entry for row in csv.reader(file) for entry in row}
        assert "'=1+1" in entries
        assert not any(entry.startswith("=") for entry in entries)
    assert all(re.fullmatch(r"[\w.-]+", path.name) for path in tmp_path.iterdir())


def test_the_command_writes_everything(store, capsys):
    settings = dict.copy(mpl.rcParams)  # unlike its own methods, this picks no backend
    assert main(["report", str(store), "--json", "--epsilon", "1"]) == 0
    printed, folder = capsys.readouterr(), store / "report"
    found = json.loads(printed.out)
    assert found == json.loads((folder / "statistics.json").read_text())
    assert found["epsilon"] == 1
    assert printed.err.endswith(f"{folder / 'report.html'}\n")

    html = (folder / "report.html").read_text(encoding="utf-8")
    embedded = re.findall(r'(?:src|href)="([^"]*)"', html)
    pictures = sorted(folder.glob("*.png"))
    assert {
        base64.b64decode(source.removeprefix("data:image/png;base64,")) for source in embedded
    } == {picture.read_bytes() for picture in pictures}
    assert {"mistakes-vs-H", "envelope", "coverage"} < {picture.stem for picture in pictures}
    for picture in pictures:
        assert b"/FontFile2" in picture.with_suffix(".pdf").read_bytes()  # TrueType, embedded
    assert all(words in html for words in ("Too few seeds", "Not settled", "≥&nbsp;"))
    assert dict.copy(mpl.rcParams) == settings


def test_only_stale_files_of_a_report_are_replaced(tmp_path, undrawn):
    report.write_report(dataset(grid(d=[2, 3])), tmp_path)
    shutil.copy(tmp_path / "mistakes-vs-d.pdf", tmp_path / "kept.pdf")
    report.write_report(dataset([{}]), tmp_path)
    assert not [*tmp_path.glob("*-vs-d.*"), *tmp_path.glob("fits.csv")]
    assert (tmp_path / "kept.pdf").exists()

    (tmp_path / "fits.csv").write_text("mine")
    with pytest.raises(ValueError, match=r"fits\.csv is not from an earlier report"):
        report.write_report(dataset(grid(d=[2, 3])), tmp_path)
    assert (tmp_path / "fits.csv").read_text() == "mine"


def test_a_netcdf_file_and_an_unfinished_store(store, capsys, undrawn):
    assert main(["report", str(shutil.copy(store / "results.nc", store / "copy.nc"))]) == 0
    assert "Unfinished" not in (store / "copy-report" / "report.html").read_text(encoding="utf-8")
    (store / "results.nc").unlink()
    next(store.glob("parts/*/*.npz")).unlink()
    assert main(["report", str(store), "--out", str(store / "a" / "b")]) == 0
    assert "Unfinished" in (store / "a" / "b" / "report.html").read_text(encoding="utf-8")


def test_bad_input(store, capsys, undrawn):
    assert "holds no ucljax results" in refusal(capsys, "report", store / "absent")
    assert "netCDF" in refusal(capsys, "report", store / "ucljax-store.json")
    for epsilon in ("0.5", "nan"):
        assert "have 0.1, 1" in refusal(capsys, "report", store, "--epsilon", epsilon)
    assert "in the way" in refusal(capsys, "report", store, "--out", store / "results.nc")
    for part in [store / "results.nc", *store.glob("parts/*/*.npz")]:
        part.unlink()
    assert "nothing to report" in refusal(capsys, "report", store)
    assert not (store / "report").exists()


def test_run_can_end_with_a_report(store, capsys, undrawn):
    """The store already holds this study, so nothing is compiled."""
    (study := store.with_name("study.toml")).write_text(
        'family = "hard"\nd = 3\ngamma = [0.8, 0.9]\nradius_scale = 0.1\nseeds = 2\n'
        'rounds = 100\nepsilon = [0.1, 1]\nout = "results"\nreport = true\n'
    )
    assert main(["run", str(study), "--json"]) == 0
    printed = capsys.readouterr()
    assert len([json.loads(line) for line in printed.out.splitlines()]) == 2
    assert Path(printed.err.splitlines()[-1].removeprefix("The report is in ")).is_file()


def test_the_manuals_example(store, monkeypatch, capsys, undrawn):
    monkeypatch.chdir(store.parent)
    (example,) = blocks("docs/report.md", "python")
    exec(example + "plt.close(figure)", {})
    assert "exponent" in capsys.readouterr().out
    assert Path("paper/report.html").exists()


@pytest.mark.filterwarnings("error")
def test_gaps_that_differ_by_rounding_get_a_usable_axis():
    data = dataset(grid(agent=["one", "other"]))
    data["smallest_gap"][:] = np.array([[0.41], [np.nextafter(0.41, 1)]])
    low, high = drawn(report.envelope, data).get_xlim()
    assert low < 0.3 < 0.6 < high


def test_a_report_without_a_store_names_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["run", "hard", "--d=3", "--seeds=8", "--rounds=100", "--report"]) == 0
    assert (tmp_path / "results-hard" / "report" / "report.html").exists()


def test_a_users_own_variables_are_left_alone():
    data = dataset(grid(d=[2, 3, 4]))
    extended = data.assign(mine=("repeat", [1.0, 2.0]))
    assert json.dumps(report.statistics(extended)) == json.dumps(report.statistics(data))
