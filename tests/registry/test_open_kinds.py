"""A plug-in adds a neck, an average, an NMS, two file formats, a search and a pruner."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import (
    ROOT,
    SGD,
    TINY_DETECTOR,
    TOY,
    assert_close,
    command,
    read_json,
    train_toy,
    weights,
)

import muster
from muster import keras, register, tf


def test_a_neck_an_nms_and_a_backbones_own_weights():
    def load_weights(source, model):
        return {"backbone/patch/kernel": np.load(source)}

    @register.backbone(mean=0, std=255, load_weights=load_weights)
    def patch(images):
        return muster.Features({14: keras.layers.Conv2D(3, 14, 14, name="backbone/patch")(images)})

    @register.neck
    def plain(features, levels, channels, *, kernel: int = 1):
        layers = {
            n: keras.layers.Conv2D(channels, kernel, padding="same", name=f"p{n}") for n in levels
        }
        return {level: layer(features[level]) for level, layer in layers.items()}

    @register.nms
    def best_only(boxes, scores, limits, *, count: int = 1):
        top, anchors = tf.math.top_k(tf.reduce_max(scores, -1), count)
        labels = tf.gather(tf.argmax(scores, -1, tf.int32), anchors, batch_dims=1)
        found = {"boxes": tf.gather(boxes, anchors, batch_dims=1), "scores": top, "labels": labels}
        return found | {"count": tf.fill(tf.shape(top)[:1], count)}

    np.save("kernel.npy", kernel := np.full((14, 14, 3, 3), 0.01, np.float32))
    model = ["model.backbone=patch", "model.pretrained=kernel.npy", "model.frozen_level=5"]
    model += ["model.neck=plain", "model.neck.kernel=3"]
    run = muster.train(
        *TINY_DETECTOR, *model, "task.nms=best_only", "task.nms.count=2", "run_dir=run"
    )
    assert weights(run)["p4/kernel"].shape == (3, 3, 3, 8)
    assert (weights(run)["backbone/patch/kernel"] == kernel).all()
    loaded = muster.load("run", "task.nms.count=3")
    assert len(loaded.predict(np.zeros((64, 64, 3), np.uint8))[0]["objects"]) == 3
    np.testing.assert_allclose(loaded.keras_model.get_layer("standardise").scale, 1 / 255)


def test_an_average():
    @register.average
    def until(updates, *, last: int):
        return tf.where(updates < last, 1.0, 0.0)

    run = train_toy(*SGD, "trainer.average=until", "trainer.average.last=4")
    assert_close(weights(run), weights(train_toy(*SGD, "trainer.steps=4")))


def test_an_annotation_format_is_detected_and_validated(capsys):
    @register.annotation_format
    @dataclass(kw_only=True)
    class Lines(muster.AnnotationFormat):
        scale: float = 1.0

        def find(self, files):
            return [file for file in files if file.suffix == ".boxes"]

        def read(self, file):
            for image, name, *box in map(str.split, file.read_text().splitlines()):
                yield {
                    "image": image,
                    "classes": [name],
                    "boxes": [np.array(box, float) * self.scale],
                }

    Path("data").mkdir()
    for number in range(3):
        Image.new("RGB", (40, 40), (number, 0, 0)).save(f"data/{number}.png")
    Path("data/train.boxes").write_text(
        "0.png cat 1 1 9 9\n0.png dog 2 2 8 8\ngone.png cat 1 1 2 2"
    )
    Path("data/val.boxes").write_text("2.png cat 1 1 9 9")

    def inspect(*lines):
        assert command("inspect", "data.path=data", *lines, "--json") == 0
        return json.loads(capsys.readouterr().out)

    report = inspect()
    assert (
        report["splits"]["train"]["classes"] == {"cat": 1, "dog": 1} and report["bad_examples"] == 1
    )
    assert report["splits"]["train"]["examples"] == 1
    scaled = inspect("data.format=lines", "data.format.scale=2")
    assert scaled["splits"]["train"]["sizes"] != report["splits"]["train"]["sizes"]


def test_an_export_format_is_checked_like_the_built_in_ones(capsys):
    @register.export_format
    @dataclass(kw_only=True)
    class Graph(muster.ExportFormat):
        error: float = 0.0

        def write(self, model, signatures, folder):
            functions = {name: model.trace(signature) for name, signature in signatures.items()}
            tf.saved_model.save(model.variables, str(folder / "graph"), functions)

        def load(self, folder, signature):
            saved = tf.saved_model.load(str(folder / "graph"))

            def call(**inputs):
                outputs = saved.signatures[signature](**tf.nest.map_structure(tf.constant, inputs))
                return outputs | {"probabilities": outputs["probabilities"] + self.error}

            return call

    muster.train("task=classification", "model=mlp", "trainer.steps=1", "run_dir=run")
    assert command("export", "run", "--format=graph") == 0
    assert read_json("run/export/graph/export.json")["settings"] == {"error": 0}
    assert command("export", "run", "--format=graph", "format.error=0.1") == 1
    assert command("export", "run", "--format=graph", "format.eror=0.1") == 2
    assert "Did you mean format.error?" in capsys.readouterr().err


@pytest.mark.slow
def test_a_search_and_a_pruner_explore_a_nested_setting(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("own_search.py").write_text(
        "import dataclasses, optuna, muster\n"
        "@muster.register.search\n"
        "@dataclasses.dataclass(frozen=True, kw_only=True)\n"
        "class Fixed(muster.Search):\n"
        "    at: float = 0.5\n"
        "    def sampler(self, seed):\n"
        "        fixed = {'trainer.average.decay': self.at}\n"
        "        others = optuna.samplers.RandomSampler(seed)\n"
        "        return optuna.samplers.PartialFixedSampler(fixed, others)\n"
        "@muster.register.pruner\n"
        "def above(*, limit: float = 9.0):\n"
        "    return optuna.pruners.ThresholdPruner(upper=limit)\n"
    )
    argv = ["--plugin", "own_search.py", *TOY, "search=fixed", "search.at=0.25", "search.trials=1"]
    argv += [
        "trainer.average=ema",
        "trainer.average.decay=interval(0.1,0.9)",
        "trainer.eval_every=2",
    ]
    command(*argv, "search.prune=above", "search.prune.limit=0", "sweep_dir=sweep")
    (trial,) = read_json("sweep/sweep.json")["trials"]
    assert (trial["status"], trial["step"]) == ("pruned", 2)
    assert muster.list_runs("sweep")["trainer.ema_decay"].tolist() == [0.25]


@pytest.mark.slow
def test_one_command_sweeps_a_setting_of_each_part_of_the_ablation_example():
    example = ROOT / "examples" / "ablation.py"
    assert len(example.read_text().splitlines()) < 80
    choices = [
        "task.loss=poly1",
        "model.backbone=tiny",
        "task.transforms=[noise]",
        "task.metric=top_k",
    ]
    values = {
        "task.loss.epsilon": (0, 2),
        "model.backbone.width": (4, 8),
        "task.transforms.noise.sigma": (0, 40),
        "task.metric.k": (1, 3),
        "trainer.callbacks.decay.factor": (1, 0.5),
    }
    # The first trial is the baseline, and each other changes one setting.
    swept = [
        f"{key}=" + ",".join(str(pair[trial == position]) for trial in range(6))
        for position, (key, pair) in enumerate(values.items(), 1)
    ]
    argv = ["--plugin", example, "-m", "task=classification", "model=image_classifier", *choices]
    argv += ["trainer.callbacks=[decay]", "trainer.steps=10", "schedule.warmup_steps=1", *swept]
    assert command(*argv, f"search.paired=[{','.join(values)}]", "sweep_dir=sweep") == 0
    base, loss, backbone, noise, metric, decay = (
        read_json(f"sweep/00{n}/result.json") for n in range(6)
    )
    assert loss["metrics"]["loss"] > base["metrics"]["loss"] + 1
    assert backbone["parameters"] > 2 * base["parameters"]
    assert noise["weights_sha256"] != base["weights_sha256"] == metric["weights_sha256"]
    assert (
        metric["metrics"]["top_k"]
        > base["metrics"]["top_k"]
        == pytest.approx(base["metrics"]["accuracy"])
    )
    assert (base["metrics"]["lr_scale"], decay["metrics"]["lr_scale"]) == (1, 0.5**5)
    assert decay["weights_sha256"] != base["weights_sha256"]


def test_a_backbone_with_unnamed_layers_gets_its_rate_and_its_strides_are_checked():
    @register.backbone
    def plain(images, *, stride: int = 4):
        return muster.Features(
            {stride: keras.layers.Dropout(0.1)(keras.layers.Conv2D(2, 4, 4)(images))}
        )

    lines = ["task=classification", "model=image_classifier", "model.backbone=plain", *SGD]
    lines += ["trainer.steps=1", "schedule.warmup_steps=0"]
    full, half = (weights(muster.train(*lines, f"model.backbone_lr_scale={x}")) for x in (1, 0.5))
    np.testing.assert_allclose(half["conv2d/bias"], full["conv2d/bias"] / 2, 1e-4)
    with pytest.raises(muster.ConfigError, match="does not have the stride 16"):
        muster.train(*lines, "model.backbone.stride=16")
