"""One store against the mock: its protocols, faults and secrets."""

import base64
import itertools
import os
import socket
import ssl
import subprocess
import time

import pytest

from dataserver.sources.remote.credentials import find_login
from dataserver.sources.remote.store import RemoteStore
from dataserver_client import DataChangedError, DatasetError, DatasetSpec, ReadError, UsageError
from dataserver_client.common.text import without_secrets
from support.daemon import eventually
from support.object_server import AZURE_KEY, KEY, ObjectServer
from support.remote import noise, opened, read

CONTENT = noise(300_000)


@pytest.fixture(params=["s3", "gs", "az", "http"])
def url(request, server, bucket):
    (bucket / "x.bin").write_bytes(CONTENT)
    return (
        f"{server.url}/data/x.bin" if request.param == "http" else f"{request.param}://data/x.bin"
    )


def test_ranges_are_read_on_condition(url, server):
    store, stored = opened(url)
    assert read(store, stored, [(200_000, 9), (5, 10)]) == CONTENT[200_000:200_009] + CONTENT[5:15]
    assert server.requests[-1].headers["if-match"]
    assert store.find([url + "y"]) == [None]


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_listing_and_a_request_agree_on_the_version(scheme, bucket, server):
    for number in range(1100):
        (bucket / f"{number:04}").write_bytes(b"x" * (number % 2))
    store, empty = opened(f"{scheme}://data/0000")
    faults = iter([None, *[503] * 7])  # These are more than obstore retries by itself.
    server.fault = lambda request: next(faults, None)
    listed = sorted(store.walk(f"{scheme}://data"))
    assert (
        len(listed) == 1100 and listed[0] == empty and listed[1] == store.find([listed[1].name])[0]
    )
    server.forget()
    assert store.find([*(x.name for x in listed[20:]), empty.name + "x"]) == [*listed[20:], None]
    assert len(server.requests) <= 4


@pytest.mark.parametrize("fault", [503, 429, 500, "cut", "hang up", "stall", "silence"])
def test_passing_faults_are_retried(fault, server, bucket):
    (bucket / "x.bin").write_bytes(CONTENT)
    os.environ["DATASERVER_STORAGE_TIMEOUT"] = "4"
    store, stored = opened("s3://data/x.bin")
    faults = iter([fault] * (2 if fault in ("stall", "silence") else 7))
    server.fault = lambda request: next(faults, None)
    assert store.content(stored) == CONTENT
    assert next(faults, None) is None


@pytest.mark.parametrize("fault", [503, "silence"])
def test_lasting_faults_end_at_the_deadline_and_leave_no_trace(fault, server, bucket):
    (bucket / "x.bin").write_bytes(CONTENT)
    os.environ.update(DATASERVER_STORAGE_TIMEOUT="1", AWS_SESSION_TOKEN="dummysession")
    store, stored = opened("s3://data/x.bin")
    server.fault = lambda request: fault
    with pytest.raises(ReadError, match=r"s3://data/x\.bin at .* has failed for") as raised:
        store.content(stored)
    assert "dummy" not in repr(raised.value) and raised.value.__context__ is None
    server.fault = lambda request: None
    assert store.content(stored) == CONTENT


@pytest.mark.parametrize("kind", [None, "no conditions", "weak tag", "no tag"])
def test_a_replaced_object_is_noticed(url, kind, server, bucket):
    # Only a web server may leave out the tag.
    server.fault = lambda request: None if kind == "no tag" and url[:4] != "http" else kind
    store, stored = opened(url)
    assert read(store, stored, [(0, 4)]) == CONTENT[:4]
    (bucket / "x.bin").write_bytes(CONTENT[::-1])
    os.utime(bucket / "x.bin", (time.time() + 5,) * 2)
    with pytest.raises(DataChangedError, match=r"x\.bin was replaced"):
        read(store, stored, [(0, 4)])
    (bucket / "x.bin").unlink()
    with pytest.raises(DataChangedError):
        read(store, stored, [(0, 4)])


def test_an_object_that_is_replaced_within_a_cut_body_is_never_mixed(url, server, bucket):
    store, stored = opened(url)
    calls = itertools.count()

    def fault(request):
        if not next(calls):
            return "cut"
        (bucket / "new").write_bytes(CONTENT[::-1])
        (bucket / "new").rename(bucket / "x.bin")
        return "no conditions"

    server.fault = fault
    with pytest.raises(DataChangedError):
        store.content(stored)


def test_a_change_shows_even_if_a_cache_serves_everything(url, bucket):
    store, stored = opened(url)
    (bucket / "x.bin").write_bytes(b"new")

    def noticed():
        try:
            return store.verify([stored])
        except DataChangedError:
            return True

    eventually(noticed)


def test_a_refusal_is_not_retried_and_does_not_quote_the_reply(url, server):
    server.fault = lambda request: 403
    with pytest.raises(DatasetError, match=r"is denied \(403 Forbidden, Refused\)") as raised:
        opened(url)
    assert len(server.requests) == 1 and "dummy" not in repr(raised.value)


