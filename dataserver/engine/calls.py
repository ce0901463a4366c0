"""Runs a function in a worker for a thread that waits, so that a user's Python never runs here."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from dataserver.engine.groups import SnapshotFile, WorkerGroup
from dataserver.engine.loop import Loop
from dataserver.engine.memory import numbers
from dataserver.engine.pool import ProgramHandle, WorkerExit, WorkerPool
from dataserver.engine.worker.messages import Call, Returned, TaskError, TaskResult
from dataserver_client.common import shm_pickle
from dataserver_client.errors import DatasetError, error_named

T = TypeVar("T")

_PATIENCE_S = 3600.0  # a Python dataset may scan a whole disk as it is built
_ATTEMPTS = 3


class Calls:
    def __init__(self, loop: Loop, pool: WorkerPool) -> None:
        self.waiting: list[_Errand] = []
        self.pool = pool
        self._loop = loop

    def run(self, function: Callable[[], T], snapshot: SnapshotFile | None) -> T:
        """For any thread but the loop's."""
        errand = _Errand(self, function)

        def submit() -> None:
            errand.group = self.pool.group_for(snapshot)
            self.waiting.append(errand)

        self._loop.post(submit)
        value: T = errand.future.result()
        return value

    def dispatch(self) -> bool:
        """False if one is waiting for another group's worker to finish."""
        for errand in list(self.waiting):
            if worker := self.pool.free_worker(errand.group):
                self.waiting.remove(errand)
                self.pool.assign(worker, errand, Call(errand.parcel.number), errand.parcel)
            elif errand.group.failure:
                self.waiting.remove(errand)
                errand.fail(errand.group.failure)
            elif errand.group in self.pool.groups_with_room():
                return False
        return True


class _Errand:
    group: WorkerGroup

    def __init__(self, calls: Calls, function: Callable[[], Any]) -> None:
        self.parcel = ProgramHandle(next(numbers), shm_pickle.dump(function))
        self.future: Future[Any] = Future()
        self._calls = calls
        self._attempts = 0

    def patience_s(self, warm: bool) -> float:
        return _PATIENCE_S

    def answered(self, answer: TaskResult | Returned | TaskError, warm: bool) -> None:
        self._calls.pool.forget(self.parcel.number)
        os.close(self.parcel.descriptor)
        self.group.release()
        if isinstance(answer, Returned):
            self.future.set_result(answer.value)
        elif isinstance(answer, TaskError):
            self.future.set_exception(error_named(*answer))

    def lost(self, loss: WorkerExit | None) -> None:
        self._attempts += loss is not None
        if loss and (loss.stuck or self._attempts >= _ATTEMPTS):
            self.fail(f"the worker that was building the dataset {loss.cause}")
        else:
            self._calls.waiting.append(self)

    def fail(self, message: str) -> None:
        self.answered(TaskError(DatasetError.__name__, message), warm=False)
