"""A daemon whose workers answer at once, so that two cores can show what 128 workers ask of it.

Usage: `python -m benchmarks.stand_in serve ...`. All else in the daemon is real. One process plays
every worker. It claims that a record took as long as a photograph does, and it decodes nothing.
"""

import os
import selectors
import socket
import subprocess
import sys

import numpy as np

from dataserver.engine.worker.cache_view import MappedBuffer
from dataserver.engine.worker.channel import Channel
from dataserver.engine.worker.messages import AttachBuffers, TaskResult, WorkerReady, indices
from dataserver.engine.worker.pipeline import Pipeline
from dataserver_client.common import shm_pickle
from dataserver_client.common.shm import anonymous_file, map_shared
from dataserver_client.protocol.messages import RAGGED

_ROW_S = 0.001


class StandIns:
    def __init__(self):
        self._buffers, self._programs = {}, {}

    def attach(self, message, descriptors):
        if message.program is not None:
            self._programs[message.program] = shm_pickle.load(descriptors[-1])
            os.close(descriptors.pop())
        for (number, size, _), descriptor in zip(message.buffers, descriptors, strict=True):
            if number in self._buffers:
                os.close(descriptor)
            else:
                self._buffers[number] = MappedBuffer(map_shared(descriptor, size), descriptor)

    def answer(self, task):
        ragged = [block for block in task.blocks.values() if RAGGED in block[1]]
        if not task.slot or (task.heap_limit and not ragged) or not task.blocks:
            return self._run(task)  # The daemon has yet to learn the layout.
        rows = len(task.records) // 8
        size = end = 0
        if ragged:  # The rows get their places in the heap, but their bytes are not copied.
            content, descriptor = self._buffers[task.slot]
            sizes = indices(task.inputs[-1][2])
            size = int(sizes.sum())
            end = os.lseek(descriptor, size, os.SEEK_CUR)
            if end > task.heap_limit:
                return self._run(task)
            table = np.ndarray((task.slot_rows, 2), np.int64, content, ragged[0][2])
            table[task.rows : task.rows + rows] = np.stack([end - sizes.cumsum(), sizes], 1)
        return TaskResult(rows * _ROW_S, 0.0, {}, None, None, 0, None, [], size, end)

    def _run(self, task):
        result = Pipeline(self._programs[task.program]).run(task, self._buffers)
        return result._replace(decode_s=len(task.records) // 8 * _ROW_S)


def play_workers(control):
    """Serve each channel whose descriptor comes over `control`."""
    workers, selector, flag = StandIns(), selectors.DefaultSelector(), anonymous_file("flag")
    os.ftruncate(flag, 1)
    selector.register(control, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.data is None:
                _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
                if not descriptors:
                    return
                channel = Channel(socket.socket(fileno=descriptors[0]))
                channel.send(WorkerReady(os.getpid()), [flag])
                selector.register(channel.socket, selectors.EVENT_READ, channel)
                continue
            for message, descriptors in key.data.receive():
                if isinstance(message, AttachBuffers):
                    workers.attach(message, descriptors)
                else:
                    key.data.send(workers.answer(message))


def main():
    if sys.argv[1] == "workers":
        return play_workers(socket.socket(fileno=int(sys.argv[2])))
    from dataserver import cli
    from dataserver.engine import pool, processes

    ours, theirs = socket.socketpair()
    command = [sys.executable, "-m", __spec__.name, "workers", str(theirs.fileno())]
    process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    theirs.close()

    def spawn(connection, environment):
        socket.send_fds(ours, [b"\0"], [connection.fileno()])
        return process

    # Tasks never wait long for these workers, so the pool would not grow by itself.
    grow = pool.WorkerPool.grow
    pool.WorkerPool.grow = lambda self, _: grow(self, dict.fromkeys(self._groups.values(), 1 << 20))
    processes._spawn = spawn
    return cli.main()


if __name__ == "__main__":
    main()
