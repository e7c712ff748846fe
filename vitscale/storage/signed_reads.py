"""Ranged reads of S3 objects by signed URL, for a fraction of the CPU that s3fs spends on one.

This is only a fast path. A read that fails is left to s3fs, which knows how to retry and how to
name an error. The fast path is given up only where it fails while s3fs succeeds.
"""

import os
import socket
import ssl
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from http.client import HTTPConnection, HTTPSConnection
from typing import Any
from urllib.parse import SplitResult, urlsplit

from botocore.utils import get_environ_proxies  # type: ignore[import-untyped]

from vitscale.console import log
from vitscale.storage.s3_sessions import is_amazon

SWITCH_VARIABLE = "VITSCALE_SIGNED_READS"
_VALID_SECONDS, _PAUSE_SECONDS = 3600, 300
_CONNECT_SECONDS, _READ_SECONDS = 2, 15
_announcements: dict[str, socket.socket] = {}


class _Unusable(Exception):
    """Why a read by signed URL failed, in words that hold no signature."""


class _Bucket:
    def __init__(self, fs: Any, name: str) -> None:
        self._fs, self._name, self._region = fs, name, None
        # Bare connections: urllib3 takes about 40% more CPU for a request.
        self._idle: dict[str, list[HTTPConnection]] = defaultdict(list)
        self._urls: dict[str, SplitResult] = {}
        self._signer: Any = None
        self._signing, self._reviewing = threading.Lock(), threading.Lock()
        self._renew_at = self._paused_until = 0.0
        self._has_failed = False

    def read(self, path: str, start: int, end: int) -> bytes | None:
        if time.monotonic() < self._paused_until:
            return None
        try:
            return self._read(path, start, end)
        except Exception:  # s3fs may meet the same, and its message holds no signature.
            self._has_failed = True
            return None

    def review(self, path: str) -> None:
        """Sign afresh for the bucket's own region, and pause if even that fails."""
        if not (self._has_failed and self._reviewing.acquire(blocking=False)):
            return
        try:
            if time.monotonic() >= self._paused_until:
                if (region := _bucket_region(self._fs, self._name)) not in (None, self._region):
                    with self._signing:
                        self._region, self._signer = region, None
                self._renew_at = 0
                self._read(path, 0, 1)
        except Exception as error:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            is_safe = isinstance(error, _Unusable | OSError)
            _announce_pause(self._name, str(error) if is_safe else type(error).__name__)
        finally:
            self._has_failed = False
            self._reviewing.release()

    def _read(self, path: str, start: int, end: int) -> bytes | None:
        url = self._url(path)
        with suppress(IndexError, OSError):  # None is idle, or the server has closed it.
            return self._get(self._idle[url.netloc].pop(), url, start, end)
        return self._get(self._connect(url), url, start, end)

    def _url(self, path: str) -> SplitResult:
        if (now := time.monotonic()) >= self._renew_at:
            self._urls, self._renew_at = {}, now + 0.9 * _VALID_SECONDS
        if (url := self._urls.get(path)) is None:
            with self._signing:
                self._signer = self._signer or _signer(self._fs, self._region)
                url = urlsplit(self._signer.sign(path, _VALID_SECONDS, **self._fs.req_kw))
                self._urls[path] = url
        return url

    def _connect(self, url: SplitResult) -> HTTPConnection:
        proxies = self._fs.config_kwargs.get("proxies")
        if url.scheme in (get_environ_proxies(url.geturl()) if proxies is None else proxies):
            raise _Unusable("its host is behind a proxy")
        connection = (
            HTTPSConnection(url.netloc, timeout=_CONNECT_SECONDS, context=self._tls)
            if url.scheme == "https"
            else HTTPConnection(url.netloc, timeout=_CONNECT_SECONDS)
        )
        connection.connect()
        connection.sock.settimeout(_READ_SECONDS)
        return connection

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """A TLS context with the certificates that botocore was told to trust, or the system's."""
        bundle = (
            self._fs.client_kwargs.get("verify")
            or self._fs.session.get_config_variable("ca_bundle")
            or os.environ.get("REQUESTS_CA_BUNDLE")
        )
        return ssl.create_default_context(cafile=bundle if isinstance(bundle, str) else None)

    def _get(
        self, connection: HTTPConnection, url: SplitResult, start: int, end: int
    ) -> bytes | None:
        headers = {"Range": f"bytes={start}-{end - 1}"}
        if self._fs.req_kw:
            headers["x-amz-request-payer"] = "requester"
        try:
            connection.request("GET", f"{url.path}?{url.query}", headers=headers)
            with connection.getresponse() as reply:
                status = reply.status
                is_transient = status >= 500 or status == HTTPStatus.TOO_MANY_REQUESTS
                is_past_end = status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
                if not (status == HTTPStatus.PARTIAL_CONTENT or is_transient or is_past_end):
                    raise _Unusable(f"the server answers them with status {status}")
                data = reply.read()
        except BaseException:
            connection.close()
            raise
        if connection.sock:  # S3 ends a connection after some requests.
            self._idle[url.netloc].append(connection)
        return None if is_transient else b"" if is_past_end else data


