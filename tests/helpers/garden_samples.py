"""Made-up records for each of Model Garden's Tasks, and changes that make any experiment tiny.

The changes name only local files, one device, and no preemption handler.
"""

import io
import json
import re

import numpy as np
import yaml
from PIL import Image

from muster import tf
from muster.tasks.garden.settings.params import Params, unflatten
from muster.tasks.garden.settings.schema import load_schema

CLASSES, SIDE, TOKENS, EXAMPLES = 3, 64, 16, 8
WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat", "who", "big", "red", "hill"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "?", *WORDS]

# By a pattern for the end of a key.
_SMALL = {
    r"train_steps|(steps_per_loop|summary_interval)": 1,
    r"(validation|checkpoint)_interval": 1000,
    r"validation_steps": -1,
    r"preemption_on_demand_checkpoint": False,
    r"distribution_strategy": "one_device",
    r"enable_xla": False,
    r"mixed_precision_dtype|_data\.dtype": "float32",
    r"init_checkpoint|tfds_name|hub_module_url": "",
    r"annotation_file": None,
    r"global_batch_size": 2,
    r"validation_data\.is_training": False,
    r"shuffle_buffer_size": 4,
    r"model\.num_classes|_data\.num_classes": CLASSES,
    r"\.input_size": [SIDE, SIDE, 3],
    r"_data\.(output_size|groundtruth_padded_size)": [SIDE, SIDE],
    r"_data\.crop_size|pool_kernel_size": [],
    r"\.resnet\.model_id": 10,
    r"\.resnet\.depth_multiplier": 0.25,
    r"dilated_resnet\.model_id": 50,
    r"revnet\.model_id": 38,
    r"spinenet(_mobile)?\.model_id": "49S",
    r"vit\.model_name": "vit-ti16",
    r"num_filters|fc_dims": 8,
    r"head\.num_convs|num_layers|num_(en|de)coder_layers": 1,
    r"(pre|test_pre)_nms_top_k|num_proposals": 50,
    r"num_sampled_rois|num_sampled_masks|max_num_detections": 8,
    r"feature_shape": [4, 32, 32, 3],
    r"min_image_size": 40,
    r"num_test_(clips|crops)": 1,
    r"(encoder|former)\.\w*\.?(hidden_size|intermediate_size)|(en|de)coder\.intermediate_size": 16,
    r"embedding_width": 16,
    r"bigbird\.block_size": 2,
    r"bigbird\.num_rand_blocks": 1,
    r"num_attention_heads": 2,
    r"vocab_size": len(VOCABULARY),
    r"seq_length|sequence_length|max_position_embeddings": TOKENS,
    r"max_predictions_per_seq|num_masked_tokens": 2,
    r"seq_bucket_lengths": [TOKENS // 2, TOKENS],
    r"doc_stride|query_length|decode_max_length|doc_batch_size": 4,
    r"class_names": ["O", "B-X", "I-X"],
    r"text_fields": ["text"],
    r"(polynomial)\.decay_steps": 100,
}


def shrink(experiment, folder):
    """Writes the experiment's records in the folder, and returns its changes by dotted key."""
    params = Params(load_schema(experiment), {})
    active, classes = params.list_active(), " ".join(params.schema.config_classes)
    changes = {
        key: value
        for key in active
        for pattern, value in _SMALL.items()
        if re.search(rf"(?:{pattern})$", key) and "audio" not in key
    }
    if active.get("task.model.max_level") == 7:  # That level has a stride of 128.
        changes["task.model.input_size"] = [128, 128, 3]
        changes |= {f"task.{x}_data.output_size": [128, 128] for x in ("train", "validation")}
    for key in (key for key in active if key.endswith("warmup_steps") and active[key] is None):
        changes[key] = 2
    for key in (key for key in active if key.endswith("initial_learning_rate") and not active[key]):
        changes[key] = 0.01
    if "task.model.cls_heads" in active:
        changes["task.model.cls_heads"] = [{**active["task.model.cls_heads"][0], "inner_dim": 16}]
    is_text = "task.train_data.vocab_file_path" in active or "task.train_data.text_fields" in active
    write = _write_texts if is_text else _write_tokens
    for name, writer in _WRITERS.items():
        write = writer if name in classes else write
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    for seed, split in enumerate(("train", "validation")):
        path = folder / f"{split}.tfrecord"
        own = {"input_path": str(path), "vocab_file": str(folder / "vocab.txt")}
        own |= {"vocab_file_path": own["vocab_file"], "num_examples": EXAMPLES}
        changes |= {f"task.{split}_data.{name}": value for name, value in own.items()}
        changes |= write(path, np.random.default_rng(seed), split, classes) or {}
    return {key: value for key, value in changes.items() if key in active}


def write_yaml(path, changes):
    path.write_text(yaml.safe_dump(unflatten(changes)))
    return path


def _to_features(values):
    features = {}
    for key, value in values.items():
        items = [value] if isinstance(value, bytes) else np.ravel(np.array(value, object)).tolist()
        kind = {bytes: "bytes_list", float: "float_list"}.get(type(items[0]), "int64_list")
        features[key] = {kind: {"value": items}}
    return {"feature": features}


def _write(path, examples):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for example in examples:
            if isinstance(example, dict):
                example = tf.train.Example(features=_to_features(example))
            writer.write(example.SerializeToString())


def _encode(pixels, kind):
    Image.fromarray(pixels.astype(np.uint8)).save(content := io.BytesIO(), kind)
    return content.getvalue()


def _write_images(path, rng, split, classes):
    """Each is a bright box on noise, with its class, its mask and a semantic mask."""
    examples, annotations, is_detector = [], [], bool(re.search("RCNN|Retina|Detr", classes))
    for number in range(1, EXAMPLES + 1):
        label = number % (CLASSES - 1) + 1
        top, left = rng.integers(0, SIDE // 4, 2).tolist()
        bottom, right = rng.integers(3 * SIDE // 4, SIDE, 2).tolist()
        mask, pixels = np.zeros((SIDE, SIDE), int), rng.integers(0, 99, (SIDE, SIDE, 3))
        mask[top:bottom, left:right] = 1
        pixels[..., label] += 150 * mask
        sides = {"ymin": top, "xmin": left, "ymax": bottom, "xmax": right}
        examples.append(
            {
                "image/encoded": _encode(pixels, "JPEG"),
                "image/height": SIDE,
                "image/width": SIDE,
                "image/source_id": str(number).encode(),
                "image/class/label": label,
                "image/segmentation/class/encoded": _encode(mask * label, "PNG"),
                "image/object/class/label": label,
                "image/object/mask": _encode(mask, "PNG"),
                **{f"image/object/bbox/{name}": side / SIDE for name, side in sides.items()},
            }
        )
        annotations.append(
            {"id": number, "image_id": number, "category_id": label, "iscrowd": 0}
            | {"bbox": [left, top, right - left, bottom - top], "area": int(mask.sum())}
            | {"segmentation": [[left, top, right, top, right, bottom, left, bottom]]}
        )
    _write(path, examples)
    if not (is_detector and split == "validation"):
        return {}
    images = [{"id": x["id"], "height": SIDE, "width": SIDE} for x in annotations]
    coco = {"info": {}, "images": images, "annotations": annotations}
    coco["categories"] = [{"id": label} for label in range(1, CLASSES)]
    path.with_suffix(".json").write_text(json.dumps(coco))
    return {"task.annotation_file": str(path.with_suffix(".json"))}


def _write_videos(path, rng, split, classes):
    def make(number):
        frames = [_encode(rng.integers(0, 255, (48, 48, 3)), "JPEG") for _ in range(8)]
        features = [{"bytes_list": {"value": [frame]}} for frame in frames]
        return tf.train.SequenceExample(
            context=_to_features({"clip/label/index": number % CLASSES}),
            feature_lists={"feature_list": {"image/encoded": {"feature": features}}},
        )

    _write(path, map(make, range(EXAMPLES)))


def _write_tokens(path, rng, split, classes):
    def make(number):
        return {
            "input_ids": rng.integers(5, len(VOCABULARY), TOKENS).tolist(),
            "input_mask": [1] * TOKENS,
            "segment_ids": [0] * TOKENS,
            "label_ids": rng.integers(0, CLASSES, TOKENS if "Tagging" in classes else 1).tolist(),
            "masked_lm_positions": [1, 3],
            "masked_lm_ids": [7, 8],
            "masked_lm_weights": [1.0, 1.0],
            "next_sentence_labels": number % 2,
            "start_positions": 1,
            "end_positions": 2,
        }

    _write(path, map(make, range(EXAMPLES)))


def _make_sentence(rng):
    return " ".join(rng.choice(WORDS, 3))


def _write_texts(path, rng, split, classes):
    texts = (". ".join(_make_sentence(rng) for _ in range(4)) + "." for _ in range(EXAMPLES))
    _write(path, ({"text": x.encode(), "label": i % CLASSES} for i, x in enumerate(texts)))


def _write_questions(path, rng, split, classes):
    if split == "train":
        return _write_tokens(path, rng, split, classes)
    answers = [{"text": "cat", "answer_start": 4}]
    questions = [{"id": str(i), "question": "who sat ?", "answers": answers} for i in range(3)]
    paragraph = {"context": "the cat sat on a mat", "qas": questions}
    path.write_text(json.dumps({"version": "1.1", "data": [{"paragraphs": [paragraph]}]}))
    return None


def _write_translations(path, rng, split, classes):
    import sentencepiece

    pairs = [{name: _make_sentence(rng).encode() for name in ("en", "de")} for _ in range(EXAMPLES)]
    _write(path, pairs)
    with open(model := path.with_name("pieces.model"), "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(WORDS),
            model_writer=file,
            model_type="word",
            vocab_size=len(WORDS) + 3,
            minloglevel=2,
            **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
        )
    tokens_per_batch = 2 * TOKENS
    return {
        "task.sentencepiece_model_path": str(model),
        "task.train_data.global_batch_size": tokens_per_batch,
    }


_WRITERS = {
    **dict.fromkeys(["ImageClass", "RetinaNet", "RCNN", "Segmentation", "Detr"], _write_images),
    "VideoClassification": _write_videos,
    "QuestionAnswering": _write_questions,
    "Translation": _write_translations,
}
