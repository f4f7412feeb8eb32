"""Takes one step of each recipe, with its real model and input, on a few examples.

python benchmarks/recipes.py [RECIPE ...] [--data FOLDER]

`sizes` in place of a recipe counts the parameters of EfficientDet-D0 to D7.
"""

from __future__ import annotations

import argparse
import math
import shutil
import sys
import tempfile
from pathlib import Path

from common import DATA, ROOT, read, run, verdict
from overfit import first_four

# Only the batch shrinks. Pretrained weights would change no shape, so none are fetched.
COCO = "data.path={few}/coco model.pretrained=null trainer.batch_size=1"
VIDEO = "data.path={few}/videos trainer.batch_size=1 trainer.eval_batch_size=1 task.eval_clips=1"
CELLS = "data.path={few}/images data.image_size=32 trainer.batch_size=2"
SETTINGS = {
    # Tracing every operation of eight cells takes far longer than running them once.
    "darts_cifar10": f"{CELLS} trainer.eager=true",
    "cars_cifar10": f"{CELLS} trainer.eager=true",
    "nas_cell_cifar10": CELLS,
    "efficientdet_coco": COCO,
    "mask_rcnn_coco": COCO,
    "panoptic_fpn_coco": COCO,
    "retinanet_coco": COCO,
    "resnet50_imagenet": "data.path={few}/images trainer.batch_size=2",
    "resnet3d_kinetics": VIDEO,
    "slowonly_kinetics": VIDEO,
    "poem_penn_action": "data.path={data}/skeletons",
    "supervised_mnist": "",
    "multitask_joint": "tasks.detection.data.path={few}/coco "
    "tasks.classification.data.path={few}/images",
}
PUBLISHED_MILLIONS = (3.9, 6.6, 8.1, 12, 21, 34, 52, 52)


def few_examples(data: Path, folder: Path) -> None:
    """Small sets of photos with boxes, of photos in classes, and of videos."""
    first_four(data / "coco_tiny", folder / "coco")
    for source, target, count in (("images", "images", 5), ("videos/test", "videos", 2)):
        for group in sorted(path for path in (data / source).iterdir() if path.is_dir())[:2]:
            (folder / target / group.name).mkdir(parents=True)
            for file in sorted(group.iterdir())[:count]:
                shutil.copy(file, folder / target / group.name)


def step(name: str, data: Path, few: Path) -> bool:
    """Trains for a step, and evaluates."""
    words = [word.format(data=data, few=few) for word in SETTINGS[name].split()]
    cost = run(f"experiment={name}", *words, "trainer.steps=1", f"run_dir={few / name}")
    result = read(few / name / "result.json")
    text = f"{name}: {result['status']} in {cost.seconds:.0f} s and {cost.peak_gib:.1f} GiB"
    return verdict(text, result["step"] == 1 and math.isfinite(result["best"]["value"]))


def sizes() -> bool:
    """With 90 classes, as the published ones have."""
    from muster import DataSpec
    from muster.config.compose import Composer
    from muster.registry import entries, plugins

    plugins.load()
    met = []
    for number, published in enumerate(PUBLISHED_MILLIONS):
        config = Composer().compose([f"model=efficientdet_d{number}"]).config
        side = config["data"]["image_size"]
        model = entries.build(config, "model", DataSpec((side, side, 3), range(90)))
        count = sum(variable.shape.num_elements() for variable in model.trainable_weights)
        text = f"efficientdet_d{number}: {count:,} parameters, published as {published} million"
        met.append(verdict(text, float(f"{count / 1e6:.2g}") == published))
    return all(met)


def main() -> int:
    recipes = sorted(path.stem for path in (ROOT / "conf/experiment").glob("*.yaml"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="RECIPE", help=", ".join(recipes))
    parser.add_argument("--data", type=Path, default=DATA)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        few_examples(given.data, Path(scratch))
        met = [
            sizes() if name == "sizes" else step(name, given.data, Path(scratch))
            for name in given.names or [*recipes, "sizes"]
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
