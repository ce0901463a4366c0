"""Daemons and clients on hosts of their own, with links that go silent."""

import contextlib
import itertools
import subprocess
import sys
import threading
import time

import pytest

from dataserver_client import Loader, UnavailableError
from support.daemon import COMMAND, Daemon, digest, eventually
from support.deployed import RECIPE
from support.network import Network, needs_isolation

pytestmark = needs_isolation


@pytest.fixture
def network():
    with Network() as network:
        yield network


@pytest.fixture
def start(network, served):
    """Starts a daemon on a new host. Its local socket still answers when its link is cut."""

    def start():
        host = network.host()
        listen = f"--listen=tcp://{host.address}:5555"
        command = [*host.prefix, *COMMAND]
        daemon = Daemon(served, "--workers=1", "--insecure", listen, command=command)
        daemon.host, daemon.tcp = host, f"tcp://{host.address}:5555"
        return stack.enter_context(daemon)

    with contextlib.ExitStack() as stack:
        yield start


def take(batches, count=None):
    return [digest(batch) for batch in itertools.islice(batches, count)]


def first_epoch_for_ever(loader):
    while True:
        loader.set_epoch(0)
        yield from loader


def made(daemon):
    return daemon.status()["totals"].get("batches", 0)


def test_two_daemons_give_the_bytes_of_one_through_a_cut_and_its_repair(start, expected):
    first, second = start(), start()
    with Loader("photos", server=[first.tcp, second.tcp], **RECIPE) as loader:
        endless, seen = first_epoch_for_ever(loader), []

        def feeds(daemon, beyond=0):
            """Takes a batch. True in mid-epoch, once the daemon has made enough."""
            seen.extend(take(endless, 1))
            return made(daemon) > beyond and len(seen) % len(expected) == 10

        eventually(lambda: feeds(first) and made(second))
        first.host.cut()
        seen += take(endless, len(expected))
        before = made(first)
        first.host.restore()
        eventually(lambda: feeds(first, before + 8), 60)
        second.host.cut()  # so only the daemon that came back can finish
        seen += take(endless, len(expected))
    assert seen == list(itertools.islice(itertools.cycle(expected), len(seen)))


def test_a_loader_waits_through_a_cut_and_says_so(start, expected, caplog):
    daemon = start()
    with Loader("photos", server=daemon.tcp, **RECIPE) as loader:
        batches = iter(loader)
        held = next(batches)
        seen = take(batches, 9)
        daemon.host.cut()
        repair = threading.Timer(8, daemon.host.restore)  # after the client gives up its connection
        repair.start()
        seen += take(batches)
        repair.join()
        assert [digest(held), *seen] == expected
    assert f"lost {daemon.tcp}" in caplog.text
    assert f"reconnected to {daemon.tcp}" in caplog.text


def test_a_loader_raises_past_its_timeout_and_can_resume(start, expected):
    daemon, seen = start(), []
    with Loader("photos", server=daemon.tcp, timeout=3, **RECIPE) as loader:
        batches = iter(loader)
        seen += take(batches, 10)
        daemon.host.cut()
        began = time.monotonic()
        with pytest.raises(UnavailableError, match=f"{daemon.tcp} has not answered for 3 s"):
            for batch in batches:
                seen.append(digest(batch))
        assert 2.5 < time.monotonic() - began < 15
        state = loader.state_dict()
    daemon.host.restore()
    with Loader("photos", server=daemon.tcp, timeout=30, **RECIPE) as loader:
        loader.load_state_dict(state)
        assert seen + take(loader) == expected


_TRAINER = """
import sys
from dataserver_client import Loader, transforms as T

loader = Loader("photos", 4, server=sys.argv[1], transforms=[T.RandomResizedCrop(224)])
while True:
    for batch in loader:
        if sys.argv[2] == "idle":
            input()
"""


@pytest.mark.timeout(300)
def test_the_memory_of_vanished_clients_comes_back(network, start):
    """The kernel finds an idle client gone by keep-alives, and a busy one by retransmissions."""
    daemons, host = {"idle": start(), "busy": start()}, network.host()

    def clients():
        return [client for daemon in daemons.values() for client in daemon.status()["clients"]]

    def slots():
        return [daemon.status()["memory"].get("slots", 0) for daemon in daemons.values()]

    trainers = [
        subprocess.Popen(
            [*host.prefix, sys.executable, "-c", _TRAINER, daemon.tcp, kind], stdin=subprocess.PIPE
        )
        for kind, daemon in daemons.items()
    ]
    try:
        eventually(lambda: made(daemons["idle"]) > 1, 60)
        # After this many more, the idle client has long had all that it asked for.
        enough = made(daemons["busy"]) + 60
        eventually(lambda: made(daemons["busy"]) > enough, 60)
        assert all(slots())
        host.cut()
    finally:
        for trainer in trainers:
            trainer.kill()
            trainer.communicate(timeout=20)
    assert len(clients()) == 2, "the cut let a goodbye through"
    eventually(lambda: time.sleep(1) or not clients(), 150)
    eventually(lambda: not any(slots()))
