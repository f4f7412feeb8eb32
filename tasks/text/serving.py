"""Prediction and export for texts. An export takes strings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from muster import DataError, Example, Outputs, Signature, Tensors, tf
from muster.tasks.common.labels.serving import LabelServing
from muster.tasks.common.tokens import graph
from muster.tasks.text.sources import SUFFIXES, read_texts
from muster.tasks.text.task import INPUTS, Text, count_tokens

_HARD_TEXTS = ("Crème BRÛLÉE — it's 3+½,\t 東京  🙂\n\n[SEP] </s> unaffable", "longer " * 600)


class TextServing(LabelServing, task=Text):
    """Returns the text with its prediction, and whether it was truncated."""

    suffixes = SUFFIXES
    settings = ("data.text",)
    any_batch = takes_strings = True
    echoed_fields = ("input_ids",)

    @property
    def _fields(self) -> list[str]:
        return ["text", "text_pair"] if self.spec.facts["is_pair"] else ["text"]

    def blank(self) -> Example:
        return {**dict.fromkeys(self._fields, "a"), "label": 0}

    def read(self, source: Any) -> Example | Sequence[Example | DataError]:
        titles = self.data.get("text") or self.spec.facts.get("text_columns", ())
        return read_texts(source, titles, len(self._fields))

    def describe(self, example: Example, outputs: Outputs) -> dict[str, Any]:
        is_truncated = bool(count_tokens([example], self.spec)[0] > self.task.max_length)
        texts = {name: example[name] for name in self._fields}
        return {**texts, **super().describe(example, outputs), "truncated": is_truncated}

    def signatures(self) -> Mapping[str, Signature]:
        def prepare(inputs: Tensors) -> Tensors:
            texts, length = [inputs[name] for name in self._fields], self.task.max_length
            ids, types = graph.tokenize(self.spec.facts["tokenizer"], texts, length)
            rows = tf.pad([ids, types, tf.ones_like(ids)], [[0, 0], [0, length - tf.size(ids)]])
            return {name: rows[index] for index, name in enumerate(INPUTS)}

        inputs = dict.fromkeys(self._fields, tf.TensorSpec([], tf.string))
        return {"serving_default": Signature(inputs, prepare)}

    def onnx_signature(self) -> None:
        """ONNX lacks the tokenizer's string ops."""

    def trials(self, examples: Sequence[Example], scratch: Path) -> Sequence[Example]:
        return [*examples, *(dict.fromkeys(self._fields, text) for text in _HARD_TEXTS)]

    def difference(self, expected: Outputs, actual: Outputs) -> float | None:
        has_same_ids = np.array_equal(expected["input_ids"], actual["input_ids"])
        return super().difference(expected, actual) if has_same_ids else np.inf
