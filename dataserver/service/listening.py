"""The sockets that a daemon listens on."""

import contextlib
import ipaddress
import os
import socket
import stat
from dataclasses import dataclass

import zmq

from dataserver_client.connection import endpoints
from dataserver_client.errors import UnavailableError, UsageError
from dataserver_client.protocol.messages import MAX_REQUEST_BYTES, MAX_SLOTS


@dataclass(frozen=True)
class Access:
    """Who may connect, besides the daemon's owner on its local socket and anyone on loopback."""

    insecure: bool = False
    group: str | None = None


class Listener:
    """A ZeroMQ socket; and for a local one, its lock and the socket that carries descriptors."""

    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        endpoint: str,
        access: Access,
        lock: int | None = None,
    ) -> None:
        self.endpoint = endpoint
        self.path = endpoints.socket_path(endpoint)
        self.side: socket.socket | None = None
        self.monitor: zmq.Socket[bytes] | None = None
        self._lock = lock
        self._files: list[str] = []
        self.router = router = context.socket(zmq.ROUTER)
        router.linger = 0
        router.router_mandatory = True
        router.maxmsgsize = MAX_REQUEST_BYTES
        router.sndhwm, router.rcvhwm = 4 * MAX_SLOTS, 16
        try:
            if self.path:
                self._bind_locally(self.path, access)
            else:
                self._bind_tcp(access)
        except (OSError, zmq.ZMQError) as error:
            self.close()
            raise UnavailableError(
                f"cannot listen on {endpoint}: {error.strerror}. If another daemon is there, stop "
                "it; or choose another endpoint with --listen"
            ) from None
        except BaseException:
            self.close()
            raise

    def _bind_locally(self, path: str, access: Access) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if self._lock is None:
            self._lock = endpoints.try_lock(path)
        if self._lock is None:
            raise UnavailableError(
                f"a daemon is already listening on {self.endpoint}. Stop it with `dataserver stop "
                f"--server {self.endpoint}`, or choose another endpoint with --listen"
            )
        self._files.append(endpoints.lock_path(path))
        paths = path, endpoints.slot_socket_path(path)
        for stale in filter(os.path.lexists, paths):
            if not stat.S_ISSOCK(os.lstat(stale).st_mode):  # ZeroMQ would replace it
                raise UsageError(f"{stale} exists and is not a socket. Choose another endpoint")
            os.unlink(stale)
        self._files += paths
        self.side = socket.socket(socket.AF_UNIX)
        mask = os.umask(0o177)  # private from the first moment
        try:
            self.router.bind(self.endpoint)
            self.side.bind(paths[1])
        finally:
            os.umask(mask)
        if access.group is not None:
            _open_to_group(paths, access.group)
        self.side.listen(1024)
        self.side.setblocking(False)

    def _bind_tcp(self, access: Access) -> None:
        host, _, port = self.endpoint.removeprefix("tcp://").rpartition(":")
        name = "0.0.0.0" if host == "*" else host.strip("[]")
        family = socket.AF_INET6 if ":" in name else socket.AF_INET
        address = ipaddress.ip_address(socket.getaddrinfo(name, None, family)[0][4][0])
        if not address.is_loopback and not access.insecure:
            raise UsageError(
                f"{self.endpoint} would let anyone on the network read the data. Pass --insecure "
                "to allow that, or listen on 127.0.0.1"
            )
        router = self.router
        router.ipv6 = address.version == 6
        # So that a client whose host has vanished is dropped within about two minutes.
        router.tcp_keepalive, router.tcp_keepalive_idle, router.tcp_keepalive_intvl = 1, 30, 10
        self.monitor = router.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        router.bind(f"tcp://{f'[{address}]' if router.ipv6 else address}:{port}")
        self.endpoint = router.getsockopt_string(zmq.LAST_ENDPOINT)

    def close(self) -> None:
        if self.monitor is not None:
            self.router.disable_monitor()
            self.monitor.close(linger=0)
        self.router.close(linger=200)  # for the answer to `stop`
        if self.side is not None:
            self.side.close()
        while self._files:
            with contextlib.suppress(OSError):
                os.unlink(self._files.pop())
        if self._lock is not None:
            os.close(self._lock)


def _open_to_group(paths: tuple[str, ...], group: str) -> None:
    import shutil

    for path in paths:
        try:
            shutil.chown(path, group=int(group) if group.isdecimal() else group)
        except (LookupError, PermissionError):
            raise UsageError(f"`group` is {group!r}, which is not one of this user's") from None
        os.chmod(path, 0o660)
