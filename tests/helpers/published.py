"""Builds a model with its published weights, and gives its outputs as PyTorch's are laid out."""

from unittest import mock

import numpy as np

from muster import DataSpec, keras, tf
from muster.config.compose import Composer
from muster.engine.model import init_weights, variables
from muster.models.pretrained import hub
from muster.registry import plugins

DETR = "facebook/detr-resnet-50"
PRESETS = {
    "vit_small": "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "dinov2_small": "facebook/dinov2-small",
    "convnext_tiny": "timm/convnext_tiny.fb_in22k_ft_in1k",
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k",
    "mobilenetv3_large": "timm/mobilenetv3_large_100.ra_in1k",
    "detr_r50": DETR,
}


def choose(source):
    """Returns the overrides for a source: its preset if it has one."""
    preset = next((name for name, x in PRESETS.items() if x == source), None)
    if source == DETR:
        return ["task=detection", f"model={preset}"]
    by_name = ["model=image_classifier", f"model.pretrained=hf://{source}"]
    return ["task=classification", *([f"model={preset}"] if preset else by_name)]


def build(lines, size, classes=None):
    plugins.load()
    keras.backend.clear_session()
    classes = classes or [f"n{index:08d}" for index in range(1000)]
    model = Composer().compose(lines).run.model.build(DataSpec((*size, 3), classes))
    init_weights.load_matching(variables.by_name(model.weights), model.pretrained_weights(), "")
    return model


def load(source, size):
    """Returns a function from pixels to logits, DINOv2's features, or DETR's boxes and scores."""
    if source != DETR:
        model = build([*choose(source), "model.linear_probe=true"], size)
        return model.extract_features if "dinov2" in source else model
    names = [f"class {index}" for index in range(91)]  # The config calls eleven of them N/A.
    with mock.patch.object(hub, "read_class_names", return_value=names):
        model = build(choose(source), size, names)

    def detect(pixels):
        outputs = model([pixels, np.float32([size] * pixels.shape[0])])
        return tf.concat([outputs["boxes"][:, -1], tf.nn.softmax(outputs["scores"][:, -1])], -1)

    return detect
