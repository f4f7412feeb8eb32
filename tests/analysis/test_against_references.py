"""Precision, recall, curves, matrices and the error breakdown, against other libraries."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve
from support import shared_data

import muster
from muster.contracts.thresholds import Goal, parse_goal
from muster.data.holdout.identity import ClassPairs
from muster.data.structures.boxes import GroundTruth
from muster.engine.evaluation.gallery import cover_classes
from muster.per_example import ClassScores
from muster.runs import per_example
from muster.stats import curves, tide
from muster.stats.outcomes import list_outcomes
from muster.tasks.detection.metrics import BoxAP, CocoEvaluator


def stored(predictions, folder):
    """As it comes back from a file, with its indices in narrow types."""
    rows = np.arange(predictions.examples)
    task = per_example.PredictedExamples("", {}, rows, rows, None, [predictions])
    per_example.write(folder / "stored.npz", 0, [task])
    return per_example.read(folder / "stored.npz")[1][0].predictions[0]


def classify(rng, classes, multi_label=False):
    labels = rng.random((300, classes)) < 0.3
    labels = labels if multi_label else np.eye(classes, dtype=bool)[rng.integers(classes, size=300)]
    scores = (
        (0.3 * labels + 0.7 * rng.random(labels.shape)).round(2).astype(np.float32)
    )  # with ties
    halves = zip(np.split(labels, 2), np.split(scores, 2), strict=True)
    parts = [ClassScores.of_tables(*half, is_multi_label=multi_label) for half in halves]
    return labels, scores, ClassScores.concatenate(parts)


@pytest.mark.parametrize("multi_label", [False, True])
def test_curves_equal_scikit_learns(multi_label, tmp_path):
    labels, scores, kept = classify(np.random.default_rng(0), 4, multi_label)
    pooled, by_class = curves.trace_curves(stored(kept, tmp_path), 4)
    pairs = [(labels.ravel(), scores.ravel()), *zip(labels.T, scores.T, strict=True)]
    for curve, pair in zip([pooled, *by_class], pairs, strict=True):
        precision, recall, thresholds = reference.precision_recall_curve(*pair)
        np.testing.assert_allclose(
            curve.points, [thresholds[::-1], precision[-2::-1], recall[-2::-1]]
        )
        assert curve.compute_ap() == pytest.approx(reference.average_precision_score(*pair))


def test_matrices_equal_scikit_learns(tmp_path):
    labels, scores, kept = classify(np.random.default_rng(1), 5)
    outcomes = list_outcomes(stored(kept, tmp_path))
    for threshold in (0, 0.7):
        predicted = np.where(scores.max(1) >= np.float32(threshold), scores.argmax(1), 5)
        expected = reference.confusion_matrix(labels.argmax(1), predicted, labels=range(6))
        assert outcomes.at(threshold).to_matrix(5).tolist() == expected.tolist()

    labels, scores, kept = classify(np.random.default_rng(2), 3, multi_label=True)
    thresholds = [0.3, 0.5, 0.6]
    matrix = list_outcomes(stored(kept, tmp_path), thresholds).at(0).to_matrix(3)
    expected = reference.multilabel_confusion_matrix(labels, scores >= np.float32(thresholds))
    found = [[matrix[-1, i], matrix[i, -1], matrix[i, i]] for i in range(3)]
    assert found == expected.reshape(3, 4)[:, 1:].tolist()


def test_many_classes_keep_the_labels_and_the_top_class():
    scores = np.full((2, 2000), 1 / 2000)
    scores[1] = np.eye(2000)[7]
    kept = ClassScores.of_tables([1999, 3], scores)
    assert list(zip(kept.rows, kept.classes, strict=True)) == [(0, 0), (0, 1999), (1, 3), (1, 7)]


def test_calibration_equals_scikit_learns():
    rng = np.random.default_rng(0)
    hits = rng.random(500) < (scores := rng.random(500) ** 3)
    _, confidence, accuracy = zip(*curves.bin_calibration(scores, hits), strict=True)
    np.testing.assert_allclose([accuracy, confidence], calibration_curve(hits, scores, n_bins=15))


@pytest.mark.parametrize("seed", range(5))
def test_a_threshold_is_the_best_of_all_that_meet_its_goal(seed):
    labels, scores, kept = classify(np.random.default_rng(seed), 3, multi_label=True)
    curve = curves.trace_curves(kept, 3)[1][0]

    def measure(threshold):
        predicted = scores[:, 0] >= np.float32(threshold)
        return reference.precision_recall_fscore_support(labels[:, 0], predicted, average="binary")[
            :3
        ]

    precision, recall, f1 = np.transpose([measure(x) for x in np.unique(scores[:, 0])])
    assert measure(curve.find_threshold(Goal("f1")))[2] == pytest.approx(f1.max())
    found = measure(curve.find_threshold(Goal("precision", 0.8)))
    assert found[0] >= 0.8 and found[1] == recall[precision >= 0.8].max()
    found = measure(curve.find_threshold(Goal("recall", 0.8)))
    assert found[1] >= 0.8 and found[0] == precision[recall >= 0.8].max()


def test_the_grammar_of_thresholds():
    assert parse_goal("class_recall:.9") == Goal("recall", 0.9, by_class=True)
    assert parse_goal(0.25) == parse_goal("0.25") == Goal("fixed", 0.25)
    for text in ("1.5", "-1", "nan", "precision", "precision:90", "f1:0.5", "class_0.5", ""):
        with pytest.raises(ValueError, match="precision:P"):
            parse_goal(text)


def test_pictures_cover_the_classes_before_they_repeat_one():
    pairs = ClassPairs(np.array([0, 1, 2, 2, 2, 3, 3, 9]), np.array([0, 0, 0, 0, 0, 0, 1, 2]))
    assert cover_classes(3, 10, pairs) == [3, 9, 0]
    assert cover_classes(3, 4, pairs) == [3, 0, 1]
    assert cover_classes(3, 2, None) == [0, 1]


def test_each_kind_of_error_in_a_worked_case(tmp_path):
    def box(left, width=10):
        return [0, left, 10, left + width]

    objects = {"boxes": [box(x) for x in (0, 100, 200, 300, 400)], "labels": [0, 0, 0, 1, 1]}
    detections = [  # All are of class 0, but the last.
        (box(0), 0.9, tide.HIT),
        (box(1), 0.8, tide.DUPLICATE),
        (box(100, 3), 0.7, tide.POOR_BOX),
        (box(300), 0.6, tide.WRONG_CLASS),
        (box(400, 3), 0.5, tide.BOTH),
        (box(900), 0.4, tide.BACKGROUND),
    ]
    boxes, scores, kinds = map(np.array, zip(*detections, strict=True))
    metric = BoxAP()
    metric.reset(muster.DataSpec((1, 1, 3), "ab"), [{"image": None, **objects}])
    row = {"boxes": boxes, "scores": scores, "labels": np.zeros(6, int), "count": np.array(6)}
    metric.update(np.array([0]), {name: x[None] for name, x in row.items()})
    found = stored(metric.per_example_predictions()[0], tmp_path)

    errors = tide.classify_errors(found)
    assert errors.kinds.tolist() == kinds.tolist()
    assert errors.is_missed.tolist() == [False, False, True, False, True]
    # Class 0 reaches 34 recall levels, with one of its three objects. Class 1 reaches none.
    gains = {"wrong_class": 51, "poor_box": 33 * 2 / 3, "missed": 51 - 34}
    expected = {kind: gains.get(kind, 0) / 101 / 2 for kind in tide.KINDS}
    assert tide.break_down(found, 2) == pytest.approx(expected)
    outcomes = list_outcomes(found)
    assert outcomes.at(0).to_matrix(2).tolist() == [[1, 0, 2], [1, 0, 1], [4, 0, 0]]
    assert outcomes.at(0.65).to_matrix(2).tolist() == [[1, 0, 2], [0, 0, 2], [2, 0, 0]]


@pytest.fixture(params=["bbox", "segm"])
def demo(request, tmp_path):
    """COCO's demo detections, as Muster has matched them, and their files."""
    folder, kind = shared_data("coco_eval"), request.param
    truth = COCO(folder / "instances_val2014_100.json")
    results = json.loads(next(folder.glob(f"*fake{kind}*")).read_text())
    results = sorted(results, key=lambda x: (x["image_id"], -x["score"]))
    for number, detection in enumerate(results):  # Libraries order ties by their own files' order.
        detection["score"] -= number * 1e-6
    (results_file := tmp_path / "results.json").write_text(json.dumps(results))
    label = {key: i for i, key in enumerate(sorted(truth.cats))}
    evaluator = CocoEvaluator(list(map(str, label)), 100, kind)

    def to_boxes(items):
        left, top, width, height = np.reshape(
            [x.get("bbox", [0, 0, 1, 1]) for x in items], (-1, 4)
        ).T
        return np.column_stack([top, left, top + height, left + width])

    for index, (key, image) in enumerate(sorted(truth.imgs.items())):
        objects, own = truth.imgToAnns[key], [x for x in results if x["image_id"] == key]
        example = {"image": None, "boxes": to_boxes(objects)}
        example["labels"] = [label[x["category_id"]] for x in objects]
        example |= {"crowd": [x["iscrowd"] for x in objects], "area": [x["area"] for x in objects]}
        detections = {"boxes": to_boxes(own), "labels": [label[x["category_id"]] for x in own]}
        detections |= {
            "scores": [x["score"] for x in own],
            "masks": [x.get("segmentation") for x in own],
        }
        masks = list(map(truth.annToRLE, objects)) if kind == "segm" else None
        size = image["height"], image["width"]
        evaluator.add_image(index, GroundTruth.of(example), detections, masks, size)
    return kind, stored(evaluator.to_predictions()[0], tmp_path), truth, results_file


