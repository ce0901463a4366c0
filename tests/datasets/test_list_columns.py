"""Tables of paths: their columns, types and warnings, in each of the kinds of file."""

import csv
import io
import json
import re
import wave

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from dataserver.datasets.lists import lines
from dataserver.datasets.lists.whole import read_table
from dataserver.datasets.notes import notes_of
from dataserver.sources import index
from dataserver_client import DatasetSpec, Loader
from dataserver_client.errors import BadRecordError, DatasetError, UsageError
from support.data import image_file, picture
from support.folders import silence
from support.reading import decode, fingerprint, load, opened
from support.videos import video_bytes

IMAGES = [picture(seed, 5, 4) for seed in range(3)]
ROWS = [
    {"path": "p0.png", "diagnosis": 2, "age": 31.5, "the site": "arm, left", "ok": True},
    {"path": "p1.png", "diagnosis": 0, "age": 7.0, "the site": 'a "leg"\nor so', "ok": False},
    {"path": "p2.png", "diagnosis": 1, "age": 64.25, "the site": "2020-01-01", "ok": True},
]
KINDS = ["csv", "tsv", "jsonl", "parquet"]


@pytest.fixture
def write(tmp_path):
    """Writes text, or rows as the file's own library does, beside three pictures."""
    for number, pixels in enumerate(IMAGES):
        (tmp_path / f"p{number}.png").write_bytes(image_file(pixels, "png"))

    def write(content, name="table.csv", encoding="utf-8"):
        path = tmp_path / name
        if isinstance(content, str):
            path.write_bytes(content.encode(encoding))
        elif path.suffix == ".parquet":
            parquet.write_table(pa.Table.from_pylist(content), path)
        elif path.suffix == ".jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in content), encoding)
        else:
            with path.open("w", newline="", encoding=encoding) as file:
                dialect = "excel-tab" if path.suffix == ".tsv" else "excel"
                writer = csv.DictWriter(file, content[0], dialect=dialect)
                writer.writeheader()
                writer.writerows(content)
        return path

    return write


def usual_fields(path, **settings):
    with opened(path, **settings) as dataset:
        return [field.name for field in dataset.schema if not field.on_request]


def warnings(path, **settings):
    with opened(path, **settings) as dataset:
        return notes_of(dataset, [x.name for x in dataset.schema if not x.on_request])


def long_table(header, row, count=200):
    return header + "".join(row(n, f"p{n % 3}.png") + "\n" for n in range(count))


@pytest.mark.parametrize("kind", KINDS)
def test_every_column_is_a_field(write, kind):
    path = write(ROWS, f"table.{kind}")
    assert usual_fields(path) == ["image", "diagnosis", "age", "the_site", "ok"]
    columns = load(path)
    np.testing.assert_array_equal(columns["image"], IMAGES)
    np.testing.assert_array_equal(columns["diagnosis"], np.array([2, 0, 1]), strict=True)
    np.testing.assert_array_equal(columns["age"], np.array([31.5, 7, 64.25]), strict=True)
    np.testing.assert_array_equal(columns["ok"], np.array([True, False, True]), strict=True)
    assert columns["the_site"] == [row["the site"] for row in ROWS]
    assert columns["key"] == ["p0.png", "p1.png", "p2.png"]
    assert warnings(path) == []


@pytest.mark.parametrize("kind", KINDS)
def test_select_chooses_and_keeps_the_files(write, kind):
    path = write(ROWS, f"table.{kind}")
    columns = load(path, select={"label": "diagnosis"})
    assert list(columns) == ["image", "label", "key"]
    assert columns["label"].tolist() == [2, 0, 1]
    assert usual_fields(path, select={"x": "path", "y": "the site"}) == ["x", "y"]
    prints = {fingerprint(path, select={"label": name}) for name in ("diagnosis", "age")}
    write([{**row, "age": 1.5} for row in ROWS], f"table.{kind}")
    assert len({*prints, fingerprint(path, select={"label": "age"})}) == 3
    with pytest.raises(UsageError, match="diagnosis"):
        load(path, select={"label": "diagnoses"})


