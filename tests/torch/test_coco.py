"""A COCO file gives what torchvision's own dataset gives through the same v2 transforms."""

import pytest
from torchvision import datasets
from torchvision.transforms import v2

import torch
from dataserver_client import BadRecordError, Loader
from support.annotations import coco_document, write_coco

FIELDS = ["image", "boxes", "masks", "category_id", "area"]


class Unchanged(v2.Transform):
    """A class of the user's own runs as Python, on the whole sample."""

    def transform(self, value, params):
        return value


@pytest.mark.parametrize("first", [[], [Unchanged()]], ids=["built in", "after Python"])
def test_coco_equals_torchvisions(tmp_path, first):
    document = coco_document()
    del document["images"][1]  # torchvision gives an image with no object no boxes at all.
    document["images"].reverse()  # It also sorts the images by their ids.
    path = write_coco(tmp_path, document)
    flip = v2.RandomHorizontalFlip(1)
    steps = v2.Compose(
        [*first, v2.CenterCrop((28, 32)), flip, v2.SanitizeBoundingBoxes(min_size=3)]
    )
    coco = datasets.CocoDetection(tmp_path, path, transforms=v2.Compose([v2.ToImage(), steps]))
    theirs = datasets.wrap_dataset_for_transforms_v2(coco, ["boxes", "masks", "labels"])
    with Loader(path, 2, shuffle=False, fields=FIELDS, transforms=steps, output="torch") as loader:
        ours = next(iter(loader))
        assert {type(column) for column in ours[1:]} == {list}
        assert [len(area) for area in ours.area] == [0, 1]
        for row, (image, target) in enumerate(theirs[n] for n in range(2)):
            assert torch.equal(ours.image[row], image)
            assert torch.equal(ours.boxes[row], target["boxes"].float())
            assert torch.equal(ours.masks[row], target["masks"])
            assert torch.equal(ours.category_id[row], target["labels"])


def test_a_step_that_would_leave_entries_behind_is_refused(tmp_path):
    steps = [v2.CenterCrop(24), v2.RandomApply([v2.SanitizeBoundingBoxes()], 1)]
    loader = Loader(write_coco(tmp_path), 3, fields=FIELDS, transforms=steps)
    with (
        loader,
        pytest.raises(BadRecordError, match="drops boxes, but not their entries in 'area'"),
    ):
        next(iter(loader))


def test_keypoints_keep_their_visibility_through_torchvisions_steps(tmp_path):
    path, fields = write_coco(tmp_path), ["image", "boxes", "labels", "keypoints"]
    steps = [v2.RandomAffine((0, 0)), v2.RandomHorizontalFlip(1), v2.CenterCrop((30, 24))]
    steps += [v2.SanitizeBoundingBoxes()]
    with Loader(path, 3, shuffle=False, fields=fields, transforms=steps, output="torch") as loader:
        points = next(iter(loader)).keypoints
        assert [x.shape for x in points] == [(1, 2, 3), (0, 2, 3), (0, 2, 3)]
        torch.testing.assert_close(points[0], torch.tensor([[[26.0, 6, 2], [31, 0, 0]]]))
    loader = Loader(path, 3, fields=fields, transforms=[Unchanged()])
    with loader, pytest.raises(BadRecordError, match="keypoints of two numbers"):
        next(iter(loader))
