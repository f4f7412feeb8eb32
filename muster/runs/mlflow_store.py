"""Reaches the MLflow store that the environment names, quietly, and keeps its password secret."""

from __future__ import annotations

import fcntl
import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import unquote

from muster.contracts import ConfigError

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")

# MLflow prints a run's address with the password in it.
_FORCED = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}
# By its own defaults, it would hold training up for minutes when its server is away.
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_CONFIGURE_LOGGING": "false",
}


class StoreError(Exception):
    """MLflow has failed. The message holds no password."""


@contextmanager
def talking() -> Iterator[None]:
    """Mutes MLflow's log, which may quote the address, and turns any failure into StoreError."""
    logger = logging.getLogger("mlflow")
    level = logger.level
    logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    except Exception as error:
        reason = " ".join(without_secrets(f"{type(error).__name__}: {error}").split())
        raise StoreError(reason[:400]) from None
    finally:
        logger.setLevel(level)


@contextmanager
def refusing() -> Iterator[None]:
    """As `talking`, before the run has begun: a failure is then a mistake in the set-up."""
    try:
        with talking():
            yield
    except StoreError as error:
        missing = str(error).startswith(("ModuleNotFoundError", "ImportError"))
        advice = (
            "Install the extra, pip install 'tf-muster[mlflow]', and any driver for the database."
            if missing
            else "Check MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME, or set mlflow=false."
        )
        raise ConfigError(f"mlflow=true: cannot use MLflow. {error}\n  {advice}") from None


def connect() -> tuple[Any, str]:
    """A client of the store, and the experiment's id. Raises ConfigError."""
    os.environ.update({name: os.environ.get(name, value) for name, value in _DEFAULTS.items()})
    os.environ.update(_FORCED)
    with refusing(), ExitStack() as stack:
        import mlflow

        uri = mlflow.get_tracking_uri()
        if re.split("[+:]", uri)[0] in _DATABASES:
            stack.enter_context(_database(uri))
        client = mlflow.MlflowClient(uri)
        return client, _experiment(client, os.environ.get("MLFLOW_EXPERIMENT_NAME") or "muster")


def without_secrets(text: str) -> str:
    """The text with the store's password starred out, however it is spelt."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    secrets = [os.environ.get(f"MLFLOW_TRACKING_{name}", "") for name in ("PASSWORD", "TOKEN")]
    secrets += re.findall(r"://[^:/]*:(.*)@", uri)
    secrets += re.findall(r"(?i)(?:password|pwd|token)(?:=|%3D)([^&;]+)", uri)
    # A parser cuts a password at a character that should have been escaped, and quotes a part.
    secrets += [part for secret in secrets for part in re.split("[/@:?#]", secret)]
    for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
        text = re.sub(re.escape(secret), "***", text, flags=re.IGNORECASE)
    return text


@contextmanager
def _database(uri: str) -> Iterator[None]:
    """Fails at once where MLflow would retry for minutes, and lets one process make the tables."""
    import sqlalchemy

    engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool)
    with ExitStack() as stack:
        if engine.name == "sqlite" and engine.url.database:
            folder = os.path.dirname(os.path.abspath(engine.url.database))
            os.makedirs(folder, exist_ok=True)
            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            with suppress(OSError):  # Some network file systems lock no folders.
                fcntl.flock(handle, fcntl.LOCK_EX)
        sqlalchemy.inspect(engine).get_table_names()
        yield


def _experiment(client: Any, name: str) -> str:
    found = client.get_experiment_by_name(name)
    if found is None:
        try:
            return str(client.create_experiment(name))
        except Exception:
            if (found := client.get_experiment_by_name(name)) is None:  # or another trial made it
                raise
    if found.lifecycle_stage != "active":
        raise ValueError(f"the experiment {name!r} has been deleted.")
    return str(found.experiment_id)
