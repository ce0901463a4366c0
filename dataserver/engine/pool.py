"""The worker processes, which are started on demand, watched, and replaced."""

import bisect
import functools
import itertools
import logging
import operator
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from dataserver.engine.loop import TICK_S, Loop
from dataserver.engine.memory import Counted, SharedBuffer
from dataserver.engine.processes import Forked, SnapshotFile, WorkerLauncher, is_stopped
from dataserver.engine.settings import Settings
from dataserver.engine.worker.channel import Channel
from dataserver.engine.worker.messages import (
    AttachBuffers,
    CallRequest,
    FinishRequest,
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

_GROW_AFTER_S = 0.02
_START_S = 60.0
_PRELOAD_S = 600.0  # Libraries may lie on a slow network disk.
_FAILED_STARTS = 3
_RETRY_START_S = 2.0
_STOPPED_S = 1.0  # After this long, a worker that a signal has stopped is replaced.
# An unused group stays this long, since a loader reconnects after an error, and to change its seed
# or rank.
_LINGER_S = 1.0

_serials = itertools.count(0, -1)
_SERIAL, _NUMBER = operator.attrgetter("serial"), operator.attrgetter("number")


class ProgramHandle(NamedTuple):
    """A pickled program or function in an anonymous file."""

    number: int
    descriptor: int


class WorkerExit(NamedTuple):
    """Why a worker ended while it was working on an item."""

    text: str
    stuck: bool = False
    killed: bool = False  # The signal came from outside, so the item is probably not at fault.
    own: bool = False  # The worker was not working on records, so none of them is to blame.


class WorkItem(Protocol):
    """A task or a call. Exactly one of `answered` and `lost` is called on it."""

    def timeout_s(self, warm: bool) -> float:
        """`warm` says that the worker has run the same program before."""

    def answered(self, answer: TaskResult | Returned | TaskError, warm: bool) -> None: ...

    def lost(self, cause: WorkerExit | None) -> None:
        """The worker is dead, so it cannot write. `cause` is None if it had not begun the item."""


class WorkerGroup(Counted):
    """The workers that may run a program: the common ones, or a loader's own if it has Python.

    A ready worker is idle, is running one item, or has a second item queued behind that.
    """

    def __init__(self, snapshot: SnapshotFile | None) -> None:
        self.snapshot = snapshot
        self.workers: list[Worker] = []
        self.idle: list[Worker] = []  # The oldest comes last and is used first, so few stay warm.
        self.running: dict[Worker, None] = {}  # The first is likeliest to finish next.
        self.queued = 0
        self.failure: str | None = None  # It says why no worker can be started.
        self.failed_starts = 0.0
        self.started_at = time.monotonic()
        self.short_since: float | None = None
        self._released_at = 0.0

    @property
    def abandoned(self) -> bool:
        unused = not self.holders and time.monotonic() - self._released_at > _LINGER_S
        return unused and self.snapshot is not None

    def _free(self) -> None:
        self._released_at = time.monotonic()


class Worker:
    """The daemon's end of one worker process."""

    def __init__(self, launcher: WorkerLauncher, group: WorkerGroup) -> None:
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self.serial = next(_serials)
        self.group = group
        self.channel = Channel(ours)
        with theirs:
            if group.snapshot:
                self.channel.send(Restore(), [group.snapshot.descriptor])
            # Until a forked worker is ready, this is its template's process.
            self.process = launcher.start(theirs, group.snapshot)
        self.ready = False
        self.items: deque[tuple[WorkItem, int]] = deque()  # Each has its program's number.
        # The worker started, or began its present item, at this time.
        self.since = time.monotonic()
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

    def attach(self, buffers: Sequence[SharedBuffer], program: ProgramHandle | None) -> None:
        """Send the descriptors that the worker lacks, and the numbers that it may forget."""
        new = {buffer.number: buffer for buffer in buffers if buffer.number not in self.known}
        if program and program.number in self.known:
            program = None
        if new or program or self.forget:
            descriptors = [buffer.descriptor for buffer in new.values()]
            self.known.update(new)
            if program:
                descriptors.append(program.descriptor)
                self.known.add(program.number)
            forget, self.forget = self.forget, []
            described = [(buffer.number, buffer.size, buffer.sparse) for buffer in new.values()]
            message = AttachBuffers(described, program.number if program else None, forget)
            self.channel.send(message, descriptors)

    def explain_exit(self) -> WorkerExit:
        status, own = self.process.returncode, not self.on_records[0]
        if self.broken:
            return WorkerExit(self.broken, own=True)
        if self.stopped:
            return WorkerExit("was stopped by a signal", killed=True, own=True)
        if self.stuck:
            seconds = time.monotonic() - self.since
            return WorkerExit(f"was stuck for {seconds:.0f} s", stuck=True, own=own)
        if status >= 0:
            return WorkerExit(f"exited with status {status}", own=own)
        text = f"died of signal {-status} ({signal.strsignal(-status)})"
        return WorkerExit(text, killed=-status in (signal.SIGKILL, signal.SIGTERM), own=own)


class WorkerPool:
    """At most `workers` run at once, over all groups. Finding a free one takes constant time."""

    def __init__(self, loop: Loop, settings: Settings) -> None:
        self.workers: list[Worker] = []
        self.replaced = 0
        self._loop = loop
        self._settings = settings
        self._launcher = WorkerLauncher(settings.python_paths)
        self._groups = {"": WorkerGroup(None)}
        self._busy = 0
        self._dying: list[Worker] = []
        self._watched_at = time.monotonic()
        self._start(self._groups[""])

    @property
    def failure(self) -> str | None:
        """Why no common worker can be started."""
        return self._groups[""].failure

    def group_for(self, snapshot: SnapshotFile | None) -> WorkerGroup:
        """Return the group for a snapshot. The caller must release it."""
        token = snapshot.token if snapshot else ""
        if token not in self._groups:
            self._groups[token] = WorkerGroup(snapshot)
            self._start(self._groups[token])
        return self._groups[token].hold()

    def free_worker(self, group: WorkerGroup) -> Worker | None:
        """Return the least busy worker that can take another item now."""
        if group.idle and self._busy < self._settings.workers:
            return group.idle[-1]
        return next(iter(group.running), None)

    def assign(
        self,
        worker: Worker,
        item: WorkItem,
        message: TaskRequest | FinishRequest | CallRequest,
        program: ProgramHandle,
        buffers: Sequence[SharedBuffer] = (),
    ) -> None:
        """`worker` is the one that `free_worker` has just returned."""
        group = worker.group
        if worker.items:
            del group.running[worker]
            group.queued += 1
        else:
            group.running[group.idle.pop()] = None
            self._busy += 1
            worker.since = time.monotonic()
        worker.items.append((item, program.number))
        try:
            known = program.number in worker.known and worker.known.issuperset(
                map(_NUMBER, buffers)
            )
            if worker.forget or not known:
                worker.attach(buffers, program)
            worker.channel.send(message)
        except OSError:
            self._end(worker)

    def may_grow(self) -> bool:
        return len(self._groups) > 1 or len(self.workers) < self._settings.workers

    def grow(self, waiting: Mapping[WorkerGroup, int]) -> None:
        """Start more workers where items have had to wait for a while."""
        now = time.monotonic()
        for group in self._groups.values():
            unused = len(group.workers) - len(group.running) - group.queued
            enough = waiting.get(group, 0) + group.queued <= unused
            if enough or len(group.workers) >= self._settings.workers:
                group.short_since = None if enough else group.short_since
                continue
            group.short_since = group.short_since or now
            if now - group.short_since < _GROW_AFTER_S:
                self._loop.hurry()
            elif self._make_room(group):
                self._start(group)
                self._loop.hurry()

    def forget(self, number: int) -> None:
        """Tell the workers to release a buffer or a program."""
        for worker in self.workers:
            if number in worker.known:
                worker.known.remove(number)
                worker.warm.discard(number)
                worker.forget.append(number)

    def tick(self) -> None:
        """Find the workers that have died, are stuck or have been stopped."""
        now = time.monotonic()
        away_s, self._watched_at = now - self._watched_at, now
        self._tidy_groups(now)
        for worker in list(self.workers):
            if away_s > _STOPPED_S:  # The daemon was paused, and perhaps its workers too.
                worker.since = min(worker.since + away_s, now)
            if (worker.items or not worker.ready) and now - worker.since > TICK_S:
                self._check_progress(worker, now)
            # A worker's channel closes when it dies, unless a process that it forked has it too.
            if worker.stuck or worker.stopped or worker.process.poll() is not None:
                self._end(worker)
            elif worker.forget and not worker.items:
                try:
                    worker.attach((), None)
                except OSError:
                    self._end(worker)

    def reap(self) -> None:
        """Report the items of dead workers. Until a worker is dead, it may still be writing."""
        if not self._dying:
            return
        self._loop.hurry()
        for worker in [worker for worker in self._dying if worker.process.poll() is not None]:
            self._dying.remove(worker)
            cause, group = worker.explain_exit(), worker.group
            log.warning("worker %d %s", worker.process.pid, cause.text)
            if worker.ready:
                self.replaced += 1
                # `grow` may have started another already.
                if len(group.workers) < self._settings.workers and not group.abandoned:
                    self._start(group)
            else:  # A killed template fails all the workers that it was about to fork.
                weight = 1 / (4 * self._settings.workers) if cause.killed else 1.0
                self._failed_start(group, f"it {cause.text}", weight)
            for number, (item, _) in enumerate(worker.items):
                item.lost(None if number else cause)

    def close(self) -> None:
        self._launcher.close([worker.process for worker in (*self.workers, *self._dying)])

    def _make_room(self, group: WorkerGroup) -> bool:
        """Whether a group may grow. Beyond a limit, that costs the largest one an idle worker."""
        if not group.workers or len(self.workers) <= 2 * self._settings.workers:
            return True
        largest = max(self._groups.values(), key=lambda other: len(other.workers))
        if not largest.idle or len(largest.workers) <= len(group.workers) + 1:
            return False
        self._retire(largest.idle[0])
        return True

    def _start(self, group: WorkerGroup) -> None:
        group.started_at = time.monotonic()
        try:
            worker = Worker(self._launcher, group)
        except OSError as error:
            self._failed_start(group, str(error))
            return
        self.workers.append(worker)
        group.workers.append(worker)
        self._loop.watch(worker.channel.socket.fileno(), functools.partial(self._receive, worker))

    def _failed_start(self, group: WorkerGroup, cause: str, weight: float = 1.0) -> None:
        group.failed_starts += weight
        group.short_since = time.monotonic() + 0.1 * min(group.failed_starts, 50)
        if group.failed_starts >= _FAILED_STARTS and not any(x.ready for x in group.workers):
            group.failure = f"the daemon cannot start a worker ({cause}); its log may say why"

    def _receive(self, worker: Worker) -> None:
        group = worker.group
        try:
            messages = worker.channel.receive()
            if messages and isinstance(messages[0][0], WorkerReady):
                ready, (flag,) = messages.pop(0)
                worker.greet(ready, flag)
                bisect.insort(group.idle, worker, key=_SERIAL)
                group.failed_starts, group.failure = 0, None
        except (EOFError, OSError) as error:
            if shortage := error if isinstance(error, OSError) else error.__cause__:
                worker.broken = f"sent a message that the daemon could not receive: {shortage}"
            self._end(worker)
            return
        for answer, _ in messages:
            worker.since = time.monotonic()
            if isinstance(answer, WorkerBroken):
                worker.broken = answer.cause
                self._end(worker)
                return
            item, program = worker.items.popleft()
            if worker.items:
                group.queued -= 1
                group.running[worker] = None
            else:
                del group.running[worker]
                bisect.insort(group.idle, worker, key=_SERIAL)
                self._busy -= 1
            warm = program in worker.warm
            worker.warm.add(program)
            item.answered(answer, warm)

    def _check_progress(self, worker: Worker, now: float) -> None:
        worker.stopped = now - worker.since > _STOPPED_S and is_stopped(worker.process)
        timeout_s = _PRELOAD_S if worker.group.snapshot else _START_S
        if worker.items:
            item, program = worker.items[0]
            timeout_s = item.timeout_s(program in worker.warm)
        if now - worker.since > timeout_s:
            self._receive(worker)  # Its answer may have come while the daemon was busy.
            worker.stuck = now - worker.since > timeout_s

    def _tidy_groups(self, now: float) -> None:
        for token, group in list(self._groups.items()):
            if group.abandoned:
                del self._groups[token]
                for worker in list(group.workers):
                    self._retire(worker)
            elif group.failure and not group.workers and now - group.started_at > _RETRY_START_S:
                self._start(group)  # Items fail at once meanwhile, so `grow` would start none.
        snapshots = [group.snapshot for group in self._groups.values() if group.snapshot]
        self._launcher.tidy(snapshots, [x.process for x in (*self.workers, *self._dying)])

    def _remove(self, worker: Worker) -> None:
        group = worker.group
        self.workers.remove(worker)
        group.workers.remove(worker)
        if worker in group.idle:
            group.idle.remove(worker)
        group.running.pop(worker, None)
        group.queued -= len(worker.items) > 1
        self._busy -= bool(worker.items)
        self._loop.unwatch(worker.channel.socket.fileno())
        worker.channel.close()

    def _retire(self, worker: Worker) -> None:
        """End a worker. One that is still starting exits when it finds its channel closed."""
        self._remove(worker)
        if worker.ready:
            self._launcher.end(worker.process)

    def _end(self, worker: Worker) -> None:
        if worker in self.workers:
            worker.broken = worker.broken or _unread_failure(worker.channel)
            self._remove(worker)
            worker.process.kill()
            self._dying.append(worker)
            self._loop.hurry()


def _unread_failure(channel: Channel) -> str | None:
    """The daemon may notice a worker's end before it has read all that the worker sent."""
    try:
        return next((x.cause for x, _ in channel.receive() if isinstance(x, WorkerBroken)), None)
    except (EOFError, OSError):
        return None
