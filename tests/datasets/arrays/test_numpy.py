import bz2
import gzip
import lzma
import os
import pickle

import numpy as np
import pytest

from dataserver.sources.base import fetch
from dataserver_client.common import shm_pickle
from dataserver_client.errors import DataChangedError, DatasetError, UsageError
from support.arrays import assert_same, noise
from support.reading import decode, fingerprint, load, opened

WAVES = noise((12, 6, 5), "complex64")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed, None])
def test_orders_and_axes(tmp_path, save, axis, order):
    values = np.asarray(WAVES, order=order)
    if save:
        with open(tmp_path / "x", "wb") as file:
            save(file, values)
    where = {"path": tmp_path / "x"} if save else {"path": None, "arrays": {"x": values}}
    with opened(**where, axis=axis) as dataset:
        (column,) = decode(dataset, [4, 0, 4]).values()
    assert_same(column, np.moveaxis(WAVES, axis, 0)[[4, 0, 4]])


@pytest.mark.parametrize("wrapper", [bz2, gzip, lzma])
def test_wrapped_scan_is_unpacked_once(tmp_path, monkeypatch, wrapper):
    monkeypatch.setenv("DATASERVER_CACHE_DIR", str(tmp_path / "cache"))
    arrays = {"data": WAVES[None], "scan": noise((1, 12, 2)), "probe": WAVES[None, None, :1]}
    np.savez_compressed(tmp_path / "x.npz", **arrays)
    (path := tmp_path / "wrapped").write_bytes(wrapper.compress((tmp_path / "x.npz").read_bytes()))
    for expected in (True, False):
        work = []
        with opened(path, lambda what, done, total, work=work: work.append(what)) as dataset:
            assert ("unpacking" in work) is expected
            assert_same(decode(dataset)["data"], WAVES)
            assert_same(decode(dataset)["scan"], arrays["scan"][0])
            assert_same(dataset.constants["probe"], arrays["probe"])
    kept = sorted((tmp_path / "cache/unpacked").iterdir())
    for file in kept:
        os.truncate(file, 200)
    with opened(path) as dataset:
        assert sorted((tmp_path / "cache/unpacked").iterdir()) == kept
        for file in kept:
            file.unlink()
        assert_same(decode(dataset)["data"], WAVES)
        path.unlink()
        with pytest.raises(DataChangedError):
            decode(dataset)


def test_unpacking_needs_no_cache_folder(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "x.npz", x=WAVES)
    monkeypatch.setenv("DATASERVER_CACHE_DIR", str(tmp_path / "x.npz/cache"))
    assert_same(load(tmp_path / "x.npz")["x"], WAVES)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_are_never_loaded(tmp_path):
    trap = np.array([Trap(str(tmp_path / "sprung"))] * 12)
    np.save(tmp_path / "x.npy", trap)
    np.savez(tmp_path / "x.npz", x=WAVES, trap=trap)
    with pytest.raises(DatasetError, match="pickled Python objects"):
        load(tmp_path / "x.npy")
    assert list(load(tmp_path / "x.npz")) == ["x", "key"]
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.npz.bz2"])
@pytest.mark.parametrize("length", [60, 400])
def test_truncated_files(tmp_path, name, length):
    np.save(tmp_path / "x.npy", WAVES)
    np.savez(tmp_path / "x.npz", x=WAVES)
    (tmp_path / "x.npz.bz2").write_bytes(bz2.compress((tmp_path / "x.npz").read_bytes()))
    os.truncate(tmp_path / name, length)
    with pytest.raises(DatasetError, match="cut short"):
        load(tmp_path / name)


def test_large_files_are_fingerprinted_by_a_sample(tmp_path):
    values = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (40, 1 << 20))
    before = fingerprint(tmp_path / "x.npy")
    values[-1, -1] = 1
    values.flush()
    assert fingerprint(tmp_path / "x.npy") != before


def shaped(**shapes):
    return {name: np.zeros(shape, "f4") for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("arrays", "fields", "length"),
    [
        (shaped(x=(9, 4), y=(9,), classes=(2,), scale=()), ["x", "y"], 9),
        (shaped(x=(9, 4, 4), probe=(4, 4), mask=(4, 4)), ["x"], 9),
        (shaped(x=(1, 3, 8, 8), y=(1, 1)), ["x", "y"], 1),
        (shaped(x=(1, 3, 8), y=(1, 3, 8), label=(1,)), ["x", "y", "label"], 1),
        (shaped(x=(9, 0), y=(9,)), ["x", "y"], 9),
    ],
)
def test_fields_share_the_record_axis(arrays, fields, length):
    with opened(None, arrays=arrays) as dataset:
        assert (list(decode(dataset)), dataset.length) == (fields, length)
        assert dataset.constants.keys() == arrays.keys() - set(fields)


SPLITS = shaped(x=(9, 4), y=(9,), test_x=(5, 4), test_y=(5,))


@pytest.mark.parametrize(
    ("settings", "error", "reason"),
    [
        ({"arrays": SPLITS}, DatasetError, r"test_x \(5, 4\).*select = \['x', 'y'\]"),
        ({"arrays": shaped(x=(9, 4), y=(8,))}, DatasetError, "differ in length"),
        ({"arrays": SPLITS, "select": ["x", "test_y"]}, DatasetError, "differ in length"),
        ({"arrays": SPLITS, "select": ["tset_x"]}, UsageError, "did you mean 'test_x'"),
        ({"arrays": shaped(x=(0, 4))}, DatasetError, "is empty"),
        ({"arrays": shaped(x=())}, DatasetError, "no array of records"),
        ({"arrays": shaped(x=(9,)), "axis": 1}, UsageError, "has an axis 1"),
        ({"arrays": shaped(x=(9,)), "phase": "test"}, UsageError, "`phase` does not apply"),
    ],
)
def test_doubt_is_a_question(settings, error, reason):
    with pytest.raises(error, match=reason):
        load(None, **settings)


def test_select_orders_and_renames():
    assert list(load(None, arrays=SPLITS, select={"b": "test_y", "a": "test_x"})) == [
        "b",
        "a",
        "key",
    ]


def test_arrays_in_memory_are_neither_copied_nor_pickled():
    given = {"x": noise((50, 10_000)), "name": [f"é{n}" * (n % 3) for n in range(50)]}
    descriptor = shm_pickle.dump(given)
    arrays = shm_pickle.load(descriptor)
    os.close(descriptor)
    with opened(None, arrays=arrays) as dataset:
        assert len(pickle.dumps(dataset.decoder())) < 2000
        columns = decode(dataset, [49, 0, 7])
        assert_same(columns["x"], given["x"][[49, 0, 7]])
        assert columns["name"] == ["é49", "", "é7"]
    with opened(None, arrays=given) as dataset:
        given["x"][3] = -1
        read = dataset.reads(np.array([3]))[0]
        assert (fetch(read.source, read.entries)[0].view("f4") == -1).all()
        assert fingerprint(None, arrays=given) != dataset.fingerprint
