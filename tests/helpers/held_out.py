"""Hands a run's validation split to `outside.py`, as files and plain values."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

from muster.config.compose import Composer
from muster.data.io import images
from muster.data.structures.boxes import GroundTruth
from muster.data.structures.masks import thing_classes
from muster.engine.task_bundle import TaskBundle
from muster.runs.folder import RunFolder
from muster.tasks.detection.metrics import to_xywh
from muster.tasks.instance.masks import get_rles
from muster.tasks.panoptic.segments import ground_truth_map
from muster.tasks.tables.sources import CATEGORIES, FACT, NUMBERS


def _task_config(run, member):
    return Composer(recorded=RunFolder.open(str(run)).config()).compose([]).run.tasks[member]


def validation(run, member=None):
    """The examples, and their spec."""
    config = _task_config(run, member)
    found = TaskBundle.for_training(member, config, config.data.build(None))
    split = found.splits["validation"]
    return [split[index] for index in range(len(split))], found.spec


def recorded(run, member=None):
    """The figures that training logged for the best checkpoint."""
    folder = RunFolder.open(str(run))
    best = ("validation", folder.result()["best"]["step"])
    row = next(row for row in folder.read_metrics() if (row["split"], row["step"]) == best)
    return {name.removeprefix(f"{member}/"): value for name, value in row.items()}


def job(run, kind="savedmodel", member=None):
    """For an export in its usual place."""
    examples, spec = validation(run, member)
    task = _task_config(run, member).task.name
    folder = Path(run, "export", "-".join(filter(None, [member, kind])))
    plain = [_inputs(one, spec, task) | _truth(one, spec, task) for one in examples]
    return {"kind": kind, "folder": str(folder), "examples": plain}


def scored_outside(jobs, scratch):
    """Each job's figures, from one new process."""
    (file := Path(scratch, "jobs.pickle")).write_bytes(pickle.dumps(jobs))
    env = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    program = [sys.executable, "-I", Path(__file__).with_name("outside.py"), file]
    done = subprocess.run(program, capture_output=True, text=True, env=env, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def _inputs(example, spec, task):
    if task == "video":
        video = example["video"]
        frames = (
            str(video.reader.path) if hasattr(video, "reader") else video[list(range(len(video)))]
        )
        return {"inputs": {"frames": frames}, "side": round(1.5 * max(spec.input_shape[1:3]))}
    if task == "keypoint_action":
        seen = example.get("visible", np.ones(example["keypoints"].shape[:2]))
        return {"inputs": {"keypoints": example["keypoints"], "visible": seen.astype(float)}}
    if FACT in spec.facts:
        cells = [*example[NUMBERS], *example[CATEGORIES]]
        return {"cells": cells}
    if task == "supervised":
        return {"inputs": {"input": example["input"]}}
    image = example.get("image", example.get("input"))
    is_file = isinstance(image, images.ImageFile)
    return {"inputs": {"image": str(image.path)} if is_file else {"pixels": image}}


def _truth(example, spec, task):
    if "mask" in example:
        return {"mask": np.asarray(example["mask"])}
    if not spec.classes:
        return {"value": example["label"]}
    if "boxes" not in example:
        return {"class": spec.classes[int(example["label"])]}
    truth, things = GroundTruth.of(example), len(thing_classes(spec))
    masks = get_rles(example)
    objects = [
        {"class": spec.classes[label], "bbox": box, "area": 1, "iscrowd": int(crowd)}
        | {"segmentation": mask}
        for label, box, crowd, mask in zip(
            truth.labels, to_xywh(truth.boxes).tolist(), truth.crowd, masks, strict=True
        )
        if label < things
    ]
    height, width = images.size_of(example["image"])
    found = {"objects": objects, "size": {"height": height, "width": width}}
    if task == "panoptic":
        whole = ground_truth_map(example, things).to_detections()
        names = [spec.classes[label] for label in whole["labels"]]
        found["segments"] = list(zip(names, whole["masks"], strict=True))
    return found