def test_a_server_without_ranges_is_refused(server, bucket):
    (bucket / "x.bin").write_bytes(CONTENT)
    server.fault = lambda request: "no ranges"
    with pytest.raises(DatasetError, match="does not serve ranges"):
        opened(f"{server.url}/data/x.bin")


def test_an_endpoint_where_nothing_listens_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        os.environ["AWS_ENDPOINT_URL"] = endpoint = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ReadError, match=rf"at {endpoint} has failed for \d s: .*refused"):
            opened("s3://data/x.bin")


def test_the_buckets_region_is_found(server, bucket):
    (bucket / "x.bin").write_bytes(CONTENT)
    server.region = "eu-north-1"
    store, stored = opened("s3://data/x.bin")
    assert store.content(stored) == CONTENT


def test_a_password_and_a_query_are_sent_but_not_kept(server, bucket):
    (bucket / "a b.bin").write_bytes(CONTENT)
    (bucket / "c.bin").write_bytes(CONTENT)
    for name in ("a%20b.bin", "c.bin"):
        plain = f"{server.url}/data/{name}"
        store, stored = opened(plain.replace("://", "://ann:p%40ss@") + "?id=1&sig=hush")
        assert store.content(stored) == CONTENT and stored.name == plain
        assert server.requests[-1].query == {"id": "1", "sig": "hush"}
        assert (
            server.requests[-1].headers["authorization"][6:]
            == base64.b64encode(b"ann:p@ss").decode()
        )
        assert "hush" not in stored.version
    # A new signature finds the same cached data, but another query may mean another object.
    versions = [opened(f"{plain}?{x}")[1] for x in ("id=1&sig=a", "id=1&sig=b", "id=2&sig=a")]
    assert versions[0] == versions[1] != versions[2]


@pytest.mark.parametrize("url", [f"s3://{KEY}:hush@data/x.bin", "az://data/x.bin?sv=1&sig=hush"])
def test_credentials_in_a_buckets_url_are_refused_unseen(url, server):
    with pytest.raises(UsageError, match="environment") as raised:
        opened(url)
    assert "hush" not in repr(raised.value) and not server.requests


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see 'https://u:p@h/a.tar?sig=1&x=2', then", "see 'https://h/a.tar', then"),
        ("ftp://u:p@h/a; s3://b/train-??.tar", "ftp://h/a; s3://b/train-??.tar"),
        ("tcp://key@h:1 or /a@b?c=d", "tcp://key@h:1 or /a@b?c=d"),
    ],
)
def test_only_secrets_are_removed_from_text(text, shown):
    assert without_secrets(text) == shown


def test_credentials_are_found_in_the_usual_places(tmp_path, server):
    """No request is made here."""
    text = f"AccountName=lab;AccountKey={AZURE_KEY};BlobEndpoint={server.url}"
    azure = find_login("az", {"AZURE_STORAGE_CONNECTION_STRING": text})
    assert azure.config == {"account_name": "lab", "account_key": AZURE_KEY, "endpoint": server.url}
    variables = {"HOME": str(tmp_path), "NO_GCE_CHECK": "true"}
    assert find_login("gs", variables).config == {"skip_signature": True}
    assert not find_login("gs", variables).has_identity
    file = tmp_path / ".config/gcloud/application_default_credentials.json"
    file.parent.mkdir(parents=True)
    file.write_text('{"private_key": "hush"}')
    assert find_login("gs", variables).config == {"application_credentials": str(file)}
    del os.environ["GOOGLE_BEARER_TOKEN"]
    os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = str(file)
    with pytest.raises(DatasetError, match="malformed") as raised:
        opened("gs://data/x.bin")
    assert "hush" not in repr(raised.value)


def test_https_needs_a_trusted_certificate(server, bucket, tmp_path):
    (bucket / "x.bin").write_bytes(CONTENT)
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subprocess.run(
        [
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"),
            *("-keyout", key, "-out", certificate),
        ],
        check=True,
        capture_output=True,
        timeout=60,
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ObjectServer(server.root, tls=context) as secure:
        with pytest.raises(DatasetError, match="InvalidCertificate"):
            opened(f"{secure.url}/data/x.bin")
        store, stored = opened(
            f"{secure.url}/data/x.bin", storage_env={"SSL_CERT_FILE": str(certificate)}
        )
        assert stored.name.startswith("https://") and store.content(stored) == CONTENT


def test_a_side_file_gets_the_patterns_password_but_a_listed_url_only_its_own(server, bucket):
    (bucket / "0.idx").write_bytes(CONTENT)
    side, secret = f"{server.url}/data/0.idx", server.url.replace("://", "://ann:hush@")
    pattern = f"{secret}/data/{{0..9}}.tar?sig=1"
    for path, expected in ((pattern, True), (f"{pattern}::{side}", False)):
        assert RemoteStore(path, DatasetSpec(path)).find([side])[0]
        request = server.requests[-1]
        assert ("sig" in request.query) == ("authorization" in request.headers) == expected
