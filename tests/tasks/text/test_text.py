"""Training on texts, and what becomes of them in predictions, reports and exports."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from support import command, read_json
from trained import predicted

import muster
from muster import DataSpec, tf
from muster.data.loader import ShardSpec, TrainBatches
from muster.tasks.text.task import INPUTS, Text

AWKWARD = '=1+1 "good", <b>yes</b>\nand so on'
BRIEF = [
    "task=text",
    "task.max_length=16",
    "task.buckets=2",
    "model.width=16",
    "schedule.warmup_steps=0",
    "optimizer.learning_rate=0.02",
]


def write_reviews(path, numbers, words=("good", "bad")):
    with open(path, "w", newline="") as file:
        rows = [(f"{AWKWARD if x == 'good' else x} {n}", x) for n in numbers for x in words]
        csv.writer(file).writerows([("review", "label"), *rows])


def test_a_run_predicts_reports_and_exports_without_its_data(capsys):
    Path("set").mkdir()
    write_reviews("set/train.csv", range(20))
    write_reviews("set/val.csv", ["zebra", "zebra!"])
    result = muster.train(
        *BRIEF, "data.path=set", "trainer.steps=20", "trainer.eval_every=20", "run_dir=run"
    )
    facts = read_json("run/data.json")["spec"]["facts"]
    assert (result["metrics"]["accuracy"], facts["truncated"]) == (
        1,
        {"train": 20, "validation": 2},
    )
    assert "zebra" not in facts["tokenizer"]

    write_reviews("other.csv", ["new words", "new words too"])  # It must not learn these.
    assert command("evaluate", "run", "data.path=other.csv") == 0
    assert (
        read_json(next(Path("run/evaluations").glob("*/result.json")))["metrics"]["accuracy"] == 1
    )
    warm = muster.train(*BRIEF, "data.path=other.csv", "trainer.steps=0", "trainer.warm_start=run")
    assert warm["metrics"]["accuracy"] == 1

    assert command("report", "run", "--output=page.html") == 0
    captions = BeautifulSoup(Path("page.html").read_text(), "html.parser").select(".caption")
    assert any(
        x.text.startswith(f"{AWKWARD} zebra\ntruth: good\npredicted: good") for x in captions
    )

    shutil.rmtree("set")
    lines, _ = predicted(capsys, "run", "other.csv")
    assert [(x["text"], x["class"], x["truncated"]) for x in lines[:2]] == [
        (f"{AWKWARD} new words", "good", True),
        ("bad new words", "bad", False),
    ]
    from_python = muster.load("run").predict(["other.csv", {"text": "bad"}, Path("other.csv")])
    assert [x["text"] for x in from_python[:3]] == ["other.csv", "bad", lines[0]["text"]]
    assert command("export", "run") == 0
    outputs = tf.saved_model.load("run/export/savedmodel").signatures["serving_default"](
        text=tf.constant([x["text"] for x in lines])
    )
    assert outputs["score"].numpy() == pytest.approx([x["score"] for x in lines], abs=1e-5)


def test_pairs_with_several_labels(capsys):
    rows = "".join(f"{a} {n},{b},{a};{b}\n" for n in range(9) for a in "xy" for b in "uv")
    Path("a.csv").write_text(f"text1,text2,labels\n{rows}")
    result = muster.train(
        *BRIEF, "data.path=a.csv", "trainer.steps=30", "trainer.eval_every=30", "run_dir=run"
    )
    assert (result["best"]["metric"], result["best"]["value"]) == ("mean_pr_auc", pytest.approx(1))
    (line, error) = muster.load("run").predict([{"text2": "v", "text1": "x"}, "x"])
    assert (sorted(line["classes"]), line["text_pair"]) == (["v", "x"], "v")
    assert "takes 2 text(s)" in error["error"]


def test_a_batch_runs_at_the_shortest_length_that_holds_it_and_padding_changes_nothing():
    spec = DataSpec((32,), "ab", facts={"vocabulary_size": 9})
    model, task = muster.register.lookup("model", "text_transformer")(spec), Text(max_length=32)
    for tokens, length in ((8, 8), (9, 16), (17, 32)):
        batch = dict.fromkeys(INPUTS, tf.cast(tf.sequence_mask([3, tokens], 32), tf.int64))
        assert (
            task.forward(lambda x, training: x["input_ids"], batch, training=False).shape[1]
            == length
        )
        np.testing.assert_allclose(
            task.forward(model, batch, training=False), model(batch), atol=1e-6
        )


def test_grouping_by_length_keeps_each_epoch_whole_and_saves_padding():
    lengths = np.random.default_rng(0).integers(1, 100, 1003)

    def draw(given):
        batches = TrainBatches(
            [{"x": 0}] * 1003, None, 0, 10, 1, ShardSpec(), example_lengths=given
        )
        return np.array([batches.rows(step).indices for step in range(301)])

    grouped, plain = draw(lengths), draw(None)
    for epoch in grouped.ravel()[:3009].reshape(3, -1):
        assert sorted(epoch) == list(range(1003))
    assert lengths[grouped[100:]].max(axis=1).mean() < 55 < 85 < lengths[plain].max(axis=1).mean()
