"""ConvNeXt, EfficientNet and MobileNetV3 of `keras.applications`, adapted to timm's weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from muster import ConfigError, Features, keras, register, tf
from muster.models.backbones.applications import build_application
from muster.models.blocks import lambda_layer
from muster.models.pretrained.conversion import Arrays, Rule, rename, timm_weights

_SCOPE = "backbone/timm"  # The same layers compute otherwise in Keras's own conventions.
_MOBILENET_BLOCKS = [f"{s}.{b}" for s, n in enumerate((1, 2, 3, 4, 2, 3)) for b in range(n)]

# From Keras's names to timm's. The blocks of the first stage have no expansion.
_MOBILE_BLOCK: Sequence[Rule] = (
    (r"^(blocks\.0\.\d+)\.bn(\d)", lambda x: f"{x[1]}.bn{int(x[2]) - 1}"),
    (r"^(blocks\.0\.\d+)\.conv_pwl", r"\1.conv_pw"),
    (r"depthwise_kernel$", "kernel"),
)
_EFFICIENTNET: Sequence[Rule] = (
    (r"^block(\d)(\w)_", lambda x: f"blocks.{int(x[1]) - 1}.{ord(x[2]) - ord('a')}."),
    *((r"\.bn/", ".bn2/"), (r"\.expand_bn", ".bn1"), ("project_bn", "bn3")),
    *(("expand_conv", "conv_pw"), ("dwconv", "conv_dw"), ("project_conv", "conv_pwl")),
    (r"se_(reduce|expand)", r"se.conv_\1"),
    *(("stem_conv", "conv_stem"), ("stem_bn", "bn1"), ("top_conv", "conv_head"), ("top_bn", "bn2")),
    *_MOBILE_BLOCK,
)
_MOBILENET: Sequence[Rule] = (
    (r"^expanded_conv_?(\d*)/", lambda x: f"blocks.{_MOBILENET_BLOCKS[int(x[1] or 0)]}."),
    *(("expand/BatchNorm", "bn1"), ("depthwise/BatchNorm", "bn2"), ("project/BatchNorm", "bn3")),
    *((r"\.expand/", ".conv_pw/"), (r"\.depthwise/", ".conv_dw/"), (r"\.project/", ".conv_pwl/")),
    *(("squeeze_excite/Conv_1", "se.conv_expand"), ("squeeze_excite/Conv", "se.conv_reduce")),
    *(("^Conv/BatchNorm", "bn1"), ("^Conv/", "conv_stem/")),
    *(("^Conv_1/BatchNorm", "blocks.6.0.bn1"), ("^Conv_1", "blocks.6.0.conv")),
    *_MOBILE_BLOCK,
)
_CONVNEXT: Sequence[Rule] = (
    (r"^(.*/)?convnext_[a-z]+_", ""),
    *(("^stem_conv", "stem.0"), ("^stem_layernorm", "stem.1")),
    (r"^downsampling_layernorm_(\d)", lambda x: f"stages.{int(x[1]) + 1}.downsample.0"),
    (r"^downsampling_conv_(\d)", lambda x: f"stages.{int(x[1]) + 1}.downsample.1"),
    (r"^stage_(\d)_block_(\d+)_", r"stages.\1.blocks.\2."),
    *(("depthwise_conv", "conv_dw"), ("layernorm", "norm"), (r"pointwise_conv_(\d)", r"mlp.fc\1")),
    (r"\.layer_scale/", "/"),
)


def load_weights(rules: Sequence[Rule], source: str, model: keras.Model) -> Arrays:
    """Returns timm's weights by the names of the model's variables."""
    if source == "imagenet" or source.endswith(".h5") or "/tf_" in source:
        raise ConfigError(
            f"model.pretrained={source}: these weights are for TensorFlow's padding, and this "
            "backbone has PyTorch's. See the keras_* backbones."
        )
    arrays = timm_weights(source)
    for variable in model.weights:
        name = variable.name.rpartition(":")[0]
        own = name.removeprefix(f"{_SCOPE}/")
        published = name if own == name else f"backbone/{rename(own, rules)}"
        if name.startswith("backbone/") and published in arrays:
            array = arrays.pop(published)
            sides = [[side for side in x.shape if side > 1] for x in (array, variable)]
            arrays[name] = array.reshape(variable.shape) if sides[0] == sides[1] else array
    return arrays


def _register(name: str, rules: Sequence[Rule], summary: str, build: Callable[..., Any]) -> None:
    def backbone(images: tf.Tensor) -> Features:
        features: Features = build(images)
        return features

    backbone.__doc__ = f"{summary}, for timm's weights."
    register.backbone(name=name, load_weights=partial(load_weights, rules))(backbone)


def _efficientnet(size: int, images: tf.Tensor) -> Features:
    # The application divides by 255. Its own normalisation does nothing until it has weights.
    scaled = keras.layers.Rescaling(255.0, name="backbone/unscale", dtype="float32")(images)
    network = build_application(f"EfficientNetB{size}", scaled, _SCOPE)
    _adopt_pytorch_conventions(network)
    ends = [x.output for x in network.layers if x.name.endswith(("_add", "_project_bn"))]
    return Features(_by_stride(ends, 2), _pool(network.output))


def _mobilenet(images: tf.Tensor) -> Features:
    network = build_application("MobileNetV3Large", images, _SCOPE, include_preprocessing=False)
    _adopt_pytorch_conventions(network)
    ends = [x.output for x in network.layers if x.name.endswith(("/Add", "project/BatchNorm"))]
    x = keras.layers.Dense(1280, name="backbone/conv_head")(_pool(network.output))
    pooled = lambda_layer(lambda x: x * tf.nn.relu6(x + 3) / 6, name="backbone/act2")(x)
    return Features(_by_stride([*ends, network.output], 2), pooled)


def _convnext(size: str, images: tf.Tensor) -> Features:
    network = build_application(f"ConvNeXt{size}", images, _SCOPE, include_preprocessing=False)
    for layer in network.layers:
        if layer.name.endswith("_depthwise_conv"):
            # Keras has a grouped convolution, which needs XLA on a CPU.
            layer.groups, layer.convolution_op = 1, _convolve_depthwise
    ends = [x.get_input_at(-1) for x in network.layers if "_downsampling_block_" in x.name]
    ends.append(network.layers[-1].get_input_at(-1))  # timm normalises after the pooling.
    norm = keras.layers.LayerNormalization(epsilon=1e-6, name="backbone/head.norm")
    return Features({4 << stage: x for stage, x in enumerate(ends)}, norm(_pool(ends[-1])))


def _adopt_pytorch_conventions(network: keras.Model) -> None:
    """Pads both sides alike before a stride, and gives batch norm PyTorch's constants."""
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.epsilon, layer.momentum = 1e-5, 0.9
        elif isinstance(layer, keras.layers.ZeroPadding2D):
            layer.padding = tuple((after, after) for _, after in layer.padding)
        elif layer.name == "Conv":  # MobileNet's first has no layer for its padding.
            padding = [[0, 0], [1, 1], [1, 1], [0, 0]]
            layer.convolution_op = lambda x, kernel, sides=padding: tf.nn.conv2d(
                tf.pad(x, sides), kernel, 2, "VALID"
            )


def _convolve_depthwise(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return tf.nn.depthwise_conv2d(inputs, tf.transpose(kernel, [0, 1, 3, 2]), [1] * 4, "SAME")


def _by_stride(maps: Sequence[tf.Tensor], first: int) -> dict[int, tf.Tensor]:
    """Returns the last map of each size."""
    by_size = {tuple(x.shape[1:3]): x for x in maps}
    return {first << level: x for level, x in enumerate(by_size.values())}


def _pool(x: tf.Tensor) -> tf.Tensor:
    return keras.layers.GlobalAveragePooling2D(name="backbone/pool")(x)


_register("mobilenetv3_large", _MOBILENET, "MobileNetV3-Large", _mobilenet)
for _number in range(8):
    _build = partial(_efficientnet, _number)
    _register(f"timm_efficientnet_b{_number}", _EFFICIENTNET, f"EfficientNet-B{_number}", _build)
for _size in ("Tiny", "Small", "Base", "Large", "XLarge"):
    _register(
        f"convnext_{_size}".lower(), _CONVNEXT, f"ConvNeXt-{_size}", partial(_convnext, _size)
    )
