"""Captions, metadata and other annotations that lie in a folder or in its archive."""

import io
import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest

from dataserver.tools.pack import pack
from dataserver_client import BadRecordError, DatasetError, DatasetSpec, Loader, UsageError
from support.folders import numbered_picture, served, silence, write_tree
from support.reading import fingerprint, opened
from support.shards import write_tar

PICTURES = {"a.png": 1, "b.png": 2, "c.png": 3}
ROWS = [{"file_name": f"{x}.png", "text": f"é {x}", "score": n} for n, x in enumerate("cab")]


def table(suffix, rows):
    if suffix == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows)
    if suffix == "csv":
        return "".join(",".join(map(str, x)) + "\n" for x in (rows[0], *map(dict.values, rows)))
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


@pytest.fixture(params=["folder", "zip", "tar"])
def write(request, tmp_path):
    """Writes files as a folder, or as an archive in which like files lie together."""

    def write(files):
        top = write_tree(tmp_path / "in/set", files)
        if request.param == "zip":
            return shutil.make_archive(tmp_path / "set", "zip", top.parent)
        names = sorted(files, key=lambda name: name[::-1])
        members = [(f"./set/{name}", (top / name).read_bytes()) for name in names]
        return write_tar(tmp_path / "set.tar", members) if request.param == "tar" else top

    return write


def test_captions_are_served_on_request(write):
    captions = {"x/a.txt": "one\r\n", "y/b.png.TXT": "zwölf\n".encode("utf-16"), "notes.txt": "no"}
    path = write({"x/a.png": 1, "y/b.png": 2, "y/c.png": 3, **captions})
    for _ in range(2):  # The second opening finds the indexes.
        columns, (warning,) = served(path)
        assert columns == {"image": [1, 2, 3], "label": [0, 1, 1]}
        assert 'fields=["image", "text"]' in warning
        columns, (warning,) = served(path, ["image", "text"])
        assert columns == {"image": [1, 2, 3], "text": ["one", "zwölf", ""]}
        assert "empty caption: 1 of 3 (y/c.png)" in warning
    columns, _ = served(path, select={"caption": "text", "x": "image"})
    assert list(columns.items()) == [("caption", ["one", "zwölf", ""]), ("x", [1, 2, 3])]


def test_captions_in_a_folder_of_their_own_need_distinct_names(write):
    files = {"images/a.png": 1, "images/b.png": 2, "captions/b.txt": "B", "captions/a.txt": "A"}
    assert served(write(files), ["image", "text"]) == ({"image": [1, 2], "text": ["A", "B"]}, [])
    with opened(write(files | {"more/a.png": 3})) as dataset:
        assert [field.name for field in dataset.schema] == ["image", "label"]


def test_annotations_leave_the_fingerprint_alone_unless_selected(tmp_path):
    plain = fingerprint(write_tree(tmp_path, PICTURES))
    write_tree(tmp_path, {"a.caption": "1", "metadata.csv": table("csv", ROWS)})
    assert fingerprint(tmp_path) == plain
    before = fingerprint(tmp_path, select=["image", "text"])
    write_tree(tmp_path, {"a.caption": "2", "metadata.csv": table("csv", ROWS).replace("é", "è")})
    assert fingerprint(tmp_path, select=["image", "text"]) not in (before, plain)
    columns, _ = served(tmp_path, ["text", "text_"])
    assert columns == {"text": ["è a", "è b", "è c"], "text_": ["2", "", ""]}


def test_annotations_change_no_fingerprint_of_what_is_made_of_a_folder(tmp_path):
    def fingerprints():
        return [
            fingerprint(tmp_path, kinds={"image": "mask"}),
            fingerprint(None, zip=[tmp_path, {"arrays": {"n": [1]}}]),
            fingerprint(None, zip={"image": tmp_path, "label": tmp_path}),
            fingerprint(None, sources=[tmp_path, tmp_path]),
        ]

    write_tree(tmp_path, {"a.png": 1})
    before = fingerprints()
    write_tree(tmp_path, {"a.txt": "A", "metadata.csv": "file_name,n\na.png,1\n"})
    assert fingerprints() == before


