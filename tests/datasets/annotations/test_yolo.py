import shutil

import numpy as np
import pytest

from dataserver.codecs.images import all_pixels
from dataserver_client.errors import BadRecordError, DatasetError, UsageError
from support.annotations import write_image, write_text, write_yolo
from support.reading import decode, fingerprint, load, opened

A_BOXES = [[4, 3, 20, 18], [36, 12, 40, 18]]


def test_a_split_of_a_config(tmp_path):
    with opened(write_yolo(tmp_path), split="train") as dataset:
        got = decode(dataset)
        assert dataset.facts["classes"] == ["cat", "dog", "no"]
        assert not dataset.facts["warnings"]
    assert np.allclose(got["boxes"][0], A_BOXES) and got["boxes"][0].max() == 40
    assert [x.tolist() for x in got["labels"]] == [[1, 0], [], []]
    assert [x.shape for x in got["boxes"][1:]] == [(0, 4), (0, 4)]
    assert load(tmp_path / "data.yaml", split="validation")["key"] == ["images/val/d.png"]


@pytest.mark.parametrize("has_config", [True, False])
def test_splits_are_never_joined(tmp_path, has_config):
    path = write_yolo(tmp_path)
    write_image(tmp_path / "runs/train/results.png")
    has_config or path.unlink()
    with pytest.raises(UsageError, match="has the splits"):
        load(tmp_path, format="yolo")
    assert len(load(tmp_path, format="yolo", split="train")["key"]) == 3


def test_a_splits_folder_finds_its_labels_and_classes(tmp_path):
    write_yolo(tmp_path)
    with opened(tmp_path / "images/val", format="yolo", classes=["no"]) as dataset:
        assert decode(dataset)["labels"][0].tolist() == [0]


@pytest.mark.parametrize(
    "lines",
    [
        "train: ../images/train",
        "train: /content/old/images/train/",
        "path: /gone\ntrain: images\\train",
        "path: images\ntrain: [train]",
        "train: train.txt",
    ],
)
def test_paths_as_other_computers_left_them(tmp_path, lines):
    path = write_yolo(tmp_path / "set")
    write_image(tmp_path / "images/train/other.png")
    names = ["./images/train/a.png", "data/images/train/b.png", f"{path.parent}/images/train/c.png"]
    write_text(path.parent / "train.txt", "\n".join(names))
    got = load(write_text(path, f"{lines}\nnc: 2\nnames: ['cat', 'dog']\n"))
    assert got["key"] == [f"images/train/{name}.png" for name in "abc"]
    assert np.allclose(got["boxes"][0], A_BOXES)


def test_darknet_has_its_labels_beside_the_images(tmp_path):
    write_image(tmp_path / "obj/a.jpg")
    write_text(tmp_path / "obj/a.txt", "1.0\t0,3 0,35 0,4 0,5\r\n\r\n")
    with opened(tmp_path, format="yolo") as dataset:
        assert dataset.facts["classes"] == ["0", "1"]
    with opened(tmp_path, format="yolo", classes=["cat", "dog"]) as dataset:
        assert decode(dataset)["labels"][0].tolist() == [1]
    write_text(tmp_path / "obj.names", "ant\nbee\n")
    write_text(tmp_path / "train.txt", "data/obj/a.jpg\n")
    for path in (tmp_path, tmp_path / "obj", tmp_path / "train.txt"):
        with opened(path, format="yolo") as dataset:
            assert dataset.facts["classes"] == ["ant", "bee"]
            assert np.allclose(decode(dataset)["boxes"][0], A_BOXES[:1])


def test_a_polygon_gives_a_box_and_a_mask(tmp_path):
    path = write_yolo(tmp_path)
    write_text(tmp_path / "labels/val/d.txt", "1 0.1 0.1 0.5 0.1 0.5 0.6 0.1 0.6\n")
    got = load(path, split="val")
    assert np.allclose(got["boxes"][0], A_BOXES[:1])
    assert np.array_equal(all_pixels(got["masks"][0]) * 255, got["image"][0][..., :1])


