import h5py
import numpy as np
import pytest

from dataserver_client.errors import DatasetError
from support.nets import tops_of, transformed
from support.prototxt import layer, write_net
from support.reading import opened

VALUES = np.arange(60.0).reshape(5, 3, 2, 2) / 7


@pytest.fixture
def net(tmp_path):
    (tmp_path / "data").mkdir()
    for name, rows, dtype in (("a", slice(3), "i8"), ("b", slice(3, 5), "u1")):
        with h5py.File(tmp_path / "data" / f"{name}.h5", "w") as file:
            file.create_dataset("x", data=VALUES[rows], compression="gzip")
            file["group/y"] = np.arange(5, dtype=dtype)[rows, None]
            file["names"] = np.array([b"n"] * 5)[rows]
            file["short"] = [1]
    (tmp_path / "data" / "list").write_text("data/a.h5 \t data/b.h5\n")

    def write(*tops, own="batch_size: 2"):
        return write_net(tmp_path / "models", layer("data/list", None, own, "HDF5Data", tops=tops))

    return write


def test_tops_are_float32_datasets_across_files(net):
    with opened(net("group/y", "x", own="batch_size: 2 shuffle: true"), phase="train") as dataset:
        assert [(f.name, f.dtype, f.shape) for f in dataset.schema] == [
            ("group/y", "float32", (1,)),
            ("x", "float32", (3, 2, 2)),
        ]
        assert dataset.defaults == {"batch_size": 2, "last": "wrap", "shuffle": True}
        tops = transformed(dataset, [4, 0, 3])
        assert list(transformed(dataset.only(["x"]))) == ["x"]
    assert tops["x"].dtype == tops["group/y"].dtype == np.float32
    assert np.array_equal(tops["x"], VALUES[[4, 0, 3]].astype(np.float32))
    assert tops["group/y"].tolist() == [[4], [0], [3]]


@pytest.mark.parametrize(
    ("top", "reason"),
    [("label", "unknown array 'label'"), ("names", "integers or floats"), ("short", "in length")],
)
def test_a_top_that_caffe_could_not_load(net, top, reason):
    with pytest.raises(DatasetError, match=reason):
        tops_of(net("x", top))


def test_real_files_whose_labels_differ_in_type(tmp_path, real_data):
    files = [
        real_data / "hdf5/caffe" / name for name in ("sample_data.h5", "sample_data_2_gzip.h5")
    ]
    (tmp_path / "list").write_text("\n".join(map(str, files)))
    names = ["data", "label", "label2"]
    tops = tops_of(write_net(tmp_path, layer("list", kind="HDF5Data", tops=names)))
    with h5py.File(files[0], locking=False) as one, h5py.File(files[1], locking=False) as two:
        for name in names:
            assert np.array_equal(tops[name], np.concatenate([one[name], two[name]]))
