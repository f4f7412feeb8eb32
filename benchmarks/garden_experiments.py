"""Takes a step and an evaluation of each Model Garden experiment, shrunken, on made-up records.

Each part is an experiment. It works if the run completes with a finite loss and a score.
"""

from __future__ import annotations

import argparse
import importlib
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness.benchmark import Benchmark
from harness.measurement import Measurement, Measurements
from harness.muster_internals import list_garden_experiments, write_small_garden_config
from harness.process import read_metrics

import muster

PROJECTS = {
    "darknet_classification": "yolo.common.registry_imports",
    "deep_mask_head_rcnn_resnetfpn_coco": "deepmac_maskrcnn.common.registry_imports",
    "bigbird/glue": "bigbird.experiment_configs",
    "movinet_kinetics600": "movinet.train",
}


def take_step(experiment: str, folder: Path) -> str:
    """Returns the cause of a failure, or nothing."""
    try:
        if experiment in PROJECTS:
            importlib.import_module(f"official.projects.{PROJECTS[experiment]}")
        file = write_small_garden_config(experiment, folder)
        argv = ["task=garden", f"task.experiment={experiment}", f"task.config={file}"]
        result = muster.train(*argv, f"run_dir={folder / 'run'}")
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if result["status"] != "completed":
        return str(result.get("error", result["status"]))
    values = read_metrics(folder / "run")[0]["loss"], result["best"]["value"]
    return "" if all(x is not None and math.isfinite(x) for x in values) else "It has no score."


def measure(part: str, options: argparse.Namespace, scratch: Path) -> Measurements:
    # Forking a process costs less than freeing a large model's graphs.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["muster", "official.common.registry_imports"])
    with ProcessPoolExecutor(1, context) as executor:
        cause = executor.submit(take_step, part, scratch).result()
    return {"works": Measurement(not cause, unit=cause)}


if __name__ == "__main__":
    Benchmark("garden_experiments", __doc__, [*list_garden_experiments(), *PROJECTS]).run(measure)
