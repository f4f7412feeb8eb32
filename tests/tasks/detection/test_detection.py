"""The detection task, from preprocessing to a finished run."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from datasets import SET, write_coco, write_voc
from PIL import Image
from support import TINY_DETECTOR, command, read_json, shared_data, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_backbone import tiny_backbone

import muster
from muster import tf
from muster.config.compose import Composer
from muster.tasks.detection import boxes
from muster.tasks.detection.task import Detection

SMALL = ["model.channels=8", "model.max_level=3", "trainer.batch_size=2", "trainer.steps=2"]
SMALL += ["trainer.eval_every=2", "schedule.warmup_steps=0"]


def prepare(example, rng=None, task=None, size=(96, 128)):
    task = task or Detection(scale_jitter=(0.5, 2.0))
    spec = task.survey(muster.DataSpec((*size, 3), ("a", "b")), {"train": [example]})
    return task.prepare(example, spec, rng)


def test_boxes_stay_on_their_objects_through_zoom_crop_and_flip():
    pixels = np.zeros((200, 300, 3), np.uint8)
    pixels[70:150, 90:170] = 255
    Image.fromarray(pixels).save("image.png")
    example = {"image": Path("image.png").absolute(), "boxes": [[70, 90, 150, 170]], "labels": [1]}
    lefts = set()
    for seed in range(40):
        out = prepare(example, np.random.default_rng(seed))
        rows, columns = np.nonzero(out["input"][..., 0] > 127)
        visible = [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]
        np.testing.assert_allclose(out["boxes"][0], visible, atol=0.75)
        lefts.add(visible[1])
    assert len(lefts) > 15


def test_flips_can_be_switched_off():
    example = {"image": np.zeros((96, 128, 3), np.uint8), "boxes": [[0, 0, 9, 9]], "labels": [0]}
    for flip, lefts in ((False, {0}), ("auto", {0, 119})):
        task = Detection(scale_jitter=(1, 1), flip=flip)
        assert {
            prepare(example, np.random.default_rng(s), task)["boxes"][0, 1] for s in range(9)
        } == lefts


def test_all_of_many_objects_train_and_crowds_do_not(caplog):
    many = [[i % 90, i // 2, i % 90 + 5, i // 2 + 5] for i in range(151)]
    example = {"image": np.zeros((96, 128, 3), np.uint8), "boxes": many, "labels": [0] * 151}
    out = prepare(example | {"crowd": np.arange(151) == 0})
    assert out["boxes"].tolist() == many[1:]
    assert "150 objects, but task.max_detections=100" in caplog.text


def test_predictions_come_back_in_the_original_pixels():
    truth = [[70, 90, 150, 170]]
    example = {"image": np.zeros((211, 301, 3), np.uint8), "boxes": truth, "labels": [1]}
    batch = {name: tf.constant(value)[None] for name, value in prepare(example).items()}
    model = SimpleNamespace(anchors=np.array([[20, 30, 70, 70], [0, 0, 4, 4]], np.float32))
    batch = Detection().targets(model, batch | {"index": tf.constant([0])}, training=False)
    perfect = tf.one_hot(batch["anchor_labels"], 2, 9.0, -9.0)
    _, detections = Detection().postprocess(
        model, batch, {"scores": perfect, "boxes": batch["anchor_boxes"]}
    )
    assert (detections["count"][0], detections["labels"][0, 0]) == (1, 1)
    np.testing.assert_allclose(detections["boxes"][0, :1], truth, atol=1e-3)


def test_an_empty_image_and_saturated_logits_keep_loss_and_gradient_finite():
    task, model = Detection(focal_gamma=0.5), SimpleNamespace(anchors=np.array([[0.0, 0, 9, 9]]))
    batch = task.targets(
        model, {"boxes": tf.zeros([1, 1, 4]), "labels": tf.constant([[-1]])}, training=False
    )
    assert batch["anchor_labels"].numpy().tolist() == [[boxes.BACKGROUND]]
    outputs = {"scores": tf.Variable([[[-200.0, 200.0]]]), "boxes": tf.Variable(tf.ones([1, 1, 4]))}
    with tf.GradientTape() as tape:
        losses = task.losses(batch, outputs)
    assert (float(losses["class"][0]), float(losses["box"][0])) == (150, 0)
    assert all(np.isfinite(g).all() for g in tape.gradient(losses, outputs).values())


def test_a_run_on_files_trains_resumes_and_evaluates_on_other_data(capsys):
    splits = {**SET, "train": {**SET["train"], "f": [("cat", 5, 5, 5, 5)]}}
    write_voc("my set, [1]", splits)
    options = ["data.path=my set, [1]", "trainer.pictures=1", "trainer.log_inputs=2", "run_dir=run"]
    run = muster.train(*SMALL, *options, tiny_backbone())
    assert "1 x empty box, left out: Annotations/f.xml" in capsys.readouterr().err
    assert (run["classes"], run["examples"]) == (["cat", "dog"], {"train": 4, "validation": 2})
    assert {"AP", "AR_large", "AP/cat", "AP/dog"} < run["metrics"].keys()
    assert [p["file"] for p in read_json("run/data.json")["problems"]] == ["Annotations/f.xml"]
    assert [str(p) for p in Path("run/images").rglob("*.png")] == [
        "run/images/step-0000002/000.png"
    ]
    events = EventAccumulator("run/tensorboard").Reload()
    assert sorted(events.Tags()["images"]) == ["input/000", "input/001", "prediction/000"]
    assert events.Images("prediction/000")[0].step == 2

    shutil.move("my set, [1]", "moved")
    assert command("resume", "run") == 2
    assert command("resume", "run", "data.path=moved", "trainer.steps=3") == 0
    write_coco("other", {"train": SET["val"]}, {"train": {"dog": 0, "cat": 4}})
    capsys.readouterr()
    assert command("evaluate", "run", "data.path=other", "--json", "--checkpoint=last") == 0
    assert json.loads(capsys.readouterr().out)["metrics"] == read_json("run/result.json")["metrics"]


def test_local_pretrained_weights_load_whole_or_not_at_all(capsys):
    kernel = np.random.default_rng(0).normal(size=(16, 3, 3, 3)).astype(np.float32)
    arrays = {"conv1.weight": kernel, "layer1.0.conv1.weight": kernel, "fc.bias": np.ones(1000)}
    arrays |= {"bn1.weight": np.full(16, 2.0), "bn1.running_mean": np.full(16, 3.0)}
    safetensors.numpy.save_file(arrays, "w.safetensors")
    overrides = [*TINY_DETECTOR, "model.max_level=3", "model.pretrained=w.safetensors"]
    with pytest.raises(muster.ConfigError, match=r"layer1.0.conv1/kernel \(\[3, 3, 3, 16\], not"):
        muster.train(*overrides)
    for name, array in weights(muster.train(*overrides[:-1], "trainer.steps=0")).items():
        layer, _, part = name.removeprefix("backbone/").partition("/")
        parts = {"moving_mean": "running_mean", "moving_variance": "running_var", "beta": "bias"}
        key = f"{layer}.{parts.get(part, 'weight')}"
        if name.startswith("backbone/") and (key not in arrays or layer.startswith("layer")):
            arrays[key] = array.transpose(3, 2, 0, 1).copy() if array.ndim > 1 else array
    safetensors.numpy.save_file(arrays, "w.safetensors")
    run = muster.train(*overrides, "model.frozen_level=3", "trainer.steps=1", "trainer.pictures=0")
    assert (weights(run)["backbone/conv1/kernel"][0, 1, 2, 5] == kernel[5, 2, 0, 1]).all()
    assert (weights(run)["backbone/bn1/gamma"][0], weights(run)["backbone/bn1/moving_mean"][0]) == (
        2,
        3,
    )
    assert "not in the model: classifier/bias." in capsys.readouterr().err

    overrides.append(tiny_backbone())
    safetensors.numpy.save_file({"fc.bias": np.ones(3)}, "w.safetensors")
    with pytest.raises(muster.ConfigError, match="none of its 1 weights fits"):
        muster.train(*overrides)
    Path("w.safetensors").write_text("not weights")
    with pytest.raises(muster.ConfigError, match="cannot read this as a safetensors file"):
        muster.train(*overrides)


@pytest.mark.slow
def test_coco_tiny_trains_and_evaluates():
    data = [
        f"data.path={shared_data('coco_tiny')}",
        "data.image_size=128",
        "task.score_threshold=0",
    ]
    run = muster.train("model=retinanet_r18", *data, "trainer.epochs=1", "trainer.eval_every=5")
    assert (run["status"], run["examples"]) == ("completed", {"train": 80, "validation": 25})
    assert sum(run["metrics"][f"AP/{name}"] is not None for name in run["classes"]) == 41


def test_a_subclass_gets_int32_anchor_labels():
    class Mine(Detection):
        pass

    model = SimpleNamespace(anchors=np.array([[0, 0, 8, 8], [20, 20, 30, 30]], np.float32))
    batch = {"boxes": tf.constant([[[0.0, 0, 8, 8]]]), "labels": tf.constant([[3]])}
    labels = Mine().targets(model, batch, training=True)["anchor_labels"]
    assert (labels.dtype, labels.numpy().tolist()) == (tf.int32, [[3, -1]])


@pytest.mark.parametrize(("side", "expected"), [(200, 384), (32, 640), (4, 1024)])
def test_the_input_grows_until_small_objects_have_the_wanted_size(side, expected):
    Path("set").mkdir()
    Image.new("RGB", (1280, 640)).save("set/a.png")
    Path("set/boxes.csv").write_text(f"file,xmin,ymin,xmax,ymax,label\na.png,0,0,{side},{side},x")
    data = Composer().compose(["data.path=set", "data.object_size=16"]).run.data.build(None)
    assert data.spec.input_shape == (expected // 2, expected, 3)


def test_the_shorter_side_is_limited_on_the_host_and_in_an_export():
    example = {"image": np.zeros((30, 40, 3), np.uint8), "boxes": [[0, 0, 30, 40]], "labels": [0]}
    assert prepare(example, task=Detection(max_short_side=60))["boxes"].tolist() == [[0, 0, 60, 80]]
    lines = ["task.max_short_side=40", "task.score_threshold=0", "trainer.steps=0", "run_dir=run"]
    muster.train(*TINY_DETECTOR, *lines)
    assert command("export", "run") == 0
