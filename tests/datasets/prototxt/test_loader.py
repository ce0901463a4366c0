"""Nets through a real daemon."""

import itertools

import h5py
import numpy as np
import pytest

from dataserver_client import Loader
from dataserver_client import transforms as T
from support.data import write_datums
from support.prototxt import layer, write_net

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 3, 8, 8), np.uint8)
MEAN = np.float32([10, 20, 30])[:, None, None]
# Each case that Caffe wrote, and how far from it a value may be.
ORACLE = {
    "plain": 1e-4,
    "crop_mean_file": 1e-4,
    "gray_scale": 1e-4,
    "leveldb_mean_values": 1e-4,
    "png_mean_file": 1e-4,
    "jpg": 1,
    "jpg_force_gray": 1,
    "image_list": 1,
}


def batches(net, count, **arguments):
    with Loader(net, timeout=60, **arguments) as loader:
        passes = itertools.chain.from_iterable(itertools.repeat(loader, count))
        return list(itertools.islice(passes, count))


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    """An open loader keeps one daemon for all the tests."""
    folder = tmp_path_factory.mktemp("nets")
    write_datums(folder / "db", IMAGES[:, ::-1], range(10), encode="png")
    mean = "mean_value: [10, 20, 30]"
    net = write_net(
        folder,
        layer("db", f"{mean} crop_size: 4 mirror: true", rules="include { phase: TRAIN }"),
        layer("db", mean, "batch_size: 3", rules='include { phase: TEST stage: "val" }'),
    )
    with Loader(net, phase="train", timeout=60) as loader:
        assert loader.batch_size == 4
        yield net


@pytest.mark.usefixtures("net")
@pytest.mark.parametrize("case", ORACLE)
def test_batches_equal_those_of_real_caffe(real_data, case):
    cases = real_data / "caffe-oracle" / "cases"
    got = batches(cases / f"{case}.prototxt", 4)
    with np.load(cases / f"{case}.npz") as caffe:
        for batch, data, label in zip(got, caffe["data"], caffe["label"], strict=True):
            assert batch._fields == ("data", "label")
            assert (batch.data.dtype, batch.data.shape) == (data.dtype, data.shape)
            assert np.abs(batch.data - data).max() <= ORACLE[case]
            np.testing.assert_array_equal(batch.label, label, strict=True)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_take_records_in_turn_across_the_wrap(net, ranks):
    for rank in range(ranks):
        got = batches(net, 6, phase="train", rank=rank, world_size=ranks)
        labels = np.concatenate([batch.label for batch in got])
        assert labels.tolist() == [(rank + item * ranks) % 10 for item in range(24)]


def test_every_rank_reads_all_of_the_test_phase(net, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for ranks in ({}, {"rank": 2, "world_size": 3}):
        got = [b.data for b in batches(net, 4, phase="test", stage="val", **ranks)]
        assert np.array_equal(np.concatenate(got), IMAGES[np.arange(12) % 10] - MEAN)


def test_a_world_size_that_the_test_phase_ignores_gets_a_warning(net):
    with pytest.warns(UserWarning, match="world_size has no effect"):
        batches(net, 1, phase="test", stage="val", rank=2, world_size=3)


def test_each_epoch_draws_anew_and_replays(net):
    once, again = (batches(net, 12, phase="train", batch_size=10) for _ in range(2))
    assert len({batch.data.tobytes() for batch in once}) == 12
    assert all(np.array_equal(a.data, b.data) for a, b in zip(once, again, strict=True))


def test_a_loaders_own_arguments_act_on_the_layers_output(net):
    arguments = {"color": "rgb", "layout": "NHWC", "transforms": [T.CenterCrop(4)]}
    ((data, key),) = batches(net, 1, phase="test", stage="val", fields=("data", "key"), **arguments)
    assert np.array_equal(data, (IMAGES[:3] - MEAN)[:, ::-1, 2:6, 2:6].transpose(0, 2, 3, 1))
    assert key == ["00000000", "00000001", "00000002"]
    ((label,),) = batches(net, 1, phase="train", fields=["label"])
    assert label.tolist() == [0, 1, 2, 3]


def test_hdf5(net):
    with h5py.File(net.parent / "a.h5", "w") as file:
        file["data"], file["label"] = IMAGES, np.arange(10)
    (net.parent / "list").write_text("a.h5")
    last = batches(write_net(net.parent, layer("list", kind="HDF5Data"), name="h5"), 3)[-1]
    np.testing.assert_array_equal(last.data, IMAGES[[8, 9, 0, 1]].astype("f4"), strict=True)
    assert last.label.tolist() == [8, 9, 0, 1]
