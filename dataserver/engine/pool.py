"""The worker processes: started on demand, watched, and replaced."""

import logging
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from dataserver.engine.groups import SnapshotFile, WorkerGroup
from dataserver.engine.loop import Loop
from dataserver.engine.memory import SharedBuffer
from dataserver.engine.processes import Forked, WorkerLauncher, is_stopped
from dataserver.engine.settings import Settings
from dataserver.engine.worker.channel import Channel
from dataserver.engine.worker.messages import (
    AttachBuffers,
    Call,
    Restore,
    Returned,
    TaskError,
    TaskRequest,
    TaskResult,
    WorkerBroken,
    WorkerReady,
)
from dataserver_client.common.shm import map_shared

log = logging.getLogger("dataserver")

_QUEUED = 2  # one in hand and one waiting, so that a worker never waits for the loop
_GROW_AFTER_S = 0.02
_START_S = 60.0
_PRELOAD_S = 600.0  # libraries may lie on a slow network disk
_FAILED_STARTS = 3
_RETRY_START_S = 2.0
_STOPPED_S = 1.0  # a worker that a signal has stopped is not waited for any longer


class ProgramHandle(NamedTuple):
    number: int
    descriptor: int


class WorkerExit(NamedTuple):
    """Why a worker ended while it had this errand in hand."""

    cause: str
    stuck: bool = False
    killed: bool = False  # from outside, so probably through no fault of the errand
    own: bool = False  # it was not working on records, so none of them is to blame


class WorkItem(Protocol):
    def patience_s(self, warm: bool) -> float:
        """How long it may take; `warm` if the worker has run the same program before."""

    def answered(self, answer: TaskResult | Returned | TaskError, warm: bool) -> None: ...

    def lost(self, loss: WorkerExit | None) -> None:
        """The worker is gone and can write no more. None if it had not begun this errand."""


class Worker:
    def __init__(self, starter: WorkerLauncher, group: WorkerGroup) -> None:
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self.group = group
        self.channel = Channel(ours)
        with theirs:
            if group.snapshot:
                self.channel.send(Restore(), [group.snapshot.descriptor])
            self.process = starter.start(
                theirs, group.snapshot
            )  # its template's, until it is ready
        self.ready = False
        self.errands: deque[tuple[WorkItem, int]] = deque()
        self.since = time.monotonic()  # when it began its start, or its present errand
        self.known: set[int] = set()
        self.warm: set[int] = set()
        self.forget: list[int] = []
        self.stuck = False
        self.stopped = False
        self.broken: str | None = None
        self.on_records: Sequence[int] = b"\0"

    def greet(self, ready: WorkerReady, flag: int) -> None:
        if ready.pid != self.process.pid:
            self.process = Forked(ready.pid)
        try:
            self.on_records = map_shared(flag, 1).data
        finally:
            os.close(flag)
        self.ready, self.since = True, time.monotonic()

    def hand_over(
        self, memories: Sequence[SharedBuffer] = (), program: ProgramHandle | None = None
    ) -> None:
        new = {memory.number: memory for memory in memories if memory.number not in self.known}
        descriptors = [memory.descriptor for memory in new.values()]
        number = None
        if program and program.number not in self.known:
            number = program.number
            descriptors.append(program.descriptor)
            self.known.add(number)
        if descriptors or self.forget:
            self.known.update(new)
            forget, self.forget = self.forget, []
            described = [(memory.number, memory.size, memory.sparse) for memory in new.values()]
            self.channel.send(AttachBuffers(described, number, forget), descriptors)


