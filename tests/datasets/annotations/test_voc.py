import shutil

import numpy as np
import pytest

from dataserver.codecs.images import all_pixels
from dataserver_client.errors import BadRecordError, DatasetError, UsageError
from support.annotations import voc_xml, write_image, write_text, write_voc
from support.arrays import with_palette, write_pictures
from support.reading import decode, fingerprint, load, opened


def test_a_splits_list(tmp_path):
    got = load(write_voc(tmp_path))
    assert got["key"] == ["a.jpg", "b.jpg"]
    assert [x.tolist() for x in got["boxes"]] == [[[4, 3, 20, 18], [1.5, 2, 9, 8]], []]
    assert [x.tolist() for x in got["labels"]] == [[2, 1], []]
    assert got["difficult"][0].tolist() == [0, 1]
    assert load(tmp_path / "ImageSets/Main/dog_train.txt")["key"] == got["key"]


def test_all_splits_have_the_same_classes(tmp_path):
    write_voc(tmp_path)
    for split in ("train", "val"):
        with opened(tmp_path, format="voc", split=split) as dataset:
            assert dataset.facts["classes"] == ["cat", "dog", "person"]
    with pytest.raises(UsageError, match=r"the splits \['train', 'val'\]"):
        load(tmp_path, format="voc")


def test_a_list_elsewhere_needs_root(tmp_path):
    write_voc(tmp_path / "voc")
    path = write_text(tmp_path / "some.txt", "c\na\n")
    for root in ("voc", "voc/JPEGImages"):
        assert load(path, root=tmp_path / root)["labels"][0].tolist() == [0]


@pytest.mark.parametrize("lines", ["a.jpg 3\nb.jpg 1\n", "a.jpg\nb.jpg\n", "a 3\nb 1\n"])
def test_a_list_of_files_or_labels_stays_a_list(tmp_path, lines):
    write_voc(tmp_path)
    for name in "ab":
        shutil.copy(tmp_path / f"JPEGImages/{name}.jpg", tmp_path / "JPEGImages" / name)
    places = ["own.txt", "ImageSets/Main/own.txt"]
    for path in (write_text(tmp_path / place, lines) for place in places):
        with opened(path, root=tmp_path / "JPEGImages") as dataset:
            assert dataset.format == "list"


def test_a_folder_with_the_files_side_by_side(tmp_path, caplog):
    write_voc(tmp_path)
    for name in "ac":
        shutil.move(tmp_path / f"Annotations/{name}.xml", tmp_path / "JPEGImages")
    shutil.rmtree(tmp_path / "Annotations")
    got = load(tmp_path / "JPEGImages", format="voc")
    assert [len(x) for x in got["boxes"]] == [2, 0, 1]
    assert "images with no XML file have no boxes (b.jpg)" in caplog.text


def test_a_size_of_zero_is_none_and_any_other_must_fit(tmp_path):
    path = write_voc(tmp_path).with_name("val.txt")
    write_text(tmp_path / "Annotations/c.xml", voc_xml(("cat", (20, 18, 4, 3)), size=(0, 0)))
    assert load(path)["boxes"][0].tolist() == [[4, 3, 20, 18]]
    write_text(tmp_path / "Annotations/c.xml", voc_xml(("cat", (8, 6, 40, 36)), size=(80, 60)))
    with pytest.raises(BadRecordError, match="is 40x30, but its annotation is for one of 80x60"):
        load(path)


@pytest.mark.parametrize("text", ["<annotation><object>", voc_xml(("cat", (1, 2, "", 4))), "<a/>"])
def test_a_damaged_file_is_a_bad_record(tmp_path, text):
    path = write_voc(tmp_path)
    write_text(tmp_path / "Annotations/b.xml", text)
    with opened(path) as dataset, pytest.raises(BadRecordError, match=r"b\.xml is not valid"):
        decode(dataset, [1])
    assert len(load(path.with_name("val.txt"))["boxes"]) == 1


