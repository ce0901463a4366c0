"""The sockets that a daemon listens on."""

import contextlib
import ipaddress
import logging
import os
import socket
import stat
from pathlib import Path

import zmq

from dataserver.service.access import Access, Keyring
from dataserver_client.connection import endpoints
from dataserver_client.errors import AccessError, UnavailableError, UsageError
from dataserver_client.protocol.messages import MAX_REQUEST_BYTES, MAX_SLOTS

__all__ = ["Access", "Listener"]

log = logging.getLogger("dataserver")


class Listener:
    """A ZeroMQ socket; and for a local one, its lock and the socket that carries descriptors."""

    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        endpoint: str,
        access: Access,
        lock: int | None = None,
        keyring: Keyring | None = None,
    ) -> None:
        self.endpoint = endpoint
        self.path = endpoints.socket_path(endpoint)
        self.keyring = None if self.path else keyring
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
            if tcp := endpoints.tcp_parts(endpoint):
                self._bind_tcp(tcp, access)
            elif self.path:
                self._bind_locally(self.path, access)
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
        if access.group is not None and not is_private(path):
            _open_to_group(paths, access.group)
        self.side.listen(1024)
        self.side.setblocking(False)

    def _bind_tcp(self, tcp: endpoints.Tcp, access: Access) -> None:
        name = "0.0.0.0" if tcp.host == "*" else tcp.host
        address = ipaddress.ip_address(socket.getaddrinfo(name, None, tcp.family)[0][4][0])
        if not address.is_loopback and not self.keyring and not access.insecure:
            raise UsageError(
                f"{self.endpoint} would let anyone on the network read the data. Name who may with "
                "--allow NAME=KEY (see `dataserver keys`), pass --insecure, or listen on 127.0.0.1"
            )
        router = self.router
        router.ipv6 = address.version == 6
        # So that a client whose host has vanished is dropped within about two minutes.
        router.tcp_keepalive, router.tcp_keepalive_idle, router.tcp_keepalive_intvl = 1, 30, 10
        # Keep-alives do not run while a batch is in flight. A kernel may look at this limit only
        # when it retransmits, which on a quick network is after about 52, 105 and 160 s.
        router.tcp_maxrt = 90_000
        self.monitor = router.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        if self.keyring:
            router.curve_server, router.curve_secretkey = True, self.keyring.own.secret
        router.bind(endpoints.Tcp(str(address), tcp.port).address)
        port = int(router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        key = self.keyring.own.public if self.keyring else None
        self.endpoint = endpoints.Tcp(str(address), port, key).endpoint

    def advertised(self) -> str:
        """The endpoint for clients, who cannot connect to "every address"."""
        tcp = endpoints.tcp_parts(self.endpoint)
        if tcp and tcp.host in ("0.0.0.0", "::"):
            return tcp._replace(host=socket.gethostname()).endpoint
        return self.endpoint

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


def is_private(path: str) -> bool:
    """Whether a socket is in the runtime folder, and no group can enter that."""
    try:
        folder = endpoints.runtime_folder()
        return Path(path).parent == folder and not folder.stat().st_mode & 0o011
    except (OSError, AccessError):
        return False


def _open_to_group(paths: tuple[str, ...], group: str) -> None:
    import grp

    try:
        number = int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
        for path in paths:
            os.chown(path, -1, number)
            os.chmod(path, 0o660)
    except (KeyError, OverflowError, ValueError, PermissionError):
        raise UsageError(f"`group` is {group!r}, which is not one of this user's") from None
    for folder in Path(paths[0]).resolve().parents:
        status = folder.stat()
        if not status.st_mode & (stat.S_IXGRP if status.st_gid == number else stat.S_IXOTH):
            log.warning("group %s cannot reach the socket unless it may enter %s", group, folder)
