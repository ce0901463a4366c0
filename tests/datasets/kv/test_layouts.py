import hashlib
import json
import pickle
import tracemalloc
import zlib

import numpy as np
import pytest

from dataserver_client.errors import BadRecordError, DatasetError, UsageError
from support.data import checksums, datum, image_file, picture, write_entries, write_values
from support.layouts import scene_text
from support.reading import decode, fingerprint, load, opened, was_indexed

PIXELS = [picture(seed, 8, 6) for seed in range(12)]
FILES = [image_file(pixels, "png") for pixels in PIXELS]
WORDS = [f"wörd {number}" for number in range(12)]
PLANES = PIXELS[0].transpose(2, 0, 1)


@pytest.fixture
def write(tmp_path):
    return lambda entries, name="db", **options: write_entries(
        tmp_path / name, entries.items(), **options
    )


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_raw_gives_every_key_and_value(write, backend):
    entries = {b"1": b"", b"10": b"\xff", b"2": b"two", b"\xff\0z": FILES[0]}
    with opened(write(entries, backend=backend), format="raw") as dataset:
        assert decode(dataset) == {"key": list(entries), "value": list(entries.values())}
        assert decode(dataset.only(["key"]), [3, 0, 3]) == {"key": [b"\xff\0z", b"1", b"\xff\0z"]}


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
@pytest.mark.parametrize("first", [0, 1])
def test_scene_text(write, backend, first):
    columns = load(write(scene_text(FILES, WORDS, first), backend=backend))
    np.testing.assert_array_equal(columns.pop("image"), PIXELS)
    assert columns == {"label": WORDS, "key": [f"image-{first + n:09d}" for n in range(12)]}


def test_lexicons_are_a_field_if_every_record_has_one(write):
    lexicons = {b"lexicon-%09d" % (n + 1): b"a b %d" % n for n in range(12)}
    path = write(scene_text(FILES, WORDS) | lexicons)
    assert load(path)["lexicon"] == [f"a b {n}" for n in range(12)]
    lexicons.popitem()
    with opened(write(scene_text(FILES, WORDS) | lexicons, "some")) as dataset:
        assert (dataset.length, len(dataset.schema)) == (12, 2)
        assert "only 11 records have a lexicon" in dataset.facts["warnings"][0]


def test_labels_alone_read_no_picture(write):
    with opened(write(scene_text(FILES, WORDS))) as dataset:
        labels = dataset.only(["label", "key"])
        assert len(labels.reads(np.arange(2))) == 1
        assert decode(labels) == {"label": WORDS}
        assert labels.keys(np.arange(1)) == ["image-000000001"]
        assert (labels.compressed, dataset.compressed) == (False, True)
        assert dataset.only(["record"]).reads(np.arange(2)) == []


def test_gaps_never_shift_labels(write):
    entries = scene_text(FILES, WORDS)
    del entries[b"image-000000003"], entries[b"label-000000007"]
    path = write(entries)
    with pytest.raises(DatasetError, match=r'says 12 records, but only 10 .*"scene-text"'):
        load(path)
    columns, kept = load(path, format="scene-text"), [0, 1, 3, 4, 5, 7, 8, 9, 10, 11]
    assert columns["label"] == [WORDS[n] for n in kept]
    np.testing.assert_array_equal(columns["image"], [PIXELS[n] for n in kept])


def test_what_is_left_of_an_overwritten_database_is_not_served(write):
    entries = scene_text(FILES, WORDS) | {b"num-samples": b"5"}
    assert load(write(entries))["label"] == WORDS[:5]
    del entries[b"image-000000001"], entries[b"label-000000001"]
    assert load(write(entries, "gap"), format="scene-text")["label"] == WORDS[1:5]


def test_a_label_that_is_not_utf8_is_one_bad_record(write):
    with opened(write(scene_text(FILES, WORDS) | {b"label-000000002": b"\xe9"})) as dataset:
        assert decode(dataset, [0, 2])["label"] == [WORDS[0], WORDS[2]]
        with pytest.raises(BadRecordError, match="not UTF-8"):
            decode(dataset, [1])


