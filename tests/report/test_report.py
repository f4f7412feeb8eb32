"""`muster report`, as a file and in a browser."""

import html
import itertools
import re
import shlex
from pathlib import Path

import browsing
import fake_runs
import numpy as np
import pytest
from fake_runs import add_evaluation, append_row, make_run, make_sweep, result_with, trial

from muster.data.io.images import to_png
from muster.report import charts
from muster.runs import storage
from muster.runs.folder import RunFolder
from muster.runs.query import index

cli, browser, visit = fake_runs.cli, browsing.browser, browsing.visit
RATE = "optimizer.learning_rate"
SCRIPT = "</script><script>document.title='run'</script><img src=x>"


def render_page(cli, *arguments):
    cli("report", *arguments)
    return Path("report.html").read_text()


def parse_commands(page):
    return [shlex.split(html.unescape(line)) for line in re.findall("<code>(.*?)</code>", page)]


@pytest.fixture
def sweep(cli):
    trials = [
        trial(0, {"optimizer": "adam", RATE: 1e-4}, scores=[9.0]),
        trial(1, {"optimizer": "adam", RATE: 1e-2}, scores=[10.0]),
        trial(2, {"optimizer": "sgd", RATE: 1e-3}, scores=[-1.0]),
        trial(3, {"optimizer": "sgd", RATE: 1e-1}, "pruned", [11.0]),
        trial(4, {"optimizer": "sgd", RATE: 1.0}, "failed", error=f"Cannot set up {SCRIPT}"),
    ]
    make_sweep("sweeps/s", trials, command=["-m", "-cd", "my conf"], plugins=["mine.py"])
    best = RunFolder(Path("sweeps/s/001"))
    best.write_result(result_with(10.0, metrics={"AP": 10.0, f"AP/{SCRIPT}": 1.0, "AP/=1+1": 2.0}))
    append_row(best, {"step": 100, "split": "validation", f"AP/{SCRIPT}": 1.0})
    for step, width in ((50, 12), (100, 24)):
        best.write_image(step, "000", to_png(np.zeros((8, width, 3), np.uint8)))
    cli("runs", "sweeps/s/001", "--tag", SCRIPT, "--tag", "=1+1")


def test_commands_are_quoted_for_a_shell(cli):
    launch = {"command": ["data.path=it's here"], "resumes": [{"plugins": ["/my models.py"]}]}
    folder = make_run("runs/a $b", launch=launch)
    assert parse_commands(render_page(cli)) == [
        ["muster", "--config-path", str(folder.path), "--plugin", "/my models.py"],
        ["muster", "data.path=it's here"],
    ]


def test_a_trial_without_a_folder_has_its_cause_and_its_command(cli, sweep):
    page = render_page(cli, "sweeps/s")
    assert "Cannot set up &lt;/script&gt;" in page
    assert SCRIPT not in page
    alone = f"muster task=detection optimizer=sgd {RATE}=1.0 --config-dir 'my conf'"
    assert [*shlex.split(alone), "--plugin", "mine.py"] in parse_commands(page)


def test_the_selection_flags_apply(cli, sweep):
    page = render_page(cli, "--where", "optimizer=sgd", "--top", "1", "--show", "model.channels")
    assert re.findall('<td title="(.*?)"', page) == ["sweeps/s/002"]
    assert ">model.channels</button>" in page


def test_several_objectives_are_each_charted_with_the_pareto_front(cli):
    trials = [trial(n, {RATE: n + 1}, scores=[0.1 * n, 5.0 + n]) for n in range(3)]
    objectives = [{"metric": "AP", "goal": "max"}, {"metric": "loss", "goal": "min"}]
    make_sweep("sweeps/s", trials, objectives=objectives, pareto=[0, 2])
    assert "Pareto front: 002, 000." in render_page(cli)
    scatters = charts.make_scatters(index.find_runs([]))
    assert [(chart["x"], chart["y"]) for chart in scatters] == [
        ("AP (max)", "loss (min)"),
        (RATE, "AP (max)"),
        (RATE, "loss (min)"),
    ]
    assert scatters[2]["points"] == [[0, 1, 5.0], [1, 2, 6.0], [2, 3, 7.0]]


def test_a_sweep_over_metrics_charts_each_trial_under_its_own(cli):
    objectives = [{"metric": "AP", "goal": "max"}, {"metric": "accuracy", "goal": "max"}]
    make_sweep(
        "sweeps/s", [trial(0, {"task": "classification"}, scores=[0.9])], objectives=objectives
    )
    RunFolder(Path("sweeps/s/000")).write_result(result_with(0.9, metric="accuracy"))
    assert [chart["y"] for chart in charts.make_scatters(index.find_runs([]))] == ["accuracy"]


def test_a_long_curve_is_subsampled_and_keeps_its_ends(cli):
    folder = make_run("runs/a", None)
    for step in range(1, 1001):
        append_row(folder, {"step": step, "split": "train", "loss": 1 / step})
    points = charts.read_curves(index.find_runs([])[0])["train/loss"]
    assert (points[0], points[-1]) == ((1, 1.0), (1000, 0.001))
    assert len(points) <= 201


def test_damaged_images_and_rows_are_left_out(cli):
    folder = make_run("runs/a")
    folder.write_image(50, "000", b"no picture")
    storage.append(folder.path / "metrics.jsonl", b'3\n{"step": "x"}\n{"st')
    assert "Leaving out the images" in cli("report").err
    assert "Best: runs/a" in Path("report.html").read_text()


def test_mistakes_write_nothing(cli):
    assert "There are no runs" in cli("report", status=2).err
    make_run("runs/a")
    assert "ends in .html" in cli("report", "-o", "runs/a/result.json", status=2).err
    assert "cannot write" in cli("report", "-o", "runs/a/result.json/x.html", status=2).err
    assert not list(Path().rglob("*.html"))


