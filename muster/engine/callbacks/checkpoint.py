"""Writes a checkpoint at intervals, at the best evaluation, and when the run ends."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from muster.contracts import CallbackRun
from muster.engine.callbacks.base import LoopCallback, LoopSummary
from muster.engine.callbacks.user import UserCallbacks
from muster.engine.experiment import Experiment
from muster.engine.loop.driver import DriverRunner
from muster.engine.loop.loop_state import LoopState
from muster.engine.loop.train_state import TrainState
from muster.runs import checkpoints
from muster.runs.checkpoints import Checkpoint
from muster.runs.writers.background import BackgroundWriter
from muster.runs.writers.folder_writer import FolderWriter


class Checkpointer(LoopCallback):
    """Copies the state to the host, and leaves hashing and writing to the background.

    Every worker takes the snapshot, since SWA's needs them all. Only the one with `files` writes.

    Attributes:
        weights_sha256: The digest of the weights in the newest checkpoint that is stored.
    """

    def __init__(
        self,
        experiment: Experiment,
        state: TrainState,
        progress: LoopState,
        driver: DriverRunner,
        callbacks: UserCallbacks,
        background: BackgroundWriter,
        files: FolderWriter | None,
        restored: Checkpoint | None,
    ) -> None:
        self._experiment, self._state, self._progress = experiment, state, progress
        self._driver, self._background, self._files = driver, background, files
        resumed = restored if progress.step or progress.evaluated_step == 0 else None
        self._saved, self._saved_step = progress.to_json(), progress.step if resumed else None
        self._keep, self._last_job = experiment.trainer.keep_checkpoints, 0
        self._callbacks, self._cancel = callbacks, threading.Event()
        self.weights_sha256 = checkpoints.hash_arrays(resumed.weights) if resumed else None

    def after_steps(self, summary: LoopSummary) -> None:
        self._background.check()  # A full disk stops the run now, and not at its next log row.

    def after_loop(self, step: int, *, save: bool = False) -> None:
        every = self._experiment.trainer.checkpoint_every
        if save or step % every == 0 or step in (self._experiment.steps, self._progress.best_step):
            self._save()

    def after_training(self, run: CallbackRun, step: int) -> None:
        self._save()

    def cancel(self) -> None:
        """Gives up the checkpoint that is being written, if any."""
        self._cancel.set()

    def _save(self) -> None:
        self._progress.callbacks = self._callbacks.states()
        if (progress := self._progress.to_json()) == self._saved:
            return
        if self._progress.step == self._saved_step:
            self._background.submit(partial(self._store_progress, progress))
        else:
            self._background.wait(self._last_job)  # The host never holds two snapshots.
            weights, state = self._state.snapshot()
            checkpoint = Checkpoint(weights, state | self._driver.state(), progress)
            self._last_job = self._background.submit(partial(self._store, checkpoint))
        self._saved, self._saved_step = progress, self._progress.step

    def _store(self, checkpoint: Checkpoint) -> None:
        with suppress(checkpoints.SaveCancelledError):
            if self._files:
                self._files.save_checkpoint(checkpoint, self._keep, self._cancel)
            self.weights_sha256 = checkpoints.hash_arrays(checkpoint.weights)

    def _store_progress(self, progress: Mapping[str, Any]) -> None:
        if self._files and not self._cancel.is_set():
            self._files.update_checkpoint(progress, self._keep)
