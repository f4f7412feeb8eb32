"""Trains each task briefly, exports it, and scores the export in a process without Muster.

python benchmarks/exports.py [NAME ...] [--data FOLDER] [--keep FOLDER]
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import DATA, ROOT, run, verdict
from PIL import ExifTags, Image

from muster.registry import entries, plugins

sys.path.append(str(ROOT / "tests" / "serving"))
import held_out

BRIEF = "trainer.eval_every=10000 trainer.pictures=0 schedule.warmup_steps=10"
CELLS = "data.path={scratch}/cells data.image_size=[96,128] trainer.batch_size=8 optimizer=adam"
CASES = {
    "flowers": "task=classification model=resnet18 data.path={data}/images data.image_size=96 "
    "task.eval_crop=0.875 trainer.steps=60 trainer.average=ema",
    "cells": f"task=detection {CELLS} trainer.steps=150",
    "soft_nms": "task=detection task.nms=soft data.image_size=96 model.channels=24 optimizer=adam "
    "trainer.batch_size=8 trainer.steps=200",
    "instance": "task=instance",
    "panoptic": "task=panoptic",
    "videos": "task=video data.path={data}/videos data.frames=8 data.image_size=32 "
    "task.eval_clips=2 task.eval_crops=3 trainer.batch_size=8 trainer.steps=250",
    "skeletons": "task=keypoint_action data.path={data}/skeletons trainer.steps=300",
    "supervised": "task=supervised trainer.steps=300",
}
LITE = ("flowers", "cells", "soft_nms")


def mixed_cells(bccd: Path, folder: Path) -> None:
    """BCCD from a third to twice its size, as JPEG, PNG and JPEG on its side, in COCO's format."""
    data, rng = entries.find("data", "voc").target(None, path=bccd), np.random.default_rng(0)
    for split in ("train", "validation"):
        (folder / split).mkdir(parents=True)
        content: dict[str, list[object]] = {"images": [], "annotations": []}
        content["categories"] = [
            {"id": 7 * i + 3, "name": n} for i, n in enumerate(data.spec.classes)
        ]
        for number, example in enumerate(data.splits[split]):
            photo, exif = Image.open(example["image"].path), Image.Exif()
            size = (rng.uniform(0.8, 1.2, 2) * photo.size * 2 ** rng.uniform(-1.5, 1)).astype(int)
            scale = np.tile(size / photo.size, 2)
            photo, name = photo.resize(tuple(size)), f"{number}.{'jpg' if number % 5 else 'png'}"
            if number % 5 == 1:
                photo, exif[ExifTags.Base.Orientation] = photo.rotate(90, expand=True), 6
            photo.save(folder / split / name, exif=exif, compress_level=1)
            content["images"].append({"id": number, "file_name": name})
            for box, label in zip(example["boxes"], example["labels"].tolist(), strict=True):
                left, top, right, bottom = (box[[1, 0, 3, 2]] * scale).tolist()
                ids = {"id": len(content["annotations"]), "image_id": number}
                shape = {
                    "category_id": 7 * label + 3,
                    "bbox": [left, top, right - left, bottom - top],
                }
                content["annotations"].append(ids | shape)
        (folder / split / "annotations.json").write_text(json.dumps(content))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--keep", type=Path, help="keep the runs here, and use them again")
    given = parser.parse_args()
    plugins.load()
    met = []
    with tempfile.TemporaryDirectory() as temporary:
        scratch = given.keep or Path(temporary)
        for name in given.names or CASES:
            if name == "cells" and not (scratch / "cells").exists():
                mixed_cells(given.data / "bccd", scratch / "cells")
            if not (folder := scratch / "runs" / name).exists():
                words = f"{CASES[name]} {BRIEF * ('steps' in CASES[name])}".split()
                run(
                    *(w.format(data=given.data, scratch=scratch) for w in words),
                    f"run_dir={folder}",
                )
            kinds = ["savedmodel", *["litert"] * (name in LITE)]
            costs = [run("export", folder, "--format", kind) for kind in kinds]
            found = held_out.scored_outside([held_out.job(folder, k) for k in kinds], temporary)
            logged = held_out.recorded(folder)
            for kind, figures, cost in zip(kinds, found, costs, strict=True):
                pairs = ", ".join(f"{k} {v:.6f} (run {logged[k]:.6f})" for k, v in figures.items())
                text = f"{name}, {kind}: {pairs}; exported in {cost.seconds:.0f} s"
                gaps = [abs(value - logged[name]) for name, value in figures.items()]
                met.append(verdict(text, max(gaps) <= 0.001))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
