import http.server
import logging
import os
import random
import ssl
import subprocess
import sys
import threading
import uuid
from urllib.parse import urlsplit

import fsspec
import pytest
import s3fs

from tests.support.runs import CHECKOUT, execute
from tests.support.servers import S3
from vitscale.errors import UserError
from vitscale.storage import signed_reads
from vitscale.storage.locations import Location, MissingFileError
from vitscale.storage.s3_sessions import session_of
from vitscale.storage.signed_reads import read_signed

pytestmark = pytest.mark.slow

CONTENT = random.Random(0).randbytes(100_000)


@pytest.fixture(autouse=True)
def slow_reads(monkeypatch):
    """The reads that s3fs is asked for."""
    seen, call = [], s3fs.S3FileSystem._call_s3

    async def spy(self, method, *arguments, **options):
        seen.extend([options] * (method == "get_object"))
        return await call(self, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", spy)
    monkeypatch.setattr(signed_reads, "_announcements", {})
    monkeypatch.setattr(os, "getpgrp", lambda: uuid.uuid4().hex)  # Each test is a job of its own.
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return seen


@pytest.mark.parametrize("name", ["a.tar", "a b+c%20é#&=.tar"])
def test_ranges_come_without_s3fs_and_no_signature_is_logged(s3, slow_reads, caplog, name):
    (file := Location.of(s3) / name).write(CONTENT)
    caplog.set_level(logging.DEBUG)
    rng = random.Random(1)
    for start in (0, 99_999, *(rng.randrange(100_000) for _ in range(20))):
        end = start + rng.randrange(1, 50_000)
        assert file.read(start, end) == CONTENT[start:end]
    assert not slow_reads
    assert caplog.records
    assert "X-Amz-Signature" not in caplog.text


def test_s3fs_names_what_is_missing_or_refused(s3, monkeypatch):
    (Location.of(s3) / "a").write(CONTENT)
    with pytest.raises(MissingFileError):
        (Location.of(s3) / "b").read(0, 10)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    s3fs.S3FileSystem.clear_instance_cache()
    with pytest.raises(UserError, match="Cannot read"):
        (Location.of(s3) / "a").read(0, 10)


def test_a_missing_object_or_a_range_past_the_end_does_not_stop_them(s3, slow_reads):
    (file := Location.of(s3) / "a").write(CONTENT)
    with pytest.raises(MissingFileError):
        (Location.of(s3) / "b").read(0, 10)
    assert (file.read(200_000, 200_010), file.read(0, 10)) == (b"", CONTENT[:10])
    assert len(slow_reads) == 1


def test_a_503_sends_one_read_through_s3fs(s3, relay, slow_reads, capfd):
    (file := Location.of(s3) / "a").write(CONTENT)
    relay.fail_next(2)
    assert [file.read(n, n + 1) for n in range(10)] == [CONTENT[n : n + 1] for n in range(10)]
    assert len(slow_reads) == 1
    assert "Warning" not in capfd.readouterr().err


def test_a_url_that_has_expired_is_signed_again(s3, relay, slow_reads, capfd):
    (file := Location.of(s3) / "a").write(CONTENT)
    relay.fail_next(1, status=400, code="ExpiredToken")
    assert [file.read(0, 10) for _ in range(5)] == 5 * [CONTENT[:10]]
    assert len(slow_reads) == 1
    assert "Warning" not in capfd.readouterr().err


def test_where_only_they_are_refused_they_pause_and_say_so_once(
    s3, relay, slow_reads, capfd, monkeypatch
):
    (file := Location.of(s3) / "a").write(CONTENT)
    relay.refuses = lambda request: "X-Amz-Signature" in request.path
    monkeypatch.setattr(signed_reads, "_PAUSE_SECONDS", 0)
    assert [file.read(0, 10) for _ in range(3)] == 3 * [CONTENT[:10]]
    relay.refuses = lambda request: False
    assert (file.read(0, 10), len(slow_reads)) == (CONTENT[:10], 3)
    said = capfd.readouterr().err
    assert (said.count("Warning"), "status 403" in said, "Signature" in said) == (1, True, False)


def test_of_a_jobs_processes_one_says_that_they_are_off(s3, relay):
    (file := Location.of(s3) / "a").write(CONTENT)
    relay.refuses = lambda request: "X-Amz-Signature" in request.path
    script = f"""
import os, subprocess, sys
from vitscale.storage.locations import Location
rank, *others = sys.argv[1:]
os.environ.update(RANK=rank, WORLD_SIZE="2")
print(len(Location.of({file.url!r}).read(0, 10)), "bytes", file=sys.stderr)
if others:
    subprocess.run([*sys.orig_argv[:3], *others])
"""
    # Rank 1, rank 0, and a worker of rank 0.
    said = execute([sys.executable, "-c", script, 1, 0, 0], cwd=CHECKOUT, start_new_session=True)
    assert ["are off" in line for line in said.stderr.splitlines()] == [False, True, False, False]


def test_they_can_be_switched_off(s3, slow_reads, monkeypatch, capfd):
    (file := Location.of(s3) / "a").write(CONTENT)
    monkeypatch.setenv("VITSCALE_SIGNED_READS", "0")
    assert (file.read(0, 10), len(slow_reads)) == (CONTENT[:10], 1)
    assert "Warning" not in capfd.readouterr().err


def test_a_proxy_is_not_bypassed(s3, s3_server, relay, slow_reads, monkeypatch, capfd):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    monkeypatch.setenv("http_proxy", relay.endpoint)
    (file := Location.of(s3) / "a").write(CONTENT)
    assert (file.read(0, 10), len(slow_reads)) == (CONTENT[:10], 1)
    assert "GET" in [request.command for request in relay.requests]
    assert "behind a proxy" in capfd.readouterr().err


@pytest.mark.parametrize("names", [["https_proxy"], ["http_proxy", "no_proxy"]])
def test_a_proxy_for_other_hosts_changes_nothing(s3, relay, slow_reads, monkeypatch, names):
    for name, value in zip(names, [relay.endpoint, "127.0.0.1"], strict=False):
        monkeypatch.setenv(name, value)
    (file := Location.of(s3) / "a").write(CONTENT)
    assert (file.read(0, 10), slow_reads) == (CONTENT[:10], [])


def test_the_requester_can_pay(s3, relay, slow_reads, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"requester_pays": True})
    relay.refuses = lambda request: request.headers["x-amz-request-payer"] != "requester"
    (file := Location.of(s3) / "a").write(CONTENT)
    assert (file.read(0, 10), slow_reads) == (CONTENT[:10], [])


