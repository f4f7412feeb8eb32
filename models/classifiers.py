"""Classifiers to train from scratch: an MLP, and a small convolutional network."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from muster import ConfigError, DataSpec, Facts, keras, register, tf
from muster.bounds import Decay, PositiveInt
from muster.models.blocks import batch_norm, small_dense, standardise_images


@register.model
def mlp(
    spec: DataSpec, /, *, widths: Sequence[PositiveInt] = (256, 128), dropout: Decay = 0.1
) -> keras.Model:
    """A multilayer perceptron on the flattened input. Without classes, it does regression.

    Args:
        widths: Units in each hidden layer. An empty list gives a linear model.
        dropout: Dropout rate after each hidden layer.
    """
    facts = Facts.of(spec)
    x = inputs = keras.Input(spec.input_shape, name="inputs")
    if facts.pixels:
        x = keras.layers.Rescaling(1 / 255, name="rescale")(x)
    x = keras.layers.Flatten(name="flatten")(x)
    for index, width in enumerate(widths):
        x = keras.layers.Dense(width, "relu", name=f"backbone/dense{index}")(x)
        x = keras.layers.Dropout(dropout, name=f"backbone/dropout{index}")(x)
    if spec.classes:
        return keras.Model(inputs, keras.layers.Dense(len(spec.classes), name="classifier")(x))
    shape = tuple(spec.input_shape if facts.label_shape is None else facts.label_shape)
    x = keras.layers.Dense(math.prod(shape), name="output")(x)
    return keras.Model(inputs, keras.layers.Reshape(shape or (1,), name="reshape")(x))


@register.model
def convnet(spec: DataSpec, /, *, width: PositiveInt = 24, dropout: Decay = 0.2) -> keras.Model:
    """A small convolutional network to train from scratch. Larger images get more stages.

    Args:
        width: Channels of the first stage. Each later stage doubles them, up to eight times this.
        dropout: Dropout rate before the output layer.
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
    x = keras.layers.Flatten(name="flatten")(x)
    return keras.Model(inputs, build_head(len(spec.classes), dropout)(x))


def image_input(
    spec: DataSpec, name: str, standardise: Callable[[tf.Tensor], tf.Tensor] = standardise_images
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the image input for `model=name`, and the same tensor standardised."""
    if len(spec.input_shape) != 3 or not spec.classes:
        raise ConfigError(
            f"model={name} needs images and classes, but the inputs have the shape "
            f"{spec.input_shape}. For other arrays, use model=mlp."
        )
    inputs = keras.Input(spec.input_shape, name="images")
    return inputs, inputs if Facts.of(spec).pixels is False else standardise(inputs)


def build_head(classes: int, dropout: float) -> Callable[..., tf.Tensor]:
    """Returns a function from features to logits."""
    drop = keras.layers.Dropout(dropout, name="classifier_dropout")
    dense = small_dense(classes, "classifier")
    return lambda features, **options: dense(drop(features, **options))
