import pickle
import struct
from functools import partial

import numpy as np
import pytest

from dataserver_client.common.schema import Field
from dataserver_client.errors import BadRecordError, DatasetError
from support.data import image_file, picture, write_entries
from support.layouts import Touches, packed_with_msgpack
from support.reading import as_array, decode, load, opened

PIXELS = [picture(seed, 8, 6) for seed in range(12)]
FILES = [image_file(pixels, "png") for pixels in PIXELS]
WRITERS = {
    "pickle 2": partial(pickle.dumps, protocol=2),
    "pickle 5": partial(pickle.dumps, protocol=5),
    "msgpack": packed_with_msgpack,
    "old msgpack": partial(packed_with_msgpack, old=True),
}


@pytest.fixture
def write(tmp_path):
    def write(records, dumps=pickle.dumps, key=b"%08d", **metadata):
        entries = {key % number: dumps(record) for number, record in enumerate(records)}
        entries[b"__keys__"] = dumps(list(entries))
        entries |= {name.encode(): dumps(value) for name, value in metadata.items()}
        return write_entries(tmp_path / "db", entries.items(), subdir=False)

    return write


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("stored", [bytes, as_array, lambda file: as_array(file)[None]])
@pytest.mark.parametrize(
    ("format", "options"),
    [("tensorpack", {}), ("folder2lmdb", {"key": b"%d", "__len__": 12})],
)
def test_image_files_and_labels(write, writer, stored, format, options):
    records = [(stored(file), number - 1) for number, file in enumerate(FILES)]
    with opened(write(records, WRITERS[writer], **options)) as dataset:
        assert (dataset.format, dataset.schema[1]) == (format, Field("label", "array", "int64", ()))
        columns = decode(dataset)
    np.testing.assert_array_equal(columns["image"], PIXELS)
    assert columns["label"].tolist() == list(range(-1, 11))


def test_metadata_between_named_keys_is_no_record(tmp_path):
    keys = [b"A", b"Z", b"__keys__", b"__l", b"__len__", b"a"]
    path = write_entries(tmp_path / "db", [(key, pickle.dumps([n])) for n, key in enumerate(keys)])
    columns = load(path)
    assert (columns["key"], columns["data"].tolist()) == (["A", "Z", "__l", "a"], [0, 1, 3, 5])


@pytest.mark.parametrize(
    ("item", "field"),
    [
        (PIXELS[0], Field("image", "image", "uint8", (6, 8, 3), "bgr")),
        (PIXELS[0][..., :1], Field("image", "image", "uint8", (6, 8, 1), "gray")),
        (PIXELS[0][..., 0], Field("data", "array", "uint8", (6, 8))),
        (PIXELS[0].transpose(2, 0, 1), Field("data", "array", "uint8", (3, 6, 8))),
        (PIXELS[0].astype(">f4"), Field("data", "array", "float32", (6, 8, 3))),
        ([[1, 2.5]], Field("data", "array", "float64", (1, 2))),
        (np.complex64(1j), Field("data", "array", "complex64", ())),
        ("é", Field("data", "text", "str")),
        (b"\xff", Field("data", "text", "bytes")),
    ],
)
def test_only_sure_pictures_are_images(write, item, field):
    with opened(write([[item, 1]] * 2)) as dataset:
        assert dataset.schema[0] == field
        assert ("warnings" in dataset.facts) == (field.color == "bgr")
        np.testing.assert_array_equal(decode(dataset)[field.name][1], item)


def test_dicts_name_their_fields_and_sizes_may_vary(write):
    records = [
        {"photo": picture(n, 8 + n, 6), "boxes": [[0.5] * 4] * n, "name": f"n{n}"} for n in range(3)
    ]
    with opened(write(records), stored_color="rgb") as dataset:
        assert dataset.schema[:2] == (
            Field("photo", "image", "uint8", None, "rgb"),
            Field("boxes", "array", "float64"),
        )
        columns = decode(dataset)
    for name in records[0]:
        for found, record in zip(columns[name], records, strict=True):
            np.testing.assert_array_equal(found, record[name])


@pytest.mark.parametrize(
    "odd",
    [[FILES[0], 0.5], [FILES[0], [1, 2]], [FILES[0], "a"], [FILES[0], None], [FILES[0]], [7, 7]],
)
def test_an_odd_record_is_bad_and_is_not_cast(write, odd):
    # The second record is in no sample: it is neither the smallest nor the largest.
    records = [[], odd, [FILES[0] * 2, 1], *[[FILES[0], 1]] * 200]
    with opened(write(records)) as dataset:
        assert decode(dataset, [3, 4])["label"].tolist() == [1, 1]
        with pytest.raises(BadRecordError):
            decode(dataset, [3, 1])


def test_one_record_of_another_shape_is_not_overlooked(write):
    records = [[np.zeros(3 if number == 301 else 2), 1] for number in range(500)]
    assert load(write(records))["data"][301].shape == (3,)


def test_code_in_every_record_is_refused_unrun(write, tmp_path):
    code = Touches(tmp_path / "marker")
    with pytest.raises(DatasetError, match=r"mkdir.*can run code.*`decoder`"):
        load(write([[FILES[0], code]] * 3, __len__=code))
    assert not (tmp_path / "marker").exists()


def test_code_in_one_record_or_the_metadata_is_not_run(write, tmp_path):
    code = Touches(tmp_path / "marker")
    with opened(write([[FILES[0], 1], [FILES[0], code], [FILES[0], 3]], __len__=code)) as dataset:
        assert decode(dataset, [0, 2])["label"].tolist() == [1, 3]
        with pytest.raises(BadRecordError, match="can run code"):
            decode(dataset, [1])
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("head", [(0, 0, 0, 0, -1, 600), (0, 1, 600)])
def test_old_pyarrow_is_refused_by_name(write, head):
    value = struct.pack(f"<{len(head)}i", *head).ljust(1000, b"\x10")
    with pytest.raises(DatasetError, match="removed in pyarrow 12"):
        load(write([0, 1], lambda record: value, b"%d", __len__=2))
