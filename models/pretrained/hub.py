"""Finds a published model's files, on the Hugging Face hub or on disk."""

from __future__ import annotations

import hashlib
import logging
import re
import warnings
from pathlib import Path
from typing import Annotated, Any

from muster import ConfigError
from muster.bounds import Check
from muster.data.io.documents import load_json

SCHEME, WEIGHTS_FILE = "hf://", "model.safetensors"

PINNED = {
    "FacebookAI/roberta-base": "e2da8e2f811d1448a5b465c236feacd80ffbac7b",
    "distilbert/distilbert-base-uncased": "12040accade4e8a0f71eabdb258fecc2e7e948be",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "timm/convnext_tiny.fb_in22k_ft_in1k": "bc48a87f119bae1b06418f5340bfa97ef75d4609",
    "timm/efficientnet_b0.ra_in1k": "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    "timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k": "7e2c55630205e1266030f18370f4c6ed1a514b52",
}
"""The revisions that were checked against PyTorch. `NAME@REVISION` asks for another."""

_NAME = re.compile(rf"(?:{SCHEME})?(\w[\w.-]*/[\w.-]+)(?:@([\w./-]+))?")


def resolve_source(source: str) -> str:
    """Returns a file's absolute path, or a name as it is. Raises ValueError for anything else."""
    if source == "imagenet":
        return source
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        path /= WEIGHTS_FILE
    if path.is_file():
        return str(path)
    looks_like_a_file = re.search(r"\.(safetensors|pth?|bin|h5|ckpt|npz)$", source)
    if looks_like_a_file or not _NAME.fullmatch(source):
        absent = "this is no hf://OWNER/NAME" if SCHEME in source else f"there is no file {path}"
        raise ValueError(
            f"{absent}. Give a .safetensors file, or a name on the Hugging Face hub such as "
            "timm/resnet18.a1_in1k."
        )
    return source


Source = Annotated[str, Check(resolve_source, external=True)]
"""A setting that names weights: a safetensors file, or a repository on the hub."""


def find_file(source: str, name: str = WEIGHTS_FILE) -> Path:
    """Returns one of the source's files, which it downloads if need be."""
    if Path(source).is_absolute():
        return Path(source) if name == WEIGHTS_FILE else Path(source).with_name(name)
    import huggingface_hub

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if cached := _find_cached(source, name):
        return cached
    repository, revision = _parse(source)
    if name == WEIGHTS_FILE:
        logging.getLogger("muster").info("Downloading %s from the Hugging Face hub.", repository)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # The hub client's error classes vary with its version.
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"model.pretrained={source}: cannot download {name}: {reason}\n"
            f"  Without a network, give the path of its {WEIGHTS_FILE}. To train from scratch, "
            "use null."
        ) from None


def read_config(source: str, name: str = "config.json") -> dict[str, Any]:
    """Returns a JSON file of the source. Weights on disk need not have it beside them."""
    path = find_file(source, name)
    return dict(load_json(path, dict)) if path.exists() else {}


def read_class_names(source: str) -> list[str]:
    """Returns the names of the published head's outputs, if its config has them."""
    config = read_config(source)
    by_id = sorted(config.get("id2label", {}).items(), key=lambda item: int(item[0]))
    return [str(name) for name in config.get("label_names") or (name for _, name in by_id)]


def describe_origin(source: str) -> dict[str, str]:
    """Returns the file's hash or the hub's revision of weights that have been loaded."""
    if Path(source).is_absolute():
        with open(source, "rb") as file:
            return {"source": source, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
    cached = _NAME.fullmatch(source) and _find_cached(source, WEIGHTS_FILE)
    return {"source": source, **({"revision": cached.parent.name} if cached else {})}


def _parse(source: str) -> tuple[str, str | None]:
    if not (match := _NAME.fullmatch(source)):
        raise ConfigError(f"model.pretrained={source}: expected a name such as hf://OWNER/NAME.")
    return match[1], match[2] or PINNED.get(match[1])


def _find_cached(source: str, name: str) -> Path | None:
    import huggingface_hub

    repository, revision = _parse(source)
    cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
    return Path(cached) if isinstance(cached, str) else None
