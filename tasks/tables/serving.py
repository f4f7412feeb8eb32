"""Prediction and export for a model that was trained on a table."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from muster import (
    DataError,
    Example,
    Outputs,
    Serving,
    Signature,
    Tensors,
    tf,
    to_json_value,
    truncate_list,
)
from muster.tasks.common.labels.serving import LabelServing, to_probabilities
from muster.tasks.tables.encoding import find as find_encoding
from muster.tasks.tables.sources import CATEGORIES, FACT, NUMBERS, SUFFIXES, read_rows


class TableServing(LabelServing):
    """Takes rows by their columns' names, in any order."""

    suffixes = SUFFIXES
    any_batch = True

    def blank(self) -> Example:
        encoding = find_encoding(self.spec)
        names = np.array([next(iter(names), "") for names in encoding.vocabularies], object)
        label = np.array(encoding.target_mean) if encoding.target_mean else np.int32(0)
        return {NUMBERS: np.array(encoding.mean, float), CATEGORIES: names, "label": label}

    def read(self, source: Any) -> Example | Sequence[Example | DataError]:
        rows = read_rows(source, self.spec)
        self._note_unknown([row for row in rows if isinstance(row, Mapping)])
        if isinstance(source, Mapping) and isinstance(rows[0], DataError):
            raise rows[0]
        return rows[0] if isinstance(source, Mapping) and isinstance(rows[0], Mapping) else rows

    def outputs(self, predictions: Any) -> Tensors:
        are_probabilities = self.task.known.gives_probabilities
        probabilities = to_probabilities(predictions, len(self.spec.classes), are_probabilities)
        if probabilities is None:
            return Serving.outputs(self, predictions)
        return super().outputs(probabilities)

    def describe(self, example: Example, outputs: Outputs) -> dict[str, Any]:
        if "probabilities" in outputs:
            return super().describe(example, outputs)
        targets, values = self.spec.facts[FACT]["targets"], to_json_value(outputs["output"])
        return {"output": dict(zip(targets, values, strict=True)) if targets[1:] else values[0]}

    def restore_predictions(self, outputs: Outputs) -> Any:
        if "probabilities" not in outputs:
            return outputs["output"]
        known = self.task.known
        scores = outputs["probabilities"][-known.width :]
        return scores if known.gives_probabilities else np.log(np.maximum(scores, 1e-37))

    def difference(self, expected: Outputs, actual: Outputs) -> float | None:
        base = LabelServing if "probabilities" in expected else Serving
        return base.difference(self, expected, actual)

    def signatures(self) -> Mapping[str, Signature]:
        encoding, columns = find_encoding(self.spec), self.spec.facts[FACT]
        names, count = (
            _name_inputs([*columns["numbers"], *columns["categories"]]),
            len(encoding.mean),
        )

        def prepare(inputs: Tensors) -> Tensors:
            cells = [inputs[name] for name in names]
            return {"input": encoding.encode_in_graph(cells[:count], cells[count:])}

        def feed(example: Example) -> Mapping[str, Any]:
            return dict(zip(names, [*example[NUMBERS], *example[CATEGORIES]], strict=True))

        types = [tf.float64] * count + [tf.string] * len(encoding.vocabularies)
        inputs = {name: tf.TensorSpec([], x) for name, x in zip(names, types, strict=True)}
        return {"serving_default": Signature(inputs, prepare, feed)}

    def _note_unknown(self, rows: Sequence[Example]) -> None:
        titles, known = self.spec.facts[FACT]["categories"], find_encoding(self.spec).vocabularies
        for column, (title, names) in enumerate(zip(titles, known, strict=True)):
            if new := sorted({row[CATEGORIES][column] for row in rows} - {"", *names}):
                logging.getLogger("muster").warning(
                    "%s: the model has not learnt %s.", title, truncate_list(map(repr, new))
                )

    def trials(self, examples: Sequence[Example], scratch: Path) -> Sequence[Example]:
        blank = self.blank()
        unknown = {NUMBERS: blank[NUMBERS] * np.nan, CATEGORIES: blank[CATEGORIES] + "?"}
        return [*examples, blank, {**blank, **unknown}]


def _name_inputs(titles: Sequence[str]) -> list[str]:
    """Returns distinct names that suit a tensor and a Python argument."""
    names: list[str] = []
    for title in titles:
        name = re.sub(r"[^a-z0-9]+", "_", title.lower()).strip("_")
        name = name if name[:1].isalpha() and name != "self" else f"column_{name}".strip("_")
        while name in names:
            name += "_"
        names.append(name)
    return names
