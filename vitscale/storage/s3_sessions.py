"""Sets s3fs up for real clouds, and replaces its client when the credentials have changed.

botocore looks for credentials once for each client. A client that found none, or whose keys came
from a file that has since been rewritten, would otherwise fail for ever.
"""

import os
import threading
import time
from contextlib import suppress
from typing import Any

from aiobotocore.session import AioSession  # type: ignore[import-untyped]
from botocore import exceptions  # type: ignore[import-untyped]
from botocore.configprovider import ConfiguredEndpointProvider  # type: ignore[import-untyped]
from fsspec.asyn import sync

_CONNECTIONS = 64  # More than a loader worker has requests in flight. botocore's default is 10.
_METADATA_SECONDS = 3  # botocore's 1 s is too short when all of a node's processes ask at once.
_LOOKUP_PAUSE_SECONDS = 1


class S3Session:
    """Holds the S3FileSystem that has the latest credentials."""

    def __init__(self, fs: Any) -> None:
        self._fs, self._is_configured, self._credentials = fs, False, None
        self._lock, self._next_lookup = threading.Lock(), 0.0

    def file_system(self) -> Any:
        if not self._is_configured:
            with self._lock:
                if not self._is_configured:
                    self._credentials = _find_credentials(_configured(self._fs))
                    self._is_configured = True
        return self._fs

    def renew(self, failed: Any, error: Exception) -> bool:
        """Look the credentials up again. True if they are no longer those of `failed`."""
        if is_outage(error):  # Thousands of workers would take it to the credentials' source.
            return False
        with self._lock:
            if self._fs is failed and time.monotonic() >= self._next_lookup:
                with suppress(Exception):  # The caller has the first failure to report.
                    # A new instance, since `connect(refresh=True)` never frees the old client.
                    fresh = type(failed)(**failed.storage_options | {"skip_instance_cache": True})
                    found = _find_credentials(_configured(fresh))
                    if found not in (None, self._credentials):
                        self._fs, self._credentials, self._is_configured = fresh, found, True
                self._next_lookup = time.monotonic() + _LOOKUP_PAUSE_SECONDS
            return self._fs is not failed


_sessions: dict[int, tuple[Any, S3Session]] = {}  # The instance is kept, and so its id.


def session_of(fs: Any) -> S3Session:
    """A file system's session.

    fsspec has one instance for each process and set of options, and so does this.
    """
    return (_sessions.get(id(fs)) or _sessions.setdefault(id(fs), (fs, S3Session(fs))))[1]


def _configured(fs: Any) -> Any:
    """Change the defaults that do not suit us. Whatever the user has set stays."""
    fs.config_kwargs = {"max_pool_connections": _CONNECTIONS} | fs.config_kwargs
    session = fs.session = fs.storage_options.get("session") or AioSession(**fs.kwargs)
    profile = session.get_scoped_config()

    def set_default(name: str, variable: str, value: object) -> None:
        if value and variable not in os.environ and name not in profile:
            session.set_config_variable(name, value)

    set_default("region", "AWS_DEFAULT_REGION", os.environ.get("AWS_REGION"))
    set_default("metadata_service_timeout", "AWS_METADATA_SERVICE_TIMEOUT", _METADATA_SECONDS)
    if not is_amazon(fs):  # Ceph and Google Cloud Storage refuse Amazon's newer checksums.
        for name in ("request_checksum_calculation", "response_checksum_validation"):
            set_default(name, f"AWS_{name.upper()}", "when_required")
    return fs


def is_amazon(fs: Any) -> bool:
    """Whether botocore chooses the host, because the user has named no endpoint."""
    named = ConfiguredEndpointProvider(fs.session.full_config, fs.session.get_scoped_config(), "s3")
    return not (fs.endpoint_url or fs.client_kwargs.get("endpoint_url") or named.provide())


def _find_credentials(fs: Any) -> Any:
    """What botocore finds by itself, or None. Keys that were given as options never change."""
    if not (fs.anon or fs.key or fs.client_kwargs.get("aws_access_key_id")):
        with suppress(Exception):  # There are none, or their source is failing.
            return sync(fs.loop, sync(fs.loop, fs.session.get_credentials).get_frozen_credentials)
    return None


def is_outage(error: Exception) -> bool:
    """Whether S3 is unreachable or overloaded.

    Any other failure may be the credentials': to a HEAD, an expired token is a bare 400.
    """
    reply = getattr(error.__cause__, "response", None) or {}
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    unreachable = exceptions.ConnectionError | exceptions.HTTPClientError | TimeoutError
    return status >= 500 or status == 429 or isinstance(error, unreachable)
