"""The ways to fine-tune a pretrained network, whether it takes images or texts."""

from __future__ import annotations

import abc
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le

from muster import ConfigError, keras, tf
from muster.bounds import Positive, PositiveInt
from muster.models.backbones import lora
from muster.models.backbones.features import TOP_LEVEL, Extracted
from muster.models.builder import ModelBuilder
from muster.models.pretrained import Source, describe_origin
from muster.models.pretrained.conversion import Arrays

Level = Annotated[int, Ge(0), Le(TOP_LEVEL)]


@dataclass(frozen=True)
class Trunk:
    """A backbone within a model that is being built."""

    inputs: tf.Tensor
    features: Extracted

    def up_to(self, outputs: Any = None) -> keras.Model:
        """Returns the part that computes these outputs, by default all of it."""
        return keras.Model(self.inputs, self.features.ends if outputs is None else outputs)


@dataclass(frozen=True, kw_only=True)
class FineTunedModel(ModelBuilder):
    """The settings of every model that may start from published weights.

    Args:
        pretrained: Weights to start from: a name on the Hugging Face hub, or a safetensors file.
        frozen_level: Freezes the backbone up to this level: 1 is the stem, and 5 is all of it.
            In a transformer, each level after the first is a quarter of the blocks.
        backbone_lr_scale: Learning rate multiplier for the backbone's own weights.
        layer_decay: Layer-wise learning rate decay: each block or stage of the backbone learns at
            this fraction of the next one's rate.
        lora_rank: LoRA: freezes the backbone, and trains adapters of this rank on its dense layers
            above `frozen_level`. An export has them merged in.
    """

    pretrained: Source | None = None
    frozen_level: Level = 0
    backbone_lr_scale: Positive = 1.0
    layer_decay: Annotated[float, Gt(0), Le(1)] = 1.0
    lora_rank: PositiveInt | None = None

    @property
    @abc.abstractmethod
    def network_name(self) -> str:
        """What messages call the backbone."""

    @abc.abstractmethod
    def load_weights(self, model: keras.Model, source: str, shapes: Mapping[str, Any]) -> Arrays:
        """Returns the source's weights by variable name. `shapes` are the backbone's."""

    def freeze(self, trunk: Trunk) -> None:
        if self.frozen_level:
            trunk.up_to(self._find_frozen_end(trunk.features)).trainable = False

    def finish(self, model: keras.Model, trunk: Trunk) -> keras.Model:
        """Gives the model its adapters, its learning rate multipliers and its starting weights."""
        backbone, used = trunk.up_to(), set(map(id, model.weights))
        if self.lora_rank:
            layers = [x for x in backbone.submodules if _is_linear(x) and id(x.kernel) in used]
            if not (layers := [layer for layer in layers if layer.trainable]):
                raise ConfigError(
                    f"model.lora_rank={self.lora_rank}: {self.network_name} has no dense layer "
                    "that is not frozen. LoRA suits a transformer or a ConvNeXt."
                )
            backbone.trainable = False
            lora.add_adapters(model, layers, self.lora_rank)
        if self.layer_decay < 1 and not backbone.trainable_weights:
            raise ConfigError(f"model.layer_decay={self.layer_decay}: the backbone is frozen.")
        scales = self._list_lr_scales(trunk, backbone)
        model.lr_scale = lambda: scales
        if self.pretrained:
            shapes = {_name(x): x.shape for x in backbone.weights if id(x) in used}
            model.pretrained_origin = partial(describe_origin, self.pretrained)
            model.pretrained_weights = partial(self.load_weights, model, self.pretrained, shapes)
        return model

    def _find_frozen_end(self, features: Extracted) -> Any:
        if self.frozen_level == TOP_LEVEL:
            return features.ends
        if len(features.pyramid) <= 1 and features.blocks[1:]:
            share = (self.frozen_level - 1) / (TOP_LEVEL - 1)
            return features.blocks[int(share * (len(features.blocks) - 1))]
        if (level := min(self.frozen_level, max(features.pyramid))) not in features.pyramid:
            raise ConfigError(
                f"model.frozen_level={self.frozen_level}: {self.network_name} has no such level."
            )
        return features.pyramid[level]

    def _list_lr_scales(self, trunk: Trunk, backbone: keras.Model) -> dict[str, float]:
        """The first pattern that matches a variable counts."""
        blocks = trunk.features.blocks if self.layer_decay < 1 else ()
        parts = [*(trunk.up_to(block).weights for block in blocks), backbone.weights]
        scales: dict[str, float] = {}
        for index, weights in enumerate(parts):
            scale = self.backbone_lr_scale * self.layer_decay ** (len(blocks) - index)
            if scale != 1:
                scales.setdefault(_match_exactly(weights), scale)
        return scales


def _name(variable: tf.Variable) -> str:
    return str(variable.name.rpartition(":")[0])


def _match_exactly(variables: Sequence[tf.Variable]) -> str:
    return f"^({'|'.join(re.escape(_name(variable)) for variable in variables)})$"


def _is_linear(layer: keras.layers.Layer) -> bool:
    return isinstance(layer, keras.layers.Dense) and layer.activation is keras.activations.linear
