"""One context a database, and nothing that grows."""

import gc
import os
import threading

import pytest

from dataserver_client import transforms as T
from support.daemon import Daemon, digests, eventually, footprint

pytestmark = pytest.mark.slow


def test_eight_clients_under_two_names_share_one_context_and_one_reader(data, tmp_path):
    (tmp_path / "alias").symlink_to(data.raw)
    with Daemon(f"one={data.raw}", f"two={tmp_path / 'alias'}") as daemon:
        pid, results = daemon.process.pid, []
        digests(daemon.loader("one", 8))
        alone = footprint(pid)["threads"]
        loaders = [daemon.loader(("one", "two")[n % 2], 8, shuffle=True, seed=n) for n in range(8)]

        def read(loader):
            results.append(sorted(label for batch in loader for label in batch.label))

        threads = [threading.Thread(target=read, args=[loader]) for loader in loaders]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(60)
        assert results == [list(range(103))] * 8
        status = daemon.status()
        assert len(status["clients"]) == 8
        assert [source["reader_threads"] for source in status["sources"]] == [1]
        opened = [os.path.realpath(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd")]
        assert opened.count(str(data.raw / "data.mdb")) == 1
        eventually(lambda: footprint(pid)["threads"] <= alone)


def whole_epochs(daemon, loader, count):
    for _ in range(count // 5):
        assert sum(len(batch.label) for batch in loader) == 103


def abandoned_iterators(daemon, loader, count):
    for _ in range(count):
        assert len(next(iter(loader)).label) == 16


def abandoned_loaders(daemon, loader, count):
    for _ in range(count // 10):
        server = daemon.tcp if _ % 2 else daemon.endpoint
        assert len(next(iter(daemon.loader("raw", 16, color="bgr", server=server))).label) == 16


@pytest.mark.parametrize("use", [whole_epochs, abandoned_iterators, abandoned_loaders])
def test_nothing_grows(served, use):
    options = {"shuffle": True, "transforms": T.RandomCrop(32), "color": "bgr"}
    with (
        Daemon(*served, "--workers=1", tcp=True) as daemon,
        daemon.loader("raw", 16, **options) as loader,
    ):
        processes = [os.getpid(), daemon.process.pid, *daemon.workers()]
        use(daemon, loader, 200)
        gc.collect()
        before = [footprint(pid) for pid in processes]
        use(daemon, loader, 1000)
        slack = {"threads": 0, "descriptors": 2, "mappings": 2, "bytes": 2 << 20}

        def flat():
            return all(
                footprint(pid)[name] <= was[name] + slack[name]
                for pid, was in zip(processes, before, strict=True)
                for name in slack
            )

        eventually(flat)


@pytest.mark.parametrize("transport", ["endpoint", "tcp"])
def test_a_clients_memory_comes_back(daemon, transport):
    with daemon.loader("large", 16, server=getattr(daemon, transport)) as loader:
        next(iter(loader))
        assert daemon.status()["memory"]["slots"] >= 16 * 320 * 240 * 3
    eventually(lambda: not daemon.status()["memory"]["slots"])
    for worker in daemon.workers():
        eventually(lambda: "dataserver-slots" not in open(f"/proc/{worker}/maps").read())  # noqa: B023, SIM115
