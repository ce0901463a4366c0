import bz2
import io

import h5py
import numpy as np
import pytest

from support.arrays import assert_same
from support.data import checksums
from support.reading import decode, load, opened


@pytest.fixture(autouse=True)
def untouched(real_data):
    before = [checksums(real_data / name) for name in ("hdf5", "ptycho")]
    yield
    assert [checksums(real_data / name) for name in ("hdf5", "ptycho")] == before


def test_hdf5_files(real_data):
    paths = sorted((real_data / "hdf5").rglob("*.h5"))
    assert len(paths) == 6
    for path in paths:
        with opened(path) as dataset, h5py.File(path) as file:
            assert set(dataset.constants) == {"list_classes"} & set(file)
            found = decode(dataset) | dict(dataset.constants)
            for name in file:
                assert_same(found[name], file[name][()])
    mean = load(real_data / "hdf5/ilsvrc_2012_mean.npy")["data"]
    assert mean.mean(axis=(1, 2)).round(2).tolist() == [104.01, 116.67, 122.68]


def test_caffes_list(real_data, tmp_path):
    (tmp_path / "src/caffe/test").mkdir(parents=True)
    (tmp_path / "src/caffe/test/test_data").symlink_to(real_data / "hdf5/caffe")
    columns = load(real_data / "lists/caffe-sample_data_list.txt", root=tmp_path)
    assert_same(columns["data"], np.arange(4800, dtype="f4").reshape(20, 8, 6, 5))
    assert_same(columns["label"], np.float32([*range(1, 11)] * 2)[:, None])


def test_scans(real_data):
    path = real_data / "ptycho/PETRAIII_P25_Near_Field_Ptycho.cxi"
    with opened(path) as dataset, h5py.File(path) as file:
        order = np.random.default_rng(0).permutation(200)
        assert_same(decode(dataset, order)["data"], file["entry_1/data_1/data"][()][order])
        assert_same(decode(dataset)["position"], file["entry_1/data_1/translation"][()])
        assert np.count_nonzero(dataset.constants["mask"]) == 5
        assert dataset.constants["distance"] == pytest.approx(1.12)
    assert load(real_data / "ptycho/minimal.cxi")["data"].shape == (1, 50, 100)
    path = real_data / "ptycho/siemens-star-small.npz.bz2"
    stored = np.load(io.BytesIO(bz2.decompress(path.read_bytes())))
    with opened(path) as dataset:
        for name, column in decode(dataset).items():
            assert_same(column, stored[name][0])
        assert_same(dataset.constants["probe"], stored["probe"])


def test_super_resolution_pairs(real_data):
    pairs = load(None, zip={name: real_data / f"lmdb/basicsr/{name}.lmdb" for name in ("gt", "lq")})
    assert [x.shape for x in pairs["gt"]] == [(480, 492, 3), (360, 240, 3)]
    assert [x.shape for x in pairs["lq"]] == [(120, 123, 3), (90, 60, 3)]
