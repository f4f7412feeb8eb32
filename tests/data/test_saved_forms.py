"""Files as people save them, and as accidents leave them."""

import contextlib
import json
import logging
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from box_samples import EXPECTED, WRITERS, content, faults, put, read, write
from datasets import SET, write_image

import muster
from muster.config.compose import Composer
from muster.tasks.classification.sources import images as labelled_images
from muster.tasks.detection.sources import boxes

TEXT = (".xml", ".json", ".txt", ".csv", ".pbtxt", ".yaml")


def renamed(**names):
    return {
        split: {stem: [(names[box[0]], *box[1:]) for box in own] for stem, own in images.items()}
        for split, images in SET.items()
    }


def resave(change, root="set"):
    for file in Path(root).rglob("*"):
        if file.suffix in TEXT:
            put(file, change(file.read_text("utf-8")))


SAVED = {
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "empty lines at the end": lambda text: text + "\n \n\n",
    "decomposed accents": lambda text: text.replace("ê", "e\u0302"),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_encodings_and_line_ends(kind):
    splits = renamed(cat="bête noire", dog="Größe 2")
    write(kind, splits, "clean/{split}")
    if kind == "yolo":
        Path("clean/val/classes.txt").unlink()
        Path("clean/train/classes.txt").unlink()
        put("clean/data.yaml", "train: train\nval: val\nnames:\n  - Größe 2\n  - bête noire\n")
    for name, change in SAVED.items():
        resave(change, shutil.copytree("clean", name))
        data = read(name)
        assert content(data) == {"train": splits["train"], "validation": splits["val"]}, name
        assert not data.problems


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    ("encoding", "names"), [("cp1251", ("кот", "пёс")), ("cp932", ("猫", "犬"))]
)
def test_any_script_and_a_code_page_that_must_be_named(kind, encoding, names, monkeypatch):
    splits = renamed(cat=names[0], dog=names[1])
    write(kind, splits)
    assert content(read())["train"] == splits["train"]
    resave(lambda text: text.encode(encoding))
    with pytest.raises(muster.DataError, match=r"\.\w+\W.*line \d+: this is not UTF-8.*ENCODING"):
        read()
    monkeypatch.setenv("MUSTER_ENCODING", encoding)
    assert content(read())["train"] == splits["train"]


def test_a_guessed_code_page_is_said(caplog):
    write("box_csv", renamed(cat="bête", dog="dog"))
    resave(lambda text: text.encode("cp1252"))
    read()
    assert re.search(r"_annotations.csv, line 2: .*Windows-1252, which gives 'bête'", caplog.text)


@pytest.mark.parametrize("kind", WRITERS)
def test_classes_that_differ_by_case_or_spaces_get_a_warning(kind, caplog):
    write(kind, renamed(cat="Big cat", dog="bigcat"))
    assert read().spec.classes == ("Big cat", "bigcat")
    assert "differ only by case or spaces, and are kept apart: ['Big cat', 'bigcat']" in caplog.text


HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