@pytest.mark.parametrize("key", [b"label-%09d", b"%d"])
def test_json_annotations(write, key):
    lines = [json.dumps({"filename": f"{n}.jpg", "text": word}) for n, word in enumerate(WORDS)]
    count = b"total_number" if key == b"%d" else b"num-samples"
    columns = load(write({key % n: line.encode() for n, line in enumerate(lines)} | {count: b"12"}))
    assert (columns["label"], columns["filename"][10]) == (WORDS, "10.jpg")


@pytest.mark.parametrize(("line", "field"), [("a.jpg {}\n", "label"), ("{}", "annotation")])
def test_old_mmocr_is_in_numeric_order(write, line, field):
    entries = {b"%d" % n: line.format(word).encode() for n, word in enumerate(WORDS)}
    assert load(write(entries | {b"total_number": b"12"}))[field] == WORDS


def test_basicsr_needs_its_list(write):
    path = write({b"baboon": FILES[0], b"comic": FILES[1]})
    with pytest.raises(DatasetError, match=r'hold image files.*format = "lsun"'):
        load(path)
    (path / "meta_info.txt").write_text("baboon.png (6,8,3) 1\ncomic.png (6,8,3) 1\n")
    for name in (path, path / "data.mdb"):
        np.testing.assert_array_equal(load(name)["image"], PIXELS[:2])


def test_lsun(write):
    pictures = {hashlib.sha1(p.tobytes()).hexdigest(): p for p in PIXELS}
    entries = {key.encode(): image_file(p, "webp", lossless=True) for key, p in pictures.items()}
    columns = load(write(entries))
    np.testing.assert_array_equal(columns["image"], [pictures[key] for key in sorted(pictures)])


def test_stylegan2_asks_which_size(write):
    pictures = {size: [picture(n, size, size) for n in range(3)] for size in (8, 16, 80)}
    entries = {
        b"%d-%05d" % (size, n): image_file(pixels, "png")
        for size in pictures
        for n, pixels in enumerate(pictures[size])
    }
    path = write(entries | {b"length": b"3"})
    with pytest.raises(DatasetError, match=r"size 8, 16, 80; choose one with the `size`"):
        load(path)
    with pytest.raises(UsageError, match="but not 32"):
        load(path, size=32)
    for size in pictures:
        np.testing.assert_array_equal(load(path, size=size)["image"], pictures[size])
    assert fingerprint(path, size=8) != fingerprint(path, size=16)
    with pytest.raises(UsageError, match="use the Resize transform"):
        load(path, size=8, format="raw")


def test_many_records_outgrow_their_padding_and_open_in_little_memory(write):
    count = 100_020
    entries = dict.fromkeys((b"8-%05d" % n for n in range(count)), b"GIF89a")
    path = write(entries | {b"length": b"%d" % count})
    assert (was_indexed(path), was_indexed(path)) == (True, False)
    tracemalloc.start()
    try:
        with opened(path) as dataset:
            peak = tracemalloc.get_traced_memory()[1]
            keys = dataset.keys(np.array([10_000, 10_001, 99_999, 100_000, count - 1]))
    finally:
        tracemalloc.stop()
    assert keys == ["8-10000", "8-10001", "8-99999", "8-100000", "8-100019"]
    assert peak < 64 * count  # two small indexes, read whole


def test_one_number_spelt_in_two_ways_is_refused(write):
    with pytest.raises(DatasetError, match="have the same number"):
        load(write({b"0": b"a", b"00": b"b", b"total_number": b"2"}))


def nested(message):
    return b"\x0a" + bytes([len(message)]) + message


SSD = nested(datum(PLANES[:, :2, :2], 1)) + b"\x10\x00"
CAFFE2 = nested(b"\x08\x02\x10\x04\x32\x02ab") + nested(b"\x10\x02\x22\x01\x07")
OCP = b"\x80\x04ctorch_geometric.data.data\nData\n)\x81."


