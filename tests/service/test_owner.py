import json
import os
import socket
import stat

import pytest

from dataserver_client import AccessError, Loader
from dataserver_client.connection.connection_file import ConnectionFile, connection_file_of
from dataserver_client.connection.control import ControlClient, ask
from dataserver_client.connection.endpoints import tcp_parts
from dataserver_client.protocol.messages import Status, Stop
from support.daemon import Daemon, command

pytestmark = pytest.mark.slow

GROUP, MEMBER, OUTSIDER = 61000, 61001, 61002


def as_user(uid, groups, action):
    """What `action` returns or raises in a process of that user."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.setgroups(groups)
            os.setgid(uid)
            os.setuid(uid)
            try:
                result = action()
            except Exception as error:
                result = repr(error)
            os.write(writing, json.dumps(result).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as answer:
        result = json.load(answer)
    os.waitpid(child, 0)
    return result


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become other users")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("shared", [False, True])
def test_the_local_socket_admits_its_group_alone(numbers, shared):
    with Daemon(f"n={numbers}", *[f"--group={GROUP}"] * shared, tcp=True, umask=0) as daemon:
        assert (f"until it has permission to enter {daemon.folder}" in daemon.log) == shared
        daemon.folder.chmod(0o755)

        def read():
            with Loader("n", server=daemon.endpoint, batch_size=2) as loader:
                rows = next(iter(loader))[0].tolist()
                return rows, ask(daemon.endpoint, Status()).status

        read()  # imports all that the others need, who may be unable to read this Python's files
        assert "give you access with `group`" in as_user(OUTSIDER, [], read)
        if shared:
            rows, status = as_user(MEMBER, [GROUP], read)
            assert rows == [[0, 1], [2, 3]]
            seen = [(row["user"], row["transport"]) for row in status["clients"]]
            assert seen == [(f"uid {MEMBER}", "shared memory")]
            assert numbers.name not in str(status)
        else:
            assert "give you access with `group`" in as_user(MEMBER, [GROUP], read)
        ask(daemon.tcp, Status())
        for endpoint in (daemon.endpoint, daemon.tcp):
            assert "AccessError" in as_user(MEMBER, [GROUP], lambda e=endpoint: ask(e, Stop()))
        assert daemon.status()["pid"] == daemon.process.pid


def test_both_local_sockets_are_private_whatever_the_umask(numbers):
    with Daemon(f"n={numbers}", umask=0) as daemon:
        sockets = [path for path in daemon.folder.iterdir() if path.is_socket()]
        assert [stat.S_IMODE(path.stat().st_mode) for path in sockets] == [0o600] * 2


def test_the_owner_stops_it_over_loopback_by_a_proof_that_works_once(numbers, short, monkeypatch):
    monkeypatch.setenv("DATASERVER_RUNTIME_DIR", str(short))
    with Daemon(f"n={numbers}", tcp=True) as daemon:
        (file,) = short.iterdir()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        first, second = ControlClient(daemon.tcp, 20), ControlClient(daemon.tcp, 20)
        proof = connection_file_of(daemon.tcp).proof(first.ask(Stop(proof=b"")).nonce)
        assert first.ask(Status(proof=proof)).status["pid"] == daemon.process.pid
        for wrong in (None, bytes(32), proof):
            with pytest.raises(AccessError, match="only the daemon's owner"):
                second.ask(Stop(proof=wrong))
        first.close()
        second.close()

        lost = command("status")
        assert lost.returncode == 1
        assert f"You have a daemon at {daemon.endpoint}" in lost.stderr

        assert command("stop", "--server", daemon.tcp).returncode == 0
        socket.create_server(("127.0.0.1", tcp_parts(daemon.tcp).port)).close()
        assert os.listdir(short) == []
        assert os.listdir(daemon.folder) == ["log"]
        assert daemon.process.wait(20) == 0


def test_a_proof_is_given_only_where_the_daemon_itself_listens():
    note = ConnectionFile(["tcp://127.0.0.1:5", "tcp://0.0.0.0:6"])
    assert all(map(note.covers, ["tcp://127.0.0.1:5", "tcp://127.0.0.2:6"]))
    others = ["tcp://127.0.0.2:5", "tcp://[::1]:6", "tcp://192.0.2.1:6", "tcp://127.0.0.1:7"]
    assert not any(map(note.covers, others))
    assert not ConnectionFile(note.endpoints, network="another").covers("tcp://127.0.0.1:5")
