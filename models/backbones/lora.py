"""Low-rank adaptation (LoRA) of dense layers, after Hu et al., 2021."""

from __future__ import annotations

from collections.abc import Sequence

from muster import keras, tf


def add_adapters(model: keras.Model, layers: Sequence[keras.layers.Dense], rank: int) -> None:
    """Adds a trainable product of two thin matrices to each layer's kernel. It starts at zero."""
    adapters = [_adapt(layer, rank) for layer in layers]
    model.lora = keras.layers.Layer(name="lora")  # The model tracks them through this.
    model.lora.adapters = [half for pair in adapters for half in pair]

    def merge() -> None:
        for layer, (down, up) in zip(layers, adapters, strict=True):
            layer.kernel.assign_add(down.kernel @ up.kernel)
            layer.call = type(layer).call.__get__(layer)
        model.lora.adapters = []  # Deleting it would leave them tracked, and so in an export.

    model.merge_adapters = merge


def _adapt(layer: keras.layers.Dense, rank: int) -> tuple[keras.layers.Dense, keras.layers.Dense]:
    name, plain = f"lora/{layer.name.removeprefix('backbone/')}", layer.call
    down = keras.layers.Dense(rank, use_bias=False, name=f"{name}.down")
    up = keras.layers.Dense(layer.units, None, False, "zeros", name=f"{name}.up")
    up(down(keras.Input(layer.kernel.shape[:1], name=f"{name}.input")))
    layer.call = tf.autograph.experimental.do_not_convert(lambda x: plain(x) + up(down(x)))
    return down, up
