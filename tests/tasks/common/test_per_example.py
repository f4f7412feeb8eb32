"""A resampled metric equals the metric of the resampled examples."""

import contextlib
import io
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import shared_data

from muster import DataSpec
from muster.data.structures.boxes import GroundTruth
from muster.runs import per_example
from muster.tasks.common import metrics
from muster.tasks.common.labels.metrics import Accuracy, PrecisionRecall, RocAndRecall
from muster.tasks.detection.metrics import COCO_METRICS, CocoEvaluator, to_xywh


def resample(statistics, picks, tmp_path):
    """Returns the metrics of the picked examples, after a trip through the file."""
    count = statistics[0].examples
    per_example.write(
        tmp_path / "x.npz", 0, [per_example.ScoredExamples("", count, statistics=statistics)]
    )
    (task,) = per_example.read(tmp_path / "x.npz")[1]
    weights = np.stack([np.ones(count), np.bincount(picks, minlength=count)])
    found = {k: v[1] for statistic in task.statistics for k, v in statistic.score(weights).items()}
    return {name: None if np.isnan(value) else value for name, value in found.items()}


def score_by_pycocotools(images, classes):
    """Each image is a pair of lists: its annotations and its detections."""
    truth, results = COCO(), []
    truth.dataset = {
        "info": {},
        "images": [],
        "annotations": [],
        "categories": [{"id": x} for x in classes],
    }
    for number, (annotations, detections) in enumerate(images, 1):
        truth.dataset["images"].append({"id": number})
        for annotation in annotations:
            ids = {"image_id": number, "id": len(truth.dataset["annotations"]) + 1}
            truth.dataset["annotations"].append(annotation | ids)
        results += [detection | {"image_id": number} for detection in detections]
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {
        name: None if x < 0 else x for name, x in zip(COCO_METRICS, evaluation.stats, strict=True)
    }


def assert_resamples_equal_pycocotools(images, classes, rng, tmp_path):
    def to_arrays(items):
        left, top, width, height = np.reshape([x["bbox"] for x in items], (-1, 4)).T
        labels = np.array([classes.index(x["category_id"]) for x in items], int)
        return {"boxes": np.column_stack([top, left, top + height, left + width]), "labels": labels}

    evaluator = CocoEvaluator(list(map(str, classes)), 100, "bbox")
    for index, (annotations, detections) in enumerate(images):
        fields = {
            "area": [x["area"] for x in annotations],
            "crowd": [x["iscrowd"] for x in annotations],
        }
        truth = GroundTruth.of(to_arrays(annotations) | fields | {"image": None})
        for annotation, box in zip(annotations, to_xywh(truth.boxes).tolist(), strict=True):
            annotation["bbox"] = box  # as float32 has rounded it
        evaluator.add_image(
            index,
            truth,
            to_arrays(detections) | {"scores": np.array([x["score"] for x in detections])},
        )
    for picks in (np.arange(len(images)), np.sort(rng.integers(len(images), size=len(images)))):
        found = resample(evaluator.to_statistics(), picks, tmp_path)
        expected = score_by_pycocotools([images[index] for index in picks], classes)
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_a_bootstraps_ap_equals_pycocotools_on_the_same_resample(seed, tmp_path):
    rng, images = np.random.default_rng(seed), []
    for _ in range(25):
        count = int(rng.integers(0, 9))
        boxes = np.hstack(
            [rng.uniform(0, 40, (count, 2)), rng.uniform(15, 130, (count, 1)).repeat(2, 1)]
        )
        annotations = [
            {
                "bbox": box,
                "area": box[2] * box[3] * 0.8,
                "iscrowd": int(rng.random() < 0.15),
                "category_id": int(rng.integers(3)),
            }
            for box in boxes.tolist()
        ]
        near = [*annotations * int(rng.integers(4)), {"bbox": [5, 5, 50, 50], "category_id": 3}]
        detections = [
            {
                "bbox": (x["bbox"] * rng.normal(1, 0.08, 4)).tolist(),
                "category_id": x["category_id"],
                "score": rng.random(),
            }
            for x in near[: int(rng.integers(30))]
        ]
        images.append((annotations, detections))
    assert_resamples_equal_pycocotools(images, [0, 1, 2, 3], rng, tmp_path)


def test_a_bootstraps_ap_equals_pycocotools_on_cocos_own_demo(tmp_path):
    folder = shared_data("coco_eval")
    truth = json.loads((folder / "instances_val2014_100.json").read_text())
    results = json.loads(next(folder.glob("*fakebbox*")).read_text())
    for number, detection in enumerate(
        results
    ):  # Copies of an image would order its ties otherwise.
        detection["score"] += number * 1e-9
    images = [
        tuple(
            [x for x in items if x["image_id"] == image["id"]]
            for items in (truth["annotations"], results)
        )
        for image in truth["images"]
    ]
    classes = [category["id"] for category in truth["categories"]]
    assert_resamples_equal_pycocotools(images, classes, np.random.default_rng(0), tmp_path)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (Accuracy, "single"),
        (PrecisionRecall, "multi"),
        (RocAndRecall, "multi"),
        (metrics.Auc, "single"),
        (lambda: metrics.Auc(curve="pr", thresholds=300), "multi"),
        (metrics.Precision, "single"),
        (metrics.Recall, "multi"),
        (metrics.F1, "single"),
        (lambda: metrics.F1(average="micro"), "multi"),
        (metrics.RSquared, "multi"),
    ],
)
def test_a_resample_scores_as_the_metric_does_on_those_examples(make, kind, tmp_path):
    rng = np.random.default_rng(0)
    labels = np.eye(7)[rng.choice(7, 60, p=[0.4, 0.3, 0.2, 0.04, 0.03, 0.03, 0])]
    labels = (rng.random((60, 7)) < 0.3 if kind == "multi" else labels).astype(np.float32)
    predictions = (rng.random((60, 7)) * (labels + 0.7) / 1.7).astype(np.float32)
    predictions[:, 3] = 0  # It is never predicted.

    def evaluate(rows):
        metric = make()
        metric.reset(DataSpec((1,), tuple("abcdefg"), facts={"labels": kind}), [])
        for batch in np.array_split(rows, 2):
            metric.update(labels[batch], predictions[batch])
        return metric

    picks = rng.integers(60, size=60)
    found = resample(evaluate(np.arange(60)).per_example_statistics(), picks, tmp_path)
    expected = evaluate(picks).result()
    expected = expected if isinstance(expected, dict) else dict.fromkeys(found, expected)
    assert found and found == pytest.approx({name: expected[name] for name in found}, abs=1e-5)