def test_the_encoding_of_captions_is_named(tmp_path, monkeypatch):
    text = "Ein schöner Käfer läuft über die Straße"
    write_tree(tmp_path, PICTURES | {"a.txt": "a", "b.txt": text.encode("cp1252"), "c.txt": "c"})
    columns, (warning,) = served(tmp_path, ["text"])
    assert columns["text"][1] == text and "cp1252" in warning
    assert served(tmp_path, ["text"], encoding="latin-1") == (columns, [])
    monkeypatch.setattr("dataserver.datasets.folder.captions._SAMPLED", 2)
    write_tree(tmp_path, {"a.txt": "again"})
    with pytest.raises(BadRecordError, match="cp1252"):
        served(tmp_path, ["text"])


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_metadata_offers_its_columns(write, suffix):
    path = write(PICTURES | {f"metadata.{suffix}": table(suffix, ROWS)})
    columns, (warning,) = served(path)
    assert columns == {"image": [1, 2, 3], "label": [0, 0, 0]}
    assert 'fields=["image", "text", "score"]' in warning
    expected = {"image": [1, 2, 3], "text": ["é a", "é b", "é c"], "score": [1, 2, 0]}
    assert served(path, list(expected)) == served(path, select=list(expected)) == (expected, [])


def test_metadata_in_split_folders(write):
    files = {"train/a.png": 1, "train/b.png": 2, "train/c.png": 3, "val/a.png": 4}
    files["train/metadata.jsonl"] = table("jsonl", ROWS)
    files["val/metadata.csv"] = "file_name,text,score\n./a.png,v,0.5\n"
    path = write(files)
    assert served(path, ["image", "text"], split="validation") == (
        {"image": [4], "text": ["v"]},
        [],
    )
    columns, (warning,) = served(path, ["image", "score"])
    assert columns == {"image": [1, 2, 3, 4], "score": [1, 2, 0, 0.5]} and "split=" in warning
    assert fingerprint(path, split="train") != fingerprint(path, split="val")
    with pytest.raises(UsageError, match="no split 'test'"):
        served(path, split="test")


def test_rows_that_do_not_match_the_pictures_need_select(write):
    rows = "file_name,text\nc.png,1st\ngone.png,x\na.png,2nd\nc.png,3rd\n"
    path = write(PICTURES | {"metadata.csv": rows})
    assert served(path)[0]["image"] == [1, 2, 3]
    with pytest.raises(UsageError, match=r"b\.png.*`select`"):
        served(path, ["image", "text"])
    columns, warnings = served(path, select=["image", "text"])
    assert columns == {"image": [1, 3, 3], "text": ["2nd", "1st", "3rd"]}
    assert "gone.png" in warnings[0] and "b.png" in warnings[1]
    with opened(path, select=["text"]) as dataset:
        assert dataset.length == 3


def test_metadata_names_further_pictures(tmp_path):
    rows = "file_name,edge_file_name\nphotos/b.png,edges/1.png\nphotos\\a.png,edges/2.png\n"
    files = {"photos/a.png": 1, "photos/b.png": 2, "edges/1.png": 20, "edges/2.png": 10}
    write_tree(tmp_path, files | {"metadata.csv": rows})
    assert served(tmp_path, select=["image", "edge"]) == ({"image": [1, 2], "edge": [10, 20]}, [])
    assert 'select=["image", "edge"]' in served(tmp_path)[1][0]
    with opened(tmp_path, select={"image": "image", "mask": "edge"}) as dataset:
        assert [field.kind for field in dataset.schema] == ["image", "mask"]


def test_metadata_beside_audio_is_no_table_of_its_own(tmp_path):
    rows = table("parquet", [{"file_name": "a.wav", "words": "hello"}])
    write_tree(tmp_path, {"a.wav": silence(5), "metadata.parquet": rows})
    expected = {"audio_length": [5], "words": ["hello"]}
    assert served(tmp_path, list(expected)) == (expected, [])


@pytest.mark.parametrize("order", [1, -1])
def test_an_archive_takes_an_encoding(tmp_path, order):
    picture, text = numbered_picture(1), "猫".encode("gbk")
    members = [("a.png", picture), *[("a.txt", text), ("b.png", picture)][::order], ("b.txt", text)]
    path = write_tar(tmp_path / "a.tar", members)
    assert served(path, ["text"], encoding="gbk") == ({"text": ["猫"] * 2}, [])


