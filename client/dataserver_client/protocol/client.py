"""A client's side of the exchange with one daemon: events in, messages out.

Invariant: every Want in `wants` has been sent exactly once on the present connection if the
phase is OPEN, and not at all otherwise. So a new connection needs nothing but "ask again".
"""

import dataclasses
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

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
)
from dataserver_client.protocol.serialization import parser

PING_EVERY_S = 0.25
_FIRST_SILENCE_S = 5.0


class Phase(Enum):
    DOWN = auto()
    OPENING = auto()
    OPEN = auto()


_MOVES: dict[tuple[Phase, type], Phase] = {
    (Phase.OPENING, Opened): Phase.OPEN,
    (Phase.OPENING, Forgotten): Phase.DOWN,
    (Phase.OPEN, Made): Phase.OPEN,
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
    """What the types of its fields leave open."""
    parts = opened.part_lengths or (opened.length,)
    if not 0 < opened.length < 1 << 62 or min(parts) < 0 or sum(parts) != opened.length:
        raise ProtocolError(f"the daemon opened a dataset of {opened.length} records, in {parts}")
    for name, parse in _DEFAULTS.items():
        if opened.defaults.get(name) is not None:
            parse(opened.defaults[name])
    weights = opened.defaults.get("weights") or ()
    if opened.defaults.get("mix") == "weighted" and len(weights) != len(opened.part_lengths):
        raise ProtocolError("the daemon opened a weighted mix without a weight for each source")


class ClientProtocol:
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
        return [want] if self.phase is Phase.OPEN else []

    def receive(self, reply: Reply, now: float) -> list[Request]:
        self._last_exchange, self._unanswered_since = now, None
        if isinstance(reply, Made):
            self._silence_s = _FIRST_SILENCE_S
        if isinstance(reply, Opened | Made | Forgotten):
            phase = _MOVES.get((self.phase, type(reply)))
            if phase is None:
                raise ProtocolError(f"{type(reply).__name__} came while {self.phase.name}")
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
            # Longer each time, or a link too slow for one batch would never deliver any.
            self._silence_s *= 2
            self.phase = Phase.DOWN
            return []
        elif now - self._last_exchange < 4 * PING_EVERY_S:
            return []
        self._last_exchange = now
        return [Ping()]
