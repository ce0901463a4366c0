"""Shares the workers fairly: between users first, and then between each user's loaders."""

import time
from typing import TYPE_CHECKING

from dataserver.engine.groups import WorkerGroup
from dataserver.engine.resources import Resources
from dataserver_client.errors import DataServerError

if TYPE_CHECKING:
    from dataserver.engine.session import Session

# One who has paused may catch up this much, which covers the gap between two of its Wants.
_CREDIT_S = 0.1
_ACTIVE_S = 2.0


class _User:
    def __init__(self) -> None:
        self.sessions: set[Session] = set()
        self.worked_s = 0.0
        self.turn_s = 0.0  # the `worked_s` of the session whose turn it was last


class Turns:
    """Whoever has had the least of the workers' time goes next."""

    def __init__(self, resources: Resources) -> None:
        self.admitting: set[Session] = set()
        self._resources = resources
        self._users: dict[str, _User] = {}
        self._runnable: dict[Session, _User] = {}
        self._turn_s = 0.0
        self._active: list[Session] = []
        resources.loop.ticks.append(self._count_active)

    def sessions(self) -> list["Session"]:
        return [session for user in self._users.values() for session in user.sessions]

    def join(self, session: "Session") -> None:
        self._users.setdefault(session.user, _User()).sessions.add(session)

    def leave(self, session: "Session") -> None:
        """What it has begun for others goes on."""
        user = self._users[session.user]
        user.sessions.remove(session)
        if not user.sessions:
            del self._users[session.user]

    def share(self, session: "Session") -> float:
        user = self._users.get(session.user)
        return 1 / len(self._users) / len(user.sessions) if user else 0.0

    def reclaim(self) -> None:
        for session in self.sessions():
            session.slots.trim()

    def lanes(self, session: "Session") -> dict[str, float]:
        """Its part of the threads and processes of each stage."""
        sources = session.plan.holding.sources
        others = [other for other in self._active if other is not session]
        workers = self._resources.settings.workers / (len(others) + 1)
        readers = sum(source.readers for source in sources) or 1
        alongside = sum(other.plan.holding.sources == sources for other in others)
        return {"read": readers / (alongside + 1), "decode": workers, "transform": workers}

    def wake(self, session: "Session") -> None:
        user = self._runnable[session] = self._users.get(session.user) or _User()
        user.worked_s = max(user.worked_s, self._turn_s - _CREDIT_S)
        session.worked_s = max(session.worked_s, user.turn_s - _CREDIT_S)

    def advance(self) -> None:
        """Begin all that can be begun."""
        self._dispatch()
        if self.admitting:
            self._admit()
            self._dispatch()
        waiting: dict[WorkerGroup, int] = {}
        for call in self._resources.library.calls.waiting:
            waiting[call.group] = waiting.get(call.group, 0) + 1
        for session in self._runnable:
            waiting[session.plan.group] = waiting.get(session.plan.group, 0) + len(session.ready)
        self._resources.pool.grow(waiting)

    def _admit(self) -> None:
        for session in sorted(self.admitting, key=self._standing):
            for job in list(session.waiting):
                if job.ended or job.admit():
                    del session.waiting[job]
                elif session.has_enough_ready():
                    break
            if not session.waiting:
                self.admitting.discard(session)

    def _standing(self, session: "Session") -> tuple[float, float]:
        user = self._users.get(session.user)
        return user.worked_s if user else 0.0, session.worked_s

    def _dispatch(self) -> None:
        pool = self._resources.pool
        if not self._resources.library.calls.dispatch():
            return
        while self._runnable and (groups := pool.groups_with_room()):
            able = [pair for pair in self._runnable.items() if pair[0].plan.group in groups]
            if not able:
                return
            session, user = min(able, key=lambda pair: (pair[1].worked_s, pair[0].worked_s))
            group = session.plan.group
            worker = pool.free_worker(group)
            if worker is None and not group.failure:
                return  # the other groups' workers must run out of tasks, to give it its turn
            # A job that is behind its twin gets the twin's turns, so that they come to share.
            twins = session.sharing.twins.get(session, ())
            chosen = next((t for t in twins if t.ready and t.ready[0].job.behind), session)
            task = chosen.ready.popleft()
            if not chosen.ready:
                del self._runnable[chosen]
            if worker is None:
                task.job.end(DataServerError(group.failure))
            if worker is None or task.job.ended:
                task.drop()
                continue
            self._turn_s, user.turn_s = user.worked_s, session.worked_s
            user.worked_s += task.cost_s()
            session.worked_s += task.cost_s()
            task.run(worker)

    def _count_active(self) -> None:
        since = time.monotonic() - _ACTIVE_S
        self._active = [session for session in self.sessions() if session.gauge.active_at > since]