@pytest.mark.parametrize(
    "text",
    [
        "filename;width;height;class;xmin;ymin;xmax;ymax\na.png;64;48;big cat;4,5;6;30,25;20",
        f"Boxes, as of May\n\n,,,\n{HEADER}\n,,,,,,,\na.png,64,48,big cat,4.5,6,30.25,20\n\n",
        "Y Max\tX_MAX\tYmin\tx-min\tClass\tFile Name\n20\t30.25\t6\t4.5\tbig cat\tA.PNG",
        f'{HEADER}"C:\\my photos\\a.png","64","48"," big cat ","4,5","6.0","3.025E+01"," 20"',
        "sep=|\n|filename|class|xmin|ymin|xmax|ymax|note\n0|a.png|big cat|4.5|6|30.25|20|a,b;c",
        f"{HEADER}{HEADER}a.png,64,48,big\u00a0cat,4.5,6,30.25,20,,\x1a",
    ],
)
def test_tables_as_spreadsheets_save_them(text):
    write_image("set/a.png")
    put("set/boxes.csv", text)
    data = read()
    assert (content(data), faults(data)) == ({"train": {"a": [("big cat", 4.5, 6, 30.25, 20)]}}, "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'{HEADER}a.png,64,48,cat,"1,234",6,30,20', "line 2: in xmin, '1,234' could be 1.234 or"),
        (f"{HEADER}a.png,64,48,cat,4,5,6,30,20", "line 2: it has more cells than the header"),
        (f"{HEADER}\na.png,64,48,cat,4,6,30", "line 3: in ymax, '' is not a number"),
        (f"{HEADER}a.png,64,48,,4,6,30,20", "line 2: the class name is empty"),
        (f"{HEADER}a.png,64,48,cat,1_0,6,30,20", "line 2: in xmin, '1_0' is not a number"),
        (f'{HEADER}a,1,1,"x,1,1,2,2\na,1,1,x,1,1,2,2\na,1,1,x",1,1,2,2', "line 4: a quote above"),
        ("filename,xmin,ymin,xmax,ymax\na.png,4,6,30,20", "line 1: the header has no column class"),
        (HEADER.replace("width", "xmin"), "line 1: the header has the column xmin twice"),
    ],
)
def test_tables_that_cannot_be_read_say_where_and_why(text, message):
    write_image("set/a.png")
    put("set/boxes.csv", text)
    with pytest.raises(muster.DataError, match=f"boxes.csv, {message}"):
        read()


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ("4,5;6,125;1.030,25;20", (4.5, 6.125, 1030.25, 20)),
        ("4,5;0,125;1\u00a0030,25;２０", (4.5, 0.125, 1030.25, 20)),
        ("4.5;6.125;1,030.25;20", (4.5, 6.125, 1030.25, 20)),
        ("4,5;6;1.030;20", None),
    ],
)
def test_marks_for_thousands_are_read_only_where_they_are_certain(edges, expected):
    write_image("set/a.png", size=(1280, 48))
    put("set/boxes.csv", f"filename;class;xmin;ymin;xmax;ymax\na.png;x;{edges}")
    if expected:
        assert content(read()) == {"train": {"a": [("x", *expected)]}}
    else:
        with pytest.raises(muster.DataError, match=r"line 2: in xmax, .* could be 1.030 or 1030"):
            read()


@pytest.mark.parametrize("kind", ["coco", "labelme"])
def test_json_with_numbers_as_strings(kind):
    write(kind)
    resave(lambda text: json.dumps(json.loads(text, parse_int=str, parse_float=str)))
    assert content(read()) == EXPECTED


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("classes.txt", "cat\n\ndog", "line 2: it is empty, which leaves open"),
        ("data.yaml", "nc: 3\nnames: [cat, dog]", "nc is 3, but there are 2 names"),
        ("data.yaml", "names:\n  0: cat\n  0: dog", "line 3: .*the key '0' is there twice"),
        ("data.yaml", "names:\n\t- cat", "line 2: .*Indent with spaces"),
        ("data.yaml", 'names: [a]\ntrain: "C:\\pets"', "line 2: .*Windows path in single quotes"),
        (
            "data.yaml",
            "names: [a]\ntrain: ../gone/images",
            "train is '../gone/images', and nothing",
        ),
    ],
)
def test_class_lists_that_cannot_be_read_say_where_and_why(file, text, message):
    write_image("set/a.png")
    put("set/a.txt", "0 0.5 0.5 0.5 0.5")
    put(f"set/{file}", text)
    with pytest.raises(muster.DataError, match=f"{file}.* {message}"):
        read()


RECIPE = "# @package _global_\n# Größe\nseed: '7'\ntrainer:\n  freeze: bête\n  steps: 1e3\n"


def recipe(text):
    put("mine/experiment/own.yaml", text)
    config = Composer("mine").compose(["experiment=own"]).config
    return config["seed"], config["trainer"]["freeze"], config["trainer"]["steps"]


