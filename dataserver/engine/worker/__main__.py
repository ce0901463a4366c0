"""A worker process: `python -m dataserver.engine.worker DESCRIPTOR DAEMON [template]`."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import time
import traceback
from typing import Any, TypeAlias

from dataserver.engine import machine
from dataserver.engine.worker.cache_view import MappedBuffer
from dataserver.engine.worker.channel import Channel
from dataserver.engine.worker.messages import (
    ONE_THREAD,
    AttachBuffers,
    CallRequest,
    FinishRequest,
    FinishResult,
    Restore,
    Returned,
    TaskError,
    TaskRequest,
    TaskResult,
    WorkerBroken,
    WorkerReady,
)
from dataserver.engine.worker.pipeline import Pipeline
from dataserver.engine.worker.template import fork_workers
from dataserver.usercode import blame
from dataserver.usercode.call import load
from dataserver_client.common import shm_pickle
from dataserver_client.common.checks import byte_text
from dataserver_client.common.shm import anonymous_file, map_shared
from dataserver_client.errors import BadRecordError, DataServerError, LimitError, UsageError
from dataserver_client.usercode.refusals import Refused, refusals

_PR_SET_PDEATHSIG = 1
_ADOPTION_S = 10.0

_Answer: TypeAlias = TaskResult | FinishResult | Returned | TaskError


class WorkerMain:
    """Answers the daemon's tasks and calls, one at a time and in order."""

    def __init__(self) -> None:
        self._buffers: dict[int, MappedBuffer] = {}
        self._programs: dict[int, int] = {}
        self._pipelines: dict[int, Pipeline] = {}
        self._snapshot: int | None = None  # It is kept until it has been restored.
        self._snapshot_reader: Any = None

    def serve(self, channel: Channel) -> None:
        flag = anonymous_file("flag")
        os.ftruncate(flag, 1)
        blame.share_flag(map_shared(flag, 1))
        channel.send(WorkerReady(os.getpid()), [flag])
        os.close(flag)
        while True:
            for message, descriptors in channel.receive():
                if isinstance(message, AttachBuffers):
                    self._attach(message, descriptors)
                elif isinstance(message, Restore):
                    (self._snapshot,) = descriptors
                else:
                    channel.send(self._answer(message))

    def _attach(self, message: AttachBuffers, descriptors: list[int]) -> None:
        for number in message.forget:
            self._pipelines.pop(number, None)
            if number in self._buffers:
                os.close(self._buffers.pop(number).descriptor)
            else:
                os.close(self._programs.pop(number))
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if message.program is not None:
            self._programs[message.program] = descriptors.pop()
        for (number, size, sparse), descriptor in zip(message.buffers, descriptors, strict=True):
            try:
                content = map_shared(descriptor, size, populate=not sparse)
            except OSError as error:
                error.strerror = f"{error.strerror}, to map {byte_text(size)} of shared memory"
                raise
            self._buffers[number] = MappedBuffer(content, descriptor)

    def _answer(self, message: TaskRequest | FinishRequest | CallRequest) -> _Answer:
        answer = None
        with contextlib.suppress(Refused):
            answer = self._attempt(message)
        # A refusal is final, since the user's code may have caught it and gone on.
        if refusals or answer is None:
            return TaskError(UsageError.__name__, refusals[0])
        return answer

    def _attempt(self, message: TaskRequest | FinishRequest | CallRequest) -> _Answer:
        try:
            if self._snapshot is not None:
                self._restore(self._snapshot)
            if isinstance(message, CallRequest):
                return Returned(self._load(message.function)())
            if message.program not in self._pipelines:
                self._pipelines[message.program] = Pipeline(self._load(message.program))
            if isinstance(message, FinishRequest):
                return self._pipelines[message.program].finish(message, self._buffers)
            blame.on_records[0] = 1
            try:
                return self._pipelines[message.program].run(message, self._buffers)
            finally:
                blame.on_records[0] = 0
        except Exception as error:
            ours = isinstance(error, DataServerError)
            if (not ours or isinstance(error, BadRecordError)) and (lack := blame.shortage(error)):
                return TaskError(LimitError.__name__, f"a worker {lack}")
            if ours:
                return TaskError(type(error).__name__, str(error))
            if isinstance(error, MemoryError):
                return TaskError(LimitError.__name__, f"a worker ran out of memory: {error}")
            return TaskError(
                DataServerError.__name__, f"a worker failed:\n{traceback.format_exc()}"
            )

    def _restore(self, descriptor: int) -> None:
        from dataserver_client.usercode.snapshot_reader import SnapshotReader

        snapshot = shm_pickle.load(descriptor)
        if self._snapshot_reader is None:
            os.environ.clear()
            os.environ.update(snapshot.environment | ONE_THREAD)
            time.tzset()
            self._snapshot_reader = SnapshotReader(snapshot)
        load(snapshot.libraries.apply, "the libraries' settings")
        load(self._snapshot_reader.import_modules, "the trainer's modules")
        self._snapshot = None
        os.close(descriptor)

    def _load(self, number: int) -> Any:
        return shm_pickle.load(self._programs[number])


def _end_with(daemon: int) -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != daemon:
        raise EOFError


def _await_adoption(daemon: int) -> None:
    deadline = time.monotonic() + _ADOPTION_S
    while os.getppid() != daemon and time.monotonic() < deadline:
        try:
            os.kill(daemon, 0)
        except ProcessLookupError:
            return
        time.sleep(0.001)


def main() -> None:
    descriptor, daemon = map(int, sys.argv[1:3])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The daemon decides when its workers end.
    machine.keep_freed_memory()
    channel = Channel(socket.socket(fileno=descriptor))
    try:
        _end_with(daemon)
        if sys.argv[3:]:
            channel = fork_workers(channel)
            _await_adoption(daemon)
            _end_with(daemon)
        channel.socket.set_inheritable(False)
        WorkerMain().serve(channel)
    except (EOFError, OSError, MemoryError) as error:
        lack = blame.shortage(error)
        if lack or not isinstance(error, EOFError | ConnectionError):
            with contextlib.suppress(OSError):
                channel.send(WorkerBroken(lack or f"failed with {error!r}"))


if __name__ == "__main__":
    main()