def test_other_columns_come_on_request_and_leave_the_fingerprint(write):
    path = write("file,label,weight,note\np0.png,3,0.5,a\np1.png,4,2,b\n")
    assert fingerprint(path) == fingerprint(write("p0.png 3\np1.png 4\n", "plain.txt"))
    with Loader(path, 2, workers=1) as loader:
        assert next(iter(loader))._fields == ("image", "label")
    with Loader(DatasetSpec(path), 2, fields=("note", "weight", "label"), workers=1) as loader:
        note, weight, label = next(iter(loader))
    assert (note, weight.tolist(), label.tolist()) == (["a", "b"], [0.5, 2], [3, 4])


@pytest.mark.parametrize(
    ("header", "row", "last"),
    [
        ("breed,file\n", lambda n, x: f"{n % 100},{x}", 99),
        ("", lambda n, x: f"{n % 100},{x}", 99),
        ("label_id,file\n", lambda n, x: f"{n},{x}", 199),
        (",path,diagnosis\n", lambda n, x: f"{n * 37 % 200},{x},{n % 5}", 4),
        ("Unnamed: 0,path,y\n", lambda n, x: f"{200 - n},{x},{n % 5}", 4),
        ('"path","y"\n', lambda n, x: f'"{n + 1}","{x}",{n % 5}', 4),
        ("", lambda n, x: f"{n + (n > 99)},{x},{n % 5}", 4),
        ("file,y\n", lambda n, x: f"{x},{n if n < 199 else 0.5}", 0.5),
        ("file,y\n", lambda n, x: f"{x},{n if n < 70 else 'cat'}", "cat"),
    ],
)
def test_the_label_is_decided_from_the_whole_file(write, header, row, last):
    assert load(write(long_table(header, row)))["label"][-1] == last


@pytest.mark.parametrize("header", ["file,breed\n", "file,cat,breed\n"])
def test_a_label_that_starts_late_is_an_error(write, header):
    cells = "1," * (header.count(",") - 1)
    path = write(long_table(header, lambda n, x: f"{x},{cells}{'' if n < 70 else n}"))
    for settings in ({}, {"select": {"label": "breed"}}):
        with pytest.raises(DatasetError, match=r"line 2 .* no label in the column 'breed'"):
            load(path, **settings)
    with opened(path, select=["breed"]) as dataset:
        assert decode(dataset, [70])["breed"].tolist() == [70]
        with pytest.raises(BadRecordError, match="in breed, the value is null"):
            decode(dataset, [69])


