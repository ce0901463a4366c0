"""Whichever way up an image is served, its box, mask and keypoint lie on its white part."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from dataserver.codecs.images import all_pixels
from dataserver_client.errors import BadRecordError
from support.annotations import white_box, write_image, write_text
from support.reading import fingerprint, load


def annotate(folder, orientation, upright, size=None):
    path = write_image(folder / "a.png", (4, 3, 20, 38), (30, 40), orientation)
    with Image.open(path) as image:
        pixels = np.array(ImageOps.exif_transpose(image) if upright else image)
    x1, y1, x2, y2 = map(int, white_box(pixels))
    height, width = size or pixels.shape[:2]
    shapes = {"bbox": [x1, y1, x2 - x1, y2 - y1], "keypoints": [x1, y1, 2, x2 - 1, y2 - 1, 2]}
    shapes["segmentation"] = [[x1, y1, x2, y1, x2, y2, x1, y2]]
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": width, "height": height}],
        "annotations": [{"image_id": 1, "category_id": 1, **shapes}],
    }
    return write_text(folder / "instances.json", json.dumps(document))


def served_shape(path, **settings):
    got = load(path, **settings)
    box, points = white_box(got["image"][0]), got["keypoints"][0][0, :, :2]
    assert got["boxes"][0].tolist() == [box] == [white_box(all_pixels(got["masks"][0]) * 255)]
    assert [*points.min(axis=0), *points.max(axis=0) + 1] == box
    return got["image"][0].shape[:2]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_the_annotations_size_tells_which_way_up(tmp_path, orientation):
    path = annotate(tmp_path, orientation, upright=False)
    assert served_shape(path) == served_shape(path, exif_orientation="ignore") == (40, 30)
    assert served_shape(path, exif_orientation=True) == (30, 40)
    path = annotate(tmp_path, orientation, upright=True)
    assert served_shape(path) == served_shape(path, exif_orientation=True) == (30, 40)
    with pytest.raises(BadRecordError, match='leave out exif_orientation="ignore"'):
        load(path, exif_orientation="ignore")


def test_boxes_that_fit_only_upright_overrule_the_size(tmp_path):
    assert served_shape(annotate(tmp_path, 6, upright=True, size=(40, 30))) == (30, 40)


@pytest.mark.parametrize("orientation", [2, 3, 4])
@pytest.mark.parametrize("upright", [False, True])
def test_where_the_size_cannot_tell_the_user_must(tmp_path, orientation, upright):
    path = annotate(tmp_path, orientation, upright)
    with pytest.raises(BadRecordError, match=f"EXIF orientation {orientation}"):
        load(path)
    served_shape(path, exif_orientation=upright or "ignore")


def test_yolo_labels_are_for_the_upright_image(tmp_path):
    write_image(tmp_path / "a.png", (4, 3, 20, 18), (40, 30), 6)
    write_text(tmp_path / "a.txt", "0 0.65 0.3 0.5 0.4")
    got = load(tmp_path, format="yolo")
    assert got["boxes"][0].tolist() == [white_box(got["image"][0])]
    stored = {"format": "yolo", "exif_orientation": "ignore"}
    assert load(tmp_path, **stored)["image"][0].shape == (30, 40, 3)
    assert fingerprint(tmp_path, **stored) != fingerprint(tmp_path, format="yolo")
