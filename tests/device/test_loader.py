"""Through Loader and a real daemon: a device changes where batches are, and nothing else."""

import runpy
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from dataserver_client import Loader
from dataserver_client import transforms as T
from dataserver_client.errors import BadRecordError, DeviceError
from support.data import datum, write_datums, write_values
from support.routes import needs_compiler

IMAGES = np.random.default_rng(0).integers(0, 256, (50, 3, 48, 48), np.uint8)
BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "device.py"


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = write_datums(tmp_path_factory.mktemp("device") / "lmdb", IMAGES, range(50))
    with Loader(path, workers=1) as keeps_the_daemon:
        len(keeps_the_daemon)
        yield path


@pytest.fixture
def on_gpu(gpu, monkeypatch):
    """The Loader's arguments for `gpu`, with both its streams late."""
    gpu.copy_lag_s = gpu.caller_lag_s = 0.002
    monkeypatch.setattr("dataserver_client.device.open_device", lambda name, output: gpu)
    return {"device": "cuda", "output": "cupy" if gpu.name.startswith("sim") else gpu.output}


def assert_equal(batches, expected, read):
    for batch, host in zip(batches, expected, strict=True):
        assert batch._fields == host._fields
        for actual, column in zip(batch, host, strict=True):
            if isinstance(column, list):
                assert actual == column
            else:
                np.testing.assert_array_equal(read(actual), column, strict=True)


@pytest.mark.parametrize(("layout", "dtype"), [("NCHW", "float32"), ("NHWC", "float16")])
def test_epochs_equal_the_hosts(database, on_gpu, read, layout, dtype):
    settings = {
        "shuffle": True,
        "layout": layout,
        "fields": ("image", "label", "record", "key"),
        "transforms": [T.RandomCrop(40), T.Normalize((0.4, 0.5, 0.6), 0.2, dtype=dtype)],
    }
    with Loader(database, 8, **settings) as host, Loader(database, 8, **settings, **on_gpu) as ours:
        assert_equal([*ours, *ours], [*host, *host], read)
        assert ours.stats()["stages"]["copy"]["busy_s"] > 0


def test_states_and_epochs_describe_what_was_taken(database, on_gpu, read):
    def visit(loader):
        batches = [next(iter(loader))]
        saved = loader.state_dict()
        loader.set_epoch(7)
        batches += loader
        loader.load_state_dict(saved)
        return [*batches, *loader]

    with (
        Loader(database, 8, shuffle=True) as host,
        Loader(database, 8, shuffle=True, **on_gpu) as x,
    ):
        assert_equal(visit(x), visit(host), read)


def test_a_bad_record_is_raised_in_its_turn(database, tmp_path, on_gpu, read):
    values = [datum(image, label) for label, image in enumerate(IMAGES[:24])]
    values[10] = values[10][:100]
    with Loader(write_values(tmp_path / "lmdb", values), 8, **on_gpu) as loader:
        batches = iter(loader)
        np.testing.assert_array_equal(read(next(batches).image), IMAGES[:8])
        with pytest.raises(BadRecordError, match="record 10"):
            next(batches)
        np.testing.assert_array_equal(read(next(batches).image), IMAGES[16:24])


def test_bytes_cross_from_pinned_slots_and_a_dropped_loader_ends(database, simulated, monkeypatch):
    monkeypatch.setattr("dataserver_client.device.open_device", lambda name, output: simulated)
    loader = Loader(database, 10, transforms=[T.Normalize()], device="cuda")
    assert sum(1 for _ in range(10) for _ in loader) == simulated.kernels == 50
    assert all(copy.pinned for copy in simulated.copies)
    assert max(copy.size for copy in simulated.copies) == IMAGES[:10].nbytes
    assert 1 < len(simulated.pin_calls) <= 8
    del loader
    assert "dataserver-copy" not in [thread.name for thread in threading.enumerate()]


