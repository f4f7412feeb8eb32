"""Keras 3 models train as their Keras 2 twins do, and none of four silent traps springs."""

import runpy
import signal

import numpy as np
import pytest
from support import (
    ROOT,
    SGD,
    TINY_DETECTOR,
    assert_close,
    command,
    finish,
    launch,
    rows,
    train_toy,
    weights,
)

import muster
from muster import keras, register, tf

PLUGIN = ROOT / "tests" / "helpers" / "keras3_plugin.py"
TWO = ["strategy=mirrored", "strategy.replicas=2"]
DIGITS = [
    "task=classification",
    "schedule.warmup_steps=1",
    "trainer.batch_size=8",
    "trainer.steps=4",
]


@pytest.fixture(autouse=True)
def components():
    runpy.run_path(str(PLUGIN), run_name="keras3_plugin")


def short_names(run):
    return {"/".join(name.split("/")[-2:]): value for name, value in weights(run).items()}


@pytest.mark.parametrize(
    "options",
    [
        [],
        TWO,
        [*TWO, "trainer.sync_batch_norm=true"],
        ["trainer.freeze=norm/"],
        ["trainer.average=swa"],
    ],
    ids=lambda options: " ".join(options),
)
def test_it_trains_like_the_same_model_in_keras_2(options):
    """On two replicas, the statistics are the mean of both, and not those of the first."""

    @register.callback
    class SameStart(muster.Callback):
        def before_training(self, run, step):
            for variable in run.model.weights:
                if "kernel" in variable.name:
                    variable.assign(
                        np.float32(np.random.default_rng(0).normal(size=variable.shape))
                    )

    common = [
        *SGD,
        "model.norm=true",
        "model.penalty=0.1",
        "trainer.callbacks=[same_start]",
        *options,
    ]
    ours, twin = train_toy("model=modern_net", *common), train_toy(*common)
    assert_close(short_names(ours), short_names(twin), 1e-4)
    for name in ("loss", "loss/regularization"):
        assert rows(ours, "train")[0][name] == pytest.approx(rows(twin, "train")[0][name], 1e-4)


def test_each_replica_and_step_has_its_own_dropout_mask():
    masks = []

    @register.model
    def only_dropout(spec):
        import keras

        ones = keras.layers.Dense(64, kernel_initializer="zeros", bias_initializer="ones")
        return keras.Sequential([ones, keras.layers.Dropout(0.5)])

    class Masks(muster.HostMetric):
        def reset(self, spec, examples): ...

        def update(self, labels, predictions):
            masks.extend(half.tobytes() for half in np.split(predictions != 0, 2))

        def result(self):
            return 0

    @register.task(defaults={"data": "toy_points", "model": "only_dropout", "trainer.steps": 3})
    class Dropping(muster.Task):
        def losses(self, batch, outputs):
            return {"mean": tf.reduce_mean(outputs, axis=1)}

        def metrics(self, *, training):
            return {"masks": Masks()} if training else {}

    muster.train("task=dropping", *TWO)
    assert len(set(masks[-6:])) == 6


def test_the_precision_reaches_keras_3_and_is_restored():
    import keras as keras3

    dtypes = []

    @register.callback
    class Look(muster.Callback):
        def before_training(self, run, step):
            dtypes.append(run.model(tf.ones([1, 4])).dtype)

    run = train_toy("model=modern_net", "precision=bfloat16", "trainer.callbacks=[look]")
    assert dtypes == [tf.bfloat16] and keras3.config.dtype_policy().name == "float32"
    assert {value.dtype for value in weights(run).values()} == {np.dtype("float32")}


@pytest.mark.parametrize("subclassed", [False, True])
def test_an_unwrapped_layer_in_a_keras_2_model_is_refused_and_a_wrapped_one_trains(subclassed):
    @register.model
    def mixed(spec, *, wrap: bool):
        import keras as keras3

        layer = keras3.layers.Dense(2, name="modern")
        layer = muster.from_keras3(layer) if wrap else layer

        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.first, self.second = keras.layers.Dense(3), layer

            def call(self, x):
                return self.second(self.first(x))

        inputs = keras.Input(spec.input_shape)
        return Net() if subclassed else keras.Model(inputs, layer(keras.layers.Dense(3)(inputs)))

    with pytest.raises(muster.ConfigError, match=r"muster\.from_keras3"):
        train_toy("model=mixed", "model.wrap=false")
    assert short_names(train_toy("model=mixed", "model.wrap=true"))["modern/bias"].any()


def test_a_compiled_loss_is_refused():
    @register.model
    def compiled(spec):
        model = register.lookup("model", "modern_net")(spec)
        model.compile(loss="mse")
        return model

    with pytest.raises(muster.ConfigError, match="compiled loss would not be used"):
        train_toy("model=compiled")


def test_a_classifier_predicts_and_exports():
    muster.train(*DIGITS, "model=modern_classifier", "run_dir=run")
    assert "class" in muster.load("run").predict(np.zeros((8, 8), np.uint8))[0]
    assert command("export", "run") == command("export", "run", "--format=litert") == 0


def test_a_patch_14_transformer_feeds_a_neck():
    run = muster.train(*TINY_DETECTOR, "model.backbone=patches", "model.backbone.width=4")
    shapes = {name: value.shape for name, value in weights(run).items()}
    assert shapes["backbone/conv2d/kernel"] == (14, 14, 3, 4)
    assert shapes["fpn/lateral4/kernel"] == (1, 1, 4, 8)
    assert shapes["fpn/lateral3/kernel"] == (1, 1, 2, 8)  # Upsampling halves the channels.
    assert weights(run)["backbone/conv2d/bias"].any()


@pytest.mark.slow
def test_a_backbone_can_be_frozen_and_exported():
    options = ["model=image_classifier", "model.backbone=patches", "model.frozen_level=5"]
    run = muster.train(*DIGITS, *options, "run_dir=run")
    names = "backbone/conv2d/bias", "backbone/batch_normalization/moving_mean"
    assert not any(weights(run)[name].any() for name in names)
    assert command("export", "run") == 0


@pytest.mark.slow
def test_it_compiles_with_xla_and_runs_on_replicas():
    muster.testing.check("task=toy", "model=modern_net", "model.norm=true", "model.dropout=0.2")


@pytest.mark.slow
def test_a_killed_run_with_plateau_mosaic_and_a_stateful_callback_resumes_to_the_same_weights():
    argv = ["--plugin", PLUGIN, *DIGITS, "model=modern_classifier", "trainer.steps=30"]
    argv += [
        "trainer.eval_every=3",
        "trainer.checkpoint_every=4",
        "trainer.callbacks=[plateau,wobble]",
    ]
    argv += [f"trainer.callbacks.plateau.{x}" for x in ("min_delta=1", "factor=0.7")]
    argv += ["task.transforms=[mosaic,auto]", "task.transforms.mosaic.until=0.8"]
    assert finish(launch(*argv, "run_dir=run", env={"DIE_AT": "19"}))[0] == -signal.SIGKILL
    status, output = finish(launch("resume", "run", "trainer.input_workers=2"))
    assert status == 0 and "Resuming from step 1" in output and "plateau" in output
    assert finish(launch(*argv, "run_dir=unbroken"))[0] == 0
    assert_close(weights("run"), weights("unbroken"), 0)
    assert rows("run") == rows("unbroken")
