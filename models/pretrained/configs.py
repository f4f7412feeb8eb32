"""Turns a hub model's config into the settings that its weights need."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from muster import ConfigError
from muster.models.pretrained import hub

Settings = dict[str, Any]

_TIMM_BACKBONES = {
    r"(resnet(18|34|50|101|152))": r"\1",
    r"(efficientnet_b[0-7])": r"timm_\1",
    r"(mobilenetv3_large)_100": r"\1",
    r"(convnext_(tiny|small|base|large|xlarge))": r"\1",
}
_TIMM_VIT = re.compile(r"(?:vit|deit)_(tiny|small|base|large)_patch(\d+)_(\d+)")
_VIT_SIZES = {"tiny": (192, 12), "small": (384, 12), "base": (768, 12), "large": (1024, 24)}
_RESNETS = {
    ("basic", 2, 2, 2, 2): "resnet18",
    ("basic", 3, 4, 6, 3): "resnet34",
    ("bottleneck", 3, 4, 6, 3): "resnet50",
    ("bottleneck", 3, 4, 23, 3): "resnet101",
    ("bottleneck", 3, 8, 36, 3): "resnet152",
}
_TEXT_ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta")
_PILLOW_BICUBIC = 3


def describe_network(source: str) -> Settings:
    """Returns `model.*` settings. A network that Muster does not have is left to KerasHub."""
    config = hub.read_config(source)
    if "architecture" in config:
        backbone, scaling = _find_timm_backbone(config), config.get("pretrained_cfg", config)
    else:
        backbone = _find_transformers_backbone(config)
        processor = hub.read_config(source, "preprocessor_config.json")
        scaling = {name: processor.get(f"image_{name}") for name in ("mean", "std")}
    settings: Settings = {"model.backbone": backbone or {"name": "keras_hub", "source": source}}
    for name in ("mean", "std"):
        if scaling.get(name):
            settings[f"model.pixel_{name}"] = [round(255 * x, 6) for x in scaling[name]]
    return settings


def describe_evaluation(source: str) -> Settings:
    """Returns the size, the crop and the interpolation that a classifier was evaluated with."""
    config = hub.read_config(source)
    if "architecture" in config:
        published = config.get("pretrained_cfg", config)
        size, crop = published["input_size"][1:], published.get("crop_pct", 0.875)
        is_bicubic = published.get("interpolation") == "bicubic"
    else:
        published = hub.read_config(source, "preprocessor_config.json")
        size, crop = _read_size(published.get("size", 224)), published.get("crop_pct", 1.0)
        if published.get("do_center_crop"):
            resized, size = size, _read_size(published["crop_size"])
            crop = size[0] / resized[0]
        is_bicubic = published.get("resample") == _PILLOW_BICUBIC
    return {
        "data.image_size": size[0] if size[0] == size[1] else size,
        "task.eval_crop": min(crop, 1.0),
        "task.eval_interpolation": "bicubic" if is_bicubic else "bilinear",
    }


def describe_text_encoder(source: str) -> Settings:
    """Returns the `model.*` settings of a BERT-style network. Weights alone have none."""
    if not (config := hub.read_config(source)):
        return {}
    kind, activation = config.get("model_type"), config.get("hidden_act", config.get("activation"))
    is_absolute = config.get("position_embedding_type", "absolute") == "absolute"
    if kind not in _TEXT_ENCODERS or activation != "gelu" or not is_absolute:
        raise ConfigError(
            f"model.pretrained={source} is a {kind} with {activation}. Muster has these, with gelu "
            f"and absolute positions: {', '.join(_TEXT_ENCODERS)}."
        )
    is_classifier = "SequenceClassification" in str(config.get("architectures"))
    settings = {
        "width": config.get("hidden_size") or config["dim"],
        "depth": config.get("num_hidden_layers") or config["n_layers"],
        "heads": config.get("num_attention_heads") or config["n_heads"],
        "hidden_units": config.get("intermediate_size") or config["hidden_dim"],
        "vocabulary_size": config["vocab_size"],
        "positions": config["max_position_embeddings"],
        "first_position": config["pad_token_id"] + 1 if "roberta" in kind else 0,
        "token_types": config.get("type_vocab_size", 0),
        "epsilon": config.get("layer_norm_eps", 1e-12),
        "pool": ("relu" if kind == "distilbert" else "tanh") if is_classifier else "mean",
        "backbone_lr_scale": 0.03,
    }
    return {f"model.{name}": value for name, value in settings.items()}


def _read_size(size: int | Mapping[str, int]) -> list[int]:
    if isinstance(size, int):
        return [size, size]
    return [size.get("shortest_edge") or size[side] for side in ("height", "width")]


def _find_timm_backbone(config: Mapping[str, Any]) -> str | Settings | None:
    if config.get("model_args"):  # It is a variant of the architecture that it names.
        return None
    for pattern, name in _TIMM_BACKBONES.items():
        if match := re.fullmatch(pattern, config["architecture"]):
            return match.expand(name)
    match = _TIMM_VIT.fullmatch(config["architecture"])
    if not match or config.get("global_pool", "token") != "token":
        return None
    (width, depth), patch = _VIT_SIZES[match[1]], int(match[2])
    sizes = {"width": width, "depth": depth, "heads": width // 64}
    return {"name": "vit", **sizes, "patch": patch, "grid": int(match[3]) // patch}


def _find_transformers_backbone(config: Mapping[str, Any]) -> str | Settings | None:
    kind, activation = config.get("model_type"), config.get("hidden_act")
    if kind == "detr" and not config.get("dilation"):
        return str(config.get("backbone") or "resnet50")
    if kind == "resnet" and activation == "relu":
        is_other = config.get("downsample_in_first_stage") or config.get("downsample_in_bottleneck")
        return None if is_other else _RESNETS.get((config["layer_type"], *config["depths"]))
    if kind not in ("vit", "dinov2") or activation != "gelu":
        return None
    return {
        "name": "vit",
        "width": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "patch": config["patch_size"],
        "grid": config["image_size"] // config["patch_size"],
        "layer_scale": kind == "dinov2",
        "epsilon": config["layer_norm_eps"],
        "pool": "token_and_mean" if kind == "dinov2" else "token",
    }
