import os
import pickle

import numpy as np
import pytest

from dataserver_client.errors import BadRecordError, DatasetError
from support.data import image_file, picture, write_folder, write_values
from support.reading import decode, load, opened

PIXELS = picture(0, 8, 6)


def put(top, *names, content=None):
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(image_file(PIXELS, "png") if content is None else content)


def test_order_and_classes_follow_image_folder(tmp_path):
    names = [
        *("10/a.jpg", "2/B.JPG", "2/a.jpeg", "2/z.png", "2/sub/x.png", "2/sub-2/x.png"),
        *("2/sub/deep/x.png", "Zebra/10.png", "Zebra/9.png", "ant/é x.png"),
    ]
    put(tmp_path, *reversed(names))
    columns = load(tmp_path)
    assert columns["key"] == names
    assert columns["label"].tolist() == [0, 1, 1, 1, 1, 1, 1, 2, 2, 3]
    assert columns["label"].dtype == np.int64
    np.testing.assert_array_equal(columns["image"], [PIXELS] * 10)
    with opened(tmp_path) as dataset:
        assert dataset.facts["classes"] == ["10", "2", "Zebra", "ant"]


def test_torchvision_agrees(tmp_path):
    datasets = pytest.importorskip("torchvision.datasets")
    put(tmp_path, "b/a.jpg", "b/s/x.png", "b/s-2/x.png", "b/s/t/x.png", "B/Z.PNG", "a b/1.bmp")
    columns = load(tmp_path)
    ours = zip((str(tmp_path / key) for key in columns["key"]), columns["label"], strict=True)
    assert list(ours) == datasets.ImageFolder(tmp_path).samples


def test_flat_folder_has_zero_labels(tmp_path):
    (write_folder(tmp_path, 3, classes=0) / "empty").mkdir()
    assert load(tmp_path)["label"].tolist() == [0, 0, 0]


def test_litter_is_skipped_and_links_are_followed(tmp_path, caplog):
    top = tmp_path / "top"
    put(top, "a/1.png", "a/no_suffix", "c/1.png", "loose.png", "a/1.png.bak", "a/._1.png")
    put(top, ".ipynb_checkpoints/1.png", "__MACOSX/a/._1.png", "a/.hidden/1.png")
    put(top, "a/Thumbs.db", "a/README", "notes.txt", content=b"text")
    put(tmp_path, "outside/1.png")
    write_values(top / "a_lmdb", [b"value"])
    os.mkfifo(top / "a/pipe.png")
    (top / "b").mkdir()
    links = {"d": "../outside", "c/2.png": "1.png", "c/up": "..", "c/3.png": "gone", "c/me": "me"}
    for name, target in links.items():
        (top / name).symlink_to(target)
    columns = load(top)
    assert columns["key"] == ["a/1.png", "a/no_suffix", "c/1.png", "c/2.png", "d/1.png"]
    assert columns["label"].tolist() == [0, 0, 2, 2, 3]
    for warned in ("numbers: b", "left out: loose.png", "left out: c/3.png"):
        assert warned in caplog.text


def test_a_name_that_is_not_utf8_has_a_printable_key(tmp_path):
    put(tmp_path, os.fsdecode(b"caf\xe9/1.png"))
    assert load(tmp_path)["key"] == ["caf\\xe9/1.png"]


def test_an_empty_file_is_a_bad_record(tmp_path):
    put(write_folder(tmp_path, 1, classes=0), "empty.jpg", content=b"")
    with opened(tmp_path) as dataset:
        assert len(decode(dataset, [0])["image"]) == 1
        with pytest.raises(BadRecordError, match="empty"):
            decode(dataset, [1])


def test_folder_without_images_says_what_it_holds(tmp_path):
    with pytest.raises(DatasetError, match="holds no images"):
        load(tmp_path)
    write_values(tmp_path / "train_lmdb", [b"value"])
    with pytest.raises(DatasetError, match="databases in it: train_lmdb"):
        load(tmp_path)


def test_decoder_does_not_grow_with_the_files(tmp_path):
    put(tmp_path, *(f"{n % 2}/{n}.png" for n in range(1000)), content=b"x")
    with opened(tmp_path) as dataset:
        assert len(pickle.dumps(dataset.decoder())) < 600
