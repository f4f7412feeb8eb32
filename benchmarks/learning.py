"""Trains each documented command, and checks its last evaluation against its target.

python benchmarks/learning.py [NAME ...] [--data FOLDER]
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from common import DATA, read, run, verdict

FASHION = "/usr/share/datasets/fashion-mnist"  # Debian's dataset-fashion-mnist

CASES = {
    "scenes": ("task=detection optimizer=adam", {"AP50": 0.80}),
    "scenes_sgd": ("task=detection optimizer=sgd", {"AP50": 0.50}),
    "bccd": (
        "task=detection model=retinanet_r18 data.path={data}/bccd trainer.steps=800 "
        "trainer.batch_size=8",
        {"AP50": 0.85, "AP": 0.50},
    ),
    "efficientdet": ("task=detection model=efficientdet", {"AP50": 0.80}),
    "bccd_bifpn": (
        "task=detection model=efficientdet_r18 data.path={data}/bccd trainer.steps=800 "
        "trainer.batch_size=8",
        {"AP50": 0.85},
    ),
    "instance": ("task=instance", {"mask_AP": 0.40}),
    "panoptic": ("task=panoptic", {"PQ": 0.55}),
    "digits": ("task=classification", {"accuracy": 0.90}),
    "flowers": ("task=classification model=resnet18 data.path={data}/images", {"accuracy": 0.85}),
    "fashion": (f"task=classification data.path={FASHION}", {"accuracy": 0.91}),
    "moving_digits": ("task=video", {"accuracy": 0.50}),
    "videos": ("task=video data.path={data}/videos", {"accuracy": 0.85}),
    "figures": ("task=keypoint_action", {"accuracy": 0.50}),
    "skeletons": ("task=keypoint_action data.path={data}/skeletons", {"accuracy": 0.95}),
    "supervised": ("task=supervised", {"accuracy": 0.50}),
    "multitask": ("task=multitask", {"detection/AP50": 0.30, "classification/accuracy": 0.50}),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--data", default=DATA, help="the real data sets")
    given = parser.parse_args()
    if unknown := set(given.names) - CASES.keys():
        parser.error(f"no such case: {min(unknown)}")
    met = []
    for name in given.names or CASES:
        line, targets = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            cost = run(
                *(word.format(data=given.data) for word in line.split()), f"run_dir={folder}"
            )
            metrics = read(Path(folder) / "result.json")["metrics"]
        shown = [*targets, *(["AP"] if "AP" in metrics and "AP" not in targets else [])]
        scores = ", ".join(f"{metric} {metrics[metric]:.4f}" for metric in shown)
        text = f"{name}: {scores} in {cost.seconds:.0f} s and {cost.peak_gib:.2f} GiB"
        met.append(verdict(text, all(metrics[metric] >= low for metric, low in targets.items())))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
