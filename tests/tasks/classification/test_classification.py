"""The classification task and its models."""

import inspect
from pathlib import Path

import numpy as np
import pytest
from datasets import write_image
from interrupted import copy_up_to
from official.vision.configs import image_classification as garden_config
from official.vision.tasks import image_classification as garden_task
from support import command, read_json, rows, weights

import muster
from muster import keras, register, tf
from muster.config.compose import Composer
from muster.models.backbones import applications
from muster.registry.component import Component
from muster.tasks.classification.task import Classification
from muster.tasks.common.labels.losses import weights_by_class
from muster.tasks.common.transforms import crops, mixing, randaugment

RNG = np.random.default_rng(0)
LOGITS = tf.constant(RNG.normal(0, 2, (32, 8)), tf.float32)
INDICES = RNG.integers(8, size=32)
ONE_HOT = np.eye(8, dtype=np.float32)[INDICES]
SOFT = RNG.dirichlet(np.ones(8), 32).astype(np.float32)
MANY = (RNG.random((32, 8)) < 0.3).astype(np.float32)
SHORT = ["task=classification", "trainer.steps=2", "trainer.eval_every=2", "trainer.batch_size=4"]
CHEAP_EVALUATION = ["trainer.eval_batch_size=400", "trainer.pictures=0"]


def task(kind="single", **settings):
    spec = muster.DataSpec((4, 4, 3), "abcdefgh", facts={"labels": kind, "pixels": True})
    return Classification(**settings).knowing(spec)


def garden(multi=False, **losses):
    config = garden_config.ImageClassificationTask(losses=garden_config.Losses(**losses))
    config.model.num_classes, config.train_data.is_multilabel = 8, multi
    return garden_task.ImageClassificationTask(config)


def metric_values(ours, labels):
    (metric,) = ours.metrics(training=False).values()
    metric.reset(ours.known, [])
    for part in (np.s_[:5], np.s_[5:]):
        pair = ours.postprocess(None, {"label": labels[part]}, LOGITS[part])
        metric.update(*map(np.asarray, pair))
    return metric.result()


@pytest.mark.parametrize(
    ("ours", "labels", "theirs", "their_labels"),
    [
        (task(), ONE_HOT, {"one_hot": False}, INDICES),
        (task(label_smoothing=0.1), ONE_HOT, {"label_smoothing": 0.1}, ONE_HOT),
        (task("soft"), SOFT, {"one_hot": False, "soft_labels": True}, SOFT),
        (task("multi"), MANY, {"multi": True}, MANY),
    ],
)
def test_losses_agree_with_model_garden(ours, labels, theirs, their_labels):
    loss = ours.losses({"label": tf.constant(labels)}, LOGITS)["class"]
    expected = garden(**theirs).build_losses(tf.constant(their_labels), LOGITS)
    assert np.mean(loss) == pytest.approx(float(expected), rel=1e-5)


def test_metrics_agree_with_model_garden():
    ours = metric_values(task(), ONE_HOT)
    theirs = [float(metric(ONE_HOT, LOGITS)) for metric in garden().build_metrics()[:2]]
    assert [ours["accuracy"], ours["top5_accuracy"]] == pytest.approx(theirs)
    assert ours["accuracy/c"] == np.mean(np.argmax(LOGITS, 1)[INDICES == 2] == 2)

    ours = metric_values(task("multi"), MANY)
    pooled, per_class = garden(multi=True).build_metrics(training=False)
    theirs = [float(metric(MANY, LOGITS)) for metric in (pooled, per_class)]
    assert [ours["pr_auc"], ours["mean_pr_auc"]] == pytest.approx(theirs, rel=1e-5)
    assert metric_values(task("multi"), MANY * (np.arange(8) > 0))["pr_auc/a"] is None


