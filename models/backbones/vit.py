"""The Vision Transformer, with timm's names. It takes the weights of ViT, DeiT and DINOv2."""

from __future__ import annotations

from typing import Literal

from muster import ConfigError, Features, keras, register, tf
from muster.bounds import Positive, PositiveInt
from muster.models.attention import attend, bicubic_matrix, learned
from muster.models.blocks import lambda_layer, resize_features


@register.backbone
def vit(
    images: tf.Tensor,
    /,
    *,
    width: PositiveInt = 384,
    depth: PositiveInt = 12,
    heads: PositiveInt = 6,
    patch: PositiveInt = 16,
    grid: PositiveInt = 14,
    layer_scale: bool = False,
    epsilon: Positive = 1e-6,
    pool: Literal["token", "token_and_mean"] = "token",
) -> Features:
    """A Vision Transformer (ViT) of any size. Images are resized to a whole number of patches.

    Args:
        width: The number of channels in each token.
        depth: The number of blocks.
        heads: The number of attention heads.
        patch: The side of a patch, in pixels.
        grid: The side of the position embeddings, in patches. They are resized to each input.
        layer_scale: Whether each residual branch has a learned scale, as in DINOv2.
        epsilon: That of the layer normalisation.
        pool: What a classifier gets: the class token, or also the mean of the patches.
    """
    if width % heads:
        raise ConfigError(f"model.backbone.heads={heads}: this must divide the width, {width}.")
    rows, columns = (max(round(side / patch), 1) for side in images.shape[1:3])

    def embed(patches: tf.Tensor, cls_token: tf.Tensor, pos_embed: tf.Tensor) -> tf.Tensor:
        positions = tf.reshape(pos_embed[0, 1:], [grid, grid, width])
        for equation, count in (("ty,yxc->txc", rows), ("tx,yxc->ytc", columns)):
            if count != grid:
                matrix = tf.constant(bicubic_matrix(grid, count), positions.dtype)
                positions = tf.einsum(equation, matrix, positions)
        tokens = tf.reshape(patches + positions, [-1, rows * columns, width])
        return tf.concat([tf.zeros_like(tokens[:, :1]) + cls_token + pos_embed[:, :1], tokens], 1)

    def norm(x: tf.Tensor, name: str) -> tf.Tensor:
        return keras.layers.LayerNormalization(epsilon=epsilon, name=name)(x)

    def dense(x: tf.Tensor, units: int, name: str) -> tf.Tensor:
        return keras.layers.Dense(units, kernel_initializer=_initializer(), name=name)(x)

    def add(x: tf.Tensor, branch: tf.Tensor, name: str) -> tf.Tensor:
        if layer_scale:
            branch = learned(lambda x, gamma: x * gamma, name, "ones", gamma=[width])(branch)
        return keras.layers.Add(name=f"{name}.add")([x, branch])

    def to_vector(tokens: tf.Tensor) -> tf.Tensor:
        if pool == "token":
            return tokens[:, 0]
        return tf.concat([tokens[:, 0], tf.reduce_mean(tokens[:, 1:], axis=1)], axis=1)

    def to_map(tokens: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tokens[:, 1:], [-1, rows, columns, width])

    x = resize_features(images, [rows * patch, columns * patch], "backbone/fit")
    x = keras.layers.Conv2D(width, patch, patch, name="backbone/patch_embed.proj")(x)
    shapes = {"cls_token": [1, 1, width], "pos_embed": [1, 1 + grid * grid, width]}
    blocks = [x := learned(embed, "backbone/embed", _initializer(), **shapes)(x)]
    for name in (f"backbone/blocks.{index}" for index in range(depth)):
        y = dense(norm(x, f"{name}.norm1"), 3 * width, f"{name}.attn.qkv")
        y = lambda_layer(lambda qkv: tf.split(qkv, 3, axis=-1), name=f"{name}.attn.split")(y)
        y = dense(attend(y, heads, f"{name}.attn"), width, f"{name}.attn.proj")
        x = add(x, y, f"{name}.ls1")
        y = dense(norm(x, f"{name}.norm2"), 4 * width, f"{name}.mlp.fc1")
        y = keras.layers.Activation("gelu", name=f"{name}.mlp.act")(y)
        blocks.append(x := add(x, dense(y, width, f"{name}.mlp.fc2"), f"{name}.ls2"))
    x = norm(x, "backbone/norm")
    pooled = lambda_layer(to_vector, name="backbone/pool")(x)
    return Features({patch: lambda_layer(to_map, name="backbone/map")(x)}, pooled, blocks)


@register.backbone(mean=127.5, std=127.5)
def vit_small(images: tf.Tensor) -> Features:
    """ViT-S/16, for inputs from -1 to 1."""
    return vit(images)


@register.backbone
def dinov2_small(images: tf.Tensor) -> Features:
    """DINOv2's ViT-S/14."""
    return vit(images, patch=14, grid=37, layer_scale=True, pool="token_and_mean")


def _initializer() -> keras.initializers.Initializer:
    return keras.initializers.TruncatedNormal(stddev=0.02)
