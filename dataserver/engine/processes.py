"""Starts worker processes: from scratch, or forked from a template that has imported the libraries.

A template never runs a user's code, so it can serve one loader after another. Its workers become
the daemon's own children, and outlive it.
"""

import contextlib
import ctypes
import functools
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from dataserver.engine.worker.channel import Channel
from dataserver.engine.worker.messages import ONE_THREAD, Fork
from dataserver_client.common import shm_pickle
from dataserver_client.connection.embedded import child_environment
from dataserver_client.usercode.modules import is_library_folder
from dataserver_client.usercode.snapshot import Snapshot

_PR_SET_CHILD_SUBREAPER = 36
_PASSING_VARIABLES = ("PYTEST_CURRENT_TEST",)  # It changes with each test, and no library reads it.


class SnapshotFile:
    """A trainer's snapshot in a file for workers, with the settings for starting those workers."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.token = f"{snapshot.token} {snapshot.libraries.process_group}"
        self.environment = snapshot.environment
        self.library_path = tuple(filter(is_library_folder, snapshot.search))
        self.preload = snapshot.libraries.preload
        self.descriptor = shm_pickle.dump(snapshot)
        weakref.finalize(self, os.close, self.descriptor)


class Process(Protocol):
    pid: int
    returncode: int

    def poll(self) -> int | None: ...

    def kill(self) -> None: ...


class Forked:
    """A child process that was not started by Popen."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode = -signal.SIGKILL.value
        self._ended = False

    def poll(self) -> int | None:
        if not self._ended:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # It ended before it was known, and was reaped already.
                pid, status = self.pid, signal.SIGKILL
            if not pid:
                return None
            self._ended, self.returncode = True, os.waitstatus_to_exitcode(status)
        return self.returncode

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


class _Template:
    def __init__(self, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = _spawn(theirs, environment, "template")
        ours.setblocking(False)
        self.channel = Channel(ours)


class WorkerLauncher:
    """Starts and ends worker processes, and the templates that some are forked from."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._templates: dict[object, _Template] = {}  # The most recently used comes last.
        self._ending: list[Process] = []

    def start(self, connection: socket.socket, snapshot: SnapshotFile | None) -> Process:
        """Return the worker, or else the template that will fork it. Raises OSError."""
        environment = child_environment(self._paths)
        if snapshot is None:
            return _spawn(connection, environment)
        own = {k: x for k, x in environment.items() if k.startswith(("DATASERVER_", "PYTHONPATH"))}
        if not _adopts_orphans():
            return _spawn(connection, snapshot.environment | own)
        key = _key_of(snapshot)
        if key in self._templates and self._templates[key].process.poll() is not None:
            self._end(key)
        template = self._templates.pop(key, None) or _Template(snapshot.environment | own)
        self._templates[key] = template
        try:
            fork = Fork(snapshot.library_path, snapshot.preload)
            template.channel.send(fork, [connection.fileno()])
        except ConnectionError:
            pass  # The template has ended, and its status is reported as the worker's.
        except OSError:
            self._end(key)
            raise
        return template.process

    def tidy(self, snapshots: Collection[SnapshotFile], workers: Collection[Process]) -> None:
        """End the templates that no loader needs, but keep the latest for the next loader."""
        if len(self._templates) > 1:
            for key in {*list(self._templates)[:-1]} - {*map(_key_of, snapshots)}:
                self._end(key)
        self._ending = [process for process in self._ending if process.poll() is None]
        if self._templates:
            templates = [template.process for template in self._templates.values()]
            _reap_orphans([*workers, *self._ending, *templates])

    def close(self, workers: Collection[Process]) -> None:
        for key in list(self._templates):
            self._end(key)
        for process in workers:
            process.kill()
        deadline = time.monotonic() + 2.0
        for process in (*workers, *self._ending):
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.002)

    def end(self, process: Process) -> None:
        process.kill()
        self._ending.append(process)

    def _end(self, key: object) -> None:
        template = self._templates.pop(key)
        template.channel.close()
        self.end(template.process)


def is_stopped(process: Process) -> bool:
    with contextlib.suppress(ChildProcessError, AttributeError):  # macOS has no waitid.
        return bool(os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
    return False


def _spawn(connection: socket.socket, environment: Mapping[str, str], *role: str) -> Process:
    command = [sys.executable, "-P", "-m", "dataserver.engine.worker"]
    return subprocess.Popen(
        [*command, str(connection.fileno()), str(os.getpid()), *role],
        stdin=subprocess.DEVNULL,
        pass_fds=[connection.fileno()],
        env={**environment, **ONE_THREAD, "PYTHONUNBUFFERED": "1"},
    )


def _key_of(snapshot: SnapshotFile) -> object:
    """The key includes the environment, since libraries read it as they are imported."""
    variables = (pair for pair in snapshot.environment.items() if pair[0] not in _PASSING_VARIABLES)
    return snapshot.library_path, frozenset(variables)


@functools.cache
def _adopts_orphans() -> bool:
    with contextlib.suppress(AttributeError):
        return not ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    return False


def _reap_orphans(known: Collection[Process]) -> None:
    """The daemon adopts any subprocess of a user's dataset that outlives its worker."""
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            process = next((x for x in known if x.pid == ended.si_pid), Forked(ended.si_pid))
            if process.poll() is None:
                return