def test_class_masks_are_offered_if_every_image_has_one(tmp_path):
    path = write_voc(tmp_path / "VOCdevkit/VOC2012")
    classes = np.zeros((30, 40), np.uint8)
    classes[3:18, 4:20], classes[0] = 15, 255
    write_pictures(path.parents[2], {"SegmentationClass/c.png": with_palette(classes)})
    assert "mask" not in load(path)
    before = fingerprint(path.with_name("val.txt"))
    got = load(tmp_path / "VOCdevkit", format="voc", split="val")
    assert np.array_equal(all_pixels(got["mask"][0])[..., 0], classes)
    write_pictures(path.parents[2], {"SegmentationClass/c.png": with_palette(classes // 2)})
    assert fingerprint(path.with_name("val.txt")) != before


def test_a_line_too_long_for_a_name_stays_a_list(tmp_path):
    write_voc(tmp_path)
    with opened(write_text(tmp_path / "own.txt", "JPEGImages/a.jpg " + "word " * 99)) as dataset:
        assert dataset.format == "list"


def test_a_name_with_no_image_is_an_error(tmp_path):
    with pytest.raises(DatasetError, match=r"line 2 of .* names 'z'"):
        load(write_text(write_voc(tmp_path), "a\nz\n"))


def test_real_files(real_data):
    got = load(real_data / "modern/voc/raccoons", format="voc")
    assert sum(map(len, got["boxes"])) == 17 and got["boxes"][0].tolist() == [[81, 88, 522, 408]]
    lists = real_data / "modern/voc/datumaro/ImageSets/Main"
    assert load(lists / "train.txt")["boxes"][0].tolist() == [[1, 2, 3, 4], [4, 5, 6, 7]]
    assert load(lists / "test.txt")["boxes"][0].shape == (0, 4)


def test_masks_of_colours_give_class_numbers(tmp_path):
    path = write_voc(tmp_path).with_name("val.txt")
    pixels = np.zeros((30, 40, 3), np.uint8)
    pixels[0, :3] = (192, 128, 128), (224, 224, 192), (0, 64, 128)
    write_pictures(tmp_path, {"SegmentationClass/c.png": pixels})
    assert all_pixels(load(path)["mask"][0])[0, :4, 0].tolist() == [15, 255, 20, 0]
    before = fingerprint(path)
    table = "# label:color_rgb:parts:actions\nbackground:0,0,0::\na:0,64,128::\nb:192,128,128::\n"
    write_text(tmp_path / "labelmap.txt", table)
    with pytest.raises(BadRecordError, match=r"#e0e0c0, .* in labelmap\.txt"):
        all_pixels(load(path)["mask"][0])
    write_text(tmp_path / "labelmap.txt", table + "c:224,224,192::\n")
    assert all_pixels(load(path)["mask"][0])[0, :4, 0].tolist() == [2, 3, 1, 0]
    assert fingerprint(path) != before


@pytest.mark.parametrize(
    ("name", "line", "format"),
    [
        ("ImageSets/Main/own.txt", "c.jpg", None),
        ("own.txt", "./JPEGImages/c.jpg ./Annotations/c.xml", "voc"),
    ],
)
def test_lists_that_name_whole_files(tmp_path, name, line, format):
    write_voc(tmp_path)
    got = load(write_text(tmp_path / name, line), format=format)
    assert got["key"] == ["c.jpg"] and got["boxes"][0].tolist() == [[4, 3, 20, 18]]


def test_folders_of_splits_agree_on_their_classes(tmp_path):
    for split, name in (("train", "dog"), ("valid", "cat"), ("train_other", "ant")):
        write_image(tmp_path / split / "a.jpg")
        write_text(tmp_path / split / "a.xml", voc_xml((name, (1, 2, 3, 4))))
    found = [load(tmp_path / x, format="voc")["labels"] for x in ("train", "valid")]
    assert np.array(found).tolist() == [[[1]], [[0]]]