@pytest.mark.parametrize(
    ("text", "labels", "warning"),
    [
        ('file,y\np0.png,"0419"\np1.png,"7730"\n', ["0419", "7730"], None),
        ("file,text\np0.png,0419\np1.png,7730\n", ["0419", "7730"], None),
        ('"p0.png","419"\n"p1.png","0"\n', [419, 0], None),
        ("p0.png 0419\np1.png 7\n", [419, 7], "line 1 .* read as the number 419"),
        ("My set\np0.png 1\np1.png 2\n", [1, 2], "line 1 .* 'My set'.* as a title"),
        ("gone,5\np0.png,1\np1.png,2\n", [1, 2], "line 1 .* 'gone,5'.* as a title"),
        ("img_7,5\np0,1\np1,2\n", [1, 2], "line 1 .* 'img_7,5'.* as a title"),
        ("gone,cat\np0.png,a\np1.png,b\n", ["a", "b"], "line 1 .* the columns' names"),
        ("sep=;\nBild;Wert\np0.png;1\np1.png;2\n", [1, 2], None),
        ("file label\np0.png 1 0\np1.png 2 3\n", [[1, 0], [2, 3]], None),
        ("file,label\np0.png,1,\np1.png,2\n", [1, 2], None),
        ("file label\np0.png 1\np1.png 2\n", [1, 2], None),
        ("file,label\np0.png,\np1.png,\n", [0, 0], "'label' .* is empty on every line"),
        ("file,y\np0.png,\np1.png,\n", [0, 0], "'y' .* is empty on every line"),
        ("p0.png,\np1.png,\n", [0, 0], "'column2' .* is empty on every line"),
        ("file,y,age\np0.png,,3\np1.png,,4\n", [3, 4], "'y' .* is empty on every line"),
        (",Unnamed: 0,file,y\n0,7,p0.png,1\n1,3,p1.png,2\n", [1, 2], None),
        (",index,file,y\n0,7,p0.png,1\n1,3,p1.png,2\n", [1, 2], None),
        ("file,index,y\np0.png,0,5\np1.png,1,2\n", [5, 2], None),
        ("file breed label\np0.png pug 4\np1.png lab 2\n", [4, 2], None),
        (",file\ncat,p0.png\ndog,p1.png\n", ["cat", "dog"], None),
        ("number,file\n7,p0.png\n3,p1.png\n", [7, 3], None),
        ("index,file\n7,p0.png\n3,p1.png\n", [7, 3], "could be labels or row numbers"),
        ("row,col,file\n7,1,p0.png\n3,1,p1.png\n", [[7, 1], [3, 1]], "row of the columns"),
        ("image1,a\np0,a\np1,b\n", ["a", "b"], "line 1 .* 'image1,a'"),
        ("x," * 12 + "image_id,label\n" + "7," * 12 + "p0,1\n" + "7," * 12 + "p1,2", [1, 2], None),
        ("file,w,y\np0.png,640,1\np1.png,80,2\n", [[640, 1], [80, 2]], "row of the columns w, y"),
        ("file,cat,dog\np0.png,0,1\np1.png,1,1\n", [[0, 1], [1, 1]], None),
        ("file,url,label\np0.png,http://a/b.jpg,1\np1.png,http://a/c.jpg,2\n", [1, 2], None),
        ("file,old,label\np0.png,b.jpg,1\np1.png,c.jpg,2\n", [1, 2], "'old' .* served as text"),
    ],
)
def test_labels_and_their_warnings(write, text, labels, warning):
    path = write(text)
    assert np.asarray(load(path)["label"]).tolist() == labels
    said = warnings(path)
    assert len(said) == bool(warning)
    if warning:
        assert re.search(warning, said[0])


def test_numbers_with_a_stray_word_are_text_with_a_warning(write):
    path = write("file,label,size\np0.png,1,10\np1.png,1,12\np2.png,1,XL\n")
    assert warnings(path) == []
    assert load(path, select=["size"])["size"] == ["10", "12", "XL"]
    assert "line 4" in warnings(path, select=["size"])[0]


def test_columns_between_spaces_have_their_headers_names(write):
    path = write("2\nBald Smiling Young\np0.png -1  1 1\np1.png  1 -1 1\n", "attributes.txt")
    assert load(path)["label"].tolist() == [[-1, 1, 1], [1, -1, 1]]
    assert load(path, select={"label": "Smiling"})["label"].tolist() == [1, -1]


def test_several_files_have_their_columns_names(write):
    rows = [{"photo": "p0.png", "mask": "p1.png"}]
    assert usual_fields(write(rows, "pairs.jsonl")) == ["photo", "mask"]
    assert usual_fields(write(rows)) == ["image", "image2"]
    np.testing.assert_array_equal(load(write(rows))["mask"], IMAGES[1:2])