def test_a_label_column_corrects_only_a_flat_folder(tmp_path):
    flat = write_tree(tmp_path / "flat", {"a.png": 1, "metadata.csv": "file_name,label\na.png,7\n"})
    assert served(flat) == ({"image": [1], "label": [7]}, [])
    pack(DatasetSpec(flat), tmp_path / "lmdb")
    assert served(tmp_path / "lmdb", ["label"])[0] == {"label": [7]}
    for name, file, label in (("classes", "x/a.png", 7), ("words", "a.png", "cat")):
        rows = f"file_name,label\n{file},{label}\n"
        path = write_tree(tmp_path / name, {file: 1, "metadata.csv": rows})
        columns, (warning,) = served(path)
        assert columns["label"] == [0] and 'select=["image", "label"]' in warning
        assert served(path, select=["image", "label"]) == ({"image": [1], "label": [label]}, [])
        assert served(path, ["label_"])[0] == {"label_": [label]}


def test_damaged_metadata_stops_only_those_who_ask_for_it(write):
    path = write(PICTURES | {"metadata.jsonl": '{"file_name": "a.png", "text": "a"}\n{"file_'})
    columns, (warning,) = served(path)
    assert columns["image"] == [1, 2, 3] and "metadata.jsonl" in warning
    with pytest.raises(DatasetError, match=r"metadata\.jsonl"):
        served(path, select=["image", "text"])


def test_a_loader_learns_why_a_field_is_missing(tmp_path):
    write_tree(tmp_path, PICTURES | {"metadata.csv": "File,text\na.png,A\n"})
    for asked in ("fields", "select"):
        with pytest.raises(UsageError, match=r"unknown field 'text'.*metadata\.csv"):
            len(Loader(tmp_path, 1, workers=1, **{asked: ["image", "text"]}))


COCO = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [], "categories": []}
BOX = "0 0.5 0.5 0.2 0.2\n"
XML = "<annotation><filename>a.png</filename></annotation>"
OTHERS = {
    "COCO": {"images/a.png": 1, "annotations/instances.json": json.dumps(COCO)},
    "YOLO": {"images/a.png": 1, "labels/a.txt": BOX},
    "YOLO ": {"a.png": 1, "b.png": 2, "a.txt": BOX, "b.txt": ""},
    "VOC": {"JPEGImages/a.png": 1, "Annotations/a.xml": XML, "1.txt": "", "2.txt": ""},
    "labels.csv": {"train/17.png": 1, "labels.csv": "id,breed\n17,pug\n"},
    "train.txt": PICTURES | {"train.txt": "a.png 3\nb.png 4\n"},
}


@pytest.mark.parametrize("word", OTHERS)
def test_other_annotations_get_one_warning(write, word):
    path = write(OTHERS[word])
    (warning,) = served(path)[1]
    assert word in warning and "not served" in warning and "caption" not in warning


def test_the_advice_on_a_table_works(tmp_path):
    (warning,) = served(write_tree(tmp_path, OTHERS["labels.csv"]))[1]
    assert f'Loader("{tmp_path}/labels.csv", ..., root="{tmp_path}/train")' in warning


def test_stray_files_get_no_warning(write):
    strays = {"README.txt": "a.png is nice\n\nthe\nothers\ntoo", "log.csv": "step,loss\n1,0.5\n"}
    strays |= {"list.txt": "x/a.png\n", "metadata.csv": "author,year\nme,1999\n", "a.json": "{}"}
    assert served(write({"x/a.png": 1, "y/1.png": numbered_picture(2), **strays}))[1] == []


def test_zips_and_mixes_pass_fields_and_warnings_on(tmp_path):
    one = write_tree(tmp_path / "one", {"a.png": 1, "a.txt": "A", "a.svg": ""})
    two = write_tree(tmp_path / "two", {"a.png": 2, "metadata.csv": "file_name,depth\na.png,5\n"})
    columns, (warning,) = served(None, zip={"x": one, "text": one, "depth": two})
    assert columns == {"x": [1], "text": ["A"], "depth": [2]} and "SVG" in warning
    assert served(None, zip={"image": two, "depth": two})[0] == {"image": [2], "depth": [5]}
    extra = {"arrays": {"n": [9]}}
    assert served(None, zip=[two, extra])[0] == {"image": [2], "label": [0], "n": [9]}
    assert served(None, ["depth", "n"], zip=[two, extra]) == ({"depth": [5], "n": [9]}, [])
    assert len(served(None, sources=[one, two])[1]) == 3
    assert served(None, ["text"], sources=[one, one]) == ({"text": ["A", "A"]}, [])


