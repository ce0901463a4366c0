"""Sends Python objects and file descriptors between the daemon and one of its workers."""

import errno
import os
import pickle
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

from dataserver.engine.worker.messages import TaskRequest, TaskResult
from dataserver_client.common import shm_pickle

# A header has the payload's length, the number of descriptors, and the message's type.
_HEADER = struct.Struct("<IHH")
# These travel as plain tuples, which pickle several times faster. All others have the type 0.
_TYPES: tuple[Any, ...] = (None, TaskRequest, TaskResult)
_TYPE_NUMBERS = {kind: number for number, kind in enumerate(_TYPES)}
# A larger payload goes in a file of its own, so that a few messages always fit in the socket.
_INLINE_BYTES = 24 << 10
_DESCRIPTOR = struct.Struct("i")
_ANCILLARY_BYTES = socket.CMSG_LEN(250 * _DESCRIPTOR.size)
_TRUNCATED = socket.MSG_CTRUNC.value


class Channel:
    """One end of a socket pair. Messages arrive whole and in order."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._received = b""
        self._descriptors: deque[int] = deque()

    def send(self, message: Any, descriptors: Sequence[int] = ()) -> None:
        """Raises OSError if the other end has gone."""
        kind = _TYPE_NUMBERS.get(type(message), 0)
        payload = pickle.dumps(tuple(message) if kind else message, pickle.HIGHEST_PROTOCOL)
        if len(payload) <= _INLINE_BYTES:
            self._write(kind, payload, descriptors)
            return
        file = shm_pickle.dump(pickle.PickleBuffer(payload))
        try:
            self._write(kind, b"", [file, *descriptors])
        finally:
            os.close(file)

    def receive(self) -> list[tuple[Any, list[int]]]:
        """Return the messages that one read completes. Raises EOFError if the peer has gone."""
        try:
            data, ancillary, flags, _ = self.socket.recvmsg(1 << 16, _ANCILLARY_BYTES)
        except BlockingIOError:
            return []
        except OSError:
            raise EOFError from None
        for _, _, packed in ancillary:
            self._descriptors += (descriptor for (descriptor,) in _DESCRIPTOR.iter_unpack(packed))
        if flags & _TRUNCATED:
            raise EOFError from OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not data:
            raise EOFError
        data, messages = self._received + data, []
        while len(data) >= _HEADER.size:
            length, count, kind = _HEADER.unpack_from(data)
            end = _HEADER.size + length
            if len(data) < end:
                break
            payload, data = data[_HEADER.size : end], data[end:]
            descriptors = [self._descriptors.popleft() for _ in range(count)] if count else []
            if not length:
                payload = shm_pickle.load(descriptors[0])
                os.close(descriptors.pop(0))
            message = pickle.loads(payload)
            messages.append(
                (tuple.__new__(_TYPES[kind], message) if kind else message, descriptors)
            )
        self._received = data
        return messages

    def close(self) -> None:
        self.socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _write(self, kind: int, payload: bytes, descriptors: Sequence[int]) -> None:
        data = _HEADER.pack(len(payload), len(descriptors), kind) + payload
        sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
        if sent < len(data):
            self.socket.sendall(data[sent:])
