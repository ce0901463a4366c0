"""Files that a writer changes through a memory map, which need not move their time."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

from dataserver.sources import changes
from dataserver_client import DataChangedError, Loader
from support.reading import decode, load, opened


@pytest.fixture
def in_memory():
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("there is no /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture(params=["tmp_path", "in_memory"])
def folder(request):
    return request.getfixturevalue(request.param)


def live_array(path, **options):
    """Every page has been written to, so writing again leaves no trace by itself."""
    writer = np.lib.format.open_memmap(path, "w+", "f4", (400, 300), **options)
    writer[:] = 1
    return writer


def test_no_new_bytes_get_into_a_batch(folder):
    writer = live_array(folder / "x.npy")
    with Loader(folder / "x.npy", 4, workers=1) as loader:
        batches = iter(loader)
        next(batches)
        writer[:] = 2
        with pytest.raises(DataChangedError, match=r"x\.npy was changed"):
            for batch in batches:
                assert (batch.data == 1).all()


def test_on_a_disk_one_value_is_enough(tmp_path):
    if changes._file_system(tmp_path.stat().st_dev) not in ("ext4", "xfs"):
        pytest.skip("this file system may not track dirty pages")
    writer = live_array(tmp_path / "x.npy")
    with opened(tmp_path / "x.npy") as dataset:
        assert (decode(dataset)["data"] == 1).all()
        writer[123, 45] = 2
        with pytest.raises(DataChangedError):
            decode(dataset, [0])


def test_in_memory_a_few_rows_are_noticed_after_some_reads(in_memory):
    writer = live_array(in_memory / "x.npy")
    with opened(in_memory / "x.npy") as dataset:
        writer[200:203] = 2
        with pytest.raises(DataChangedError):
            for _ in range(32):
                decode(dataset, [0])


def test_an_unpacked_copy_is_not_used_again(folder):
    writer = live_array(folder / "x.npy", fortran_order=True)
    assert (load(folder / "x.npy")["data"] == 1).all()
    writer[:] = 2
    assert (load(folder / "x.npy")["data"] == 2).all()


def test_a_writer_that_cannot_be_watched_is_named(in_memory, caplog):
    def warnings():
        caplog.clear()
        with Loader(in_memory / "x.npy", 400, workers=1) as loader:
            assert next(iter(loader)).data.all()
        return caplog.text

    writer = live_array(in_memory / "x.npy")
    assert f"process {os.getpid()} has {in_memory}/x.npy mapped for writing" in warnings()
    writer = np.load(in_memory / "x.npy", mmap_mode="r")
    assert not warnings()
    del writer
