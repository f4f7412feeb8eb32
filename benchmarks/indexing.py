"""Indexing at scale: its growth, training's memory, and a COCO file of real size.

python benchmarks/indexing.py [scaling] [memory] [coco]

It writes about 1.5 GB of made-up data to the temporary folder. Each figure is from a new process.
"""

from __future__ import annotations

import io
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from common import ROOT, peak_gib, run, verdict
from PIL import Image

SIDE = 96
BOXES = [(4 + 5 * n, 6 + 3 * n, 40 + 5 * n, 50 + 3 * n) for n in range(7)]
CACHE_MIB, INDEX_KIB = 512, 4


def photos(count: int, size: tuple[int, int], padding: int = 0) -> Iterator[tuple[str, bytes]]:
    """Names and JPEGs. They differ after their last marker, which is enough for their hashes."""
    file = io.BytesIO()
    Image.new("RGB", size, "teal").save(file, "JPEG", optimize=True)
    for number in range(count):
        yield f"{number:012d}", file.getvalue() + str(number).encode() + bytes(padding)


def write_files(root: Path, count: int, suffix: str, text: str) -> None:
    for folder in ("images", "labels"):
        (root / folder).mkdir(parents=True)
    (root / "classes.txt").write_text("cell\n")
    for name, content in photos(count, (SIDE, SIDE)):
        (root / f"images/{name}.jpg").write_bytes(content)
        (root / f"labels/{name}{suffix}").write_text(text)


def write_voc(root: Path, count: int) -> None:
    one = "<object><name>cell</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax>"
    objects = "".join((one + "<ymax>{}</ymax></bndbox></object>").format(*box) for box in BOXES)
    write_files(root, count, ".xml", f"<annotation>{objects}</annotation>")


def write_yolo(root: Path, count: int) -> None:
    write_files(root, count, ".txt", "0 0.512345 0.487654 0.250000 0.312500\n" * len(BOXES))


