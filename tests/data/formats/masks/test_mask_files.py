"""One set of masks gives the same labels in each encoding and layout, and faults are named."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle
from support import shared_data

import muster
from muster.config.compose import Composer
from muster.data.formats.masks.class_lists import voc_colour
from muster.data.formats.masks.pixels import unpack

NAMES = ("sky", "traffic light", "road")
COLOURS = np.array([(70, 130, 180), (250, 170, 30), (128, 64, 128), (0, 0, 0)], np.uint8)
VOC = np.array([unpack(voc_colour(x)) for x in range(256)], np.uint8)


def make_masks(count=4):
    rng = np.random.default_rng(0)
    masks = [rng.integers(-1, 3, (3, 4)).repeat(8, 0).repeat(8, 1) for _ in range(count)]
    masks[1][masks[1] == 0] = 2  # An optimiser renumbers this one's palette.
    return masks


def with_palette(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette.tobytes())
    return image


def renumber(mask):
    used, indices = np.unique(mask, return_inverse=True)
    return with_palette(indices.reshape(mask.shape), COLOURS[used])


def grey(mask):
    return Image.fromarray(mask.astype(np.uint8))


def colour(mask):
    return Image.fromarray(COLOURS[mask])


def write(encode=grey, photo="images/{}.jpg", mask="masks/{}.png", masks=None, **files):
    for number, labels in enumerate(make_masks() if masks is None else masks):
        pixels = np.random.default_rng(number).integers(256, size=(24, 32, 3), dtype=np.uint8)
        for pattern, image in ((photo, Image.fromarray(pixels)), (mask, encode(labels))):
            (path := Path("set", pattern.format(f"a{number}"))).parent.mkdir(
                parents=True, exist_ok=True
            )
            image.save(path)
    for name, content in files.items():
        Path("set", name.replace("__", ".")).write_text(content)


def read(*lines, trained=None):
    lines = lines if any("annotations" in line for line in lines) else ("data.path=set", *lines)
    return Composer().compose(["task=semantic", *lines]).run.data.build(trained)


def labels_of(data, split="train"):
    return [np.asarray(example["mask"]) for example in data.splits[split]]


def kinds(data):
    return [(problem.kind, Path(problem.file).name, problem.detail) for problem in data.problems]


LINES = "\n".join(NAMES)
RGB_ROWS = [(name, *rgb) for name, rgb in zip((*NAMES, "Void"), COLOURS.tolist(), strict=True)]
TABLE = "name,r,g,b\n" + "".join("{},{},{},{}\n".format(*row) for row in RGB_ROWS)
ENCODINGS = {
    "ids": (grey, {"classes__txt": LINES}),
    "ids in 16 bits": (
        lambda x: Image.fromarray(np.where(x < 0, 255, x).astype(np.uint16)),
        {"classes__txt": LINES},
    ),
    "ids in RGB": (
        lambda x: grey(x).convert("RGB"),
        {"labels__txt": "0 sky\n1 traffic light\n2 road"},
    ),
    "ids from 1": (lambda x: grey(np.where(x < 0, 255, x + 1)), {"classes__txt": LINES}),
    "ids as a grey palette": (
        lambda x: grey(x).convert("P"),
        {"id2label__json": json.dumps(dict(enumerate(NAMES)))},
    ),
    "palette": (lambda x: with_palette(x, VOC), {"class_names__txt": f"__ignore__\n{LINES}"}),
    "palette by colour": (
        lambda x: with_palette(x + 1, np.roll(COLOURS, 1, 0)),
        {"class_dict__csv": TABLE},
    ),
    "renumbered palettes": (renumber, {"class_dict__csv": TABLE}),
    "colours": (colour, {"class_dict__csv": TABLE.replace(",", ";")}),
    "colours, with alpha": (
        lambda x: colour(x).convert("RGBA"),
        {"label_colors__txt": "".join("{1} {2} {3}\t{0}\n".format(*row) for row in RGB_ROWS)},
    ),
    "CVAT's colours": (
        colour,
        {
            "labelmap__txt": "# label:color_rgb:parts:actions\n"
            + "".join("{}:{},{},{}::\n".format(*row) for row in RGB_ROWS)
        },
    ),
    "VOC's colours": (lambda x: Image.fromarray(VOC[x]), {"classes__txt": LINES}),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_each_encoding_gives_the_same_labels_and_is_written_back(name):
    from muster.tasks.common.label_maps import to_png

    encode, files = ENCODINGS[name]
    write(encode, **files)
    data = read()
    assert (data.spec.classes, data.problems) == (NAMES, [])
    np.testing.assert_array_equal(labels_of(data), make_masks())
    predicted = np.maximum(make_masks(), 0)
    for number, mask in enumerate(predicted):
        Path(f"set/masks/a{number}.png").write_bytes(to_png(mask, data.spec))
        written, own = (
            np.asarray(x.convert("RGB"))
            for x in (Image.open(f"set/masks/a{number}.png"), encode(mask))
        )
        np.testing.assert_array_equal(written, own)
    for file in files:  # A run knows its classes without the file.
        Path("set", file.replace("__", ".")).unlink()
    np.testing.assert_array_equal(labels_of(read(trained=data.spec)), predicted)


def test_settings_name_the_classes_and_what_to_ignore():
    write(colour)
    by_name = "data.classes={sky:[70,130,180],light:'#faaa1e',road:[128,64,128]}"
    data = read(by_name, "data.ignore_label='#000000'")
    np.testing.assert_array_equal(labels_of(data), make_masks())
    assert read(by_name, "data.ignore_label=[sky,'#000000']").spec.classes == ("light", "road")
    assert read().spec.classes == ("#000000", "#4682b4", "#804080", "#faaa1e")
    with pytest.raises(muster.DataError, match=r"needs each class's colour.*#4682b4"):
        read("data.classes=[a,b,c]")
    with pytest.raises(muster.ConfigError, match="Did you mean sky"):
        read(by_name, "data.ignore_label=skye")


@pytest.mark.parametrize("encode", [grey, lambda mask: grey(255 * (mask > 0))])
def test_reading_again_for_a_run_gives_the_same_fingerprint(encode):
    write(encode)
    assert read(trained=(data := read()).spec).fingerprint == data.fingerprint


@pytest.mark.parametrize("mask", ["masks/{}.png", "masks/{}.jpg", "masks/{}.gif"])
def test_0_and_255_are_two_classes(mask):
    masks = [(x > 0).astype(int) for x in make_masks()]
    write(lambda x: grey(255 * x), mask=mask, masks=masks)
    data = read()
    assert data.spec.classes == ("background", "foreground")
    np.testing.assert_array_equal(labels_of(data), masks)
    assert all("JPEG noise" in x.kind for x in data.problems)
    assert bool(data.problems) == mask.endswith("jpg")
    assert read("data.classes=[tumour]").spec.classes == ("background", "tumour")


@pytest.mark.parametrize(
    ("photo", "mask", "lines"),
    [
        ("train/{}.png", "trainannot/{}.png", []),
        ("img/train/{}.jpg", "ann/train/{}.png", []),
        ("x/{}.jpg", "x/{}_mask.png", []),
        ("{}.jpg", "{}.png", []),
        ("train/{}.png", "train_labels/{}_L.png", []),
        ("images/mask_{}.jpg", "labels/mask_{}.png", []),
        ("images/img_{}.png", "ground truth/gt_{}.png", []),
        ("leftImg8bit/train/ulm/{}_leftImg8bit.png", "gtFine/train/ulm/{}_gtFine_labelIds.png", []),
        ("{}.png", "{}-drawn.png", ["data.mask_suffix=-drawn"]),
        ("one/{}.png", "two/{}.png", ["data.images=set/one", "data.annotations=set/two"]),
    ],
)
def test_masks_pair_with_their_images_in_each_layout(photo, mask, lines):
    write(photo=photo, mask=mask)
    data = read(*lines)
    assert [x["image"].path for x in data.splits["train"]] == [
        Path("set", photo.format(f"a{i}")).absolute() for i in range(4)
    ]
    np.testing.assert_array_equal(labels_of(data), make_masks())
    assert not data.problems


def test_pascal_vocs_layout():
    write(
        lambda x: with_palette(x, VOC),
        "VOC2012/JPEGImages/{}.jpg",
        "VOC2012/SegmentationClass/{}.png",
    )
    write(lambda x: grey(x * 0), "VOC2012/JPEGImages/{}.jpg", "VOC2012/SegmentationObject/{}.png")
    for name, stems in {
        "Segmentation/train": "a0\na2",
        "Segmentation/val": "a1\na3",
        "Main/train": "a1",
    }.items():
        (path := Path(f"set/VOC2012/ImageSets/{name}.txt")).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(stems)
    data = read()
    assert (len(data.spec.classes), data.spec.classes[1], data.problems) == (21, "aeroplane", [])
    np.testing.assert_array_equal(labels_of(data, "validation"), make_masks()[1::2])


def test_lists_pair_any_names_by_paths_from_another_machine():
    rows = "".join(
        f"D:\\old\\two\\a{i}.png,/old/one/a{3 - i}.png,{'val' if i else 'train'}\n"
        for i in range(4)
    )
    write(
        photo="one/{}.jpg",
        mask="two/{}.png",
        pairs__csv=f"mask,image,split\n{rows}two/b.png,one/a0.jpg,val\n",
    )
    for path in ("set", "set/pairs.csv"):
        data = read(f"data.path={path}")
        assert data.splits["train"][0]["image"].path.name == "a3.jpg"
        np.testing.assert_array_equal(labels_of(data), make_masks()[:1])
        assert kinds(data) == [("missing file, left out", "pairs.csv, line 6", "two/b.png")]


def test_several_masks_for_an_image_are_refused_until_one_is_chosen():
    write(mask="masks/{}_ids.png")
    write(colour, mask="masks/{}_color.png")
    with pytest.raises(muster.DataError, match=r"a0_color\.png or masks/a0_ids.png.*mask_suffix"):
        read()
    np.testing.assert_array_equal(labels_of(read("data.mask_suffix=_ids")), make_masks())


@pytest.mark.parametrize("named", [[], ["data.classes=[a,b,c]"]])
def test_faulty_masks_are_named(named):
    write(masks=(masks := make_masks(8)))
    masks[0][0, 0] = 77
    grey(masks[0]).save("set/masks/a0.png")
    grey(masks[1][:, :30]).save("set/masks/a1.png")
    grey(masks[2]).save("set/masks/a2.png", "JPEG")
    Path("set/masks/a3.png").write_bytes(b"no")
    Path("set/masks/a4.png").unlink()
    data = read(*named)
    found = {file: f"{kind}: {detail}" for kind, file, detail in kinds(data)}
    assert "stray value" in found["a0.png"] and found["a0.png"].endswith("77")
    assert found["a1.png"] == "mask of the wrong size, left out: 30x24, and its image is 32x24"
    assert "JPEG noise" in found["a2.png"] and "unreadable" in found["a3.png"]
    assert "without a mask" in found["a4.jpg"]
    assert (len(data.spec.classes), len(labels_of(data)), labels_of(data)[0][0, 0]) == (3, 4, -1)


def test_ids_in_jpegs_are_refused():
    write(mask="masks/{}.jpg", masks=np.maximum(make_masks(), 0))
    with pytest.raises(muster.DataError, match=r"a0\.jpg and the other masks have JPEG noise"):
        read()


@pytest.mark.parametrize("is_panoptic", [False, True])
def test_cocos_annotations_give_the_same_labels(is_panoptic):
    write(
        lambda x: Image.fromarray((x[..., None] + 1).astype(np.uint8) * np.uint8([1, 0, 0])),
        mask="panoptic/{}.png",
    )
    annotations, masks = [], make_masks()
    for number, mask in enumerate(masks):
        objects = []
        for label in np.unique(mask[mask >= 0]).tolist():
            box = rle.toBbox(rle.encode(np.asfortranarray(mask == label))).tolist()
            cells = 8 * np.argwhere(mask[::8, ::8] == label)
            polygons = [[x, y, x + 8, y, x + 8, y + 8, x, y + 8] for y, x in cells.tolist()]
            own = (
                {"id": label + 1}
                if is_panoptic
                else {"id": 9 * number + label + 1, "image_id": number, "segmentation": polygons}
            )
            objects.append(own | {"category_id": label + 1, "bbox": box, "iscrowd": 0})
        annotations += (
            [{"image_id": number, "file_name": f"a{number}.png", "segments_info": objects}]
            if is_panoptic
            else objects
        )
    content = {
        "images": [
            {"id": i, "file_name": f"a{i}.jpg", "height": 24, "width": 32} for i in range(4)
        ],
        "categories": [
            {"id": i + 1, "name": x, "isthing": int(i == 0)} for i, x in enumerate(NAMES)
        ],
        "annotations": annotations,
    }
    Path("set", "panoptic.json" if is_panoptic else "instances.json").write_text(
        json.dumps(content)
    )
    data = read() if is_panoptic else read("data.ignore_label=background")
    assert data.spec.classes == NAMES
    np.testing.assert_array_equal(labels_of(data), masks)
    assert is_panoptic or read().spec.classes == ("background", *NAMES)


def test_camvid():
    data = read(f"data.path={shared_data('camvid')}", "data.ignore_label=11")
    assert {k: len(x) for k, x in data.splits.items()} == {
        "train": 367,
        "validation": 101,
        "test": 233,
    }
    assert (len(data.spec.classes), data.problems) == (11, [])
