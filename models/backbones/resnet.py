"""ResNet backbones, with timm's layout and names so that its weights load unchanged."""

from __future__ import annotations

from collections.abc import Sequence

from muster import keras, register, tf
from muster.models.blocks import batch_norm

Pyramid = dict[int, "tf.Tensor"]
"""Feature maps by level. Level `l` has a stride of `2**l`."""


@register.backbone
def resnet10_slim(images: tf.Tensor) -> Pyramid:
    """A narrow ResNet-10 with 16 to 96 channels, which trains quickly from scratch on a CPU."""
    stem = keras.layers.ReLU(name="backbone/act1")(_conv_norm(images, 16, 3, 2, "conv1", "bn1"))
    return _stages(stem, (1, 1, 1, 1), (24, 48, 64, 96), bottleneck=False, first_stride=2)


def _register_resnet(layers: int, depths: Sequence[int]) -> None:
    def resnet(images: tf.Tensor) -> Pyramid:
        stem = keras.layers.ReLU(name="backbone/act1")(_conv_norm(images, 64, 7, 2, "conv1", "bn1"))
        # After a ReLU nothing is negative, so zero padding cannot change a maximum.
        x = keras.layers.ZeroPadding2D(1, name="backbone/maxpool.pad")(stem)
        x = keras.layers.MaxPool2D(3, 2, name="backbone/maxpool")(x)
        pyramid = _stages(x, depths, (64, 128, 256, 512), bottleneck=layers >= 50, first_stride=1)
        return pyramid | {1: stem}

    resnet.__doc__ = f"ResNet-{layers}."
    register.backbone(name=f"resnet{layers}")(resnet)


_register_resnet(18, (2, 2, 2, 2))
_register_resnet(34, (3, 4, 6, 3))
_register_resnet(50, (3, 4, 6, 3))
_register_resnet(101, (3, 4, 23, 3))
_register_resnet(152, (3, 8, 36, 3))


def _stages(
    x: tf.Tensor, depths: Sequence[int], widths: Sequence[int], bottleneck: bool, first_stride: int
) -> Pyramid:
    pyramid = {1: x}
    for stage, (depth, width) in enumerate(zip(depths, widths, strict=True), 1):
        for block in range(depth):
            stride = 1 if block else first_stride if stage == 1 else 2
            x = _block(x, width, stride, bottleneck, f"layer{stage}.{block}")
        pyramid[stage + 1] = x
    return pyramid


def _block(x: tf.Tensor, width: int, stride: int, bottleneck: bool, name: str) -> tf.Tensor:
    if bottleneck:
        convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
    else:
        convolutions = [(width, 3, stride), (width, 3, 1)]
    y = x
    for number, (channels, kernel, step) in enumerate(convolutions, 1):
        y = _conv_norm(y, channels, kernel, step, f"{name}.conv{number}", f"{name}.bn{number}")
        if number < len(convolutions):
            y = keras.layers.ReLU(name=f"backbone/{name}.act{number}")(y)
    if x.shape[1:] != y.shape[1:]:
        x = _conv_norm(x, y.shape[-1], 1, stride, f"{name}.downsample.0", f"{name}.downsample.1")
    summed = keras.layers.Add(name=f"backbone/{name}.add")([x, y])
    return keras.layers.ReLU(name=f"backbone/{name}.out")(summed)


def _conv_norm(
    x: tf.Tensor, channels: int, kernel: int, stride: int, conv_name: str, norm_name: str
) -> tf.Tensor:
    has_one_output_cell = max(x.shape[1:3]) <= min(stride, kernel - kernel // 2)
    # With a stride, Keras's "same" pads only at the end, where PyTorch pads both sides.
    pads_explicitly = stride > 1 and kernel > 1 and not has_one_output_cell
    if pads_explicitly:
        x = keras.layers.ZeroPadding2D(kernel // 2, name=f"backbone/{conv_name}.pad")(x)
    conv = keras.layers.Conv2D(
        channels,
        kernel,
        stride,
        padding="valid" if pads_explicitly else "same",
        use_bias=False,
        kernel_initializer=keras.initializers.VarianceScaling(2.0, "fan_out"),
        name=f"backbone/{conv_name}",
    )
    if has_one_output_cell:
        conv.convolution_op = _convolve_by_matmul
    return batch_norm(f"backbone/{norm_name}")(conv(x))


def _convolve_by_matmul(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Computes a convolution whose output is 1x1 as one matrix product, which is much faster.

    For 32-pixel images that is the whole last stage, where most of a kernel covers only padding.
    """
    _, height, width, channels = inputs.shape
    side, filters = kernel.shape[0], kernel.shape[-1]
    # The gradient of unstacking is a plain copy, and that of a slice is several times slower.
    taps = tf.unstack(tf.reshape(kernel, [side * side, channels, filters]))
    centre = side * side // 2
    used = [taps[centre + side * row + column] for row in range(height) for column in range(width)]
    product = tf.reshape(inputs, [-1, height * width * channels]) @ tf.concat(used, 0)
    return tf.reshape(product, [-1, 1, 1, filters])
