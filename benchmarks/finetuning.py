"""Trains the fine-tuning recipes, and races the detector against `retinanet_r18` to AP 0.5."""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path

import learning
from harness.benchmark import Benchmark
from harness.measurement import Measurement, Measurements, Target
from harness.process import read_json, read_metrics, run_muster, split_arguments, start_muster

CLASSIFIER = "experiment=finetune_classifier data.path={data}/images data.folds=5"
DETECTOR = "experiment=finetune_detector data.path={data}/bccd"
SEMANTIC = "experiment=finetune_semantic data.path={data}/camvid data.ignore_label=11"
# The set has only a test split, which the last step alone is scored on.
TEXT = "experiment=finetune_text data.path={data}/banking77 trainer.eval_every=1000000"
SST2 = (
    "task=text model.pretrained=hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english "
    "data.path={data}/sst2/test.tsv trainer.steps=0"
)
GOAL, EVERY, TIMED_STEPS = 0.5, 25, 10


def measure_classifier(data: Path, scratch: Path) -> Measurements:
    usage = run_muster(*split_arguments(CLASSIFIER, data=data), f"sweep_dir={scratch}")
    scores = [trial["score"] for trial in read_json(scratch / "sweep.json")["trials"]]
    mean, spread = statistics.fmean(scores), (min(scores), max(scores))
    accuracy = Measurement(mean, "", spread, len(scores), Target(at_least=0.94))
    return {"accuracy": accuracy, "time": Measurement(usage.seconds, "s")}


def measure_detector(data: Path, scratch: Path) -> Measurements:
    usage = run_muster(*split_arguments(DETECTOR, data=data), f"run_dir={scratch}")
    run_muster("evaluate", scratch, "--split=test", "--checkpoint=last")
    last = read_json(scratch / "result.json")["metrics"]
    test = read_json(next(scratch.glob("evaluations/test-*/result.json")))["metrics"]
    return {
        "AP": Measurement(last["AP"], target=Target(at_least=0.60)),
        "AP50": Measurement(last["AP50"], target=Target(at_least=0.91)),
        **{f"test/{name}": Measurement(test[name]) for name in ("AP", "AP50")},
        "time": Measurement(usage.seconds, "s"),
    }


def measure_semantic(data: Path, scratch: Path) -> Measurements:
    usage = run_muster(*split_arguments(SEMANTIC, data=data), f"run_dir={scratch}")
    run_muster("evaluate", scratch, "--split=test", "--checkpoint=last")
    last = read_json(scratch / "result.json")["metrics"]
    test = read_json(next(scratch.glob("evaluations/test-*/result.json")))["metrics"]
    return {
        "mean_iou": Measurement(last["mean_iou"], target=Target(at_least=0.68)),
        "test/mean_iou": Measurement(test["mean_iou"]),
        "time": Measurement(usage.seconds, "s"),
    }


def measure_text(data: Path, scratch: Path) -> Measurements:
    usage = run_muster(*split_arguments(TEXT, data=data), f"run_dir={scratch}")
    accuracy = read_json(scratch / "result.json")["metrics"]["accuracy"]
    return {
        "accuracy": Measurement(accuracy, target=Target(at_least=0.93)),
        "time": Measurement(usage.seconds, "s"),
    }


def measure_sst2(data: Path, scratch: Path) -> Measurements:
    usage = run_muster(*split_arguments(SST2, data=data), f"run_dir={scratch}")
    correct = round(872 * read_json(scratch / "result.json")["metrics"]["accuracy"])
    return {
        "correct": Measurement(correct, target=Target(793, 795)),
        "time": Measurement(usage.seconds, "s"),
    }


def count_steps_to_goal(argv: list[str], folder: Path) -> int:
    """On a CPU this is the same in every run."""
    with start_muster(*argv, f"trainer.eval_every={EVERY}", f"run_dir={folder}") as process:
        while process.poll() is None:
            time.sleep(1)
            rows = read_metrics(folder) if (folder / "metrics.jsonl").exists() else []
            if steps := [row["step"] for row in rows if row.get("AP", 0) >= GOAL]:
                process.kill()
                return steps[0]
    raise SystemExit(f"It never reached AP {GOAL}: {' '.join(argv)}")


def measure_race(data: Path, scratch: Path) -> Measurements:
    lines = {"recipe": DETECTOR, "retinanet": learning.CASES["bccd"][0]}
    sides = {k: [*split_arguments(x, data=data), "trainer.pictures=0"] for k, x in lines.items()}
    steps = {name: count_steps_to_goal(argv, scratch / name) for name, argv in sides.items()}
    brief = [f"trainer.steps={TIMED_STEPS}", f"trainer.eval_every={TIMED_STEPS}"]
    ratios = []
    for pair in range(5):
        seconds = {}
        for name, argv in sides.items():
            folder = scratch / f"{name}{pair}"
            run_muster(*argv, *brief, "data.holdout=0.02", f"run_dir={folder}")
            examples = (
                steps[name] * read_json(folder / ".config.json")["config"]["trainer"]["batch_size"]
            )
            seconds[name] = examples / read_json(folder / "result.json")["timing"]["examples_per_s"]
        ratios.append(seconds["recipe"] / seconds["retinanet"])
    counts = {f"steps/{name}": Measurement(count) for name, count in steps.items()}
    return counts | {"ratio": Measurement.median(ratios, target=Target(at_most=0.6))}


PARTS = {
    "classifier": measure_classifier,
    "detector": measure_detector,
    "race": measure_race,
    "semantic": measure_semantic,
    "text": measure_text,
    "sst2": measure_sst2,
}


def measure(part: str, options: argparse.Namespace, scratch: Path) -> Measurements:
    return PARTS[part](options.data, scratch)


if __name__ == "__main__":
    Benchmark("finetuning", __doc__, PARTS, data=True).run(measure)
