import numpy as np
import pytest

from dataserver_client.common.schema import Field
from dataserver_client.errors import BadRecordError, DatasetError
from support.data import checksums, datum, picture, write_datums, write_values
from support.reading import decode, fingerprint, load, opened

RGB = picture(0, 12, 10)
PLANES = RGB.transpose(2, 0, 1)


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
@pytest.mark.parametrize(
    ("channels", "dtype", "color"),
    [(3, "uint8", "bgr"), (1, "uint8", "gray"), (4, "uint8", None), (50, "float32", None)],
)
def test_records_of_one_shape_come_as_one_array(tmp_path, backend, channels, dtype, color):
    images = np.random.default_rng(0).integers(0, 256, (5, channels, 4, 6)).astype(dtype)
    labels = [3, -1, 1000, 0, 7]
    with opened(write_datums(tmp_path / "db", images, labels, backend)) as dataset:
        assert dataset.schema[0] == Field("image", "image", dtype, (4, 6, channels), color)
        assert dataset.facts["datums"] == ("raw" if dtype == "uint8" else "float")
        assert not dataset.compressed
        columns = decode(dataset)
    assert isinstance(columns["image"], np.ndarray)
    np.testing.assert_array_equal(columns["image"], images.transpose(0, 2, 3, 1), strict=True)
    assert columns["label"].tolist() == labels


def test_encoded_records_are_rgb(tmp_path):
    with opened(write_datums(tmp_path / "db", [PLANES] * 2, [5, 6], encode="png")) as dataset:
        assert dataset.schema[0] == Field("image", "image", "uint8", None, "rgb")
        assert dataset.compressed
        np.testing.assert_array_equal(decode(dataset)["image"], [RGB] * 2)


def test_one_record_of_another_size_is_not_overlooked(tmp_path):
    images = [PLANES[:, : 5 if n == 301 else 10] for n in range(500)]
    with opened(write_datums(tmp_path / "db", images, [0] * 500)) as dataset:
        assert dataset.schema[0].shape is None
        np.testing.assert_array_equal(decode(dataset, [300, 301])["image"][1], RGB[:5])


@pytest.mark.parametrize("stored_color", ["bgr", "rgb"])
@pytest.mark.parametrize("usual", ["raw", "encoded"])
@pytest.mark.parametrize("sampled", [False, True])
def test_mixed_records_keep_their_colours(tmp_path, stored_color, usual, sampled):
    def record(form, planes=PLANES):
        if form == "encoded":
            return datum(planes, 0, "png")
        return datum(planes[::-1] if stored_color == "bgr" else planes, 0)

    odd = "raw" if usual == "encoded" else "encoded"
    records = [record(usual)] * 500
    records[10:12] = record(usual, PLANES[:, :1, :1]), record(usual, np.tile(PLANES, (1, 9, 9)))
    records[1:3] = record(odd), record(odd, PLANES[:1])
    records[0] = record(odd if sampled else usual)
    with opened(write_values(tmp_path / "db", records), stored_color=stored_color) as dataset:
        assert ("and" in dataset.facts["datums"]) == sampled
        expected = RGB if dataset.schema[0].color == "rgb" else RGB[..., ::-1]
        for chosen in ([1], [3], [1, 3]):
            np.testing.assert_array_equal(decode(dataset, chosen)["image"][0], expected)
        np.testing.assert_array_equal(decode(dataset, [2])["image"][0], RGB[..., [0, 0, 0]])


def test_a_bad_record_fails_alone(tmp_path):
    records = [b"\x08\x03garbage", datum(PLANES[:2], 1), *[datum(PLANES, 2)] * 3]
    with opened(write_values(tmp_path / "db", records)) as dataset:
        assert decode(dataset, [2, 3])["label"].tolist() == [2, 2]
        with pytest.raises(BadRecordError, match="not a Caffe Datum"):
            decode(dataset, [0, 2])
        with pytest.raises(BadRecordError, match="has 2 channels"):
            decode(dataset, [1])


def test_other_layouts_are_refused_with_what_was_seen(tmp_path):
    path = write_values(tmp_path / "db", [b"hello", b"", b"\x80\x04K\x01.", datum(PLANES, 1)])
    with pytest.raises(DatasetError, match=r"4 entries, '00000000' holds b'hello'.*format"):
        load(path)
    with opened(path, format="caffe") as dataset:
        assert decode(dataset, [3])["label"] == [1]


def test_stored_color_is_part_of_the_fingerprint(tmp_path):
    path = write_datums(tmp_path / "db", [PLANES], [0])
    assert fingerprint(path) != fingerprint(path, stored_color="rgb")


@pytest.mark.parametrize(
    ("name", "shape", "label_sum"),
    [
        ("lmdb/eyes/train_lmdb", (359, 39, 39, 3), 130),
        ("lmdb/space/train_lmdb", (380, 32, 32, 3), 325),
        ("lmdb/characters/test_lmdb", (1000, 20, 20, 1), 10892),
        ("lmdb/cats-cars/test_lmdb", (8, 256, 256, 3), 4),
        ("lmdb/artworks/train_lmdb", (38, 28, 28, 3), 13),
        ("leveldb/mnist-test-leveldb", (10_000, 28, 28, 1), 44434),
    ],
)
def test_real_databases(real_data, name, shape, label_sum):
    before = checksums(real_data / name)
    columns = load(real_data / name)
    assert (columns["image"].shape, columns["label"].sum()) == (shape, label_sum)
    assert checksums(real_data / name) == before


@pytest.mark.parametrize(
    ("name", "reason"),
    [("road-32bit/validation_lmdb", "by a 32-bit LMDB"), ("empty/cifar10_train_lmdb", "0 records")],
)
def test_real_databases_that_cannot_be_served(real_data, name, reason):
    with pytest.raises(DatasetError, match=reason):
        load(real_data / "lmdb" / name)


@pytest.mark.parametrize("name", ["raw_lmdb", "raw_leveldb", "png_lmdb"])
def test_records_equal_real_caffes_batches(real_data, name):
    expected = np.load(real_data / "caffe-oracle/cases/plain.npz")
    with opened(real_data / "caffe-oracle" / name) as dataset:
        columns = decode(dataset, np.arange(16) % dataset.length)
        bgr = np.array(columns["image"])[..., :: 1 if dataset.schema[0].color == "bgr" else -1]
    np.testing.assert_array_equal(bgr.transpose(0, 3, 1, 2), np.concatenate(expected["data"]))
    np.testing.assert_array_equal(columns["label"], expected["label"].ravel())