@pytest.mark.parametrize("flag", [[], [2]])
def test_keypoints_are_in_pixels(tmp_path, caplog, flag):
    path = write_yolo(tmp_path)
    line = " ".join(map(str, [1, 0.3, 0.35, 0.4, 0.5, *[0.2, 0.2, *flag, 0.4, 0.5, *flag] * 2]))
    write_text(tmp_path / "labels/val/d.txt", f"{line}\n{line}\n")
    with opened(path, split="val"):
        assert "give `kpt_shape`" in caplog.text
    write_text(path, path.read_text() + f"kpt_shape: [4, {2 + len(flag)}]\n")
    got = load(path, split="val")
    assert np.allclose(got["boxes"][0], A_BOXES[:1] * 2)
    assert got["keypoints"][0].tolist() == [[[8, 6, *flag], [16, 15, *flag]] * 2] * 2


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("1 12 10 16 15", "far outside 0 to 1"),
        ("1 nan 0.5 0.1 0.1", "far outside 0 to 1"),
        ("3 0.5 0.5 0.1 0.1", "the class 3, but the dataset's classes are 0 to 2"),
        ("dog 0.5 0.5 0.1 0.1", "not a line of numbers"),
        ("1 0.5 0.5 0.1 0.1 0.93", "has 6 numbers"),
    ],
)
def test_a_bad_line_makes_a_bad_record(tmp_path, caplog, line, reason):
    path = write_yolo(tmp_path)
    write_text(tmp_path / "labels/train/b.txt", f"0 0.5 0.5 0.1 0.1\n{line}\n")
    with opened(path, split="train") as dataset:
        assert reason in caplog.text
        with pytest.raises(BadRecordError, match=rf"line 2 of b\.txt .*{reason}"):
            decode(dataset, [1])
    write_text(tmp_path / "labels/train/a.txt", line)
    with pytest.raises(DatasetError, match=reason):
        load(path, split="train")


def test_labels_that_are_not_found_are_not_taken_for_background(tmp_path, caplog):
    path = write_yolo(tmp_path)
    (tmp_path / "labels/train/b.txt").rename(tmp_path / "labels/train/b.png.txt")
    load(path, split="train")
    assert "label files of no image are left out (b.png.txt)" in caplog.text
    shutil.rmtree(tmp_path / "labels/train")
    with pytest.raises(DatasetError, match=r"no image has a label file.*labels/train"):
        load(path, split="train")


def test_edits_are_noticed(tmp_path):
    path = write_yolo(tmp_path)
    seen = {fingerprint(path, split="train")}
    for name in ("b", "c"):  # One file is there already, and the other is new.
        write_text(tmp_path / f"labels/train/{name}.txt", "2 0.5 0.5 0.1 0.1\n")
        seen.add(fingerprint(path, split="train"))
    write_image(tmp_path / "images/train/e.png")
    assert len(seen) == 3
    assert [x.tolist() for x in load(path, split="train")["labels"]] == [[1, 0], [2], [2], []]


def test_real_files(real_data):
    got = load(real_data / "modern/yolo/barcodes/data.yaml", split="test")
    assert [len(x) for x in got["boxes"]] == [1] * 17
    assert load(real_data / "modern/yolo/darknet", format="yolo")["labels"][0].tolist() == [2, 4]


def test_keypoints_in_pixels_are_a_bad_record(tmp_path):
    config = write_text(write_yolo(tmp_path), "val: images/val\nnc: 1\nkpt_shape: [1, 3]")
    write_text(tmp_path / "labels/val/d.txt", "0 0.5 0.5 0.2 0.2 20 15 0")
    assert load(config)["keypoints"][0].shape == (1, 1, 3)
    write_text(tmp_path / "labels/val/d.txt", "0 0.5 0.5 0.2 0.2 20 15 2.0")
    with pytest.raises(BadRecordError, match="keypoints far outside"):
        load(config)


def test_a_folder_with_no_labels_gets_a_warning(tmp_path):
    config = write_yolo(tmp_path)
    write_image(tmp_path / "images/train/night/e.png")
    with opened(config, split="train") as dataset:
        (warning,) = dataset.facts["warnings"]
    assert warning.endswith("served as background (images/train/night)")


@pytest.mark.parametrize("text", ["Val: images/val\nnc: 3", "val: images/val"])
def test_a_config_with_a_capital_or_without_classes(tmp_path, text):
    config = write_text(write_yolo(tmp_path), text)
    assert load(config, split="val")["labels"][0].tolist() == [2]


@pytest.mark.parametrize(("entry", "warns"), [("night/images/train", 1), ("../images/train", 0)])
def test_a_split_that_is_found_only_by_its_end_gets_a_warning(tmp_path, entry, warns):
    write_text(path := write_yolo(tmp_path), f"train: {entry}\nnames: [cat, dog, no]")
    with opened(path) as dataset:
        assert len([x for x in dataset.facts["warnings"] if f"{entry} as " in x]) == warns