@pytest.mark.parametrize("kind", KINDS)
def test_names_without_a_suffix_find_their_pictures(write, tmp_path, kind):
    (tmp_path / "train").mkdir()
    for number, suffix in enumerate([".jpeg", ".PNG", ".jpeg"]):
        (tmp_path / f"p{number}.png").rename(tmp_path / f"train/{number}{suffix}")
    # Each grade is a picture's name too.
    rows = [{"grade": grade, "id": number} for number, grade in enumerate([1, 1, 0])]
    path, settings = write(rows, f"t.{kind}"), {"root": tmp_path / "train"}
    columns = load(path, select={"label": "grade"}, **settings)
    assert (columns["key"], columns["label"].tolist()) == (["0.jpeg", "1.PNG", "2.jpeg"], [1, 1, 0])
    (tmp_path / "train/2.png").write_bytes(b"a mask")
    with pytest.raises(DatasetError, match=r"could be 2\.jpeg or 2\.png"):
        load(write(rows, f"other.{kind}"), **settings)


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("other", "files", "doubt"),
    [("landmark_id", "id", True), ("patient_id", "image_id", False), ("id", "photo_id", False)],
)
def test_numbers_that_name_files_by_chance_are_not_taken(
    write, tmp_path, kind, other, files, doubt
):
    for number in range(3):
        (tmp_path / f"p{number}.png").rename(tmp_path / f"{number}.png")
    rows = [{other: x, files: 2 - n, "label": n} for n, x in enumerate([1, 1, 2])]
    path = write(rows, f"table.{kind}")
    assert load(path)["key"] == ["2.png", "1.png", "0.png"]
    assert any("could both name the files" in text for text in warnings(path)) == doubt
    assert load(path, select={"image": other})["key"] == ["1.png", "1.png", "2.png"]


@pytest.mark.parametrize("block", [1, 1000])
def test_json_lines_as_python_writes_them(write, monkeypatch, block):
    monkeypatch.setattr(lines, "_BLOCK_CHARACTERS", block)
    nan, inf = float("nan"), float("inf")
    columns = {
        "file": ["p0.png", "p1.png", "p2.png"],
        "age": [nan, 2, inf],
        "note": [nan, "NaN, \ud83d", "2020-01-01"],
        "answer": ["yes", 3, [1]],
        "hash": [1, 2**63 + 1, 3],
        "box": [{"xy": [1, nan]}, {"xy": []}, {"xy": [0.5]}],
    }
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    path = write(rows, "table.jsonl")
    served = load(path, select=["age", "answer", "hash", "box.xy"])
    np.testing.assert_array_equal(served["age"], columns["age"])
    np.testing.assert_array_equal(np.concatenate(served["box_xy"]), [1, nan, 0.5])
    assert served["answer"] == ["yes", "3", "[1]"]
    assert served["hash"] == ["1", str(2**63 + 1), "3"]
    assert [re.findall("key '(.*)' of .* as text", x) for x in warnings(path)] == [
        ["answer"],
        ["hash"],
    ]
    with opened(path, select=["note"]) as dataset:
        assert decode(dataset, [1, 2])["note"] == ["NaN, ?", "2020-01-01"]
        with pytest.raises(BadRecordError, match="in note, the value is null"):
            decode(dataset, [0])


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_each_file_of_a_list_is_a_field(write, kind):
    rows = [{"views_file_names": ["p2.png", f"p{n % 2}.png"], "y": n} for n in range(70)]
    served = load(write(rows, f"metadata.{kind}"))
    assert list(served) == ["views", "views2", "y", "key"]
    np.testing.assert_array_equal(
        [served["views"][0], *served["views2"][:2]], [IMAGES[2], *IMAGES[:2]]
    )
    for place in (1, 69):
        uneven = [*rows[:place], {"views_file_names": ["p0.png"], "y": 0}]
        with pytest.raises(DatasetError, match="has 1 where the first row has 2"):
            load(write(uneven, f"uneven{place}.{kind}"), format="list")


def test_the_index_of_pandas_is_served_only_on_request(write):
    path = write([{"path": "p0.png", "y": 1, "__index_level_0__": 7}], "table.parquet")
    assert usual_fields(path) == ["image", "y"]
    assert load(path)["__index_level_0__"].tolist() == [7]


