"""Stripes on simulated devices, and on a real GPU if there is one."""

import os
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from dataserver_client import Clustered, DeviceError, Loader
from dataserver_client import transforms as T
from dataserver_client.device import open_device
from support.arrays import assert_same
from support.scans import check_epoch, make_scan

BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "stripes.py"
FIVE = Clustered(count=5)
FIELDS = ("data", "position", "range")


def read(array):
    return array.get()


@pytest.mark.parametrize("resident", [False, True])
def test_a_batch_is_one_copy_from_one_pinned_block(cxi, scan, gpus, resident):
    gpu, options = gpus[0], {"fields": FIELDS, "shuffle": True, "resident": resident}
    with Loader(cxi, batches=FIVE, device="cuda:0", **options) as loader:
        visits = [rows for _ in range(3) for rows in check_epoch(loader, scan, read)]
        kept = next(iter(loader))
    assert_same(read(kept.data), scan["data"][loader.plan.order[kept.range]])
    (block,) = gpu.pin_calls
    frames = [copy for copy in gpu.copies if copy.size == scan["data"][:24].nbytes]
    expected = [block + rows.start * scan["data"][0].nbytes for rows in visits]
    assert [copy.address for copy in frames[:15]] == expected[: 5 if resident else 15]
    assert all(copy.pinned for copy in gpu.copies)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("records", [1, 5, 120])
def test_ranks_may_be_threads_with_a_device_each(gpus, records, resident):
    scan = make_scan(records)
    gpus[1].can_pin = False

    def train(rank):
        options = {"rank": rank, "world_size": 2, "device": f"cuda:{rank}", "resident": resident}
        with Loader(scan, batches=FIVE, fields=FIELDS, **options) as loader:
            for _ in range(2):
                assert check_epoch(loader, scan, read) == loader.plan.ranges
            return loader.plan.order

    with ThreadPoolExecutor(2) as pool:
        assert sorted(np.concatenate(list(pool.map(train, (0, 1))))) == list(range(records))
    assert all(copy.pinned for gpu in gpus for copy in gpu.copies)


@pytest.mark.parametrize("resident", [False, True])
def test_a_closing_normalize_equals_the_hosts(scan, gpus, resident):
    data = {**scan, "data": scan["data"].astype(np.uint8)}
    options = {"batches": FIVE, "kinds": {"data": "image"}, "transforms": [T.Normalize(0.5, 0.2)]}
    with (
        Loader(data, **options) as host,
        Loader(data, device="cuda:0", resident=resident, **options) as loader,
    ):
        for batch, expected in zip(loader, host, strict=True):
            assert_same(read(batch.data), expected.data)


def test_a_stripe_beyond_the_devices_memory(scan, gpus):
    gpus[0].capacity = scan["data"].nbytes // 2
    options = {"batches": FIVE, "fields": FIELDS, "device": "cuda:0"}
    with (
        Loader(scan, resident=True, **options) as loader,
        pytest.raises(DeviceError, match=r"resident=True cannot keep 'data'.*no room"),
    ):
        list(loader)
    with Loader(scan, **options) as loader:
        assert len(check_epoch(loader, scan, read)) == 5


@pytest.mark.parametrize("device", [[], ["--device", "cuda:0"]])
def test_the_benchmark_runs(gpus, device, capsys):
    arguments = ["--frames=40", "--side=16", "--count=3", "--rounds=1", *device]
    assert runpy.run_path(BENCHMARK)["main"](arguments) == 0
    assert "contiguous blocks" in capsys.readouterr().out


@pytest.mark.parametrize("resident", [False, True])
def test_on_a_real_gpu(cxi, scan, resident):
    try:
        open_device("cuda", "cupy")
    except DeviceError as error:
        (pytest.fail if os.environ.get("DATASERVER_TEST_GPU") else pytest.skip)(str(error))
    options = {"fields": FIELDS, "shuffle": True, "device": "cuda", "resident": resident}
    with Loader(cxi, batches=FIVE, **options) as loader:
        for _ in range(20):
            assert set(check_epoch(loader, scan, read)) == set(loader.plan.ranges)


def test_a_python_samples_lists_of_numbers_reach_the_device(gpus):
    samples = [{"position": float(n), "box": [n, 2]} for n in range(4)]
    with Loader(samples, batches=Clustered(), device="cuda:0") as loader:
        (batch,) = loader
        assert read(batch["box"]).tolist() == [[n, 2] for n in range(4)]
