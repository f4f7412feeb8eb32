"""Tells the launches that this user has made on this machine from those made elsewhere.

A folder's own word proves nothing. So what it says to import carries a seal, made with a key that
never leaves the user's home.
"""

from __future__ import annotations

import hmac
import json
import os
import secrets
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any


def seal(launch: Mapping[str, Any]) -> str | None:
    """For a run's or a sweep's launch. None if it names no code, or if no key can be kept."""
    covered = [launch["plugins"]]
    if "overrides" in launch:  # A sweep is composed again from these.
        covered += [launch.get(name) for name in ("overrides", "sources", "working_folder")]
    if not any(covered) or not (key := _key()):
        return None
    return hmac.new(key, json.dumps(covered, sort_keys=True).encode(), "sha256").hexdigest()


def made_here(launch: Mapping[str, Any]) -> bool:
    """Whether a recorded launch has this user's seal, and has not been edited since."""
    return (expected := seal(launch)) is not None and launch.get("seal") == expected


def _key() -> bytes | None:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    path = Path(state, "muster", "key")
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Only its owner can read it. Of two launches at once, the first to link it wins.
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
                draft.write(secrets.token_bytes(32))
                with suppress(FileExistsError):
                    os.link(draft.name, path)
        return path.read_bytes()
    except OSError:
        return None
