"""Times a program from outside, by the lines that it prints."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from common import peak_gib


class Launch:
    """A running program, with a clock that stands still while the program is paused."""

    def __init__(self, argv: Sequence[object], environment: Mapping[str, str], cwd: Path) -> None:
        self._argv = list(map(str, argv))
        self._tail: deque[str] = deque(maxlen=30)
        self._banked, self._since = 0.0, time.monotonic()
        self._process = subprocess.Popen(
            self._argv,
            env={**environment, "PYTHONUNBUFFERED": "1"},
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

    def __enter__(self) -> Launch:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.returncode is None:
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()

    @property
    def seconds(self) -> float:
        """How long it has run."""
        return self._banked + time.monotonic() - self._since

    def until(self, pattern: str) -> re.Match[str]:
        """Waits for a line. The benchmark ends if the program does first."""
        for line in self._process.stdout:
            self._tail.append(line)
            if found := re.search(pattern, line):
                return found
        self._give_up()

    def pause(self) -> None:
        self._process.send_signal(signal.SIGSTOP)
        self._banked = self.seconds

    def resume(self) -> None:
        self._since = time.monotonic()
        self._process.send_signal(signal.SIGCONT)

    def finish(self, *, early: bool = False) -> float:
        """Waits for a successful end, or kills it `early`. Returns the peak memory in GiB."""
        if early:
            self._process.kill()
        self._tail.extend(self._process.stdout)
        _, self._process.returncode, usage = os.wait4(self._process.pid, 0)
        if self._process.returncode and not early:
            self._give_up()
        return peak_gib(usage)

    def _give_up(self) -> NoReturn:
        program = " ".join(self._argv[1:3])
        sys.exit(f"{''.join(self._tail)}\nThe race is off: `{program} ...` has ended as above.")
