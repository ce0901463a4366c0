"""TFRecord, RecordIO and MDS."""

import bz2
import gzip
import json
import struct
import zlib

import cramjam
import numpy as np
import pytest

from dataserver.datasets.shards import recordio, tfrecord
from dataserver_client import BadRecordError, DatasetError, UsageError
from support.reading import decode, fingerprint, load, opened
from support.shards import (
    RECORDIO_MAGIC,
    example,
    picture,
    write_mds,
    write_recordio,
    write_tar,
    write_tfrecord,
)

EXAMPLES = [
    example(
        {
            "image/encoded": [picture(n)],
            "image/class/label": [n - 1],
            "image/object/bbox/xmin": [0.5] * n,
            "name": [b"n%d" % n],
            "tokens": [-(2**63), 2**63 - 1, *range(120, 140), n],
        }
    )
    for n in range(3)
]


@pytest.fixture(scope="module")
def pixels(tmp_path_factory):
    members = [(f"{n}.jpg", picture(n)) for n in range(3)]
    return load(write_tar(tmp_path_factory.mktemp("pixels") / "a.tar", members))["image"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress])
def test_the_features_of_examples_are_fields(tmp_path, pixels, compress):
    write_tfrecord(tmp_path / "train-00000-of-00002", EXAMPLES[:2], compress)
    write_tfrecord(tmp_path / "train-00001-of-00002", EXAMPLES[2:], compress)
    columns = load(tmp_path)
    np.testing.assert_array_equal(columns["image_encoded"], pixels)
    assert columns["image_class_label"].tolist() == [-1, 0, 1]
    assert [x.tolist() for x in columns["image_object_bbox_xmin"]] == [[], [0.5], [0.5, 0.5]]
    assert columns["name"] == [b"n0", b"n1", b"n2"]
    assert columns["tokens"][2].tolist() == [-(2**63), 2**63 - 1, *range(120, 140), 2]
    assert columns["key"][2] == "train-00001-of-00002[0]"
    select = {"image": "image/encoded", "label": "image_class_label"}
    assert list(load(tmp_path, select=select)) == ["image", "label", "key"]


def test_a_rare_longer_list_is_no_bad_record(tmp_path):
    records = [example({"x": [1, 2] if n == 501 else [1]}) for n in range(1000)]
    assert load(write_tfrecord(tmp_path / "a", records))["x"][501].tolist() == [1, 2]


def test_the_splits_of_a_folder_are_not_mixed(tmp_path):
    write_tfrecord(tmp_path / "pets-train.tfrecord-00000-of-00001", EXAMPLES[:2])
    write_tfrecord(tmp_path / "pets-test.tfrecord-00000-of-00001", EXAMPLES[2:])
    with pytest.raises(UsageError, match="splits test, train; choose one in `split`"):
        load(tmp_path)
    assert load(tmp_path, split="test")["name"] == [b"n2"]
    with pytest.raises(UsageError, match="tset"):
        load(tmp_path, split="tset")


def test_faults_of_a_tfrecord(tmp_path):
    path = write_tfrecord(tmp_path / "a", EXAMPLES)
    content = path.read_bytes()
    path.write_bytes(content.replace(b"\x02n1", b"\x02n7"))
    with opened(path) as dataset:
        assert decode(dataset, [0, 2])["name"] == [b"n0", b"n2"]
        with pytest.raises(BadRecordError, match="checksum"):
            decode(dataset, [1])
    for length in (len(content) - 1, len(EXAMPLES[0]) + 20):
        path.write_bytes(content[:length])
        with pytest.raises(DatasetError, match="a is cut short"):
            load(path)
    with pytest.raises(DatasetError, match="cannot be served as Examples"):
        load(write_tfrecord(path, [b"\xff"]))


def test_side_indexes_are_used_unless_they_are_stale(tmp_path, monkeypatch):
    sizes = [len(record) + 16 for record in EXAMPLES]
    for name, count in {"none": 0, "stale": 2, "true": 3}.items():
        write_tfrecord(tmp_path / f"{name}.tfrecord", EXAMPLES)
        offsets = write_recordio(tmp_path / f"{name}.rec", [(n, picture(n)) for n in range(3)])
        lines = [f"{sum(sizes[:n])} {sizes[n]}\n" for n in range(count)]
        (tmp_path / f"{name}.tfrecord.idx").write_text("".join(lines))
        (tmp_path / f"{name}.idx").write_text("".join(f"{n}\t{offsets[n]}\n" for n in range(count)))
    for suffix, module in ((".tfrecord", tfrecord), (".rec", recordio)):
        expected = fingerprint(tmp_path / f"none{suffix}")
        assert fingerprint(tmp_path / f"stale{suffix}") == expected
        monkeypatch.setattr(module, "HeaderReader", None)
        assert fingerprint(tmp_path / f"true{suffix}") == expected


def test_recordio_gives_images_and_labels(tmp_path, pixels):
    path = tmp_path / "a.rec"
    write_recordio(path, [(n + 5, picture(n)) for n in range(3)])
    columns = load(path)
    np.testing.assert_array_equal(columns["image"], pixels)
    np.testing.assert_array_equal(columns["label"], np.array([5, 6, 7]), strict=True)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(DatasetError, match=r"a\.rec is cut short"):
        load(path)
    write_recordio(path, [([0.5] * (n + 1), picture(n)) for n in range(2)])
    assert [x.tolist() for x in load(path)["label"]] == [[0.5], [0.5, 0.5]]


