from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from muster import DataError, Example, Outputs, Signature, Tensors, tf, truncate_list
from muster.data.formats.keypoints import readers
from muster.data.formats.keypoints.dataset import source_shape
from muster.data.formats.keypoints.readers import Record
from muster.data.formats.keypoints.validation import SequenceSettings
from muster.data.structures import keypoints
from muster.tasks.common.labels.pictures import add_prediction
from muster.tasks.common.labels.serving import LabelServing
from muster.tasks.common.transforms import lists
from muster.tasks.keypoint_action import pictures
from muster.tasks.keypoint_action.preprocess import MOTION_GAIN, TORSO_SIZE, visible_joints
from muster.tasks.keypoint_action.task import KeypointAction, joint_names


class KeypointServing(LabelServing, task=KeypointAction):
    """Takes files in the training formats, with or without labels, or one sequence's arrays."""

    settings = (
        "data.joints",
        "data.fields",
        "data.min_confidence",
        "data.feature_size",
        "task.eval_transforms*",
    )

    def blank(self) -> Example:
        return {self._field: np.zeros(source_shape(self.spec), np.float32), "label": 0}

    def listed(self, folder: Path, files: Sequence[Path]) -> Sequence[Path]:
        return list(filter(readers.format_of, files))

    def read(self, source: Any) -> Example | Sequence[Example | DataError]:
        if not isinstance(source, Path):
            record = source if isinstance(source, Mapping) else {self._field: source}
            examples = [self._parse(lambda: {**record, "label": 0})]
        elif readers.format_of(source):
            fields = self.data.get("fields") if source.suffix.lower() != ".mat" else None
            stored = list(readers.iter_sequences(source, fields or {}, None, labelled=False))
            examples = [self._parse(one.load) for one in stored]
            if not stored or stored[0].position:
                return examples
        else:
            raise DataError("not a .mat, .npz or .tfrecord file")
        if isinstance(examples[0], DataError):
            raise examples[0]
        return examples[0]

    def draws(self) -> bool:
        return bool(self._joints)

    def picture(self, example: Example, outputs: Outputs) -> np.ndarray:
        picture = pictures.draw_sequence(example, keypoints.layout(self._joints))
        return add_prediction(picture, outputs["probabilities"], self.spec)

    def signatures(self) -> Mapping[str, Signature]:
        lists.refuse_in_export(self.task.eval_transforms, "it transforms no poses")
        inputs = {self._field: tf.TensorSpec([None, *source_shape(self.spec)[1:]])}
        if not self._joints:
            return {"serving_default": Signature(inputs, self._preprocess)}
        inputs["visible"] = tf.TensorSpec([None, len(self._joints)])
        signature = Signature(
            inputs, self._preprocess, lambda x: {**x, "visible": visible_joints(x)}
        )
        return {"serving_default": signature}

    def trials(self, examples: Sequence[Example], scratch: Path) -> Sequence[Example]:
        """Adds a short and an overlong sequence of noise, with some joints invisible."""
        rng, (frames, *frame) = np.random.default_rng(0), source_shape(self.spec)
        noise = [rng.normal(size=(n, *frame)).astype(np.float32) for n in (5, 2 * frames + 1)]
        synthetic = [{self._field: x, "visible": rng.random(x.shape[:2]) > 0.3} for x in noise]
        return [*examples, *synthetic]

    @property
    def _joints(self) -> tuple[str, ...]:
        return joint_names(self.spec)

    @property
    def _field(self) -> str:
        return "keypoints" if self._joints else "features"

    def _parse(self, load: Callable[[], Record]) -> Example | DataError:
        """Reorders a record's joints to match the run's. Unnamed ones are assumed to match."""
        setting, width = self.data.get("joints", "auto"), source_shape(self.spec)[1]
        names = keypoints.LAYOUTS.get(setting) if isinstance(setting, str) else tuple(setting)
        size = self.data.get("feature_size") or width
        try:
            if self._field not in (record := load()):
                raise ValueError(f"the run needs {self._field}")
            if not (names or "joints" in record):
                shape = np.shape(record[self._field])
                names = None if len(shape) == 3 and shape[1] != len(self._joints) else self._joints
            clip = SequenceSettings(names, size, self.data.get("min_confidence", 0.0)).parse(record)
        except ValueError as error:
            return DataError(str(error))
        if not self._joints:
            fits = clip.shape[1] == width
            return clip.arrays if fits else DataError(f"the run has {width} features in a frame")
        if missing := [name for name in self._joints if name not in clip.joints]:
            return DataError(f"it lacks the joints {truncate_list(missing)}")
        order = [clip.joints.index(name) for name in self._joints]
        return {name: array[:, order] for name, array in clip.arrays.items()}

    def _preprocess(self, inputs: Tensors) -> Tensors:
        task, slots, values = self.task, self.spec.input_shape[0], inputs[self._field]
        kept = _sample_frames(tf.shape(values)[0], task.stride, slots)
        values = tf.gather(values, kept)
        if self._joints:
            finite = tf.reduce_all(tf.math.is_finite(values), axis=-1)
            visible = finite & (tf.gather(inputs["visible"], kept) > 0)
            layout, one_scale = keypoints.layout(self._joints), task.normalise == "sequence"
            values = _pose_channels(values, visible, layout, one_scale, task.motion)
        marked = tf.pad(values, [[0, 0], [0, 1]], constant_values=1.0)
        return {"input": tf.pad(marked, [[0, slots - tf.size(kept)], [0, 0]])}


