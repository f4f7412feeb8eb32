"""Tables under task=supervised."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from support import command, read_json
from trained import predicted, refused

import muster
from muster import tf
from muster.config.compose import Composer
from muster.engine.experiment import Experiment


def make_frame(count=200, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "Area (m²)": rng.uniform(20, 200, count).round(2),
            "city": rng.choice(["Oslo", "São Paulo", None], count),
            "lift": rng.random(count) < 0.5,
            "age": rng.choice([1, 5, 30, np.nan], count),
        }
    )
    price = (
        1000 * frame["Area (m²)"]
        + 80_000 * (frame["city"] == "Oslo")
        - 50_000 * frame["age"].isna()
    )
    return frame.assign(price=(price + rng.normal(1e6, 3000, count)).round())


def load(path, *lines, target="price"):
    lines = ["task=supervised", f"data.path={path}", f"data.target={target}", *lines]
    return Experiment.load(Composer().compose(lines).run).first_task


def encode(bundle):
    return np.array(
        [
            np.append(*bundle.prepare(x, None).values())
            for x in map(bundle.splits["train"].__getitem__, range(50))
        ]
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda x: x.to_csv("b.csv", sep=";", decimal=",", encoding="cp1252"),
        lambda x: x.to_csv(
            "b.csv", index=False, na_rep="NA", encoding="utf-8-sig", lineterminator="\r\n"
        ),
        lambda x: x.iloc[:, ::-1].to_csv(
            "b.csv", index=False, sep="\t", encoding="utf-16", quoting=1
        ),
        lambda x: Path("b.csv").write_text(
            "Flats,,,,\n,,,,\n" + x.to_csv(index=False).replace("True", "TRUE") + ",,,,\n"
        ),
        lambda x: x.to_json("b.jsonl", orient="records", lines=True),
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_result(save):
    make_frame().to_csv("a.csv", index=False)
    save(make_frame())
    clean, saved = load("a.csv"), load(next(Path().glob("b.*")))
    assert (saved.data.fingerprint, saved.data.problems) == (clean.data.fingerprint, [])
    np.testing.assert_array_equal(encode(saved), encode(clean))


def test_only_the_training_split_is_learnt_from():
    Path("set").mkdir()
    (train := make_frame()).to_csv("set/train.csv")
    make_frame(seed=1).assign(city="Lima", age=1e9).to_csv("set/val.csv")
    learned = load("set").spec.facts["table_encoding"]
    assert learned["columns"] == {
        "numbers": ["age", "Area (m²)"],
        "categories": ["city", "lift"],
        "targets": ["price"],
    }
    assert learned["mean"] == pytest.approx(train[["age", "Area (m²)"]].mean().tolist())
    assert learned["target_std"] == pytest.approx([train["price"].std(ddof=0)])
    assert (learned["vocabularies"], learned["flagged"]) == (
        [["", "Oslo", "São Paulo"], ["false", "true"]],
        [0],
    )


def test_suspect_columns_and_cells_are_named():
    frame = make_frame().astype({"age": object})
    frame.loc[3, "age"], frame.loc[4, "price"] = "12 years", np.nan
    others = {
        "row": range(200),
        "code": [f"k{x}z" for x in range(200)],
        "tax": frame["price"] ** 2,
        "rent": [f"${x % 50}" for x in range(200)],
    }
    frame.assign(**others).to_csv("a.csv", index=False)
    assert {(x.file, x.kind.split(",")[0]) for x in load("a.csv").data.problems} == {
        ("a.csv, line 5", "cell that is no number"),
        ("a.csv, line 6", "row without a target"),
        ("row", "column that looks like an id"),
        ("code", "column that looks like an id"),
        ("tax", "column that gives the target away"),
        ("rent", "column of numbers with units"),
    }
    make_frame().assign(door=lambda x: x["lift"].map({True: "a", False: "b"})).to_csv("a.csv")
    assert [x.file for x in load("a.csv", target="lift").data.problems] == ["door"]
    assert not load("a.csv", "data.ignore=door", target="lift").data.problems


def test_a_group_stays_on_one_side_and_is_no_feature():
    make_frame().assign(owner=np.arange(200) // 10).to_csv("a.csv")
    bundle = load("a.csv", "data.group=owner", "data.categorical=age")
    sides = [{x[i]["owner"] for i in range(len(x))} for x in bundle.splits.values()]
    assert not sides[0] & sides[1]
    assert bundle.spec.facts["table_columns"]["numbers"] == ["Area (m²)"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("data.holdout=0.2", "data.target is required"),
        ("data.target=prise", "Did you mean price"),
        ("data.target=[city,price]", "several columns are for regression"),
    ],
)
def test_a_wrong_target_is_refused(capsys, line, message):
    make_frame().to_csv("a.csv")
    assert message in refused(capsys, "task=supervised", "data.path=a.csv", line)


def test_regression_is_scored_predicted_and_exported_in_the_targets_units(capsys):
    Path("set").mkdir()
    (train := make_frame()).to_csv("set/train.csv")
    (held := make_frame(40, 1)).to_csv("set/val.csv")
    found = muster.train(
        "task=supervised",
        "data.path=set",
        "data.target=price",
        "trainer.eval_every=200",
        "run_dir=run",
    )["metrics"]
    held.drop(columns="price").iloc[:, ::-1].assign(note="=1").to_csv("new.csv", index=False)
    values = [line["output"] for line in predicted(capsys, "run", "new.csv")[0]]
    for prefix, guess in (("", values), ("baseline/", [train["price"].mean()] * 40)):
        references = metrics.mean_absolute_error, metrics.root_mean_squared_error, metrics.r2_score
        expected = [score(held["price"], guess) for score in references]
        assert [found[prefix + name] for name in ("mae", "rmse", "r2")] == pytest.approx(
            expected, rel=1e-3
        )
    assert found["r2"] > 0.95
    assert [x["output"] for x in muster.load("run").predict(held)] == pytest.approx(values)

    held.to_csv("other.csv")  # Its own mean must not replace the run's.
    assert command("evaluate", "run", "data.path=other.csv") == 0
    assert read_json(next(Path("run/evaluations").glob("*/result.json")))[
        "metrics"
    ] == pytest.approx(found)
    assert command("export", "run") == 0
    inputs = {
        "age": held["age"],
        "area_m": held["Area (m²)"],
        "city": held["city"].fillna("NA"),
        "lift": held["lift"].map(str),
    }
    serve = tf.saved_model.load("run/export/savedmodel").signatures["serving_default"]
    assert serve(**{k: tf.constant(np.array(x)) for k, x in inputs.items()})["output"][
        :, 0
    ].numpy() == pytest.approx(values)

    Path("bad.csv").write_text("age,Area (m²),city,lift\nold,50,Oslo,true\n3,50,Lima,\n")
    lines, _ = predicted(capsys, "run", "bad.csv", status=2)
    assert (lines[0]["error"], "output" in lines[1]) == ("age: 'old' is not a number", True)
    Path("bad.csv").write_text("age,city,lift\n1,Oslo,true\n")
    assert "no column 'Area (m²)'" in predicted(capsys, "run", "bad.csv", status=2)[1]


def test_classes_are_predicted_by_name(capsys):
    make_frame().assign(size=lambda x: np.where(x["Area (m²)"] > 100, "large", "small")).to_csv(
        "a.csv"
    )
    result = muster.train(
        "task=supervised",
        "data.path=a.csv",
        "data.target=size",
        "trainer.eval_every=200",
        "run_dir=run",
    )
    assert result["best"]["metric"] == "accuracy" and result["best"]["value"] > 0.9
    (line,) = muster.load("run").predict(dict(make_frame().iloc[0]) | {"Area (m²)": 190})
    assert line["class"] == "large"
    assert command("export", "run") == 0


def test_a_target_with_units_is_not_taken_for_classes():
    make_frame().assign(price=lambda x: "$" + x["price"].astype(str)).to_csv("a.csv", index=False)
    with pytest.raises(muster.DataError, match="price holds numbers with units"):
        load("a.csv")
