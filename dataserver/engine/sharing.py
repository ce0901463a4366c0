"""Makes equal batches once, for jobs that have the same recipe and seed.

Ranks of one job have the same recipe too, but never ask for the same batch. So nothing is kept
until one session is seen to ask for what another has asked for.
"""

import dataclasses
import time
from collections import Counter
from typing import TYPE_CHECKING, TypeAlias

from dataserver.engine.job import Copy, Job
from dataserver.engine.memory import SharedBuffer
from dataserver.engine.resources import Resources
from dataserver_client.errors import DataServerError
from dataserver_client.protocol.messages import Made, Want

if TYPE_CHECKING:
    from dataserver.engine.session import Session

_Key: TypeAlias = tuple[bytes, bytes, int]

_REMEMBERED = 512  # Wants of each session; a job that is further behind goes its own way
_KEPT_BYTES = 2 << 30
_LATECOMERS_S = 1.0  # the jobs of a sweep start one after another


class _Kept:
    """A batch in memory that no client can write to."""

    def __init__(self, memory: SharedBuffer) -> None:
        self.memory = memory
        self.maker: Job | None = None
        self.made: Made | None = None
        self.size = 0
        self.waiting: list[Copy] = []
        self.takers: set[Session] = set()


class Sharing:
    """For the sessions of one plan."""

    def __init__(self, resources: Resources, counts: Counter[str]) -> None:
        self._resources = resources
        self._counts = counts
        self._asked: dict[Session, dict[int, None]] = {}
        # For each session, the others that ask for the same, and for how many more Wants.
        self.twins: dict[Session, dict[Session, int]] = {}
        self._kept: dict[_Key, _Kept] = {}
        self._spare: list[SharedBuffer] = []
        self._joined_at = 0.0

    def join(self, session: "Session") -> None:
        self._asked[session], self.twins[session] = {}, {}

    def leave(self, session: "Session") -> None:
        del self._asked[session], self.twins[session]
        for twins in self.twins.values():
            twins.pop(session, None)
        self._prune()

    def job_for(self, session: "Session", want: Want) -> Job:
        key = want.records.tobytes(), want.positions.tobytes(), want.epoch
        behind = self._note(session, hash(key))
        kept = self._kept.get(key)
        if self.twins[session]:
            self._counts["lookups"] += 1
            self._counts["hits"] += kept is not None
        if kept is None and self.twins[session]:
            kept = self._start(session, want, key, behind)
        resources, plan = self._resources, session.plan
        if kept is None:
            job = Job(resources, plan, session, want, session.find_memory, session.deliver)
            job.behind = behind
            session.admit_later(job)
            return job
        copy = Copy(resources, plan, session, want, session.find_memory, session.deliver)
        kept.takers.add(session)
        if kept.made is None:
            kept.waiting.append(copy)
        else:
            copy.offer(kept.made, kept.memory, kept.size)
            self._prune()
        return copy

    def _note(self, session: "Session", digest: int) -> bool:
        """Whether another session has asked for this batch before."""
        asked, twins = self._asked[session], self.twins[session]
        asked[digest] = None
        if len(asked) > _REMEMBERED:
            del asked[next(iter(asked))]
        for other in list(twins):
            twins[other] -= 1
            if not twins[other]:
                del twins[other]
        ahead = [s for s, theirs in self._asked.items() if digest in theirs and s is not session]
        for other in ahead:
            if other not in twins:
                self._joined_at = time.monotonic()
            twins[other] = self.twins[other][session] = _REMEMBERED
        return bool(ahead)

    def _start(self, session: "Session", want: Want, key: _Key, behind: bool) -> _Kept | None:
        plan = session.plan
        memory = None if plan.forms is None else self._memory(plan.lay_out(len(want.records))[1])
        if memory is None:
            return None
        kept = self._kept[key] = _Kept(memory)

        def find_memory(job: Job) -> SharedBuffer:
            if job.size > kept.memory.size:  # the forms have changed meanwhile
                larger = SharedBuffer(self._resources.budget, "shared", job.size)
                kept.memory.release()
                kept.memory = larger
            return kept.memory.hold()

        def on_end(job: Job, outcome: Made | DataServerError) -> None:
            self._on_made(key, job, outcome)

        kept.maker = Job(self._resources, plan, session, want, find_memory, on_end)
        kept.maker.behind = behind
        session.admit_later(kept.maker)
        return kept

    def _on_made(self, key: _Key, maker: Job, outcome: Made | DataServerError) -> None:
        kept = self._kept[key]
        waiting = [copy for copy in kept.waiting if not copy.ended]
        kept.waiting, kept.maker = [], None
        if isinstance(outcome, DataServerError):
            self._discard(key)
            for copy in waiting:
                copy.end(outcome)
            return
        # The work counts for the first to take it.
        kept.made, kept.size = dataclasses.replace(outcome, busy_s={}), maker.size
        for number, copy in enumerate(waiting):
            copy.offer(kept.made if number else outcome, kept.memory, kept.size)
        self._prune()

    def _memory(self, size: int) -> SharedBuffer | None:
        budget = self._resources.budget
        full = budget.used["shared"] + size > min(_KEPT_BYTES, budget.total // 8)
        full = full or budget.files["shared"] >= self._resources.descriptor_limit // 16
        full = full or budget.cache_room < size or not budget.has_lasting_room(size)
        while True:
            for memory in [memory for memory in self._spare if memory.holders == 1]:
                self._spare.remove(memory)
                if memory.size >= size:
                    return memory
                memory.release()
            oldest = next((key for key, kept in self._kept.items() if kept.made), None)
            if not full or oldest is None:
                return None if full else SharedBuffer(budget, "shared", size)
            self._discard(oldest)

    def _prune(self) -> None:
        """Let go of the batches that nobody is likely to ask for."""
        sharers = {session for session, twins in self.twins.items() if twins}
        if sharers and time.monotonic() - self._joined_at < _LATECOMERS_S:
            return
        for key, kept in list(self._kept.items()):
            expected = {twin for taker in kept.takers & sharers for twin in self.twins[taker]}
            if expected <= kept.takers and all(copy.ended for copy in kept.waiting):
                self._discard(key)
        while len(self._spare) > (4 * len(sharers)):
            self._spare.pop().release()

    def _discard(self, key: _Key) -> None:
        kept = self._kept.pop(key)
        if kept.maker:
            kept.maker.end(None)
        self._spare.append(kept.memory)
