"""Starts all workers from the chief's settings and state."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import safetensors.numpy

from muster.config.run_config import RunConfig
from muster.contracts import ConfigError, MusterError, tf
from muster.engine import resume
from muster.engine.distribute import cluster
from muster.engine.distribute.replicas import Devices
from muster.engine.experiment import Experiment
from muster.runs.checkpoints import Checkpoint
from muster.runs.storage import hash_json

log = logging.getLogger("muster")


def sync_experiment(experiment: Experiment, devices: Devices) -> Experiment:
    """Refuses settings or data that differ from the chief's, and takes its resolved `auto`s."""
    if devices.workers == 1:
        return experiment
    local = experiment.config.to_dict()
    bundles = experiment.tasks.values()
    learned = hash_json([b.spec.facts.get(k) for b in bundles for k in b.task.learned_facts])
    message = json.dumps([local, resume.summarise_data(experiment), learned]).encode()
    config, data, chief_learned = json.loads(devices.broadcast(message))
    with fail_together(devices):
        resume.check_data(experiment, data, "the chief's")
        if learned != chief_learned:
            raise ConfigError(
                "This worker's vocabulary or scaling differs from the chief's. Let it read the "
                "run that the weights come from."
            )
        allowed = ("run_dir", "threads", "trainer.eval_every", "schedule.total_*", "strategy.*")
        if lines := resume.diff_configs(local, config, allowed):
            raise ConfigError(
                "This worker's settings differ from the chief's:\n" + "\n".join(lines)
            )
    chiefs = {group: config[group] for group in ("trainer", "schedule")}
    return replace(experiment, config=RunConfig.from_dict(local | chiefs))


def broadcast_checkpoint(checkpoint: Checkpoint, devices: Devices) -> Checkpoint:
    """Returns the chief's checkpoint, so that only the chief needs to read any files."""
    weights, state = (
        safetensors.numpy.load(devices.broadcast(safetensors.numpy.save(arrays)))
        for arrays in (checkpoint.weights, checkpoint.state)
    )
    progress = json.loads(devices.broadcast(json.dumps(checkpoint.progress).encode()))
    return Checkpoint(weights, state, progress)


@contextmanager
def fail_together(devices: Devices) -> Iterator[None]:
    """Raises on every worker if the block raises a MusterError on any."""
    try:
        yield
    except MusterError:
        devices.all_reduce_max(1)
        raise
    if devices.all_reduce_max(0):
        raise ConfigError("Another worker has refused to start. Its output says why.")


@contextmanager
def explain_lost_workers() -> Iterator[None]:
    """Turns the error of a broken collective into a message."""
    try:
        yield
    except Exception as error:
        if not (cluster.has_joined() and isinstance(error, tf.errors.OpError)):
            raise
        if nccl := re.search(r"\bNCCL\b.*", error.message):
            raise MusterError(
                f"The workers cannot exchange tensors: {nccl[0]}\n"
                "  If none has died, NCCL_DEBUG=INFO shows why. To do without NCCL, add "
                "strategy=multi_worker strategy.communication=ring."
            ) from None
        lost = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)
        if not isinstance(error, lost) and "ollective" not in error.message:
            raise
        log.debug("%s", error.message)
        raise MusterError(
            "Another worker has died or cannot be reached. Checkpoints are kept: start all "
            "workers again with the same run_dir to continue."
        ) from None
