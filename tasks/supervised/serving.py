from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from muster import (
    ConfigError,
    DataError,
    DataSpec,
    Example,
    Facts,
    Outputs,
    Serving,
    Signature,
    Tensors,
    tf,
    to_json_value,
    truncate_list,
)
from muster.data.formats import unlabelled
from muster.data.io.arrays import load_npz
from muster.data.pairs import unflatten_field
from muster.tasks.common.labels.serving import LabelServing, to_probabilities
from muster.tasks.supervised.task import Supervised
from muster.tasks.tables.encoding import is_table
from muster.tasks.tables.serving import TableServing


class SupervisedServing(LabelServing, task=Supervised):
    """Returns the model's raw outputs, and also the predicted class if it is a classifier."""

    suffixes = unlabelled.SUFFIXES
    settings = ()
    any_batch = True

    def __new__(cls, task: Any, spec: DataSpec, data: Mapping[str, Any]) -> Any:
        """A table is read by its columns' names, so it has a serving of its own."""
        return TableServing(task, spec, data) if is_table(spec) else super().__new__(cls)

    def blank(self) -> Example:
        if not (fields := Facts.of(self.spec).fields):
            raise ConfigError("This run has not recorded its inputs' shapes, so it cannot predict.")
        return {name: np.zeros(shape, dtype) for name, (shape, dtype) in fields.items()}

    def read(self, source: Any) -> Example | Sequence[Example | DataError]:
        blank, fields = self.blank(), self._input_fields()
        if len(fields) == 1 and not isinstance(source, Mapping) and "input" in fields:
            arrays: Any = {"input": unlabelled.load_inputs(source)}
        else:
            arrays = load_npz(source) if isinstance(source, Path) else source
        if not isinstance(arrays, Mapping) or fields.keys() - arrays.keys():
            raise DataError(f"it needs arrays with the names {truncate_list(fields, 20)}")
        tensors = {field: unlabelled.as_array(arrays[name]) for name, field in fields.items()}
        return unlabelled.split_into_examples(tensors, {field: blank[field] for field in tensors})

    def outputs(self, predictions: Any) -> Tensors:
        tensors = dict(Serving.outputs(self, predictions))
        are_probabilities = self.task.known.gives_probabilities
        probabilities = to_probabilities(predictions, len(self.spec.classes), are_probabilities)
        return tensors if probabilities is None else tensors | dict(super().outputs(probabilities))

    def describe(self, example: Example, outputs: Outputs) -> dict[str, Any]:
        if not self._has_class(outputs):
            return Serving.describe(self, example, outputs)
        return super().describe(example, outputs) | {"output": to_json_value(outputs["output"])}

    def restore_predictions(self, outputs: Outputs) -> Any:
        if "output" not in outputs:
            raise ConfigError("Only an export with one output can be scored.")
        return outputs["output"]

    def difference(self, expected: Outputs, actual: Outputs) -> float | None:
        base = LabelServing if self._has_class(expected) else Serving
        return base.difference(self, expected, actual)

    def signatures(self) -> Mapping[str, Signature]:
        blank, fields = self.blank(), self._input_fields()
        signature = Signature(
            {name: tf.TensorSpec(blank[f].shape, blank[f].dtype) for name, f in fields.items()},
            lambda inputs: {field: inputs[name] for name, field in fields.items()},
            lambda example: {name: example[field] for name, field in fields.items()},
        )
        return {"serving_default": signature}

    def trials(self, examples: Sequence[Example], scratch: Path) -> Sequence[Example]:
        return examples or unlabelled.random_examples(self.blank())

    def _has_class(self, outputs: Outputs) -> bool:
        return {"output", "probabilities", "class"} <= outputs.keys()

    def _input_fields(self) -> dict[str, str]:
        """Maps the input names that a caller uses to the example fields that the model takes."""
        fields = {name: name for name in self.blank()}
        others = [name for name in fields if name not in ("label", "weight")]
        features = unflatten_field(fields, "input") or others
        return {re.sub(r"\W", "_", f.removeprefix("input.")): f for f in tf.nest.flatten(features)}