@pytest.mark.parametrize("name", list(SAVED)[:-1])
def test_a_recipe_in_any_encoding(name):
    assert recipe(SAVED[name](RECIPE)) == (7, "bête", 1000)


def test_a_recipe_may_begin_with_a_title():
    assert recipe(f"---\n# My recipe\n\n{RECIPE}") == (7, "bête", 1000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECIPE.replace("  steps", "\tsteps"), "line 6: .*Indent with spaces"),
        (RECIPE + 'run_dir: "C:\\Users\\me"', "line 7: .*Windows path in single quotes"),
        (RECIPE + "seed: 8", "line 7: .*duplicate key seed"),
        (RECIPE + "run_dir: !!python/object/apply:os.getcwd []", "line 7: .*constructor"),
        (RECIPE.replace("bête", "кот").replace("öß", "").encode("cp1251"), "line 5: .*not UTF-8"),
    ],
)
def test_a_recipe_that_cannot_be_read_says_where_and_why(text, message):
    with pytest.raises(muster.ConfigError, match=f"own.yaml, {message}"):
        recipe(text)


JUNK = [
    b"",
    b"\0",
    b"\xff",
    b'"',
    b"'",
    b"<",
    b"[",
    b"{",
    b"}",
    b",",
    b"\n",
    b"-",
    b"&",
    b"*",
    b":",
]
JUNK += [b"null", b"nan", b"1e999", b"1e308", b"9" * 30, b"[]", b"{}", b"true", b"\\ud800", b"\\"]


def damaged(original, rng):
    """A piece replaced by junk, dropped or repeated, or the end cut off."""
    pieces = re.findall(rb"[\w.]+|.", original, re.DOTALL)
    place, how = rng.randrange(len(pieces)), rng.random()
    if how < 0.1:
        return b"".join(pieces[:place])
    pieces[place] = pieces[place] * 2 if how < 0.2 else rng.choice(JUNK)
    return b"".join(pieces)


def lay_out(kind):
    write(kind, {"": SET["train"]})
    if kind == "yolo":
        put("set/train.txt", "a.png\nb.png\nc.png\n")
        put("set/data.yaml", "train: train.txt\nnc: 2\nnames:\n  0: cat\n  1: dog\n")
    return [file for file in sorted(Path("set").iterdir()) if file.stat().st_size]


@pytest.mark.parametrize("kind", WRITERS)
def test_damage_gives_sound_examples_or_a_message(kind):
    """What a damaged file means is not always known, but it never reaches another image's file."""
    files, rng = lay_out(kind), random.Random(kind)
    outcomes = set()
    for _ in range(120):
        file = rng.choice(files)
        original = file.read_bytes()
        file.write_bytes(damaged(original, rng))
        try:
            data = read()
        except muster.DataError as error:
            outcomes.add("refused")
            assert str(error).strip()
        else:
            found = content(data)["train"]
            outcomes.add("same" if found == SET["train"] else "other")
            for example in data.splits["train"]:
                low, high = example["boxes"][:, :2], example["boxes"][:, 2:]
                assert ((low >= -1) & (low < high) & (high <= np.array([49, 65]))).all()
            assert found.keys() >= SET["train"].keys() or data.problems or file.stem == "train"
            if file.stem in SET["train"]:
                assert all(found[stem] == SET["train"][stem] for stem in {*"abc"} - {file.stem})
            if kind == "box_records" and file.suffix == ".tfrecord":  # It has checksums.
                assert found == SET["train"]
        file.write_bytes(original)
    assert len(outcomes) > 1


NUMBER = re.compile(r"(?<![\w.])\d+(\.\d+)?(?![\w.])")
NO_NUMBERS = ["x", "nan", "inf", "1e999", "4 4", "--4", "4..5", "0x10", "4px", "[]", "1_0"]


