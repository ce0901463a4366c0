import os
import re
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import zmq.auth
from zmq.utils import z85

from dataserver_client import AccessError, Loader, UnavailableError, UsageError
from dataserver_client.connection import keys
from dataserver_client.connection.control import ask
from dataserver_client.connection.endpoints import resolve, tcp_parts
from dataserver_client.protocol.messages import Status, Stop
from support.daemon import Daemon, command, digests, eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def team(tmp_path_factory, numbers):
    folder = tmp_path_factory.mktemp("keys")
    public = {}
    for name in ("alice", "bob", "stranger"):
        keys.create(folder / name)
        public[name] = keys.key_text(keys.load(folder / name).public)
    allow = [f"--allow={name}={public[name]}" for name in ("alice", "bob")]
    env = {"DATASERVER_KEY": str(folder / "owner"), "DATASERVER_RUNTIME_DIR": str(folder / "run")}
    with (
        Daemon(f"n={numbers}", *allow, tcp=True, env=env) as keyed,
        Daemon(f"n={numbers}", tcp=True) as plain,
    ):
        yield SimpleNamespace(keyed=keyed, plain=plain, folder=folder, public=public)


@pytest.fixture
def become(team, monkeypatch):
    return lambda name: monkeypatch.setenv("DATASERVER_KEY", str(team.folder / name))


def test_keys_makes_one_private_standard_certificate(tmp_path):
    first, again = command("keys", umask=0), command("keys")
    file = tmp_path / "config/dataserver/id.key_secret"
    assert (first.returncode, again.stdout, again.stderr) == (0, first.stdout, "")
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    public, secret = zmq.auth.load_certificate(file)
    assert z85.decode(public) == keys.public_key(first.stdout)
    assert secret.decode() not in first.stdout + first.stderr


def test_certificates_of_other_tools_and_editors_are_read_and_others_left_alone(tmp_path):
    public_file, _ = zmq.auth.create_certificates(tmp_path, "z")
    file, public = tmp_path / "z.key_secret", zmq.auth.load_certificate(public_file)[0]
    text = file.read_text()
    for content in (text.encode(), text.replace("\n", "\r\n").encode("utf-16")):
        file.write_bytes(content)
        assert keys.load(file).public == z85.decode(public)
    other = zmq.curve_keypair()[0].decode()
    for damaged in (
        "",
        text[: text.index("secret-key") + 30],
        text.replace(public.decode(), other),
    ):
        file.write_text(damaged)
        assert not keys.create(file)
        with pytest.raises(AccessError, match="damaged"):
            keys.load(file)
        assert file.read_text() == damaged


def test_a_key_that_is_cut_short_is_no_endpoint(team):
    with pytest.raises(UsageError, match="52 letters"):
        resolve(team.keyed.tcp.replace("//", "//a"))


def test_a_listed_key_gets_the_same_bytes_under_its_name(team, become):
    become("alice")
    assert team.keyed.tcp in team.keyed.log
    expected = digests(team.keyed.loader("n", batch_size=4))
    assert digests(Loader("n", server=team.keyed.tcp, batch_size=4)) == expected
    assert "alice opened n" in team.keyed.log


def test_a_queue_belongs_to_a_key(team, become):
    loaders = []
    for name in ("alice", "alice", "bob"):
        become(name)
        loaders.append(Loader("n", server=team.keyed.tcp, batch_size=2, queue="q"))
        loaders[-1].first = next(iter(loaders[-1]))[0][0, 0]
    firsts = [loader.first for loader in loaders]
    for loader in loaders:
        loader.close()
    assert firsts[0] == firsts[2] == 0 != firsts[1]


@pytest.mark.parametrize(
    ("user", "daemon", "key", "way_out"),
    [
        ("stranger", "keyed", "right", "does not allow your key"),
        ("nobody", "keyed", "right", "Make one with `dataserver keys`"),
        ("alice", "keyed", None, "needs keys"),
        ("alice", "keyed", "wrong", "a different key from the one in the endpoint"),
        ("alice", "plain", "right", "uses no keys"),
    ],
)
def test_a_refused_client_is_told_at_once(team, become, user, daemon, key, way_out):
    become(user)
    choices = {"right": tcp_parts(team.keyed.tcp).key, "wrong": keys.public_key(team.public["bob"])}
    endpoint = tcp_parts(getattr(team, daemon).tcp)._replace(key=choices.get(key)).endpoint
    with pytest.raises(AccessError, match=way_out):
        digests(Loader("n", server=endpoint, batch_size=2, timeout=5))
    with pytest.raises(AccessError, match=way_out):
        ask(endpoint, Status())


