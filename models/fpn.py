"""The feature pyramid network."""

from __future__ import annotations

from muster.contracts import keras
from muster.models.blocks import upsampled
from muster.models.resnet import Pyramid


def fpn(features: Pyramid, levels: range, channels: int) -> Pyramid:
    """Mixes coarse features into fine ones, and adds levels above the backbone's last."""

    def conv(kernel: int, name: str, stride: int = 1) -> keras.layers.Layer:
        return keras.layers.Conv2D(channels, kernel, stride, padding="same", name=f"fpn/{name}")

    top = min(max(features), levels[-1])
    pyramid = {}
    merged = None
    for level in range(top, levels[0] - 1, -1):
        lateral = conv(1, f"lateral{level}")(features[level])
        if merged is not None:
            above = upsampled(merged, lateral, f"fpn/up{level}")
            lateral = keras.layers.Add(name=f"fpn/add{level}")([lateral, above])
        merged = lateral
        pyramid[level] = conv(3, f"output{level}")(merged)
    for level in range(top + 1, levels[-1] + 1):
        below = pyramid[level - 1]
        if level > top + 1:
            below = keras.layers.ReLU(name=f"fpn/act{level}")(below)
        pyramid[level] = conv(3, f"output{level}", stride=2)(below)
    return dict(sorted(pyramid.items()))
