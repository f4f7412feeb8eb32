"""What Muster knows of Model Garden's own Tasks: their main metric, and the data that fits them."""

from __future__ import annotations

from typing import Literal

from muster.tasks.garden.settings.params import Params

DATA_SOURCES = {
    "ImageClassificationTask": "images",
    "RetinaNetTask": "boxes",
    "MaskRCNNTask": "instances",
    "SemanticSegmentationTask": "masks",
}
"""By config class, the source that `data.path` chooses."""

_METRICS = {
    "ImageClassificationTask": ["accuracy"],
    "VideoClassificationTask": ["accuracy"],
    "RetinaNetTask": ["AP", "AP50"],
    "MaskRCNNTask": ["AP", "AP50", "mask_AP"],
    "SemanticSegmentationTask": ["mean_iou"],
    "SentencePredictionConfig": ["cls_accuracy"],
    "QuestionAnsweringConfig": ["final_f1", "exact_match"],
    "TaggingConfig": ["f1"],
    "TranslationConfig": ["sacrebleu_score"],
}


def find_kind(params: Params) -> str | None:
    """Returns the nearest of the known config classes that the experiment's extends."""
    return next((name for name in params.schema.config_classes if name in _METRICS), None)


def list_scores(params: Params) -> dict[str, Literal["max", "min"]]:
    """Returns the goal of each known metric. The first selects the best checkpoint."""
    kind = find_kind(params)
    names = _METRICS.get(kind or "", [])
    if params.get("task.train_data.is_multilabel"):
        names = ["meanPR-AUC"] if kind == "ImageClassificationTask" else []
    if params.get("task.use_coco_metrics") is False:
        names = []
    if kind == "SentencePredictionConfig" and params.get("task.metric_type") != "accuracy":
        names = [params.get("task.metric_type")]
    elif kind == "SentencePredictionConfig" and params.get("task.model.num_classes") == 1:
        names = []
    scores: dict[str, Literal["max", "min"]] = {}
    if chosen := params.get("trainer.best_checkpoint_eval_metric"):
        is_higher = params.get("trainer.best_checkpoint_metric_comp") == "higher"
        name = "loss" if chosen == "validation_loss" else chosen.replace("|", "/")
        scores[name] = "max" if is_higher else "min"
    for name in [*names, "loss"]:
        scores.setdefault(name, "min" if name == "loss" else "max")
    return scores
