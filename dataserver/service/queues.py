"""Work queues that loaders share by name. They are the only state that a restart loses."""

import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from secrets import token_hex

from dataserver_client.errors import LimitError, ProtocolError, UnavailableError, UsageError
from dataserver_client.protocol.messages import MAX_SLOTS, Claim, Join, Take, Turn

_ABANDONED_S = 600.0  # how long an unfinished epoch waits for a trainer to restart
_MAX_LANES = 1 << 20
_MAX_NAME = 1000
_MAX_QUEUES = 10_000


@dataclass
class _Cursor:
    """The next unclaimed unit of one lane, and the units that are claimed but not yet taken."""

    next: int = 0
    claims: dict[int, set[Hashable]] = field(default_factory=dict)  # the members, by unit


@dataclass
class _Queue:
    """One named queue. Several members may claim a unit, but only one can take it."""

    terms: str
    members: set[Hashable] = field(default_factory=set)
    lanes: dict[int, _Cursor] = field(default_factory=dict)
    taken: Counter[int] = field(default_factory=Counter)  # in each epoch
    unfinished: set[int] = field(default_factory=set)
    left_at: float = 0.0

    def give_up_claims(self, member: Hashable) -> None:
        for lane in self.lanes.values():
            for owners in lane.claims.values():
                owners.discard(member)

    def claim(self, member: Hashable, request: Claim) -> Turn:
        if request.afresh:
            self.give_up_claims(member)
            return Turn()
        lane = self.lanes.get(request.lane) or _Cursor()
        if len(self.lanes) > _MAX_LANES or len(lane.claims) > 2 * MAX_SLOTS * len(self.members):
            raise LimitError("a loader claims far more batches of its queue than it takes")
        self.lanes[request.lane] = lane
        unit = next((unit for unit, owners in lane.claims.items() if not owners), None)
        if unit is None and (request.limit is None or lane.next < request.limit):
            unit, lane.next = lane.next, lane.next + 1
        if unit is None and request.dry:
            # Share another member's latest claim, since that member would reach it last.
            others = [unit for unit, owners in lane.claims.items() if member not in owners]
            unit = min(others, key=lambda unit: (len(lane.claims[unit]), -unit), default=None)
        if unit is not None:
            lane.claims.setdefault(unit, set()).add(member)
        return Turn(unit)

    def take(self, request: Take) -> Turn:
        number, lane = self.taken[request.epoch], self.lanes.get(request.lane)
        if number >= request.steps:
            return Turn(over=True)
        if lane is None or lane.claims.pop(request.unit, None) is None:
            return Turn()
        self.taken[request.epoch] += 1
        self.unfinished.add(request.epoch)
        if number + 1 == request.steps:
            self.unfinished.remove(request.epoch)
        return Turn(number)


class Queues:
    """All of a daemon's queues. A member is any key that identifies a loader's connection."""

    def __init__(self) -> None:
        self.members: dict[Hashable, _Queue] = {}
        self._queues: dict[tuple[str, str], _Queue] = {}
        self._daemon = token_hex(8)

    def join(self, member: Hashable, user: str, request: Join) -> Turn:
        if request.daemon not in ("", self._daemon):
            raise UnavailableError("the daemon has been restarted")
        if member in self.members:
            raise ProtocolError("this connection has joined a queue already")
        if (length := max(len(request.queue), len(request.terms))) > _MAX_NAME:
            raise LimitError(
                f"a queue's name has {length:,} characters; the limit is {_MAX_NAME:,}"
            )
        self._forget_abandoned()
        key = user, request.queue
        queue = self._queues.get(key)
        if queue is None and len(self._queues) >= _MAX_QUEUES:
            raise LimitError(
                f"the daemon has {_MAX_QUEUES:,} unfinished queues, which is its limit. Reuse a "
                "queue's name, or restart the daemon"
            )
        if queue is None or (not queue.members and queue.terms != request.terms):
            queue = self._queues[key] = _Queue(request.terms)
        if queue.terms != request.terms:
            raise UsageError(
                f"the loaders of queue {request.queue[:100]!r} must agree on the data, records, "
                "shuffle, seed, batch_size and last, and this loader differs. Give them the same "
                "arguments, or name another queue"
            )
        queue.members.add(member)
        self.members[member] = queue
        return Turn(daemon=self._daemon)

    def answer(self, member: Hashable, request: Claim | Take) -> Turn:
        if member not in self.members:
            raise UnavailableError("the daemon has been restarted, or the connection was cut")
        queue = self.members[member]
        return queue.claim(member, request) if isinstance(request, Claim) else queue.take(request)

    def leave(self, member: Hashable) -> None:
        if queue := self.members.pop(member, None):
            queue.members.remove(member)
            queue.give_up_claims(member)
            queue.left_at = time.monotonic()

    def _forget_abandoned(self) -> None:
        since = time.monotonic() - _ABANDONED_S
        self._queues = {
            key: queue
            for key, queue in self._queues.items()
            if queue.members or (queue.unfinished and queue.left_at > since)
        }
