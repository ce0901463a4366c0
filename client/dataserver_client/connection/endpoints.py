"""Where daemons listen."""

import fcntl
import os
import re
import stat
import tempfile
from pathlib import Path

from dataserver_client.errors import AccessError, UsageError

_SLOT_SUFFIX = ".slots"
_MAX_PATH_BYTES = 103 - len(_SLOT_SUFFIX)  # the shortest limit of any system, that of macOS
_HOST_AND_PORT = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.*-]+):(\d{1,5})")


def runtime_folder() -> Path:
    """A folder for sockets that only this user can enter.

    It ignores TMPDIR and XDG_RUNTIME_DIR, which differ between a user's shells and batch jobs.
    """
    base = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    folder = Path(os.environ.get("DATASERVER_RUNTIME_DIR") or f"{base}/dataserver-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o022:
        raise AccessError(
            f"{folder} must be a folder that only you can write to. Remove it, or set "
            "DATASERVER_RUNTIME_DIR to another"
        )
    return folder.absolute()


def resolve(endpoint: str | os.PathLike[str]) -> str:
    """The ZeroMQ address for "local", a socket's path, ipc://PATH or [tcp://]HOST:PORT."""
    text = os.fspath(endpoint) if isinstance(endpoint, str | os.PathLike) else ""
    if text == "local":
        text = str(runtime_folder() / "server.sock")
    match = _HOST_AND_PORT.fullmatch(text.removeprefix("tcp://"))
    if match and int(match[2]) < 1 << 16:
        return f"tcp://{match[0]}"
    path = text.removeprefix("ipc://")
    if "://" in path or not (path != text or "/" in path or path.endswith(".sock")) or not path:
        raise UsageError(
            f'{endpoint!r} is not an endpoint. Use "local", ipc:///path/to/socket or tcp://HOST:PORT'
        )
    path = os.path.abspath(os.path.expanduser(path))
    if len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise UsageError(
            f"the socket path {path} is longer than {_MAX_PATH_BYTES} bytes; choose a shorter one"
        )
    return f"ipc://{path}"


def socket_path(endpoint: str) -> str | None:
    return endpoint.removeprefix("ipc://") if endpoint.startswith("ipc://") else None


def slot_socket_path(path: str) -> str:
    """The plain Unix socket beside a ZeroMQ one, which carries descriptors."""
    return path + _SLOT_SUFFIX


def lock_path(path: str) -> str:
    return path + ".lock"


def try_lock(path: str) -> int | None:
    """A descriptor that holds the right to listen at `path`, or None if a live process has it."""
    while True:
        descriptor = os.open(lock_path(path), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)  # its holder removed it on the way out