def test_metadata_in_csv_keeps_a_label_only_where_it_had_one(write, tmp_path):
    (tmp_path / "a.wav").write_bytes(silence(8))
    for text, fields in [
        ("file_name,text\np0.png,a\n", ["image", "label"]),
        ("file_name,answer\np0.png,1\np1.png,2\np2.png,no\n", ["image", "answer"]),
        ("file_name,text\np0,a\n", ["image", "text"]),
        ("file_name,transcription\na.wav,a\n", ["audio", "audio_length", "transcription"]),
    ]:
        assert usual_fields(write(text, "metadata.csv")) == fields


def test_a_folder_is_no_file(write, tmp_path):
    (tmp_path / "cats").mkdir()
    with pytest.raises(DatasetError, match=r"line 4 .* 'cats'"):
        load(write("p0.png,1\np1.png,1\np2.png,1\ncats,1\n"))


def test_encodings_are_named_or_given(write):
    text = "file,label\np0.png,猫\np1.png,狗\np2.png,汽车\n"
    path = write(text, encoding="gbk")
    assert load(path)["label"] == ["猫", "狗", "汽车"]
    assert "encoding gb18030" in warnings(path)[0]
    path = write("p0.png,кошка\n", encoding="cp1251")
    assert load(path, encoding="cp1251")["label"] == ["кошка"]
    assert warnings(path, encoding="cp1251") == []
    path = write("p0.png,a\n" * 40_000 + "p0.png,é\n", encoding="cp1252")
    with pytest.raises(DatasetError, match=r"line 40001 .* not text in the encoding utf-8"):
        load(path, encoding="utf-8")


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.parquet"])
def test_hugging_faces_metadata(write, name):
    objects = [
        {"bbox": [], "category": []},
        {"bbox": [[0, 1, 2, 3], [1, 1, 2.5, 2]], "category": [4, 5]},
    ]
    rows = [
        {"file_name": f"p{n}.png", "mask_file_name": "p2.png", "text": "a", "objects": objects[n]}
        for n in range(2)
    ]
    columns = load(write(rows, name))
    assert list(columns) == ["image", "mask", "text", "objects_bbox", "objects_category", "key"]
    np.testing.assert_array_equal(columns["mask"], [IMAGES[2]] * 2)
    assert [x.tolist() for x in columns["objects_bbox"]] == [x["bbox"] for x in objects]
    path = write([{"file_name": f"../{write('').parent.name}/p0.png"}], name)
    with pytest.raises(DatasetError, match="outside the table's folder"):
        load(path)
    assert len(load(path, root=path.parent)["image"]) == 1


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"file": "p1.png", "y": cat}', "line 3 .* cannot be read .Expecting value"),
        ('{"file": "p1.png"} {"y": 1}', "line 3 .* cannot be read .Extra data"),
        ('{"file": "p1.png", "y": 1', "line 3 .* not one whole object"),
        ('{"y": 1}', "line 3 .* names no file"),
        ('{"file": "gone.png", "y": 1}', "line 3 .* 'gone.png'"),
    ],
)
@pytest.mark.parametrize("block", [1, 1000])
def test_mistakes_in_json_lines_are_named(write, monkeypatch, line, reason, block):
    monkeypatch.setattr(lines, "_BLOCK_CHARACTERS", block)
    good = '{"file": "p0.png", "y": 1}\n'
    with pytest.raises(DatasetError, match=reason):
        load(write(f"{good}\n{line}\n{good}", "table.jsonl"))


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_blocks_change_nothing(write, tmp_path, monkeypatch, kind):
    rows = [
        {"file": f"./p{n % 3}.png", "caption": f'a "{n}"\nb' * (n % 4), "y": n if n < 30 else n / 4}
        for n in range(40)
    ]
    paths = [write(rows, f"{name}.{kind}") for name in ("whole", "parts")]
    prints = [fingerprint(paths[0]), fingerprint(paths[0], select=["caption", "y"])]
    monkeypatch.setattr(lines, "_BLOCK_CHARACTERS", 50)
    monkeypatch.setattr(index, "READ_WHOLE_BYTES", 16)
    assert prints == [fingerprint(paths[1]), fingerprint(paths[1], select=["caption", "y"])]
    columns = load(paths[1])
    assert columns["caption"] == [row["caption"] for row in rows]
    assert columns["y"].tolist() == [row["y"] for row in rows]


