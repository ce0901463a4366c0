"""Which files of a folder are its records: patterns, HEIC, audio, video and what is left out."""

import io
import re
import shutil

import numpy as np
import pillow_heif
import pytest

from dataserver_client import DatasetError, UsageError
from support.folders import served, silence, write_tree
from support.reading import fingerprint, load, opened
from support.videos import video_bytes

PHOTOS = {"cat/a.jpg": 1, "dog/a.PNG": 2}


@pytest.fixture
def install_heif(monkeypatch):
    def install(is_installed):
        monkeypatch.setattr("dataserver.codecs.heif.reads_heif", lambda: is_installed)

    return install


@pytest.fixture(scope="module")
def heic():
    file = io.BytesIO()
    pillow_heif.from_bytes("RGB", (16, 16), bytes([128]) * 768).save(file)
    return file.getvalue()


def pattern_in(text):
    return re.search(r'/[^ "]*/\*\*[^ "]*', text)[0]


@pytest.mark.parametrize("is_zipped", [False, True])
def test_pictures_that_are_left_out_are_counted(tmp_path, install_heif, is_zipped):
    install_heif(False)
    others = ["cat/1.HEIC", "dog/2.heic", "cat/3.CR2", "cat/4.nef", "dog/5.svg", "dog/6.nii.gz"]
    path = write_tree(tmp_path / "in", PHOTOS | dict.fromkeys([*others, "dog/7.mov"], "x"))
    path = shutil.make_archive(tmp_path / "a", "zip", path) if is_zipped else path
    columns, (heic, video, rest) = served(path)
    assert columns["image"] == [1, 2]
    assert "HEIC images are left out: 2 of" in heic and "`heif`" in heic
    assert "video files are left out: 1 of" in video
    assert all(x in rest for x in ("2 camera raw", "1 SVG", "1 NIfTI"))
    assert not served(path, ["label"])[1]  # The drop-in lists a folder in this way.


def test_a_folder_with_nothing_to_serve_names_what_it_has(tmp_path, install_heif, heic):
    install_heif(False)
    write_tree(tmp_path, {"IM0001": bytes(128) + b"DICM", "photo": heic})
    with pytest.raises(DatasetError, match=r"HEIC.*`heif`.*1 DICOM"):
        load(tmp_path)


def test_installing_the_extra_is_noticed_and_can_be_undone(tmp_path, install_heif, heic):
    write_tree(tmp_path, PHOTOS | {"cow/1.HEIC": heic})
    install_heif(False)
    before = fingerprint(tmp_path)
    install_heif(True)
    columns, (warning,) = served(tmp_path)
    assert columns["label"] == [0, 1, 2] and abs(columns["image"][1] - 128) < 3
    assert "HEIC" in warning and fingerprint(tmp_path) != before
    assert fingerprint(pattern_in(warning)) == before
    assert served(f"{tmp_path}/**/*") == (columns, [])


def test_the_extra_leaves_a_flat_folder_flat(tmp_path, heic):
    columns, (warning,) = served(write_tree(tmp_path, {"a.jpg": 1, "originals/a.heic": heic}))
    assert columns["image"] == [1] and "left out: originals/a.heic" in warning


def test_a_pattern_keeps_the_order_keys_and_labels_of_the_folder(tmp_path):
    names = ["a/1_x.png", "a/s/1_x.png", "a/1_y.png", "a-b/1_y.png", "c/1_x.png", "c/2_x.png"]
    top = write_tree(tmp_path / "[1]", dict.fromkeys(names, 1) | {"c/1_x.txt": "t", "c/1.svg": ""})
    whole = load(top)
    for pattern, chosen in {
        "**/*_x.png": [0, 1, 4, 5],
        "*/*_y.png": [2, 3],
        "{c,a}/1_?.png": [0, 2, 4],
        "a*/*.png": [0, 2, 3],
    }.items():
        columns, keys = load(f"{top}/{pattern}"), {names[n] for n in chosen}
        pairs = [x for x in zip(whole["key"], whole["label"], strict=True) if x[0] in keys]
        assert list(zip(columns["key"], columns["label"], strict=True)) == pairs
    assert served(f"{top}/c/*_x.png", ["image", "text"])[0]["text"] == ["t", ""]
    assert load([top / "c/2_x.png", top / "a/1_y.png"])["label"].tolist() == [0, 2]
    assert len(load([top / "c/2_x.png"] * 200)["key"]) == 1  # This is longer than any one path.
    write_tree(top, {"a-b/new/1_x.png": 1})
    assert len(load(f"{top}/**/*_x.png")["key"]) == 5
    with pytest.raises(DatasetError, match="matches no file"):
        load(f"{top}/**/*_z.png")
    with pytest.raises(UsageError, match="leave out `split`"):
        load(f"{top}/*/*.png", split="train")