def write_records(root: Path, count: int, padding: int = 0, name: str = "train") -> None:
    """In a new process, since this one's peak memory would count towards its children's."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(_write_records, (root, count, padding, name))


def _write_records(root: Path, count: int, padding: int, name: str) -> None:
    from muster import tf

    edges = zip(("xmin", "ymin", "xmax", "ymax"), np.transpose(BOXES) / SIDE, strict=True)
    features = {f"image/object/bbox/{key}": {"float_list": {"value": v}} for key, v in edges}
    features["image/object/class/label"] = {"int64_list": {"value": [1] * len(BOXES)}}
    example = tf.train.Example(features={"feature": features})
    root.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(root / f"{name}.record")) as writer:
        for _, content in photos(count, (SIDE, SIDE), padding):
            example.features.feature["image/encoded"].bytes_list.value[:] = [content]
            writer.write(example.SerializeToString())


def write_coco(root: Path, count: int, boxes: int | None = None, size: int = SIDE) -> Path:
    """With the fields of COCO 2017, and polygons of 31 points, which gives a file of its size."""
    (root / "train2017").mkdir(parents=True)
    (root / "annotations").mkdir()
    images = []
    for number, (name, content) in enumerate(photos(count, (size, size))):
        (root / f"train2017/{name}.jpg").write_bytes(content)
        image = {"license": 1, "file_name": f"{name}.jpg", "height": size, "width": size}
        links = dict.fromkeys(("coco_url", "flickr_url"), f"{'x' * 44}/{name}.jpg")
        images.append(image | links | {"date_captured": "2013-11-14 16:28:13", "id": number})
    rng, boxes = np.random.default_rng(0), boxes or len(BOXES) * count
    shapes = [
        json.dumps(
            {"segmentation": [rng.uniform(0, 640, 62).round(2).tolist()], "iscrowd": 0}
            | {"area": rng.uniform(10, 900), "category_id": int(rng.integers(1, 81))}
            | {"bbox": rng.uniform(1, size / 2, 4).round(2).tolist()},
            separators=(",", ": "),
        )[:-1]
        for _ in range(1000)
    ]
    categories = [{"supercategory": "x", "id": i, "name": f"class {i}"} for i in range(1, 81)]
    path = root / "annotations/instances_train2017.json"
    with path.open("w") as file:
        file.write(f'{{"info": {{}},"images": {json.dumps(images)},"annotations": [')
        for i, image in enumerate(rng.integers(count, size=boxes).tolist()):
            file.write(f'{"," * (i > 0)}{shapes[i % 1000]},"image_id": {image},"id": {i}}}')
        file.write(f'],"categories": {json.dumps(categories)}}}')
    return path


def measure(what: str, path: Path) -> dict[str, float]:
    """Runs `timed` in a new process."""
    time.sleep(2.1)  # Newer files are not cached.
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    program = [sys.executable, __file__, "--timed", what, str(path)]
    return dict(json.loads(subprocess.check_output(program, env=environment).splitlines()[-1]))


def timed(what: str, path: Path) -> None:
    """Leaves out the time of imports."""
    from pycocotools.coco import COCO

    from muster import tf
    from muster.tasks.detection.sources import boxes

    if what == "records":
        tf.constant(0)
    began, used = time.monotonic(), time.process_time()
    if what == "pycocotools":
        count = len((held := COCO(str(path))).imgs)
    else:
        count = len((held := boxes(None, path=path)).splits["train"])
    seconds, cpu = time.monotonic() - began, time.process_time() - used
    peak = peak_gib(resource.getrusage(resource.RUSAGE_SELF))
    print(json.dumps({"s": seconds, "cpu": cpu, "gib": peak, "images": count}), flush=True)
    os._exit(0 if held else 1)


def words(cost: dict[str, float]) -> str:
    return f"{cost['s']:.1f} s, {cost['cpu']:.1f} s of CPU, {cost['gib']:.2f} GiB"


def scaling(scratch: Path) -> bool:
    writers: dict[str, Callable[[Path, int], object]] = {
        "voc": write_voc,
        "yolo": write_yolo,
        "coco": write_coco,
        "records": write_records,
    }
    met = []
    for name, write in writers.items():
        costs = []
        for count in (2_000, 20_000):
            write(scratch / f"{name}-{count}", count)
            costs.append(measure(name, scratch / f"{name}-{count}"))
            assert costs[-1]["images"] == count
        few, many = (cost["cpu"] for cost in costs)
        text = f"{name}: 2,000 images in {few:.2f} s of CPU, 20,000 in {many:.2f} s"
        met.append(verdict(f"{text} ({many / few:.1f} times)", many / few < 13))
    return all(met)


def memory(scratch: Path) -> bool:
    """A whole epoch decodes every image. Without a bound, the larger set would take 790 MiB."""
    peaks, counts = [], (3_000, 30_000)
    for count in counts:
        write_records(root := scratch / f"memory-{count}", count, padding=10_000)
        write_records(root, 16, name="val")
        small = ["data.image_size=64", "model.channels=8", "model.max_level=4"]
        length = ["trainer.epochs=1", "trainer.batch_size=64", "trainer.eval_every=1000"]
        settings = [*small, *length, "task.scale_jitter=[1,1.5]", "schedule.warmup_steps=1"]
        cost = run("task=detection", f"data.path={root}", *settings, f"run_dir={root}-run")
        peaks.append(cost.peak_gib * 1024)
    cached = min(counts[0] * 3 * SIDE**2 / 2**20, CACHE_MIB)
    allowed = CACHE_MIB - cached + (counts[1] - counts[0]) * INDEX_KIB / 1024
    return verdict(
        f"training on 3,000 images peaks at {peaks[0]:.0f} MiB, and on 30,000 at {peaks[1]:.0f}; "
        f"the cache and {INDEX_KIB} KiB of index an image allow {allowed:.0f} more",
        peaks[1] - peaks[0] <= allowed,
    )


def coco(scratch: Path) -> bool:
    file = write_coco(root := scratch / "coco", 118_000, 860_000, size=64)
    print(f"      the file has {file.stat().st_size / 1e6:.0f} MB")
    first, second = measure("coco", root), measure("coco", root)
    file.touch()
    changed, peer = measure("coco", root), measure("pycocotools", file)
    assert {cost["images"] for cost in (first, second, changed, peer)} == {118_000}
    print(f"      pycocotools: {words(peer)}")
    print(f"      first launch, which also decodes every image: {words(first)}")
    return all(
        [
            verdict(f"a new file, known images: {words(changed)}", changed["cpu"] <= peer["cpu"]),
            verdict(f"second launch: {words(second)}", second["cpu"] < changed["cpu"] / 2),
        ]
    )


def main(names: list[str]) -> int:
    parts = {"scaling": scaling, "memory": memory, "coco": coco}
    met = []
    for name in names or parts:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["MUSTER_CACHE_DIR"] = f"{scratch}/cache"
            met.append(parts[name](Path(scratch)))
    return int(not all(met))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--timed"]:
        timed(sys.argv[2], Path(sys.argv[3]))
    sys.exit(main(sys.argv[1:]))
