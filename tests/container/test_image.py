"""Runs the image that run.sh builds, as deploy/compose.yaml says to."""

import contextlib
import os
import signal
import subprocess
import tempfile
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from dataserver_client import Loader, UnavailableError
from dataserver_client.connection.control import ask
from dataserver_client.protocol.messages import Status
from support.daemon import Daemon, command, digests, eventually
from support.data import checksums, write_datums, write_folder
from support.deployed import RECIPE, documents
from support.network import needs_isolation

IMAGE = os.environ.get("DATASERVER_TEST_IMAGE")
pytestmark = [pytest.mark.skipif(not IMAGE, reason="run `make test-container`"), needs_isolation]

UID = 10001
TCP = "tcp://127.0.0.1:5555"
RECIPES = {"train": RECIPE, "lmdb": RECIPE, "leveldb": RECIPE, "hdf5": {"batch_size": 8}}


def buildah(*arguments):
    done = subprocess.run(["buildah", *arguments], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def service():
    return documents("compose.yaml")[0]["services"]["dataserver"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    photos, more = tmp_path_factory.mktemp("photos"), tmp_path_factory.mktemp("more")
    pixels = np.random.default_rng(0).integers(0, 256, (30, 3, 40, 48), np.uint8)
    write_folder(photos, 50)
    write_datums(more / "lmdb", pixels, range(30))
    write_datums(more / "leveldb", pixels, range(30), "leveldb")
    with h5py.File(more / "hdf5", "w") as file:
        file.create_dataset("data", data=pixels, compression="gzip")
    for path in (photos, more, *photos.rglob("*"), *more.rglob("*")):
        path.chmod(0o777)  # so that only the mount stands in the way of a write
    return SimpleNamespace(photos=photos, more=more)


@pytest.fixture(scope="module")
def expected(data):
    others = [f"{path.name}={path}" for path in data.more.iterdir()]
    with Daemon(f"train={data.photos}", *others, "--workers=1") as daemon:
        return {name: digests(daemon.loader(name, **how)) for name, how in RECIPES.items()}


class Container:
    def __init__(self, name, data, folder):
        self.name = name
        self.sockets = folder / "sockets"
        self.cache = folder / "cache"
        self.socket = f"ipc://{self.sockets}/server.sock"
        self._log = folder / "log"
        self.mounts = {
            "/data": f"{data.photos}:ro",
            "/more": f"{data.more}:ro",
            "/run/dataserver": f"{self.sockets}:rw",
            "/var/cache/dataserver": f"{self.cache}:rw",
        }
        self.sockets.mkdir(0o700)
        self.cache.mkdir()
        self.cache.chmod(0o1777)
        os.chown(self.sockets, UID, UID)

    def _command(self, words, options):
        volumes = [f"--volume={how.replace(':', f':{at}:')}" for at, how in self.mounts.items()]
        options = ["--isolation=chroot", "--cap-drop=ALL", *volumes, *options]
        return ["buildah", "run", *options, self.name, "--", *words]

    def run(self, *words, options=()):
        command = self._command(words, options)
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    @contextlib.contextmanager
    def serving(self, arguments, options=()):
        """Gives the daemon's pid. On the way out, SIGTERM must end it cleanly."""
        template = "{{index .Docker.Config.Entrypoint 0}}"
        entry = buildah("inspect", "--format", template, self.name)
        with open(self._log, "w") as log:
            command = self._command([entry, *arguments], options)
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

        def ready():
            assert process.poll() is None, self._log.read_text()
            with contextlib.suppress(UnavailableError):
                status = self.status()
                return (
                    all(row["state"] == "ready" for row in status["datasets"].values()) and status
                )

        pid = eventually(ready, 60)["pid"]
        try:
            yield pid
        finally:
            os.kill(pid, signal.SIGTERM)
            assert process.wait(10) == 0, self._log.read_text()
        assert "Traceback" not in self._log.read_text()
        assert not list(self.sockets.iterdir())

    def status(self):
        return ask(self.socket, Status()).status


@pytest.fixture(scope="module")
def working_container():
    name = buildah("from", "--pull-never", IMAGE)
    yield name
    buildah("rm", name)


@pytest.fixture
def container(working_container, data):
    with tempfile.TemporaryDirectory(prefix="ds-") as folder:
        yield Container(working_container, data, Path(folder))


def test_clients_outside_get_a_local_daemons_bytes(container, service, data, expected):
    before = checksums(data.more), checksums(data.photos)
    others = [f"{path.name}=/more/{path.name}" for path in data.more.iterdir()]
    with container.serving(
        [*service["command"], *others, "--listen=local", f"--listen={TCP}"]
    ) as pid:
        assert f"\nUid:\t{UID}\t{UID}\t" in Path(f"/proc/{pid}/status").read_text()
        assert container.status()["native"] != "python"
        for server, transport in [(container.socket, "shared memory"), (TCP, "frames")]:
            for name, recipe in RECIPES.items():
                eventually(lambda: not container.status()["clients"])
                loader = Loader(name, server=server, **recipe)
                len(loader)
                assert [row["transport"] for row in container.status()["clients"]] == [transport]
                assert digests(loader) == expected[name], (name, transport)
    assert (checksums(data.more), checksums(data.photos)) == before
    assert any(path.is_file() for path in container.cache.rglob("*"))


def test_the_health_check_follows_the_daemon(container, service):
    kind, *health = service["healthcheck"]["test"]
    assert kind == "CMD"
    assert "Connection refused" in container.run(*health).stderr
    with container.serving(service["command"]):
        eventually(lambda: container.run(*health).returncode == 0)
        assert "train" in container.run("dataserver", "status").stdout
    assert container.run(*health).returncode == 1


def test_any_user_can_run_it(container, service, expected):
    os.chown(container.sockets, 4321, 4321)
    with container.serving(service["command"], ["--user=4321:4321"]):
        assert digests(Loader("train", server=container.socket, **RECIPE)) == expected["train"]


def test_the_manifests_pod_serves_with_keys(container, expected, tmp_path, monkeypatch):
    config, _, stateful = documents("kubernetes.yaml")
    [pod] = stateful["spec"]["template"]["spec"]["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in pod["volumeMounts"]}
    for name in ("config", "keys"):
        (tmp_path / name).mkdir()
        container.mounts[mounts[name]] = f"{tmp_path / name}:ro"
    container.mounts[f"{mounts['data']}/train"] = container.mounts.pop("/data")
    environment = {variable["name"]: variable["value"] for variable in pod["env"]}
    container.mounts[environment["DATASERVER_RUNTIME_DIR"]] = f"{container.sockets}:rw"
    for name, text in config["data"].items():
        (tmp_path / "config" / name).write_text(text)
    monkeypatch.setenv("DATASERVER_KEY", str(tmp_path / "trainer"))
    (tmp_path / "keys/allow.toml").write_text(f'allow.me = "{command("keys").stdout.strip()}"')
    key = command("keys", tmp_path / "keys/daemon.key_secret").stdout.strip()
    os.chown(tmp_path / "keys/daemon.key_secret", 0, UID)
    os.chmod(tmp_path / "keys/daemon.key_secret", 0o440)

    ports = {port["name"]: port["containerPort"] for port in pod["ports"]}
    probe = pod["livenessProbe"]["httpGet"]
    with container.serving(pod["args"], [f"--env={k}={v}" for k, v in environment.items()]):
        server = f"tcp://{key}@127.0.0.1:{ports['batches']}"
        assert digests(Loader("train", server=server, **RECIPE)) == expected["train"]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://127.0.0.1:{ports[probe['port']]}{probe['path']}"
        with direct.open(url, timeout=10) as answer:
            assert answer.status == 200


def test_the_data_is_read_only_and_the_image_has_no_compiler(container):
    assert "Read-only file system" in container.run("touch", "/data/new").stderr
    assert container.run("sh", "-c", "! command -v gcc && test ! -e /src").returncode == 0
