"""Describes a fold's predictions as `muster predict` would."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from muster.contracts import DataSpec, Example, Task, tf
from muster.contracts.serving import Serving, find_serving, to_json_value
from muster.engine.task_bundle import TaskBundle


class _RawOutputs(Serving):
    """For a task that declares no `Serving`."""

    def blank(self) -> Example:
        return {}

    def read(self, source: Any) -> Example:
        return {}


def describe_batch(
    task: Task, bundle: TaskBundle, examples: Sequence[Example], metric_inputs: Any
) -> list[dict[str, Any]]:
    """Returns a line for each example. A task without `postprocess` has no predictions."""
    if not metric_inputs:
        return [describe_truth(example, bundle.spec) for example in examples]
    serving = (find_serving(task) or _RawOutputs)(task, bundle.spec, bundle.config.data.to_dict())
    with tf.device("/CPU:0"):
        named = serving.outputs(tf.nest.map_structure(tf.constant, metric_inputs[1]))
    outputs = {name: np.asarray(rows) for name, rows in named.items()}
    return [
        describe_truth(example, bundle.spec)
        | serving.describe(example, {name: rows[row] for name, rows in outputs.items()})
        for row, example in enumerate(examples)
    ]


def describe_truth(example: Example, spec: DataSpec) -> dict[str, Any]:
    """Returns the label or the objects as `truth`. A dense label, such as a mask, is left out."""
    if "boxes" in example and "labels" in example and spec.classes:
        boxes = to_json_value(np.asarray(example["boxes"], np.float32).reshape(-1, 4))
        objects: list[dict[str, Any]] = [
            {"class": spec.classes[label], "box": {"xmin": x0, "ymin": y0, "xmax": x1, "ymax": y1}}
            for label, (y0, x0, y1, x1) in zip(example["labels"], boxes, strict=True)
        ]
        for row in np.flatnonzero(example.get("crowd", ())):
            objects[row]["crowd"] = True
        return {"truth": objects}
    label = np.asarray(example.get("label"))
    if label.ndim > 1 or label.dtype.kind not in "biuf":
        return {}
    is_class = label.shape == () and label.dtype.kind in "iu" and 0 <= label < len(spec.classes)
    return {"truth": spec.classes[label] if is_class else to_json_value(label)}
