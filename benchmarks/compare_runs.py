"""Times `muster compare` on two detectors' results for 5,000 images.

The objects are those of `coco_eval`'s 100 images, 50 times over. Each image gets 100 made-up
detections: three noisy copies of each object, and false alarms for the rest.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from harness.benchmark import Benchmark, positive_int
from harness.measurement import Measurement, Measurements, Target
from harness.process import ROOT, read_json, run_muster

from muster.data.structures.boxes import GroundTruth
from muster.runs import per_example
from muster.tasks.detection.metrics import CocoEvaluator

DETECTIONS, CLASSES = 100, 80


def read_images(file: Path) -> list[GroundTruth]:
    content, by_image = read_json(file), defaultdict(list)
    labels = {category["id"]: label for label, category in enumerate(content["categories"])}
    for x in content["annotations"]:
        left, top, width, height = x["bbox"]
        box = top, left, top + height, left + width
        by_image[x["image_id"]].append((box, labels[x["category_id"]], x["area"], x["iscrowd"]))
    names = ("boxes", "labels", "area", "crowd")
    columns = (dict(zip(names, zip(*rows, strict=True), strict=True)) for rows in by_image.values())
    return [GroundTruth.of({"image": None, **fields}) for fields in columns]


def detect(truth: GroundTruth, noise: float, rng: np.random.Generator) -> dict[str, Any]:
    source = np.arange(DETECTIONS) % len(truth.labels)
    is_copy = np.arange(DETECTIONS) < 3 * len(truth.labels)
    boxes, errors = truth.boxes[source], np.where(is_copy, noise, 0.3) * rng.random(DETECTIONS)
    sizes = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    boxes = boxes + sizes * errors[:, None] * rng.uniform(-1, 1, boxes.shape)
    is_right = is_copy | (rng.random(DETECTIONS) < 0.5)
    labels = np.where(is_right, truth.labels[source], rng.integers(CLASSES, size=DETECTIONS))
    return {"boxes": boxes, "labels": labels, "scores": rng.random(DETECTIONS) - 3 * errors}


def write_run(folder: Path, images: list[GroundTruth], count: int, seed: int) -> float:
    """Puts the results in a real run's folder. Returns the seconds that matching them took."""
    run_muster("task=detection", "trainer.steps=1", f"seed={seed}", f"run_dir={folder}")
    evaluator = CocoEvaluator(list(map(str, range(CLASSES))), DETECTIONS, "bbox")
    rng = np.random.default_rng(seed)
    for index in range(count):
        truth = images[index % len(images)]
        evaluator.add_image(index, truth, detect(truth, 0.3 - 0.02 * seed, rng))
    start = time.perf_counter()
    examples = per_example.ScoredExamples("", count, statistics=evaluator.to_statistics())
    seconds = time.perf_counter() - start
    per_example.write(folder / per_example.FILE, 1, [examples])
    result = read_json(folder / "result.json") | {"best_metrics": evaluator.result()}
    (folder / "result.json").write_text(json.dumps(result))
    return seconds


def measure(part: str, options: argparse.Namespace, scratch: Path) -> Measurements:
    images = read_images(options.data / "coco_eval" / "instances_val2014_100.json")
    matching = [write_run(scratch / str(seed), images, options.images, seed) for seed in (0, 1)]
    command = [ROOT / "run.py", "compare", scratch / "0", scratch / "1", "--json"]
    start = time.perf_counter()
    (found,) = json.loads(subprocess.check_output([sys.executable, *command]))["comparisons"]
    seconds = time.perf_counter() - start
    intervals = sum(bool(effect["over_examples"]) for effect in found["metrics"].values())
    return {
        "images": Measurement(options.images),
        "intervals": Measurement(intervals, target=Target(at_least=12)),
        "compare": Measurement(seconds, "s", target=Target(at_most=60)),
        "matching": Measurement.median(matching, "s"),
        "size": Measurement((scratch / "0" / per_example.FILE).stat().st_size / 1e6, "MB"),
    }


if __name__ == "__main__":
    benchmark = Benchmark("compare_runs", __doc__, ["coco"], data=True)
    benchmark.add_argument("--images", type=positive_int, default=5000, help="default: %(default)s")
    benchmark.run(measure)
