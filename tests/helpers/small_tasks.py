"""The arguments of a small run of each built-in task. A new task needs no entry to be tested."""

from support import TINY_DETECTOR, TINY_TWO_STAGE

from muster.engine import tracing
from muster.registry import entries

BUILT_IN_TASKS = [n for n, e in entries.of_kind("task").items() if tracing.is_built_in(e.target)]
NEWER_MODELS = ["anchor_free", "detr", "vit", "convnext", "efficientnet", "mobilenet"]
CASES = [*BUILT_IN_TASKS, "efficientdet", *NEWER_MODELS[:3]]

TINY_VIT = [
    "model.backbone=vit",
    *(f"model.backbone.{x}" for x in ("width=8", "heads=2", "depth=2")),
]
_ON_BACKBONE = ["task=classification", "model=image_classifier", "trainer.batch_size=4"]

TINY_SUPERNET = ["model.nodes=1", "model.channels=2", "trainer.batch_size=4"]
SMALLER = {
    "darts": ["task=darts", *TINY_SUPERNET, "model.operations=[none,average_pool_3x3]"],
    "cars": [
        "task=cars",
        *TINY_SUPERNET,
        "model.operations=[skip,max_pool_3x3]",
        "trainer.population=2",
    ],
    "detection": TINY_DETECTOR,
    "efficientdet": [*TINY_DETECTOR, "model=efficientdet", "model.neck_depth=1", "task.nms=soft"],
    "anchor_free": [*TINY_DETECTOR, "model=anchor_free", *TINY_VIT],
    "detr": [
        *(line for line in TINY_DETECTOR if "max_level" not in line),
        *("model=detr", "model.queries=8", "model.heads=2", "model.hidden_units=32"),
        *("model.encoder_depth=1", "model.decoder_depth=2"),
    ],
    "vit": [
        *_ON_BACKBONE,
        *TINY_VIT,
        "model.backbone.layer_scale=true",
        "model.lora_rank=2",
        "task.eval_interpolation=bicubic",
        "task.eval_crop=0.9",
    ],
    "convnext": [*_ON_BACKBONE, "model.backbone=convnext_tiny"],
    "efficientnet": [*_ON_BACKBONE, "model.backbone=timm_efficientnet_b0"],
    "mobilenet": [*_ON_BACKBONE, "model.backbone=mobilenetv3_large"],
    "instance": ["task=instance", "data=scenes", *TINY_TWO_STAGE],
    "panoptic": ["task=panoptic", "data=stuff_scenes", *TINY_TWO_STAGE],
    "classification": ["task=classification", "task.mixup=1", "task.cutmix=1", "model.width=4"],
    "multitask": [
        "task=multitask",
        "trainer=joint",
        "trainer.batch_size=4",
        "tasks.classification.eval_batches=1",
        *(
            f"tasks.detection.{line}"
            for line in TINY_DETECTOR
            if line.startswith(("data", "model"))
        ),
    ],
}


def small_run(case):
    return SMALLER.get(case, [f"task={case}", "trainer.batch_size=4"])