def test_class_weights():
    plain = task().losses({"label": tf.constant(ONE_HOT)}, LOGITS)["class"]
    weighted = task(class_weights={"b": 3}).losses({"label": tf.constant(ONE_HOT)}, LOGITS)
    np.testing.assert_allclose(weighted["class"], plain * np.where(INDICES == 1, 3, 1), 1e-6)
    balanced = Classification(class_weights="balanced")
    examples = [{"input": np.zeros(2), "label": label} for label in (0, 0, 0, 1)]
    spec = balanced.survey(muster.DataSpec((2,), "ab"), {"train": examples})
    np.testing.assert_allclose(weights_by_class("balanced", spec), [4 / 6, 4 / 2])


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_mixing_has_one_ratio_and_one_permutation_for_the_batch(kind):
    ours, rng = task(**{kind: 4.0}), np.random.default_rng(1)
    images = np.arange(32, dtype=np.uint8)[:, None, None, None] * np.ones((16, 16, 3), np.uint8)
    draws = np.stack([mixing.draw_mix_parameters(ours.mixup, ours.cutmix, rng) for _ in range(32)])
    fields = {"input": images, "label": ONE_HOT, "mix": draws}
    batch = ours.targets(None, {k: tf.constant(v) for k, v in fields.items()}, training=True)
    partners, share = np.argsort(draws[:, 0]), float(batch["share"])
    assert 0 < share < 1
    means = share * np.arange(32) + (1 - share) * partners
    np.testing.assert_allclose(np.mean(batch["input"], (1, 2, 3)), means, atol=1e-3)
    assert len(np.unique(batch["input"][0])) == (2 if kind == "cutmix" else 1)
    first, other = (
        task().losses({"label": tf.constant(y)}, LOGITS)["class"]
        for y in (ONE_HOT, ONE_HOT[partners])
    )
    np.testing.assert_allclose(
        ours.losses(batch, LOGITS)["class"], share * first + (1 - share) * other, 1e-5
    )
    example = {"input": images[0, :4, :4], "label": 0}
    assert (
        "mix"
        in ours.prepare(example, ours.known, rng).keys()
        - ours.prepare(example, ours.known, None).keys()
    )


def test_mixup_draws_from_its_beta_distribution():
    rng = np.random.default_rng(0)
    shares = [mixing.draw_mix_parameters(0.1, 0, rng)[1] for _ in range(4000)]
    assert (np.mean(shares), np.var(shares)) == pytest.approx((0.5, 1 / (4 * 1.2)), abs=0.02)


def test_evaluation_takes_the_centre_and_each_operation_changes_the_image():
    pixels = np.zeros((40, 80, 3), np.uint8)
    pixels[10:30, 30:50] = 200
    crop = crops.crop({"image": pixels}, (20, 20), 0.25)["image"]
    assert (crop == 200).all()
    noise = RNG.integers(40, 200, (16, 16, 3), np.uint8)
    for name, operation in randaugment.OPERATIONS.items():
        assert (operation({"image": noise}, 0.7)["image"].tobytes() == noise.tobytes()) == (
            name == "identity"
        ), name


def test_the_digits_are_learned_with_every_augmentation_and_resume_exactly():
    options = ["task=classification", "task.mixup=0.2", "task.cutmix=0.2", "task.randaugment=1"]
    options += ["task.min_crop=0.8", "model.width=12", "strategy=mirrored", "run_dir=whole"]
    options += ["trainer.steps=120", "trainer.eval_every=120", "trainer.checkpoint_every=110"]
    whole = muster.train(*options)
    assert whole["metrics"]["accuracy"] > 0.7
    assert {"000.png", "confusion.png"} < {p.name for p in Path(whole["run_dir"]).rglob("*.png")}
    copy_up_to("whole", "run", 110)
    assert command("resume", "run") == 0
    assert read_json("run/result.json")["weights_sha256"] == whole["weights_sha256"]


def test_multi_label_files_are_monitored_by_pr_auc():
    for name in "abcdefgh":
        write_image(f"set/{name}.png")
    lines = [f"{name}.png,{'x;y' if name < 'e' else 'y'}" for name in "abcdefgh"]
    Path("set/labels.csv").write_text("\n".join(["file,label", *lines]))
    run = muster.train(*SHORT, "data.path=set", "task.class_weights=balanced", "model=mlp")
    assert run["best"]["metric"] == "mean_pr_auc"
    assert run["best"]["value"] == rows(run, "validation")[0]["mean_pr_auc"] > 0


