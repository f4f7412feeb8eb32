"""An export's in-graph processing, against Pillow, pycocotools and the host-side code."""

import io
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask
from support import shared_data

from muster import DataSpec, tf
from muster.contracts.serving import find_serving
from muster.data.io import images
from muster.data.structures import keypoints
from muster.tasks.classification.task import Classification
from muster.tasks.common.image_graph import decode
from muster.tasks.common.image_graph.resize import resize
from muster.tasks.detection.task import Detection
from muster.tasks.instance import masks
from muster.tasks.instance import serving as instance_serving
from muster.tasks.keypoint_action.task import KeypointAction
from muster.tasks.video.task import Video


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def host_and_graph(task, spec, name="serving_default"):
    """Returns a function that gives what the host and the graph prepare from an example."""
    serving = find_serving(task)(task, spec, {})
    signature = serving.signatures()[name]
    graph = tf.function(signature.prepare, autograph=False)
    graph = graph.get_concrete_function(dict(signature.inputs))

    def prepare_both(example):
        example = {**serving.blank(), **example}
        fields = signature.feed(example) if signature.feed else example
        inputs = {
            k: np.asarray(fields[k], x.dtype.as_numpy_dtype) for k, x in signature.inputs.items()
        }
        actual = graph({name: tf.constant(value) for name, value in inputs.items()})
        return task.prepare(example, spec, None), {k: x.numpy() for k, x in actual.items()}

    return prepare_both


@pytest.mark.parametrize("method", [Image.BILINEAR, Image.BICUBIC])
def test_resizing_is_pillows_to_the_bit(method):
    specs = [[None, None, 3], tf.uint8], [[2], tf.int32], [[2, 2], tf.float64]
    graph = tf.function(
        lambda x, size, box: resize(x, size, (box[0], box[1]), bicubic=method == Image.BICUBIC),
        autograph=False,
    )
    graph = graph.get_concrete_function(*(tf.TensorSpec(*spec) for spec in specs))
    rng = np.random.default_rng(0)
    for seed in range(150):
        shape, size = rng.integers(1, 90, (2, 2))
        box = (
            np.sort(rng.random((2, 2)), axis=0) * shape if seed % 2 else np.array([[0.0, 0], shape])
        )
        pixels = noise(*shape, 3, seed=seed)
        expected = Image.fromarray(pixels).resize(size[::-1], method, box[:, ::-1].ravel())
        actual = graph(tf.constant(pixels), tf.constant(size, tf.int32), tf.constant(box))
        np.testing.assert_array_equal(actual, expected, err_msg=f"seed {seed}")


@cache
def loader():
    def load(content, scale):
        return decode.from_file(content, lambda size: scale)

    specs = tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.float64)
    return tf.function(load, input_signature=specs, autograph=False)


def max_error(image, suffix, scale=1.0, **options):
    image.save(path := Path(f"image{suffix}"), **options)
    file = images.probe(path)
    pixels, size = loader()(path.read_bytes(), tf.constant(scale, tf.float64))
    expected = np.asarray(images.load(file, scale))
    assert (tuple(size.numpy()), pixels.shape) == (file.size, expected.shape)
    return np.abs(pixels.numpy().astype(int) - expected).max()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_files_are_turned_upright_and_shrunk_as_on_the_host(suffix):
    photo = Image.fromarray(noise(9, 13, 3)).resize((203, 131))
    for code, scale in zip(
        range(10), [1, 0.5, 0.49, 0.26, 0.2, 0.12, 0.3, 0.03, 2, 0.7], strict=True
    ):
        exif = Image.Exif()
        exif.endian = "<>"[code % 2]
        exif.update({ExifTags.Base.Make: "a camera", ExifTags.Base.Orientation: code})
        assert max_error(photo, suffix, scale, exif=exif.tobytes()) == 0, code


def test_every_kind_of_pixel_is_decoded_as_on_the_host():
    photo = Image.fromarray(noise(40, 50, 3))
    every_blend = np.stack([*[np.indices((256, 256))[0]] * 3, np.indices((256, 256))[1]], -1)
    rgba = Image.fromarray(every_blend.astype(np.uint8))
    deep = Image.fromarray(np.arange(2**16, dtype=np.uint16).reshape(256, 256))
    for image, suffix, options in [
        *((photo.convert(mode), ".png", {}) for mode in ("1", "L", "P")),
        *((rgba.convert(mode), ".png", {}) for mode in ("RGBA", "LA")),
        (photo.convert("P"), ".png", {"transparency": 3}),
        (photo.convert("L"), ".png", {"transparency": 128}),
        (photo.quantize(4), ".png", {"bits": 2}),
        (photo.quantize(4), ".png", {"bits": 2, "transparency": 1}),
        (deep, ".png", {}),
        (rgba, ".webp", {"lossless": True}),
        (photo, ".bmp", {}),
        (photo.convert("L"), ".jpg", {}),
        (photo, ".jpg", {"progressive": True, "subsampling": 1}),
        (photo, ".jpg", {"xmp": b'<rdf:Description tiff:Orientation="6"/>'}),
    ]:
        assert max_error(image, suffix, **options) == 0, (image.mode, suffix, options)
    assert max_error(Image.frombytes("CMYK", (20, 20), noise(20, 20, 4)), ".jpg") <= 1


