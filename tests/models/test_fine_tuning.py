"""Linear probes, layer-wise decay, LoRA and hub names, on a tiny ViT that downloads nothing."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from small_tasks import TINY_VIT
from support import command, rows
from trained import refused

import muster
from muster import register, tf
from muster.config.compose import Composer
from muster.models.pretrained import hub
from muster.runs import checkpoints
from muster.runs.folder import RunFolder

RUN = ["task=classification", "model=image_classifier", *TINY_VIT, "data.image_size=32"]
RUN += ["trainer.steps=3", "schedule=constant", "schedule.warmup_steps=0"]


def train(*lines, name="run"):
    muster.train(*RUN, *lines, f"run_dir={name}")
    root = RunFolder.open(name).checkpoints
    return checkpoints.load_best_or_last(root, "last", with_state=False).weights


def test_each_block_learns_at_its_share_of_the_rate():
    start = train("trainer.steps=0", name="start")
    step = ["trainer.steps=1", "optimizer=sgd", "optimizer.learning_rate=1"]
    plain = train(*step, name="plain")
    decayed = train(*step, "model.layer_decay=0.5", "model.backbone_lr_scale=0.8")
    shares = {"embed/cls_token": 0.1, "blocks.0.mlp.fc2/bias": 0.2, "blocks.1.mlp.fc2/bias": 0.4}
    shares = {f"backbone/{k}": x for k, x in (shares | {"norm/beta": 0.8}).items()}
    for name, share in (shares | {"classifier/bias": 1}).items():
        moves = [np.linalg.norm(x[name] - start[name]) for x in (decayed, plain)]
        assert moves[0] / moves[1] == pytest.approx(share, rel=1e-3)


def test_lora_trains_only_its_adapters_and_an_export_has_them_merged():
    start = train("trainer.steps=0", "model.lora_rank=2", "model.frozen_level=3", name="start")
    weights = train("model.lora_rank=2", "model.frozen_level=3", "optimizer.learning_rate=0.05")
    changed = {name for name in start if not np.array_equal(start[name], weights[name])}
    assert {name.split("/")[0] for name in changed} == {"lora", "classifier"}
    assert len(changed) == 2 + 4 * 2  # The second block's four layers have adapters.
    assert command("export", "run", "--output", "export") == 0
    stored = tf.train.load_checkpoint("export/variables/variables").get_variable_to_shape_map()
    assert [8, 24] in stored.values() and [8, 2] not in stored.values()


def test_a_probe_computes_each_images_features_once_and_learns_the_same(monkeypatch, capsys):
    from muster.tasks.classification.task import Classification

    cached = train("model.linear_probe=true", "trainer.steps=10", name="cached")
    assert "features once" in capsys.readouterr().err
    train("model.linear_probe=true", "task.flip=true", name="flipped")
    assert "features once" not in capsys.readouterr().err
    monkeypatch.setattr(Classification, "find_feature_extractor", lambda *_: None)
    for name, expected in train("model.linear_probe=true", "trainer.steps=10").items():
        np.testing.assert_allclose(cached[name], expected, atol=1e-5)
    losses = [rows({"run_dir": name})[-1]["loss"] for name in ("cached", "run")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.fixture
def repository(monkeypatch):
    """A stand-in for the hub, with a ViT of one block in transformers' layout."""
    config = {"model_type": "vit", "hidden_act": "gelu", "hidden_size": 8, "patch_size": 16}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    Path("config.json").write_text(json.dumps(config | {"layer_norm_eps": 1e-12}))
    processor = {"size": {"shortest_edge": 60}, "do_center_crop": True, "crop_size": 48}
    processor |= {"resample": 3, "image_mean": [0.5] * 3, "image_std": [0.2] * 3}
    Path("preprocessor_config.json").write_text(json.dumps(processor))
    arrays = {"vit.layernorm.weight": np.ones(8), "vit.embeddings.cls_token": np.ones((1, 1, 4))}
    safetensors.numpy.save_file(arrays, hub.WEIGHTS_FILE)
    monkeypatch.setattr(hub, "_find_cached", lambda _, name: Path(name).absolute())


@pytest.mark.parametrize("key", ["pretrained", "backbone"])
def test_a_hub_name_stands_for_its_config_and_yields_to_other_settings(repository, key):
    lines = ["task=classification", "model=resnet18", f"model.{key}=hf://a/b@v2"]
    config = Composer().compose([*lines, "model.backbone.depth=3", "task.eval_crop=1"]).config
    expected = {"backbone": "vit", "backbone.width": 8, "backbone.depth": 3, "backbone.grid": 2}
    expected |= {"pretrained": "hf://a/b@v2", "pixel_std": [51.0] * 3}
    assert expected.items() <= config["model"].items()
    assert (config["task"]["eval_interpolation"], config["task"]["eval_crop"]) == ("bicubic", 1)
    assert config["data"]["image_size"] == 48
    assert Composer().compose(lines).config["task"]["eval_crop"] == 0.8
    assert Composer().compose(["task=instance", lines[2]]).config["data"]["image_size"] == "auto"


def test_a_backbone_that_loads_in_part_is_refused(repository, capsys):
    lines = ["task=classification", "model=image_classifier", "model.pretrained=hf://a/b"]
    message = refused(capsys, *lines)
    assert "lacks 17 of the 18 variables" in message and "patch_embed.proj/kernel" in message
    assert "cls_token ([1, 1, 4], not [1, 1, 8])" in message


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("model.backbone=resnet10_slim model.lora_rank=2", "has no dense layer"),
        ("model.frozen_level=5 model.layer_decay=0.5", "the backbone is frozen"),
        ("model.pretrained=hf://nothing", "hf://OWNER/NAME"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(lines, message, capsys):
    assert message in refused(capsys, *RUN[:2], *lines.split())


def test_users_keep_the_names_that_newer_built_in_ones_have():
    @register.model
    def vit_small(*, own: int = 1): ...

    for file in ("model/dinov2_small.yaml", "experiment/finetune_detector.yaml"):
        Path("conf", file).parent.mkdir(parents=True)
    Path("conf/model/dinov2_small.yaml").write_text("defaults: [convnet, _self_]\nwidth: 5")
    Path("conf/experiment/finetune_detector.yaml").write_text("# @package _global_\nseed: 9")
    composer = Composer("conf")
    assert composer.compose(["model=vit_small"]).config["model"]["own"] == 1
    assert composer.compose(["model=dinov2_small"]).config["model"]["width"] == 5
    assert composer.compose(["experiment=finetune_detector"]).config["seed"] == 9
