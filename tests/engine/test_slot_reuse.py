"""Memory gets a new batch only when nothing else can write it or is still sending it."""

import contextlib
import signal
from types import SimpleNamespace

import pytest
import zmq

from dataserver.engine.pool import ProgramHandle, WorkerPool
from dataserver.engine.settings import Settings
from dataserver.engine.worker.messages import CallRequest
from dataserver.service.connection import Frames
from support.stepping import Client, SteppedLoop

FIRST, SECOND = [0, 1, 2, 3], [4, 5, 6, 7]


@pytest.fixture
def client(uncached, photos):
    return Client(uncached, photos)


def test_an_idle_slot_keeps_its_memory(client):
    assert client.get(FIRST).memory is client.get(SECOND).memory


def test_a_worker_that_writes_a_cancelled_batch_has_the_memory_to_itself(uncached, client):
    before = client.get(SECOND)
    client.want(FIRST)
    uncached.loop.until(lambda: any(worker.items for worker in uncached.pool.workers))
    after = client.get(SECOND)
    assert after.memory is not before.memory
    assert after.columns["image"].tobytes() == before.columns["image"].tobytes()
    uncached.loop.until(lambda: not before.memory.holders)


def test_a_frame_that_is_still_on_its_way_is_not_overwritten(uncached, client):
    first, frames = client.get(FIRST), Frames()
    expected = first.memory.content[: first.size].tobytes()
    # Within a process, ZeroMQ reads a frame's memory only when the frame is received.
    with (
        zmq.Context() as context,
        context.socket(zmq.PAIR) as near,
        context.socket(zmq.PAIR) as far,
    ):
        near.linger, far.rcvtimeo = 0, 20_000
        near.bind("inproc://frames")
        far.connect("inproc://frames")
        frames.send(SimpleNamespace(router=near), first.memory, first.size)
        frames.release_sent()
        client.get(SECOND)
        assert far.recv() == expected

        def is_freed():
            frames.release_sent()
            return not first.memory.holders

        uncached.loop.until(is_freed)


def test_a_workers_rows_go_to_another_only_once_it_is_dead(monkeypatch):
    loop, losses, ticks = SteppedLoop(), [], []
    with contextlib.closing(WorkerPool(loop, Settings(workers=1))) as pool:
        (worker,) = pool.workers
        loop.ticks.append(pool.tick)
        loop.chores.append(pool.reap)
        loop.until(lambda: worker.ready)
        # As in a system call on a stalled disk, it outlasts the signal to end.
        worker.process.send_signal(signal.SIGSTOP)
        with monkeypatch.context() as patch:
            patch.setattr(worker.process, "kill", lambda: None)
            item = SimpleNamespace(timeout_s=lambda warm: 0, lost=losses.append)
            for _ in range(2):
                pool.assign(worker, item, CallRequest(1), ProgramHandle(1, 0))
            loop.until(lambda: worker not in pool.workers)
            loop.ticks.append(lambda: ticks.append(None))
            loop.until(lambda: len(ticks) > 2)
        early = list(losses)
        worker.process.kill()
        loop.until(lambda: losses)
    assert not early
    assert losses[0].stuck and losses[1:] == [None]
