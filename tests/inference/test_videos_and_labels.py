# ruff: noqa: F811 (fixtures)
"""`muster predict` on videos, and `--labels`."""

import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from made_videos import ramp, write_video
from PIL import ExifTags, Image
from trained import classifier, detector, predicted, refused  # noqa: F401

import muster
from muster.config.compose import Composer
from muster.data.io import images
from muster.data.io.video import FileReader
from muster.inference import progress


def test_a_phones_video_is_predicted_upright_frame_by_frame(detector, capsys):
    photos = sorted(detector.parent.glob("blocks/val2017/*"))[:5]
    frames = np.stack([np.rot90(Image.open(x), -1) for x in photos])
    write_video(
        "clips/a.MOV", np.ascontiguousarray(frames), adjust=lambda s: s.set_display_rotation(90)
    )
    shutil.copy(photos[0], "clips/b.png")
    lines, _ = predicted(capsys, detector, "clips", "--pictures", "drawn", "--threshold", "f1")
    lines = [line for line in lines if "frame" in line]
    assert [(x["frame"], x["time"]) for x in lines] == [(n, n / 25) for n in range(5)]
    assert {(x["width"], x["height"], x["picture"]) for x in lines} == {(64, 48, "drawn/a.MOV.mp4")}

    upright = [pixels for _, pixels in FileReader(Path("clips/a.MOV")).stream()]
    assert np.abs(upright[0].astype(int) - Image.open(photos[0])).mean() < 20
    for line, expected in zip(
        lines, muster.load(detector, threshold="f1").predict(upright), strict=True
    ):
        assert [x["score"] for x in line["objects"]] == pytest.approx(
            [x["score"] for x in expected["objects"]], abs=1e-5
        )
    with av.open("drawn/a.MOV.mp4") as video:
        drawn = [(x.time, x.width > x.height) for x in video.decode(video=0)]
    assert drawn == [(pytest.approx(n / 25), True) for n in range(5)]
    predicted(capsys, detector, "clips", "--pictures", "drawn")  # It may replace its own.
    shutil.copy("clips/a.MOV", "drawn/a.MOV.mp4")
    assert "did not write it" in refused(
        capsys, "predict", detector, "clips", "--pictures", "drawn"
    )


def test_frames_are_decoded_only_as_they_are_needed(classifier, monkeypatch):
    decoded = []

    def stream(self):
        for number in range(100_000):
            decoded.append(number)
            yield number, np.zeros((8, 8, 3), np.uint8)

    monkeypatch.setattr(FileReader, "stream", stream)
    Path("long.mp4").touch()
    predictor = muster.load(classifier)._predictor
    assert next(predictor.run(predictor.read(["long.mp4"]))).source["frame"] == 0
    assert len(decoded) < 100


def test_a_bad_video_is_named_and_progress_is_noted(classifier, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_NOTES", -1)
    write_video("clips/good.mp4", ramp(3))
    Path("clips/bad.mp4").write_bytes(b"no video")
    lines, errors = predicted(capsys, classifier, "clips", "--pictures", "drawn", status=2)
    assert ["error" in line for line in lines] == [True, False, False, False]
    assert "bad.mp4" in errors and "2 of 2 files, frame 2" in errors


@pytest.mark.parametrize("kind", ["coco", "yolo", "voc"])
def test_predictions_read_back_as_labels(detector, kind, capsys):
    photos = sorted(detector.parent.glob("blocks/val2017/*"))
    for folder, photo in zip("ab", photos, strict=False):
        Path("new", folder).mkdir(parents=True)
        shutil.copy(photo, f"new/{folder}/same & <é>.png")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.open(photos[2]).rotate(90, expand=True).save("new/turned.jpg", exif=exif, quality=100)
    write_video("new/clip.mp4", np.array([Image.open(x) for x in photos[3:5]]))
    argv = [detector, "new", "--labels", "round", "--label-format", kind]
    lines, _ = predicted(capsys, *argv, "--threshold", "0.2")

    data = Composer().compose(["task=detection", "data.path=round"]).run.data.build(None)
    (split,) = data.splits.values()
    assert not data.problems and len(split) == len(lines) == 5

    def sort(objects):
        return sorted(objects, key=lambda x: (x[0], [round(edge) for edge in x[1]]))

    edges = ("ymin", "xmin", "ymax", "xmax")
    wanted = [
        sort((x["class"], [x["box"][k] for k in edges]) for x in line["objects"]) for line in lines
    ]
    assert sum(map(len, wanted)) >= 4
    for example in (split[index] for index in range(5)):
        assert images.size_of(example["image"]) == (48, 64)
        names = [data.spec.classes[label] for label in example["labels"]]
        found = sort(zip(names, example["boxes"].tolist(), strict=True))
        matches = [
            x
            for x in wanted
            if [n for n, _ in x] == [n for n, _ in found]
            and np.allclose(
                [b for _, b in x], [b for _, b in found], atol=0.5 if kind == "voc" else 0.01
            )
        ]
        wanted.remove(matches[0])
    assert "holds other files" in refused(capsys, "predict", *argv)


def test_labels_need_a_detector(classifier, detector, capsys):
    assert "finds no objects" in refused(capsys, "predict", classifier, ".", "--labels", "out")
    assert "goes with" in refused(capsys, "predict", detector, ".", "--label-format", "voc")
