"""Any network on the Hugging Face hub that KerasHub converts, as a backbone."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from muster import ConfigError, Features, from_keras3, keras, register, tf
from muster.models.attention import bicubic_matrix
from muster.models.blocks import lambda_layer
from muster.models.pretrained import Source, hub

_FEATURES = "backbone/first_output"
# Each network, and the rows and columns of its last map, by the layer named `_FEATURES`.
_NETWORKS: WeakKeyDictionary[keras.layers.Layer, tuple[Any, list[int]]] = WeakKeyDictionary()


def load_weights(source: str, model: keras.Model) -> dict[str, np.ndarray]:
    """Returns the weights that KerasHub's converter has set, with position embeddings resized."""

    def create_unset(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        value = options["initial_value"]
        value = tf.convert_to_tensor(value() if callable(value) else value)
        return create(
            **options | {"initial_value": value * np.nan if value.dtype.is_floating else value}
        )

    hub.find_file(source)
    with tf.variable_creator_scope(create_unset):
        loaded = _open(source, load_weights=True)
    network, grid = _NETWORKS[model.get_layer(_FEATURES)]
    arrays = {}
    for variable, value in zip(network.weights, loaded.get_weights(), strict=False):
        if not np.isnan(value).any():
            is_resized = "position" in variable.path and value.shape != tuple(variable.shape)
            name = variable.value.name.rpartition(":")[0]
            arrays[name] = _resize_positions(value, variable.shape, grid) if is_resized else value
    return arrays


@register.backbone(load_weights=load_weights)
def keras_hub(images: tf.Tensor, /, *, source: Source) -> Features:
    """A network that KerasHub builds from a hub config. `model.pretrained=hf://...` chooses it.

    Args:
        source: The repository, or a folder with its files.
    """
    network = _open(source, load_weights=False, image_shape=(*images.shape[1:3], 3))
    import keras as keras3

    stages = [x for x in getattr(network, "pyramid_outputs", {}).values() if len(x.shape) == 4]
    trunk = keras3.Model(network.inputs[0], [*stages, *network.outputs[:1]])
    *maps, last = tf.nest.flatten(from_keras3(trunk, "backbone")(images))
    marker, pooled = keras.layers.Activation("linear", name=_FEATURES), None
    if (last := marker(last)).shape.rank == 3:
        last, pooled = _unflatten(last, images, getattr(network, "patch_size", 32))
    _NETWORKS[marker] = network, list(last.shape[1:3])
    return Features({round(images.shape[1] / x.shape[1]): x for x in (*maps, last)}, pooled)


def _open(source: str, **options: Any) -> Any:
    try:
        from keras_hub.models import Backbone
    except ImportError:
        raise ConfigError(f"{source} needs KerasHub: pip install 'tf-muster[hub]'") from None
    folder = hub.find_file(source, "config.json").parent
    try:
        return Backbone.from_preset(str(folder), **options)
    except Exception as error:  # Each converter fails in its own way.
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"KerasHub cannot make an image backbone of {source}: {reason}") from None


def _unflatten(tokens: tf.Tensor, images: tf.Tensor, patch: Any) -> tuple[tf.Tensor, Any]:
    """Returns the patches as a map, and the class token if there is one."""
    grids = ([side // stride for side in images.shape[1:3]] for stride in (np.max(patch), 32))
    grid = next(grid for grid in grids if math.prod(grid) <= tokens.shape[1])
    extra, shape = tokens.shape[1] - math.prod(grid), [-1, *grid, tokens.shape[2]]
    as_map = lambda_layer(lambda x: tf.reshape(x[:, extra:], shape), name="backbone/map")(tokens)
    return as_map, lambda_layer(lambda x: x[:, 0], name="backbone/pool")(tokens) if extra else None


def _resize_positions(values: np.ndarray, shape: Any, grid: list[int]) -> np.ndarray:
    rows, extra = values.reshape(-1, shape[-1]), shape[-2] - math.prod(grid)
    side = math.isqrt(len(rows) - extra)
    matrices = (bicubic_matrix(side, count) for count in grid)
    square = rows[extra:].reshape(side, side, -1)
    resized = np.einsum("ay,bx,yxc->abc", *matrices, square, optimize=True)
    return np.concatenate([rows[:extra], resized.reshape(-1, shape[-1])]).reshape(shape)
