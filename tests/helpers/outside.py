"""Scores exports as a stranger would, in a process that cannot import Muster.

For ONNX, it cannot import TensorFlow either.

python outside.py JOBS.pickle prints each job's figures as JSON. `held_out.py` writes the jobs.
"""

import contextlib
import io
import json
import pickle
import runpy
import sys
from collections import Counter
from pathlib import Path

sys.modules["muster"] = None

import numpy as np  # noqa: E402
from PIL import Image, ImageOps  # noqa: E402
from pycocotools import mask as rle  # noqa: E402


def saved_model(folder):
    import tensorflow as tf

    model = tf.saved_model.load(folder)

    def call(example):
        inputs = dict(example["inputs"])
        if "image" in inputs:
            inputs["image"] = Path(inputs["image"]).read_bytes()
        if isinstance(inputs.get("frames"), str):
            inputs["frames"] = frames(inputs["frames"], example["side"])
        signature = model.signatures["pixels" if "pixels" in inputs else "serving_default"]
        specs = signature.structured_input_signature[1]
        given = {name: tf.constant([x], specs[name].dtype) for name, x in inputs.items()}
        return {name: rows.numpy()[0] for name, rows in signature(**given).items()}

    return call


def frames(path, side):
    """As docs/guides/export.md decodes a video."""
    import av

    with av.open(path) as video:
        decoded = list(video.decode(video=0))
    scale = min(side / min(decoded[0].width, decoded[0].height), 1)
    size = round(decoded[0].width * scale), round(decoded[0].height * scale)
    return np.stack(
        [f.reformat(*size, "rgb24", interpolation="AREA").to_ndarray() for f in decoded]
    )


def litert(folder):
    model = runpy.run_path(Path(__file__).parents[2] / "examples" / "lite.py")["Lite"](folder)

    def call(example):
        if (file := example["inputs"].get("image")) is None:
            Image.fromarray(example["inputs"]["pixels"]).save(file := io.BytesIO(), "PNG")
        return model(file)

    return call


def onnx(folder):
    assert "tensorflow" not in sys.modules or sys.modules["tensorflow"] is None
    sys.modules["tensorflow"] = None
    import onnxruntime

    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    names = [x.name for x in session.get_outputs()]
    columns = json.loads(Path(folder, "export.json").read_text())["signatures"]["serving_default"][
        "inputs"
    ]

    def call(example):
        inputs = example.get("inputs") or dict(zip(columns, example["cells"], strict=True))
        if "image" in inputs:
            inputs = {"pixels": ImageOps.exif_transpose(Image.open(inputs["image"])).convert("RGB")}
        rows = session.run(names, {name: np.asarray(x)[None] for name, x in inputs.items()})
        outputs = {name: x[0] for name, x in zip(names, rows, strict=True)}
        for name, x in outputs.items():  # They take the SavedModel's form.
            if name.endswith("masks"):
                outputs[name] = [
                    rle.encode(np.asfortranarray(mask, np.uint8))["counts"] for mask in x
                ]
            elif "class" in name and "id" not in name:
                outputs[name] = np.char.encode(np.asarray(x, str)).tolist()
        return outputs

    return call


def mean_iou(examples, outputs):
    from sklearn.metrics import jaccard_score

    truth, found = (
        np.concatenate([x["mask"].ravel() for x in side]) for side in (examples, outputs)
    )
    return jaccard_score(truth[truth >= 0], found[truth >= 0], average="macro")


def average_precision(examples, outputs, kind):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    names = sorted({one["class"] for example in examples for one in example["objects"]})
    objects, found = [], []
    for number, (example, output) in enumerate(zip(examples, outputs, strict=True)):
        for one in example["objects"]:
            ids = {"id": len(objects) + 1, "category_id": names.index(one["class"])}
            objects.append({**one, **ids, "image_id": number})
        for place in range(output["count"]):
            if (name := output["classes"][place].decode()) in names:
                top, left, bottom, right = output["boxes"][place].tolist()
                shape = {"bbox": [left, top, right - left, bottom - top]}
                if kind == "segm":
                    counts = output["masks"][place]
                    shape = {"segmentation": {"size": output["size"].tolist(), "counts": counts}}
                ids = {"image_id": number, "category_id": names.index(name)}
                found.append({**shape, **ids, "score": float(output["scores"][place])})
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": i, **example["size"]} for i, example in enumerate(examples)],
        "categories": [{"id": i} for i in range(len(names))],
        "annotations": objects,
    }
    truth.createIndex()
    scorer = COCOeval(truth, truth.loadRes(found), kind)
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return scorer.stats[0]


def panoptic_quality(examples, outputs):
    """For data that has no crowds."""
    overlap, weight = Counter(), Counter()
    for example, output in zip(examples, outputs, strict=True):
        true = [(name, rle.decode(mask) > 0) for name, mask in example["segments"]]
        void = ~np.any([mask for _, mask in true], axis=0)
        weight.update({name: sum(n == name for n, _ in true) / 2 for name, _ in true})
        for place in range(output["segment_count"]):
            name, counts = output["segment_classes"][place].decode(), output["segment_masks"][place]
            mask = rle.decode({"size": output["size"].tolist(), "counts": counts}) > 0
            ious = [(mask & m).sum() / (mask & ~void | m).sum() for n, m in true if n == name]
            hit = max(ious, default=0) > 0.5
            overlap[name] += max(ious) if hit else 0
            weight[name] += 0.5 * (hit or (mask & void).sum() <= mask.sum() / 2)
    return np.mean([overlap[name] / total for name, total in weight.items() if total])


def figures(job):
    call = {"litert": litert, "onnx": onnx, "savedmodel": saved_model}[job["kind"]](job["folder"])
    examples = job["examples"]
    outputs = [call(example) for example in examples]
    if "mask" in examples[0]:
        return {"mean_iou": mean_iou(examples, outputs)}
    if "value" in examples[0]:
        errors = [o["output"] - e["value"] for e, o in zip(examples, outputs, strict=True)]
        return {"rmse": np.sqrt(np.mean(np.square(errors)))}
    if "objects" not in examples[0]:
        hits = [o["class"].decode() == e["class"] for e, o in zip(examples, outputs, strict=True)]
        return {"accuracy": np.mean(hits)}
    found = {"AP": average_precision(examples, outputs, "bbox")}
    if "masks" in outputs[0]:
        found["mask_AP"] = average_precision(examples, outputs, "segm")
    if "segment_masks" in outputs[0]:
        found["PQ"] = panoptic_quality(examples, outputs)
    return found


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        results = [figures(job) for job in pickle.loads(Path(sys.argv[1]).read_bytes())]
    print(json.dumps(results))