def _sample_frames(length: tf.Tensor, stride: int, slots: int) -> tf.Tensor:
    """Does in the graph what `preprocess.sample_frames` does in evaluation."""
    count = (length + stride - 1) // stride
    even_step = tf.cast(length, tf.float64) / tf.cast(tf.minimum(count, slots), tf.float64)
    step = tf.where(count > slots, even_step, stride)
    kept = tf.cast(tf.range(tf.minimum(count, slots)), tf.float64) * step
    return tf.minimum(tf.cast(kept, tf.int32), length - 1)


def _pose_channels(
    points: tf.Tensor, visible: tf.Tensor, layout: keypoints.Layout, one_scale: bool, motion: bool
) -> tf.Tensor:
    """Does in the graph what `normalise_poses` and `build_channels` in `preprocess` do."""
    flags = tf.cast(visible, tf.float32)[..., None]
    ever_visible, joints = tf.reduce_max(flags, axis=0), np.arange(points.shape[1])[:, None]
    filled = _interpolate(tf.where(visible[..., None], points, 0.0), visible)
    hips, torso = (ever_visible * np.isin(joints, part) for part in (layout.hips, layout.torso))
    centred_on = tf.where(tf.reduce_max(hips) > 0, hips, ever_visible)
    centre = tf.reduce_sum(filled * centred_on, 1) / tf.maximum(tf.reduce_sum(centred_on), 1)
    offsets = filled - centre[:, None]
    corners, known = (tf.gather(x, layout.torso or [0], axis=-2) for x in (filled, torso))
    spans = tf.norm(corners[:, :, None] - corners[:, None], axis=-1) * known * known[:, 0]
    size = tf.reduce_max(spans, axis=[1, 2])
    reach = tf.reduce_max(tf.norm(offsets * ever_visible, axis=-1), axis=1)
    size = tf.where(size > reach / 10, size, reach)
    if one_scale:
        size = tf.maximum(tf.sort(size)[tf.size(size) // 2], reach / 10)
    scale = tf.math.divide_no_nan(TORSO_SIZE, size)[:, None]
    poses = offsets * flags * scale[:, None]
    parts = [poses, flags]
    if motion:
        steps = (poses - _previous(poses)) * flags * _previous(flags)
        parts += [steps * MOTION_GAIN, (centre - _previous(centre)) * scale * MOTION_GAIN]
    return tf.concat([tf.reshape(part, [tf.shape(points)[0], -1]) for part in parts], axis=1)


def _previous(frames: tf.Tensor) -> tf.Tensor:
    return tf.concat([frames[:1], frames[:-1]], axis=0)


def _interpolate(points: tf.Tensor, visible: tf.Tensor) -> tf.Tensor:
    count = tf.shape(visible)[0]
    by_joint, times = tf.transpose(points, [1, 0, 2]), tf.range(count)
    counts = tf.cumsum(tf.cast(tf.transpose(visible), tf.int32), axis=1)
    # A joint's n-th visible frame is where its running count of visible frames reaches n.
    last, following = (
        tf.searchsorted(counts, tf.minimum(tf.maximum(n, 1), counts[:, -1:]))
        for n in (counts, counts + 1)
    )
    fraction = tf.math.divide_no_nan(*(tf.cast(x - last, tf.float32) for x in (times, following)))
    start, end = (tf.gather(by_joint, frames, batch_dims=1) for frames in (last, following))
    return tf.transpose(start + (end - start) * fraction[..., None], [1, 0, 2])