@pytest.mark.parametrize("kind", WRITERS)
def test_a_value_that_is_no_number_never_changes_a_box_in_silence(kind, caplog):
    files, rng = [file for file in lay_out(kind) if file.suffix in TEXT], random.Random(kind)
    noticed = 0
    for _ in range(100):
        file = rng.choice(files)
        if not (numbers := list(NUMBER.finditer(original := file.read_text()))):
            continue
        (start, end), junk = rng.choice(numbers).span(), rng.choice(NO_NUMBERS)
        junk = f'"{junk}"' if file.suffix == ".json" and rng.random() < 0.7 else junk
        file.write_text(original[:start] + junk + original[end:])
        try:
            data = read()
            said = faults(data)
            assert said or content(data) == {"train": SET["train"]}, file.read_text()
        except muster.DataError as error:
            said = str(error)
        assert not said or file.name in said, said
        noticed += bool(said)
        file.write_text(original)
    assert noticed > 15


@pytest.mark.parametrize("kind", ["voc", "coco", "labelme", "cvat", "box_csv", "yolo"])
def test_any_mix_of_harmless_changes_gives_the_clean_result(kind):
    files, rng = [file for file in lay_out(kind) if file.suffix in TEXT], random.Random(kind)
    originals = {file: file.read_text() for file in files}

    def respelled(match):
        forms = ["{}", "{}.0", "{}e0"] if "." not in match[0] else ["{}", "{}0", "{}e0"]
        return rng.choice(forms).format(match[0])

    for _ in range(40):
        for file, text in originals.items():
            text = NUMBER.sub(respelled, text) if file.suffix != ".yaml" else text
            end = rng.choice(["\n", "\r\n", " \n", "\n\n" if file.stem != "classes" else "\n"])
            encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
            put(file, text.replace("\n", end).encode(encoding))
        data = read()
        assert (content(data), faults(data)) == ({"train": SET["train"]}, "")


@pytest.mark.parametrize("name", ["labels.csv", "set.npz", "train-images-idx3-ubyte", "own.yaml"])
def test_damage_to_the_other_formats_gives_a_result_or_a_message(name, caplog):
    caplog.set_level(logging.ERROR)
    file, rng = Path("set", name), random.Random(name)
    if name == "labels.csv":
        write("voc", {"": SET["train"]})
        put(file, 'file,label,split\na.png,cat,train\nb.png,"dog",train\nc.png,cat,val\n')
    elif name == "set.npz":
        file.parent.mkdir()
        np.savez(file, x=np.zeros((2, 4, 4), np.uint8), y=[0, 1])
    elif name == "own.yaml":
        put(file := Path("mine/experiment/own.yaml"), RECIPE)
    else:
        put(file, b"\0\0\x08\3\0\0\0\2\0\0\0\4\0\0\0\4" + bytes(32))
        put("set/train-labels-idx1-ubyte", b"\0\0\x08\1\0\0\0\2\0\1")
    original, refused = file.read_bytes(), 0
    for _ in range(16 if name == "own.yaml" else 200):
        file.write_bytes(changed := damaged(original, rng))
        refused += 1
        with contextlib.suppress(muster.DataError, muster.ConfigError):
            recipe(changed) if name == "own.yaml" else read(source=labelled_images)
            refused -= 1
    assert refused > 3


def test_a_box_table_names_the_line_of_a_bad_box_and_the_column_that_it_lacks():
    write_image("set/a.png")
    table = Path("set/boxes.csv")
    table.write_text("filename,class,xmin,ymin,xmax,ymax\na.png,cat,1,2,30,40\na.png,cat,9,2,3,40")
    (problem,) = boxes(None, path=table).problems
    assert problem.file == "boxes.csv, line 3, a.png"
    table.write_text("filename,class,x,y,w,h\na.png,cat,1,2,30,40")
    with pytest.raises(muster.DataError, match="line 1: the header has no column ymin"):
        boxes(None, path=table)
