"""Runs one step and one evaluation of each recipe, with its real model and input size.

The part `sizes` counts the parameters of EfficientDet-D0 to D7.
"""

from __future__ import annotations

import argparse
import math
import shutil
from pathlib import Path

from harness.benchmark import Benchmark
from harness.measurement import Measurement, Measurements
from harness.muster_internals import count_trainable_parameters
from harness.process import ROOT, read_json, run_muster, split_arguments
from overfit_masks import copy_four_coco_images

# Only the batch size is reduced. Pretrained weights would change no shape, so none are downloaded.
COCO = "data.path={subset}/coco model.pretrained=null trainer.batch_size=1"
VIDEO = "data.path={subset}/videos trainer.batch_size=1 trainer.eval_batch_size=1 task.eval_clips=1"
NAS = "data.path={subset}/images data.image_size=32 trainer.batch_size=2"
SETTINGS = {
    # Tracing every operation of eight cells takes far longer than running them once.
    "darts_cifar10": f"{NAS} trainer.eager=true",
    "cars_cifar10": f"{NAS} trainer.eager=true",
    "nas_cell_cifar10": NAS,
    "efficientdet_coco": COCO,
    "finetune_classifier": "data.path={subset}/images model.pretrained=null trainer.batch_size=2",
    "finetune_detector": COCO,
    "finetune_semantic": COCO,
    "finetune_text": "model.pretrained=null task.tokenizer=null trainer.batch_size=8",
    "mask_rcnn_coco": COCO,
    "panoptic_fpn_coco": COCO,
    "retinanet_coco": COCO,
    "resnet50_imagenet": "data.path={subset}/images trainer.batch_size=2",
    "resnet3d_kinetics": VIDEO,
    "slowonly_kinetics": VIDEO,
    "poem_penn_action": "data.path={data}/skeletons",
    "supervised_mnist": "",
    "multitask_joint": "tasks.detection.data.path={subset}/coco "
    "tasks.classification.data.path={subset}/images",
}
PUBLISHED_MILLIONS = (3.9, 6.6, 8.1, 12, 21, 34, 52, 52)


def list_recipes() -> list[str]:
    return sorted(path.stem for path in (ROOT / "conf/experiment").glob("*.yaml"))


def copy_subsets(data: Path, folder: Path) -> None:
    """Writes small datasets for detection, image classification and video classification."""
    copy_four_coco_images(data / "coco_tiny", folder / "coco")
    for source, target, count in (("images", "images", 5), ("videos/test", "videos", 2)):
        for class_dir in sorted(filter(Path.is_dir, (data / source).iterdir()))[:2]:
            (folder / target / class_dir.name).mkdir(parents=True)
            for file in sorted(class_dir.iterdir())[:count]:
                shutil.copy(file, folder / target / class_dir.name)


def count_efficientdet_parameters() -> Measurements:
    """Builds each size with 90 classes, as the published models have."""
    counts = [count_trainable_parameters(f"efficientdet_d{size}", 90) for size in range(8)]
    rounded = tuple(float(f"{count / 1e6:.2g}") for count in counts)
    results = {f"d{size}": Measurement(count) for size, count in enumerate(counts)}
    return results | {"match_published": Measurement(rounded == PUBLISHED_MILLIONS)}


def measure(part: str, options: argparse.Namespace, scratch: Path) -> Measurements:
    if part == "sizes":
        return count_efficientdet_parameters()
    copy_subsets(options.data, scratch)
    argv = split_arguments(SETTINGS[part], data=options.data, subset=scratch)
    usage = run_muster(f"experiment={part}", *argv, "trainer.steps=1", f"run_dir={scratch}/run")
    result = read_json(scratch / "run" / "result.json")
    return {
        "completed": Measurement(result["step"] == 1 and math.isfinite(result["best"]["value"])),
        "time": Measurement(usage.seconds, "s"),
        "peak_memory": Measurement(usage.peak_gib, "GiB"),
    }


if __name__ == "__main__":
    Benchmark("recipes", __doc__, [*list_recipes(), "sizes"], data=True).run(measure)