@pytest.mark.parametrize(
    ("entries", "seen"),
    [
        ({b"00000000_a.jpg": SSD}, "SSD's AnnotatedDatums"),
        ({b"0": CAFFE2, b"1": CAFFE2}, "Caffe2's TensorProtos"),
        ({b"0": OCP, b"1": OCP, b"length": pickle.dumps(2)}, "PyTorch Geometric"),
        ({b"1": zlib.compress(b"{}"), b"nextid": zlib.compress(b"2")}, "fairchem ASE"),
        ({b"0": pickle.dumps([1, 2])}, 'hold pickles.*"folder2lmdb"'),
        ({b"0": FILES[0], b"1": FILES[1], b"length": b"2"}, "hold image files"),
        ({b"image-1": FILES[0], b"label-1": b"a"}, "without its 'num-samples'"),
        (scene_text([datum(PLANES, 0)] * 3, "abc"), "images that are not files"),
        ({b"hr-1": FILES[0], b"label-1": b"a", b"num-samples": b"1"}, "no known layout"),
    ],
)
def test_other_databases_are_named_and_not_guessed_at(write, entries, seen):
    path = write(entries)
    with pytest.raises(DatasetError, match=rf'{seen}.*format = "raw".*`decoder`'):
        load(path)
    with opened(path, format="raw") as dataset:
        assert decode(dataset)["value"] == [entries[key] for key in sorted(entries)]


def test_digits_features_are_not_served_with_labels_of_zero(tmp_path):
    path = write_values(tmp_path / "features", [datum(PLANES, 0)])
    write_values(tmp_path / "labels", [datum(np.ones((2, 1, 1), np.float32), 0)])
    with pytest.raises(DatasetError, match=r'DIGITS.*format = "caffe"'):
        load(path)
    assert len(load(path, format="caffe")["image"]) == 1


@pytest.mark.parametrize("format", ["scene-text", "mmocr", "stylegan2", "tensorpack"])
def test_a_wrong_format_is_an_error(write, tmp_path, format):
    with pytest.raises(DatasetError, match=r"`format`|format ="):
        load(write({b"a": b"hello"}), format=format)
    with pytest.raises(DatasetError, match="not an LMDB"):
        load(tmp_path, format=format)


@pytest.mark.parametrize(
    ("name", "count", "widths", "heights", "first_label"),
    [
        ("mmocr/imgs.lmdb", 10, (35, 119), (17, 78), "GRAND"),
        ("mmocr/label.lmdb", 10, None, None, "GRAND"),
        ("mmocr/old-label.lmdb", 10, None, None, "GRAND"),
        ("chinese-amounts/lmdb", 10, (100, 100), (32, 32), "壹萬元整"),
        ("radar/val", 28, (701, 1701), (251, 251), "13"),
        ("basicsr/gt.lmdb", 2, (240, 492), (360, 480), None),
        ("basicsr/lq.lmdb", 2, (60, 123), (90, 120), None),
    ],
)
def test_real_databases(real_data, name, count, widths, heights, first_label):
    path = real_data / "lmdb" / name
    before, columns = checksums(path), load(path)
    assert {len(column) for column in columns.values()} == {count}
    assert columns.get("label", [None])[0] == first_label
    if widths:
        rows, across, _ = zip(*(image.shape for image in columns["image"]), strict=True)
        assert ((min(across), max(across)), (min(rows), max(rows))) == (widths, heights)
    else:
        assert columns["filename"][0] == "1223731.jpg"
    assert checksums(path) == before


def test_a_real_broken_picture_is_a_bad_record(real_data):
    with opened(real_data / "lmdb/mmocr/broken.lmdb") as dataset:
        assert decode(dataset.only(["label"])) == {"label": ["broken"]}
        with pytest.raises(BadRecordError, match="Truncated"):
            decode(dataset)
