"""A client's side of the exchange with one daemon: events in, messages out.

Invariant: every Want in `wants` has been sent exactly once on the present connection if the
phase is OPEN, and not at all otherwise. So a new connection needs nothing but "ask again".
"""

import dataclasses
import struct
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np

from dataserver_client.errors import ProtocolError
from dataserver_client.protocol.messages import (
    Failed,
    Forgotten,
    Made,
    Open,
    Opened,
    Ping,
    Reply,
    Request,
    Want,
    decode_reply,
    encode,
)
from dataserver_client.protocol.serialization import indices_head, pack, parser, unpack

PING_EVERY_S = 0.25
_FIRST_SILENCE_S = 5.0

# The msgpack of a Want that leaves its other fields at their defaults, around the two arrays.
_WANT_HEAD = b"\x86" + b"".join(map(pack, ("type", "Want", "records")))
_WANT_MIDDLE = pack("positions")
_WANT_TAIL = struct.Struct(">4sq6sq7sq")
_ID, _SLOT, _EPOCH = (pack(name) + b"\xd3" for name in ("id", "slot", "epoch"))
_INT64 = np.dtype(np.int64)
_parse_made = parser(Made)


def encode_request(request: Request) -> bytes:
    """Do what `encode` does, but far faster for the usual Want, which is sent at every step."""
    if type(request) is not Want:
        return encode(request)
    records, positions = request.records, request.positions
    is_plain = records.dtype is positions.dtype is _INT64 and records.ndim == positions.ndim == 1
    is_plain = is_plain and request.soon is None and request.on_host is None
    if not is_plain or request.renew or request.spent_s:
        return pack({"type": "Want", **vars(request)})
    return b"".join(
        (
            _WANT_HEAD,
            indices_head(len(records)),
            records.tobytes(),
            _WANT_MIDDLE,
            indices_head(len(positions)),
            positions.tobytes(),
            _WANT_TAIL.pack(_ID, request.id, _SLOT, request.slot, _EPOCH, request.epoch),
        )
    )


def parse_reply(data: Any) -> Reply:
    """Do what `decode_reply` does, but faster for a Made."""
    plain = unpack(data)
    if type(plain) is dict and plain.get("type") == "Made":
        made: Made = _parse_made(plain)
        return made
    return decode_reply(data)


class Phase(Enum):
    DOWN = auto()
    OPENING = auto()
    OPEN = auto()


_OPEN = Phase.OPEN  # an Enum's attributes are slow to look up

# A Made is allowed only while OPEN, and changes nothing.
_MOVES: dict[tuple[Phase, type], Phase] = {
    (Phase.OPENING, Opened): Phase.OPEN,
    (Phase.OPENING, Forgotten): Phase.DOWN,
    (Phase.OPEN, Forgotten): Phase.DOWN,
}

_DEFAULTS: dict[str, Callable[[Any], object]] = {
    "batch_size": parser(int),
    "world_size": parser(int),
    "last": parser(str),
    "mix": parser(str),
    "weights": parser(tuple[float, ...]),
    "shuffle": lambda value: value is True or value is False or parser(str)(value),
}


def _check(opened: Opened) -> None:
    """Check the values of an Opened, whose types the parser has already checked."""
    parts = opened.part_lengths or (opened.length,)
    if not 0 < opened.length < 1 << 62 or min(parts) < 0 or sum(parts) != opened.length:
        raise ProtocolError(
            f"the daemon opened a dataset of {opened.length} records whose parts have the lengths "
            f"{parts}"
        )
    spans = opened.spans or (opened.length,)
    if (
        min(spans) < 0
        or sum(spans) != opened.length
        or len(opened.spans) != len(opened.whole_spans)
    ):
        raise ProtocolError("the daemon opened a dataset whose spans do not fit its records")
    for name, parse in _DEFAULTS.items():
        if opened.defaults.get(name) is not None:
            parse(opened.defaults[name])
    weights = opened.defaults.get("weights") or ()
    if opened.defaults.get("mix") == "weighted" and len(weights) != len(opened.part_lengths):
        raise ProtocolError("the daemon opened a weighted mix without a weight for each source")


class ClientProtocol:
    """Each method takes an event and the time, and returns the messages to send."""

    def __init__(self) -> None:
        self.phase = Phase.DOWN
        self.wants: dict[int, Want] = {}
        self.retired: set[int] = set()  # slots whose present memory must never be written again
        self._last_exchange = 0.0
        self._unanswered_since: float | None = None
        self._silence_s = _FIRST_SILENCE_S

    def connect(self, opening: Open, now: float) -> list[Request]:
        self.phase = Phase.OPENING
        self.retired.clear()  # a new connection has new memory
        self._last_exchange = self._unanswered_since = now
        return [opening]

    def lose(self) -> None:
        self.phase = Phase.DOWN

    def want(self, want: Want) -> list[Request]:
        if want.slot in self.retired:
            self.retired.remove(want.slot)
            want = dataclasses.replace(want, renew=True)
        self.wants[want.id] = want
        return [want] if self.phase is _OPEN else []

    def receive(self, reply: Reply, now: float) -> list[Request]:
        self._last_exchange, self._unanswered_since = now, None
        if type(reply) is Made and self.phase is _OPEN:
            self._silence_s = _FIRST_SILENCE_S
            return []
        if isinstance(reply, Opened | Made | Forgotten):
            phase = _MOVES.get((self.phase, type(reply)))
            if phase is None:
                raise ProtocolError(
                    f"the daemon sent {type(reply).__name__} while the connection was "
                    f"{self.phase.name}"
                )
            if isinstance(reply, Opened):
                _check(reply)
            self.phase = phase
        elif isinstance(reply, Failed) and reply.id is None:
            self.phase = Phase.DOWN
        return list(self.wants.values()) if isinstance(reply, Opened) else []

    def wait(self, now: float) -> list[Request]:
        """Call while the client waits, after receiving all that has come."""
        if self.phase is Phase.DOWN:
            return []
        if self._unanswered_since is None:
            if now - self._last_exchange < PING_EVERY_S:
                return []
            self._unanswered_since = now
        elif now - self._unanswered_since > self._silence_s:
            # The limit doubles, or a link too slow for one batch would never deliver any.
            self._silence_s *= 2
            self.phase = Phase.DOWN
            return []
        elif now - self._last_exchange < 4 * PING_EVERY_S:
            return []
        self._last_exchange = now
        return [Ping()]
