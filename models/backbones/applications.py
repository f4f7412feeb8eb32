"""The networks of `keras.applications` as backbones, named like `keras_mobilenetv2`."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from muster import ConfigError, keras, register, tf
from muster.models.backbones.resnet import Pyramid
from muster.models.blocks import IMAGENET_MEAN, IMAGENET_STD, lambda_layer

# Spelled out, since listing the backbones must not load TensorFlow. A test compares it with Keras.
_REGNETS = ("002", "004", "006", "008", "016", "032", "040", "064", "080", "120", "160", "320")
_FAMILIES = {
    "ConvNeXt": ("Tiny", "Small", "Base", "Large", "XLarge"),
    "DenseNet": ("121", "169", "201"),
    "EfficientNet": tuple(f"B{size}" for size in range(8)),
    "EfficientNetV2": ("B0", "B1", "B2", "B3", "S", "M", "L"),
    "Inception": ("V3", "ResNetV2"),
    "MobileNet": ("", "V2", "V3Small", "V3Large"),
    "NASNet": ("Mobile", "Large"),
    "RegNetX": _REGNETS,
    "RegNetY": _REGNETS,
    "ResNet": ("50", "101", "152", "50V2", "101V2", "152V2"),
    "ResNetRS": ("50", "101", "152", "200", "270", "350", "420"),
    "VGG": ("16", "19"),
    "Xception": ("",),
}
BY_NAME = {f"keras_{f}{size}".lower(): f + size for f, sizes in _FAMILIES.items() for size in sizes}
# EfficientDet's backbones: features come from the blocks' outputs, without the final convolution.
_TRUNKS = {f"efficientnet_b{size}": f"EfficientNetB{size}" for size in range(8)}
BY_NAME |= _TRUNKS
# Each application's variables in Keras's order, by the layer that preprocesses its input.
_VARIABLES: WeakKeyDictionary[keras.layers.Layer, list[tf.Variable]] = WeakKeyDictionary()


def load_weights(name: str, source: str, model: keras.Model) -> dict[str, np.ndarray]:
    """Returns pretrained weights from Keras's download or an .h5 file, by variable name."""
    if source != "imagenet" and not source.endswith(".h5"):
        raise ConfigError(f"model.pretrained={source}: {name} takes `imagenet` or an .h5 file.")
    shape = model.get_layer("backbone/pixels").input_shape[1:]
    try:
        loaded = getattr(keras.applications, BY_NAME[name])(
            include_top=False, weights=source, input_shape=(shape[0], shape[1], 3)
        )
    except Exception as error:  # Keras raises a bare Exception when a download fails.
        raise ConfigError(f"model.pretrained={source}: Keras cannot load this: {error}") from None
    # Some applications number their layers by a global counter, so match the weights by order.
    pairs = zip(_VARIABLES[model.get_layer("backbone/pixels")], loaded.get_weights(), strict=True)
    used = set(map(id, model.weights))
    return {v.name.rpartition(":")[0]: value for v, value in pairs if id(v) in used}


def _register_application(name: str) -> None:
    class_name, trunk = BY_NAME[name], name in _TRUNKS

    def build(images: tf.Tensor) -> Pyramid:
        application = getattr(keras.applications, class_name)
        preprocess = importlib.import_module(application.__module__).preprocess_input

        def restandardise(standardised: tf.Tensor) -> tf.Tensor:
            return preprocess(standardised * IMAGENET_STD + IMAGENET_MEAN)

        preprocessing = lambda_layer(restandardise, name="backbone/pixels", dtype="float32")
        network = build_application(class_name, preprocessing(images), "backbone")
        _VARIABLES[preprocessing] = network.weights
        if not trunk:
            return _pyramid(network, images.shape[1])
        block_ends = (x.output for x in network.layers if x.name.endswith(("_add", "_project_bn")))
        return {round(math.log2(images.shape[1] / x.shape[1])): x for x in block_ends}

    build.__name__ = build.__qualname__ = class_name
    extent = " up to its last block" if trunk else ""
    build.__doc__ = f"{class_name}{extent}, from keras.applications."
    register.backbone(name=name, load_weights=partial(load_weights, name))(build)


def build_application(
    class_name: str, images: tf.Tensor, scope: str, **options: Any
) -> keras.Model:
    """Builds a network without its head. Freezing and weight sharing match the `scope`."""

    def create_in_scope(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        with tf.name_scope(f"{scope}/{tf.get_current_name_scope()}/"):
            return create(**arguments)

    # ConvNeXt would skip the layers before `images`, and read the whole model's input.
    inputs = keras.Input(images.shape[1:]) if class_name.startswith("ConvNeXt") else images
    try:
        with tf.variable_creator_scope(create_in_scope):
            network = getattr(keras.applications, class_name)(
                include_top=False,
                weights=None,
                input_tensor=inputs,
                input_shape=(*images.shape[1:3], 3),
                **options,
            )
    except ValueError as error:
        raise ConfigError(f"model.backbone: {class_name} refuses this input: {error}") from None
    return network if inputs is images else _apply_layers(network, images)


def _apply_layers(network: keras.Model, images: tf.Tensor) -> keras.Model:
    """Calls the layers one by one, so that the model around them can freeze or tap any of them."""
    tensors = {id(network.input): images}
    for layer in network.layers[1:]:
        node = layer.inbound_nodes[-1]
        call = (node.call_args, node.call_kwargs)
        arguments, options = tf.nest.map_structure(lambda x: tensors.get(id(x), x), call)
        tensors[id(node.outputs)] = layer(*arguments, **options)
    return keras.Model(keras.utils.get_source_inputs(images), tensors[id(network.output)])


def _pyramid(network: keras.Model, height: int) -> Pyramid:
    """Returns the last feature map at each stride, ignoring 1x1 squeeze-and-excitation gates."""
    pyramid, top = {}, round(math.log2(height / network.output.shape[1]))
    skipped = keras.layers.ZeroPadding2D | keras.layers.Cropping2D
    for layer in network.layers:
        output = layer.get_output_at(-1)
        if not (isinstance(layer, skipped) or isinstance(output, list)) and output.shape.rank == 4:
            level = round(math.log2(height / output.shape[1]))
            if 0 < level < top and output.shape[1] > 1:
                pyramid[level] = output
    return pyramid | {top: network.output}


for _name in BY_NAME:
    _register_application(_name)
