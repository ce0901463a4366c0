import http.client
import os
import socket
import subprocess
import tempfile
from unittest import mock

import pytest

from support.daemon import eventually
from support.object_server import KEY, SECRET, ObjectServer, isolate


@pytest.fixture(autouse=True)
def server(tmp_path):
    """The mock, with the empty bucket `data`. No variable leads anywhere else."""
    (tmp_path / "home").mkdir()
    (tmp_path / "buckets/data").mkdir(parents=True)
    with ObjectServer(tmp_path / "buckets") as server, mock.patch.dict(os.environ):
        isolate(os.environ, tmp_path / "home", server.url)
        yield server


@pytest.fixture
def bucket(server):
    return server.root / "data"


@pytest.fixture
def own_cache(server, tmp_path):
    """For this process, and for daemons that are started from now on."""
    os.environ["DATASERVER_CACHE_DIR"] = str(tmp_path / "cache")
    return tmp_path / "cache/objects"


@pytest.fixture(scope="session")
def minio_endpoint():
    program = os.environ.get("DATASERVER_TEST_MINIO")
    assert program, "run `make test-cloud`, or name a MinIO program in DATASERVER_TEST_MINIO"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def is_ready():
        assert process.poll() is None, "MinIO has ended"
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()

    with tempfile.TemporaryDirectory() as folder:
        os.makedirs(f"{folder}/buckets/data")
        login = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        options = ["--address", f"127.0.0.1:{port}", "--certs-dir", f"{folder}/certs", "--quiet"]
        process = subprocess.Popen(
            [program, "server", f"{folder}/buckets", *options],
            env={"HOME": folder, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off", **login},
            stdout=subprocess.DEVNULL,
        )
        try:
            eventually(is_ready, 60)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait(20)


@pytest.fixture
def minio(server, minio_endpoint):
    """obstore's handle on the bucket `data` of a real MinIO, which s3:// now leads to."""
    from obstore.store import S3Store

    os.environ["AWS_ENDPOINT_URL"] = minio_endpoint
    return S3Store("data", client_options={"allow_http": True})
