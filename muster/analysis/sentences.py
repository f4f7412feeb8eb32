"""Says the main findings of an analysis in plain sentences."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any

from muster.contracts.errors import truncate_list

Findings = Mapping[str, Any]

ERROR_NAMES = {
    "wrong_class": "wrong classes",
    "poor_box": "poor localisation",
    "wrong_class_and_box": "wrong classes that are also poorly localised",
    "duplicate": "duplicates",
    "background": "detections on background",
    "missed": "missed objects",
}

_HEADLINES = (
    "accuracy",
    "mean_pr_auc",
    "PQ",
    "mask_AP",
    "mask_AP50",
    "AP",
    "AP50",
    "mean_iou",
    "r2",
)
_UNITS = {"boxes": "objects", "masks": "objects", "pixels": "pixels"}
_FEW = 10
_LOW_RECALL = 0.75
_MISCALIBRATED = 0.05


def write_sentences(found: Findings, *, is_learnt: bool) -> list[str]:
    """`is_learnt` says that these are the run's own training examples."""
    parts = [_describe_scores, _describe_residuals]
    if found["kind"] != "values":
        parts[1:] = _describe_weakest, _describe_lost_ap, _describe_confusion, _describe_scoring
    advice = "It has learnt these labels, wrong ones too. A sweep with data.folds=5 finds more."
    lines = [line for part in (*parts, _describe_mistakes) for line in part(found)]
    return lines + [advice] * is_learnt


def name_example(identity: Mapping[str, Any]) -> str:
    return str(identity.get("file") or f"example {identity['index']}")


def _describe_scores(found: Findings) -> Iterator[str]:
    scores = [f"{k} is {x:.3f}" for k in _HEADLINES if (x := found["metrics"].get(k)) is not None]
    where = f"{found['examples']:,} {found['split']} examples"
    if (folds := len(found["runs"])) > 1:
        where = f"{found['examples']:,} out-of-fold predictions from {folds} folds"
    yield f"On {where}, {', '.join(scores)}." if scores else f"This is about {where}."
    unseen = ((k, found["metrics"].get(f"unseen/{k}")) for k in _HEADLINES)
    if scores := [f"{name} is {x:.3f}" for name, x in unseen if x is not None]:
        yield f"Without those that it was trained on, {', '.join(scores)}."
    if point := found.get("operating_point"):
        low, high = (f"{bound(point['thresholds'].values()):.3f}" for bound in (min, max))
        at = f"a threshold of {low}" if low == high else f"thresholds from {low} to {high}"
        rates = (f"{k} is {point[k]:.3f}" for k in ("precision", "recall") if point[k] is not None)
        yield f"At {at}, {' and '.join(rates) or 'nothing is predicted'}."


def _describe_weakest(found: Findings) -> Iterator[str]:
    classes = [row for row in found["classes"] if row["support"]]
    weakest = min(classes, key=lambda row: (row["f1"], row.get("ap") or 0), default=None)
    if not weakest or weakest["f1"] == 1:
        return
    name, unit, support = (
        weakest["class"],
        _UNITS.get(found["kind"], "examples"),
        weakest["support"],
    )
    cells = [x for x in found["confusion"] if x["truth"] != x["predicted"]]
    own = (x for x in cells if name in (x["truth"], x["predicted"]))
    cell = max(own, key=lambda x: x["count"])
    if cell["truth"] == name:
        fate = "missed" if cell["predicted"] is None else f"taken for {cell['predicted']}"
        cause = f"{cell['count']:,} of its {support:,} {unit} {_be(cell['count'])} {fate}"
    elif cell["truth"] is None:
        cause = f"{cell['count']:,} of its predictions {_be(cell['count'])} false"
    else:
        cause = f"it is predicted for {cell['count']:,} of the {unit} of {cell['truth']}"
    lead = f"The weakest class is {name}, with" if classes[1:] else f"{name} has"
    yield f"{lead} an F1 of {weakest['f1']:.3f}: {cause}."
    if weakest["recall"] < _LOW_RECALL:
        yield from _explain_small_objects(found, name)
    if found["operating_point"] and weakest["recall"] < (weakest.get("ap") or 0) - 0.25:
        yield f"With an AP of {weakest['ap']:.3f}, it only scores low. Try --threshold class_f1."
    counts = [row["training_examples"] for row in classes if "training_examples" in row]
    if counts and 3 * (own_count := weakest.get("training_examples", 1e99)) <= max(counts):
        yield f"It is rare in training: {own_count:,.0f}, against up to {max(counts):,.0f}."
    if support < _FEW:
        yield f"With so few {unit}, that F1 is uncertain."
    if others := [row["class"] for row in classes if row is not weakest and not row["f1"]]:
        yield f"These also have an F1 of 0: {truncate_list(others)}."


