"""The base classes of the detectors on a feature pyramid, without and with anchors."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, Protocol

import numpy as np
from annotated_types import Ge, Le, MinLen

from muster import ConfigError, DataSpec, keras, register, tf
from muster.bounds import Positive, PositiveInt
from muster.models.backbones.base import BackboneModel
from muster.models.backbones.features import to_levels
from muster.models.backbones.fine_tuning import Trunk
from muster.models.backbones.resnet import Pyramid
from muster.models.blocks import batch_norm
from muster.models.detection import necks as necks  # It registers the built-in ones.

MinLevel = Annotated[int, Ge(2), Le(5)]
Neck = Annotated[str, register.choice("neck")]
ClassAxes = dict[str, tuple[int, Sequence[Hashable]]]

# A prior probability of 0.01 keeps the background from dominating the first steps.
PRIOR_LOGIT = -math.log(99)


class HasAnchors(Protocol):
    anchors: np.ndarray  # [anchor, 4], in the order of the outputs `scores` and `boxes`


@dataclass(frozen=True, kw_only=True)
class PyramidDetector(BackboneModel):
    """The settings of every detector with a neck.

    Args:
        neck: What merges the backbone's feature maps into a pyramid. See `muster list neck`.
        neck_depth: Short for `model.neck.depth` of `bifpn`.
        fusion: Short for `model.neck.fusion` of `bifpn`.
        channels: The number of channels in the feature pyramid and the heads.
        min_level: The finest pyramid level. Level n has a stride of 2^n.
        max_level: The coarsest level. `auto` is the first whose boxes span the image, up to 7.
    """

    neck: Neck = "fpn"
    neck_depth: PositiveInt | Literal["auto"] = field(
        default="auto", metadata={"shorthand": "neck.bifpn.depth"}
    )
    fusion: Literal["fast", "sum"] = field(
        default="fast", metadata={"shorthand": "neck.bifpn.fusion"}
    )
    channels: PositiveInt = 48
    min_level: MinLevel = 3
    max_level: Annotated[int, Ge(2), Le(9)] | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if len(self.spec.input_shape) != 3 or not self.spec.classes:
            raise ConfigError(f"A detector needs images and classes, but the data is {self.spec}.")
        if not self.levels:
            raise ConfigError(
                f"model.max_level={self.max_level} is below model.min_level={self.min_level}."
            )
        for name in ("neck_depth", "fusion"):
            if self.neck != "bifpn" and (value := getattr(self, name)) != getattr(type(self), name):
                raise ConfigError(
                    f"model.{name}={value} is for model.neck=bifpn. "
                    f"With another, set model.{name}={getattr(type(self), name)}."
                )
        if self.neck == "bifpn" and len(self.levels) < 2:
            raise ConfigError("model.neck=bifpn needs two levels. Raise model.max_level.")

    @property
    def levels(self) -> range:
        if self.max_level != "auto":
            return range(self.min_level, self.max_level + 1)
        spans_image = math.ceil(math.log2(max(self.spec.input_shape[:2]) / self.reach))
        min_top = self.min_level + (self.neck == "bifpn")
        return range(self.min_level, max(min(spans_image, 7), min_top) + 1)

    @property
    @abc.abstractmethod
    def reach(self) -> float:
        """The side of the largest box that suits a level, in strides."""

    @cached_property
    def trunk(self) -> Trunk:
        images = keras.Input(self.spec.input_shape, name="images")
        return self.build_trunk(images, self.standardise(images))

    def build_pyramid(self) -> tuple[tf.Tensor, Pyramid]:
        """Returns the model's input, and the neck's feature maps by level."""
        features = to_levels(self.trunk.features, self.spec.input_shape[:2], self.levels)
        for level in range(self.min_level, min(max(features), self.levels[-1]) + 1):
            expected = [math.ceil(side / 2**level) for side in self.spec.input_shape[:2]]
            if level not in features or features[level].shape[1:3] != expected:
                raise ConfigError(
                    f"model.backbone={self.backbone} has no feature map of size {expected} at "
                    f"level {level}. It may need an image size that divides by 32, or it may not "
                    "use the 'same' padding that a detector needs."
                )
        pyramid = register.part("neck", self.neck, self)(features, self.levels, self.channels)
        shapes = {level: x.shape[1:].as_list() for level, x in sorted(pyramid.items())}
        sides = self.spec.input_shape[:2]
        needed = {n: [*(math.ceil(x / 2**n) for x in sides), self.channels] for n in self.levels}
        if shapes != needed:
            raise ConfigError(
                f"model.neck={self.neck} gives {shapes}, and the heads need {needed}."
            )
        return self.trunk.inputs, dict(sorted(pyramid.items()))

    def name_class_outputs(self, spec: DataSpec) -> ClassAxes:
        """Returns an axis and the names along it, for the variables that have a part per class."""
        return {}

    def finish(self, model: keras.Model, trunk: Trunk) -> keras.Model:
        model.name_class_outputs = lambda spec: self.name_class_outputs(spec)
        return super().finish(model, trunk)


@dataclass(frozen=True, kw_only=True)
class Detector(PyramidDetector):
    """The settings of every detector with anchors.

    Args:
        anchor_scale: The size of a level's smallest anchor, as a multiple of its stride.
        anchor_octaves: The number of anchor sizes per level.
        anchor_ratios: The anchors' aspect ratios, as width over height.
    """

    anchor_scale: Positive = 2.5
    anchor_octaves: PositiveInt = 3
    anchor_ratios: Annotated[Sequence[Positive], MinLen(1)] = (0.5, 1.0, 2.0)

    @property
    def reach(self) -> float:
        return float(self.anchor_scale * 2 ** (1 - 1 / self.anchor_octaves))

    def per_anchor_output(
        self, pyramid: Pyramid, values: int, output: Callable[[int], keras.layers.Layer], name: str
    ) -> tf.Tensor:
        """Returns [image, anchor, values], from one layer `output(channels)` that levels share."""
        per_cell = self.anchor_octaves * len(self.anchor_ratios)
        return flatten_levels(pyramid, output(per_cell * values), values, name)

    def attach_anchors_and_weights(self, model: keras.Model) -> keras.Model:
        """Gives the model its `anchors` and, if there are any, its `pretrained_weights`."""
        shape = self.spec.input_shape
        model.anchors = anchor_boxes(
            shape[:2], self.levels, self.anchor_scale, self.anchor_octaves, self.anchor_ratios
        )
        return self.finish(model, self.trunk)


def apply_tower(
    pyramid: Pyramid, convs: Sequence[keras.layers.Layer], activation: str, name: str
) -> Pyramid:
    """The levels share the convolutions, but each has its own batch normalisation."""
    maps = {}
    for level, x in pyramid.items():
        for i, conv in enumerate(convs):
            x = batch_norm(f"{name}/bn{i}.level{level}")(conv(x))
            x = keras.layers.Activation(activation, name=f"{name}/act{i}.level{level}")(x)
        maps[level] = x
    return maps


def flatten_levels(maps: Pyramid, layer: keras.layers.Layer, values: int, name: str) -> tf.Tensor:
    """Applies one layer to all levels, and returns [image, candidate, values]."""
    flat = []
    for level, x in maps.items():
        shape = (math.prod((y := layer(x)).shape[1:]) // values, values)
        flat.append(keras.layers.Reshape(shape, name=f"{name}/flat{level}")(y))
    return keras.layers.Concatenate(1, name=f"{name}/all")(flat) if len(flat) > 1 else flat[0]


def head_conv(channels: int, bias: Any, name: str) -> keras.layers.Layer:
    """Returns a 3x3 convolution whose kernel starts near zero. `bias` is its start, or None."""
    return keras.layers.Conv2D(
        channels,
        3,
        padding="same",
        use_bias=bias is not None,
        kernel_initializer=keras.initializers.RandomNormal(stddev=0.01),
        bias_initializer=keras.initializers.Constant(0.0 if bias is None else bias),
        name=name,
    )


def anchor_boxes(
    image_size: Sequence[int], levels: range, scale: float, octaves: int, ratios: Sequence[float]
) -> np.ndarray:
    """Returns (ymin, xmin, ymax, xmax) in pixels, ordered by level, row, column, size and ratio."""
    sizes = [2 ** (octave / octaves) for octave in range(octaves)]
    shapes = np.array([[size * r**-0.5, size * r**0.5] for size in sizes for r in ratios])
    boxes = []
    for level in levels:
        cells = [math.ceil(side / 2**level) for side in image_size]
        axes = [(np.arange(n) + 0.5) * side / n for n, side in zip(cells, image_size, strict=True)]
        centres = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 1, 2)
        half = shapes * scale * 2**level / 2
        boxes.append(np.concatenate([centres - half, centres + half], -1).reshape(-1, 4))
    return np.concatenate(boxes).astype(np.float32)