@pytest.mark.parametrize(
    ("photo", "others"),
    [
        ("{0}/{0}_00{1}_leftImg8bit", "{0}/{0}_00{1}_gtFine_color {0}/{0}_00{1}_gtFine_labelIds"),
        ("{0}{1}", "{0}{1} {0}{1}_mask"),
        ("{1}", "edge_{1} mask_{1}"),
        ("{0}{1}", "edges/{0}{1} masks/{0}{1}"),
    ],
)
def test_a_zip_of_unequal_folders_names_the_pattern_to_use(tmp_path, photo, others):
    for n, town in enumerate(("ulm", "bonn", "ulm")):
        write_tree(tmp_path / "x", {photo.format(town, n) + ".png": n})
        names = enumerate(others.format(town, n).split())
        write_tree(tmp_path / "y", {f"{name}.png": n + 100 * kind for kind, name in names})
    with pytest.raises(DatasetError, match="2 kinds of file") as refusal:
        load(None, zip={"x": tmp_path / "x", "y": tmp_path / "y"})
    columns, _ = served(None, zip={"x": tmp_path / "x", "y": pattern_in(str(refusal.value))})
    assert sorted(zip(columns["x"], columns["y"], strict=True)) == [(0, 100), (1, 101), (2, 102)]


@pytest.mark.parametrize("format", [None, "zip", "gztar"])
def test_a_folder_of_audio(tmp_path, format):
    files = {"no/a.wav": silence(10), "yes/b.WAV": silence(20), "yes/c.wav": silence(30)}
    path = write_tree(tmp_path / "in", files | {"yes/x.trans.txt": "c SEA\nb BEE TOO\n"})
    write_tree(path, {"no/y.trans.txt": "a 1\n"})
    path = shutil.make_archive(tmp_path / "a", format, path) if format else path
    expected = {"audio_length": [10, 20, 30], "label": [0, 1, 1], "text": ["1", "BEE TOO", "SEA"]}
    assert served(path, list(expected)) == (expected, [])


def test_recordings_pair_up_and_have_transcripts(tmp_path):
    write_tree(tmp_path, {"x/a.wav": silence(1), "x/b.wav": silence(2), "x/b.lab": "bee"})
    write_tree(tmp_path, {"y/a.wave": silence(3), "y/b.wav": silence(4)})
    assert served(tmp_path / "x", ["text"])[0] == {"text": ["", "bee"]}
    parts = {"noisy": tmp_path / "x", "clean": tmp_path / "y"}
    columns, _ = served(None, ["noisy_length", "clean_length"], zip=parts)
    assert columns == {"noisy_length": [1, 2], "clean_length": [3, 4]}


def test_pictures_come_before_video_which_a_pattern_chooses(tmp_path):
    write_tree(tmp_path, {f"{x}/a.mp4": video_bytes(count=4) for x in ("jump", "run")})
    with opened(tmp_path, frames=2) as dataset:
        assert dataset.schema[0].role == "video" and dataset.facts["classes"] == ["jump", "run"]
        videos = dataset.fingerprint
    write_tree(tmp_path, {"jump/poster.png": 1, "run/poster.png": 2})
    columns, (warning,) = served(tmp_path)
    assert columns["image"] == [1, 2]
    with opened(pattern_in(warning), frames=2) as dataset:
        assert dataset.keys(np.arange(2)) == ["jump/a.mp4", "run/a.mp4"]
        assert dataset.fingerprint == videos