def _explain_small_objects(found: Findings, name: str) -> Iterator[str]:
    if not (own := found.get("objects", {}).get(name)):
        return
    others = [x["median_side"] for key, x in found["objects"].items() if key != name]
    if others and own["median_side"] < 0.6 * median(others):
        yield (
            f"Its objects are small: {own['median_side']:.0f} pixels on a side, against "
            f"{median(others):.0f} for the other classes. A larger input or tiles may help."
        )


def _describe_lost_ap(found: Findings) -> Iterator[str]:
    lost = found.get("lost_ap50", {}).get(found["kind"], {})
    if ranked := [x for x in sorted(lost, key=lost.get, reverse=True)[:3] if lost[x] >= 0.0005]:
        shares = ", ".join(f"{lost[kind]:.3f} to {ERROR_NAMES[kind]}" for kind in ranked)
        yield f"Over all classes, AP50 loses {shares}."
    if len(sizes := found.get("sizes", {})) > 1:
        recalls = ", ".join(f"{x['recall']:.2f} for {name}" for name, x in sizes.items())
        yield f"Recall is {recalls} objects."


def _describe_confusion(found: Findings) -> Iterator[str]:
    pairs = (x for x in found["confusion"] if None not in (x["truth"], x["predicted"]))
    wrong = [x for x in pairs if x["truth"] != x["predicted"]]
    if (top := max(wrong, key=lambda x: x["count"], default=None)) and top["count"] > 1:
        count = f"{top['count']:,} {_UNITS.get(found['kind'], 'examples')}"
        yield f"The commonest confusion is {top['truth']} taken for {top['predicted']}: {count}."


def _describe_scoring(found: Findings) -> Iterator[str]:
    bins = [x for x in (found["calibration"] or {}).get("bins", ()) if x["confidence"] >= 0.5]
    count = sum(x["predictions"] for x in bins)
    gap = sum(x["predictions"] * (x["confidence"] - x["accuracy"]) / count for x in bins)
    if abs(gap) >= _MISCALIBRATED and count >= 2 * _FEW:
        word, side = ("overconfident", "above") if gap > 0 else ("underconfident", "below")
        yield f"The model is {word}: its high scores are {abs(gap):.2f} {side} their precision."
    for each in found["thresholds"] if found["operating_point"] else ():
        if point := each["overall"]:
            rates = " and ".join(f"{k} {point[k] or 0:.3f}" for k in ("precision", "recall"))
            yield f"--threshold {each['goal']} is {point['threshold']:.3f}, and gives {rates} here."
        else:
            yield f"--threshold {each['goal']} is out of reach on the validation data."


def _describe_residuals(found: Findings) -> Iterator[str]:
    ranked = sorted(found["residuals"], key=lambda x: -x["rmse"] / (x["label_std"] or 1))
    for x in ranked[:3]:
        (low, high), thirds = x["interval_90"], x["mae_by_third"]
        yield (
            f"Output {x['output']} has an MAE of {_format(x['mae'])} and an RMSE of "
            f"{_format(x['rmse'])}. For 90% of the examples, the prediction less the label lies "
            f"between {_format(low)} and {_format(high)}."
        )
        if abs(x["mean"]) > 3 * x["rmse"] / found["examples"] ** 0.5:
            side = "high" if x["mean"] > 0 else "low"
            yield f"It is biased: {_format(abs(x['mean']))} too {side}."
        if found["examples"] >= 3 * _FEW and max(thirds[::2]) > 1.5 * min(thirds[::2]):
            yield (
                f"Its mean error is {_format(thirds[0])} in the lowest third of the predictions, "
                f"and {_format(thirds[-1])} in the highest."
            )


def _describe_mistakes(found: Findings) -> Iterator[str]:
    if not (count := found["likely_mistakes"]):
        yield "No label looks mistaken."
        return
    first = name_example(found["label_mistakes"][0])
    labels = f"1 label, in {first}" if count == 1 else f"{count:,} labels, most of all in {first}"
    yield f"The model confidently disagrees with {labels}."


def _format(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _be(count: int) -> str:
    return "is" if count == 1 else "are"
