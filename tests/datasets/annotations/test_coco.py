import json
import pickle
import shutil

import numpy as np
import pytest

from dataserver.codecs.images import all_pixels
from dataserver_client.errors import BadRecordError, DatasetError, UsageError
from support.annotations import HEIGHT, WIDTH, coco_document, write_coco, write_image, write_text
from support.reading import decode, fingerprint, load, opened, was_indexed


def listed(column):
    return [row.tolist() for row in column]


def test_each_image_has_its_objects(tmp_path):
    with opened(write_coco(tmp_path)) as dataset:
        got = decode(dataset)
        assert [x.name for x in dataset.schema if not x.on_request] == ["image", "boxes", "labels"]
        assert dataset.facts["classes"] == ["cat", "dog", "owl"]
        assert dataset.constants["category_ids"].tolist() == [1, 7, 90]
        assert dataset.keys(np.arange(3)) == ["a.png", "b.png", "c.png"]
    assert listed(got["boxes"]) == [[[4, 3, 20, 18], [36, 1, 38.5, 3]], [], [[2, 5, 4, 15]]]
    assert (got["boxes"][1].shape, got["boxes"][1].dtype) == ((0, 4), "float32")
    assert listed(got["labels"]) == [[1, 0], [], [2]]
    assert listed(got["category_id"]) == [[7, 1], [], [90]]
    assert listed(got["area"]) == [[110.5, 5], [], [20]]
    assert listed(got["iscrowd"]) == [[0, 0], [], [1]]
    assert got["image_id"].tolist() == [9, 3, 5]
    assert got["keypoints"][0].tolist() == [[[5, 6, 2], [0, 0, 0]], [[37, 2, 1], [0, 0, 0]]]
    assert got["keypoints"][1].shape == (0, 2, 3)
    assert [all_pixels(x).shape for x in got["masks"]] == [(HEIGHT, WIDTH, n) for n in (2, 0, 1)]


@pytest.mark.filterwarnings("ignore:__array__")
def test_masks_and_their_boxes_are_those_of_pycocotools(tmp_path):
    from pycocotools import mask
    from pycocotools.coco import COCO

    random, document = np.random.default_rng(0), coco_document()
    shapes = [
        [random.uniform(-8, 48, 2 * random.integers(3, 9)).round(1).tolist() for _ in range(parts)]
        for parts in [1, 2, 3] * 20
    ]
    for share in (0, 0.002, 0.1, 0.5, 0.99, 1):
        pixels = np.asfortranarray(random.random((HEIGHT, WIDTH)) < share, np.uint8)
        shapes.append({"size": [HEIGHT, WIDTH], "counts": mask.encode(pixels)["counts"].decode()})
    shapes.append(document["annotations"][1]["segmentation"])
    document["annotations"] = [
        {"id": n, "image_id": 9, "category_id": 1, "segmentation": x} for n, x in enumerate(shapes)
    ]
    path = write_coco(tmp_path, document)
    got, reference = load(path), COCO(str(path))
    expected = [reference.annToMask(each) for each in document["annotations"]]
    assert np.array_equal(all_pixels(got["masks"][0]), np.stack(expected, -1))
    for number in range(60, len(shapes)):
        x, y, width, height = mask.toBbox(mask.encode(expected[number]))
        assert got["boxes"][0][number].tolist() == [x, y, x + width, y + height]


@pytest.mark.parametrize(
    "shape",
    [
        {"size": [HEIGHT, WIDTH], "counts": "04"},
        {"size": [HEIGHT, WIDTH], "counts": [1300, -100]},
        {"size": [WIDTH, HEIGHT], "counts": [1200]},
        {"size": [HEIGHT, WIDTH], "counts": ""},
        [[0, 0, 1e12, 5, 5, 5]],
        [[0, 0, float("nan"), 5, 5, 5]],
        "text",
    ],
)
def test_a_damaged_segmentation_spoils_only_the_masks(tmp_path, shape):
    document = coco_document()
    document["annotations"][0]["segmentation"] = shape
    got = load(write_coco(tmp_path, document))
    assert len(got["boxes"][0]) == 2
    with pytest.raises(BadRecordError, match="segmentation of its object 0"):
        all_pixels(got["masks"][0])


