"""A cleaner of temporary files removes the runtime folder, or some of its files."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from dataserver_client.connection.connection_file import ConnectionFile, running_daemons
from support.daemon import Daemon, command, digests, eventually, is_running
from support.faults import RAW, children, trainer

SCRIPT = """
from dataserver_client.connection.control import ask
from dataserver_client.connection.embedded import job_endpoint
from dataserver_client.protocol.messages import Status

loader = Loader(sys.argv[1], workers=1, timeout=20, **RAW)
batches = iter(loader)
first = next(batches)
print(ask(job_endpoint(), Status()).status["pid"])
if input() == "another":
    with Loader(sys.argv[1], workers=1, timeout=20, **RAW) as another:
        print(*(digest(batch) for _ in range(2) for batch in another))
        print(ask(job_endpoint(), Status()).status["pid"])
print(*map(digest, [first, *batches, *loader]))
"""


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(prefix="ds-", ignore_cleanup_errors=True) as parent:
        yield Path(parent, "run")


def test_a_killed_daemon_is_replaced_without_the_folder(stock, unbroken, folder):
    with trainer(SCRIPT, stock.raw, DATASERVER_RUNTIME_DIR=str(folder)) as process:
        daemon = int(process.stdout.readline())
        assert daemon in children(process.pid)
        os.kill(daemon, signal.SIGKILL)
        eventually(lambda: not is_running(daemon))
        shutil.rmtree(folder)
        assert process.communicate("\n", 60)[0].split() == unbroken.raw


@pytest.mark.parametrize("removed", ["the folder", "*.sock", "*.slots", "*.lock"])
def test_a_living_daemon_makes_its_files_again(stock, unbroken, folder, removed):
    with trainer(SCRIPT, stock.raw, DATASERVER_RUNTIME_DIR=str(folder)) as process:
        daemon, files = process.stdout.readline().strip(), list(folder.glob("job-*"))
        if removed == "the folder":
            shutil.rmtree(folder)
        else:
            next(folder.glob(removed)).unlink()
        eventually(lambda: all(file.exists() for file in files))
        assert folder.stat().st_mode & 0o777 == 0o700
        output = process.communicate("another\n", 60)[0].split()
    assert output == [*unbroken.raw, daemon, *unbroken.raw]


def test_a_daemon_leaves_its_successors_files_alone(stock, unbroken, folder):
    folder.mkdir(0o700)
    endpoint = f"ipc://{folder}/shared.sock"
    with Daemon(*stock.served, f"--listen={endpoint}") as first:
        first.process.send_signal(signal.SIGSTOP)
        try:
            shutil.rmtree(folder)
            second = Daemon(*stock.served, f"--listen={endpoint}")
        finally:
            first.process.send_signal(signal.SIGCONT)
        with second:
            assert command("stop", "--server", first.endpoint).returncode == 0
            first.process.wait(20)
            assert digests(second.loader("raw", server=endpoint, **RAW), 2) == unbroken.raw
            assert len(list(folder.iterdir())) == 3


def test_a_standalone_daemon_can_be_found_again(stock, unbroken, folder, monkeypatch):
    monkeypatch.setenv("DATASERVER_RUNTIME_DIR", str(folder))
    with Daemon(*stock.served, "--listen=local") as daemon:
        shutil.rmtree(folder)
        assert digests(daemon.loader("raw", server="local", **RAW), 2) == unbroken.raw


def test_a_note_is_written_again(folder, monkeypatch):
    monkeypatch.setenv("DATASERVER_RUNTIME_DIR", str(folder))
    note = ConnectionFile(["tcp://127.0.0.1:1"])
    with note.kept() as restore:
        shutil.rmtree(folder)
        restore(), restore()
        assert running_daemons() == [note]
    assert not list(folder.iterdir())