def test_a_loader_is_warned_once_and_only_without_the_captions(tmp_path, caplog, capfd):
    write_tree(tmp_path, {"a.png": 1, "a.txt": "A"})
    with Loader(tmp_path, 1, workers=1) as plain:
        assert next(iter(plain))._fields == ("image", "label")
        assert (caplog.text + capfd.readouterr().err).count("not served") == 1
        caplog.clear()
        for caption in "AB":
            write_tree(tmp_path, {"a.txt": caption})
            with Loader(tmp_path, 1, workers=1, fields=["image", "text"]) as loader:
                assert [next(iter(loader)).text for _ in range(2)] == [[caption]] * 2
    assert not caplog.text


def test_a_real_folder_with_metadata(real_data):
    path = real_data / "modern/imagefolder/plots"
    columns, warnings = served(path, ["image", "ground_truth"], split="train")
    assert len(columns["image"]) == 20 and not warnings
    assert "Resourceful Frown" in columns["ground_truth"][0]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_one_table_may_describe_all_splits(write, suffix):
    pictures = {"train/a.png": 1, "train/b.png": 2, "test/a.png": 3}
    rows = [{"file_name": name, "text": name} for name in reversed(pictures)]
    path = write({**pictures, f"metadata.{suffix}": table(suffix, rows)})
    for split, numbers in (("train", [1, 2]), ("test", [3])):
        texts = [name for name in pictures if name.startswith(split)]
        assert served(path, ["image", "text"], split=split) == (
            {"image": numbers, "text": texts},
            [],
        )
    assert 'fields=["image", "text"]' in served(path, split="train")[1][0]


def test_each_file_of_a_list_is_a_field(write):
    rows = [{"views_file_names": ["c.png", "a.png"], "goal_file_name": "b.png"}]
    path = write({**PICTURES, "metadata.jsonl": table("jsonl", rows)})
    columns, _ = served(path, select=["views", "views2", "goal"])
    assert columns == {"views": [3], "views2": [1], "goal": [2]}


def test_lists_of_unequal_length_are_explained(write):
    rows = [{"file_names": ["a.png"]}, {"file_names": ["b.png", "c.png"]}]
    _, (warning,) = served(write({**PICTURES, "metadata.jsonl": table("jsonl", rows)}))
    assert "row 2 of" in warning and "has 2 where the first row has 1" in warning


def test_a_folder_called_images_is_no_class(tmp_path):
    rows = [{"file_name": "images/a.png", "label": 4, "text": "x"}]
    path = write_tree(tmp_path, {"images/a.png": 1, "metadata.csv": table("csv", rows)})
    columns, (warning,) = served(path)
    assert columns["label"] == [4] and 'fields=["image", "text"]' in warning


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ({"train/captions.txt": "image,caption\na.png,A dog .\nb.png,A cat .\n"}, "captions.txt"),
        ({"train/a.json": "{}", "train/b.json": "{}"}, "JSON files, such as a.json"),
        ({"train/all.json": '{"a.png": "A dog"}'}, "JSON files, such as all.json"),
        ({"train.csv": "id,breed\na,1\nb,0\n"}, 'train.csv", ..., root="'),
        ({"labels.csv": "id,breed\ntrain/a.png,1\n"}, 'labels.csv", ...)'),
        ({"train.csv": "id,breed\nx,1\n", "train/info.json": '{"year": 2020}'}, None),
    ],
)
def test_tables_and_json_files_get_one_warning(tmp_path, files, advice):
    write_tree(tmp_path, {"train/a.png": 1, "train/b.png": 2, **files})
    _, warnings = served(tmp_path / "train")
    assert [advice in warning for warning in warnings] == [True] * bool(advice)
