import json
import threading
import time

import fsspec
import pytest

from tests.support.relay import serving
from tests.support.servers import write_keys
from vitscale.errors import UserError
from vitscale.storage import locations, s3_sessions
from vitscale.storage.locations import PATIENCE_VARIABLE, Location

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(s3, monkeypatch):
    """A file on S3, in a process that has no credentials yet."""
    (Location.of(s3) / "a").write(b"0123456789")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr(s3_sessions, "_LOOKUP_PAUSE_SECONDS", 0)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    return Location.of(s3) / "a"


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    return tmp_path / "keys"


def test_keys_that_arrive_late_are_found(stored, keys):
    threading.Timer(0.5, write_keys, [keys]).start()
    assert stored.read(2, 5) == b"234"


def test_keys_that_never_arrive_are_the_users_to_set(stored, monkeypatch):
    monkeypatch.setattr(locations, "_DEFAULT_PATIENCE", 0.1)
    with pytest.raises(UserError, match="Set AWS_PROFILE"):
        stored.exists()


@pytest.mark.parametrize("action", [Location.exists, Location.read, lambda file: file.read(2, 5)])
def test_keys_that_were_replaced_are_read_again(stored, keys, action):
    write_keys(keys, "expired")
    with pytest.raises(UserError, match="Cannot"):
        action(stored)
    write_keys(keys)
    assert action(stored)


def test_a_slow_instance_role_is_waited_for(stored, monkeypatch):
    asked = []

    def metadata_service(request):
        asked.append(request.path)
        if len(asked) <= 2:
            return 503, {}, b""
        if not request.path.endswith("/role"):
            return 200, {}, b"role"
        time.sleep(1.2)
        found = {
            "AccessKeyId": "testing",
            "SecretAccessKey": "testing-secret",
            "Token": "",
            "Expiration": "2999-01-01T00:00:00Z",
        }
        return 200, {}, json.dumps(found).encode()

    with serving(metadata_service) as mock:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", mock)
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        assert (stored.read(), stored.read(2, 5)) == (b"0123456789", b"234")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    assert sum(path.endswith("/role") for path in asked) == 1


def test_an_outage_is_not_taken_to_the_source_of_the_credentials(s3, relay, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv(PATIENCE_VARIABLE, "30")
    (file := Location.of(s3) / "a").write(b"abc")
    monkeypatch.setattr(s3_sessions, "_find_credentials", lambda fs: pytest.fail("It asked."))
    relay.fail_next(2, code="ServiceUnavailable")
    assert file.read() == b"abc"


@pytest.mark.parametrize("asked_for", [False, True])
def test_other_servers_get_amazons_checksums_only_when_asked(s3, relay, monkeypatch, asked_for):
    if asked_for:
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    (file := Location.of(s3) / "a").write(b"abc")
    assert file.read() == b"abc"
    headers = [name.lower() for request in relay.requests for name in request.headers]
    assert any("checksum" in name for name in headers) == asked_for


def test_amazon_keeps_its_checksums_and_the_pool_serves_a_workers_requests():
    """Making a client sends no request."""
    for options, pool in (({}, 64), ({"config_kwargs": {"max_pool_connections": 5}}, 5)):
        fs = fsspec.filesystem("s3", key="a", secret="b", skip_instance_cache=True, **options)
        config = s3_sessions.session_of(fs).file_system().s3.meta.config
        assert config.request_checksum_calculation == "when_supported"
        assert config.max_pool_connections == pool
