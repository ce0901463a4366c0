"""A small downloaded annotation can run no code, and cannot take all memory or time."""

import os

import pytest

from dataserver.codecs.images import all_pixels
from dataserver_client.errors import BadRecordError, DatasetError
from support.annotations import coco_document, write_coco, write_text, write_voc, write_yolo
from support.reading import load, opened


def test_yaml_aliases_are_read_but_cannot_multiply(tmp_path):
    config = write_yolo(tmp_path)
    write_text(config, "train: &own images/train\nval: *own\nnames: [cat, dog]")
    assert len(load(config, split="val")["key"]) == 3
    levels = [f"x{n + 1}: &x{n + 1} [{', '.join([f'*x{n}'] * 9)}]" for n in range(3)]
    write_text(config, "\n".join([f"x0: &x0 {'a' * 9999}", *levels, "train: images", "names: *x3"]))
    with pytest.raises(DatasetError, match="once its aliases are filled in"):
        load(config)


def test_yaml_tags_run_nothing(tmp_path):
    config, made = write_yolo(tmp_path), tmp_path / "made"
    call = f"!!python/object/apply:os.mkdir [{made}]"
    write_text(config, f"{config.read_text()}download: {call}")
    assert len(load(config, split="train")["key"]) == 3 and not made.exists()


@pytest.mark.parametrize(
    ("entry", "words"),
    [("pipe", "not a regular file"), ("a/" * 3000, "no such folder"), (r'"~\0"', "no such folder")],
    ids=["pipe", "long", "null"],
)
def test_a_split_that_names_no_list_or_folder(tmp_path, entry, words):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DatasetError, match=words):
        load(write_text(tmp_path / "data.yaml", f"train: {entry}\nnc: 1"))


def test_links_that_multiply(tmp_path):
    for level in range(8):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / f"{level}/{name}").symlink_to(tmp_path / str(level + 1))
    with pytest.raises(DatasetError, match="more than 64 times"):
        load(write_text(tmp_path / "data.yaml", "train: 0\nnc: 1"))


def test_xml_entities_are_refused(tmp_path):
    path = write_voc(tmp_path)
    write_text(tmp_path / "Annotations/b.xml", '<!DOCTYPE a [<!ENTITY x "y">]><annotation/>')
    with pytest.raises(BadRecordError, match="ENTITY"):
        load(path)


def test_an_endless_outline_is_a_bad_record(tmp_path):
    document = coco_document()
    document["annotations"][0]["segmentation"] = [[-600, -600, 600, 600] * 500]
    masks = load(write_coco(tmp_path, document))["masks"]
    with pytest.raises(BadRecordError, match="outline is longer"):
        all_pixels(masks[0])


def test_one_objects_keypoints_cannot_multiply(tmp_path):
    document = coco_document()
    document["annotations"][1]["keypoints"] = [0] * 3 * 5000
    document["annotations"] += document["annotations"][:1] * 1000
    with pytest.raises(BadRecordError, match="5,000 keypoints"):
        load(write_coco(tmp_path, document))


def test_a_huge_file_is_not_read(tmp_path):
    path = write_coco(tmp_path)
    os.truncate(tmp_path / "b.png", 1 << 40)
    with pytest.raises(DatasetError, match=r"b\.png is over 2 GiB"), opened(path):
        pass
