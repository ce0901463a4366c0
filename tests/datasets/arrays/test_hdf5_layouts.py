"""Every way in which HDF5 lays out chunks gives what h5py reads."""

import ctypes
import itertools
import os
import random

import h5py
import hdf5plugin
import numpy as np
import pytest

from dataserver.datasets.arrays import hdf5_chunks
from dataserver_client import Loader
from dataserver_client import transforms as T
from dataserver_client.common.folders import cache_folder
from support.arrays import assert_same, noise
from support.reading import decode, opened

pytestmark = pytest.mark.slow

VERSIONS = ["earliest", "v108", "v110", "latest"]
UNLIMITED = [(), (0,), (1,), (2,), (0, 1), (1, 2), (0, 1, 2)]
FILTERS = [
    {},
    {"compression": "gzip"},
    {"shuffle": True},
    {"fletcher32": True},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"compression": "lzf"},
    dict(hdf5plugin.Zstd()),
]
TYPES = ["u1", "<i2", ">i4", "f2", "f4", ">f8", "c8", "?", "S3"]


def creation(chunks, unfiltered_edges=False, early=False):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk(chunks)
    if early:
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    if unfiltered_edges:
        library = ctypes.PyDLL(h5py.h5p.__file__)
        assert library.H5Pset_chunk_opts(ctypes.c_int64(properties.id), 2) >= 0
    return properties


def write(path, values, chunks, unlimited=(), version="latest", written=..., room=0, **options):
    """The array starts at one chunk along each unlimited axis, and then grows."""
    sides = list(enumerate(values.shape))
    properties = creation(chunks, options.pop("edges", False), options.pop("early", False))
    with h5py.File(path, "w", libver=version) as file:
        array = file.create_dataset(
            "x",
            [chunks[axis] if axis in unlimited else side for axis, side in sides],
            values.dtype,
            chunks=chunks,
            maxshape=[None if axis in unlimited else side + room for axis, side in sides],
            dcpl=properties,
            **options,
        )
        array.resize(values.shape)
        array[written] = values[written]
    os.utime(path, (1, 1))  # opening waits for a moment if a file's time is the present
    return path


def is_read_in_place(path, axis):
    """It also asserts that every record is what h5py reads."""
    with h5py.File(path) as file:
        expected = np.moveaxis(file["x"][()], axis, 0)
    before = set(cache_folder().glob("unpacked/*"))
    with opened(path, axis=axis) as dataset:
        found = decode(dataset, range(len(expected))[::-1])["x"][::-1]
    if expected.dtype.kind == "S":
        assert found == expected.tolist()
    else:
        assert_same(found, expected.astype(expected.dtype.newbyteorder("=")))
    return set(cache_folder().glob("unpacked/*")) == before


@pytest.mark.parametrize("compared", [True, False], ids=["compared", "by layout alone"])
@pytest.mark.parametrize("version", VERSIONS)
def test_a_matrix_of_layouts(tmp_path, monkeypatch, caplog, version, compared):
    if not compared:
        monkeypatch.setattr(hdf5_chunks, "_agrees_with_h5py", lambda *arguments: True)
    draw = random.Random(f"{version} {compared}")
    for number, (unlimited, filters) in enumerate(itertools.product(UNLIMITED, FILTERS)):
        shape = [draw.randint(9, 12) for _ in range(3)]  # too large a record to be held in memory
        chunks = tuple(draw.choice([2, 3, 4, 5, side]) for side in shape)
        values = noise(shape, draw.choice(TYPES), number)
        options = {
            "written": draw.choice([..., ..., np.s_[3:6, :, 4:]]),
            "room": draw.choice([0, 0, 7]),
            "edges": version in VERSIONS[2:] and draw.random() < 0.4,
            "early": draw.random() < 0.2,
            "fillvalue": draw.choice([None, values[1, 2, 3]]),
        }
        path = write(
            tmp_path / str(number), values, chunks, unlimited, version, **options, **filters
        )
        in_place = is_read_in_place(path, draw.randrange(3))
        misreported = version in VERSIONS[2:] and unlimited in [(1,), (2,)]
        assert in_place or misreported, (unlimited, filters, chunks, options)
    assert not caplog.records


def test_a_later_unlimited_axis_is_read_in_place_if_earlier_ones_have_one_chunk(tmp_path):
    values = noise((4, 12, 9))
    assert is_read_in_place(write(tmp_path / "a", values, (4, 1, 5), [1]), 1)
    assert not is_read_in_place(write(tmp_path / "b", values, (4, 1, 5), [1], room=1), 1)


def test_the_comparison_catches_what_the_layout_does_not_tell(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(hdf5_chunks, "lists_chunks_correctly", lambda array: True)
    monkeypatch.setattr(hdf5_chunks, "has_unfiltered_edges", lambda array: False)
    values = noise((8, 12, 9))
    assert not is_read_in_place(write(tmp_path / "a", values, (4, 1, 9), [1]), 1)
    for name, filters in enumerate(FILTERS[1:]):
        path = write(tmp_path / str(name), values, (3, 5, 9), edges=True, **filters)
        is_read_in_place(path, 0)
    assert "is copied through h5py" in caplog.text


def test_chunks_of_one_size_of_which_only_some_skipped_a_filter(tmp_path):
    # Some of these chunks compress to exactly their own size, and some not at all.
    values = np.random.default_rng(0).integers(0, 100, (200, 120), np.uint8)
    values[:, 1::3] = values[:, 2::3] = 0
    path = write(tmp_path / "x", values, (1, 60), compression="lzf")
    with h5py.File(path) as file:
        chunks = map(file["x"].id.get_chunk_info, range(400))
        assert {chunk.filter_mask for chunk in chunks if chunk.size == 60} == {0, 1}
    assert is_read_in_place(path, 0)


def test_a_fill_value_that_is_never_used(tmp_path):
    options = {"written": np.s_[:2], "fillvalue": 7, "fill_time": "never"}
    is_read_in_place(write(tmp_path / "x", noise((8, 12, 9)), (2, 5, 9), **options), 0)


def test_a_library_that_cannot_be_asked_is_read_through_h5py(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5_chunks, "_library", object)
    assert not is_read_in_place(write(tmp_path / "x", noise((8, 12, 9)), (2, 5, 9)), 0)


def test_frames_appended_along_a_later_axis_reach_a_loader(tmp_path):
    values = noise((8, 30, 6)) + 1
    path = write(tmp_path / "x", values, (4, 1, 6), [1], compression="gzip")
    with Loader(path, 30, axis=1, shuffle=False, workers=1) as loader:
        assert_same(next(iter(loader)).x, values.swapaxes(0, 1))


@pytest.mark.parametrize("shape", [(6, 1), (6, 2), (6, 40), (6, 3, 2), (6, 0)])
@pytest.mark.parametrize("steps", [(), [T.Python(lambda sample: sample, input="sample")]])
def test_text_with_several_axes_reaches_a_loader_as_lists(tmp_path, shape, steps):
    values = noise(shape, "S3")
    with h5py.File(tmp_path / "x", "w") as file:
        file["x"] = values
    np.save(tmp_path / "x.npy", values.astype("U3"))
    for name, expected in ("x", values), ("x.npy", values.astype("U3")):
        with Loader(tmp_path / name, 6, axis=0, transforms=steps, workers=1) as loader:
            assert next(iter(loader))[0] == expected.tolist()
