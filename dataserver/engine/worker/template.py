"""A process that imports libraries once, and forks the workers that need them."""

import contextlib
import gc
import importlib
import os
import socket
import sys

from dataserver.engine.worker.channel import Channel
from dataserver.engine.worker.messages import Fork, WorkerBroken

_ALWAYS_NEEDED = (
    "cloudpickle",
    "lmdb",
    "numpy.random",
    "dataserver_client.usercode.snapshot_reader",
)


def fork_workers(channel: Channel) -> Channel:
    """Fork a worker for each request. This returns only in a new worker, with its channel."""
    while True:
        for fork, (descriptor,) in channel.receive():
            _preload(fork)
            theirs = Channel(socket.socket(fileno=descriptor))
            if _fork_orphan(theirs):
                channel.close()
                return theirs
            theirs.close()


def _preload(fork: Fork) -> None:
    sys.path[:0] = [entry for entry in fork.library_path if entry not in sys.path]
    for name in (*_ALWAYS_NEEDED, *fork.preload):
        with contextlib.suppress(Exception):  # A worker that needs it will report why.
            importlib.import_module(name)
    gc.freeze()  # Otherwise a worker's garbage collector would write to every page.


def _fork_orphan(theirs: Channel) -> bool:
    """Return True in the new process. Its parent ends at once, so that the daemon adopts it."""
    template = os.getpid()
    try:
        if child := os.fork():
            os.waitpid(child, 0)
            return False
        if not os.fork():
            return True
    except OSError as error:
        with contextlib.suppress(OSError):
            theirs.send(WorkerBroken(f"could not be forked: {error.strerror}"))
    if os.getpid() != template:
        os._exit(0)
    return False
