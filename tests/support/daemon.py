"""Runs real daemons for tests, and looks at processes from outside."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from dataserver_client import Loader, UnavailableError
from dataserver_client.connection.control import ask
from dataserver_client.protocol.messages import Status

COMMAND = [sys.executable, "-m", "dataserver"]


def command(*arguments, **options):
    """Run `dataserver ...` to its end."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=60, **options
    )


def eventually(condition, seconds=20):
    """Wait until `condition()` is true, and return what it gave."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return result


class Daemon:
    """`dataserver serve ARGUMENTS` on a socket of its own, and with `tcp` on loopback too."""

    def __init__(self, *arguments, tcp=False, env=None, command=COMMAND, **options):
        self.folder = Path(
            tempfile.mkdtemp(prefix="ds-")
        )  # pytest's paths are too long for sockets
        self.endpoint = f"ipc://{self.folder}/s"
        self.tcp = "tcp://127.0.0.1:0" if tcp else None
        self._command = [*command, "serve", *map(str, arguments)]
        self._options = {"env": {**os.environ, **(env or {})}, **options}
        self.process = None
        try:
            self.start()
        except BaseException:
            self.close()
            raise

    def start(self):
        listen = [f"--listen={endpoint}" for endpoint in (self.endpoint, self.tcp) if endpoint]
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                [*self._command, *listen], stdout=log, stderr=log, **self._options
            )
        eventually(self._answers, 60)
        if self.tcp:
            self.tcp = self.status()["endpoints"][1]

    def _answers(self):
        assert self.process.poll() is None, self.log
        try:
            return self.status()
        except UnavailableError:
            return None

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def status(self):
        return ask(self.endpoint, Status(), 20).status

    def workers(self):
        return self.status()["workers"]["pids"]

    def loader(self, name, *arguments, **options):
        return Loader(name, *arguments, **{"server": self.endpoint, **options})

    def kill(self):
        self.process.kill()
        self.process.wait(20)

    def close(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            try:
                self.process.wait(20)
            finally:
                self.kill()
        log = self.log
        shutil.rmtree(self.folder)
        assert "Traceback" not in log, log

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def digest(batch):
    """Covers every byte, shape and dtype of a batch."""
    hashed = hashlib.sha256()
    for column in batch:
        for value in column if isinstance(column, list) else [column]:
            array = np.asarray(value)
            hashed.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return hashed.hexdigest()


def digests(loader, epochs=1):
    """Of every batch, after which the loader is closed."""
    with loader:
        return [digest(batch) for _ in range(epochs) for batch in loader]


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def footprint(pid):
    """A process's threads, descriptors, mappings of shared memory, and private bytes."""
    status = Path(f"/proc/{pid}/status").read_text()
    anonymous = re.search(r"RssAnon:\s+(\d+)", status) or re.search(r"VmRSS:\s+(\d+)", status)
    return {
        "threads": len(os.listdir(f"/proc/{pid}/task")),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "mappings": Path(f"/proc/{pid}/maps").read_text().count("memfd:"),
        "bytes": int(anonymous[1]) * 1024,
    }
