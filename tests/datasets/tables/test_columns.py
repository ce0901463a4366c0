"""Each type of column gives pyarrow's own values or a clear error, however it was written."""

import datetime
import decimal
import io
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from dataserver.sources.unit_cache import UNITS
from dataserver_client import BadRecordError, DatasetError, UsageError
from support.reading import decode, fingerprint, load, opened
from support.shards import picture
from support.tables import CLASSES, FEATURES, WRITINGS, photos, write_photos, write_table

ROWS = range(17)


def pixels(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


def plain(column):
    return [row.tolist() if hasattr(row, "tolist") else row for row in column]


@pytest.mark.parametrize("writing", WRITINGS)
def test_every_type_keeps_its_values(tmp_path, writing):
    columns = {
        "small": pa.array([n - 8 for n in ROWS], pa.int8()),
        "huge": pa.array([2**64 - 1 - n * 2**59 for n in ROWS], pa.uint64()),
        "real": pa.array([n / 3 - 2 for n in ROWS]),
        "half": pa.array(np.arange(17, dtype=np.float16) / 4),
        "flag": pa.array([n % 3 == 0 for n in ROWS]),
        "time": pa.array([datetime.datetime(2020, 1, 1 + n) for n in ROWS], pa.timestamp("us")),
        "day": pa.array([datetime.date(2020, 1, 1 + n) for n in ROWS]),
        "text": pa.array(["é" * (n % 4) for n in ROWS]),
        "large": pa.array([f"{n}" * n for n in ROWS], pa.large_string()),
        "coded": pa.array(["ab"[n % 2] for n in ROWS]).dictionary_encode(),
        "blob": pa.array([bytes([n]) * n for n in ROWS]),
        "digest": pa.array([bytes([n]) * 3 for n in ROWS], pa.binary(3)),
        "ids": pa.array([list(range(n % 5)) for n in ROWS], pa.list_(pa.int32())),
        "flags": pa.array([[True, False][: n % 3] for n in ROWS]),
        "pair": pa.array([[n, -n] for n in ROWS], pa.list_(pa.float32(), 2)),
        "boxes": pa.array([[[n] * 4] * (n % 3) for n in ROWS], pa.list_(pa.list_(pa.int16(), 4))),
        "grid": pa.array([[[n] * (1 + n % 2)] * (n % 3) for n in ROWS]),
        "words": pa.array([["a", "é"][: n % 3] for n in ROWS]),
        "lines": pa.array([[["a"], []][: n % 3] for n in ROWS]),
    }
    found = load(write_table(tmp_path / "t", columns, writing))
    for name, column in columns.items():
        assert plain(found[name]) == column.to_pylist(), name
    assert [found[x].dtype for x in ("small", "huge", "pair")] == ["int8", "uint64", "float32"]
    assert found["boxes"][0].shape == (0, 4) and found["key"][3] == "t[3]"


@pytest.mark.parametrize("writing", ["parquet", "stream"])
def test_members_of_nested_columns_are_fields(tmp_path, writing):
    tensors = np.arange(17 * 6).reshape(17, 2, 3)
    columns = {
        "meta": [{"size": {"w": n}, "tags": [n] * (n % 2)} for n in ROWS],
        "turns": [[{"from": "me", "n": n}] * (n % 3) for n in ROWS],
        "counts": pa.array([{"a": n} for n in ROWS], pa.map_(pa.string(), pa.int8())),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
        "next.done": list(ROWS),
        "class": list(ROWS),
        "view": pa.array([f"{n}" * n for n in ROWS], pa.string_view()),
    }
    path = write_table(tmp_path / "t", columns, writing)
    found = {name: plain(column) for name, column in load(path).items()}
    assert found == {
        "meta_size_w": list(ROWS),
        "meta_tags": [[n] * (n % 2) for n in ROWS],
        "turns_from": [["me"] * (n % 3) for n in ROWS],
        "turns_n": [[n] * (n % 3) for n in ROWS],
        "counts_key": [["a"]] * 17,
        "counts_value": [[n] for n in ROWS],
        "tensor": tensors.tolist(),
        "next_done": list(ROWS),
        "class_": list(ROWS),
        "view": columns["view"].to_pylist(),
        "key": found["key"],
    }
    chosen = load(path, select={"w": "meta.size.w", "done": "next_done"})
    assert list(chosen) == ["w", "done", "key"] and plain(chosen["w"]) == list(ROWS)
    with pytest.raises(UsageError, match="tensor"):
        load(path, select=["tenser"])


@pytest.mark.parametrize("writing", ["parquet", "parquet-plain", "stream"])
def test_a_row_without_a_value_is_a_bad_record(tmp_path, writing):
    cases = {
        "number": ([2**60 + 1, None, 3], "null"),
        "text": (["a", None, ""], "null"),
        "list": ([[1], None, []], "null"),
        "within": ([[2**60 + 1], [1, None], [2]], "null"),
        "words": ([["a"], [None], []], "null"),
        "jagged": ([[[1]], [[1], [1, 2]], []], "differ in length"),
    }
    columns = {name: values for name, (values, _) in cases.items()}
    columns["member"] = [{"a": 1}, None, {"a": 3}]
    cases["member_a"] = [1, None, 3], "null"
    with opened(write_table(tmp_path / "t", columns, writing)) as dataset:
        for name, (values, words) in cases.items():
            one = dataset.only([name])
            assert plain(decode(one, [0, 2])[name]) == values[::2]
            with pytest.raises(BadRecordError, match=f"in {name}, .*{words}"):
                decode(one, [1])


@pytest.mark.parametrize("writing", WRITINGS)
def test_pictures_are_read_in_place_where_they_lie_whole(tmp_path, writing):
    write_photos(tmp_path, [9, 0, 16], writing)
    before = UNITS.unpacked
    with opened(tmp_path) as dataset:
        found = decode(dataset, order := np.random.default_rng(0).permutation(25))
        assert dataset.facts["classes"] == CLASSES
        assert dataset.spans == tuple((n, WRITINGS[writing]) for n in (7, 2, 7, 7, 2))
    assert (UNITS.unpacked > before) == WRITINGS[writing]
    assert found["label"].tolist() == order.tolist()
    assert found["the_text"] == [f"caption {n} é" for n in order]
    np.testing.assert_array_equal(found["image"], [pixels(picture(n)) for n in order])


@pytest.mark.parametrize("writing", ["parquet-plain", "stream"])
def test_the_path_of_a_picture_without_bytes_is_not_followed(tmp_path, writing):
    (tmp_path / "outside.jpg").write_bytes(picture(1))
    columns = photos(range(3))
    columns["image"][1] = {"bytes": None, "path": "../outside.jpg"}
    with opened(write_table(tmp_path / "in/t", columns, writing, FEATURES)) as dataset:
        np.testing.assert_array_equal(decode(dataset, [2])["image"][0], pixels(picture(2)))
        with pytest.raises(BadRecordError, match=r"only the path '\.\./outside\.jpg'"):
            decode(dataset, [1])


def test_undescribed_bytes_are_pictures_by_their_content(tmp_path):
    files = [{"bytes": picture(n), "path": None} for n in range(3)]
    columns = {
        "jpg": [picture(n) for n in range(3)],
        "file": files,
        "paper": files,
        "b": [b"x"] * 3,
    }
    path = write_table(tmp_path / "t", columns, features={"paper": {"_type": "Pdf"}})
    with opened(path) as dataset:
        assert [field.kind for field in dataset.schema] == ["image", "image", "text", "text"]
        assert decode(dataset)["paper"][2] == picture(2)


def test_a_type_that_no_array_holds_is_left_out_by_name(tmp_path):
    path = write_table(tmp_path / "t", {"price": [decimal.Decimal(1)], "n": [1]})
    with opened(path) as dataset:
        assert [field.name for field in dataset.schema] == ["n"]
        assert "'price'" in dataset.facts["warnings"][0]
    with pytest.raises(DatasetError, match=r"'price'.*decimal"):
        load(path, select="price")


def test_files_must_agree_in_the_columns_that_are_read(tmp_path):
    names = {"c": {"_type": "ClassLabel", "names": ["x", "y"]}}
    first = {"a": [1], "b": [1], "c": [0], "d": [1], "e": ["x"]}
    write_table(tmp_path / "0.parquet", first, features=names)
    names["c"]["names"].reverse()
    write_table(
        tmp_path / "1.parquet", {"e": [None], "c": [0], "b": [1.5], "a": [2]}, features=names
    )
    assert load(tmp_path, select="a")["a"].tolist() == [1, 2]
    for name, words in {"b": "float64 in .*1.parquet", "c": "other classes", "d": "lacks"}.items():
        with pytest.raises(DatasetError, match=words):
            load(tmp_path, select=name)
    with pytest.raises(BadRecordError, match="null"):
        load(tmp_path, select="e")


@pytest.mark.parametrize("writing", ["parquet", "stream", "file"])
def test_a_file_that_is_cut_anywhere_is_refused(tmp_path, writing):
    path = write_photos(tmp_path, [3, 9], writing)[1]
    whole = path.read_bytes()
    for size in (0, 3, 40, len(whole) // 2, len(whole) - 8, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(DatasetError, match=f"{path.name} is cut short"):
            fingerprint(tmp_path)


@pytest.mark.parametrize("writing", ["parquet", "parquet-plain", "stream", "file-lz4"])
def test_damage_gives_one_of_our_errors_or_none(tmp_path, writing):
    columns = {"a": [[n] * n for n in ROWS], "b": [f"{n}" for n in ROWS]}
    whole = np.fromfile(write_table(tmp_path / "t", columns, writing), np.uint8)
    random, refused = np.random.default_rng(0), 0
    for trial in range(25):
        damaged = whole.copy()
        damaged[random.integers(12, len(whole), 3)] = random.integers(0, 256, 3)
        damaged.tofile(path := tmp_path / str(trial))
        try:
            load(path)
        except (DatasetError, BadRecordError):
            refused += 1
    assert refused


def test_unpacking_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("dataserver.sources.unit_cache._ALWAYS_ALLOWED_BYTES", 1 << 20)
    for writing in ("parquet-zstd-v2", "stream-zstd"):
        path = write_table(tmp_path / writing, {"a": ["x" * 200_000] * 7}, writing)
        with pytest.raises(DatasetError, match="unpacks to more than"):
            load(path)


def test_a_page_checksum_is_checked(tmp_path):
    table, path = pa.table({"a": ["some text"]}), tmp_path / "t"
    parquet.write_table(table, path, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"some text", b"more text", 1))
    with pytest.raises(DatasetError, match="damaged"):
        load(path)


def test_pyarrow_is_imported_only_to_open_a_table():
    script = (
        "import sys, dataserver.cli, dataserver.datasets.catalog, dataserver_client.loader\n"
        "print(sorted({'chardet', 'pyarrow'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout == "[]\n"


def test_real_files_give_pyarrows_values(real_data):
    root = real_data / "modern"
    for folder in ("ner-mountain", "robot-actions"):
        table = parquet.read_table(next((root / "parquet" / folder).rglob("*.parquet")))
        found = load(root / "parquet" / folder)
        for name in table.column_names:
            assert plain(found[name.replace(".", "_")]) == table[name].to_pylist()
    assert load(root / "parquet/mnist-polars", select="label")["label"].sum() == 44_434
    assert load(root / "arrow/trec")["coarse_label"].sum() == 1634
    found = load(root / "arrow/pusht-image/train")
    assert found["action"][0].tolist() == [233, 71] and found["index"][-1] == 160
    assert found["observation_image"][160].shape == (96, 96, 3)
