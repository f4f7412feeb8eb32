"""Runs published models in timm and transformers. It needs their environment, and not Muster.

python reference.py outputs SOURCE PIXELS.npy OUTPUTS.npy
python reference.py top1 SOURCE IMAGENET_VAL
python reference.py store tests/models/pytorch_outputs.json
python reference.py store-text tests/models/pytorch_text_outputs.json
"""

import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from transformers.loss.loss_for_object_detection import ForObjectDetectionLoss

DETR = "facebook/detr-resnet-50"
# Each source's input sizes. The second ones make it resize its position embeddings.
STORED = {
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k": [(224, 224)],
    "timm/convnext_tiny.fb_in22k_ft_in1k": [(224, 224)],
    "timm/efficientnet_b0.ra_in1k": [(224, 224)],
    "timm/mobilenetv3_large_100.ra_in1k": [(224, 224)],
    "facebook/dinov2-small": [(224, 224), (112, 168)],
    "google/vit-base-patch16-224": [(224, 224), (96, 64)],
    "microsoft/resnet-50": [(224, 224)],
    DETR: [(160, 224)],
}
TEXT_MODELS = (
    *("sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"),
    *("google-bert/bert-base-uncased", "FacebookAI/roberta-base"),
)
PAIR = ("Crème brûlée isn't a DRINK.", "It costs 3,50 €!")


def compute_text_features(source: str) -> dict[str, list[float]]:
    """Returns a pair's token ids, and some of the means of its tokens."""
    inputs = transformers.AutoTokenizer.from_pretrained(source)(*PAIR, return_tensors="pt")
    means = (
        transformers.AutoModel.from_pretrained(source).eval()(**inputs).last_hidden_state.mean(1)
    )
    return {
        "ids": inputs["input_ids"][0].tolist(),
        "means": means[0, ::50].numpy().astype(float).round(5).tolist(),
    }


def compute_outputs(source: str, pixels: np.ndarray) -> np.ndarray:
    """Returns a row for each image: logits, DINOv2's features, or DETR's scores and boxes."""
    if source.startswith("timm/"):
        model = timm.create_model(f"hf_hub:{source}", pretrained=True).eval()
        mean, std = (model.pretrained_cfg[name] for name in ("mean", "std"))
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(source)
        mean, std = processor.image_mean, processor.image_std
    images = torch.tensor((pixels / 255 - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2)
    if source.startswith("timm/"):
        return model(images).numpy()
    if source == DETR:
        found = transformers.DetrForObjectDetection.from_pretrained(source).eval()(images)
        return torch.cat([found.pred_boxes, found.logits.softmax(-1)], -1).numpy()
    if "dinov2" in source:
        tokens = transformers.AutoModel.from_pretrained(source).eval()(images).last_hidden_state
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1).numpy()
    options = {"interpolate_pos_encoding": True} if "vit" in source else {}
    model = transformers.AutoModelForImageClassification.from_pretrained(source).eval()
    return model(images, **options).logits.numpy()


def measure_top1(source: str, folder: Path) -> float:
    model = timm.create_model(f"hf_hub:{source}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    rows = [line.split(", ") for line in (folder / "dataset.txt").read_text().splitlines()]
    hits = 0
    for start in range(0, len(rows), 10):
        files, labels = zip(*rows[start : start + 10], strict=True)
        images = torch.stack([transform(Image.open(folder / x).convert("RGB")) for x in files])
        hits += int((model(images).argmax(1) == torch.tensor(list(map(int, labels)))).sum())
    return hits / len(rows)


def compute_detr_losses() -> dict[str, float]:
    """For 3 images with 4, 0 and 7 objects, 3 decoder layers, 12 queries and 5 classes."""
    rng = np.random.default_rng(0)
    logits = torch.tensor(rng.normal(size=(3, 3, 12, 6)), dtype=torch.float32)
    boxes = torch.tensor(rng.uniform(0.1, 0.6, (3, 3, 12, 4)), dtype=torch.float32)
    truth, labels = rng.uniform(0.2, 0.4, (3, 7, 4)), rng.integers(5, size=(3, 7))
    targets = [
        {"class_labels": torch.tensor(y[:n]), "boxes": torch.tensor(x[:n], dtype=torch.float32)}
        for x, y, n in zip(truth, labels, (4, 0, 7), strict=True)
    ]
    config = transformers.DetrConfig.from_pretrained(DETR, num_labels=5, auxiliary_loss=True)
    config.decoder_layers = 3
    layers = logits.transpose(0, 1), boxes.transpose(0, 1)
    total, terms, _ = ForObjectDetectionLoss(
        logits[:, -1], targets, "cpu", boxes[:, -1], config, *layers
    )
    return {"total": float(total), **{k: float(x) for k, x in terms.items() if "loss" in k}}


def store(path: Path) -> None:
    stored: dict[str, object] = {"detr_losses": compute_detr_losses()}
    for source, sizes in STORED.items():
        for height, width in sizes:
            blocks = np.random.default_rng(0).integers(256, size=(1, height // 8, width // 8, 3))
            outputs = compute_outputs(source, blocks.repeat(8, 1).repeat(8, 2))[0]
            # Of DETR: a few queries' boxes, and their scores for a person and for no object.
            outputs = outputs[::20, [0, 1, 2, 3, 5, -1]] if source == DETR else outputs[::50]
            stored[f"{source} {height} {width}"] = outputs.astype(float).round(5).tolist()
    lines = (f" {json.dumps(name)}: {json.dumps(values)}" for name, values in stored.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    match sys.argv[1:]:
        case ["outputs", source, pixels, outputs]:
            np.save(outputs, compute_outputs(source, np.load(pixels)))
        case ["top1", source, folder]:
            print(measure_top1(source, Path(folder)))
        case ["store-text", path]:
            features = {source: compute_text_features(source) for source in TEXT_MODELS}
            Path(path).write_text(json.dumps({"pair": PAIR, "features": features}) + "\n")
        case ["store", path]:
            store(Path(path))
        case _:
            sys.exit(__doc__)
