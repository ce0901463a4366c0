"""One client's connection, which carries replies to it and holds its session."""

import time
from collections.abc import Callable

import zmq

from dataserver.engine.memory import SharedBuffer
from dataserver.engine.session import Session
from dataserver.service.fd_socket import Peer
from dataserver.service.listener import Listener
from dataserver_client.protocol.messages import Failed, Made, Open, Reply, encode

_MORE, _LAST = int(zmq.SNDMORE | zmq.NOBLOCK), int(zmq.NOBLOCK)
_COPIED_BYTES = 64 << 10


def send(listener: Listener, identity: bytes, reply: Reply, more: bool = False) -> bool:
    """Return False if the client has gone, or has stopped reading."""
    head = encode(reply)
    try:
        listener.router.send(identity, _MORE)
        listener.router.send(head, _MORE if more else _LAST, copy=len(head) < _COPIED_BYTES)
    except zmq.ZMQError:
        return False
    return True


class Frames:
    """Holds the buffers of the batches that ZeroMQ has yet to send."""

    def __init__(self) -> None:
        self._sending: list[tuple[zmq.MessageTracker, SharedBuffer]] = []

    def __len__(self) -> int:
        return len(self._sending)

    def send(self, listener: Listener, buffer: SharedBuffer, size: int) -> None:
        content = buffer.content[:size].data
        if size < _COPIED_BYTES:
            listener.router.send(content, _LAST)
            return
        tracker = listener.router.send(content, _LAST, copy=False, track=True)
        assert tracker is not None
        self._sending.append((tracker, buffer.hold()))

    def release_sent(self) -> None:
        for sending in [sending for sending in self._sending if sending[0].done]:
            self._sending.remove(sending)
            sending[1].release()


class Connection:
    """Sends a session's replies, and reports a client that cannot be reached."""

    def __init__(
        self,
        listener: Listener,
        identity: bytes,
        opening: Open,
        peer: Peer | None,
        user: str,
        frames: Frames,
        on_lost: Callable[["Connection"], None],
    ) -> None:
        self.listener = listener
        self.identity = identity
        self.opening = opening
        self.peer = peer
        self.user = user
        self.session: Session | None = None
        self.closed = False
        self.heard_at = time.monotonic()
        self._frames = frames
        self._on_lost = on_lost

    def send(self, reply: Reply, more: bool = False) -> bool:
        if self.closed:
            return False
        if not (sent := send(self.listener, self.identity, reply, more)):
            self._on_lost(self)
        return sent

    def send_failed(self, failed: Failed) -> None:
        self.send(failed)

    def send_made(
        self, made: Made, slot: int, buffer: SharedBuffer | None, size: int, persistent: bool
    ) -> None:
        if buffer is None:
            self.send(made)
        elif persistent and self.peer and self.peer.share(slot, buffer):
            made.memory = buffer.number
            self.send(made)
        elif self.peer and self.peer.gone:
            # A forked child may hold its ZeroMQ connection open, and would never read the frame.
            self._on_lost(self)
        elif self.send(made, more=True):
            self._frames.send(self.listener, buffer, size)
