"""What a trainer receives, and for how long it stays valid."""

import os
import pickle

import numpy as np
import pytest
from PIL import Image

from dataserver_client import DataChangedError, DeviceError, Loader, UsageError
from dataserver_client import transforms as T
from support.daemon import digest


def test_a_batch_is_a_named_tuple_of_plain_arrays(daemon, data):
    with daemon.loader("raw", 50) as loader:
        batches = list(loader)
        assert len(loader) == len(batches) == 3
    images, labels = batch = batches[1]
    assert (batch._fields, images.dtype, labels.dtype) == (("image", "label"), np.uint8, np.int64)
    assert images.flags.c_contiguous and images.flags.writeable
    np.testing.assert_array_equal(images, data.pixels[50:100])
    assert digest(pickle.loads(pickle.dumps(batch))) == digest(batch)


def test_layout_and_colour(daemon, data, caplog):
    def first(**options):
        with daemon.loader("raw", 8, **options) as loader:
            return next(iter(loader)).image

    rgb = first(color="rgb", layout="NHWC")
    assert rgb.flags.c_contiguous
    np.testing.assert_array_equal(rgb, data.pixels[:8, ::-1].transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(first(color="gray")[3, 0], Image.fromarray(rgb[3]).convert("L"))
    assert not caplog.text
    np.testing.assert_array_equal(first(), data.pixels[:8])
    assert "Caffe writes BGR" in caplog.text


def test_records_and_keys_can_be_asked_for(daemon):
    with daemon.loader(
        "photos", 3, fields=("key", "record", "label"), records=[49, 0, 17]
    ) as loader:
        (batch,) = loader
    assert batch.key == ["class_002/000047.jpg", "class_000/000000.jpg", "class_001/000001.jpg"]
    assert (batch.record.tolist(), batch.label.tolist()) == ([49, 0, 17], [2, 0, 1])


def test_pictures_equal_pillows(daemon, data):
    resize = [T.Resize((20, 30), "bicubic")]
    with daemon.loader(
        "photos", 50, transforms=resize, fields=("image", "key"), layout="NHWC"
    ) as loader:
        (batch,) = loader
    for pixels, key in zip(*batch, strict=True):
        with Image.open(data.photos / key) as image:
            wide = image.resize((30, image.height), Image.Resampling.BICUBIC)
        np.testing.assert_array_equal(pixels, wide.resize((30, 20), Image.Resampling.BICUBIC))


@pytest.mark.parametrize("transport", ["endpoint", "tcp"])
def test_views_that_are_held_are_never_overwritten(daemon, data, transport):
    with daemon.loader("raw", 8, shuffle=True, server=getattr(daemon, transport)) as loader:
        held = [(images[1:, 0], labels[1:]) for _ in range(3) for images, labels in loader]
    for view, labels in held:
        np.testing.assert_array_equal(view, data.pixels[labels, 0])


def test_keeping_labels_keeps_no_slot_and_costs_no_copy_of_the_images(daemon):
    with daemon.loader("raw", 8, records=slice(96)) as loader:
        kept = []
        for images, labels in loader:
            assert not images.flags.owndata
            kept.append(labels)
    assert np.concatenate(kept).tolist() == list(range(96))


def test_writing_into_a_batch_harms_no_other(daemon, data):
    with daemon.loader("raw", 8) as loader:
        for images, labels in (batch for _ in range(3) for batch in loader):
            np.testing.assert_array_equal(images, data.pixels[labels])
            images[:] = 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_batch_held_by_a_forked_child_stays_as_it_was(daemon, data):
    with daemon.loader("raw", 8) as loader:
        batches = iter(loader)
        images = next(batches).image
        reading, writing = os.pipe()
        if not (child := os.fork()):
            os.close(writing)
            os.read(reading, 1)
            os._exit(not np.array_equal(images, data.pixels[:8]))
        del images
        try:
            assert sum(len(batch.label) for batch in batches) == 95
        finally:
            os.close(writing)
            os.close(reading)
    assert os.waitpid(child, 0)[1] == 0


def test_leaving_early_moves_on_to_the_next_epoch(daemon):
    def first_labels(loader):
        return next(iter(loader)).label.tolist()

    with daemon.loader("raw", 8, shuffle=True) as loader:
        firsts = [first_labels(loader) for _ in range(3)]
        loader.set_epoch(1)
        assert first_labels(loader) == firsts[1] != firsts[0]


def test_a_state_is_refused_for_other_data_or_another_order(daemon):
    with daemon.loader("raw", 8, shuffle=True) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with daemon.loader("photos", 8, shuffle=True) as other, pytest.raises(DataChangedError):
        other.load_state_dict(state)
    with daemon.loader("raw", 8) as other, pytest.raises(UsageError, match="shuffle=True"):
        other.load_state_dict(state)


def test_stats_time_each_stage(daemon):
    with daemon.loader("large", 8, transforms=T.Resize((600, 600), "bicubic")) as loader:
        for _ in loader:
            pass
        stats = loader.stats()
    assert (stats["batches"], stats["records"]) == (6, 48)
    assert list(stats["stages"]) == ["read", "decode", "transform", "send", "copy"]
    assert stats["stages"]["transform"]["rate"] > 0 and stats["stages"]["copy"]["rate"] is None
    assert "is the bottleneck" in stats["verdict"]


def test_a_missing_device_is_an_error(data, monkeypatch):
    with Loader(data.raw, 8, device="cuda:99") as loader, pytest.raises(DeviceError):
        next(iter(loader))
