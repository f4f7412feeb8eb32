"""EfficientDet's bidirectional feature pyramid."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from muster.contracts import keras, tf
from muster.models.blocks import batch_norm, separable, upsampled
from muster.models.resnet import Pyramid


def bifpn(features: Pyramid, levels: range, channels: int, depth: int, weighted: bool) -> Pyramid:
    """`depth` passes down the pyramid and up again, with levels added above the backbone's last."""
    pyramid = {level: features[level] for level in levels if level in features}
    for level in levels[len(pyramid) :]:
        name = f"bifpn/input{level}"
        pyramid[level] = _halved(_projected(pyramid[level - 1], channels, name), name)

    def node(own: Sequence[tf.Tensor], neighbour: tf.Tensor, name: str) -> tf.Tensor:
        maps = [_projected(x, channels, f"{name}.own{i}") for i, x in enumerate(own)]
        neighbour = _projected(neighbour, channels, f"{name}.neighbour")
        if ".down" in name:
            maps.append(upsampled(neighbour, maps[0], f"{name}.double"))
        else:
            maps.append(_halved(neighbour, name))
        fusion = fast_fusion() if weighted else keras.layers.Add
        x = keras.layers.Activation("swish", name=f"{name}.act")(fusion(name=f"{name}.fuse")(maps))
        return batch_norm(f"{name}.bn")(separable(channels, f"{name}.conv")(x))

    for layer in range(depth):
        inputs = dict(pyramid)
        for level in reversed(levels[:-1]):
            pyramid[level] = node([inputs[level]], pyramid[level + 1], f"bifpn/{layer}.down{level}")
        for level in levels[1:]:
            own = [inputs[level]] if level == levels[-1] else [inputs[level], pyramid[level]]
            pyramid[level] = node(own, pyramid[level - 1], f"bifpn/{layer}.up{level}")
    return pyramid


def _projected(x: tf.Tensor, channels: int, name: str) -> tf.Tensor:
    if x.shape[-1] == channels:
        return x
    return batch_norm(f"{name}.bn")(keras.layers.Conv2D(channels, 1, name=f"{name}.conv")(x))


def _halved(x: tf.Tensor, name: str) -> tf.Tensor:
    return keras.layers.MaxPool2D(3, 2, padding="same", name=f"{name}.halve")(x)


@cache
def fast_fusion() -> type:
    """The layer that adds maps with learnt weights, which are not negative and sum to about 1."""

    class FastFusion(keras.layers.Layer):  # type: ignore[misc]
        def build(self, shapes: Sequence[tf.TensorShape]) -> None:
            self.shares = self.add_weight("shares", [len(shapes)], initializer="ones")

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def call(self, maps: Sequence[tf.Tensor], **_: object) -> tf.Tensor:
            shares = tf.nn.relu(self.shares)
            shares = tf.unstack(shares / (tf.reduce_sum(shares) + 1e-4))
            first, *rest = (share * x for share, x in zip(shares, maps, strict=True))
            return sum(rest, first)

    return FastFusion
