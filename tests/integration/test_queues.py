"""Trainers that share one cursor, and sources that are served as they become ready."""

import dataclasses
import itertools
import json
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from dataserver_client import DatasetSpec, Loader, UnavailableError, UsageError
from dataserver_client.connection import daemon_socket
from dataserver_client.connection.server_pool import ServerPool
from dataserver_client.protocol.messages import Made
from support.daemon import Daemon
from support.data import write_datums

pytestmark = pytest.mark.slow

TRAINER = """
import json, os, sys, time
from dataserver_client import Loader
with Loader("raw", 2, server=sys.argv[1], queue=sys.argv[2], shuffle=True, color="bgr") as loader:
    len(loader)
    print(flush=True)
    sys.stdin.readline()
    for step, batch in enumerate(loader, 1):
        print(json.dumps(batch.label.tolist()), flush=True)
        if step == int(sys.argv[4]):
            os.kill(os.getpid(), 9)
        time.sleep(float(sys.argv[3]))
"""


def run_trainers(server, queue, *habits):
    """Each has a pause a step, and a step at which it dies. Returns the labels that each saw."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    trainers = [
        subprocess.Popen([sys.executable, "-c", TRAINER, server, queue, *map(str, habit)], **pipes)
        for habit in habits
    ]
    for trainer in trainers:
        trainer.stdout.readline()
    for trainer in trainers:
        print(file=trainer.stdin, flush=True)
    outputs = [trainer.communicate(timeout=60)[0] for trainer in trainers]
    return [[n for line in output.splitlines() for n in json.loads(line)] for output in outputs]


def joined(lists):
    return sorted(item for each in lists for item in each)


@pytest.mark.parametrize("transport", ["endpoint", "tcp"])
def test_three_trainers_see_each_record_once_and_the_fastest_most(daemon, transport):
    seen = run_trainers(getattr(daemon, transport), "speeds", (0.005, 0), (0.1, 0), (0.3, 0))
    assert joined(seen) == list(range(103))
    assert len(seen[0]) > len(seen[1]) + len(seen[2]) and seen[2]


def test_what_a_dead_trainer_had_not_consumed_goes_to_the_others(daemon):
    dead, survivor = run_trainers(daemon.endpoint, "death", (0.005, 3), (0.02, 0))
    assert len(dead) == 6
    assert joined([dead, survivor]) == list(range(103))


def test_a_trainer_that_stands_still_holds_up_nobody(daemon, data):
    options = {"queue": "still", "shuffle": True, "color": "bgr"}
    with daemon.loader("raw", 8, **options) as still, daemon.loader("raw", 8, **options) as busy:
        orders = []
        for _ in range(3):
            stalled = iter(still)
            batches = [next(stalled), *busy]
            assert not list(stalled)
            orders.append(tuple(np.concatenate([batch.label for batch in batches])))
            assert sorted(orders[-1]) == list(range(103))
            for images, labels in batches:
                np.testing.assert_array_equal(images, data.pixels[labels])
    assert len(set(orders)) == 3


def test_an_unfinished_epoch_waits_and_a_finished_queue_starts_afresh(daemon):
    def labels(steps=None):
        with daemon.loader("raw", 8, queue="later", color="bgr") as loader:
            numbers = range(steps or 99)
            return [n for _, batch in zip(numbers, loader, strict=False) for n in batch.label]

    assert joined([labels(3), labels()]) == list(range(103))
    assert sorted(labels()) == list(range(103))


@pytest.mark.parametrize(("queue", "least", "most"), [(None, 19, 21), ("advised", 4, 4)])
def test_a_queue_alone_ignores_the_daemons_advice(daemon, monkeypatch, queue, least, most):
    parse, request, sent = daemon_socket.parse_reply, ServerPool.request, []

    def advising(data):
        reply = parse(data)
        return dataclasses.replace(reply, prefetch=20) if isinstance(reply, Made) else reply

    monkeypatch.setattr(daemon_socket, "parse_reply", advising)
    monkeypatch.setattr(ServerPool, "request", lambda *x: (sent.append(x), request(*x)))
    with daemon.loader("raw", 1, queue=queue, color="bgr") as loader:
        assert len(list(itertools.islice(loader, 10))) == 10
    assert least <= len(sent) - 10 <= most


def test_members_must_agree(daemon):
    with (
        daemon.loader("raw", 8, queue="terms") as first,
        daemon.loader("raw", 9, queue="terms") as other,
    ):
        next(iter(first))
        with pytest.raises(UsageError, match="must agree"):
            next(iter(other))


def test_a_restart_raises(served):
    with Daemon(*served) as daemon, daemon.loader("raw", 8, queue="q") as loader:
        batches = iter(loader)
        next(batches)
        daemon.kill()
        daemon.start()
        for _ in range(2):
            with pytest.raises(UnavailableError, match="queue 'q' has lost its daemon"):
                next(batches)


@pytest.fixture(scope="module")
def two_disks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disks")
    pixels = np.arange(200, dtype=np.uint8).reshape(200, 1, 1, 1).repeat(4, axis=3)
    parts = [range(130), range(130, 200)]
    paths = [write_datums(folder / str(n), pixels[part], part) for n, part in enumerate(parts)]
    return DatasetSpec(sources=paths, mix="ready")


def test_a_ready_epoch_is_as_long_as_the_sources_together(two_disks):
    with Loader(two_disks, 16, shuffle=True) as loader:
        # These epochs take milliseconds, so a source that waits for a new worker can miss many.
        seen, deadline = set(), time.monotonic() + 30
        for epoch in itertools.count():
            if epoch >= 4 and (len(seen) >= 200 or time.monotonic() > deadline):
                break
            batches = list(loader)
            assert [len(batch.label) for batch in batches] == [16] * 12 + [8]
            for images, labels in batches:
                assert images[:, 0, 0, 0].tolist() == labels.tolist()
                assert len(set(labels < 130)) == 1
                seen.update(labels.tolist())
    assert seen == set(range(200))


def test_ready_sources_feed_a_queue(two_disks):
    seen = [[], [], []]
    start = threading.Barrier(3, timeout=60)

    def train(number):
        with Loader(two_disks, 6, queue="disks", fields=("label",), workers=1) as loader:
            len(loader)
            for _ in range(2):
                start.wait()
                seen[number].append([])
                for batch in loader:
                    seen[number][-1] += batch.label.tolist()
                    time.sleep(0.002 + 0.03 * number)
            start.wait()

    threads = [threading.Thread(target=train, args=[number]) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    for epoch in zip(*seen, strict=True):
        labels = joined(epoch)
        assert len(labels) == 200 and labels[0] < 130 <= labels[-1]
        assert len(epoch[0]) > len(epoch[2])
