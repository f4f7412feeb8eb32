"""Texts give the same examples in each format, and as people save them."""

import csv
import io
import json
from pathlib import Path

import pytest
from support import shared_data

import muster
from muster.config.compose import Composer

ROWS = [
    ('She said "no", twice', "neg"),
    ("one, two\nthree, four", "pos"),
    ("=SUM(A1); é", "pos"),
    ("NA", "neg"),
]


def read(path, *lines):
    config = Composer().compose(["task=text", f"data.path={path}", *lines]).run.tasks[None]
    return muster.engine.datasets.data_sources.read(config)


def listed(data, split="train"):
    return [(x["text"], data.spec.classes[x["label"]]) for x in data.splits[split]]


def to_csv(rows, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue()


TITLED = [("text", "label"), *ROWS]
FILES = {
    "a.csv": to_csv(TITLED).encode(),
    "semicolons.csv": to_csv(TITLED, delimiter=";").encode("cp1252"),
    "titled.csv": to_csv([("Reviews", ""), ("", ""), (" Review ", "CLASS"), *ROWS]).encode(
        "utf-8-sig"
    ),
    "indexed.csv": to_csv(
        [("", "label", "body"), *((i, y, x) for i, (x, y) in enumerate(ROWS))]
    ).encode(),
    "windows.csv": to_csv(TITLED, lineterminator="\n").replace("\n", "\r\n").encode(),
    "a.tsv": to_csv(TITLED, delimiter="\t").encode("utf-16"),
    "a.jsonl": "\n\n".join(json.dumps({"label": y, "text": x}) for x, y in ROWS).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_file_gives_the_clean_result(name):
    Path(name).write_bytes(FILES[name])
    Path("clean.csv").write_bytes(FILES["a.csv"])
    data = read(name)
    assert (listed(data), data.problems, data.fingerprint) == (
        ROWS,
        [],
        read("clean.csv").fingerprint,
    )


def test_a_tsv_that_quotes_nothing():
    rows = [('"Go', "1"), ('now" he said', "0"), ('"a" b', "1")]
    Path("a.tsv").write_text("sentence\tlabel\n" + "".join(f"{x}\t{y}\n" for x, y in rows))
    assert listed(read("a.tsv")) == rows


def test_a_folder_for_each_class():
    for number, (text, label) in enumerate(ROWS):
        (folder := Path("set", "test" if number == 3 else "train", label)).mkdir(
            parents=True, exist_ok=True
        )
        (folder / f"{number}.txt").write_text(text + "\n")
    data = read("set")
    assert (listed(data), listed(data, "test")) == (ROWS[:3], ROWS[3:])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,labels\nx,"a, b"\ny,\nz,b'),
        ("a.csv", "id,text,a,b\n1,x,1,1\n2,y,0,0\n3,z,0,1"),
        (
            "a.jsonl",
            '{"text":"x","label":["a","b"]}\n{"text":"y","label":[]}\n{"text":"z","label":["b"]}',
        ),
    ],
)
def test_several_labels(name, content):
    Path(name).write_text(content)
    data = read(name)
    assert (data.spec.classes, data.spec.facts["labels"]) == (("a", "b"), "multi")
    assert [x["label"].tolist() for x in data.splits["train"]] == [[1, 1], [0, 0], [0, 1]]


def test_pairs_splits_and_bad_rows():
    Path("set").mkdir()
    Path("set/train.csv").write_text("premise,hypothesis,label\na,b,1.0\nc,d,0\n,e,1\nf,g,\n")
    Path("set/dev.csv").write_text("label,hypothesis,premise\n1,b,a\n")
    Path("set/test.csv").write_text("premise,hypothesis\na,b\n")
    data = read("set")
    assert data.splits["validation"] == [{"text": "a", "text_pair": "b", "label": 1}]
    assert [(x.kind, x.file) for x in data.problems] == [
        ("row without a text, left out", "train.csv, line 4"),
        ("row without a label, left out", "train.csv, line 5"),
        ("table left out", "test.csv"),
        ("validation text that is also in train, kept", "dev.csv, line 2"),
    ]


@pytest.mark.parametrize(
    ("content", "lines", "message"),
    [
        ('text,label\na,1\n"b,0\nc,1\n', [], "line 3: a quote is never closed"),
        ("text,label\na, b,1\nc,0\nd,0", [], "line 2: it has more cells"),
        ("good film,1\nbad film,0", [], "data.columns"),
        (
            "text,label\na,1",
            ["data.target=lable"],
            "no column 'lable', for data.target. Did you mean label",
        ),
        ("text,text,label\na,b,1", [], "two columns are named 'text'"),
    ],
)
def test_a_broken_table_is_explained(content, lines, message):
    Path("a.csv").write_text(content)
    with pytest.raises(muster.DataError, match=message):
        read("a.csv", *lines)


def test_the_published_sets():
    banking, sst = read(shared_data("banking77")), read(shared_data("sst2"))
    assert (len(banking.spec.classes), *map(len, banking.splits.values())) == (77, 10003, 3080)
    assert list(map(len, sst.splits.values())) == [60614, 6735, 872]
