"""Runs a sweep's trials in the test's process, since a worker takes seconds to start."""

import json

import pytest

from muster.sweep import run, worker
from muster.sweep.trial_cache import TrialCache


class InProcessRunner:
    """Runs each trial as a worker would, but in this process."""

    def __init__(self, *_):
        self._cache, self._replies = TrialCache(), {}

    def capacity(self):
        return 1

    def start(self, requests):
        for number, request in requests.items():
            self._replies[number] = worker.run_trial(json.loads(json.dumps(request)), self._cache)

    def wait(self, seconds):
        replies, self._replies = self._replies, {}
        return replies

    def close(self):
        pass


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(run, "WorkerPool", InProcessRunner)
    monkeypatch.setattr(worker, "_load_tensorflow", lambda: None)  # It freezes the collector.
