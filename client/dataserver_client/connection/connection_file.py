"""The private file that each standalone daemon keeps in its owner's runtime folder.

It says where the daemon listens, and holds the secret by which the owner is known over loopback.
It is locked for as long as the daemon lives.
"""

import contextlib
import fcntl
import hashlib
import hmac
import ipaddress
import json
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from dataserver_client.connection.endpoints import private_folder, runtime_folder, tcp_parts
from dataserver_client.errors import AccessError

_VERSION = 1


def _network() -> str:
    """Containers may share the folder, while each has a loopback of its own."""
    space = "/proc/self/ns/net"
    return os.readlink(space) if os.path.islink(space) else ""


@dataclass(frozen=True)
class ConnectionFile:
    endpoints: list[str]
    secret: str = field(default_factory=lambda: os.urandom(32).hex(), repr=False)
    network: str = field(default_factory=_network)
    version: int = _VERSION

    def proof(self, challenge: bytes) -> bytes:
        return hmac.digest(self.secret.encode(), challenge, hashlib.sha256)

    def covers(self, endpoint: str) -> bool:
        """Whether this endpoint can lead only to this daemon, so no other can relay a proof."""
        wanted = tcp_parts(endpoint)
        if wanted is None:
            return endpoint in self.endpoints
        bound = filter(None, map(tcp_parts, self.endpoints))
        hosts = {
            tcp.host for tcp in bound if (tcp.port, tcp.family) == (wanted.port, wanted.family)
        }
        if not hosts or self.network != _network():
            return False
        try:
            host = ipaddress.ip_address(socket.getaddrinfo(wanted.host, 0, wanted.family)[0][4][0])
        except (OSError, ValueError):
            return False
        return str(host) in hosts or (host.is_loopback and bool(hosts & {"0.0.0.0", "::"}))

    @contextlib.contextmanager
    def kept(self) -> Iterator[Callable[[], None]]:
        """Write the file, and yield a function that writes it again if it has been removed."""
        running_daemons()  # this removes the files of daemons that were killed
        path = runtime_folder() / f"daemon-{os.urandom(6).hex()}.json"
        descriptor, missed = self._write(path), False

        def restore() -> None:
            nonlocal descriptor, missed
            # Only a second call writes the file, so as not to disturb a folder's removal.
            before, missed = missed, not os.fstat(descriptor).st_nlink
            if before and missed:
                with contextlib.suppress(OSError, AccessError):
                    private_folder(path.parent)
                    removed, descriptor = descriptor, self._write(path)
                    os.close(removed)

        try:
            yield restore
        finally:
            path.unlink(missing_ok=True)
            os.close(descriptor)

    def _write(self, path: Path) -> int:
        """Write the file, and return the descriptor that holds its lock."""
        draft = path.with_suffix(".new")
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.write(descriptor, json.dumps(asdict(self)).encode())
            draft.rename(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            os.close(descriptor)
            raise
        return descriptor


def running_daemons() -> list[ConnectionFile]:
    """The connection files of this user's running daemons."""
    try:
        return list(filter(None, map(_read, sorted(runtime_folder().glob("daemon-*.json")))))
    except (OSError, AccessError):
        return []


def connection_file_of(endpoint: str) -> ConnectionFile | None:
    return next((file for file in running_daemons() if file.covers(endpoint)), None)


def _read(path: Path) -> ConnectionFile | None:
    with contextlib.suppress(OSError, ValueError, TypeError), open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            found = ConnectionFile(**json.load(file))
            return found if found.version == _VERSION else None
        path.unlink()
    return None