@pytest.mark.parametrize(
    ("bucket", "variables", "host"),
    [
        ("lab", {"AWS_REGION": "eu-south-2"}, "lab.s3.eu-south-2.amazonaws.com"),
        ("lab", {"AWS_DEFAULT_REGION": "eu-south-2"}, "lab.s3.eu-south-2.amazonaws.com"),
        ("my.lab", {"AWS_REGION": "eu-south-2"}, "s3.eu-south-2.amazonaws.com"),
    ],
)
def test_amazons_urls_name_the_regions_host(monkeypatch, bucket, variables, host):
    """Signing sends no request."""
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    fs = session_of(s3fs.S3FileSystem(key="a", secret="b", skip_instance_cache=True)).file_system()
    for found, region in ((None, "eu-south-2"), ("il-central-1", "il-central-1")):
        url = urlsplit(signed_reads._signer(fs, found).sign(f"{bucket}/a"))
        assert url.netloc == host.replace("eu-south-2", region)
        assert f"%2F{region}%2F" in url.query


def test_the_buckets_region_is_found(tmp_path, monkeypatch, slow_reads, capfd):
    server = S3(tmp_path)
    try:
        server.use(monkeypatch)
        (file := Location.of("s3://lab/a")).write(CONTENT)
        server.stop()
        server.start(S3_REGION="eu-south-2")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
        s3fs.S3FileSystem.clear_instance_cache()
        assert [Location.of(file.url).read(0, 10) for _ in range(5)] == 5 * [CONTENT[:10]]
        assert len(slow_reads) == 1
        assert "Warning" not in capfd.readouterr().err
    finally:
        server.stop()


def test_a_restarted_server_is_read_again(tmp_path, monkeypatch, slow_reads):
    server = S3(tmp_path)
    try:
        server.use(monkeypatch)
        (file := Location.of("s3://lab/a")).write(CONTENT)
        assert file.read(5, 10) == CONTENT[5:10]
        server.stop()
        server.start()
        assert file.read(10, 20) == CONTENT[10:20]
        assert not slow_reads
    finally:
        server.stop()


@pytest.fixture
def secure_server(tmp_path):
    """Answers over TLS with the client's port, and cuts the object `cut` short."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.close_connection = "/cut?" in self.path
            self.send_response(206)
            self.send_header("Content-Length", str(2 + self.close_connection))
            self.end_headers()
            self.wfile.write(self.client_address[1].to_bytes(2))

    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=s3"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        yield {"endpoint_url": f"https://127.0.0.1:{server.server_port}", "key": "a", "secret": "b"}
        server.shutdown()


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"])
def test_tls_is_verified_and_a_connection_is_used_again(
    secure_server, tmp_path, monkeypatch, variable
):
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    doubting = s3fs.S3FileSystem(**secure_server, skip_instance_cache=True)
    assert read_signed(doubting, "lab/a", 0, 2) is None
    monkeypatch.setenv(variable, str(tmp_path / "cert.pem"))
    trusting = s3fs.S3FileSystem(**secure_server, skip_instance_cache=True)
    assert read_signed(trusting, "lab/a", 0, 2) == read_signed(trusting, "lab/b", 0, 2) is not None
    assert read_signed(trusting, "lab/cut", 0, 3) is None
