"""Loads timm's weights from the Hugging Face hub or a local file, and converts them for Keras."""

import hashlib
import logging
import re
import warnings
from pathlib import Path
from typing import Annotated

import numpy as np

from muster import ConfigError
from muster.bounds import Check

_BATCH_NORM_NAMES = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}


def _resolve_source(source: str) -> str:
    if source == "imagenet":
        return source
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        path /= "model.safetensors"
    if path.is_file():
        return str(path)
    looks_like_a_file = re.search(r"\.(safetensors|pth?|bin|h5|ckpt|npz)$", source)
    if looks_like_a_file or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise ValueError(
            f"there is no file {path}. Give a .safetensors file, or a name on the Hugging Face hub "
            "such as timm/resnet18.a1_in1k."
        )
    return source


Source = Annotated[str, Check(_resolve_source, external=True)]
"""A setting that names weights: a safetensors file, or a repository on the hub."""


def timm_weights(source: str) -> dict[str, np.ndarray]:
    """Returns the arrays by Muster's variable names. ImageNet's head is named `classifier`."""
    import safetensors.numpy

    try:
        path = source if Path(source).is_absolute() else _download(source)
        arrays = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise ConfigError(
            f"model.pretrained={source}: cannot read this as a safetensors file: {error}"
        ) from None
    converted = {}
    for key, array in arrays.items():
        layer, _, part = key.rpartition(".")
        if part == "num_batches_tracked":
            continue
        if f"{layer}.running_mean" in arrays:
            part = _BATCH_NORM_NAMES.get(part, part)
        elif part == "weight" and array.ndim >= 2:  # out, in, height, width
            part, array = "kernel", array.transpose(*range(2, array.ndim), 1, 0)
        name = "classifier" if layer == "fc" else f"backbone/{layer}"
        converted[f"{name}/{part}"] = array.astype(np.float32)
    return converted


def describe_origin(source: str) -> dict[str, str]:
    """Returns the file's hash or the hub's revision of weights that have been loaded."""
    import huggingface_hub

    if Path(source).is_absolute():
        with open(source, "rb") as file:
            return {"source": source, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
    cached = "/" in source and huggingface_hub.try_to_load_from_cache(source, "model.safetensors")
    revision = {"revision": Path(cached).parent.name} if isinstance(cached, str) else {}
    return {"source": source, **revision}


def _download(repository: str) -> str:
    import huggingface_hub

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    cached = huggingface_hub.try_to_load_from_cache(repository, "model.safetensors")
    if isinstance(cached, str):
        return cached
    logging.getLogger("muster").info("Downloading %s from the Hugging Face hub.", repository)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return huggingface_hub.hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # The hub client's error classes vary with its version.
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"model.pretrained={repository}: cannot download model.safetensors: {reason}\n"
            "  Without a network, give the path of that file. To train from scratch, use null."
        ) from None
