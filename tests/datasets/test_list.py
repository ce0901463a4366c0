import numpy as np
import pytest

from dataserver_client.errors import DatasetError
from support.data import image_file, picture
from support.reading import decode, load, opened

NAMES = ["a.png", "b c 2.png", "sub/é.png", "d,e.PNG"]
LABELS = [3, -1, 200, 3]
IMAGES = [picture(seed, 5, 4) for seed in range(4)]


@pytest.fixture
def write(tmp_path):
    """Writes a list beside the images that it names."""
    (tmp_path / "sub").mkdir()
    for name, pixels in zip(NAMES, IMAGES, strict=True):
        (tmp_path / name).write_bytes(image_file(pixels, "png"))

    def write(text, encoding="utf-8", name="list.txt"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def lines(form, labels=LABELS):
    rows = enumerate(zip(NAMES, labels, strict=True))
    return "".join(form.format(name, label, number) for number, (name, label) in rows)


PLAIN = lines("{} {}\n")
VARIANTS = {
    "plain": PLAIN,
    "tabs": lines("{}\t{}\n"),
    "padded": lines("  {}   {} \t\n"),
    "quoted commas": lines('"{}", {}\n'),
    "bare commas": lines("{},{}\n"),
    "quoted spaces": lines('"{}" {}\n'),
    "semicolons": "sep=;\n" + lines("{};{};;\n") + ";;;\n",
    "title and header": "My training set\n\nfile,class\n" + lines('"{}","{}"\n'),
    "label first": lines("{1} {0}\n"),
    "row numbers": ",path,y\n" + lines('{2},"{0}",{1}\n'),
    "extra columns": "width;file;Label;note\n" + lines("5;{};{};fine\n"),
    "spreadsheet floats": lines("{}\t{}.0\n"),
    "comments": "# made today\n" + lines("{} {}\n# old.png 9\n"),
    "crlf and blanks": lines("\r\n{} {}\r\n"),
    "cr": PLAIN.replace("\n", "\r").rstrip(),
    "backslashes": PLAIN.replace("/", "\\"),
    "leading slash": lines("/{} {}\n"),
    "decomposed": PLAIN.replace("é", "e\u0301"),
}
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1"]


@pytest.mark.parametrize(
    ("variant", "encoding"),
    [*((name, "utf-8") for name in VARIANTS), *(("plain", encoding) for encoding in ENCODINGS)],
)
def test_ordinary_variations_give_the_same_records(write, variant, encoding):
    columns = load(write(VARIANTS[variant], encoding))
    assert columns["key"] == NAMES
    np.testing.assert_array_equal(columns["label"], np.array(LABELS, np.int64), strict=True)
    np.testing.assert_array_equal(columns["image"], IMAGES)


@pytest.mark.parametrize("form", ["{} {}\n", "{}\t{}\n", '"{}","{}"\n'])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_text_labels(write, form, encoding):
    labels = ["GRAND", "big dog, asleep", "café €", "007"]
    path = write(lines(form, labels), encoding)
    assert load(path)["label"] == labels
    with opened(path) as dataset:
        assert dataset.schema[1].kind == "text"


def test_numbers_can_be_kept_as_text(write):
    assert load(write("a.png 007\na.png 12\n"), format="text-list")["label"] == ["007", "12"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.png\nb c 2.png\n", np.zeros(2, np.int64)),
        ("a.png 128\na.png -129\n", np.array([128, -129])),
        ("a.png 0.5\na.png 2\n", np.array([0.5, 2], np.float32)),
        ("a.png 1 0 1\na.png 0 0 1\n", np.array([[1, 0, 1], [0, 0, 1]])),
        ("a.png,1,0\na.png,0,5\n", np.array([[1, 0], [0, 5]])),
    ],
)
def test_other_numeric_labels(write, text, expected):
    np.testing.assert_array_equal(load(write(text))["label"], expected, strict=True)


@pytest.mark.parametrize("separator", [" ", ", ", "\t"])
def test_two_paths_a_line(write, separator):
    columns = load(write(f"a.png{separator}b c 2.png\nsub/é.png{separator}a.png\n"))
    assert list(columns) == ["image", "image2", "key"]
    np.testing.assert_array_equal(columns["image"], [IMAGES[0], IMAGES[2]])
    np.testing.assert_array_equal(columns["image2"], [IMAGES[1], IMAGES[0]])