def test_detection_curves_and_counts_equal_pycocotools(demo):
    kind, found, truth, results_file = demo
    scorer = COCOeval(truth, truth.loadRes(str(results_file)), kind)
    scorer.params.iouThrs, scorer.params.areaRng = np.array([0.5]), scorer.params.areaRng[:1]
    scorer.evaluate()
    scorer.accumulate()
    matrix = list_outcomes(found).at(0.4).to_matrix(80)
    for label, curve in enumerate(curves.trace_curves(found, 80)[1]):
        expected = scorer.eval["precision"][0, :, label, 0, -1]
        assert (expected[0] < 0) == (curve.positives == 0)
        if curve.positives:
            np.testing.assert_allclose(curve.interpolate(), expected, atol=1e-9)
        hits = predicted = objects = 0
        for image in filter(None, scorer.evalImgs[100 * label : 100 * label + 100]):
            counted = (np.array(image["dtScores"]) >= 0.4) & ~image["dtIgnore"][0].astype(bool)
            hits, predicted = (
                hits + (image["dtMatches"][0][counted] > 0).sum(),
                predicted + counted.sum(),
            )
            objects += (image["gtIgnore"] == 0).sum()
        assert [matrix[label, label], matrix[:, label].sum(), matrix[label].sum()] == [
            hits,
            predicted,
            objects,
        ]


def test_the_error_breakdown_equals_tidecvs(demo, tmp_path):
    import tidecv

    kind, found, _, results_file = demo
    truth = tidecv.datasets.COCO(str(shared_data("coco_eval") / "instances_val2014_100.json"))
    scorer = tidecv.TIDE()
    mode = scorer.BOX if kind == "bbox" else scorer.MASK
    scorer.evaluate(truth, tidecv.datasets.COCOResult(str(results_file)), mode=mode)
    (expected,) = scorer.get_main_errors().values()
    names = dict(zip(tide.KINDS, ["Cls", "Loc", "Both", "Dupe", "Bkg", "Miss"], strict=True))
    assert sum(gain > 0.1 for gain in expected.values()) >= 3
    gains = {names[name]: 100 * gain for name, gain in tide.break_down(found, 80).items()}
    assert gains == pytest.approx(expected, abs=1e-6)