def test_status_shows_a_refusal_and_the_log_shows_the_key(team, become):
    become("stranger")
    result = command("status", "--server", team.keyed.tcp)
    assert result.returncode == 1
    assert team.public["stranger"] in result.stderr
    assert f"refused the key {team.public['stranger']}" in team.keyed.log


def test_a_guest_sees_no_path_or_other_user_and_cannot_stop(team, become, numbers):
    become("alice")
    with Loader("n", server=team.keyed.tcp, batch_size=2) as loader:
        next(iter(loader))
        assert {row["user"] for row in ask(team.keyed.tcp, Status()).status["clients"]} == {"alice"}
        become("bob")
        status = ask(team.keyed.tcp, Status()).status
        assert status["datasets"]["n"]["records"] == 10
        for private in ("alice", numbers.name, str(team.keyed.folder)):
            assert private not in str(status)
        assert "Another user's daemon" in command("status", "--server", team.keyed.tcp).stdout
        with pytest.raises(AccessError, match="only the daemon's owner"):
            ask(team.keyed.tcp, Stop())
        become("owner")
        assert ask(team.keyed.tcp, Status()).status["pid"] == team.keyed.process.pid


def test_a_loader_with_keys_outlives_a_stop_by_the_owners_key(team, become):
    become("alice")
    expected = digests(team.keyed.loader("n", batch_size=1))
    with Loader("n", server=team.keyed.tcp, batch_size=1, prefetch=1) as loader:
        assert len(list(loader)) == 10
        owner = {**os.environ, "DATASERVER_KEY": str(team.folder / "owner")}
        assert command("stop", "--server", team.keyed.tcp, env=owner).returncode == 0
        assert team.keyed.process.wait(20) == 0
        endpoint, team.keyed.tcp = team.keyed.tcp, tcp_parts(team.keyed.tcp).address
        starter = threading.Thread(target=team.keyed.start)
        starter.start()
        assert digests(loader) == expected
        starter.join()
    assert team.keyed.tcp == endpoint


@pytest.mark.parametrize("mechanism", [b"", b"CURVE"])
def test_a_daemon_that_dies_in_every_handshake_is_no_refusal(team, become, mechanism):
    """As a proxy does while the daemon behind it is down, or a daemon that keeps crashing."""
    become("alice")
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + mechanism.ljust(52, b"\0")
    over = threading.Event()

    def hang_up():
        while not over.is_set():
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                continue
            with connection:
                connection.sendall(greeting[:11] if mechanism else b"")
                time.sleep(0.005)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(0.05)
        thread = threading.Thread(target=hang_up)
        thread.start()
        tcp = tcp_parts(team.keyed.tcp)._replace(port=listener.getsockname()[1])
        try:
            with pytest.raises(UnavailableError):
                digests(Loader("n", server=tcp.endpoint, batch_size=2, timeout=0.5))
        finally:
            over.set()
            thread.join()


def test_every_address_needs_keys_and_is_logged_under_the_hosts_name(numbers, short):
    isolated = ["unshare", "--net", "--map-root-user"]
    if sys.platform != "linux" or subprocess.run([*isolated, "true"], timeout=20).returncode:
        pytest.skip("cannot make a network namespace")
    program = [*isolated, sys.executable, "-m", "dataserver"]
    arguments = [f"n={numbers}", "--listen=tcp://*:5555"]
    refused = subprocess.run([*program, "serve", *arguments], capture_output=True, timeout=60)
    assert refused.returncode == 2
    assert b"--allow NAME=KEY" in refused.stderr
    (short / "c.toml").write_text("[allow]\n")
    env = {"DATASERVER_RUNTIME_DIR": str(short)}
    with Daemon(short / "c.toml", *arguments, command=program, env=env) as daemon:
        host = re.escape(socket.gethostname())
        eventually(lambda: re.search(rf"tcp://\w{{52}}@{host}:5555", daemon.log))
