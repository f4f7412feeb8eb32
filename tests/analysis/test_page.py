# ruff: noqa: F811 (fixtures)
"""The page of `muster analyze`, in Chromium."""

import shutil
from pathlib import Path

import pytest
from browsing import browser, visit  # noqa: F401
from small_tasks import small_run
from trained import BRIEF, analyzed, classifier, detector  # noqa: F401

import muster

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


def read_matrix(page):
    labels = page.locator("#matrix button").evaluate_all("all => all.map(x => x.ariaLabel)")
    return {
        cell: int(count) for cell, _, count in (x.rpartition(": ") for x in labels) if count != "0"
    }


def name_cells(found, none):
    return {
        f"{x['truth'] or none} as {x['predicted'] or none}": x["count"] for x in found["confusion"]
    }


def test_the_slider_gives_the_commands_counts_and_a_cell_its_examples(detector, visit, capsys):
    page = visit(Path(analyzed(capsys, detector, "--output", "page")["page"]))
    seen = []
    for step in (10, 45):
        found = analyzed(capsys, detector, "--threshold", step / 100, "--output", "other")
        page.get_by_label("Threshold").fill(str(step))
        seen.append(read_matrix(page))
        assert seen[-1] == name_cells(found, "background")
        assert (
            f"recall {found['operating_point']['recall']:.3f}"
            in page.locator("#overall").inner_text()
        )
    assert seen[0] != seen[1]

    page.get_by_label("Threshold").fill("10")
    for cell, kind in (("wide as wide", "hit"), ("background as wide", "alarm")):
        page.get_by_label(f"{cell}: ").click()
        assert page.locator(f"#examples g.{kind}:not(.dimmed)").count() == seen[0][cell]
    colours = page.locator("#examples rect").evaluate_all(
        "all => all.map(x => [x.parentNode.classList[0], getComputedStyle(x).stroke])"
    )
    assert len({kind for kind, _ in colours}) == len({colour for _, colour in colours}) > 1


def test_class_and_file_names_stay_text(classifier, visit, capsys):
    data = Path(shutil.copytree(classifier.parent / "swatches", "swatches"))
    for file in list((data / "7").iterdir()):
        file.rename(file.with_name(MARKUP + file.name))
    (data / "7").rename(data / MARKUP)
    options = ["data.image_size=16", "model.width=4", "trainer.steps=6", "trainer.batch_size=8"]
    run = muster.train("task=classification", f"data.path={data}", *options, *BRIEF)["run_dir"]
    page = visit(Path((found := analyzed(capsys, run))["page"]))
    assert read_matrix(page) == name_cells(found, "none")
    page.locator("#matrix tbody tr", has_text=MARKUP).locator("button:enabled").first.click()
    names = page.locator("#examples figcaption b").all_inner_texts()
    assert names and all(name.startswith(f"{MARKUP}/{MARKUP}") for name in names)
    assert page.locator("img").count() == len(names) and not page.locator("img[src=x]").count()


def test_every_kind_of_page_fits_a_laptop_and_a_phone(classifier, detector, visit, capsys):
    Path("t.csv").write_text("x,y\n" + "\n".join(f"{x % 7},{x * 0.37}" for x in range(80)))
    table = ["task=supervised", "data.path=t.csv", "data.target=y"]
    others = [table, small_run("semantic"), small_run("text")]
    runs = [muster.train(*lines, "trainer.steps=6", *BRIEF)["run_dir"] for lines in others]
    for number, run in enumerate([classifier, detector, *runs]):
        page = visit(Path(analyzed(capsys, run, "--output", f"page{number}")["page"]))
        assert page.locator("#charts svg").count() == 2
        for width in (1366, 375):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("#examples figure").first.bounding_box()["width"] >= 140
