"""Fits four of coco_tiny's photos, to show that masks survive resizing, padding and flips.

python benchmarks/overfit.py [instance] [panoptic] [--data FOLDER] [--keep FOLDER]
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from common import DATA, read, run, verdict

CASES = {
    "instance": ("mask_rcnn_r18", {"mask_AP50": 0.7}),
    "panoptic": ("panoptic_fpn_r18", {"PQ": 0.5, "mask_AP50": 0.7}),
}
SETTINGS = ("data.image_size=256", "trainer.batch_size=4", "trainer.steps=300")


def first_four(source: Path, folder: Path) -> None:
    """Writes the first four training images as a set that validates on them too."""
    shutil.copytree(source / "train2017", folder / "images")
    for kind in ("instances", "panoptic"):
        content = read(source / f"annotations/{kind}_train2017.json")
        content["images"] = content["images"][:4]
        ids = {image["id"] for image in content["images"]}
        content["annotations"] = [a for a in content["annotations"] if a["image_id"] in ids]
        for split in ("train", "val"):
            (folder / f"{kind}_{split}.json").write_text(json.dumps(content))
    for split in ("train", "val"):
        shutil.copytree(source / "annotations/panoptic_train2017", folder / f"panoptic_{split}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(CASES))
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--keep", type=Path, help="where to leave the runs, for their pictures")
    given, met = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "data"
        first_four(given.data / "coco_tiny", data)
        for task in given.tasks or CASES:
            (model, targets), folder = CASES[task], (given.keep or Path(scratch)) / task
            choices = (f"task={task}", f"model={model}", f"data.path={data}", f"run_dir={folder}")
            cost = run(*choices, *SETTINGS)
            metrics = read(folder / "result.json")["metrics"]
            scores = ", ".join(f"{name} {metrics[name]:.4f}" for name in targets)
            reached = all(metrics[name] >= low for name, low in targets.items())
            met.append(verdict(f"{task}: {scores} in {cost.seconds:.0f} s", reached))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