class WorkerPool:
    """At most `workers` run at once, over all groups. The others are idle."""

    def __init__(self, loop: Loop, settings: Settings) -> None:
        self.workers: list[Worker] = []
        self.replaced = 0
        self._loop = loop
        self._settings = settings
        self._starter = WorkerLauncher(settings.python_paths)
        self._groups = {"": WorkerGroup(None)}
        self._dying: list[Worker] = []
        self._watched_at = time.monotonic()
        loop.ticks.append(self._watch)
        loop.chores.append(self._reap)
        self._start(self._groups[""])

    @property
    def failure(self) -> str | None:
        """Why no common worker can be started."""
        return self._groups[""].failure

    def group_for(self, snapshot: SnapshotFile | None) -> WorkerGroup:
        """It is held, until its `release`."""
        token = snapshot.token if snapshot else ""
        if token not in self._groups:
            self._groups[token] = WorkerGroup(snapshot)
            self._start(self._groups[token])
        return self._groups[token].hold()

    def groups_with_room(self) -> list[WorkerGroup]:
        """Those that can take another errand once it is their turn, or must fail it."""
        return [x for x in self._groups.values() if x.failure or self._least_busy(x, True)]

    def free_worker(self, group: WorkerGroup) -> Worker | None:
        """The least busy one that can take another errand now."""
        alone = len(group.workers) == len(self.workers)
        room = alone or sum(bool(x.errands) for x in self.workers) < self._settings.workers
        return self._least_busy(group, room)

    def _least_busy(self, group: WorkerGroup, idle_too: bool) -> Worker | None:
        best = None
        for worker in group.workers[: self._settings.workers]:
            usable = worker.ready and (idle_too or worker.errands)
            if usable and len(worker.errands) < (len(best.errands) if best else _QUEUED):
                best = worker
        return best

    def assign(
        self,
        worker: Worker,
        errand: WorkItem,
        message: TaskRequest | Call,
        program: ProgramHandle,
        memories: Sequence[SharedBuffer] = (),
    ) -> None:
        if not worker.errands:
            worker.since = time.monotonic()
        worker.errands.append((errand, program.number))
        try:
            worker.hand_over(memories, program)
            worker.channel.send(message)
        except OSError:
            self._end(worker)

    def grow(self, waiting: Mapping[WorkerGroup, int]) -> None:
        """Start more workers where errands have had to wait for a while."""
        for group in self._groups.values():
            if len(group.workers) < self._settings.workers:
                self._grow(group, waiting.get(group, 0))

    def _grow(self, group: WorkerGroup, waiting: int) -> None:
        waiting += sum(max(len(worker.errands) - 1, 0) for worker in group.workers)
        unused = sum(not worker.errands for worker in group.workers)
        now = time.monotonic()
        if waiting <= unused:
            group.short_since = None
        elif group.short_since is None:
            group.short_since = now
            self._loop.hurry()
        elif now - group.short_since < _GROW_AFTER_S:
            self._loop.hurry()
        elif self._make_room(group):
            self._start(group)
            self._loop.hurry()

    def _make_room(self, group: WorkerGroup) -> bool:
        """Idle workers take memory, so beyond a limit a group grows at the largest one's cost."""
        if not group.workers or len(self.workers) <= 2 * self._settings.workers:
            return True
        largest = max((other.workers for other in self._groups.values()), key=len)
        idle = [worker for worker in largest if worker.ready and not worker.errands]
        if not idle or len(largest) <= len(group.workers) + 1:
            return False
        self._retire(idle[-1])
        return True

    def forget(self, number: int) -> None:
        """Have the workers let go of a memory or a program."""
        for worker in self.workers:
            if number in worker.known:
                worker.known.remove(number)
                worker.warm.discard(number)
                worker.forget.append(number)

    def close(self) -> None:
        self._starter.close([worker.process for worker in (*self.workers, *self._dying)])

    def _start(self, group: WorkerGroup) -> None:
        group.started_at = time.monotonic()
        try:
            worker = Worker(self._starter, group)
        except OSError as error:
            self._failed_start(group, str(error))
            return
        self.workers.append(worker)
        group.workers.append(worker)
        self._loop.watch(worker.channel.socket.fileno(), lambda: self._hear(worker))

    def _failed_start(self, group: WorkerGroup, cause: str, weight: float = 1.0) -> None:
        group.failed_starts += weight
        group.short_since = time.monotonic() + 0.1 * min(group.failed_starts, 50)
        if group.failed_starts >= _FAILED_STARTS and not any(x.ready for x in group.workers):
            group.failure = f"the daemon cannot start a worker ({cause}); its log may say why"

    def _hear(self, worker: Worker) -> None:
        try:
            messages = worker.channel.receive()
            if messages and isinstance(messages[0][0], WorkerReady):
                ready, (flag,) = messages.pop(0)
                worker.greet(ready, flag)
                worker.group.failed_starts, worker.group.failure = 0, None
        except (EOFError, OSError) as error:
            if shortage := error if isinstance(error, OSError) else error.__cause__:
                worker.broken = f"could not be heard by the daemon: {shortage}"
            self._end(worker)
            return
        for answer, _ in messages:
            worker.since = time.monotonic()
            if isinstance(answer, WorkerBroken):
                worker.broken = answer.cause
                self._end(worker)
                return
            errand, program = worker.errands.popleft()
            warm = program in worker.warm
            worker.warm.add(program)
            errand.answered(answer, warm)

    def _watch(self) -> None:
        now = time.monotonic()
        away_s, self._watched_at = now - self._watched_at, now
        self._tidy_groups(now)
        for worker in list(self.workers):
            if away_s > _STOPPED_S:  # the daemon stood still, and its workers perhaps with it
                worker.since = min(worker.since + away_s, now)
            awaited = bool(worker.errands) or not worker.ready
            if awaited and now - worker.since > _STOPPED_S:
                worker.stopped = is_stopped(worker.process)
            patience_s = _PRELOAD_S if worker.group.snapshot else _START_S
            if worker.errands:
                errand, program = worker.errands[0]
                patience_s = errand.patience_s(program in worker.warm)
            if awaited and now - worker.since > patience_s:
                self._hear(worker)
                worker.stuck = now - worker.since > patience_s
            if worker.stuck or worker.stopped or worker.process.poll() is not None:
                self._end(worker)
            elif worker.forget and not worker.errands:
                try:
                    worker.hand_over()
                except OSError:
                    self._end(worker)

    def _tidy_groups(self, now: float) -> None:
        for token, group in list(self._groups.items()):
            if group.abandoned:
                del self._groups[token]
                for worker in list(group.workers):
                    self._retire(worker)
            elif group.failure and not group.workers and now - group.started_at > _RETRY_START_S:
                self._start(group)  # errands fail at once meanwhile, so `grow` starts none
        snapshots = [group.snapshot for group in self._groups.values() if group.snapshot]
        self._starter.tidy(snapshots, [x.process for x in (*self.workers, *self._dying)])

    def _remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.group.workers.remove(worker)
        self._loop.unwatch(worker.channel.socket.fileno())
        worker.channel.close()

    def _retire(self, worker: Worker) -> None:
        """One that is still starting ends by itself, when it finds its channel closed."""
        self._remove(worker)
        if worker.ready:
            self._starter.end(worker.process)

    def _end(self, worker: Worker) -> None:
        if worker in self.workers:
            worker.broken = worker.broken or _last_words(worker.channel)
            self._remove(worker)
            worker.process.kill()
            self._dying.append(worker)

    def _reap(self) -> bool:
        """Errands are given to another only once their worker can no longer write."""
        if not self._dying:
            return False
        self._loop.hurry()
        dead = [worker for worker in self._dying if worker.process.poll() is not None]
        for worker in dead:
            self._dying.remove(worker)
            loss, group = _loss(worker), worker.group
            log.warning("worker %d %s", worker.process.pid, loss.cause)
            if worker.ready:
                self.replaced += 1
                # `grow` may have been quicker.
                if len(group.workers) < self._settings.workers and not group.abandoned:
                    self._start(group)
            else:  # the end of one template is that of all the workers that it was to fork
                weight = 1 / (4 * self._settings.workers) if loss.killed else 1.0
                self._failed_start(group, f"it {loss.cause}", weight)
            for number, (errand, _) in enumerate(worker.errands):
                errand.lost(None if number else loss)
        return bool(dead)


def _last_words(channel: Channel) -> str | None:
    """The daemon may notice a worker's end before it has read all that the worker sent."""
    try:
        return next((x.cause for x, _ in channel.receive() if isinstance(x, WorkerBroken)), None)
    except (EOFError, OSError):
        return None


def _loss(worker: Worker) -> WorkerExit:
    status, own = worker.process.returncode, not worker.on_records[0]
    if worker.broken:
        return WorkerExit(worker.broken, own=True)
    if worker.stopped:
        return WorkerExit("was stopped by a signal", killed=True, own=True)
    if worker.stuck:
        return WorkerExit(
            f"was stuck for {time.monotonic() - worker.since:.0f} s", stuck=True, own=own
        )
    if status >= 0:
        return WorkerExit(f"exited with status {status}", own=own)
    killed = -status in (signal.SIGKILL, signal.SIGTERM)
    return WorkerExit(
        f"died of signal {-status} ({signal.strsignal(-status)})", killed=killed, own=own
    )
