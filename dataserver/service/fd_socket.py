"""The Unix socket that identifies local clients and sends them their slots' descriptors."""

import functools
import os
import pwd
import socket
import struct
import time
from collections.abc import Callable

from dataserver.engine.loop import Loop
from dataserver.engine.memory import Budget, SharedBuffer
from dataserver.service.local_sockets import LocalSockets
from dataserver_client.connection.daemon_socket import SLOT_NOTICE
from dataserver_client.protocol.messages import TOKEN_BYTES

_CREDENTIALS = struct.Struct("iII")
_UNCLAIMED_S = 60.0


@functools.cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


class Peer:
    """One local client's connection to the descriptor socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.arrived = time.monotonic()
        self.gone = False  # set when a send fails, before the loop sees the socket close
        self.token: bytes | None = None
        self.attachment: int | None = None
        self.on_gone: Callable[[], None] | None = None
        # Without SO_PEERCRED, only the socket file's mode limits who can connect.
        self.pid, self.uid = 0, os.getuid()
        if hasattr(socket, "SO_PEERCRED"):
            packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            self.pid, self.uid, _ = _CREDENTIALS.unpack(packed)
        self._sent: dict[int, int] = {}

    def share(self, slot: int, memory: SharedBuffer) -> bool:
        """Make sure that the client has this memory for the slot. False if it cannot be sent."""
        if self._sent.get(slot) != memory.number:
            notice = SLOT_NOTICE.pack(slot, memory.number, memory.size)
            try:
                socket.send_fds(self.socket, [notice], [memory.descriptor])
            except OSError as error:
                self.gone = isinstance(error, ConnectionError)
                return False
            self._sent[slot] = memory.number
        return True


class FdSocket:
    """Accepts peers, matches each to its ZeroMQ connection by a token, and notices its end."""

    def __init__(self, loop: Loop, sockets: LocalSockets, budget: Budget) -> None:
        self._loop = loop
        self._sockets = sockets
        self._budget = budget
        self._all: set[Peer] = set()
        self._watching = False
        self._watch()
        loop.ticks.append(self._watch)

    def __len__(self) -> int:
        return len(self._all)

    def claim(self, token: bytes) -> Peer | None:
        """Return the unclaimed peer that sent this token.

        A client connects here before it sends Open, so there is no need to wait for it.
        """
        self._accept()
        for peer in [peer for peer in self._all if peer.token is None]:
            self._receive(peer)
        return next((p for p in self._all if p.token == token and p.on_gone is None), None)

    def drop(self, peer: Peer) -> None:
        if peer not in self._all:
            return
        self._all.remove(peer)
        self._loop.unwatch(peer.socket.fileno())
        peer.socket.close()
        self._budget.descriptors += 1
        if peer.attachment is not None:
            os.close(peer.attachment)
            peer.attachment = None
        on_gone, peer.on_gone = peer.on_gone, None
        if on_gone:
            on_gone()

    def _watch(self) -> None:
        if self._sockets.lost():  # cleaners of temporary files remove them during long jobs
            self._accept()
            self._unwatch()
            self._sockets.restore()
        if not self._watching:
            self._watching = True
            self._loop.watch(self._sockets.plain.fileno(), self._accept)
        since = time.monotonic() - _UNCLAIMED_S
        for peer in [peer for peer in self._all if peer.on_gone is None and peer.arrived < since]:
            self.drop(peer)

    def _unwatch(self) -> None:
        if self._watching:
            self._watching = False
            self._loop.unwatch(self._sockets.plain.fileno())

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._sockets.plain.accept()
            except BlockingIOError:
                return
            except OSError:  # descriptors ran out, so retry at the next tick rather than spin
                self._unwatch()
                return
            connection.setblocking(False)
            peer = Peer(connection)
            self._all.add(peer)
            self._budget.descriptors -= 1
            self._loop.watch(connection.fileno(), functools.partial(self._receive, peer))

    def _receive(self, peer: Peer) -> None:
        """Read the token, which a client sends once. Anything else closes the connection."""
        try:
            token, descriptors, _, _ = socket.recv_fds(peer.socket, TOKEN_BYTES, 1)
        except BlockingIOError:
            return
        except OSError:
            token, descriptors = b"", []
        if peer.token is None and len(token) == TOKEN_BYTES:
            peer.token, peer.attachment = token, next(iter(descriptors), None)
            return
        for descriptor in descriptors:
            os.close(descriptor)
        self.drop(peer)
