"""Measures int8 and ONNX exports, thresholds, the search for label mistakes and the analysis page.

`detector` takes runs/finetune_detector, which it first trains if the checkout has none.
"""

from __future__ import annotations

import argparse
import csv
import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import finetuning
import numpy as np
import published_models
from harness.benchmark import Benchmark
from harness.measurement import Measurement, Measurements, Target
from harness.muster_internals import score_exports, time_exports
from harness.process import ROOT, call_in_new_process, read_json, run_muster, split_arguments

BRIEF = "trainer.pictures=0 trainer.eval_every=10000 trainer.steps="
ONNX_CASES = {
    "panoptic": f"task=panoptic data=stuff_scenes data.validation=50 {BRIEF}150",
    "semantic": f"task=semantic {BRIEF}100",
    "table": f"task=supervised data=table {BRIEF}200",
}
ONNX_TOLERANCE = 0.002
INT8 = ("--format=onnx", "--quantize=int8")


def run_json(*argv: object) -> Any:
    command = [sys.executable, ROOT / "run.py", *map(str, argv), "--json"]
    return json.loads(subprocess.check_output(command))


def reproduce_in_onnxruntime(run: Path, scratch: Path) -> Measurements:
    run_muster("export", run, "--format=onnx")
    logged, results = read_json(run / "result.json")["best_metrics"], {}
    for metric, score in score_exports(run, ["onnx"], scratch)[0].items():
        target = Target(logged[metric] - ONNX_TOLERANCE, logged[metric] + ONNX_TOLERANCE)
        results[f"{metric}/run"] = Measurement(logged[metric])
        results[f"{metric}/onnx"] = Measurement(score, target=target)
    return results


def measure_onnx(case: str, data: Path, scratch: Path) -> Measurements:
    run_muster(*split_arguments(ONNX_CASES[case], data=data), f"run_dir={(run := scratch / case)}")
    return reproduce_in_onnxruntime(run, scratch)


def compare_int8(run: Path, photo: Path, before: float, after: float) -> Measurements:
    """The run has its float32 and int8 ONNX exports already."""
    run_muster("export", run)
    sizes = [(run / "export" / x / "model.onnx").stat().st_size for x in ("onnx", "onnx-int8")]
    times = call_in_new_process(time_exports, run, ["savedmodel", "onnx", "onnx-int8"], photo)
    return {
        "score": Measurement(before),
        "score/int8": Measurement(after, target=Target(at_least=before - 0.02)),
        "size": Measurement(sizes[0] / 1e6, "MB"),
        "size/int8": Measurement(sizes[1] / 1e6, "MB", target=Target(at_most=0.3e-6 * sizes[0])),
        **{f"latency/{name}": Measurement.median(x, "ms") for name, x in times.items()},
    }


def measure_resnet18(data: Path, scratch: Path) -> Measurements:
    """All 500 photos are scored. A hundred of them also calibrate it, without their labels."""
    run, imagenet = scratch / "runs" / "resnet18", data / "imagenet_val"
    published_models.write_imagenet_table(imagenet, table := scratch / "labels.csv")
    lines = [*published_models.published.choose("timm/resnet18.a1_in1k"), "trainer.steps=0"]
    lines += [f"data.annotations={table}", f"data.images={imagenet / 'data'}"]
    run_muster(*lines, f"run_dir={run}")
    results = reproduce_in_onnxruntime(run, scratch)
    compared = run_json("export", run, *INT8, "--max-loss=1")["quantization"]
    scores = (compared[side]["score"] for side in ("checkpoint", "export"))
    results["examples"] = Measurement(compared["examples"], target=Target(500, 500))
    return results | compare_int8(run, min((imagenet / "data").iterdir()), *scores)


