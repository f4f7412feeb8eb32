"""Models that give one logit for each class."""

from __future__ import annotations

import math
from collections.abc import Sequence

from muster.contracts import ConfigError, DataSpec, keras, tf
from muster.contracts.bounds import Decay, Positive, PositiveInt
from muster.models import backbones
from muster.models.blocks import batch_norm, standardised
from muster.models.pretrained import Source
from muster.registry import register

_SMALLEST_SIDE = 32  # A backbone halves its input five times.


@register.model
def mlp(
    spec: DataSpec, /, *, widths: Sequence[PositiveInt] = (256, 128), dropout: Decay = 0.1
) -> keras.Model:
    """Dense layers on the flattened input. Without classes, it gives as many numbers as a label.

    Args:
        widths: Of the hidden layers. An empty list makes it linear.
        dropout: After each of them.
    """
    inputs = keras.Input(spec.input_shape, name="inputs")
    x = (
        keras.layers.Rescaling(1 / 255, name="rescale")(inputs)
        if spec.facts.get("pixels")
        else inputs
    )
    x = keras.layers.Flatten(name="flatten")(x)
    for number, width in enumerate(widths):
        x = keras.layers.Dense(width, "relu", name=f"backbone/dense{number}")(x)
        x = keras.layers.Dropout(dropout, name=f"backbone/dropout{number}")(x)
    if spec.classes:
        return keras.Model(inputs, keras.layers.Dense(len(spec.classes), name="classifier")(x))
    shape = tuple(spec.facts.get("label_shape", spec.input_shape))
    x = keras.layers.Dense(math.prod(shape), name="output")(x)
    return keras.Model(inputs, keras.layers.Reshape(shape or (1,), name="reshape")(x))


@register.model
def convnet(spec: DataSpec, /, *, width: PositiveInt = 24, dropout: Decay = 0.2) -> keras.Model:
    """A small convolutional network to train from scratch. It deepens with the image's size.

    Args:
        width: Channels of the first stage. Each later one has twice as many, up to eight times.
        dropout: Before the last layer.
    """
    inputs, x = image_input(spec, "convnet")

    def conv(x: tf.Tensor, channels: int, stride: int, name: str) -> tf.Tensor:
        x = keras.layers.Conv2D(channels, 3, stride, "same", use_bias=False, name=f"{name}.conv")(x)
        return keras.layers.ReLU(name=f"{name}.act")(batch_norm(f"{name}.bn")(x))

    stage = 0
    while stage < 2 or min(x.shape[1:3]) > 4:
        channels, name = width * 2 ** min(stage, 3), f"backbone/stage{stage}"
        if min(x.shape[1:3]) > 40:  # Large maps are costly, so they get one strided convolution.
            x = conv(x, channels, 2, name)
        else:
            x = conv(conv(x, channels, 1, f"{name}.0"), channels, 1, f"{name}.1")
            x = keras.layers.MaxPool2D(padding="same", name=f"{name}.pool")(x)
        stage += 1
    return _with_head(inputs, keras.layers.Flatten(name="flatten")(x), spec, dropout)


@register.model(defaults={"trainer.steps": 300, "trainer.batch_size": 16, "trainer.log_every": 25})
def image_classifier(
    spec: DataSpec,
    /,
    *,
    backbone: backbones.Name = "resnet10_slim",
    pretrained: Source | None = None,
    frozen_level: backbones.Level = 0,
    frozen_batch_norm: bool = False,
    backbone_lr_scale: Positive = 1.0,
    dropout: Decay = 0.0,
) -> keras.Model:
    """Any backbone, average pooling and one dense layer. The presets are pretrained ResNets.

    Args:
        backbone: See `muster list backbone`.
        pretrained: For a ResNet, timm's weights: a name on the Hugging Face hub, or a safetensors
            file. For a Keras application, `imagenet` or an .h5 file.
        frozen_level: Freezes the backbone up to this level: 1 is the stem, and 5 all of it.
        frozen_batch_norm: Freezes the backbone's batch norms, which small batches would spoil.
        backbone_lr_scale: Factor on the backbone's learning rate.
        dropout: Before the last layer.
    """
    inputs, x = image_input(spec, "image_classifier")
    if pretrained and not spec.facts.get("pixels", True):
        raise ConfigError(
            "model.pretrained: those weights need 8-bit images, and the data has none."
        )
    if (short := min(spec.input_shape[:2])) < _SMALLEST_SIDE:
        height, width = (math.ceil(side * _SMALLEST_SIDE / short) for side in spec.input_shape[:2])
        x = keras.layers.Resizing(height, width, name="enlarge")(x)
    features = backbones.features(backbone, inputs, x, frozen_level, frozen_batch_norm)
    pooled = keras.layers.GlobalAveragePooling2D(name="pool")(features[max(features)])
    model = _with_head(inputs, pooled, spec, dropout)
    backbones.offer_weights(model, backbone, pretrained, x.shape[1:])
    model.lr_scale = lambda: {"^backbone/": backbone_lr_scale}
    return model


def image_input(spec: DataSpec, name: str) -> tuple[tf.Tensor, tf.Tensor]:
    """The input of the model with this name, and the same standardised."""
    if len(spec.input_shape) != 3 or not spec.classes:
        raise ConfigError(
            f"model={name} needs images and classes, but the inputs have the shape "
            f"{spec.input_shape}. For other arrays, use model=mlp."
        )
    inputs = keras.Input(spec.input_shape, name="images")
    return inputs, standardised(inputs) if spec.facts.get("pixels", True) else inputs


def _with_head(inputs: tf.Tensor, x: tf.Tensor, spec: DataSpec, dropout: float) -> keras.Model:
    x = keras.layers.Dropout(dropout, name="dropout")(x)
    small = keras.initializers.RandomNormal(stddev=0.01)
    return keras.Model(
        inputs,
        keras.layers.Dense(len(spec.classes), kernel_initializer=small, name="classifier")(x),
    )
