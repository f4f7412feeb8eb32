"""How each side is launched, and what it prints when it has got somewhere."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from common import ROOT

from race.clock import Launch
from race.workloads import Workload

RATE = 0.001


@dataclass(frozen=True)
class Track:
    """What all sides share.

    Attributes:
        data: The folder of the real data sets.
        scratch: Holds the TFRecords and the runs.
        device: cpu, gpu or tpu.
        precision: float32 or bfloat16.
    """

    data: Path
    scratch: Path
    device: str
    precision: str


@dataclass(frozen=True)
class Side(ABC):
    """A program in the race. Each launch has a folder of its own."""

    track: Track
    name: str
    environment: Mapping[str, str] = field(default_factory=dict)

    def launch(
        self,
        workload: Workload,
        steps: int,
        every: int,
        rates: Sequence[float] = (RATE,),
        *,
        typo: bool = False,
    ) -> Launch:
        """Trains, prints a line after `every` so many steps, and evaluates at the end."""
        folder = Path(tempfile.mkdtemp(dir=self.track.scratch))
        return self._launch(folder, workload, steps, every, rates, typo)

    @abstractmethod
    def _launch(
        self,
        folder: Path,
        workload: Workload,
        steps: int,
        every: int,
        rates: Sequence[float],
        typo: bool,
    ) -> Launch:
        """Starts the program in the folder."""


@dataclass(frozen=True)
class Muster(Side):
    """Every launch starts with an empty index cache."""

    name: str = "Muster"
    program: Path = ROOT / "run.py"

    evaluated = r"^validation +\d+/"
    refused = r"^error: .*stepz"
    parameters = r"([\d,]+) parameters"

    @staticmethod
    def reached(step: int) -> str:
        return rf"^train +{step}/"

    def _launch(
        self,
        folder: Path,
        workload: Workload,
        steps: int,
        every: int,
        rates: Sequence[float],
        typo: bool,
    ) -> Launch:
        track = self.track
        places = {"data": track.data, "records": track.scratch / workload.records}
        strategy = ["strategy=one_device", f"strategy.device={track.device}"]
        argv = [
            *(word.format(**places) for word in workload.muster),
            *(["strategy=tpu"] if track.device == "tpu" else strategy),
            f"precision={track.precision}",
            "optimizer=sgd",
            f"optimizer.learning_rate={','.join(map(str, rates))}",
            "schedule=constant",
            "schedule.warmup_steps=0",
            f"trainer.{'stepz' if typo else 'steps'}={steps}",
            f"trainer.batch_size={workload.batch}",
            f"trainer.eval_every={steps}",
            f"trainer.checkpoint_every={steps}",
            f"trainer.log_every={every}",
            *["--multirun"] * (len(rates) > 1),
        ]
        environment = {**os.environ, "MUSTER_CACHE_DIR": str(folder / "cache"), **self.environment}
        return Launch([sys.executable, self.program, *argv], environment, folder)


@dataclass(frozen=True)
class Garden(Side):
    """`python -m official.vision.train`, with some more variables in its environment."""

    evaluated = r"^ eval \| step: +\d+ \| .*eval time"
    refused = r"^KeyError: .*train_stepz"
    parameters = r"trainable params in model: ([\d.]+) Millions"

    @staticmethod
    def reached(step: int) -> str:
        return rf"^train \| step: +{step} \| steps/sec"

    def _launch(
        self,
        folder: Path,
        workload: Workload,
        steps: int,
        every: int,
        rates: Sequence[float],
        typo: bool,
    ) -> Launch:
        track = self.track
        (rate,) = rates
        settings: dict[str, Any] = {
            "runtime.distribution_strategy": "tpu" if track.device == "tpu" else "one_device",
            "runtime.num_gpus": int(track.device == "gpu"),
            "runtime.enable_xla": track.device == "gpu",
            "runtime.mixed_precision_dtype": track.precision,
            "task.model.norm_activation": {
                "use_sync_bn": False,  # Its synchronised layer is slower, even on one device.
                "norm_momentum": 0.9,
                "norm_epsilon": 1e-5,
            },
            f"trainer.train_{'stepz' if typo else 'steps'}": steps,
            "trainer.steps_per_loop": every,
            "trainer.summary_interval": every,
            "trainer.validation_interval": steps,
            "trainer.checkpoint_interval": steps,
            "trainer.preemption_on_demand_checkpoint": False,  # It may ask a cloud's metadata.
            "trainer.optimizer_config": {
                "optimizer": {"type": "sgd", "sgd": {"momentum": 0.9}},
                "learning_rate": {"type": "constant", "constant": {"learning_rate": rate}},
            },
        }
        for section, split in (("train_data", "train"), ("validation_data", "val")):
            settings[f"task.{section}"] = {
                "input_path": str(track.scratch / workload.records / f"{split}.tfrecord"),
                "global_batch_size": workload.batch,
                "dtype": track.precision,
                "drop_remainder": split == "train" or track.device == "tpu",
                "shuffle_buffer_size": 64,
            }
        if track.device == "tpu":
            settings["runtime.tpu"] = "local"
        (folder / "config.yaml").write_text(yaml.safe_dump(_nested(settings | workload.peer)))
        argv = [sys.executable, "-m", "official.vision.train", "--mode=train_and_eval"]
        argv += [f"--experiment={workload.experiment}", "--config_file=config.yaml"]
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if track.device == "cpu" else {}
        environment = {**os.environ, "NO_GCE_CHECK": "true", **hidden, **self.environment}
        return Launch([*argv, f"--model_dir={folder}/run"], environment, folder)


def musters_environment(track: Track) -> dict[str, str]:
    """The variables that Muster sets for TensorFlow on this machine, asked of Muster itself."""
    ask = "import json, os, muster; print(json.dumps(dict(os.environ)))"
    with Launch([sys.executable, "-c", ask], os.environ, track.scratch) as launch:
        theirs = json.loads(launch.until(r"^\{.*").string)
    return {k: v for k, v in theirs.items() if k not in (*os.environ, "PYTHONUNBUFFERED")}


def _nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, last = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[last] = value
    return tree
