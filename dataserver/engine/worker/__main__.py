"""A worker process: `python -m dataserver.engine.worker DESCRIPTOR PARENT`."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import traceback
from typing import Any

from dataserver.engine import machine
from dataserver.engine.worker.channel import Channel
from dataserver.engine.worker.pipeline import Pipeline
from dataserver.engine.worker.shelving import Mapped
from dataserver.engine.worker.work import Call, Done, Handover, Raised, Ready, Returned, Work
from dataserver_client import parcels
from dataserver_client.errors import DataServerError, LimitError
from dataserver_client.memory import map_shared

_PR_SET_PDEATHSIG = 1


class Worker:
    def __init__(self) -> None:
        self._memories: dict[int, Mapped] = {}
        self._parcels: dict[int, int] = {}
        self._pipelines: dict[int, Pipeline] = {}

    def serve(self, channel: Channel) -> None:
        channel.send(Ready())
        while True:
            for message, descriptors in channel.receive():
                if isinstance(message, Handover):
                    self._take_over(message, descriptors)
                else:
                    channel.send(self._answer(message))

    def _take_over(self, handover: Handover, descriptors: list[int]) -> None:
        for number in handover.forget:
            self._pipelines.pop(number, None)
            held = self._memories.pop(number, Mapped(None, None)).descriptor
            for descriptor in (held, self._parcels.pop(number, None)):
                if descriptor is not None:
                    os.close(descriptor)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if handover.program is not None:
            self._parcels[handover.program] = descriptors.pop()
        for (number, size, sparse), descriptor in zip(handover.memories, descriptors, strict=True):
            content = map_shared(descriptor, size, populate=not sparse)
            self._memories[number] = Mapped(content, descriptor if sparse else None)
            if not sparse:
                os.close(descriptor)

    def _answer(self, message: Work | Call) -> Done | Returned | Raised:
        try:
            if isinstance(message, Call):
                return Returned(self._unwrap(message.function)())
            if message.program not in self._pipelines:
                self._pipelines[message.program] = Pipeline(self._unwrap(message.program))
            return self._pipelines[message.program].run(message, self._memories)
        except DataServerError as error:
            return Raised(type(error).__name__, str(error))
        except MemoryError as error:
            return Raised(LimitError.__name__, f"a worker ran out of memory: {error}")
        except Exception:
            return Raised(DataServerError.__name__, f"a worker failed:\n{traceback.format_exc()}")

    def _unwrap(self, number: int) -> Any:
        return parcels.unwrap(self._parcels[number])


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the daemon decides when its workers end
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    machine.keep_freed_memory()
    if os.getppid() != parent:
        return
    os.set_inheritable(descriptor, False)
    with contextlib.suppress(EOFError, ConnectionError):
        Worker().serve(Channel(socket.socket(fileno=descriptor)))


if __name__ == "__main__":
    main()
