"""How Muster and Model Garden are launched, and the lines of their output that are timed."""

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
from harness.process import ROOT

from model_garden.timed_process import TimedProcess
from model_garden.workloads import Workload


@dataclass(frozen=True)
class Setup:
    """The settings that both programs share.

    Attributes:
        data: The folder of the real datasets.
        scratch: Holds the TFRecords and the runs.
        device: cpu, gpu or tpu.
        precision: float32 or bfloat16.
    """

    data: Path
    scratch: Path
    device: str
    precision: str


@dataclass(frozen=True)
class Launcher(ABC):
    """Starts one of the programs, with `environment` added to this process's variables."""

    setup: Setup
    name: str
    environment: Mapping[str, str] = field(default_factory=dict)

    @abstractmethod
    def launch(
        self,
        workload: Workload,
        steps: int,
        log_every: int,
        learning_rates: Sequence[float] = (0.001,),
        *,
        misspell: bool = False,
    ) -> TimedProcess:
        """Starts training in a new folder, with one evaluation at the end.

        Several learning rates make a sweep. `misspell` writes the key `steps` as `stepz`.
        """


class Muster(Launcher):
    """Runs `run.py`, each time with an empty index cache."""

    evaluation_line = r"^validation +\d+/"
    config_error_line = r"^error: .*stepz"
    parameters_line = r"([\d,]+) parameters"

    @staticmethod
    def step_line(step: int) -> str:
        return rf"^train +{step}/"

    def launch(
        self,
        workload: Workload,
        steps: int,
        log_every: int,
        learning_rates: Sequence[float] = (0.001,),
        *,
        misspell: bool = False,
    ) -> TimedProcess:
        setup, folder = self.setup, Path(tempfile.mkdtemp(dir=self.setup.scratch))
        folders = {"data": setup.data, "tfrecords": setup.scratch / workload.tfrecords}
        one_device = ["strategy=one_device", f"strategy.device={setup.device}"]
        argv = [
            *(word.format(**folders) for word in workload.muster_arguments),
            *(["strategy=tpu"] if setup.device == "tpu" else one_device),
            f"precision={setup.precision}",
            "optimizer=sgd",
            f"optimizer.learning_rate={','.join(map(str, learning_rates))}",
            "schedule=constant",
            "schedule.warmup_steps=0",
            f"trainer.{'stepz' if misspell else 'steps'}={steps}",
            f"trainer.batch_size={workload.batch_size}",
            f"trainer.eval_every={steps}",
            f"trainer.checkpoint_every={steps}",
            f"trainer.log_every={log_every}",
        ]
        if len(learning_rates) > 1:
            argv.append("--multirun")
        environment = {**os.environ, "MUSTER_CACHE_DIR": str(folder / "cache"), **self.environment}
        return TimedProcess([sys.executable, ROOT / "run.py", *argv], environment, folder)


class ModelGarden(Launcher):
    """Runs `python -m official.vision.train`, on local files only."""

    evaluation_line = r"^ eval \| step: +\d+ \| .*eval time"
    config_error_line = r"^KeyError: .*train_stepz"
    parameters_line = r"trainable params in model: ([\d.]+) Millions"

    @staticmethod
    def step_line(step: int) -> str:
        return rf"^train \| step: +{step} \| steps/sec"

    def launch(
        self,
        workload: Workload,
        steps: int,
        log_every: int,
        learning_rates: Sequence[float] = (0.001,),
        *,
        misspell: bool = False,
    ) -> TimedProcess:
        (rate,) = learning_rates
        folder = self.write_config(workload, steps, log_every, rate, misspell=misspell)
        argv = [sys.executable, "-m", "official.vision.train", "--mode=train_and_eval"]
        argv += [f"--experiment={workload.garden_experiment}", "--config_file=config.yaml"]
        no_gpu = {"CUDA_VISIBLE_DEVICES": ""} if self.setup.device == "cpu" else {}
        environment = {**os.environ, "NO_GCE_CHECK": "true", **no_gpu, **self.environment}
        return TimedProcess([*argv, f"--model_dir={folder}/run"], environment, folder)

    def write_config(
        self, workload: Workload, steps: int, log_every: int, rate: float, *, misspell: bool
    ) -> Path:
        """Returns a new folder with a config.yaml."""
        setup, folder = self.setup, Path(tempfile.mkdtemp(dir=self.setup.scratch))
        settings: dict[str, Any] = {
            "runtime.distribution_strategy": "tpu" if setup.device == "tpu" else "one_device",
            "runtime.num_gpus": int(setup.device == "gpu"),
            "runtime.enable_xla": setup.device == "gpu",
            "runtime.mixed_precision_dtype": setup.precision,
            "task.model.norm_activation": {
                "use_sync_bn": False,  # SyncBN is slower, even on one device.
                "norm_momentum": 0.9,
                "norm_epsilon": 1e-5,
            },
            f"trainer.train_{'stepz' if misspell else 'steps'}": steps,
            "trainer.steps_per_loop": log_every,
            "trainer.summary_interval": log_every,
            "trainer.validation_interval": steps,
            "trainer.checkpoint_interval": steps,
            # The preemption handler may query a cloud's metadata server.
            "trainer.preemption_on_demand_checkpoint": False,
            "trainer.optimizer_config": {
                "optimizer": {"type": "sgd", "sgd": {"momentum": 0.9}},
                "learning_rate": {"type": "constant", "constant": {"learning_rate": rate}},
            },
        }
        for section, split in (("train_data", "train"), ("validation_data", "val")):
            settings[f"task.{section}"] = {
                "input_path": str(setup.scratch / workload.tfrecords / f"{split}.tfrecord"),
                "global_batch_size": workload.batch_size,
                "dtype": setup.precision,
                "drop_remainder": split == "train" or setup.device == "tpu",
                "shuffle_buffer_size": 64,
            }
        if setup.device == "tpu":
            settings["runtime.tpu"] = "local"
        config = _unflatten(settings | workload.garden_settings)
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        return folder


class GardenTask(Muster):
    """Runs `task=garden` on the YAML file that `ModelGarden` runs."""

    def launch(
        self,
        workload: Workload,
        steps: int,
        log_every: int,
        learning_rates: Sequence[float] = (0.001,),
        *,
        misspell: bool = False,
    ) -> TimedProcess:
        folder = ModelGarden(self.setup, self.name).write_config(
            workload, steps, log_every, learning_rates[0], misspell=misspell
        )
        argv = ["task=garden", f"task.experiment={workload.garden_experiment}"]
        argv += [
            "task.config=config.yaml",
            *(["strategy=tpu"] if self.setup.device == "tpu" else []),
        ]
        if len(learning_rates) > 1:
            argv += [f"optimizer.learning_rate={','.join(map(str, learning_rates))}", "--multirun"]
        environment = {**os.environ, "MUSTER_CACHE_DIR": str(self.setup.scratch / "cache")}
        return TimedProcess([sys.executable, ROOT / "run.py", *argv], environment, folder)


def muster_environment(setup: Setup) -> dict[str, str]:
    """Returns the environment variables that importing Muster sets on this machine."""
    script = "import json, os, muster; print(json.dumps(dict(os.environ)))"
    with TimedProcess([sys.executable, "-c", script], os.environ, setup.scratch) as process:
        variables = json.loads(process.wait_for(r"^\{.*").string)
    return {k: v for k, v in variables.items() if k not in (*os.environ, "PYTHONUNBUFFERED")}


def _unflatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turns dotted keys into nested dicts."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, last = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[last] = value
    return tree
