"""Python objects and descriptors between the daemon and one of its own workers."""

import errno
import os
import pickle
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

from dataserver_client.common import shm_pickle

_HEADER = struct.Struct("<II")  # the payload's length (0 for a parcel), and its descriptors
# Larger payloads go as a parcel, so that a few messages always fit in the socket's buffer.
_INLINE_BYTES = 24 << 10
_MAX_DESCRIPTORS = 250


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._received = b""
        self._descriptors: deque[int] = deque()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Raises OSError if the other end has gone."""
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if len(payload) <= _INLINE_BYTES:
            self._write(payload, descriptors)
            return
        parcel = shm_pickle.dump(pickle.PickleBuffer(payload))
        try:
            self._write(b"", [parcel, *descriptors])
        finally:
            os.close(parcel)

    def receive(self) -> list[tuple[Any, list[int]]]:
        """The messages that one read completes. Raises EOFError if the other end has gone."""
        try:
            data, descriptors, flags, _ = socket.recv_fds(self.socket, 1 << 16, _MAX_DESCRIPTORS)
        except BlockingIOError:
            return []
        except OSError:
            raise EOFError from None
        self._descriptors += descriptors
        if flags & _TRUNCATED:
            raise EOFError from OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not data:
            raise EOFError
        data, messages = self._received + data, []
        while len(data) >= _HEADER.size:
            length, count = _HEADER.unpack_from(data)
            end = _HEADER.size + length
            if len(data) < end:
                break
            payload, data = data[_HEADER.size : end], data[end:]
            descriptors = [self._descriptors.popleft() for _ in range(count)]
            if not length:
                payload = shm_pickle.load(descriptors[0])
                os.close(descriptors.pop(0))
            messages.append((pickle.loads(payload), descriptors))
        self._received = data
        return messages

    def close(self) -> None:
        self.socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _write(self, payload: bytes, descriptors: Sequence[int]) -> None:
        data = _HEADER.pack(len(payload), len(descriptors)) + payload
        sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
        if sent < len(data):
            self.socket.sendall(data[sent:])


_TRUNCATED = socket.MSG_CTRUNC.value
