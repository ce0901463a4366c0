"""Where daemons listen."""

import fcntl
import os
import re
import socket
import stat
import tempfile
from pathlib import Path
from typing import NamedTuple

from dataserver_client.connection.keys import key_text, public_key
from dataserver_client.errors import AccessError, UsageError

_SLOT_SUFFIX = ".slots"
_MAX_PATH_BYTES = 103 - len(_SLOT_SUFFIX)  # the shortest limit of any system, that of macOS
_TCP = re.compile(r"(?:tcp://)?(?:([^@/]*)@)?(\[[0-9a-fA-F:.]+\]|[\w.*-]+):(\d{1,5})")


class Tcp(NamedTuple):
    host: str
    port: int
    key: bytes | None = None  # the daemon's public key

    @property
    def family(self) -> socket.AddressFamily:
        return family_of(self.host)

    @property
    def address(self) -> str:
        """The address in the form that ZeroMQ takes."""
        return f"tcp://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    @property
    def endpoint(self) -> str:
        return self.address.replace("//", f"//{key_text(self.key)}@") if self.key else self.address


def family_of(host: str) -> socket.AddressFamily:
    """IPv4, unless the host has only IPv6 addresses."""
    if ":" in host:
        return socket.AF_INET6
    try:
        families = {found[0] for found in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):  # connecting or binding reports an unknown name
        families = set()
    return socket.AF_INET6 if families == {socket.AF_INET6} else socket.AF_INET


def tcp_parts(endpoint: str) -> Tcp | None:
    match = _TCP.fullmatch(endpoint)
    if not match or int(match[3]) >= 1 << 16:
        return None
    try:
        key = None if match[1] is None else public_key(match[1])
    except UsageError as error:
        raise UsageError(f"the daemon's key must come before @{match[2]}, and {error}") from None
    return Tcp(match[2].strip("[]"), int(match[3]), key)


def runtime_folder() -> Path:
    """A folder for sockets that only this user can enter.

    It ignores TMPDIR and XDG_RUNTIME_DIR, which differ between a user's shells and batch jobs.
    """
    base = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    chosen = os.environ.get("DATASERVER_RUNTIME_DIR")
    return private_folder(Path(chosen or f"{base}/dataserver-{os.getuid()}"))


def private_folder(folder: Path) -> Path:
    """Make the folder if it is missing, and check that no other user can write to it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o022:
        raise AccessError(
            f"{folder} must be a folder that only you can write to. Remove it, or set "
            "DATASERVER_RUNTIME_DIR to another"
        )
    return folder.absolute()


def resolve(endpoint: str | os.PathLike[str]) -> str:
    """Return the canonical form of "local", a path, ipc://PATH or [tcp://][KEY@]HOST:PORT."""
    text = os.fspath(endpoint) if isinstance(endpoint, str | os.PathLike) else ""
    if text == "local":
        text = str(runtime_folder() / "server.sock")
    if tcp := tcp_parts(text):
        return tcp.endpoint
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


def cache_note_path(path: str, name: str) -> str:
    """Where the embedded daemon at `path` tells others how large its caches are."""
    return f"{path}.cache-{name}"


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
        os.close(descriptor)  # The last holder removed the file as it exited.