@pytest.fixture
def show(cli, visit, tmp_path):
    """Opens a report away from its runs."""

    def open_report(*arguments):
        cli("report", "-o", str(file := tmp_path / "sent" / "page.html"), *arguments)
        return visit(file)

    return open_report


@pytest.mark.slow
def test_the_ranking_sorts_by_number_in_a_browser(sweep, show):
    page = show()
    names = page.locator(".ranking tbody td:nth-child(2)")
    assert names.all_text_contents() == ["001", "000", "002", "003", "004"]
    page.get_by_role("button", name="score").click()
    assert names.all_text_contents() == ["002", "000", "001", "003", "004"]
    page.get_by_role("button", name="score").click()
    assert names.all_text_contents() == ["003", "001", "000", "002", "004"]


@pytest.mark.slow
def test_charts_and_images_are_drawn_in_a_browser(sweep, show):
    page = show()
    lines = page.locator(".curves figure").first.locator("polyline")
    assert lines.count() == 4
    page.get_by_label("Draw 003").uncheck()
    assert lines.count() == 3
    page.get_by_label("Logarithmic").check()
    assert lines.count() == 2  # One score is negative.
    titles = page.locator(".scatters figcaption").all_text_contents()
    assert titles == ["AP against optimizer", f"AP against {RATE}"]
    dots = page.locator(".scatters figure").last.locator("circle")
    across = sorted(float(dot.get_attribute("cx")) for dot in dots.all())
    assert np.diff(across) == pytest.approx([across[1] - across[0]] * 3, abs=0.2)  # by decades
    assert page.locator(".changed").all_text_contents() == ["sgd", "sgd", "0.0001", "0.001", "0.1"]
    assert page.locator(".images img").evaluate("image => image.naturalWidth") == 12  # best step


@pytest.mark.slow
def test_markup_and_formulas_stay_text_in_a_browser(sweep, show):
    page = show()
    page.locator("select").first.select_option(f"validation/AP/{SCRIPT}")
    assert page.title() == "All runs · Muster"
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 1)
    assert page.locator(".best td").last.text_content() == f"{SCRIPT}, =1+1"
    metric_names = page.locator(".metrics tbody th").all_text_contents()
    assert metric_names == ["AP", f"AP/{SCRIPT}", "AP/=1+1"]


@pytest.mark.slow
def test_unusual_selections_draw_without_error_in_a_browser(cli, show):
    make_run("runs/zero", 0.0)
    make_run("runs/elsewhere", 0.9, data="cars")
    make_run("runs/unscored", None, status="diverged", data="boats")
    storage.write_atomic(make_run("runs/damaged").path / "result.json", b"")
    page = show()
    assert page.locator("section").count() == 4
    assert "different data" in page.locator(".warning").text_content()
    assert not any("NaN" in svg.inner_html() for svg in page.locator("svg").all())


@pytest.fixture
def study(cli):
    """A search over two settings and two seeds, in which only the learning rate matters."""
    rates, widths = (1e-4, 1e-3, 1e-2), (8, 16, SCRIPT)
    cells = enumerate(itertools.product(rates, widths, (0, 1)))
    trials = [
        trial(
            n,
            {RATE: rate, "model": width, "seed": seed},
            scores=[np.log10(rate) / 10 + 0.8 + 0.02 * seed + 1e-4 * n],
        )
        for n, (rate, width, seed) in cells
    ]
    make_sweep("sweeps/s", trials)
    parent = make_run(
        "runs/moved",
        launch={"muster_sha256": "0", "pretrained": [{"source": SCRIPT, "revision": "abc"}]},
    )
    link = {"key": "task.teacher", "run": "/gone", "launch_id": parent.launch_id()}
    for child in (RunFolder(Path("sweeps/s", name)) for name in ("016", "017")):
        child.write_environment(child.environment() | {"parents": [link]})
    add_evaluation(child, "test", {"AP": 0.25})


def test_a_groups_curve_is_the_mean_and_deviation_over_the_steps_that_all_runs_cover():
    curves = [
        {"loss": [(1, 4.0), (2, 2.0), (4, 1.0)], "own": [(1, 0.0)]},
        {"loss": [(1, 6.0), (3, 2.0)]},
    ]
    assert charts.merge_curves(curves) == {
        "loss": [(1, 5.0, 1.41), (2, 3.0, 1.41), (3, 1.75, 0.354)]
    }


@pytest.mark.slow
def test_groups_importances_lineage_and_test_scores_show_in_a_browser(study, show):
    page = show("sweeps/s")
    groups = page.locator(".groups")
    assert groups.locator("h2").text_content() == "Groups by max AP on pets"
    assert groups.locator("tbody tr").count() == 9
    assert {SCRIPT, "0.6117 ± 0.0142", "0.2500 (n=1)"} < {
        *groups.locator(".best td").all_text_contents()
    }
    bands = groups.locator(".curves figure").first.locator("polygon")
    assert bands.count() == 8 and bands.first.bounding_box()["height"] > 5
    groups.get_by_role("checkbox").first.uncheck()
    assert bands.count() == 7
    groups.get_by_role("button", name="AP", exact=True).click()
    assert groups.locator("tbody td").first.text_content() == "9"
    shares = page.locator(".importances tr").all_inner_texts()
    assert shares[0].split()[0] == RATE and int(shares[0].split()[1][:-1]) > 90
    assert page.locator(".ancestor").all_text_contents() == [
        "task.teacher: runs/moved (moved here since)",
        f"pretrained: {SCRIPT} (revision abc)",
    ]
    assert page.get_by_role("button", name="test.AP").count() == 2
