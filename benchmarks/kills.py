"""Kills a run with SIGKILL again and again, and compares its end with an unbroken run's.

    python benchmarks/kills.py [--kills 20]

Every other kill waits for a checkpoint to be half written. This file is also the plug-in that
puts Keras's stock dropout into the detector.
"""

from __future__ import annotations

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import read, run, start, verdict

from muster import keras, register, tf

SETTINGS = """
task=detection data=scenes data.validation=8 data.image_size=48 task.flip=true
model.backbone=with_dropout model.channels=8 model.max_level=3 precision=float16
trainer.average=ema trainer.accumulate=2 trainer.batch_size=2
trainer.log_every=4 trainer.checkpoint_every=3 trainer.eval_every=50
""".split()  # noqa: SIM905 (as it would be typed)


@register.backbone
def with_dropout(images: tf.Tensor) -> dict[int, tf.Tensor]:
    """Three strided convolutions, each with batch norm and dropout."""
    levels = {0: images}
    for level in (1, 2, 3):
        x = keras.layers.Conv2D(8, 3, 2, "same", activation="relu")(levels[level - 1])
        levels[level] = keras.layers.Dropout(0.2)(keras.layers.BatchNormalization()(x))
    return levels


def newest(folder: Path) -> tuple[int, bool]:
    """The newest checkpoint's step, and whether it is whole."""
    found = max((folder / "checkpoints").glob("step-*"), default=None)
    return (int(found.name[5:]), (found / "checkpoint.json").exists()) if found else (0, True)


def rows(folder: Path) -> list[dict[str, Any]]:
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"steps_per_s": 0, "s_per_batch": 0} for line in lines]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kills = parser.parse_args().kills
    argv = ["--plugin", __file__, *SETTINGS, f"trainer.steps={25 * kills + 50}"]
    rng, in_saves = random.Random(0), 0
    with tempfile.TemporaryDirectory() as scratch:
        broken, whole = Path(scratch, "broken"), Path(scratch, "whole")
        for kill in range(kills):
            process = start(*argv, f"run_dir={broken}")
            goal = newest(broken)[0] + rng.randint(1, 12)
            while process.poll() is None:
                step, finished = newest(broken)
                if step >= goal and not (kill % 2 and finished):
                    break
                time.sleep(0.0003)
            time.sleep(0 if kill % 2 else rng.uniform(0, 0.06))
            process.kill()
            if process.wait() != -9:
                sys.exit(f"The run ended by itself, before kill {kill + 1}.")
            in_saves += not newest(broken)[1]
        run("resume", broken)
        run(*argv, f"run_dir={whole}")
        hashes = {read(folder / "result.json")["weights_sha256"] for folder in (broken, whole)}
        met = [
            verdict(f"{kills} kills, {in_saves} of them during a save", in_saves > 0),
            verdict(f"weights_sha256: {', '.join(hashes)}", len(hashes) == 1),
            verdict(f"metrics.jsonl: {len(rows(broken))} equal rows", rows(broken) == rows(whole)),
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
