"""Training on crops of large images, and predicting on their tiles."""

import numpy as np
import pytest
from small_tasks import small_run
from support import command
from trained import refused

import muster
from muster import keras, register, tf
from muster.tasks.common.tiles import list_corners
from muster.tasks.detection.task import Detection


def make_scene(height, width):
    """White squares of 8 pixels, so far apart that no tile of 32 holds parts of two."""
    image = np.zeros((height, width, 3), np.uint8)
    corners = [(y, x) for y in range(3, height - 8, 43) for x in range(5, width - 8, 41)]
    for y, x in corners:
        image[y : y + 8, x : x + 8] = 255
    boxes = np.hstack([corners, np.add(corners, 8)])
    return {"image": image, "boxes": boxes, "labels": [0] * len(boxes)}


@pytest.fixture
def oracle():
    class White(muster.DetectionObjective):
        def forward(self, model, batch, *, training):
            return model(tf.ones_like(batch["size"]))

        def losses(self, batch, outputs):
            return {"unused": outputs[:, 0] ** 2}

        def decode(self, batch, outputs):
            white, steps = tf.cast(batch["input"][..., 0] > 200, tf.float32), tf.range(32.0)
            lines = [tf.reduce_max(white, axis) for axis in (2, 1)]
            low = [tf.reduce_min(steps + 99 * (1 - x), 1) for x in lines]
            high = [tf.reduce_max((steps + 1) * x, 1) for x in lines]
            return tf.stack([*low, *high], 1)[:, None], tf.reduce_max(white, [1, 2])[:, None, None]

    @register.model
    def white():
        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
        model.objective = White()
        return model

    @register.data
    def squares():
        scenes = [make_scene(150, 230), make_scene(20, 100), make_scene(99, 61)]
        splits = dict.fromkeys(("train", "validation"), scenes)
        return muster.Data(muster.DataSpec((32, 32, 3), ["square"]), splits)

    return ["task=detection", "model=white", "data=squares", "trainer.steps=2", "run_dir=run"]


def test_every_object_is_found_once_and_whole(oracle, capsys):
    result = muster.train(*oracle, "task.tile_size=32", "task.tile_overlap=0.35")
    assert (result["metrics"]["AP"], result["examples"]["validation"]) == (pytest.approx(1), 3)
    scene = make_scene(300, 123)
    (found,) = muster.load("run").predict([scene["image"]])
    corners = sorted([x["box"]["ymin"], x["box"]["xmin"]] for x in found["objects"])
    assert corners == scene["boxes"][:, :2].tolist()
    assert "add task.tile_size=null" in refused(capsys, "export", "run")
    assert command("evaluate", "run", "task.tile_size=null", "task.tile_overlap=0.2") == 0


def test_tiles_cover_the_image_with_the_overlap():
    rng = np.random.default_rng(0)
    for side, length in rng.integers(32, 900, (200, 2)):
        starts = np.array(list_corners((side, 1), (length, 1), 0.25))[:, 0]
        assert (starts[0], starts[-1]) == (0, max(side - length, 0))
        assert (np.diff(starts) <= 0.75 * length + 1).all()


@pytest.mark.parametrize("names", [[], ["mosaic"]])
def test_a_training_crop_keeps_the_scale_and_its_boxes_follow(names):
    spec = muster.DataSpec((64, 64, 3), ["square"], facts={"max_objects": 30})
    task, sides = Detection(tile_size=32, train_transforms=names), []
    for seed in range(20):
        crop = task.prepare(make_scene(150, 230), spec, np.random.default_rng(seed))
        for top, left, bottom, right in crop["boxes"][crop["labels"] >= 0]:
            assert crop["input"][int((top + bottom) / 2), int((left + right) / 2), 0] > 200
            sides.append(bottom - top)
    assert 12 < max(sides) <= 16


def test_settings_that_cannot_apply_are_refused(oracle, capsys):
    assert "needs task.tile_size" in refused(capsys, *oracle, "task.tile_overlap=0.5")
    member = [*small_run("multitask"), "tasks.detection.task.tile_size=32"]
    assert "scored whole" in refused(capsys, *member, "tasks.detection.eval_batches=1")
