from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from muster import DataError, Example, Outputs, Signature, Tensors, tf
from muster.data.discovery.file_index import FileIndex
from muster.data.formats import unlabelled
from muster.data.formats.classification import videos
from muster.data.io import images
from muster.data.io.video import FileReader, FolderReader
from muster.tasks.common.image_graph.resize import image_size, resize
from muster.tasks.common.labels import pictures
from muster.tasks.common.labels.serving import LabelServing
from muster.tasks.common.transforms import lists
from muster.tasks.video import clips
from muster.tasks.video.task import Video

_CACHE_BYTES = 64 * 2**20  # A longer video is decoded a second time, for its clips alone.


class VideoServing(LabelServing, task=Video):
    """Takes video files, folders of frames, and arrays. An export takes decoded frames."""

    suffixes = videos.SUFFIXES
    settings = ("task.eval_*", "task.stride", "data.decode_size")

    def blank(self) -> Example:
        return {"video": np.zeros(self.spec.input_shape, np.uint8), "label": 0}

    def listed(self, folder: Path, files: Sequence[Path]) -> Sequence[Path]:
        paths = list(videos.find(FileIndex(folder)))
        return [folder] if not paths and _frames_in(folder) else paths

    def read(self, source: Any) -> Example:
        if not isinstance(source, Path):
            frames = unlabelled.as_array(source)
            if frames.dtype != np.uint8 or frames.shape[3:] != (3,) or not frames.size:
                raise DataError("a video must be uint8 of the shape [frames, height, width, 3]")
            return {"video": frames}
        reader = FolderReader(source, _frames_in(source)) if source.is_dir() else FileReader(source)
        side = self.data.get("decode_size", "auto")
        side = round(1.5 * max(self.spec.input_shape[1:3])) if side == "auto" else side
        return {"video": videos.StoredVideo(reader, side, videos.MemoryBudget(_CACHE_BYTES))}

    def picture(self, example: Example, outputs: Outputs) -> np.ndarray:
        picture = self.task.depict(example, self.spec)
        return pictures.add_prediction(picture, outputs["probabilities"], self.spec)

    def signatures(self) -> Mapping[str, Signature]:
        lists.refuse_in_export(self.task.eval_transforms, "it transforms no videos")
        signature = Signature(
            {"frames": tf.TensorSpec([None, None, None, 3], tf.uint8)},
            lambda inputs: self._views(inputs["frames"]),
            lambda example: {"frames": example["video"][list(range(len(example["video"])))]},
        )
        return {"serving_default": signature}

    def trials(self, examples: Sequence[Example], scratch: Path) -> Sequence[Example]:
        """Adds two videos of noise: a short one in portrait, and a long one in landscape."""
        count, height, width, _ = self.spec.input_shape
        shapes = [(count // 2 + 1, 2 * height, width + 1), (3 * count + 1, height + 3, 2 * width)]
        rng = np.random.default_rng(0)
        noise = [{"video": rng.integers(256, size=(*s, 3), dtype=np.uint8)} for s in shapes]
        return [*examples, *noise]

    def _views(self, video: tf.Tensor) -> Tensors:
        """Does in the graph what `Video.prepare` does in evaluation."""
        count, shape = self.spec.input_shape[0], self.task.eval_shape(self.spec.input_shape[1:3])
        times = self._frame_indices(tf.cast(tf.shape(video)[0], tf.float64), count)
        frames, frame = tf.gather(video, tf.reshape(times, [-1])), image_size(video)
        # With the frames stacked as channels, one resize serves them all.
        height, width = tf.unstack(tf.shape(video)[1:3])
        stacked = tf.reshape(tf.transpose(frames, [1, 2, 0, 3]), [height, width, -1])
        target = tf.constant(shape, tf.float64)
        size = tf.minimum(target * tf.reduce_min(frame / target), frame)
        positions = clips.even_positions(self.task.eval_crops)
        starts = (tf.constant(position, tf.float64) * (frame - size) for position in positions)
        crops = [resize(stacked, shape, (at, tf.minimum(at + size, frame))) for at in starts]
        views = tf.reshape(tf.stack(crops), [len(crops), *shape, -1, 3])
        return {"input": tf.reshape(tf.transpose(views, [0, 3, 1, 2, 4]), [-1, count, *shape, 3])}

    def _frame_indices(self, length: tf.Tensor, count: int) -> tf.Tensor:
        stride, clip_count = self.task.stride, self.task.eval_clips
        if stride == "auto":
            positions = np.arange(count) + (np.arange(clip_count)[:, None] + 0.5) / clip_count
            return tf.cast(tf.constant(positions) * length // count, tf.int32)
        last_start = tf.maximum(length - 1 - (count - 1) * stride, 0)
        starts = tf.round(tf.constant(clips.even_positions(clip_count), tf.float64) * last_start)
        indices = tf.minimum(starts[:, None] + np.arange(count) * stride, length - 1)
        return tf.cast(indices, tf.int32)


def _frames_in(folder: Path) -> list[Path]:
    return sorted(FileIndex(folder).with_suffix(*images.SUFFIXES), key=videos.frame_order)
