"""Runs a function in a worker for a thread that waits, so that a user's Python never runs here."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from dataserver.engine.loop import Loop
from dataserver.engine.memory import numbers
from dataserver.engine.pool import Loss, Parcel, Pool
from dataserver.engine.worker.work import Call, Done, Raised, Returned
from dataserver_client import parcels
from dataserver_client.errors import DatasetError, error_named

T = TypeVar("T")

_PATIENCE_S = 3600.0  # a Python dataset may scan a whole disk as it is built
_ATTEMPTS = 3


class Calls:
    def __init__(self, loop: Loop, pool: Pool) -> None:
        self.waiting: list[_Errand] = []
        self.pool = pool
        self._loop = loop

    def run(self, function: Callable[[], T]) -> T:
        """For any thread but the loop's."""
        errand = _Errand(self, function)
        self._loop.post(lambda: self.waiting.append(errand))
        value: T = errand.future.result()
        return value

    def dispatch(self) -> None:
        while self.waiting and (worker := self.pool.free_worker()):
            errand = self.waiting.pop(0)
            self.pool.assign(worker, errand, Call(errand.parcel.number), errand.parcel)
        while self.waiting and self.pool.failure:
            self.waiting.pop(0).fail(self.pool.failure)


class _Errand:
    def __init__(self, calls: Calls, function: Callable[[], Any]) -> None:
        self.parcel = Parcel(next(numbers), parcels.wrap(function))
        self.future: Future[Any] = Future()
        self._calls = calls
        self._attempts = 0

    def patience_s(self, warm: bool) -> float:
        return _PATIENCE_S

    def answered(self, answer: Done | Returned | Raised, warm: bool) -> None:
        self._calls.pool.forget(self.parcel.number)
        os.close(self.parcel.descriptor)
        if isinstance(answer, Returned):
            self.future.set_result(answer.value)
        elif isinstance(answer, Raised):
            self.future.set_exception(error_named(*answer))

    def lost(self, loss: Loss | None) -> None:
        self._attempts += loss is not None
        if loss and (loss.stuck or self._attempts >= _ATTEMPTS):
            self.fail(f"the worker that was building the dataset {loss.cause}")
        else:
            self._calls.waiting.append(self)

    def fail(self, message: str) -> None:
        self.answered(Raised(DatasetError.__name__, message), warm=False)