def read_signed(fs: Any, path: str, start: int, end: int) -> bytes | None:
    """The bytes from `start` to `end` of an object on the S3FileSystem `fs`, or None."""
    if os.environ.get(SWITCH_VARIABLE, "").lower() in ("0", "false", "off", "no"):
        return None
    return _bucket_of(fs, path).read(path, start, end)


def review_signed_reads(fs: Any, path: str) -> None:
    """Check whether signed reads still work.

    Call when s3fs has read what `read_signed` could not.
    """
    _bucket_of(fs, path).review(path)


def _bucket_of(fs: Any, path: str) -> _Bucket:
    """The signed reader of a path's bucket.

    It is kept on the file system, and so dropped with it when the credentials change.
    """
    buckets, name = vars(fs).setdefault("_signed_reads", {}), path.partition("/")[0]
    return buckets.get(name) or buckets.setdefault(name, _Bucket(fs, name))


def _signer(fs: Any, region: str | None) -> Any:
    """A file system with the credentials of `fs`, set up to sign URLs."""
    fs.connect()
    config = fs.config_kwargs | {"signature_version": "s3v4"}  # The default is an older one.
    if is_amazon(fs):  # Or URLs would name the global host, which newer regions refuse.
        config["s3"] = {"addressing_style": "virtual"} | (config.get("s3") or {})
    options = {
        "config_kwargs": config,
        "client_kwargs": fs.client_kwargs | ({"region_name": region} if region else {}),
        "session": fs.session,
        "skip_instance_cache": True,
    }
    return type(fs)(**fs.storage_options | options)


def _bucket_region(fs: Any, bucket: str) -> Any:
    """A bucket's region, or None if the server does not name it.

    S3 names it even to those who may not list the bucket.
    """
    try:
        reply = fs.call_s3("head_bucket", Bucket=bucket)
    except OSError as error:
        reply = getattr(error.__cause__, "response", {})
    return reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")


def _announce_pause(bucket: str, reason: str) -> None:
    """Warn that signed reads are paused, once for a job.

    The first of rank 0 and its loader workers, which are a process group, does so.
    """
    if bucket in _announcements or os.environ.get("RANK", "0") != "0":
        return
    claim = _announcements[bucket] = socket.socket(socket.AF_UNIX)
    with suppress(OSError):
        # An abstract address has one owner, and leaves no file behind. Nothing listens on it.
        claim.bind(f"\0vitscale-{os.getpgrp()}-{bucket}"[:100])
        log.warning(
            "Reads by signed URL are off for the bucket %s: %s. They go through s3fs, which takes "
            "more of the loader's CPU. %s=0 chooses that without this warning.",
            *(bucket, reason, SWITCH_VARIABLE),
        )
