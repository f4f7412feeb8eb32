"""Sets up one training run from its config, runs the loop, and records how it ended."""

from __future__ import annotations

import dataclasses
import errno
import logging
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from muster.config.run_config import RunConfig
from muster.contracts import ConfigError, DataError, MusterError
from muster.data.io import image_cache
from muster.engine import parents, resume, reuse
from muster.engine.callbacks.base import LoopCallback
from muster.engine.callbacks.checkpoint import Checkpointer
from muster.engine.callbacks.control import RunControl
from muster.engine.callbacks.data_watcher import DataWatcher
from muster.engine.callbacks.early_stopping import EarlyStopping
from muster.engine.callbacks.example_writer import ExampleWriter
from muster.engine.callbacks.found_problems import ProblemRecorder
from muster.engine.callbacks.metric_writer import MetricWriter
from muster.engine.callbacks.preemption import Preemption, StopRequest, catch_signals
from muster.engine.callbacks.profiler import Profiler, steps_to_trace
from muster.engine.callbacks.result import ResultWriter
from muster.engine.callbacks.throughput import ThroughputMeter
from muster.engine.callbacks.user import UserCallbacks
from muster.engine.datasets import bad_examples, data_checks, data_sources, overlap
from muster.engine.distribute import chief, cluster
from muster.engine.distribute.runtime import Runtime
from muster.engine.dry_run import dry_run
from muster.engine.evaluation.metrics import DivergedError
from muster.engine.experiment import Experiment
from muster.engine.external.tf_checkpoints import is_tf_checkpoint
from muster.engine.header import describe_run
from muster.engine.loop.driver import DriverRunner
from muster.engine.loop.loop_state import LoopState
from muster.engine.loop.step_runner import StepRunner
from muster.engine.loop.train_loop import TrainLoop
from muster.engine.loop.train_state import TrainState
from muster.engine.model import loaded_runs
from muster.engine.model.init_weights import load_initial_weights
from muster.engine.run_builder import RunBuilder
from muster.runs import checkpoints, plugin_code
from muster.runs.checkpoints import Checkpoint
from muster.runs.folder import RunFolder, new_run_path
from muster.runs.safety import repair
from muster.runs.safety.run_dir import lock_run_dir
from muster.runs.storage import to_path
from muster.runs.writers.background import BackgroundWriter

log = logging.getLogger("muster")


