"""Starts the daemon that a job's loaders share when they name no server."""

import contextlib
import glob
import hashlib
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from dataserver_client.connection.endpoints import (
    cache_note_path,
    lock_path,
    private_folder,
    resolve,
    runtime_folder,
    slot_socket_path,
    try_lock,
)
from dataserver_client.errors import UnavailableError
from dataserver_client.launchers import find_launch
from dataserver_client.ranks import program_name


def job_endpoint() -> str:
    """An endpoint that all ranks of one launch on this host share, and no other job has."""
    launch = find_launch()
    job = launch.identity() if launch else program_name()
    # Containers may share the folder, while their process ids and ports overlap.
    spaces = [f"/proc/self/ns/{kind}" for kind in ("pid", "net")]
    job += "".join(os.readlink(space) for space in spaces if os.path.islink(space))
    return resolve(runtime_folder() / f"job-{hashlib.sha256(job.encode()).hexdigest()[:12]}.sock")


def child_environment(paths: Sequence[str] = ()) -> dict[str, str]:
    """The environment in which a `python -P` finds the modules that this process finds."""
    package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    search = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if not package.endswith("-packages"):
        search += [package, os.path.dirname(package)]
    search = list(dict.fromkeys(filter(None, [*search, *paths])))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search)}


def remove_if_dead(path: str) -> None:
    """Remove the files that a daemon at `path` left when it was killed."""
    with contextlib.suppress(OSError):
        if os.path.exists(lock_path(path)) and (lock := try_lock(path)) is not None:
            notes = glob.glob(cache_note_path(glob.escape(path), "*"))
            for file in (*notes, path, slot_socket_path(path), lock_path(path)):
                with contextlib.suppress(OSError):
                    os.unlink(file)
            os.close(lock)


class DaemonLauncher:
    """Starts the daemon whenever none holds the job's socket, also after a crash."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._starting: subprocess.Popen[bytes] | None = None

    def answered(self) -> None:
        self._starting = None

    def close(self) -> None:
        remove_if_dead(self._path)

    def start_if_absent(self) -> None:
        if self._starting and (status := self._starting.poll()) is not None:
            self._starting = None
            if status > 0:
                raise UnavailableError(
                    f"the embedded daemon ended with status {status} as it started; its own "
                    "message is above. Is dataserver installed with all that it needs?"
                )
        try:
            private_folder(Path(self._path).parent)  # a cleaner of temporary files may remove it
            lock = try_lock(self._path)
        except FileNotFoundError:  # it was removed again just now; the caller will try again
            return
        except OSError as error:
            raise UnavailableError(
                f"the embedded daemon cannot have its socket at {self._path}: {error.strerror}. "
                "Set DATASERVER_RUNTIME_DIR to a folder that you can write to"
            ) from None
        if lock is None:
            return
        try:
            self._starting = subprocess.Popen(
                [sys.executable, "-P", "-m", "dataserver.service.embedded", self._path, str(lock)],
                stdin=subprocess.DEVNULL,
                pass_fds=[lock],
                env=child_environment(),
                start_new_session=True,  # Ctrl-C in a notebook must not end it
            )
        finally:
            os.close(lock)
        threading.Thread(target=self._starting.wait, name="dataserver-reaper", daemon=True).start()
