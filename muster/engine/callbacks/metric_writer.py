"""Writes a run's metrics and images to its folder, to TensorBoard and to MLflow."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import numpy as np

from muster.config.run_config import TaskName
from muster.contracts import CallbackRun, Data
from muster.data.io.images import to_png
from muster.engine.callbacks.base import LoopCallback, LoopSummary
from muster.engine.loop.loop_state import LoopState
from muster.registry.values import format_value
from muster.runs import environment, plugin_code, settings, trust
from muster.runs.folder import RunFolder
from muster.runs.safety import repair
from muster.runs.writers.background import BackgroundWriter
from muster.runs.writers.folder_writer import FolderWriter
from muster.runs.writers.mlflow_writer import MlflowWriter
from muster.runs.writers.run_log import capture_log


class MetricWriter(LoopCallback):
    """Only the chief has one. It connects to MLflow at once, and writes nothing before `start`.

    Attributes:
        background: The thread that writes the run folder.
        files: Only for that thread, until it is closed.
    """

    def __init__(self, folder: RunFolder, *, use_mlflow: bool) -> None:
        self._folder = folder
        self._mlflow = MlflowWriter() if use_mlflow else None
        self._inputs: np.ndarray | None = None
        self._plain: dict[str, np.ndarray] = {}
        self.files = FolderWriter(folder)
        self.background = BackgroundWriter(self.files.flush, self.files.flush_every)
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(capture_log(self.files.run_log))
        if self._mlflow:
            self._stack.enter_context(self._mlflow)
        self._stack.enter_context(self.background)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(
        self,
        config: dict[str, Any],
        launch: Mapping[str, Any],
        data: Mapping[TaskName, Data],
        progress: LoopState,
    ) -> None:
        """Describes the run, and drops what was logged after the checkpoint that it starts from."""
        folder, launch = self._folder, dict(launch)
        first = folder.environment() if folder.has_history else None
        flat = settings.flatten_config(config)
        if self._mlflow:  # It may refuse, so it goes before the first write.
            params = {key: format_value(value) for key, value in flat.items()}
            launch["mlflow_run_id"] = self._mlflow.begin(folder.path, params, _mlflow_run_id(first))
        folder.write_config(config)
        patch = environment.read_uncommitted()
        launch |= environment.describe(patch) | {"code": plugin_code.hash_plugins()}
        launch["code_seal"] = trust.sign_code(launch["code"])
        resumes = [*first["resumes"], {**launch, "from_step": progress.step}] if first else []
        folder.write_environment({**(first or launch), "resumes": resumes})
        folder.write_data(data)
        plugin_code.save(folder.path, patch)
        rows = repair.recover_rows(folder, progress.step, progress.rows)
        progress.rows = len(rows)
        hparams = {k: v if isinstance(v, int | float) else format_value(v) for k, v in flat.items()}
        self.files.tensorboard.write_start(progress.step + 1)
        self.files.tensorboard.write_hparams(str(folder.path), hparams)
        self.background.wait(self.background.submit(partial(self.files.start, progress.step, rows)))
        if self._mlflow:
            self._mlflow.write_metrics(rows)

    def after_steps(self, summary: LoopSummary) -> None:
        self._inputs = summary.inputs

    def on_log(self, row: Mapping[str, Any], headline_metrics: Sequence[str]) -> None:
        row = dict(row)
        self.background.submit(partial(self.files.write_row, row, time.time()))
        if self._mlflow:
            self._mlflow.write_metrics([row])
        if row["split"] == "train" and self._inputs is not None:
            job = partial(self._write_inputs, row["step"], self._inputs)
            self.background.submit(job, self._inputs.nbytes)

    def after_pictures(
        self, run: CallbackRun, step: int, pictures: Mapping[str, np.ndarray]
    ) -> None:
        for name, pixels in pictures.items():
            job = partial(self._write_picture, step, name, pixels, self._plain.pop(name, None))
            self.background.submit(job, pixels.nbytes)

    def on_captions(
        self, step: int, captions: Mapping[str, str], pictures: Mapping[str, np.ndarray]
    ) -> None:
        self._plain = {name: pictures[name] for name in captions if name in pictures}
        self.background.submit(partial(self._folder.write_captions, step, captions))

    def finish(self, result: Mapping[str, Any], *, need_logs: bool = True) -> None:
        """Writes the rest of the logs, and then the last result, once `background` is closed.

        Args:
            result: The content of result.json.
            need_logs: If false, the result is written even if the logs cannot be.
        """
        best = result["best"]  # HParams shows each metric's last value, but the best one counts.
        scalars = {best["metric"]: best["value"]}
        self.files.tensorboard.write_scalars(result["step"], "best", scalars, time.time())
        try:
            self.files.finish_logs()
        except OSError:
            if need_logs:
                raise
        self.files.set_result(result)
        self.files.flush_result()
        if self._mlflow:
            self._mlflow.end(result)

    def _write_inputs(self, step: int, examples: np.ndarray) -> None:
        for index, pixels in enumerate(map(_to_pixels, examples)):
            self._write_image(step, f"input/{index:03d}", pixels)

    def _write_picture(
        self, step: int, name: str, pixels: np.ndarray, plain: np.ndarray | None
    ) -> None:
        """The run folder gets it `plain`, if its caption is stored as text."""
        png = self._write_image(step, f"prediction/{name}", pixels)
        self._folder.write_image(step, name, png if plain is None else to_png(plain))

    def _write_image(self, step: int, tag: str, pixels: np.ndarray) -> bytes:
        png = to_png(pixels)
        self.files.tensorboard.write_image(step, tag, png, *pixels.shape[:2])
        return png


def _mlflow_run_id(first: Mapping[str, Any] | None) -> str | None:
    """Returns the MLflow run that an earlier launch wrote to."""
    launches = [first, *first["resumes"]] if first else []
    return next((x["mlflow_run_id"] for x in reversed(launches) if "mlflow_run_id" in x), None)


def _to_pixels(image: np.ndarray) -> np.ndarray:
    if image.ndim == 4:  # A clip's frames go side by side.
        image = np.concatenate(list(image), axis=1)
    if image.dtype == np.uint8:
        return image
    low, high = float(image.min()), float(image.max())
    return np.asarray(np.round((image - low) * 255 / max(high - low, 1e-12)), np.uint8)
