"""Readies MLflow's database and experiment, and says what its failures mean."""

import fcntl
import importlib.metadata
import os
import re
import socket
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vitscale.config.schema import TrackingSettings
from vitscale.console.redaction import redact
from vitscale.errors import UserError
from vitscale.storage.locations import Location

# A busy server, a gateway whose server is down, a busy SQLite, and a database server that is down.
_OUTAGE = re.compile(
    r"(too many|error code) (429|50[234])|database is locked|Connection refused|Can't connect"
)


def tracking_uri(settings: TrackingSettings) -> str:
    """MLflow's tracking URI.

    By default, the store that `mlflow ui` opens when it is run in this folder.
    """
    return (
        settings.uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{Path.cwd()}/mlflow.db"
    )


def unmade_database(uri: str) -> Path | None:
    """The SQLite file that `uri` names, if it has no tables yet."""
    found = re.fullmatch(r"sqlite(?:\+\w+)?:///(?!:memory:|file:)([^?]+)(\?.*)?", uri)
    file = Path(found[1]).resolve() if found else None
    return None if file is None or (file.exists() and file.stat().st_size) else file


def create_database(uri: str) -> None:
    """Make a new SQLite store elsewhere and move it into place.

    MLflow would migrate it in place, in dozens of steps, and a kill or a second process among
    them leaves a file that it can never open.
    """
    from mlflow import MlflowClient

    if (file := unmade_database(uri)) is None:
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as empty, tempfile.TemporaryDirectory() as scratch:
        fcntl.flock(empty, fcntl.LOCK_EX)
        if unmade_database(uri):  # Or whoever held the lock has made it.
            MlflowClient(f"sqlite:///{scratch}/new.db").search_experiments(max_results=1)
            Location.of(file).write(Path(scratch, "new.db").read_bytes())


def experiment_id(client: Any, settings: TrackingSettings) -> str:
    """The id of the experiment that the settings or MLflow's variables name.

    It is made if need be.
    """
    name = settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
    if not name and (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
        experiment = client.get_experiment(number)
    else:
        experiment = _experiment_named(client, name or "vitscale", tracking_uri(settings))
    if experiment.lifecycle_stage == "deleted":
        raise UserError(
            f"The experiment {experiment.name!r} has been deleted. Set tracking.experiment to "
            f"another, or run: mlflow experiments restore -x {experiment.experiment_id}"
        )
    return str(experiment.experiment_id)


def _experiment_named(client: Any, name: str, uri: str) -> Any:
    if uri.startswith("databricks") and not name.startswith("/"):
        raise UserError(
            "Databricks names an experiment by its path in the workspace. "
            f"Set one, such as tracking.experiment=/Users/YOU/{name}"
        )
    if experiment := client.get_experiment_by_name(name):
        return experiment
    try:
        return client.get_experiment(client.create_experiment(name))
    except Exception:  # Another job may have made it meanwhile.
        if experiment := client.get_experiment_by_name(name):
            return experiment
        raise


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def is_outage(error: Exception) -> bool:
    """Whether the store is only out of reach, so that the same request will work later."""
    return any(
        isinstance(cause, ConnectionError | TimeoutError | socket.gaierror)
        or _OUTAGE.search(str(cause))
        for cause in _causes(error)
    )


def describe_failure(error: Exception) -> str:
    """The cause in one line, and the remedy where MLflow's own words give none."""
    *_, first = _causes(error)  # The socket's or the database's words are the clearest.
    text = str(first if isinstance(first, OSError | sqlite3.Error) else error)
    cause = redact(text.partition("\n")[0])[:300].rstrip(". ")
    if "Invalid Host header" in text:
        return f"{cause}. Start mlflow server with this host and port in --allowed-hosts."
    if "No module named 'boto3'" in text:  # The latest boto3 needs a botocore that s3fs refuses.
        return f"{cause}. Run: pip install boto3=={importlib.metadata.version('botocore')}"
    if "_alembic_tmp" in text or "out-of-date database schema" in text:
        return f"{cause}. If the database holds no runs, delete it, and it will be made anew."
    return cause