def test_no_gpu_is_an_error(database, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match="needs CuPy"), Loader(database, device="cuda") as loader:
        next(iter(loader))
    assert runpy.run_path(BENCHMARK)["main"]([]) == 1
    assert "needs CuPy" in capsys.readouterr().err


def test_the_benchmark_runs(database, on_gpu, capsys):
    arguments = f"--batch-size 2 --steps 10 --rounds 1 --step-ms 1 --output {on_gpu['output']}"
    assert runpy.run_path(BENCHMARK)["main"](arguments.split()) == 0
    assert "of a bare pinned copy" in capsys.readouterr().out


@needs_compiler
@pytest.mark.parametrize(
    "settings",
    [
        {"transforms": [T.Normalize(), T.CutMix(num_classes=100), T.MixUp()]},
        {"transforms": [T.ScaleJitter((40, 40)), T.Normalize()], "ragged": "pad", "pad_value": 7},
    ],
)
def test_batches_are_mixed_and_padded_as_on_the_host(database, on_gpu, read, settings):
    with Loader(database, 8, **settings) as host, Loader(database, 8, **settings, **on_gpu) as ours:
        assert_equal(list(ours), list(host), read)


def test_padding_is_marked_on_the_device(database, on_gpu, read):
    settings = {"rank": 3, "world_size": 4, "last": "pad", "fields": ("image", "padding")}
    with Loader(database, 8, **settings, **on_gpu) as loader:
        marks = np.concatenate([read(batch.padding) for batch in loader])
    np.testing.assert_array_equal(marks, np.arange(13) == 12, strict=True)


def test_a_steady_batch_runs_few_of_the_clients_files(database, simulated, monkeypatch):
    monkeypatch.setattr("dataserver_client.device.open_device", lambda name, output: simulated)
    monkeypatch.setattr("dataserver_client.protocol.client.PING_EVERY_S", 60)
    files, is_steady = set(), []

    def note_file(frame, event, _):
        if is_steady and event == "call" and "dataserver_client" in frame.f_code.co_filename:
            files.add(frame.f_code.co_filename.rpartition("dataserver_client/")[2])

    settings = {"records": [0] * 4000, "shuffle": True, "prefetch": 4, "device": "cuda"}
    threading.setprofile(note_file)
    sys.setprofile(note_file)
    try:
        with Loader(database, 8, transforms=[T.Normalize()], **settings) as loader:
            for step, _ in zip(range(60), loader, strict=False):
                is_steady[:] = [True] * (20 <= step < 55)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    files.discard("common/shm.py")  # a slot is mapped once, which may happen late
    assert 10 < len(files) <= 17, sorted(files)


class Tokens:
    def __len__(self):
        return 64

    def __getitem__(self, n):
        return np.arange(3000 + 37 * n, dtype=np.int32) + n, np.full((n % 3, 4), n, np.float32)


def test_ragged_rows_become_a_list_of_device_arrays(on_gpu, read):
    with Loader(Tokens(), 8, ragged="list", **on_gpu) as loader:
        batches = [*loader, *loader]
    for number, batch in enumerate(batches):
        for row, arrays in enumerate(zip(*batch, strict=True)):
            for actual, expected in zip(arrays, Tokens()[number % 8 * 8 + row], strict=True):
                np.testing.assert_array_equal(read(actual), expected, strict=True)


def test_a_ragged_column_crosses_the_bus_in_one_copy(simulated, monkeypatch):
    monkeypatch.setattr("dataserver_client.device.open_device", lambda name, output: simulated)
    with Loader(Tokens(), 8, ragged="list", device="cuda", output="cupy") as loader:
        for _ in range(3):
            simulated.copies.clear()
            first, *_ = loader
    # The eight batches each have a copy for the tokens and a small one for the staged boxes.
    large = [copy for copy in simulated.copies if copy.size > 12_000]
    assert 5 <= len(large) <= 11
    assert all(copy.pinned and copy.size > 8 * 12_000 for copy in large)
    assert len({id(row._values.base) for row in first[0]}) == 1
