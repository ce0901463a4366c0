"""Annotations through a daemon: their form in a batch, and how transforms treat them."""

import numpy as np
import pytest

from dataserver_client import DatasetSpec, Loader
from dataserver_client import transforms as T
from support.annotations import write_coco, write_voc, write_yolo

OBJECTS = ["boxes", "labels", "masks", "keypoints", "area", "iscrowd", "category_id"]


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("coco"))


def batches(dataset, size, **options):
    with Loader(dataset, size, shuffle=False, workers=1, **options) as loader:
        return [
            batch._make([np.array(x) for x in c] if type(c) is list else np.array(c) for c in batch)
            for _ in range(2)  # The second epoch may come from the cache.
            for batch in loader
        ]


def test_objects_arrive_as_lists_even_if_all_rows_have_as_many(coco):
    assert batches(coco, 3)[0]._fields == ("image", "boxes", "labels")
    for options in ({}, {"ragged": ["image"]}):
        found = batches(coco, 1, fields=["image", *OBJECTS], transforms=[T.Resize(15)], **options)
        for batch, count in zip(found, [2, 0, 1] * 2, strict=True):
            assert [(type(x), len(x[0])) for x in batch[1:]] == [(list, count)] * len(OBJECTS)
            assert batch.masks[0].shape == (count, 15, 20)


def test_objects_can_be_padded(coco):
    options = {"ragged": "pad", "pad_value": {"labels": -1}}
    batch = batches(coco, 3, fields=["image", "boxes", "labels", "masks"], **options)[0]
    assert batch.labels.tolist() == [[1, 0], [-1, -1], [2, -1]]
    assert batch.boxes.shape == (3, 2, 4) and batch.boxes_size.tolist() == [2, 0, 1]
    assert batch.masks.shape == (3, 2, 30, 40)


@pytest.mark.parametrize("getter", ["default", None])
def test_all_that_belongs_to_a_box_is_dropped_with_it(coco, getter):
    steps = [T.CenterCrop(24), T.SanitizeBoundingBoxes(labels_getter=getter)]
    for batch in batches(coco, 3, fields=OBJECTS, transforms=steps):
        assert [[len(row) for row in column] for column in batch] == [[1, 0, 0]] * len(OBJECTS)
        assert batch.area[0].tolist() == [110.5] and batch.masks[0].any()
    (area,) = batches(coco, 3, fields=["area"], transforms=steps)[0]
    assert [len(row) for row in area] == [1, 0, 0]


def test_a_function_gets_a_stack_of_masks_for_any_number_of_objects(coco):
    def check(sample):
        assert sample["masks"].shape == (30, 40, len(sample["labels"]))
        return sample

    steps = [T.Python(check, input="sample"), T.Resize(15)]
    found = batches(coco, 1, fields=["boxes", "labels", "masks"], transforms=steps)
    assert [batch.masks[0].shape for batch in found] == [(n, 15, 20) for n in (2, 0, 1) * 2]
    assert {type(column) for batch in found for column in batch} == {list}


def test_each_view_has_objects_of_its_own(coco):
    views = T.Views(*[[T.CenterCrop(x), T.SanitizeBoundingBoxes()] for x in (24, (30, 40))])
    with Loader(coco, 3, shuffle=False, fields=["boxes", "area"], transforms=[views]) as loader:
        areas = next(iter(loader)).area
        assert [[len(row) for row in view] for view in areas] == [[1, 0, 0], [2, 0, 1]]


def test_formats_mix_by_the_names_of_their_classes(coco, tmp_path):
    sources = [
        coco,
        write_voc(tmp_path / "voc"),
        {"path": write_yolo(tmp_path / "y"), "split": "val"},
    ]
    spec = DatasetSpec(sources=sources, classes=["no", "person", "owl", "dog", "cat"])
    labels = batches(spec, 6)[0].labels
    assert [row.tolist() for row in labels] == [[3, 4], [], [2], [1, 3], [], [0]]