def test_a_file_that_tensorflow_would_misread_is_refused():
    for kind in ("BMP", "GIF", "TIFF", None):
        content = io.BytesIO()
        if kind:
            Image.fromarray(noise(8, 8, 3)).convert("P").save(content, kind)
        assert not decode.is_decodable(content.getvalue())
        with pytest.raises(tf.errors.InvalidArgumentError, match="use the signature `pixels`"):
            loader()(content.getvalue(), tf.constant(1, tf.float64))


@pytest.mark.parametrize(
    ("task", "shape"),
    [
        (Classification(eval_crop=0.875), (48, 64, 3)),
        (Classification(), (224, 224, 1)),
        (Detection(), (96, 160, 3)),
    ],
)
def test_real_photos_reach_the_model_with_the_same_pixels(task, shape):
    photos = sorted(shared_data("images").glob("*/*.jpg"))[::80]
    photos += sorted(shared_data("coco_tiny").glob("train2017/*.jpg"))[:4]
    spec = DataSpec(shape, ("a", "b"), facts={"pixels": True, "max_objects": 1})
    field = "image" if isinstance(task, Detection) else "input"
    arrays = [noise(30, 70, channels) for channels in (1, 2, 3, 4)] + [
        noise(*shape),
        noise(1, 1, 3),
    ]
    for name, sources in (("serving_default", photos), ("pixels", arrays)):
        prepare_both = host_and_graph(task, spec, name)
        for source in sources:
            host, graph = prepare_both({field: source})
            for key, actual in graph.items():
                np.testing.assert_array_equal(actual.astype(host[key].dtype), host[key], key)


@pytest.mark.parametrize(
    "settings",
    [{"eval_clips": 3}, {"stride": 2, "eval_clips": 4, "eval_crops": 3, "eval_size": 20}],
)
def test_videos_are_cut_into_the_same_views(settings):
    prepare_both = host_and_graph(Video(**settings), DataSpec((6, 16, 18, 3), ("a", "b")))
    for length in range(1, 41):
        host, graph = prepare_both({"video": noise(length, 12 + length, 40 - length // 2, 3)})
        np.testing.assert_array_equal(graph["input"], host["input"], f"{length} frames")


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (keypoints.LAYOUTS["penn"], {}),
        (keypoints.LAYOUTS["coco"], {"normalise": "frame", "stride": 3}),
        (("a", "b", "c"), {"motion": False, "stride": 1}),
        ((), {}),
    ],
)
def test_sequences_become_the_same_channels(names, settings):
    task, frame = KeypointAction(**settings), (len(names), 2) if names else (5,)
    prepare_both = host_and_graph(
        task, task.survey(DataSpec((20, *frame), "ab", facts={"joints": names}), {})
    )
    rng = np.random.default_rng(0)
    for length in range(1, 60):
        values = rng.normal(300, 80, (length, *frame)).astype(np.float32)
        example = {"features": values}
        if names:
            visible = rng.random(values.shape[:2]) < rng.choice([0, 0.1, 0.6, 1], len(names)) * (
                length != 7
            )
            values[rng.random(values.shape) < 0.02] = np.nan
            example = {"keypoints": values, "visible": visible}
        host, graph = prepare_both(example)
        np.testing.assert_allclose(graph["input"], host["input"], 1e-3, 1e-3, err_msg=str(length))


def test_masks_are_pasted_as_on_the_host_and_encoded_as_coco_does():
    rng = np.random.default_rng(0)
    pasted = []
    for _ in range(20):
        size, probabilities = rng.integers(1, 300, 2), rng.random((6, 6), np.float32)
        box = (np.sort(rng.random((2, 2)), axis=0) * size).ravel().astype(np.float32)
        outputs = {"masks": probabilities[None, None], "boxes": box[None, None], "size": size[None]}
        pasted.append(
            instance_serving.paste_mask(tf.nest.map_structure(tf.constant, outputs), 0).numpy()
        )
        assert (
            np.count_nonzero(pasted[-1] != masks.paste_mask(probabilities, box, size.tolist())) <= 1
        )
    assert sum(mask.sum() for mask in pasted) > 1000
    uniform = [np.full(shape, value) for shape in ((1, 1), (1500, 1500)) for value in (True, False)]
    for mask in (*pasted, *uniform, rng.random((30, 20)) < 0.5):
        expected = coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"]
        assert instance_serving.encode_rle(tf.constant(mask)).numpy() == expected