def test_a_record_that_holds_the_magic_is_joined_again(tmp_path):
    payloads = [b"abcd" + RECORDIO_MAGIC * 2 + b"e", b"f"]
    write_recordio(tmp_path / "a", [(0.25, payload) for payload in payloads])
    columns = load(tmp_path / "a")
    assert columns["data"] == payloads and columns["label"].tolist() == [0.25, 0.25]


@pytest.mark.parametrize("header_first", [True, False])
def test_insightfaces_header_and_identities_are_no_records(tmp_path, header_first):
    faces, header = [([n // 2, 0.0], picture(n)) for n in range(3)], [([4, 6], b"")]
    records = header + faces if header_first else faces + header
    write_recordio(tmp_path / "a", [*records, ([1, 3], b""), ([3, 4], b"")])
    assert load(tmp_path / "a")["label"].tolist() == [0, 0, 1]


COLUMNS = {
    "class": ("int", 8),
    "photo": ("jpeg", None),
    "file": ("bytes", None),
    "raw": ("pil", None),
    "text": ("str", None),
    "any": ("ndarray", None),
    "fixed": ("ndarray:float32:2", 8),
    "object": ("pkl", None),
}
ROWS = [
    [
        struct.pack("<q", -n),
        picture(n),
        picture(n),
        struct.pack("<III", 2, 1, 1) + b"L" + bytes([n, 9]),
        "é".encode() * n,
        bytes([17, 4, n]) + np.arange(n, dtype="<i2").tobytes(),
        np.array([n, 0.5], "<f4").tobytes(),
        b"\x80\x04N.",
    ]
    for n in range(3)
]
COMPRESSORS = {
    None: None,
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "zstd": cramjam.zstd.compress,
    "br": cramjam.brotli.compress,
    "snappy": cramjam.snappy.compress_raw,
}


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_the_columns_of_mds_are_fields(tmp_path, pixels, compression):
    write_mds(tmp_path, COLUMNS, [ROWS[:2], ROWS[2:]], compression, COMPRESSORS[compression])
    columns = load(tmp_path)
    np.testing.assert_array_equal([columns["photo"], columns["file"]], [pixels, pixels])
    assert columns["class_"].tolist() == [0, -1, -2] and columns["text"] == ["", "é", "éé"]
    assert columns["raw"][2].tolist() == [[[2, 2, 2], [9, 9, 9]]]
    assert [x.tolist() for x in columns["any"]] == [[], [0], [0, 1]]
    assert columns["fixed"].tolist() == [[0, 0.5], [1, 0.5], [2, 0.5]]
    assert columns["object"] == [b"\x80\x04N."] * 3
    assert load(tmp_path / "shard.00001.*", select={"y": "class"})["y"].tolist() == [-2]


def test_a_shape_that_differs_only_in_a_late_compressed_shard_varies(tmp_path):
    rows = [[bytes([4, count]) + bytes(count)] for count in [1] * 59 + [2]]
    columns = {"x": ("ndarray:uint8", None)}
    write_mds(tmp_path, columns, [rows[:20], rows[20:40], rows[40:]], "gz", gzip.compress)
    assert [len(x) for x in load(tmp_path)["x"][-2:]] == [1, 2]


@pytest.mark.parametrize("name", ["../a/shard.00000.mds", "/a/shard.00000.mds", "s3://b/a.mds"])
def test_an_mds_index_never_leads_outside(tmp_path, name):
    write_mds(tmp_path / "a", COLUMNS, [ROWS])
    index = write_mds(tmp_path / "b", COLUMNS, [ROWS]) / "index.json"
    index.write_text(index.read_text().replace("shard.00000.mds", name))
    with pytest.raises(DatasetError, match="leads outside"):
        load(tmp_path / "b")


def test_faults_of_mds(tmp_path):
    folder = write_mds(tmp_path / "train", COLUMNS, [ROWS], "zstd", cramjam.zstd.compress)
    with pytest.raises(UsageError, match=r"folders train do\. Choose one with `split`"):
        load(tmp_path)
    assert len(load(tmp_path, split="train")["key"]) == 3
    index = json.loads((folder / "index.json").read_text())
    for size, message in {1 << 40: "over the limit", 100: "larger than index.json says"}.items():
        index["shards"][0]["raw_data"]["bytes"] = size
        (folder / "index.json").write_text(json.dumps(index))
        with pytest.raises(DatasetError, match=message):
            load(folder)
    shard = folder / "shard.00000.mds.zstd"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(DatasetError, match="zstd is cut short"):
        load(folder)
    shard.unlink()
    with pytest.raises(DatasetError, match=r"lacks shard\.00000\.mds"):
        load(folder)


def test_real_files(real_data):
    folder = real_data / "modern"
    assert load(folder / "tfrecord/tfds-mnist", select="label")["label"].sum() == 44_434
    assert load(folder / "tfrecord/torchdata/sequence_example.tfrecord")["x_int_seq"][0].ndim == 2
    assert load(folder / "recordio/letters")["label"].sum() == 7301
    assert load(folder / "recordio/detection")["label"][0, :4].tolist() == [4, 5, 768, 576]
    assert load(folder / "mds/mosaic-mix")["id"].tolist() == list(range(1, 10_000))
    assert load(folder / "mds/nested")["dept"][0] == "Finance"
    assert load(folder / "mds/ndarray")["x"][0, 0] == 1.416583407824442
