"""Converts timm's and transformers' weights to Keras's layout, under timm's names."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from muster import ConfigError, DataSpec, truncate_list
from muster.models.pretrained import hub

Arrays = dict[str, np.ndarray]
Rule = tuple[str, str | Callable[[re.Match[str]], str]]

_NORM_PARTS = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}
_RESNET: Sequence[Rule] = (
    (r"^(resnet\.)?embedder\.embedder\.", "layer.0."),
    (r"^(?:resnet\.)?encoder\.stages\.(\d)\.layers", lambda x: f"layer{int(x[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda x: f"conv{int(x[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda x: f"bn{int(x[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
)
_VIT: Sequence[Rule] = (  # and DINOv2
    (r"^(vit|dinov2)\.", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^(embeddings\.position_embeddings|pos_embed)$", "embed.pos_embed"),
    (r"^(embeddings\.)?cls_token$", "embed.cls_token"),
    (r"^encoder\.layer\.", "blocks."),
    (r"attention\.attention\.", "attn."),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm\.", "norm."),
)
_DETR: Sequence[Rule] = (
    (r"^model\.backbone\.(conv_encoder\.)?model\.", ""),
    (r"^model\.query_position_embeddings\.weight", "transformer/queries.embedding"),
    (r"^model\.(?=encoder|decoder|input_projection)", "transformer/"),
    (r"\.o_proj\.", ".out_proj."),
    (r"^(transformer/.*)\.mlp\.", r"\1."),
    (r"^bbox_predictor\.layers\.", "box_head/dense"),
    (r"^class_labels_classifier", "class_head/output"),
)
_HEAD = ("classifier/kernel", "classifier/bias")
_HEADS = ("fc", "head", "head.fc", "classifier", "classifier.1")
_UNUSED = re.compile(r"num_batches_tracked$|^embeddings\.mask_token$|^pooler\.")


def timm_weights(source: str, rules: Sequence[Rule] = (*_RESNET, *_VIT, *_DETR)) -> Arrays:
    """Returns the arrays by Muster's variable names. A classifier's head is named `classifier`."""
    import safetensors.numpy

    try:
        stored = safetensors.numpy.load_file(hub.find_file(source))
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise ConfigError(
            f"model.pretrained={source}: cannot read this as a safetensors file: {error}"
        ) from None
    arrays = _fuse_qkv({rename(key, rules): x for key, x in stored.items()})
    converted = {}
    for key, array in arrays.items():
        if _UNUSED.search(key):
            continue
        layer, _, part = key.rpartition(".")
        if f"{layer}.running_mean" in arrays or np.ndim(arrays.get(f"{layer}.weight", 0)) == 1:
            part = _NORM_PARTS.get(part, part)
        elif part == "weight" and array.ndim >= 2:  # out, in, height, width
            part, array = "kernel", array.transpose(*range(2, array.ndim), 1, 0)
        name = "classifier" if layer in _HEADS else layer if "/" in layer else f"backbone/{layer}"
        converted[f"{name}/{part}"] = array.astype(np.float32)
    return converted


def rename(name: str, rules: Sequence[Rule]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def match_classes(classes: Sequence[str], published: Sequence[str]) -> dict[int, int]:
    """Returns the published output of each class that has one, whatever its case or synonyms."""

    def normalise(name: str) -> str:
        return name.strip().lower().replace("_", " ")

    rows: dict[str, int] = {}
    for whole in (True, False):
        for row, name in enumerate(published):
            for synonym in [name] if whole else name.split(","):
                rows.setdefault(normalise(synonym), row)
    return {i: rows[normalise(x)] for i, x in enumerate(classes) if normalise(x) in rows}


def fit_classifier(arrays: Arrays, spec: DataSpec, source: str) -> Arrays:
    """Keeps a published head if it has all of the classes: by name, or numbered in its order."""
    if not all(name in arrays for name in _HEAD):
        return arrays
    head, classes = {name: arrays.pop(name) for name in _HEAD}, spec.classes
    published = hub.read_class_names(source)
    rows = match_classes(classes, published)
    outputs = len(head["classifier/bias"])
    if len(rows) == len(classes) and len(published) == outputs and list(classes) != published:
        return arrays | {name: x[..., list(rows.values())] for name, x in head.items()}
    # timm's heads have no names. Those for ImageNet are in the order of its ids.
    are_ids = spec.class_ids or all(re.match(r"n\d{8}|\d+$", name) for name in classes)
    is_in_order = list(classes) == published or are_ids or not (published or outputs == 1000)
    return arrays | head if is_in_order and outputs == len(classes) else arrays


def check_complete(
    shapes: Mapping[str, Sequence[int]], arrays: Mapping[str, np.ndarray], source: str, owner: str
) -> None:
    """Raises ConfigError unless the arrays have a value of the right shape for every variable."""
    missing = [
        name if name not in arrays else f"{name} ({list(arrays[name].shape)}, not {list(shape)})"
        for name, shape in shapes.items()
        if name not in arrays or arrays[name].shape != tuple(shape)
    ]
    if missing:
        raise ConfigError(
            f"model.pretrained={source} lacks {len(missing)} of the {len(shapes)} variables of "
            f"{owner}: {truncate_list(missing, 8)}.\n  They are another network's weights. With "
            "model.pretrained=hf://OWNER/NAME, the network follows their config."
        )


def _fuse_qkv(arrays: Arrays) -> Arrays:
    """transformers has a layer each for a ViT's queries, keys and values, and timm one for all."""
    for key in [key for key in arrays if ".attn.query." in key]:
        parts = [key.replace(".query.", f".{name}.") for name in ("query", "key", "value")]
        if all(part in arrays for part in parts):
            arrays[key.replace(".query.", ".qkv.")] = np.concatenate([arrays.pop(x) for x in parts])
    return arrays
