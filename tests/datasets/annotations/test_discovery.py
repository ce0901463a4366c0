import pytest

from dataserver.datasets.annotations.discovery import annotations_advice
from support.annotations import write_coco, write_image, write_text, write_voc, write_yolo


@pytest.mark.parametrize("place", ["", "images", "images/train"])
def test_yolo(tmp_path, place):
    path = write_yolo(tmp_path)
    assert f'pass format="yolo", or open {path}' in annotations_advice(tmp_path / place)


@pytest.mark.parametrize("place", ["", "JPEGImages"])
def test_voc(tmp_path, place):
    assert f"list in {write_voc(tmp_path).parent}" in annotations_advice(tmp_path / place)


def test_coco_names_the_file_of_the_folders_split(tmp_path):
    train = write_coco(tmp_path, name="annotations/instances_train2017.json", images="train2017")
    val = write_coco(tmp_path, name="annotations/instances_val2017.json", images="val2017")
    assert annotations_advice(tmp_path).endswith(f"open {train}")
    assert f'open {val} with root="{tmp_path}/val2017"' in annotations_advice(tmp_path / "val2017")


def test_other_files_are_not_annotations(tmp_path):
    write_coco(tmp_path)
    write_image(tmp_path / "photos/x.png")
    write_text(tmp_path / "photos/x.txt", "3 dogs, 2 cats and 1 owl")
    write_text(tmp_path / "photos/x.xml", "<x:xmpmeta/>")
    write_text(tmp_path / "photos/rows.json", '{"images": []}\n{"images": []}\n')
    assert annotations_advice(tmp_path / "photos") is None
