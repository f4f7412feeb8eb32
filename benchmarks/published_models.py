"""Compares each pretrained preset with timm or transformers, and times it.

PYTORCH_PYTHON names the Python of an environment with torch, timm and transformers, which can be
made with `micromamba create -c conda-forge -n torch pytorch-cpu timm transformers scipy`.
"""

from __future__ import annotations

import argparse
import csv
import os
import subprocess
import sys
import timeit
from pathlib import Path

import numpy as np
from harness.benchmark import Benchmark
from harness.measurement import Measurement, Measurements, Target
from harness.process import ROOT, call_in_new_process, read_json, run_muster
from PIL import Image

sys.path.append(str(ROOT / "tests" / "helpers"))
import published

# Each model's weights, their licence, and the score that their authors give.
MODELS = {
    name: (published.PRESETS.get(name) or f"timm/{name}.a1_in1k", "Apache-2.0", score)
    for name, score in {
        "resnet18": "top-1 0.715",
        "resnet50": "top-1 0.804",
        "mobilenetv3_large": "top-1 0.758",
        "efficientnet_b0": "top-1 0.777",
        "convnext_tiny": "top-1 0.829",
        "vit_small": "top-1 0.814",
        "dinov2_small": "top-1 0.811, with a linear probe",
        "detr_r50": "AP 0.420",
    }.items()
}
DETR_AP = 0.4307  # of transformers on coco_val


def run_pytorch(*arguments: object) -> str:
    if not (python := os.environ.get("PYTORCH_PYTHON")):
        sys.exit(__doc__)
    command = [python, ROOT / "benchmarks" / "pytorch" / "reference.py", *arguments]
    return subprocess.check_output(list(map(str, command)), text=True, stderr=subprocess.DEVNULL)


def run_model(source: str, pixels: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """Returns the outputs, and five timings of one image in milliseconds."""
    from muster import tf

    function = tf.function(published.load(source, pixels.shape[1:3]), autograph=False)
    images = [tf.constant(image[None], tf.float32) for image in pixels]
    outputs = np.concatenate([function(image) for image in images])
    seconds = timeit.repeat(lambda: function(images[0]), number=1, repeat=5)
    return outputs, [1000 * x for x in seconds]


def write_imagenet_table(folder: Path, table: Path) -> None:
    """One-hot columns name all 1,000 classes, of which the photos have only some."""
    classes = [line.split()[0] for line in (folder / "synset_words.txt").read_text().splitlines()]
    with table.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", *classes])
        for line in (folder / "dataset.txt").read_text().splitlines():
            path, label = line.split(", ")
            writer.writerow([Path(path).name, *(int(i == int(label)) for i in range(1000))])


def measure(part: str, options: argparse.Namespace, scratch: Path) -> Measurements:
    source, imagenet = MODELS[part][0], options.data / "imagenet_val"
    size = (1056, 800) if source == published.DETR else (224, 224)
    photos = sorted((options.data / "coco_val" / "val2017").iterdir())[:2]
    pixels = np.array([Image.open(photo).convert("RGB").resize(size) for photo in photos])
    np.save(scratch / "pixels.npy", pixels)
    run_pytorch("outputs", source, scratch / "pixels.npy", scratch / "outputs.npy")
    outputs, times = call_in_new_process(run_model, source, pixels)
    difference = float(np.abs(outputs - np.load(scratch / "outputs.npy")).max())
    results = {
        "difference": Measurement(difference, target=Target(at_most=1e-3)),
        "latency": Measurement.median(times, "ms"),
    }
    lines, metric = [*published.choose(source), "trainer.steps=0", "trainer.pictures=0"], None
    if source == published.DETR:
        lines += [f"data.path={options.data / 'coco_val'}", "trainer.batch_size=1"]
        metric, reference, margin = "AP", DETR_AP, 0.005
    elif source.startswith("timm/"):
        write_imagenet_table(imagenet, scratch / "labels.csv")
        lines += [f"data.annotations={scratch / 'labels.csv'}", f"data.images={imagenet / 'data'}"]
        metric, reference, margin = "accuracy", float(run_pytorch("top1", source, imagenet)), 0.01
    else:  # It has no head to score, so the run only counts its parameters.
        np.savez(scratch / "two.npz", x=pixels, y=[0, 1])
        lines.append(f"data.path={scratch / 'two.npz'}")
    run_muster(*lines, f"run_dir={scratch / 'run'}")
    result = read_json(scratch / "run" / "result.json")
    if metric:
        target = Target(reference - margin - 1e-9, reference + margin + 1e-9)
        results["score"] = Measurement(result["metrics"][metric], target=target)
        results["reference"] = Measurement(reference)
    return results | {"parameters": Measurement(result["parameters"] / 1e6, "M")}


if __name__ == "__main__":
    Benchmark("published_models", __doc__, MODELS, data=True).run(measure)
