"""One training run, from a validated config to its result."""

from __future__ import annotations

import dataclasses
import errno
import json
import logging
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import safetensors.numpy

from muster.contracts import ConfigError, MusterError, tf
from muster.contracts.errors import suggest
from muster.engine import cluster, resume, runtime, signals, tracing, variables
from muster.engine.devices import Devices
from muster.engine.evaluation import DivergedError
from muster.engine.job import Job
from muster.engine.loop import Loop
from muster.engine.observer import Observer
from muster.engine.progress import Progress
from muster.engine.rate import Rate
from muster.engine.record import FolderRecorder, Recorder
from muster.engine.session import Session
from muster.engine.start import load_starting_weights
from muster.engine.warm import Warm
from muster.runs import checkpoints, environment
from muster.runs.checkpoints import Checkpoint
from muster.runs.files import Place
from muster.runs.folder import RunFolder, claimed, fresh_place

log = logging.getLogger("muster")


def train(
    config: Mapping[str, Any],
    origin: Mapping[str, Any],
    observer: Observer,
    warm: Warm | None = None,
) -> dict[str, Any]:
    """Starts the run, or resumes the one that is in `run_dir`.

    Nothing is written until the whole set-up has succeeded.

    Args:
        config: Validated.
        origin: For environment.json: the command, the chosen options and the plug-ins.
        observer: Told of progress.
        warm: What earlier runs in this process have left for reuse.

    Returns:
        The content of result.json, and `run_dir`.
    """
    launched, warm = time.monotonic(), warm or Warm()
    given = config["run_dir"]
    folder = RunFolder(Place(given) if given else fresh_place("runs", config["task"]["name"]))
    chief = cluster.is_chief(config["strategy"]["name"])
    with ExitStack() as stack:
        recorder = Recorder()
        if chief:
            stack.enter_context(claimed(folder.place, "run_dir", "config.yaml"))
            recorder = stack.enter_context(FolderRecorder(folder).listening())
            recorder.connect(config)
        job, checkpoint = _plan(config, folder, chief, warm)

        stack.enter_context(_explaining_lost_workers())
        active = stack.enter_context(runtime.entered(job.config, job.trainer))
        job = _as_the_chief_has_it(resume.resolved(job, active.threads), active.devices)
        rate = Rate(job.config, job.per_update, len(job.splits["train"]))
        session = warm.session(job, active)
        checkpoint = _begin_from(checkpoint, job, session, chief)
        progress = Progress(**checkpoint.progress)
        if not session.traced:
            _rehearse(job, session)
        rate.review(job.steps)

        stop = stack.enter_context(signals.caught())
        sha256 = checkpoints.digest(checkpoint.weights) if progress.step else None
        timing = _earlier_timing(folder)
        loop = Loop(
            job, session, rate, progress, recorder, observer, stop, sha256, timing, launched
        )
        del checkpoint
        launch = {**origin, **environment.describe(), **active.describe()}
        launch["data"] = resume.data_summary(job)
        with _explaining_disk_errors(folder):
            recorder.begin(job.config, launch, job.data, progress.step, progress.rows)
            recorder.result(loop.result("running"))
        facts = _facts(job, session, str(folder.place) if chief else "kept by the chief")
        log.debug("%s", "; ".join(f"{name}: {text}" for name, text in facts.items()))
        observer.started(facts, progress.step, job.steps)
        return _to_the_end(loop, folder) | {"run_dir": str(folder.place) if chief else None}


def _plan(
    config: Mapping[str, Any], folder: RunFolder, chief: bool, warm: Warm
) -> tuple[Job, Checkpoint | None]:
    """Reads the data and any earlier state, and refuses what it can without TensorFlow."""
    resuming = folder.started and folder.has_history
    if resuming:
        config = resume.continued(config, folder.config(), str(folder.place))
    job = Job.for_training(config, warm.data(config))
    if resuming:
        resume.check_data(
            job, folder.environment()["data"], f"those that {folder.place} began with"
        )
    checkpoint = checkpoints.newest(folder.checkpoints) if resuming and chief else None
    if checkpoint and (step := checkpoint.progress["step"]) > job.steps:
        raise ConfigError(f"trainer.steps={job.steps}: {folder.place} is already at step {step}.")
    if job.per_update > job.sizes["train"]:
        log.warning(
            "An update takes %d examples, and there are only %d to train on, so some repeat in it.",
            job.per_update,
            job.sizes["train"],
        )
    return job, checkpoint


def _as_the_chief_has_it(job: Job, devices: Devices) -> Job:
    """Workers that differ in settings or data would train nonsense, or wait for ever."""
    if devices.workers == 1:
        return job
    mine = json.dumps([job.config, resume.data_summary(job)]).encode()
    config, data = json.loads(devices.from_chief(mine))
    with _refusing_together(devices):
        resume.check_data(job, data, "the chief's")
        settled = ("run_dir", "threads", "trainer.eval_every", "schedule.total_*", "strategy.*")
        if lines := resume.differences(job.config, config, settled):
            raise ConfigError(
                "This worker's settings differ from the chief's:\n" + "\n".join(lines)
            )
    return job.with_config(
        {**job.config, "trainer": config["trainer"], "schedule": config["schedule"]}
    )