def test_features_take_an_mlp_and_no_image_options():
    np.savez("set.npz", x=RNG.normal(size=(20, 5)), y=np.arange(20) % 2)
    assert muster.train(*SHORT, "data.path=set.npz", "model=mlp")["status"] == "completed"
    for override, message in [
        ("task.flip=true", "needs 8-bit images"),
        ("seed=0", "use model=mlp"),
    ]:
        with pytest.raises(muster.ConfigError, match=message):
            muster.train(*SHORT, "data.path=set.npz", override)
    with pytest.raises(muster.ConfigError, match="no class 'cat'"):
        muster.train(*SHORT, "task.class_weights={7:2,cat:1}", "model=mlp")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("resnet18", 11_689_512),
        ("resnet34", 21_797_672),
        ("resnet50", 25_557_032),
        ("resnet101", 44_549_160),
        ("resnet152", 60_192_808),
    ],
)
def test_resnets_have_their_published_sizes(name, parameters, monkeypatch):
    # Drawing the random weights would take most of the time.
    monkeypatch.setattr(keras.initializers, "VarianceScaling", lambda *_: "zeros")
    config = Composer().compose(["task=classification", f"model={name}"]).config
    model = Component.from_dict("model", config["model"]).build(
        muster.DataSpec((32, 32, 3), range(1000))
    )
    assert sum(np.prod(v.shape) for v in model.weights if "moving" not in v.name) == parameters


def test_every_keras_application_is_a_backbone():
    offered = {n for n, f in inspect.getmembers(keras.applications, inspect.isfunction)}
    assert set(applications.BY_NAME.values()) == offered


def test_a_keras_application_loads_its_own_weights_and_preprocessing():
    reference = keras.applications.MobileNet(
        include_top=False, weights=None, input_shape=(32, 32, 3)
    )
    reference.set_weights([w + 0.01 for w in reference.get_weights()])
    reference.save_weights("w.h5")
    options = ["model=image_classifier", "model.backbone=keras_mobilenet", "model.pretrained=w.h5"]
    config = Composer().compose(["task=classification", *options]).config
    model = Component.from_dict("model", config["model"]).build(muster.DataSpec((32, 32, 3), "ab"))
    variables = {variable.name.removesuffix(":0"): variable for variable in model.weights}
    for name, value in model.pretrained_weights().items():
        variables[name].assign(value)
    pixels = RNG.integers(0, 256, (2, 32, 32, 3)).astype(np.float32)
    ours = keras.Model(model.input, model.get_layer("pool").input)(pixels)
    np.testing.assert_allclose(ours, reference(pixels / 127.5 - 1), rtol=1e-3)
    assert all(v.name.startswith(("backbone/", "classifier/")) for v in model.weights)


@pytest.mark.parametrize("backbone", ["keras_mobilenetv3small", "keras_vgg16"])
def test_a_keras_application_serves_the_detector(backbone):
    config = Composer().compose([f"model.backbone={backbone}", "model.frozen_level=3"]).config
    model = Component.from_dict("model", config["model"]).build(muster.DataSpec((96, 64, 3), "ab"))
    assert model.output_shape["boxes"] == (None, len(model.anchors), 4)


def test_the_backbone_can_learn_more_slowly():
    @register.backbone
    def one_norm(images):
        return {1: keras.layers.BatchNormalization(name="backbone/bn1")(images)}

    options = [*SHORT, "model=image_classifier", "model.backbone=one_norm", "trainer.steps=1"]
    options += ["optimizer=sgd", "schedule.warmup_steps=0", *CHEAP_EVALUATION]
    slow, full = (
        weights(muster.train(*options, f"model.backbone_lr_scale={s}")) for s in (0.25, 1)
    )
    np.testing.assert_allclose(4 * slow["backbone/bn1/beta"], full["backbone/bn1/beta"], 1e-4)
    assert full["backbone/bn1/beta"].any()
    assert (slow["classifier/bias"] == full["classifier/bias"]).all()
