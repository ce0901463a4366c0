"""The worker processes: started on demand, watched, and replaced."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from dataserver.engine.loop import Loop
from dataserver.engine.memory import Memory
from dataserver.engine.settings import Settings
from dataserver.engine.worker.channel import Channel
from dataserver.engine.worker.work import Call, Done, Handover, Raised, Ready, Returned, Work
from dataserver_client.connection.embedded import child_environment

log = logging.getLogger("dataserver")

_QUEUED = 2  # one in hand and one waiting, so that a worker never waits for the loop
_GROW_AFTER_S = 0.02
_START_S = 60.0
_FAILED_STARTS = 3
_RETRY_START_S = 2.0
_STOPPED_S = 1.0  # a worker that a signal has stopped is not waited for any longer
_LIBRARY_THREADS = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "OPENCV_FOR", "RAYON", "BLOSC")


class Parcel(NamedTuple):
    number: int
    descriptor: int


class Loss(NamedTuple):
    """Why a worker ended while it had this errand in hand."""

    cause: str
    stuck: bool = False
    killed: bool = False  # from outside, so probably through no fault of the errand


class Errand(Protocol):
    def patience_s(self, warm: bool) -> float:
        """How long it may take; `warm` if the worker has run the same program before."""

    def answered(self, answer: Done | Returned | Raised, warm: bool) -> None: ...

    def lost(self, loss: Loss | None) -> None:
        """The worker is gone and can write no more. None if it had not begun this errand."""


class Worker:
    def __init__(self, paths: Sequence[str]) -> None:
        ours, theirs = socket.socketpair()
        threads = {f"{library}_NUM_THREADS": "1" for library in _LIBRARY_THREADS}
        command = [sys.executable, "-P", "-m", "dataserver.engine.worker"]
        with theirs:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**child_environment(paths), **threads, "PYTHONUNBUFFERED": "1"},
            )
        ours.setblocking(False)
        self.channel = Channel(ours)
        self.ready = False
        self.errands: deque[tuple[Errand, int]] = deque()
        self.since = time.monotonic()  # when it began its start, or its present errand
        self.known: set[int] = set()
        self.warm: set[int] = set()
        self.forget: list[int] = []
        self.stuck = False
        self.stopped = False

    def is_stopped(self) -> bool:
        with contextlib.suppress(ChildProcessError, AttributeError):  # macOS has no waitid
            return bool(
                os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            )
        return False

    def hand_over(self, memories: Sequence[Memory] = (), program: Parcel | None = None) -> None:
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
            self.channel.send(Handover(described, number, forget), descriptors)


class Pool:
    def __init__(self, loop: Loop, settings: Settings) -> None:
        self.workers: list[Worker] = []
        self.replaced = 0
        self.failure: str | None = None  # why no worker can be started
        self._loop = loop
        self._settings = settings
        self._dying: list[Worker] = []
        self._failed_starts = 0
        self._short_since: float | None = None
        self._watched_at = self._started_at = time.monotonic()
        loop.ticks.append(self._watch)
        loop.chores.append(self._reap)
        self._start()

    def free_worker(self) -> Worker | None:
        """The least busy one that can take another errand."""
        best = None
        for worker in self.workers[: self._settings.workers]:
            if worker.ready and len(worker.errands) < (len(best.errands) if best else _QUEUED):
                best = worker
        return best

    def assign(
        self,
        worker: Worker,
        errand: Errand,
        message: Work | Call,
        program: Parcel,
        memories: Sequence[Memory] = (),
    ) -> None:
        if not worker.errands:
            worker.since = time.monotonic()
        worker.errands.append((errand, program.number))
        try:
            worker.hand_over(memories, program)
            worker.channel.send(message)
        except OSError:
            self._end(worker)

    def grow(self, waiting: int) -> None:
        """Start more workers if errands have had to wait for a while."""
        if len(self.workers) >= self._settings.workers:
            return
        waiting += sum(max(len(worker.errands) - 1, 0) for worker in self.workers)
        starting = sum(not worker.ready for worker in self.workers)
        now = time.monotonic()
        if waiting <= starting:
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now
            self._loop.hurry()
        elif now - self._short_since < _GROW_AFTER_S:
            self._loop.hurry()
        else:
            self._start()
            self._loop.hurry()

    def forget(self, number: int) -> None:
        """Have the workers let go of a memory or a program."""
        for worker in self.workers:
            if number in worker.known:
                worker.known.remove(number)
                worker.warm.discard(number)
                worker.forget.append(number)

    def close(self) -> None:
        for worker in [*self.workers, *self._dying]:
            worker.process.kill()
        for worker in [*self.workers, *self._dying]:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(1.0)

    def _start(self) -> None:
        self._started_at = time.monotonic()
        try:
            worker = Worker(self._settings.python_paths)
        except OSError as error:
            self._failed_start(str(error))
            return
        self.workers.append(worker)
        self._loop.watch(worker.channel.socket.fileno(), lambda: self._hear(worker))

    def _failed_start(self, cause: str) -> None:
        self._failed_starts += 1
        self._short_since = time.monotonic() + 0.1 * min(self._failed_starts, 50)
        if self._failed_starts >= _FAILED_STARTS and not any(w.ready for w in self.workers):
            self.failure = f"the daemon cannot start a worker ({cause}); its log may say why"

    def _hear(self, worker: Worker) -> None:
        try:
            messages = worker.channel.receive()
        except EOFError:
            self._end(worker)
            return
        for answer, _ in messages:
            worker.since = time.monotonic()
            if isinstance(answer, Ready):
                worker.ready, self._failed_starts, self.failure = True, 0, None
                continue
            errand, program = worker.errands.popleft()
            warm = program in worker.warm
            worker.warm.add(program)
            errand.answered(answer, warm)

    def _watch(self) -> None:
        now = time.monotonic()
        away_s, self._watched_at = now - self._watched_at, now
        if self.failure and not self.workers and now - self._started_at > _RETRY_START_S:
            self._start()  # errands fail at once meanwhile, so none waits and `grow` starts none
        for worker in list(self.workers):
            if away_s > _STOPPED_S:  # the daemon stood still, and its workers perhaps with it
                worker.since = min(worker.since + away_s, now)
            if (worker.errands or not worker.ready) and now - worker.since > _STOPPED_S:
                worker.stopped = worker.is_stopped()
            patience_s = float("inf") if worker.ready else _START_S
            if worker.errands:
                errand, program = worker.errands[0]
                patience_s = errand.patience_s(program in worker.warm)
            if now - worker.since > patience_s:
                self._hear(worker)
                worker.stuck = now - worker.since > patience_s
            if worker.stuck or worker.stopped or worker.process.poll() is not None:
                self._end(worker)
            elif worker.forget and not worker.errands:
                try:
                    worker.hand_over()
                except OSError:
                    self._end(worker)

    def _end(self, worker: Worker) -> None:
        if worker in self.workers:
            self.workers.remove(worker)
            self._loop.unwatch(worker.channel.socket.fileno())
            worker.channel.close()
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
            loss = _loss(worker)
            log.warning("worker %d %s", worker.process.pid, loss.cause)
            if worker.ready:
                self.replaced += 1
                if len(self.workers) < self._settings.workers:  # `grow` may have been quicker
                    self._start()
            elif not loss.killed:
                self._failed_start(f"it {loss.cause}")
            for number, (errand, _) in enumerate(worker.errands):
                errand.lost(None if number else loss)
        return bool(dead)


def _loss(worker: Worker) -> Loss:
    status = worker.process.returncode
    if worker.stopped:
        return Loss("was stopped by a signal", killed=True)
    if worker.stuck:
        return Loss(f"was stuck for {time.monotonic() - worker.since:.0f} s", stuck=True)
    if status >= 0:
        return Loss(f"exited with status {status}")
    killed = -status in (signal.SIGKILL, signal.SIGTERM)
    return Loss(f"died of signal {-status} ({signal.strsignal(-status)})", killed=killed)
