"""One connection to one daemon. Reconnecting makes a new socket, so nothing stale arrives."""

import contextlib
import functools
import os
import socket
import struct
import weakref
from collections.abc import Iterator

import numpy as np
import zmq

from dataserver_client.common.checks import byte_text
from dataserver_client.common.schema import Bytes
from dataserver_client.common.shm import map_shared
from dataserver_client.connection.endpoints import slot_socket_path, socket_path, tcp_parts
from dataserver_client.connection.handshake import FAILURES, Handshake, next_event
from dataserver_client.errors import AccessError, LimitError, ProtocolError
from dataserver_client.protocol.client import encode_request, parse_reply
from dataserver_client.protocol.messages import (
    MAX_REQUEST_BYTES,
    MAX_SLOTS,
    TOKEN_BYTES,
    Close,
    Made,
    Reply,
    Request,
    encode,
)

# Each descriptor on the slot socket comes with the slot, the memory's number and its size.
SLOT_NOTICE = struct.Struct("<qqq")

_EVENTS, _READABLE, _NOBLOCK = zmq.EVENTS, zmq.POLLIN.value, zmq.NOBLOCK.value  # Enums are slow.
_send = zmq.backend.Socket.send  # without the Python wrapper that zmq.Socket puts around it

_ALL_SOCKETS: "weakref.WeakSet[DaemonSocket]" = weakref.WeakSet()


@functools.cache
def _context(process: int) -> "zmq.Context[zmq.Socket[bytes]]":
    """Each process has its own, since a forked child cannot use its parent's."""
    return zmq.Context()


def has_input(channel: "zmq.Socket[bytes]") -> bool:
    return bool(channel.get(_EVENTS) & _READABLE)  # type: ignore[operator]


class DaemonSocket:
    """A ZeroMQ socket, and on the daemon's own host the Unix socket that brings the slots.

    The constructor and every method raise ConnectionError when the daemon is gone, and AccessError
    when it refuses this client.
    """

    def __init__(self, endpoint: str, attachment: int | None = None) -> None:
        self.token: bytes | None = None
        self._process = os.getpid()
        self._slot_socket: socket.socket | None = None
        self._monitor: zmq.Socket[bytes] | None = None
        self._memories: dict[int, tuple[int, Bytes]] = {}
        self._failure: Exception | None = None
        tcp = tcp_parts(endpoint)
        self._handshake = Handshake(tcp) if tcp else None
        if path := socket_path(endpoint):
            self._connect_slots(path, attachment)
        self._socket = _context(self._process).socket(zmq.DEALER)
        self._socket.linger = 0
        self._socket.sndhwm = self._socket.rcvhwm = 4 * MAX_SLOTS
        try:
            if self._handshake:
                self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | FAILURES)
                self._handshake.connect(self._socket)
            else:
                self._socket.connect(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise ConnectionError(str(error)) from None
        _ALL_SOCKETS.add(self)

    def _connect_slots(self, path: str, attachment: int | None) -> None:
        self.token = os.urandom(TOKEN_BYTES)
        unix = socket.socket(socket.AF_UNIX)
        try:
            unix.settimeout(1.0)
            unix.connect(slot_socket_path(path))
            socket.send_fds(unix, [self.token], [] if attachment is None else [attachment])
        except PermissionError:
            unix.close()
            raise AccessError(
                f"you have no permission to use the socket {path}. Its owner can give you access "
                "with `group` in the daemon's config file"
            ) from None
        except OSError as error:
            unix.close()
            raise ConnectionError(error.strerror or "no answer") from None
        unix.setblocking(False)
        self._slot_socket = unix

    def pollables(self) -> "list[zmq.Socket[bytes] | int]":
        watch = self._slot_socket.fileno() if self._slot_socket else self._monitor
        return [self._socket] if watch is None else [self._socket, watch]

    def send(self, request: Request) -> None:
        content = encode_request(request)
        if len(content) > MAX_REQUEST_BYTES:  # The daemon would disconnect with no error.
            raise LimitError(
                f"a request takes {byte_text(len(content))}, and the limit is "
                f"{byte_text(MAX_REQUEST_BYTES)}. Use smaller batches or transforms"
            )
        try:
            _send(self._socket, content, _NOBLOCK)
        except zmq.Again:
            self.check()  # a failed handshake also ends sending
            raise ConnectionError("the daemon has stopped reading requests") from None

    def receive(self) -> Iterator[tuple[Reply, Bytes | None]]:
        """Every reply that has come, with the frame that follows it, if any."""
        while has_input(self._socket):
            head = self._socket.recv(copy=False)
            body = None
            frame = head
            while frame.more:
                frame = self._socket.recv(copy=False)
                body = np.frombuffer(frame.buffer, np.uint8)
            if body is not None and (body.ctypes.data % 8 or not body.flags.writeable):
                body = body.copy()
            yield parse_reply(head.buffer), body

    def check(self) -> None:
        """Raise an error if the daemon has gone or has refused this client."""
        self._take_slots()
        if self._handshake and self._monitor and not self._failure and self._monitor.poll(0):
            event = next_event(self._monitor)
            self._failure = ConnectionError("the connection was closed")
            if event & FAILURES:
                self._failure = (
                    self._handshake.refusal(self._socket.context, event) or self._failure
                )
        if self._failure:
            raise type(self._failure)(*self._failure.args)

    def memory(self, slot: int, made: Made) -> Bytes:
        number, memory = self._memories.get(slot, (None, None))
        if number != made.memory:
            with contextlib.suppress(ConnectionError):  # Slots that were sent earlier stay valid.
                self._take_slots()
            number, memory = self._memories.get(slot, (None, None))
        if number != made.memory or memory is None:
            raise ProtocolError("a batch lies in shared memory that the daemon never sent")
        return memory

    def unmap(self, slot: int) -> None:
        self._memories.pop(slot, None)

    def _take_slots(self) -> None:
        while self._slot_socket is not None:
            try:
                notice, descriptors, _, _ = socket.recv_fds(self._slot_socket, SLOT_NOTICE.size, 1)
            except BlockingIOError:
                return
            try:
                if len(notice) < SLOT_NOTICE.size:
                    raise ConnectionError("the connection was closed")
                if not descriptors:
                    raise LimitError(
                        "this process has run out of file descriptors; raise `ulimit -n`"
                    )
                slot, number, size = SLOT_NOTICE.unpack(notice)
                if not 0 < size <= os.fstat(descriptors[0]).st_size:
                    raise ProtocolError("a batch's shared memory is smaller than the daemon says")
                self._memories[slot] = (number, _map_slot(descriptors[0], size))
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)

    def close(self) -> None:
        self._memories.clear()
        if self._slot_socket is not None:
            self._slot_socket.close()
        if self._process != os.getpid() or self._socket.closed:
            return
        if self._monitor is not None:
            with contextlib.suppress(zmq.Again):
                self._socket.send(encode(Close()), zmq.NOBLOCK)
            self._socket.disable_monitor()
            self._monitor.close(linger=0)
        self._socket.close(linger=0 if self._slot_socket or self._failure else 100)


def _map_slot(descriptor: int, size: int) -> Bytes:
    try:
        return map_shared(descriptor, size)
    except OSError as error:
        raise LimitError(
            f"this process cannot map a batch of {byte_text(size)}: {error.strerror}. Lower "
            "`batch_size` or `prefetch`, or raise `ulimit -v`"
        ) from None


def _close_inherited_sockets() -> None:
    """A child's copy of the slot socket would keep the daemon from noticing its parent's end."""
    for inherited in list(_ALL_SOCKETS):
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)