def test_names_need_no_suffix(write, tmp_path):
    (tmp_path / "a.png").rename(tmp_path / "first one")
    assert load(write("first one 4\n"))["label"] == [4]


def test_paths_start_at_root_or_the_list_or_the_working_directory(write, tmp_path, monkeypatch):
    path = write("a.png 1\n", name="sub/list.txt")
    with pytest.raises(DatasetError, match="set `root`"):
        load(path)
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(load(path)["image"], IMAGES[:1])
    with opened(path) as dataset:
        assert f"working directory, {tmp_path}; set `root`" in dataset.facts["warnings"][0]
    with opened(path, root=tmp_path) as dataset:
        assert "warnings" not in dataset.facts
    (tmp_path / "sub/a.png").write_bytes(image_file(IMAGES[1], "png"))
    np.testing.assert_array_equal(load(path)["image"], IMAGES[1:2])
    np.testing.assert_array_equal(load(path, root=tmp_path)["image"], IMAGES[:1])


def test_a_list_needs_no_working_directory(write, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert load(write("a.png 1\n"), format="list")["label"] == [1]


def test_only_the_files_of_wanted_fields_are_read(write):
    with opened(write("a.png sub/é.png 7\nsub/é.png a.png 8\n")) as dataset:
        second, labels = dataset.only(["image2"]), dataset.only(["label"])
        assert [len(each.reads(np.arange(2))) for each in (dataset, second, labels)] == [2, 1, 0]
        np.testing.assert_array_equal(decode(second)["image2"], [IMAGES[2], IMAGES[0]])
        assert decode(labels)["label"].tolist() == [7, 8]


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (['"one\n\n""two"""', "x", "y"], ['one\n\n"two"', "x", "y"]),
        (['"Stop', 'here"', '"No" he said'], ['"Stop', 'here"', '"No" he said']),
    ],
)
def test_quotation_marks_in_text_labels(write, cells, labels):
    text = "".join(f"{name}\t{cell}\n" for name, cell in zip(NAMES, cells, strict=False))
    assert load(write(text))["label"] == labels


def test_an_edited_list_is_read_again(write):
    assert load(write("a.png 1\n"))["label"] == [1]
    assert load(write("a.png 2\n"))["label"] == [2]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("gone.png 1\n" + PLAIN, "line 1 .* 'gone.png'"),
        ("a.pgn 1\n" + PLAIN, "line 1 .* 'a.pgn"),
        ("a.png 1\na.png 2\na.png oops\n", "line 3 .* 'oops'"),
        (PLAIN * 30 + "gone.png 1\n", "line 121 .* 'gone.png'"),
        (PLAIN + "a.png\n", "line 5 .* no label"),
        (PLAIN + "a.png 1O\n", "line 5 .* '1O'"),
        (PLAIN + "a.png 1 2\n", "line 5 .* '1 2'"),
        (PLAIN + "a.png 1.500\n", "line 5 .* write 1500 or 1.5000"),
        ("a.png;0,5\na.png;1,5\n", "line 1 .* '0,5'"),
        ("a.png,cat,train\na.png,dog,val\n", "2 columns that could be the label"),
        ("0,a.png\n1,a.png\n", "labels or row numbers"),
        ("a.png,1\n" * 70 + "a.png,1,2\n", "line 71 .* more columns"),
        ("Dear diary\n", "not an LMDB.*Dear diary"),
        ("", "no bytes"),
    ],
    ids=lambda value: value[-20:],
)
def test_mistakes_are_named(write, text, reason):
    with pytest.raises(DatasetError, match=reason):
        load(write(text))


def test_real_list_matches_the_database_made_from_it(real_data):
    listed = load(real_data / "lists/cats-cars-test_files.txt", root=real_data / "images/cats-cars")
    stored = load(real_data / "lmdb/cats-cars/test_lmdb")
    assert listed["key"] == [key.split("_", 1)[1] for key in stored["key"]]
    np.testing.assert_array_equal(listed["label"], stored["label"])
