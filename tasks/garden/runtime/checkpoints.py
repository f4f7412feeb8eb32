"""Reads and writes `tf.train.Checkpoint`s in Model Garden's layout, one variable at a time."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from muster import ConfigError, DataError, keras, tf, truncate_list

Values = list[tuple[Any, np.ndarray]]

_INSIDE_EMA = "ema_base_optimizer"


def find_prefix(location: str) -> str:
    """Returns a checkpoint's own prefix, or that of the latest one in a folder."""
    if tf.io.gfile.exists(f"{location}.index"):
        return location
    if tf.io.gfile.isdir(location):
        if latest := tf.train.latest_checkpoint(location):
            return str(latest)
        names = [name for name in tf.io.gfile.listdir(location) if name.endswith(".index")]
        if len(names) == 1:
            return f"{location.rstrip('/')}/{names[0].removesuffix('.index')}"
    raise DataError(
        f"{location} has no latest TensorFlow checkpoint. Name one, as in {location}/ckpt-1000."
    )


def _list_items(model: keras.Model) -> dict[str, Any]:
    """Returns the top level of a checkpoint. Other models find the `checkpoint_items` there."""
    return {**getattr(model, "checkpoint_items", {}), "model": model}


def write(model: keras.Model, folder: Path, step: int) -> None:
    counter = tf.Variable(step, dtype=tf.int64, trainable=False)
    checkpoint = tf.train.Checkpoint(global_step=counter, **_list_items(model))
    tf.train.CheckpointManager(checkpoint, str(folder), max_to_keep=1).save(step)


class Reader:
    """Finds values by following the object graph, as a restore would, but sets nothing."""

    def __init__(self, location: str) -> None:
        self.prefix = find_prefix(location)
        try:
            self._tensors = tf.train.load_checkpoint(self.prefix)
        except (tf.errors.OpError, ValueError, RuntimeError) as error:
            raise DataError(f"Cannot read the checkpoint {self.prefix}: {error}") from None
        if not self._tensors.has_tensor(key := "_CHECKPOINTABLE_OBJECT_GRAPH"):
            raise DataError(
                f"{self.prefix} is TensorFlow 1's kind of checkpoint. Convert it first."
            )
        self._nodes = TrackableObjectGraph.FromString(self._read_tensor(key)).nodes

    def read_model(self, model: keras.Model) -> Values:
        return [(variable, self.read(node)) for node, variable in self.match_model(model).items()]

    def match_model(self, model: keras.Model) -> dict[int, Any]:
        """Returns the model's variables by their nodes."""
        root, own = tf.train.Checkpoint(**_list_items(model)), set(map(id, model.weights))
        matched = tf.train.CheckpointView(self.prefix).match(root).items()
        return {node: x for node, x in matched if id(x) in own and self._nodes[node].attributes}

    def list_children(self, node: int) -> dict[str, int]:
        return {child.local_name: child.node_id for child in self._nodes[node].children}

    def list_slots(self, optimizer: int) -> dict[tuple[int, str], int]:
        """Returns a legacy optimizer's slots, by their variable's node and their name."""
        slots = self._nodes[optimizer].slot_variables
        return {(x.original_variable_node_id, x.slot_name): x.slot_variable_node_id for x in slots}

    def read(self, node: int) -> np.ndarray:
        return np.asarray(self._read_tensor(self._nodes[node].attributes[0].checkpoint_key))

    def _read_tensor(self, key: str) -> Any:
        try:
            return self._tensors.get_tensor(key)
        except (tf.errors.OpError, RuntimeError, IndexError) as error:
            raise DataError(f"The checkpoint {self.prefix} is damaged: {error}") from None


def read_run(location: str, model: keras.Model, optimizer: Any) -> tuple[str, int, Values, Values]:
    """Returns the prefix, the step, all of the model's and the optimizer's state, and any EMA."""
    reader = Reader(location)
    top, variables = reader.list_children(0), reader.match_model(model)
    values = [(variable, reader.read(node)) for node, variable in variables.items()]
    fitting = {id(variable) for variable, value in values if variable.shape == value.shape}
    of_metrics = {id(x) for metric in model.metrics for x in metric.weights}
    start = f"task.model_dir: {reader.prefix}"
    advice = f"To start a new run from whatever fits, use trainer.warm_start={location}"
    if misfits := [x.name for x in model.weights if id(x) not in fitting | of_metrics]:
        raise ConfigError(
            f"{start} lacks, or has another shape for, {truncate_list(misfits, 3)}.\n"
            f"  Give the experiment and the config that it was trained with. {advice}"
        )
    step = int(reader.read(top["global_step"])) if "global_step" in top else 0
    averages: Values = []
    if (saved := top.get("optimizer")) is not None and _INSIDE_EMA in reader.list_children(saved):
        slots = reader.list_slots(saved).items()
        averages = [(variables[x], reader.read(slot)) for (x, _), slot in slots if x in variables]
        saved = reader.list_children(saved)[_INSIDE_EMA]
    if optimizer is not None:
        state = [] if saved is None else _read_optimizer(reader, saved, optimizer, variables)
        if {id(variable) for variable, _ in state} != set(map(id, optimizer.variables())):
            raise ConfigError(
                f"{start} has no state for this run's optimizer, {type(optimizer).__name__}.\n"
                f"  {advice}"
            )
        values += state
    return reader.prefix, step, values, averages


def _read_optimizer(
    reader: Reader, saved: int, optimizer: Any, variables: Mapping[int, Any]
) -> Values:
    """Leaves out the hyperparameters, which the config sets and a restore would overwrite."""
    children, own = reader.list_children(saved), set(map(id, optimizer.variables()))
    if not isinstance(optimizer, keras.optimizers.legacy.Optimizer):
        root = tf.train.Checkpoint(optimizer=optimizer)
        matched = tf.train.CheckpointView(reader.prefix).match(root).items()
        return [(x, reader.read(node)) for node, x in matched if id(x) in own]
    state = [(optimizer.iterations, reader.read(children["iter"]))] if "iter" in children else []
    slots = reader.list_slots(saved)
    if {name for _, name in slots} != set(optimizer.get_slot_names()):
        return []
    for node, variable in variables.items():
        for name in optimizer.get_slot_names():
            with suppress(KeyError):  # It is not trained.
                slot = optimizer.get_slot(variable, name)
                # Model Garden has no slots for a variable that never had a gradient.
                value = reader.read(slots[node, name]) if (node, name) in slots else slot.numpy()
                state.append((slot, value))
    return state
