"""Starts an external task's steps, and creates its model's variables."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, cast

from muster.compat import keras_internals, tf_internals
from muster.contracts import ConfigError, keras, tf
from muster.contracts.external import ExternalSteps, ExternalTask
from muster.data.splits import Subset
from muster.engine.datasets.data_sources import source_key
from muster.engine.experiment import Experiment
from muster.engine.external.datasets import copy_structure, make_dataset
from muster.engine.task_bundle import TaskBundle
from muster.registry import keys
from muster.runs import storage


def start_steps(experiment: Experiment, *, training: bool) -> ExternalSteps:
    """Call it in the strategy's scope."""
    bundle, trains = experiment.first_task, training and experiment.steps > 0
    scored = "validation" if "validation" in bundle.splits else next(iter(bundle.splits))
    if bundle.has_own_inputs and scored != "validation":
        raise ConfigError(f"--split {scored}: {bundle.config.data} scores only validation data.")
    names = {"validation": scored} | ({"train": "train"} if trains else {})
    splits = {role: (bundle.splits[x], _hash_split(bundle, x)) for role, x in names.items()}
    steps = cast(ExternalTask, bundle.task).start_steps(
        keys.flatten(experiment.config.to_dict()),
        bundle.spec,
        {} if bundle.has_own_inputs else splits,
    )
    if not all(layer.built for layer in keras_internals.flatten_layers(steps.model)):
        _trace_first_call(steps, training=trains or not steps.can_evaluate)
    return steps


def _hash_split(bundle: TaskBundle, name: str) -> str:
    split = bundle.splits[name]
    rows = split.indices.tolist() if isinstance(split, Subset) else len(split)
    own = next((key for key, x in bundle.splitter.splits.items() if x is split), name)
    content = [bundle.data.fingerprint, source_key(bundle.config), bundle.spec.classes, own, rows]
    return storage.hash_json(content)


class _CalledError(Exception):
    pass


class _CalledOnce:
    """Stands in for a model, and ends the step after its first call."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    @tf_internals.skip_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._model(*args, **kwargs)
        raise _CalledError


def _trace_first_call(steps: ExternalSteps, *, training: bool) -> None:
    """Only the step knows what the model takes. It is traced up to there, and nothing is run."""
    replicas, model = tf.distribute.get_strategy().num_replicas_in_sync, _CalledOnce(steps.model)
    context = tf.distribute.InputContext(num_replicas_in_sync=replicas)
    spec = make_dataset(steps, context, 0, training=training).element_spec

    def call(batch: Any) -> None:
        method, extra = (
            (steps.compute_gradients, [None]) if training else (steps.evaluate_batch, [])
        )
        with suppress(_CalledError):
            tf_internals.call_with_autograph(method, False, model, copy_structure(batch), *extra)

    tf.function(call, autograph=False).get_concrete_function(spec)
