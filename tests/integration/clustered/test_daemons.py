"""Against standalone daemons, whose reads can be counted and whose budget can be small."""

import h5py
import numpy as np
import pytest

from dataserver_client import Clustered, LimitError, Loader
from support.daemon import Daemon
from support.scans import check_batch, check_epoch, make_scan, write_cxi

pytestmark = pytest.mark.slow

FIELDS = ("data", "position", "range")
FIVE = Clustered(count=5)
LARGE = make_scan(400, 96)  # many tasks for the daemon


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "large.cxi"
    return write_cxi(path, LARGE, chunks=(8, 48, 96), compression="lzf")


@pytest.fixture(scope="module")
def daemon(large, cxi, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "daemon.toml"
    config.write_text('workers = 2\nmax_batch_bytes = "10MB"\n')
    with Daemon(config, f"large={large}", f"small={cxi}", tcp=True) as daemon:
        yield daemon


def bytes_read(daemon):
    return sum(source["bytes_read"] for source in daemon.status()["sources"])


@pytest.mark.parametrize(("tcp", "resident"), [(False, False), (True, False), (False, True)])
def test_each_chunk_is_read_once_a_rank(daemon, large, tcp, resident):
    options = {"server": daemon.tcp if tcp else daemon.endpoint, "resident": resident}
    options |= {"batches": FIVE, "shuffle": True, "fields": FIELDS, "world_size": 4}
    with Loader("large", rank=2, **options) as loader, h5py.File(large) as file:
        assert loader.constants
        before = bytes_read(daemon)
        order = loader.plan.order
        planning = bytes_read(daemon) - before
        for _ in range(3):
            check_epoch(loader, LARGE)
        serving = bytes_read(daemon) - before - planning
        chunks = file["entry_1/data_1/data"].id
        sizes = [
            chunks.get_chunk_info_by_coord((first, half, 0)).size
            for first in np.unique(order // 8 * 8)
            for half in (0, 48)
        ]
    assert planning < min(sizes)
    assert sum(sizes) <= serving < sum(sizes) + min(sizes)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("device", [None, "cuda:0"])
def test_a_stripe_beyond_the_budget_comes_batch_by_batch(daemon, gpus, device, resident):
    read = (lambda array: array.get()) if device else np.asarray
    options = {"fields": FIELDS, "shuffle": True, "device": device, "resident": resident}
    with daemon.loader("large", batches=FIVE, **options) as loader:
        assert set(check_epoch(loader, LARGE, read)) == set(loader.plan.ranges)
        before = bytes_read(daemon)
        check_epoch(loader, LARGE, read)
        assert (bytes_read(daemon) == before) == resident
    assert all(copy.pinned for copy in gpus[0].copies)


def test_a_batch_beyond_the_budget_names_count(daemon):
    with (
        daemon.loader("large", batches=Clustered(count=1)) as loader,
        pytest.raises(LimitError, match="larger `count`"),
    ):
        list(loader)


def test_a_stripe_that_came_over_tcp_is_pinned_once(daemon, gpus, scan):
    options = {"server": daemon.tcp, "device": "cuda:0", "fields": FIELDS}
    with Loader("small", batches=FIVE, **options) as loader:
        check_epoch(loader, scan, lambda array: array.get())
        ((start, size),) = gpus[0].pinned.items()
        assert all(0 <= copy.address - start < size for copy in gpus[0].copies)


def test_a_daemons_restart(daemon, scan):
    options = {"batches": FIVE, "fields": FIELDS, "prefetch": 1}
    with (
        daemon.loader("small", **options) as held,
        daemon.loader("small", **options) as planned,
        daemon.loader("large", **options) as piecemeal,
    ):
        begun = [iter(held), iter(piecemeal)]
        for batches in begun:
            next(batches)
        assert planned.plan
        daemon.kill()
        assert [check_batch(x, held.plan, scan) for x in begun[0]] == held.plan.ranges[1:]
        daemon.start()
        assert len([check_batch(x, piecemeal.plan, LARGE) for x in begun[1]]) == 4
        assert check_epoch(planned, scan) == planned.plan.ranges
