"""Classifiers of sequences, which convolve over time.

The input is [frames, channels]. Frames of zeros at its end are padding: they reach neither the
other frames, nor batch norm's statistics, nor the mean over time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from annotated_types import MinLen

from muster.contracts import ConfigError, DataSpec, keras, tf
from muster.contracts.bounds import Decay, NonNegative, PositiveInt
from muster.models.blocks import batch_norm
from muster.registry import register

Widths = Annotated[Sequence[PositiveInt], MinLen(1)]


@register.model
def temporal_convnet(
    spec: DataSpec, /, *, widths: Widths = (64, 128, 256), dropout: Decay = 0.5
) -> keras.Model:
    """For sequences: a stack of convolutions, each of which halves the frames.

    Args:
        widths: Channels of each convolution.
        dropout: Share of the activations dropped after each.
    """
    x = start = _input(spec, "temporal_convnet")
    for number, width in enumerate(widths, 1):
        name = f"block{number}"
        x = x.conv(name, width, 7, stride=2).norm(name).relu(dropout)
    return _classifier(start, x, spec)


@register.model
def temporal_resnet(
    spec: DataSpec, /, *, widths: Widths = (64, 128, 256), dropout: Decay = 0.5
) -> keras.Model:
    """For sequences: residual blocks of three convolutions (Fawaz et al., 2019).

    Args:
        widths: Channels of each block. All but the last halve the frames.
        dropout: Share of the activations dropped inside the blocks.
    """
    start = _input(spec, "temporal_resnet")
    x = start.conv("stem", widths[0], 7).norm("stem").relu()
    for number, width in enumerate(widths, 1):
        stride = 2 if number < len(widths) else 1
        a, b, c, shortcut = (f"block{number}_{part}" for part in ("a", "b", "c", "shortcut"))
        y = x.conv(a, width, 7, stride).norm(a).relu(dropout)
        y = y.conv(b, width, 5).norm(b).relu(dropout)
        y = y.conv(c, width, 3).norm(c)
        x = y.plus(x.conv(shortcut, width, 1, stride).norm(shortcut)).relu()
    return _classifier(start, x, spec)


@register.model
def temporal_restcn(
    spec: DataSpec,
    /,
    *,
    widths: Widths = (64, 128, 256),
    dropout: Decay = 0.5,
    l1: NonNegative = 1e-4,
) -> keras.Model:
    """For sequences: Res-TCN, of pre-activation residual units (Kim and Reiter, 2017).

    Args:
        widths: Channels of each stage of three units. All but the first halve the frames.
        dropout: Share of the activations dropped in each unit.
        l1: Adds this times the sum of the convolutions' absolute weights to the loss.
    """
    start = _input(spec, "temporal_restcn")
    x = start.conv("stem", widths[0], 8, l1=l1)
    for stage, width in enumerate(widths, 1):
        for unit in (1, 2, 3):
            name, stride = f"stage{stage}_unit{unit}", 2 if stage > 1 and unit == 1 else 1
            y = x.norm(name).relu(dropout).conv(name, width, 8, stride, l1)
            x = y.plus(x.conv(f"{name}_shortcut", width, 1, stride, l1) if stride > 1 else x)
    return _classifier(start, x.norm("last").relu(), spec)


@dataclass(frozen=True)
class _Frames:
    """Activations [batch, frames, channels], and which of the frames are `real`."""

    values: tf.Tensor
    real: tf.Tensor

    def conv(self, name: str, width: int, kernel: int, stride: int = 1, l1: float = 0.0) -> _Frames:
        """Pads by hand: where Keras's "same" puts a strided kernel depends on the length."""

        def padded(pair: Sequence[tf.Tensor]) -> tf.Tensor:
            values, real = pair
            values *= tf.cast(real, values.dtype)[..., None]
            return tf.pad(values, [[0, 0], [(kernel - 1) // 2, kernel // 2], [0, 0]])

        convolve = keras.layers.Conv1D(
            width,
            kernel,
            stride,
            kernel_initializer="he_normal",
            kernel_regularizer=keras.regularizers.L1(l1) if l1 else None,
            name=f"{name}_conv",
        )
        values = convolve(_layer(padded)([self.values, self.real]))
        return _Frames(values, self.real[:, ::stride] if stride > 1 else self.real)

    def norm(self, name: str) -> _Frames:
        return replace(self, values=batch_norm(f"{name}_norm")(self.values, mask=self.real))

    def relu(self, dropout: float = 0.0) -> _Frames:
        values = keras.layers.Activation("relu")(self.values)
        return replace(self, values=keras.layers.Dropout(dropout)(values) if dropout else values)

    def plus(self, other: _Frames) -> _Frames:
        return replace(self, values=keras.layers.Add()([self.values, other.values]))


def _layer(function: Callable[..., tf.Tensor], **options: Any) -> keras.layers.Layer:
    return keras.layers.Lambda(tf.autograph.experimental.do_not_convert(function), **options)


def _input(spec: DataSpec, model: str) -> _Frames:
    if len(spec.input_shape) != 2 or not spec.classes:
        raise ConfigError(
            f"model={model} needs classes and inputs of the shape (frames, channels), but the "
            f"data has {len(spec.classes)} classes and the shape {spec.input_shape}."
        )

    def real(values: tf.Tensor) -> tf.Tensor:
        filled = tf.cast(tf.reduce_any(values != 0, axis=-1), tf.float32)
        first = tf.range(values.shape[1]) == 0  # so that no mean is over nothing
        return (tf.cumsum(filled, axis=1, reverse=True) > 0) | first

    sequences = keras.Input(spec.input_shape, name="sequences")
    return _Frames(sequences, _layer(real, dtype="float32", name="real_frames")(sequences))


def _classifier(start: _Frames, end: _Frames, spec: DataSpec) -> keras.Model:
    pool = keras.layers.GlobalAveragePooling1D(dtype="float32", name="mean_over_time")
    dense = keras.layers.Dense(len(spec.classes), kernel_initializer="he_normal", name="logits")
    return keras.Model(start.values, dense(pool(end.values, mask=end.real)))
