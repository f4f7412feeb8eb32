"""DETR (Carion et al., 2020), with the layer names of its weights in transformers."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from muster import ConfigError, DataSpec, keras, register, tf, truncate_list
from muster.bounds import Decay, Natural, NonNegative, PositiveInt
from muster.data.structures.masks import thing_classes
from muster.models.attention import attend, learned
from muster.models.backbones.base import BackboneModel
from muster.models.blocks import lambda_layer
from muster.models.builder import register_preset
from muster.models.pretrained import configs, conversion, hub
from muster.models.pretrained.conversion import Arrays
from muster.tasks.detection.objectives.set_prediction import SetObjective

_OFF = -1e4  # The logit of a class that does not exist.
_CONFIG_KEYS = {
    "queries": "num_queries",
    "channels": "d_model",
    "heads": "encoder_attention_heads",
    "hidden_units": "encoder_ffn_dim",
    "encoder_depth": "encoder_layers",
    "decoder_depth": "decoder_layers",
}

log = logging.getLogger("muster")


@register.model(
    name="detr",
    defaults={
        "optimizer": "adamw",
        "optimizer.learning_rate": 1e-4,
        "trainer.clip_norm": 0.1,
        "task.nms": "none",
        "task.score_threshold": 0.0,
    },
)
@dataclass(frozen=True, kw_only=True)
class DETR(BackboneModel):
    """DETR: a transformer that predicts a set of objects, and needs no anchors and no NMS.

    Args:
        queries: The number of object queries, which is the most objects that an image may have.
        channels: The width of the transformer.
        heads: The number of attention heads.
        hidden_units: The width of the feed-forward layers.
        encoder_depth: The number of encoder layers.
        decoder_depth: The number of decoder layers.
        dropout: Dropout rate on each residual branch.
        auxiliary_losses: Whether every decoder layer's predictions are matched and trained.
        no_object_weight: Weight of the classification loss of an unmatched query.
        published_classes: The number of classes of the pretrained head. Those that the data lacks
            then count as no object, so the others keep their published scores.
    """

    queries: PositiveInt = 100
    channels: PositiveInt = 256
    heads: PositiveInt = 8
    hidden_units: PositiveInt = 2048
    encoder_depth: Natural = 6
    decoder_depth: PositiveInt = 6
    dropout: Decay = 0.1
    auxiliary_losses: bool = True
    no_object_weight: NonNegative = 0.1
    published_classes: Natural = 0

    @classmethod
    def describe_source(cls, source: str) -> configs.Settings:
        settings, config = super().describe_source(source), hub.read_config(source)
        if config.get("model_type") != "detr":
            return settings | {"model.published_classes": 0}
        settings |= {f"model.{name}": config[key] for name, key in _CONFIG_KEYS.items()}
        return settings | {"model.published_classes": len(hub.read_class_names(source))}

    def build(self) -> keras.Model:
        if len(self.spec.input_shape) != 3 or not self.spec.classes:
            raise ConfigError(f"A detector needs images and classes, but the data is {self.spec}.")
        if self.channels % self.heads or self.channels % 4:
            raise ConfigError(f"model.channels={self.channels}: 4 and model.heads must divide it.")
        images = keras.Input(self.spec.input_shape, name="images")
        size = keras.Input([2], name="size")  # of the image within its padding
        trunk = self.build_trunk(images, self.standardise(images))
        features = trunk.features.pyramid[level := max(trunk.features.pyramid)]
        x = keras.layers.Conv2D(self.channels, 1, name="transformer/input_projection")(features)
        x = keras.layers.Reshape([math.prod(x.shape[1:3]), self.channels], name="tokens")(x)
        locate = partial(self._locate, features.shape[1:3], 2**level)
        positions, mask = lambda_layer(locate, name="positions", dtype="float32")(size)
        for name in (f"transformer/encoder.layers.{i}" for i in range(self.encoder_depth)):
            placed = keras.layers.Add(name=f"{name}.place")([x, positions])
            x = self._attend(x, [placed, placed, x, mask], f"{name}.self_attn")
            x = self._feed_forward(x, name)
        decoded = self._decode(x, keras.layers.Add(name="keys")([x, positions]), mask)
        outputs = {"scores": self._classify(decoded), "boxes": self._regress(decoded)}
        model = keras.Model([images, size], outputs, name="detr")
        model.objective = SetObjective(self.queries, self.no_object_weight, decoded.shape[1] > 1)
        model.name_class_outputs = lambda spec: {r"^class_head/output/": (-1, _list_outputs(spec))}
        return self.finish(model, trunk)

    def fit_heads(self, model: keras.Model, arrays: Arrays, source: str) -> Arrays:
        """Gives each class its published row, by name. The other classes start anew."""
        if "class_head/output/bias" not in arrays:  # They are only a backbone's.
            if self.published_classes:
                raise ConfigError(
                    f"model.pretrained={source} has no DETR. Set model.published_classes=0."
                )
            return arrays
        published = np.vstack([arrays[f"class_head/output/{x}"] for x in ("kernel", "bias")])
        classes = thing_classes(self.spec)
        rows = conversion.match_classes(classes, hub.read_class_names(source))
        own = np.vstack(model.get_layer("class_head/output").get_weights())
        if len(own) == len(published):
            own[:, [*rows, -1]] = published[:, [*rows.values(), -1]]
        off = np.eye(len(published))[-1:].T * _OFF
        published[:, list(rows.values())] = off
        heads = {"output": own, "others": published[:, :-1]}
        for name in ("output", "others")[: 1 + bool(self.published_classes)]:
            arrays[f"class_head/{name}/kernel"] = heads[name][:-1]
            arrays[f"class_head/{name}/bias"] = heads[name][-1]
        shapes = {x.name.rpartition(":")[0]: x.shape for x in model.weights}
        shapes = {name: x for name, x in shapes.items() if not name.startswith("lora/")}
        conversion.check_complete(shapes, arrays, source, "this DETR")
        new = [name for index, name in enumerate(classes) if index not in rows]
        rest = f" These start anew: {truncate_list(new)}." if new else ""
        log.info("The pretrained head has %d of the %d classes.%s", len(rows), len(classes), rest)
        return arrays

    def _locate(self, cells: Any, stride: int, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns sine position embeddings that span the image, and which cells lie within it."""
        counts = np.indices(cells).reshape(2, -1).T.astype(np.float32) + 1
        filled = tf.minimum(tf.math.ceil(size / stride), counts[-1])[:, None]
        half = self.channels // 2
        periods = np.float32(10000 ** (np.arange(half) // 2 * 2 / half))
        angles = (counts / (filled + 1e-6) * 2 * math.pi)[..., None] / periods
        waves = tf.sin(angles + np.float32(np.arange(half) % 2 * math.pi / 2))
        mask = tf.reduce_min(tf.cast(counts <= filled, tf.float32), axis=-1)
        return tf.reshape(waves, [-1, len(counts), self.channels]), mask

    def _decode(self, memory: tf.Tensor, keys: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Returns [image, layer, query, channel], for the layers that are trained."""

        def repeat(memory: tf.Tensor, embedding: tf.Tensor) -> tf.Tensor:
            return tf.zeros_like(memory[:, :1]) + embedding

        start, shape = keras.initializers.RandomNormal(stddev=1), [self.queries, self.channels]
        queries = learned(repeat, "transformer/queries", start, embedding=shape)(memory)
        x, layers = lambda_layer(tf.zeros_like, name="targets")(queries), []
        for name in (f"transformer/decoder.layers.{i}" for i in range(self.decoder_depth)):
            placed = keras.layers.Add(name=f"{name}.place1")([x, queries])
            x = self._attend(x, [placed, placed, x], f"{name}.self_attn")
            placed = keras.layers.Add(name=f"{name}.place2")([x, queries])
            x = self._attend(x, [placed, keys, memory, mask], f"{name}.encoder_attn")
            layers.append(x := self._feed_forward(x, name))
        stack = lambda_layer(lambda layers: tf.stack(layers, axis=1), name="layers")
        stacked = stack(layers if self.auxiliary_losses else layers[-1:])
        return _norm("transformer/decoder.layernorm")(stacked)

    def _attend(self, x: tf.Tensor, inputs: list[tf.Tensor], name: str) -> tf.Tensor:
        projected = [
            keras.layers.Dense(self.channels, name=f"{name}.{role}_proj")(tensor)
            for role, tensor in zip("qkv", inputs, strict=False)
        ]
        y = attend([*projected, *inputs[3:]], self.heads, name)
        y = keras.layers.Dense(self.channels, name=f"{name}.out_proj")(y)
        return self._add_and_norm(x, y, f"{name}_layer_norm")

    def _feed_forward(self, x: tf.Tensor, name: str) -> tf.Tensor:
        y = keras.layers.Dense(self.hidden_units, "relu", name=f"{name}.fc1")(x)
        y = keras.layers.Dense(self.channels, name=f"{name}.fc2")(y)
        return self._add_and_norm(x, y, f"{name}.final_layer_norm")

    def _add_and_norm(self, x: tf.Tensor, branch: tf.Tensor, name: str) -> tf.Tensor:
        branch = keras.layers.Dropout(self.dropout, name=f"{name}.dropout")(branch)
        return _norm(name)(keras.layers.Add(name=f"{name}.add")([x, branch]))

    def _classify(self, x: tf.Tensor) -> tf.Tensor:
        """Returns a logit for each class, and then one for no object."""
        dense = partial(keras.layers.Dense, dtype="float32")
        logits = dense(len(_list_outputs(self.spec)), name="class_head/output")(x)
        if not self.published_classes:
            return logits

        def merge(pair: list[tf.Tensor]) -> tf.Tensor:
            rest = tf.concat([pair[0][..., -1:], pair[1]], axis=-1)
            return tf.concat([pair[0][..., :-1], tf.reduce_logsumexp(rest, -1, keepdims=True)], -1)

        off = keras.initializers.Constant(_OFF)
        others = dense(self.published_classes, bias_initializer=off, name="class_head/others")(x)
        return lambda_layer(merge, name="class_head/merge", dtype="float32")([logits, others])

    def _regress(self, x: tf.Tensor) -> tf.Tensor:
        """Returns the centre's x and y, the width and the height, as fractions of the image."""
        for index in range(2):
            x = keras.layers.Dense(self.channels, "relu", name=f"box_head/dense{index}")(x)
        return keras.layers.Dense(4, "sigmoid", name="box_head/dense2", dtype="float32")(x)


def _list_outputs(spec: DataSpec) -> list[str | None]:
    return [*thing_classes(spec), None]


def _norm(name: str) -> keras.layers.Layer:
    return keras.layers.LayerNormalization(epsilon=1e-5, name=name)


register_preset(
    DETR,
    "detr_r50",
    "DETR on ResNet-50, with its COCO weights.",
    {
        "model.backbone": "resnet50",
        "model.pretrained": "facebook/detr-resnet-50",
        "model.published_classes": 91,
        "model.frozen_level": 2,
        "model.frozen_batch_norm": True,
        "model.backbone_lr_scale": 0.1,
        "data.image_size": 1333,
        "task.max_short_side": 800,
        "trainer.batch_size": 4,
    },
)
