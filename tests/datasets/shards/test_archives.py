"""Zip archives and tars of pictures, which are served as their folders would be."""

import shutil
import tarfile
import zipfile

import numpy as np
import pytest

from dataserver_client import BadRecordError, DatasetError, UsageError
from support.folders import served, silence, write_tree
from support.reading import decode, load, opened
from support.routes import assert_same
from support.shards import picture, write_tar, write_zip

NAMES = ["dog/b.jpg", "cat/cat.1.JPEG", "cat/cat.0.png", "cat-2/z.jpg", "cat/a/0.jpg", "dog/é.jpg"]
MEMBERS = [(name, picture(n)) for n, name in enumerate(NAMES)]
WRITERS = {
    "zip": write_zip,
    "deflated": lambda path, members: write_zip(path, members, zipfile.ZIP_DEFLATED),
    "tar": write_tar,
    "tgz": lambda path, members: write_tar(path, members, "w:gz"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets") / "pets"
    for name, content in [*MEMBERS, ("README.txt", b""), ("cat/._a.jpg", b""), ("x.jpg", b"")]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "bird").mkdir()
    return folder


@pytest.mark.parametrize("format", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("classes", [None, ["dog", "ant", "cat-2", "cat"]])
def test_an_archive_is_its_folder(tmp_path, folder, format, wrapped, classes):
    place = (folder.parent, "pets") if wrapped else (folder,)
    archive = shutil.make_archive(tmp_path / "a", format, *place)
    assert_same(load(archive, classes=classes), load(folder, classes=classes))
    with opened(archive, classes=classes) as ours, opened(folder, classes=classes) as theirs:
        for fact in ("classes", "warnings"):
            assert ours.facts[fact] == theirs.facts[fact]


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_several_archives_are_one_folder(tmp_path, write):
    write(tmp_path / "0.part", MEMBERS[:3])
    write(tmp_path / "1.part", MEMBERS[3:])
    assert_same(load(tmp_path / "*.part"), load(write(tmp_path / "all", MEMBERS)))
    with opened(tmp_path / "all", select={"y": "label"}) as dataset:
        assert not dataset.reads(np.arange(6))
        assert decode(dataset)["y"].tolist() == [0, 0, 0, 1, 2, 2]
    with pytest.raises(UsageError, match=r"cat-2.*does not name"):
        load(tmp_path / "all", classes=["cat", "dog"])


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_lone_class_keeps_its_label(tmp_path, write):
    path = write(tmp_path / "a", [("dog/a.jpg", picture(0))])
    assert load(path, classes=["cat", "dog"])["label"].tolist() == [1]


def test_dots_in_names_do_not_make_samples(tmp_path):
    members = [(f"{x}/{x}.{n}.jpg", picture(n)) for x in ("cat", "dog") for n in range(3)]
    assert load(write_tar(tmp_path / "a", members))["label"].tolist() == [0, 0, 0, 1, 1, 1]


def test_format_overrides_the_kind_of_tar(tmp_path):
    members = [(f"{x}/a.{y}", picture(0)) for x in ("cat", "dog") for y in ("jpg", "xml")]
    path = write_tar(tmp_path / "a", members)
    assert list(load(path)) == ["image", "xml", "key"]
    assert load(path, format="tar")["label"].tolist() == [0, 1]
    path = write_tar(tmp_path / "b", members[::2])
    assert list(load(path, format="webdataset")) == ["image", "key"]


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_names_never_lead_outside(tmp_path, write):
    (tmp_path / "in").mkdir()
    members = [*MEMBERS, ("../out.jpg", picture(9)), ("cat/../../out.jpg", picture(9))]
    with opened(write(tmp_path / "in/a", members)) as dataset:
        assert dataset.length == 6 and dataset.facts["classes"] == ["cat", "cat-2", "dog"]
        assert "lead outside" in dataset.facts["warnings"][0]
    assert sorted(x.name for x in tmp_path.rglob("*")) == ["a", "in"]


def test_links_are_not_followed(tmp_path):
    (tmp_path / "private.jpg").write_bytes(picture(0))
    with tarfile.open(write_tar(tmp_path / "a", MEMBERS), "a") as archive:
        link = tarfile.TarInfo("cat/link.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "private.jpg")
        archive.addfile(link)
    with zipfile.ZipFile(write_zip(tmp_path / "b", MEMBERS), "a") as archive:
        link = zipfile.ZipInfo("cat/link.jpg")
        link.external_attr = 0o120777 << 16
        archive.writestr(link, str(tmp_path / "private.jpg"))
    for name in "ab":
        with opened(tmp_path / name) as dataset:
            assert dataset.length == 6 and "links are left out" in dataset.facts["warnings"][0]


def test_faults_of_a_zip(tmp_path):
    path = write_zip(tmp_path / "a.zip", MEMBERS[:1])
    content = path.read_bytes()
    path.write_bytes(content[:-30])
    with pytest.raises(DatasetError, match=r"a\.zip is cut short"):
        load(path)
    path.write_bytes(content[:900] + b"damage" + content[906:])
    with pytest.raises(BadRecordError, match="checksum"):
        load(path)
    with pytest.raises(DatasetError, match="method 12; unpack"):
        load(write_zip(path, MEMBERS, zipfile.ZIP_BZIP2))
    with pytest.raises(DatasetError, match="holds no images"):
        load(write_zip(path, [("a.txt", b"")]))
    with pytest.raises(BadRecordError, match="unpacks to more than"):
        load(write_zip(path, [("a.jpg", bytes(65 << 20))], zipfile.ZIP_DEFLATED))


def test_a_real_zip(real_data):
    columns = load(real_data / "modern/zip/cats-dogs/dummy_data.zip")
    assert columns["label"].tolist() == [0] * 5 + [1] * 5 and columns["key"][3] == "Cat/4.jpg"
    assert columns["image"][3].shape == (375, 500, 3)


def test_a_folder_of_audio_stays_one_beside_an_archive(tmp_path):
    write_tree(tmp_path, {"a.wav": silence(1), "b.wav": silence(2)})
    write_zip(tmp_path / "covers.zip", MEMBERS)
    assert served(tmp_path, ["audio_length"])[0] == {"audio_length": [1, 2]}