def test_parquet_paths_need_their_files(write, tmp_path):
    (tmp_path / "tables").mkdir()
    for part in range(2):
        write(ROWS[part : part + 1], f"tables/part-{part}.parquet")
    assert load(tmp_path / "tables")["key"] == ["p0.png", "p1.png"]
    path = tmp_path / "tables/part-1.parquet"
    assert load(path)["path"] == ["p1.png"]
    assert "set `root`" in warnings(path)[0]
    np.testing.assert_array_equal(load(path, root=tmp_path)["image"], IMAGES[1:2])
    assert load(write(ROWS, "t.parquet"), format="parquet")["path"][0] == "p0.png"


def test_the_path_of_a_struct_is_followed_only_from_a_root(write, tmp_path):
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    for content, expected in ((None, IMAGES[1]), (image_file(IMAGES[2], "png"), IMAGES[2])):
        column = pa.array([{"bytes": content, "path": "p1.png"}], kind)
        parquet.write_table(pa.table({"image": column, "y": [7]}), tmp_path / "t.parquet")
        columns = load(tmp_path / "t.parquet", root=tmp_path)
        np.testing.assert_array_equal(columns["image"], [expected])
        assert columns["y"].tolist() == [7]


def sound():
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.arange(80, dtype="<i2").tobytes())
    return content.getvalue()


def roles(path, **settings):
    with opened(path, **settings) as dataset:
        return {
            field.name: field.role for field in dataset.schema if field.role in ("audio", "video")
        }


@pytest.mark.parametrize(("role", "suffix"), [("audio", "wav"), ("video", "mp4")])
def test_tables_name_or_hold_audio_and_video(write, tmp_path, role, suffix):
    content = sound() if role == "audio" else video_bytes()
    (tmp_path / f"a b.{suffix}").write_bytes(content)
    tables = [
        write(f"a b.{suffix} two words\n", "list.txt"),
        write("id,y\na b,3\n"),
        write([{"file_name": f"a b.{suffix}"}], "metadata.jsonl"),
        write([{role: content}], "bytes.parquet"),
    ]
    features = {"info": {"features": {role: {"_type": role.title()}}}}
    table = pa.Table.from_pylist([{role: {"bytes": content, "path": "x"}}])
    described = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    parquet.write_table(described, tmp_path / "described.parquet")
    for path in [*tables, tmp_path / "described.parquet"]:
        assert roles(path) == {role: role}, path
    with opened(tables[0]) as dataset:
        assert decode(dataset.only(["label"]))["label"] == ["two words"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_in_memory_has_the_same_types(write, kind):
    rows = [{"file_name": "007", **row} for row in ROWS]
    table, said = read_table(write(rows, f"table.{kind}").read_bytes(), "it", None)
    assert (table.to_pylist(), said) == (rows, [])


@pytest.mark.parametrize(
    ("name", "select", "pinned"),
    [
        ("t.jsonl", None, "bfb684e0214628020ac7c403d3c2a603"),
        ("t.parquet", None, "bfb684e0214628020ac7c403d3c2a603"),
        ("t.csv", {"label": "y"}, "ee6a410b81907cb15917bbec03b2848f"),
    ],
)
def test_fingerprints_stay_as_saved_states_hold_them(write, tmp_path, name, select, pinned):
    (tmp_path / "a.ppm").write_bytes(b"P6 1 1 255\nabc")
    rows = [{"path": "a.ppm", "y": 3, "text": "a"}, {"path": "a.ppm", "y": 4, "text": "b"}]
    assert fingerprint(write(rows, name), select=select) == pinned


def test_a_loader_is_warned_once(write, caplog, capfd):
    with Loader(write("My set\np0.png 1\n"), 1, workers=1) as loader:
        next(iter(loader))
    assert (caplog.text + capfd.readouterr().err).count("as a title") == 1
