"""Layers that several models use."""

from __future__ import annotations

from typing import Any

from muster.contracts import keras, tf

# Of ImageNet, on the scale of 0 to 255. Pretrained weights expect inputs standardised by them.
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_DEVIATION = (58.395, 57.12, 57.375)


def standardised(images: tf.Tensor) -> tf.Tensor:
    """Pixels from 0 to 255, of any type, as floats of about zero mean and unit deviation."""
    scale = [1 / deviation for deviation in IMAGENET_DEVIATION]
    offset = [-mean * factor for mean, factor in zip(IMAGENET_MEAN, scale, strict=True)]
    return keras.layers.Rescaling(scale, offset, name="standardise")(images)


def batch_norm(name: str, **options: Any) -> keras.layers.Layer:
    """With PyTorch's epsilon, which pretrained weights need, and its quick momentum."""
    return keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=name, **options)


def separable(channels: int, name: str, bias: float = 0.0) -> keras.layers.Layer:
    """A 3x3 convolution of each channel, and then a 1x1 over all.

    Its kernels start small. Before a batch norm that makes them learn faster, and as an output it
    leaves the bias to set the first scores.
    """
    return keras.layers.SeparableConv2D(
        channels,
        3,
        padding="same",
        depthwise_initializer=keras.initializers.VarianceScaling(0.1),
        pointwise_initializer=keras.initializers.VarianceScaling(0.1),
        bias_initializer=keras.initializers.Constant(bias),
        name=name,
    )


def upsampled(features: tf.Tensor, like: tf.Tensor, name: str) -> tf.Tensor:
    """Doubled by repetition, and cut to the size of `like`.

    The gradient of Keras's `UpSampling2D` does not compile with XLA on a CPU.
    """
    _, height, width, channels = features.shape
    wanted_height, wanted_width = like.shape[1:3]

    def double(x: tf.Tensor) -> tf.Tensor:
        x = tf.reshape(x, [-1, width, channels])
        x = tf.reshape(tf.concat([x, x], axis=-1), [-1, height, 2 * width * channels])
        x = tf.reshape(tf.concat([x, x], axis=-1), [-1, 2 * height, 2 * width, channels])
        return x[:, :wanted_height, :wanted_width]

    return keras.layers.Lambda(tf.autograph.experimental.do_not_convert(double), name=name)(
        features
    )
