"""A client's trouble stays its own."""

import os
import signal

import numpy as np
import pytest

from support.daemon import digests, eventually, footprint
from support.faults import RAW, trainer
from support.simulated_device import SimulatedDevice

PAUSING = """
with Loader("raw", server=sys.argv[1], **RAW) as loader:
    held = []
    for _ in range(2):
        for batch in loader:
            held.append(batch)
            if len(held) == 2:
                input("paused\\n")
print(*map(digest, held))
"""


def is_empty(daemon):
    status = daemon.status()
    return not status["clients"] and not status["memory"].get("slots")


@pytest.mark.parametrize("transport", ["endpoint", "tcp"])
def test_stopped_slow_and_killed_clients_hold_up_nobody(faulty, unbroken, transport):
    server = getattr(faulty, transport)
    digests(faulty.loader("raw", server=server, **RAW))  # ZeroMQ's first frame starts threads
    eventually(lambda: is_empty(faulty))
    before, shared = footprint(faulty.process.pid), set(os.listdir("/dev/shm"))
    with trainer(PAUSING, server) as stopped, trainer(PAUSING, server) as killed:
        assert stopped.stdout.readline() == killed.stdout.readline() == "paused\n"
        stopped.send_signal(signal.SIGSTOP)
        assert digests(faulty.loader("raw", **RAW), 2) == unbroken.raw
        killed.kill()
        eventually(lambda: len(faulty.status()["clients"]) == 1)
        stopped.send_signal(signal.SIGCONT)
        assert stopped.communicate("\n", 60)[0].split() == unbroken.raw
    eventually(lambda: is_empty(faulty))
    # A second worker may have been started meanwhile.
    eventually(lambda: footprint(faulty.process.pid)["descriptors"] <= before["descriptors"] + 2)
    assert not [name for name in set(os.listdir("/dev/shm")) - shared if "dataserver" in name]


@pytest.mark.parametrize("transport", ["endpoint", "tcp"])
def test_a_forked_child_keeps_its_batch_and_can_read_on(faulty, unbroken, transport):
    script = """
    loader = Loader("raw", server=sys.argv[1], **RAW)
    batches = iter(loader)
    first = next(batches)
    done, tell = os.pipe()
    if not os.fork():
        os.read(done, 1)
        print(*map(digest, [first, *batches, *loader]))
        sys.exit()
    seen = [digest(first)]
    del first
    print(*seen, *map(digest, batches), *map(digest, loader))
    os.write(tell, b".")
    assert os.wait()[1] == 0
    """
    with trainer(script, getattr(faulty, transport)) as process:
        lines = process.communicate(timeout=60)[0].splitlines()
    assert [line.split() for line in lines] == [unbroken.raw] * 2
    assert process.returncode == 0


def test_a_child_does_not_keep_its_dead_parent_connected(faulty):
    script = """
    loader = Loader("raw", server=sys.argv[1], prefetch=64, **RAW)
    next(iter(loader))
    if not os.fork():
        print()
    time.sleep(60)
    """
    with trainer(script, faulty.endpoint) as process:
        process.stdout.readline()
        process.kill()  # with batches still being made
        eventually(lambda: is_empty(faulty))


@pytest.mark.parametrize("server", ["endpoint", "tcp", "absent"])
def test_ctrl_c_ends_a_waiting_trainer(faulty, unbroken, server):
    script = """
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    loader = Loader("raw", server=sys.argv[1], timeout=60, **RAW)
    print()
    list(loader)
    """
    endpoint = getattr(faulty, server, f"ipc://{faulty.folder}/absent")
    with faulty.fault("stall-raw"), trainer(script, endpoint) as process:
        process.stdout.readline()
        eventually(lambda: server == "absent" or faulty.status()["clients"])
        process.send_signal(signal.SIGINT)
        assert process.wait(2) == -signal.SIGINT
    eventually(lambda: is_empty(faulty))


def test_a_queue_on_a_device_gives_each_record_once(faulty, stock, monkeypatch):
    gpu = SimulatedDevice(copy_lag_s=0.002, caller_lag_s=0.002)
    monkeypatch.setattr("dataserver_client.device.open_device", lambda name, output: gpu)
    options = {"queue": "gpu", "device": "cuda", **RAW}
    try:
        with faulty.loader("raw", **options) as slow, faulty.loader("raw", **options) as quick:
            for _ in range(3):
                stalled = iter(slow)
                batches = [next(stalled), next(stalled), *quick, *stalled]
                labels = np.concatenate([batch.label.get() for batch in batches])
                assert sorted(labels) == list(range(96))
                images = np.concatenate([batch.image.get() for batch in batches])
                np.testing.assert_array_equal(images, stock.pixels[labels])
    finally:
        gpu.shut_down()