def test_classes_numbers_the_labels_by_name(tmp_path):
    path = write_coco(tmp_path)
    with opened(path, classes=["background", "owl", "dog", "cat"]) as dataset:
        assert listed(decode(dataset)["labels"]) == [[2, 3], [], [1]]
        assert dataset.constants["category_ids"].tolist() == [-1, 90, 7, 1]
        assert dataset.fingerprint != fingerprint(path)
    assert fingerprint(path, classes=["cat", "dog", "owl", "more"]) == fingerprint(path)
    with pytest.raises(UsageError, match=r"\['owl'\], which `classes` does not name"):
        load(path, classes=["cat", "dog"])


def test_a_name_that_comes_twice_can_still_be_given_as_classes(tmp_path):
    document = coco_document()
    document["categories"] = [{"id": 0, "name": "dog"}, *document["categories"]]
    with opened(write_coco(tmp_path, document)) as dataset:
        assert dataset.facts["classes"] == ["dog (0)", "cat", "dog", "owl"]


def test_a_captions_file_has_a_record_for_each_caption(tmp_path, caplog):
    captions = [(9, "A dog."), (5, "Eulen, größer"), (9, "A cat.")]
    annotations = [{"image_id": id, "caption": text} for id, text in captions]
    got = load(
        write_coco(tmp_path, {"images": coco_document()["images"], "annotations": annotations})
    )
    assert list(got) == ["image", "text", "image_id", "key"]
    assert got["text"] == ["A dog.", "A cat.", "Eulen, größer"]
    assert got["key"] == ["a.png", "a.png", "c.png"]
    assert "images with no caption are left out (b.png)" in caplog.text


def test_the_habits_of_other_tools(tmp_path, caplog):
    document = coco_document()
    document["images"][0]["id"], document["images"][1]["id"] = "9", "frame-b"
    document["annotations"][0] |= {"category_id": "7", "bbox": ["20", 18, -16, -15], "iscrowd": "0"}
    document["annotations"][2] |= {"image_id": 9.0, "area": float("nan"), "segmentation": []}
    document["annotations"].append({"image_id": 77, "category_id": 1, "bbox": [1, 1, 2, 2]})
    document["predictions"] = [{"image_id": 9, "category_id": 1, "bbox": [1, 1, 2, 2]}]
    for image in document["images"]:
        image["file_name"] = f"C:\\data\\{image['file_name']}"
    got = load(write_coco(tmp_path, document))
    assert listed(got["boxes"])[0] == [[4, 3, 20, 18], [36, 1, 38.5, 3]]
    assert (listed(got["iscrowd"])[0], listed(got["area"])[0]) == ([0, 0], [110.5, 5])
    assert got["image_id"] == ["9", "frame-b", "5"]
    assert (
        "left out (image_id 77)" in caplog.text and "1 of 3 objects have only a box" in caplog.text
    )


def test_a_panoptic_file_gives_boxes_and_a_test_set_gives_none(tmp_path):
    document = coco_document()
    segments = [{"id": 4, "category_id": 7, "bbox": [4, 3, 16, 15]}]
    document["annotations"] = [{"image_id": 3, "file_name": "b.png", "segments_info": segments}]
    assert listed(load(write_coco(tmp_path, document))["labels"]) == [[], [1], []]
    del document["annotations"]
    assert listed(load(write_coco(tmp_path, document))["boxes"]) == [[], [], []]


@pytest.mark.parametrize("images", ["train2017", "images/train2017", "images", "annotations"])
def test_the_images_are_found_in_the_usual_places(tmp_path, images):
    path = write_coco(tmp_path, name="annotations/instances_train2017.json", images=images)
    for settings in ({}, {"root": tmp_path / images}):
        assert load(path, **settings)["key"] == ["a.png", "b.png", "c.png"]
    assert len(load(tmp_path, format="coco", split="train")["key"]) == 3


