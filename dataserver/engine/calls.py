"""Runs a function in a worker for a waiting thread, so that a user's Python never runs here."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from dataserver.engine.loop import Loop
from dataserver.engine.memory import numbers
from dataserver.engine.pool import ProgramHandle, WorkerExit, WorkerGroup, WorkerPool
from dataserver.engine.processes import SnapshotFile
from dataserver.engine.worker.messages import CallRequest, Returned, TaskError, TaskResult
from dataserver_client.common import shm_pickle
from dataserver_client.errors import DatasetError, error_named

T = TypeVar("T")

_TIMEOUT_S = 3600.0  # A Python dataset may scan a whole disk as it is built.
_ATTEMPTS = 3


class Calls:
    """The calls that wait for a worker. They have priority over all tasks."""

    def __init__(self, loop: Loop, pool: WorkerPool) -> None:
        self.waiting: list[_PendingCall] = []
        self.pool = pool
        self._loop = loop

    def run(self, function: Callable[[], T], snapshot: SnapshotFile | None) -> T:
        """Any thread but the event loop's may call this."""
        call = _PendingCall(self, function)

        def submit() -> None:
            call.group = self.pool.group_for(snapshot)
            self.waiting.append(call)

        self._loop.post(submit)
        value: T = call.future.result()
        return value

    def dispatch(self) -> bool:
        """Start the waiting calls. Return False if one waits for another group's worker."""
        for call in list(self.waiting):
            if worker := self.pool.free_worker(call.group):
                self.waiting.remove(call)
                self.pool.assign(worker, call, CallRequest(call.program.number), call.program)
            elif call.group.failure:
                self.waiting.remove(call)
                call.fail(call.group.failure)
            elif call.group.idle:
                return False
        return True


class _PendingCall:
    group: WorkerGroup

    def __init__(self, calls: Calls, function: Callable[[], Any]) -> None:
        self.program = ProgramHandle(next(numbers), shm_pickle.dump(function))
        self.future: Future[Any] = Future()
        self._calls = calls
        self._attempts = 0

    def timeout_s(self, warm: bool) -> float:
        return _TIMEOUT_S

    def answered(self, answer: TaskResult | Returned | TaskError, warm: bool) -> None:
        self._calls.pool.forget(self.program.number)
        os.close(self.program.descriptor)
        self.group.release()
        if isinstance(answer, Returned):
            self.future.set_result(answer.value)
        elif isinstance(answer, TaskError):
            self.future.set_exception(error_named(*answer))

    def lost(self, cause: WorkerExit | None) -> None:
        self._attempts += cause is not None
        if cause and (cause.stuck or self._attempts >= _ATTEMPTS):
            self.fail(f"the worker that was building the dataset {cause.text}")
        else:
            self._calls.waiting.append(self)

    def fail(self, message: str) -> None:
        self.answered(TaskError(DatasetError.__name__, message), warm=False)
