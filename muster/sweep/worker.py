"""The worker process, `python -m muster.sweep.worker`, which trains one trial after another.

Requests arrive on standard input and replies leave by a pipe, as one line of JSON each.
"""

from __future__ import annotations

import ctypes
import dataclasses
import gc
import json
import logging
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from muster.config.named_runs import NamedRun
from muster.config.run_config import RunConfig
from muster.contracts import MusterError, keras, tf
from muster.engine import reuse, train
from muster.engine.callbacks.base import LoopCallback
from muster.engine.resume import ChangedDataError
from muster.registry import plugins
from muster.runs import plugin_code
from muster.sweep.trial_cache import TrialCache

_PR_SET_PDEATHSIG = 1


def serve(reply_pipe: int, cores: list[int]) -> None:
    """Answers requests until the process that sends them is gone."""
    if sys.platform == "linux":
        # This works even if a trial hangs while it holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if cores:
            os.sched_setaffinity(0, cores)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # The supervisor handles Slurm's warning.
    handler = logging.StreamHandler()
    handler.setLevel(logging.INFO)
    logging.getLogger("muster").addHandler(handler)
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    trial_cache = TrialCache()
    with open(reply_pipe, "w") as replies:
        while True:
            reply = run_trial(json.loads(requests.get()), trial_cache)
            gc.collect()
            with suppress(AttributeError):  # Only glibc has, and needs, malloc_trim.
                ctypes.CDLL(None).malloc_trim(0)
            print(json.dumps(reply), file=replies, flush=True)


def _read_requests(requests: queue.SimpleQueue[str]) -> None:
    for line in sys.stdin:
        requests.put(line)
    os.killpg(0, signal.SIGKILL)  # The supervisor is gone. Kill this process and its children.


def run_trial(request: Mapping[str, Any], trial_cache: TrialCache) -> dict[str, Any]:
    collector, error = BufferingHandler(capacity=sys.maxsize), None
    is_refused = has_changed = is_up_to_date = False
    collector.setLevel(logging.WARNING)
    logging.getLogger("muster").addHandler(collector)
    print(f"--- {request['config']['run_dir']}", flush=True)
    try:
        plugins.load(request["origin"]["plugins"])
        plugin_code.hash_plugins()  # It reads them now, before the user can edit them.
        config = dataclasses.replace(
            RunConfig.from_dict(request["config"]),
            reuse=request.get("reuse", False),
            named_runs={key: NamedRun(*run) for key, run in request["named_runs"].items()},
        )
        trial_cache.same_data_as = request.get("same_data_as")
        if "check" in request:
            is_up_to_date = reuse.is_up_to_date(request["check"], config, trial_cache)
        else:
            _load_tensorflow()
            train.train(config, request["origin"], _make_callbacks(request), trial_cache)
    except MusterError as expected:
        error, is_refused = str(expected), True
        has_changed = isinstance(expected, ChangedDataError)
    except Exception as unexpected:
        traceback.print_exc()
        last_line = str(unexpected).strip().rpartition("\n")[2].strip()
        error = f"{type(unexpected).__name__}: {last_line}"
    logging.getLogger("muster").removeHandler(collector)
    sys.stdout.flush()
    warnings = [record.getMessage() for record in collector.buffer]
    reply = {"error": error, "warnings": warnings, "data_has_changed": has_changed}
    return reply | {"is_refused": is_refused, "is_up_to_date": is_up_to_date}


@cache
def _load_tensorflow() -> None:
    """Imports TensorFlow, and exempts its many objects from the GC pass after each trial."""
    _ = tf.__version__, keras.layers
    gc.freeze()


def _make_callbacks(request: Mapping[str, Any]) -> list[LoopCallback]:
    if request["study_number"] is None or request["search"]["prune"] == "none":
        return []
    from muster.sweep.study import PruningCallback

    folder = Path(request["config"]["run_dir"]).parent
    return [PruningCallback(request["search"], folder, request["study_number"])]


if __name__ == "__main__":
    serve(int(sys.argv[1]), [int(core) for core in sys.argv[2:]])
