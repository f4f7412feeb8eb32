"""Each workload in Muster's words and in Model Garden's.

Both train every layer from scratch, with batch norm, by SGD with momentum at a constant rate.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_SLIM = Path(__file__).with_name("slim.py")


@dataclass(frozen=True)
class Workload:
    """What both sides are to train.

    Attributes:
        records: The folder of its TFRecords.
        batch: Examples in a step.
        window: Steps in one measurement of speed.
        muster: Its arguments. `{data}` and `{records}` stand for those folders.
        experiment: Model Garden's name for the task. These have no `gs://` defaults.
        peer: Its settings, by dotted key. It runs in a folder beside those of the records.
    """

    records: str
    batch: int
    window: int
    muster: tuple[str, ...]
    experiment: str
    peer: Mapping[str, object]


DETECTOR = Workload(
    records="blood_cells",
    batch=8,
    window=2,
    muster=(
        "task=detection",
        "data.path='{data}/bccd'",
        "data.image_size=256",
        "model=retinanet",
        "model.backbone=resnet18",
        "model.channels=64",
        "model.head_depth=2",
        "model.max_level=7",
        "trainer.clip_norm=null",
    ),
    experiment="retinanet",
    peer={
        "task.annotation_file": "../blood_cells/val.json",
        "task.model.num_classes": 4,  # Its class 0 is never predicted.
        "task.model.input_size": [256, 256, 3],
        "task.model.backbone.resnet.model_id": 18,
        "task.model.decoder.fpn.num_filters": 64,
        "task.model.head.num_filters": 64,
        "task.model.head.num_convs": 2,
        "task.model.anchor.anchor_size": 2.5,
        "task.model.detection_generator.nms_version": "batched",
        "task.train_data.parser.aug_rand_hflip": True,
        "task.train_data.parser.aug_scale_min": 0.8,
        "task.train_data.parser.aug_scale_max": 1.25,
    },
)


def _classifier(
    records: str, side: int, window: int, muster: tuple[str, ...], resnet: Mapping[str, object]
) -> Workload:
    return Workload(
        records=records,
        batch=64,
        window=window,
        muster=(
            "task=classification",
            "data.path='{records}'",
            f"data.image_size={side}",
            "task.flip=true",
            "task.min_crop=0.35",
            "model=image_classifier",
            *muster,
        ),
        experiment="image_classification",
        peer={
            "task.model.num_classes": 5,
            "task.model.input_size": [side, side, 3],
            "task.train_data.crop_area_range": [0.35, 1.0],
            **{f"task.model.backbone.resnet.{key}": value for key, value in resnet.items()},
        },
    )


CLASSIFIER = _classifier("thumbnails", 32, 5, ("model.backbone=resnet18",), {"model_id": 18})
SMALL = _classifier(
    "photos",
    32,
    10,
    ("model.backbone=resnet10_quarter", f"--plugin={_SLIM}"),
    {"model_id": 10, "depth_multiplier": 0.25},
)
