"""Computes a frozen backbone's features once, for a task that can train on them."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from muster.contracts import tf
from muster.contracts.hooks import ReusesFeatures
from muster.data.loader import ShardSpec
from muster.data.splits import Mixture, WithFeatures
from muster.data.tf_dataset import TFDataAdapter, TFDataFunction
from muster.engine import tracing
from muster.engine.experiment import Experiment
from muster.engine.loop import inputs
from muster.engine.loop.train_state import TrainState
from muster.engine.model import variables
from muster.engine.task_bundle import TaskBundle
from muster.runs import checkpoints, storage

_BATCH_SIZE = 8  # A constant one, so that no example's features depend on what else is new.

log = logging.getLogger("muster")


@dataclass
class FeatureCache:
    """Keeps features by the hash of their input, so that a sweep's trials and folds share them."""

    _network: str = ""
    _known: dict[bytes, np.ndarray] = field(default_factory=dict)

    def add_features(self, experiment: Experiment, state: TrainState) -> None:
        """Call it once the weights are loaded, and before a batch is."""
        built, bundle = state.models.first, experiment.first_task
        is_alone = len(experiment.tasks) == 1 and not experiment.trainer.log_inputs
        if not (is_alone and experiment.steps and isinstance(built.task, ReusesFeatures)):
            return
        extract = built.task.find_feature_extractor(built.model)
        streams = Mixture | TFDataAdapter | TFDataFunction
        if not extract or any(isinstance(split, streams) for split in bundle.splits.values()):
            return
        frozen = {k: v for k, v in state.models.weights.items() if k not in state.models.trainable}
        weights, config = checkpoints.hash_arrays(variables.read(frozen)), experiment.config
        network = storage.hash_json([weights, config.model.to_dict(), config.precision])
        if network != self._network:
            self._network, self._known = network, {}
        log.info("Computing the frozen backbone's features once.")
        function = tracing.to_graph(extract, state.runtime)
        for split in ("train", "validation"):
            features = self._compute(bundle, split, function, state)
            bundle.with_features[split] = WithFeatures(bundle.splits[split], features)

    def _compute(
        self, bundle: TaskBundle, split: str, extract: Callable[[Any], Any], state: TrainState
    ) -> dict[int, np.ndarray]:
        keys: dict[int, bytes] = {}
        waiting: dict[bytes, np.ndarray] = {}

        def flush() -> None:
            images = np.stack([*waiting.values()])
            batch = images[np.arange(_BATCH_SIZE) % len(images)]
            rows = tf.cast(extract({"input": tf.constant(batch)}), tf.float32).numpy()
            self._known.update(zip(waiting, rows, strict=False))
            waiting.clear()

        batches = inputs.make_eval_batches(bundle, split, _BATCH_SIZE, ShardSpec())
        with closing(inputs.stream_batches(batches, len(batches), state.inputs)) as stream:
            for batch in stream:
                for index, image in zip(batch["index"][0].tolist(), batch["input"][0], strict=True):
                    keys[index] = key = hashlib.sha256(image.tobytes()).digest()
                    if key not in self._known:
                        waiting[key] = image.copy()
                    if len(waiting) == _BATCH_SIZE:
                        flush()
        if waiting:
            flush()
        return {index: self._known[key] for index, key in keys.items()}
