"""Both ways of writing to a shelf, and what happens when memory runs out."""

import os

import numpy as np
import pytest

from dataserver.engine.worker import cache_view
from dataserver.engine.worker.cache_view import MappedBuffer, SegmentView
from dataserver.engine.worker.messages import CacheAccess
from dataserver_client.common.shm import anonymous_file, map_shared, populate

SIZE = 1 << 20


@pytest.fixture
def memory():
    descriptor = anonymous_file("test")
    os.ftruncate(descriptor, SIZE)
    yield MappedBuffer(map_shared(descriptor, SIZE), descriptor)
    os.close(descriptor)


@pytest.mark.parametrize("old_kernel", [False, True])
def test_entries_come_back_and_their_neighbours_stay(memory, monkeypatch, old_kernel):
    if old_kernel:
        monkeypatch.setattr(cache_view, "populate", lambda mapped: False)
    memory.content[:] = 7
    shelf = SegmentView(CacheAccess(1, b"", (80, SIZE)), memory)
    images = [np.random.default_rng(n).integers(0, 256, (n * 9, 31, 3), np.uint8) for n in range(6)]
    for record, image in enumerate(images):
        shelf.put(record, [image, "text", np.array(record)])
    shelved = shelf.result()
    assert shelved.records == list(range(6))
    for record, place in enumerate(shelved.places):
        image, text, label = shelf.get(place)
        assert np.array_equal(image, images[record]) and (text, label) == ("text", record)
    assert set(memory.content[:80]) == set(memory.content[80 + shelved.filled :]) == {7}


def test_pages_that_cannot_be_had_mean_no_entry_and_no_signal(memory):
    os.ftruncate(memory.descriptor, 0)
    assert not populate(memory.content[:100])
    with open(os.devnull, "rb") as unwritable:
        shelf = SegmentView(
            CacheAccess(1, b"", (64, SIZE)), MappedBuffer(memory[0], unwritable.fileno())
        )
        shelf.put(0, [np.ones(5000, np.uint8)])
    assert shelf.result().records == []


def test_entries_beyond_the_mapping_come_back_too(memory):
    unmapped = MappedBuffer(memory.content[:1], memory.descriptor)
    shelf = SegmentView(CacheAccess(1, b"", (64, SIZE)), unmapped)
    colour = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    grey = np.broadcast_to(colour[..., :1], colour.shape)
    values = [colour, grey, colour[::2].T, np.zeros((0, 4)), np.array(1.5), np.array(["ab", "c"])]
    shelf.put(0, [*values, "text"])
    *arrays, text = shelf.get(*shelf.result().places)
    assert text == "text"
    for array, value in zip(arrays, values, strict=True):
        np.testing.assert_array_equal(array, value, strict=True)