def train(
    config: RunConfig,
    origin: Mapping[str, Any],
    callbacks: Sequence[LoopCallback] = (),
    builder: RunBuilder | None = None,
    *,
    force: bool = False,
) -> dict[str, Any]:
    """Starts the run, or resumes the one in `run_dir`. Nothing is written until it is set up.

    Files are written in the background, and all are stored by the time it returns or raises.

    Args:
        config: The run's settings.
        origin: The command, the chosen options and the plug-ins, for environment.json.
        callbacks: The caller's, such as a progress bar or a pruner.
        builder: Reads the data and builds the models.
        force: Accepts a `run_dir` that holds other files.

    Returns:
        The content of result.json, and `run_dir`. With `reuse`, an earlier run's, and `reused`.
    """
    launch_time, builder = time.monotonic(), builder or RunBuilder()
    image_cache.get_cache()  # Refuses a bad cache size now, and not when it is first used.
    experiment = None
    if config.reuse:
        config, experiment, earlier = reuse.look_up(config, builder)
        if earlier:
            return earlier
    run_dir = config.run_dir
    folder = RunFolder(to_path(run_dir) if run_dir else new_run_path("runs", config.task.name))
    writable = folder if cluster.is_chief(config.strategy.name) else None  # Only the chief writes.
    with ExitStack() as stack:
        writer = None
        if writable:
            stack.enter_context(lock_run_dir(folder.path, "run_dir", force=force))
            writer = stack.enter_context(MetricWriter(folder, use_mlflow=config.mlflow))
        background = writer.background if writer else stack.enter_context(BackgroundWriter())
        recorded = folder.config() if folder.started and folder.has_history else None
        if recorded:
            config = resume.merge_recorded(config, recorded, str(folder.path))
            plugin_code.compare_with_run(folder)

        # Built-in sources are read first, so that their mistakes show before TensorFlow loads. A
        # user's source may run ops, after which the devices could no longer be set up.
        load = partial(_load, builder, config, folder, writable, bool(recorded), experiment)
        loaded = load() if data_sources.are_built_in(config) else None
        stack.enter_context(chief.explain_lost_workers())
        runtime = stack.enter_context(Runtime.create(config).activate())
        experiment, checkpoint = loaded or load()
        experiment = resume.resolve_auto(experiment, runtime.threads)
        experiment = chief.sync_experiment(experiment, runtime.devices)
        inherited: overlap.Records = {}
        warm_start = experiment.trainer.warm_start
        if warm_start and not (experiment.is_external and is_tf_checkpoint(warm_start)):
            if writable:
                source = data_sources.find_warm_start_run(warm_start)
                inherited = overlap.read_inherited(experiment, source, folder if recorded else None)
            broadcast = runtime.devices.broadcast
            experiment = overlap.mark_trained_on(experiment, "validation", inherited, broadcast)

        schedules = experiment.build_schedules()
        state = builder.build_state(experiment, runtime)
        stack.callback(state.inputs.close)
        if recorded:
            first_loaded = folder.environment().get("loaded_runs", {})
            loaded_runs.check_unchanged(state.models.loaded_runs, first_loaded)
        for name, built in state.models.tasks.items():
            data_checks.check_anchors(experiment.tasks[name], built.task, built.model)
        is_behind = bool(checkpoint and repair.is_behind_result(folder, checkpoint))
        image_cache.dedicate([(x.data.fingerprint, x.spec) for x in experiment.tasks.values()])
        checkpoint, progress = _restore(checkpoint, experiment, state, is_chief=bool(writable))
        builder.features.add_features(experiment, state)
        profiled = steps_to_trace(
            experiment.trainer.profile, progress.step, experiment.steps, recorded
        )
        runner = stack.enter_context(DriverRunner(experiment, state, writable))
        steps = StepRunner(experiment, state, progress, runner.driver, schedules[0].length)
        stack.callback(steps.close)
        if checkpoint and progress.step:
            runner.restore(checkpoint.state)
        if not state.train_step.traces:
            dry_run(experiment, state, runner.driver)
        if experiment.steps:
            schedules[0].warn_if_unsuited(experiment.steps)

        stop = stack.enter_context(catch_signals())
        meter = ThroughputMeter(experiment, launch_time, _recorded_timing(folder))
        files = writer.files if writer else None
        user = UserCallbacks(experiment.trainer)
        checkpointer = Checkpointer(
            experiment, state, progress, runner, user, background, files, checkpoint
        )
        results = ResultWriter(experiment, state, progress, checkpointer, meter, background, writer)
        del checkpoint, loaded, load
        problems = ProblemRecorder(experiment, folder, background) if writer else None
        built_in = [  # The last two record what the others have decided.
            Preemption(stop, runtime.devices),
            *([Profiler(folder.path / "tensorboard", profiled), writer] if writer else []),
            *([*map(DataWatcher, experiment.tasks.values()), problems] if problems else []),
            *(
                [ExampleWriter(experiment, state.evaluator, progress, folder, background)]
                if writer
                else []
            ),
            meter,
            EarlyStopping(experiment, progress),
            *callbacks,
            checkpointer,
            results,
        ]
        with _explain_disk_errors(folder):
            if writer and problems:
                if recorded:
                    repair.set_aside_damaged(folder, progress.step, is_behind=is_behind)
                    repair.check_best(folder, progress.step, progress.best_step)
                launch = {**origin, **runtime.describe()}
                launch |= _describe_inputs(experiment, state, folder if recorded else None)
                writer.start(experiment.config.to_dict(), launch, problems.data(), progress)
                _record_splits(experiment, inherited, folder, resuming=bool(recorded))
            results.start()
        header = describe_run(
            experiment, state, str(folder.path) if writable else "kept by the chief"
        )
        del inherited
        for bundle in experiment.tasks.values():
            bundle.splitter.forget()
        log.debug("%s", "; ".join(f"{name}: {text}" for name, text in header.items()))
        for callback in built_in:
            callback.before_run(header, progress.step, experiment.steps)
        control = RunControl(experiment, state, progress, writable, user, built_in)
        loop = TrainLoop(experiment, state, progress, steps, schedules, runner, control)
        result = _run_and_record(loop, results, stop, folder)
        return result | {"run_dir": str(folder.path) if writable else None}