def measure_detector(data: Path, scratch: Path) -> Measurements:
    if not (trained := ROOT / "runs" / "finetune_detector").exists():
        run_muster(*split_arguments(finetuning.DETECTOR, data=data), f"run_dir={trained}")
    run = Path(shutil.copytree(trained, scratch / "detector"))
    results = reproduce_in_onnxruntime(run, scratch)
    compared = run_json("export", run, *INT8, "--max-loss=1")["quantization"]
    scores = (compared[side]["score"] for side in ("checkpoint", "export"))
    point = run_json("analyze", run, "--split=test", "--threshold=precision:0.9")["operating_point"]
    results["test/precision"] = Measurement(point["precision"], target=Target(0.85, 0.95))
    return results | compare_int8(run, min((data / "bccd" / "JPEGImages").iterdir()), *scores)


def measure_label_noise(data: Path, scratch: Path) -> Measurements:
    """Moves 5% of the flower photos to another class's folder."""
    rng, photos = np.random.default_rng(0), sorted((data / "images").glob("*/*.jpg"))
    classes, changed = sorted({photo.parent.name for photo in photos}), set()
    picked = rng.choice(len(photos), len(photos) // 20, replace=False)
    for number, photo in enumerate(photos):
        name = photo.parent.name
        if number in picked:
            name = rng.choice([other for other in classes if other != name])
            changed.add(f"{name}/{number}.jpg")
        (scratch / "noisy" / name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(photo, scratch / "noisy" / name / f"{number}.jpg")
    lines = ["experiment=finetune_classifier", f"data.path={scratch / 'noisy'}", "data.folds=5"]
    run_muster(*lines, f"sweep_dir={scratch / 'folds'}")
    with open(
        run_json("analyze", scratch / "folds")["label_mistakes_csv"], encoding="utf-8-sig"
    ) as file:
        top = {row["file"] for row in list(csv.DictReader(file))[: len(photos) // 10]}
    return {"found": Measurement(len(top & changed) / len(changed), target=Target(at_least=0.7))}


def measure_page(data: Path, scratch: Path) -> Measurements:
    """COCO's 100 photos, 50 times over, with the 100 detections each of an untrained detector."""
    truth = read_json(next((data / "coco_val").glob("annotations/*.json")))
    content: dict[str, Any] = {"categories": truth["categories"], "images": [], "annotations": []}
    (folder := scratch / "many").mkdir()
    for copy in range(50):
        for image in truth["images"]:
            name = f"{copy}-{image['file_name']}"
            photo = (data / "coco_val" / "val2017" / image["file_name"]).read_bytes()
            (folder / name).write_bytes(photo + bytes(copy))  # Equal files would count as one.
            content["images"].append(image | {"id": 100 * image["id"] + copy, "file_name": name})
        for x in truth["annotations"]:
            ids = {"id": len(content["annotations"]), "image_id": 100 * x["image_id"] + copy}
            content["annotations"].append(
                {k: x[k] for k in ("bbox", "category_id", "iscrowd")} | ids
            )
    (folder / "annotations.json").write_text(json.dumps(content))
    lines = "task=detection data.image_size=64 model.channels=8 model.max_level=4 trainer.steps=0"
    run = scratch / "runs" / "many"
    run_muster(
        *lines.split(), "task.score_threshold=0.001", f"data.path={folder}", f"run_dir={run}"
    )
    usage = run_muster("analyze", run)
    size = (run / "analysis" / "validation" / "index.html").stat().st_size / 1e6
    return {
        "examples": Measurement(
            read_json(run / "result.json")["examples"]["validation"], target=Target(5000, 5000)
        ),
        "size": Measurement(size, "MB", target=Target(at_most=20)),
        "stored": Measurement((run / "predictions.npz").stat().st_size / 1e6, "MB"),
        "time": Measurement(usage.seconds, "s"),
    }


PARTS = {
    "resnet18": measure_resnet18,
    "detector": measure_detector,
    **{case: partial(measure_onnx, case) for case in ONNX_CASES},
    "label_noise": measure_label_noise,
    "page": measure_page,
}


def measure(part: str, options: argparse.Namespace, scratch: Path) -> Measurements:
    return PARTS[part](options.data, scratch)


if __name__ == "__main__":
    Benchmark("deployment", __doc__, PARTS, data=True).run(measure)
