"""What a process keeps from one run for the next: the data, and the traced step."""

from __future__ import annotations

import gc
import json
from collections.abc import Mapping
from typing import Any

from muster.data.pipeline import Arrays
from muster.engine.job import Job
from muster.engine.runtime import Runtime
from muster.engine.session import Session
from muster.registry import entries


class Warm:
    """Holds the latest data set and the latest session. A run alone uses a new one."""

    def __init__(self) -> None:
        self._data: tuple[str, Any] | None = None
        self._key: str | None = None
        self._session: Session | None = None
        self._untrained: tuple[Arrays, Arrays] = ({}, {})

    def data(self, config: Mapping[str, Any]) -> Any:
        """What the configured source returns."""
        key = json.dumps(config["data"])
        if self._data is None or self._data[0] != key:
            self._data = self._session = None
            self._data = (key, entries.build(config, "data", None))
        return self._data[1]

    def session(self, job: Job, runtime: Runtime) -> Session:
        """A session as it is before any weights are loaded or steps taken.

        The rate is fed to the step, so runs that differ only in it, or in its schedule, share one.
        """
        config: dict[str, Any] = {**job.config, "run_dir": None, "schedule": None}
        config["optimizer"] = {**config["optimizer"], "learning_rate": None}
        key = json.dumps(config)
        if self._session and key == self._key and self._session.repeatable:
            self._session.restore(*self._untrained)
        else:
            self._session = None
            gc.collect()  # so that two models are never held at once
            self._key, self._session = key, Session(job, runtime)
            self._untrained = self._session.raw_snapshot()
        return self._session