def _load(
    builder: RunBuilder,
    config: RunConfig,
    folder: RunFolder,
    writable: RunFolder | None,
    resuming: bool,
    read: Experiment | None,
) -> tuple[Experiment, Checkpoint | None]:
    """Reads the data, unless it is `read`, and the latest checkpoint. They must match."""
    with bad_examples.save_on_error(None if resuming else writable, config):
        experiment = dataclasses.replace(read or builder.load_experiment(config), config=config)
    if resuming:
        recorded = folder.environment()["data"]
        resume.check_data(experiment, recorded, f"those that {folder.path} began with")
    checkpoint = checkpoints.load_latest(folder.checkpoints) if resuming and writable else None
    if resuming and writable and not checkpoint:
        repair.check_restart(folder)
    for bundle in () if experiment.is_fed else experiment.tasks.values():
        data_checks.check_labels(bundle)
    if checkpoint and (step := checkpoint.progress["step"]) > experiment.steps:
        raise ConfigError(
            f"trainer.steps={experiment.steps}: {folder.path} is already at step {step}."
        )
    if experiment.steps and 0 < experiment.sizes["train"] < experiment.examples_per_step:
        log.warning(
            "An update takes %d examples, and there are only %d to train on, so some repeat in it.",
            experiment.examples_per_step,
            experiment.sizes["train"],
        )
    if experiment.is_fold and experiment.trainer.patience:
        log.warning("trainer.patience stops by the fold's own score, which makes it optimistic.")
    return experiment, checkpoint


def _restore(
    checkpoint: Checkpoint | None, experiment: Experiment, state: TrainState, *, is_chief: bool
) -> tuple[Checkpoint | None, LoopState]:
    """Gives every worker the chief's state: that of its checkpoint, or its initial weights."""
    devices, first_step = state.runtime.devices, 0
    with chief.fail_together(devices):
        if checkpoint:
            log.info("Resuming from step %d.", checkpoint.progress["step"])
        elif is_chief:
            first_step = load_initial_weights(experiment, state)
    if devices.workers > 1:
        checkpoint = checkpoint or Checkpoint(*state.raw_snapshot(), LoopState().to_json())
        checkpoint = chief.broadcast_checkpoint(checkpoint, devices)
    if checkpoint:
        state.restore(checkpoint.weights, checkpoint.state)
    if experiment.is_external and (first_step := devices.all_reduce_max(first_step)):
        return None, LoopState(step=first_step)
    return checkpoint, LoopState.from_json(checkpoint.progress) if checkpoint else LoopState()


def _describe_inputs(
    experiment: Experiment, state: TrainState, resumed: RunFolder | None
) -> dict[str, Any]:
    """Returns what environment.json records of the data and of the weights that the run uses."""
    inputs: dict[str, Any] = {"data": resume.summarise_data(experiment)}
    inputs["data_name"] = " and ".join(bundle.data_name for bundle in experiment.tasks.values())
    inputs["loaded_runs"] = state.models.loaded_runs
    if resumed:
        named = resumed.environment().get("parents", [])
    else:
        named = parents.describe_named(experiment.config)
        inputs["parents"] = named + parents.describe_loaded(state.models.loaded_runs, named)
        inputs["pretrained"] = state.models.pretrained
    return inputs | {"reuse_key": reuse.compute_key(experiment, named)}


def _record_splits(
    experiment: Experiment, inherited: overlap.Records, folder: RunFolder, *, resuming: bool
) -> None:
    if resuming:
        with suppress(DataError):  # An intact record stays as it is.
            folder.splits()
            return
    if not experiment.is_fed:
        folder.write_splits(overlap.describe_splits(experiment, inherited))


def _recorded_timing(folder: RunFolder) -> dict[str, float | None]:
    with suppress(MusterError, KeyError):
        return dict(folder.result()["timing"])
    return {}


def _run_and_record(
    loop: TrainLoop, results: ResultWriter, stop: StopRequest, folder: RunFolder
) -> dict[str, Any]:
    """Runs the loop, and writes result.json whichever way it ends."""
    try:
        with _explain_disk_errors(folder), chief.explain_lost_workers():
            try:
                status = loop.run()
            except DivergedError as error:
                log.debug("Diverged: %s", error)
                return results.finish("diverged", error=str(error))
            if status == "stopped":
                return results.finish(status, signal=signal.Signals(stop.number).name)
            return results.finish(status)
    except BaseException as error:
        expected = isinstance(error, MusterError)
        log.debug("The run has ended: %s", error, exc_info=not expected)
        reason = str(error) if expected else f"{type(error).__name__}: {error}"
        reason = " ".join([reason, *getattr(error, "__notes__", ())])
        if interrupted := isinstance(error, KeyboardInterrupt):  # a second Ctrl-C
            results.checkpointer.cancel()
        results.record_failure("stopped" if interrupted else "failed", reason)
        raise


@contextmanager
def _explain_disk_errors(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not str(error.filename).startswith(str(folder.path)):
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise MusterError(
            f"{'The disk is full. ' if full else ''}Cannot write {error.filename}: "
            f"{error.strerror}.\n"
            f"  Earlier checkpoints are kept. To continue: muster resume {folder.path}"
        ) from None