@contextmanager
def _refusing_together(devices: Devices) -> Iterator[None]:
    try:
        yield
    except MusterError:
        devices.agree(1)
        raise
    if devices.agree(0):
        raise ConfigError("Another worker has refused to start. Its output says why.")


def _begin_from(
    checkpoint: Checkpoint | None, job: Job, session: Session, chief: bool
) -> Checkpoint:
    """Gives every worker the chief's state: a checkpoint's, or that of step 0."""
    devices = session.runtime.devices
    with _refusing_together(devices):
        if checkpoint:
            log.info("Resuming from step %d.", checkpoint.progress["step"])
        else:
            if chief:
                load_starting_weights(job, session)
            checkpoint = Checkpoint(*session.raw_snapshot(), dataclasses.asdict(Progress()))
    if devices.workers > 1:
        weights, state = (
            safetensors.numpy.load(devices.from_chief(safetensors.numpy.save(arrays)))
            for arrays in (checkpoint.weights, checkpoint.state)
        )
        progress = json.loads(devices.from_chief(json.dumps(checkpoint.progress).encode()))
        checkpoint = Checkpoint(weights, state, progress)
    session.restore(checkpoint.weights, checkpoint.state)
    return checkpoint


def _rehearse(job: Job, session: Session) -> None:
    """Finds now the mistakes that would otherwise end the run at its first log or evaluation."""
    if job.trainer.log_inputs:
        batch = session.batches[0]
        image = batch["input"].shape[3:] if "input" in batch else ()
        if len(image) != 2 and not (len(image) in (3, 4) and image[-1] in (1, 3)):
            raise ConfigError(
                f"trainer.log_inputs={job.trainer.log_inputs}: the inputs are no images."
            )
    session.trace()
    proven = tracing.is_built_in(type(job.task)) and job.monitor in job.task.scores
    if not proven or session.runtime.devices.kind == "TPU":
        figures = session.evaluator.evaluate(limit=1).figures
        if job.monitor not in figures:
            raise ConfigError(
                f"trainer.monitor={job.monitor}: evaluation has no such figure."
                f"{suggest(job.monitor, figures)}\n  It has: {', '.join(figures)}"
            )
    if job.goal is None:
        raise ConfigError(
            f"trainer.monitor={job.monitor}: add trainer.goal=max or trainer.goal=min."
        )


def _earlier_timing(folder: RunFolder) -> dict[str, float | None]:
    with suppress(MusterError, KeyError):
        return dict(folder.result()["timing"])
    return {"first_step_s": None, "examples_per_s": None}


def _facts(job: Job, session: Session, where: str) -> dict[str, str]:
    config, network = job.config, session.network
    sizes = " and ".join(f"{count:,} {name}" for name, count in job.sizes.items())
    classes = f", {len(job.spec.classes)} classes" if job.spec.classes else ""
    shape = "x".join(map(str, job.spec.input_shape))
    total, trained = (variables.size(v.values()) for v in (network.weights, network.trainable))
    return {
        "task": f"{config['task']['name']}, {job.steps:,} steps of {job.per_update} examples, "
        f"{config['optimizer']['name']} at {config['optimizer']['learning_rate']:g}, "
        f"{config['schedule']['name']} schedule",
        "data": f"{job.data_name}: {sizes}{classes}, input {shape}",
        "model": f"{config['model']['name']}, {total:,} parameters, {trained:,} of them trained",
        "device": str(session.runtime),
        "folder": where,
    }


def _to_the_end(loop: Loop, folder: RunFolder) -> dict[str, Any]:
    """Runs the loop, and records how it ended, whichever way that is."""
    try:
        with _explaining_disk_errors(folder), _explaining_lost_workers():
            result = loop.result(loop.run())
            if result["status"] == "stopped":
                result["signal"] = signal.Signals(loop.stop.number).name
            loop.recorder.result(result)
    except DivergedError as error:
        result = loop.result("diverged") | {"error": str(error)}
        log.debug("Diverged: %s", error)
        with _explaining_disk_errors(folder):
            loop.recorder.result(result)
    except BaseException as error:
        explained = isinstance(error, MusterError)
        log.debug("The run has ended: %s", error, exc_info=not explained)
        status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
        reason = str(error) if explained else f"{type(error).__name__}: {error}"
        with suppress(OSError):
            loop.recorder.result(loop.result(status) | {"error": reason})
        raise
    return result


@contextmanager
def _explaining_disk_errors(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not str(error.filename).startswith(str(folder.place)):
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise MusterError(
            f"{'The disk is full. ' * full}Cannot write {error.filename}: {error.strerror}.\n"
            f"  Earlier checkpoints are kept. To go on: muster resume {folder.place}"
        ) from None


@contextmanager
def _explaining_lost_workers() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (cluster.joined() and isinstance(error, tf.errors.OpError)):
            raise
        lost = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)
        if not isinstance(error, lost) and "ollective" not in error.message:
            raise
        log.debug("%s", error.message)
        raise MusterError(
            "Another worker has died or cannot be reached. Checkpoints are kept: start all "
            "workers again with the same run_dir to go on."
        ) from None
