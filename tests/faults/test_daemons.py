"""Daemons that die, stand still and come back: standalone, embedded, and several at once."""

import os
import shutil
import signal
import tempfile
import threading

import pytest

from dataserver_client import DataChangedError, UnavailableError
from support.daemon import Daemon, digest, digests, eventually, is_running
from support.data import write_datums
from support.faults import RAW, children, disturbed, trainer


@pytest.fixture(scope="module")
def mortal(stock):
    with Daemon(*stock.served, "--workers=1", tcp=True) as daemon:
        yield daemon


@pytest.mark.parametrize("transport", ["endpoint", "tcp"])
def test_a_restart_is_waited_for_and_changes_no_byte(mortal, unbroken, transport, caplog):
    workers, restart = mortal.workers(), threading.Timer(0.3, mortal.start)
    loader = mortal.loader("raw", server=getattr(mortal, transport), **RAW)
    assert disturbed(loader, {3: lambda: (mortal.kill(), restart.start())}) == unbroken.raw
    restart.join(60)
    assert "waiting for it" in caplog.text and "reconnected" in caplog.text
    assert not any(map(is_running, workers))


def test_past_the_timeout_it_raises_and_the_pass_can_still_go_on(mortal, unbroken):
    with mortal.loader("raw", timeout=1, **RAW) as loader:
        batches = iter(loader)
        held = [next(batches)]
        mortal.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(UnavailableError, match=r"not answered for 1 s.*longer `timeout`"):
                for batch in batches:
                    held.append(batch)
        finally:
            mortal.process.send_signal(signal.SIGCONT)
        assert [*map(digest, [*held, *batches, *loader])] == unbroken.raw


def made_by(daemon):
    return daemon.status()["totals"].get("batches", 0)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_one_of_two_daemons_may_go_and_come_back(faulty, mortal, unbroken, number):
    def run():
        loader.set_epoch(0)
        assert [digest(batch) for _ in range(2) for batch in loader] == unbroken.raw

    def both_work():
        before = [made_by(daemon) for daemon in (mortal, faulty)]
        run()
        return made_by(mortal) > before[0] and made_by(faulty) > before[1]

    with mortal.loader("raw", server=[mortal.endpoint, faulty.tcp], **RAW) as loader:
        eventually(both_work)
        mortal.process.send_signal(number)
        try:
            run()
        finally:
            mortal.process.send_signal(signal.SIGCONT)
            if number == signal.SIGKILL:
                mortal.kill()
                mortal.start()
        eventually(both_work)


def test_the_least_busy_daemon_gets_the_want(faulty, mortal, unbroken):
    with mortal.loader("raw", server=[faulty.endpoint, mortal.endpoint], **RAW) as loader:
        eventually(lambda: list(loader) and all(x.status()["clients"] for x in (faulty, mortal)))
        list(loader)
        before = [made_by(daemon) for daemon in (mortal, faulty)]
        for _ in range(4):
            list(loader)
    assert made_by(mortal) - before[0] >= 8 <= made_by(faulty) - before[1]


def test_daemons_must_hold_the_same_data(stock, faulty, tmp_path):
    other = write_datums(tmp_path / "other", 255 - stock.pixels, range(96))
    with Daemon(f"raw={other}") as odd, pytest.raises(DataChangedError, match="other data"):
        digests(odd.loader("raw", server=[faulty.endpoint, odd.endpoint], **RAW), 500)


EMBEDDED = """
with Loader(sys.argv[1], workers=1, **RAW) as loader:
    held = []
    for _ in range(2):
        for batch in loader:
            held.append(batch)
            if len(held) == 3:
                input("paused\\n")
    print(*map(digest, held))
    input()
"""


@pytest.fixture
def sockets():
    yield (folder := tempfile.mkdtemp(prefix="ds-"))
    shutil.rmtree(folder)


def family(pid):
    (daemon,) = children(pid)
    return [daemon, *children(daemon)]


def test_an_embedded_daemon_is_started_again_and_leaves_nothing(stock, unbroken, sockets):
    with trainer(EMBEDDED, stock.raw, DATASERVER_RUNTIME_DIR=sockets) as process:
        process.stdout.readline()
        first = family(process.pid)
        os.kill(first[0], signal.SIGKILL)
        print(file=process.stdin, flush=True)
        assert process.stdout.readline().split() == unbroken.raw
        second = family(process.pid)
        os.kill(second[0], signal.SIGKILL)  # and this time nobody needs another
        eventually(lambda: not any(map(is_running, first + second)))
        process.communicate("\n", 20)
    assert not os.listdir(sockets)


def test_an_embedded_daemon_ends_with_a_killed_trainer_and_sweeps_up(stock, sockets):
    for suffix in ("", ".slots", ".lock"):
        open(f"{sockets}/job-killed.sock{suffix}", "w").close()
    with trainer(EMBEDDED, stock.raw, DATASERVER_RUNTIME_DIR=sockets) as process:
        process.stdout.readline()
        processes = family(process.pid)
        process.kill()
        eventually(lambda: not any(map(is_running, processes)))
    assert not os.listdir(sockets)


def test_a_new_loader_outlives_an_embedded_daemon_that_is_ending(stock, unbroken, sockets):
    script = """
    import signal, threading
    from support.faults import children
    for _ in range(3):
        with Loader(sys.argv[1], workers=1, **RAW) as loader:
            print(digest(next(iter(loader))))
        # It is told to end, but acts on that only once the next loader has connected.
        daemon = max(children(os.getpid()))
        os.kill(daemon, signal.SIGSTOP)
        os.kill(daemon, signal.SIGTERM)
        threading.Timer(0.1, os.kill, [daemon, signal.SIGCONT]).start()
    """
    with trainer(script, stock.raw, DATASERVER_RUNTIME_DIR=sockets) as process:
        assert process.communicate(timeout=60)[0].split() == unbroken.raw[:1] * 3
    eventually(lambda: not os.listdir(sockets))