def test_images_in_two_places_or_in_none_need_root(tmp_path):
    path = write_coco(tmp_path / "set", images="images")
    shutil.copytree(tmp_path / "set/images", tmp_path / "set/data")
    with pytest.raises(DatasetError, match="set `root` to the right one"):
        load(path)
    (tmp_path / "set/data/b.png").unlink()
    with pytest.raises(DatasetError, match=r"'b\.png', but there is no such file.*`root`"):
        load(path, root=tmp_path / "set/data")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"bbox": [1, 2, 3]}, "annotation 1 is not valid"),
        ({"bbox": [1, 2, 3, float("inf")]}, "finite"),
        ({"category_id": 8}, "category_id 8"),
    ],
)
def test_a_bad_annotation_makes_its_image_a_bad_record(tmp_path, caplog, change, reason):
    document = coco_document()
    document["annotations"][1] |= change
    with opened(write_coco(tmp_path, document)) as dataset:
        assert len(decode(dataset, [0, 1])["boxes"]) == 2 and reason in caplog.text
        with pytest.raises(BadRecordError, match=reason):
            decode(dataset, [2])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (json.dumps(coco_document())[:-9], "is not valid JSON.*line 1"),
        ('{"annotations": [], "images": []}', 'lists no "images"'),
        (json.dumps(coco_document()).replace('"id": 3', '"id": 9'), "have the id 9"),
        (json.dumps(coco_document()).replace("image_id", "picture"), "no annotation in"),
    ],
)
def test_a_file_that_cannot_be_served_says_why(tmp_path, text, reason):
    with pytest.raises(DatasetError, match=reason):
        load(write_text(write_coco(tmp_path), text))


def test_the_index_is_kept_until_the_file_or_an_image_changes(tmp_path):
    path = write_coco(tmp_path / "set")
    assert was_indexed(path) and not was_indexed(path)
    before = fingerprint(path)
    assert fingerprint(shutil.copytree(path.parent, tmp_path / "copy") / path.name) == before
    write_text(path, path.read_text().replace("[4, 3, 16, 15]", "[5, 3, 16, 15]"))
    assert load(path)["boxes"][0][0, 0] == 5 and fingerprint(path) != before
    write_image(path.parent / "b.png", box=(0, 0, 9, 9))
    assert was_indexed(path)


def test_workers_get_no_annotations_with_the_decoder(tmp_path):
    document = coco_document()
    document["annotations"] *= 500
    with opened(write_coco(tmp_path, document)) as dataset:
        assert len(pickle.dumps(dataset.decoder())) < 2000
        assert len(dataset.only(["labels"]).reads(np.arange(3))) == 1


def test_real_files(real_data):
    with opened(real_data / "modern/coco/digits/train/_annotations.coco.json") as dataset:
        boxes = decode(dataset)["boxes"]
    assert (len(boxes), sum(map(len, boxes))) == (30, 155)
    assert boxes[0][0].tolist() == pytest.approx([62, 39, 126.44, 121.22])


def test_numbers_written_as_text(tmp_path):
    document = coco_document()
    document["annotations"][0]["area"] = "110.5"
    points = ["5", "6", "2", "9", "8", "1", "0", "0", "0"]
    document["annotations"][2] = {"image_id": "9", "category_id": "1", "keypoints": points}
    got = load(write_coco(tmp_path, document))
    assert got["area"][0].tolist() == [110.5, 8] and got["boxes"][0][1].tolist() == [5, 6, 9, 8]


def test_another_splits_images_are_not_taken(tmp_path):
    document = coco_document()
    for image in document["images"]:
        image["file_name"] = f"val/{image['file_name']}"
    path = write_coco(tmp_path, document, images="train")
    with pytest.raises(DatasetError, match="is for another split"):
        load(path, root=tmp_path / "train")
    assert len(load(path, root=(tmp_path / "train").rename(tmp_path / "valid"))["key"]) == 3
