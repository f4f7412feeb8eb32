"""Signs the plug-ins that a launch records, so that a folder from elsewhere cannot import code.

The signature, stored as `seal`, is an HMAC whose key stays in the user's state directory.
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

from platformdirs.unix import Unix


def sign_launch(launch: Mapping[str, Any]) -> str | None:
    """Signs a launch record. Returns None if it names no code, or if no key can be stored."""
    signed = [launch["plugins"]]
    if "overrides" in launch:  # Resuming a sweep composes its configs from these.
        signed += [launch.get(name) for name in ("overrides", "sources", "working_folder")]
    return _sign(signed)


def sign_code(hashes: Mapping[str, Any]) -> str | None:
    """Signs the hashes of a launch's plug-ins, which makes their copies safe to run."""
    return _sign([hashes])


def _sign(signed: list[Any]) -> str | None:
    if not any(signed) or not (key := _load_or_create_key()):
        return None
    return hmac.new(key, json.dumps(signed, sort_keys=True).encode(), "sha256").hexdigest()


def is_signed(launch: Mapping[str, Any]) -> bool:
    """Returns whether this user signed the launch record, and it has not been edited since."""
    return (expected := sign_launch(launch)) is not None and launch.get("seal") == expected


def state_folder() -> Path:
    # It is the XDG location on macOS too: moving the key would void every signature.
    return Unix("muster").user_state_path


def _load_or_create_key() -> bytes | None:
    try:
        path = state_folder() / "key"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # The temporary file has mode 600. If two launches race, the first link wins.
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
                draft.write(secrets.token_bytes(32))
                with suppress(FileExistsError):
                    os.link(draft.name, path)
        return path.read_bytes()
    except (OSError, RuntimeError):  # RuntimeError means that there is no home directory.
        return None
