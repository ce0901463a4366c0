"""Masks, boxes and keypoints move with the picture, as in torchvision's v2."""

import numpy as np
import pytest
from PIL import Image
from torch.utils._pytree import tree_leaves
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import torch
from dataserver.usercode.call import seeds_for
from dataserver_client import BadRecordError, DatasetSpec, Loader, UsageError
from dataserver_client import transforms as T
from support.arrays import noise, write_pictures
from support.daemon import Daemon
from support.data import picture

pytestmark = pytest.mark.usefixtures("running_daemon")

HEIGHT, WIDTH, COUNT = 37, 50, 6
SCALE = v2.ToDtype(torch.float32, scale=True)


def detection(number, image=Image.fromarray):
    """With `number` objects, each a filled box."""
    corners = np.random.default_rng(number).integers(0, 20, (number, 2))
    boxes = np.hstack([corners, corners + 14])
    masks = np.zeros((number, HEIGHT, WIDTH), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
        mask[top:bottom, left:right] = 1
    canvas = {"canvas_size": (HEIGHT, WIDTH)}
    return image(picture(number, WIDTH, HEIGHT)), {
        "boxes": tv_tensors.BoundingBoxes(boxes.astype("f4"), format="XYXY", **canvas),
        "points": tv_tensors.KeyPoints(corners.astype("f4")[:, None], **canvas),
        "masks": tv_tensors.Mask(masks),
        "labels": torch.arange(number),
    }


def segmentation(number):
    mask = noise((HEIGHT, WIDTH), "uint8", number)
    return Image.fromarray(picture(number, WIDTH, HEIGHT)), tv_tensors.Mask(mask[None])


DETECTION = [detection(number) for number in range(COUNT)]
SEGMENTATION = [segmentation(number) for number in range(COUNT)]


@pytest.fixture(scope="module")
def zipped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    for number, (image, mask) in enumerate(SEGMENTATION):
        write_pictures(folder, {f"i/{number}.png": image, f"m/{number}.png": mask[0].numpy()})
    return DatasetSpec(zip={"image": folder / "i", "mask": folder / "m"})


def served(data, transforms, **arguments):
    with Loader(data, COUNT, transforms=transforms, output="torch", timeout=100, **arguments) as x:
        return next(iter(x))


def row_of(batch, row):
    if isinstance(batch, dict):
        return {key: row_of(member, row) for key, member in batch.items()}
    return [row_of(member, row) for member in batch] if isinstance(batch, tuple) else batch[row]


def assert_as_torchvision(batch, samples, steps, seed_path=(0,)):
    for row, seed in enumerate(seeds_for(np.arange(COUNT), 0, *seed_path)):
        torch.manual_seed(seed)
        expected = v2.Compose([*steps, v2.ToImage(), v2.ToPureTensor()])(*samples[row])
        for found, wanted in zip(*map(tree_leaves, (row_of(batch, row), expected)), strict=True):
            torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)


class Shift(torch.nn.Module):
    def forward(self, image, target):
        return v2.RandomVerticalFlip(1)(image, target)


FIXED = [
    [v2.RandomHorizontalFlip(1)],
    [v2.Resize((23, 31)), v2.RandomVerticalFlip(1), v2.CenterCrop(16)],
    [v2.Resize(61), v2.ToImage(), SCALE, v2.Normalize([0.4] * 3, [0.2] * 3)],
    [v2.RandomCrop((HEIGHT + 6, WIDTH + 4), (1, 2, 3, 4), fill=9)],
    [v2.RandomResizedCrop(20, scale=(1, 1), ratio=(1, 1))],
    [v2.Pad((1, 2, 3, 4), 5), v2.RandomInvert(1), v2.RandomRotation((180, 180))],
]


def in_python(step):
    """A step with a hook is never translated, so it draws from torch's generator."""
    step.register_forward_pre_hook(lambda *_: None)
    return step


DRAWN = [
    [
        in_python(v2.RandomRotation(80)),
        in_python(v2.ColorJitter(0.4)),
        v2.Pad(3, fill={tv_tensors.Mask: 7, "others": 1}),
    ],
    [v2.ToImage(), v2.RandomResizedCrop(24, antialias=False), SCALE],
    [v2.RandomApply([in_python(v2.RandomAffine(20, (0.2, 0.2)))], 0.7), v2.RandomZoomOut()],
]


@pytest.mark.parametrize("steps", FIXED + DRAWN)
def test_every_field_is_torchvision_s(zipped, steps):
    for data, samples in ((DETECTION,) * 2, (SEGMENTATION,) * 2, (zipped, SEGMENTATION)):
        if data is not zipped or steps is not DRAWN[-1]:  # stored images must end at one size
            assert_as_torchvision(served(data, v2.Compose(steps)), samples, steps)


@pytest.mark.parametrize("steps", [FIXED[1], DRAWN[0]])
def test_a_dataset_of_tensors_stays_one(steps):
    samples = [detection(number, v2.functional.to_image) for number in range(COUNT)]
    assert_as_torchvision(served(samples, steps), samples, steps)


def test_steps_may_drop_objects_or_take_the_target():
    steps = [Shift(), v2.CenterCrop(6), v2.SanitizeBoundingBoxes()]
    batch = served(DETECTION, steps)
    assert_as_torchvision(batch, DETECTION, steps)
    assert len(batch[1]["labels"][-1]) < COUNT - 1


def test_drawn_built_ins_keep_boxes_around_their_masks():
    steps = [v2.RandomHorizontalFlip(), v2.RandomCrop(34, 2), v2.RandomResizedCrop(64, (0.9, 1))]
    _, target = served(DETECTION, steps)
    for boxes, masks in list(zip(target["boxes"], target["masks"], strict=True))[1:]:
        for box, mask in zip(boxes, masks, strict=True):
            down, across = mask.nonzero(as_tuple=True)
            if len(down):
                around = torch.stack([across.min(), down.min(), across.max() + 1, down.max() + 1])
                assert (box - around).abs().max() <= 1


def view_of(batch, number):
    if isinstance(batch, dict):
        return {key: x if key == "labels" else x[number] for key, x in batch.items()}
    return tuple(view_of(x, number) if isinstance(x, dict) else x[number] for x in batch)


def test_each_view_moves_its_own_fields(zipped):
    for data, samples in ((DETECTION,) * 2, (zipped, SEGMENTATION)):
        batch = served(data, [T.Views(FIXED[1], DRAWN[0])])
        assert_as_torchvision(view_of(batch, 0), samples, FIXED[1])
        assert_as_torchvision(view_of(batch, 1), samples, DRAWN[0], (0, 1, 0))
        after = served(data, [T.Views([], FIXED[0]), *DRAWN[0]])
        assert_as_torchvision(view_of(after, 1), samples, [Flip(), *DRAWN[0]], (1, 1))


class Flip(v2.Transform):
    """It draws nothing."""

    def transform(self, value, parameters):
        return self._call_kernel(v2.functional.horizontal_flip, value)


def test_a_view_that_drops_objects_has_its_own_labels():
    steps = [v2.CenterCrop(6), v2.SanitizeBoundingBoxes()]
    images, target = served(DETECTION, [T.Views([], steps)])
    assert_as_torchvision((images[1], {key: x[1] for key, x in target.items()}), DETECTION, steps)
    with pytest.raises(UsageError, match="all views share"):
        served(DETECTION, [T.Views([], []), *steps])


def test_other_steps_between_them_see_only_the_image():
    pixels = picture(0, WIDTH, HEIGHT)
    deep = pixels[..., 0].astype(np.uint16) << 8
    steps = [v2.Pad(2), v1.RandomInvert(1), lambda x: np.array(x)[..., 0]]
    steps += [v2.RandomHorizontalFlip(1), v2.PILToTensor(), v2.RandomVerticalFlip(1)]
    image, mask = served([{"image": Image.fromarray(pixels), "mask": deep}], steps).values()
    assert np.array_equal(mask[0, 0], np.pad(deep, 2)[::-1, ::-1]) and mask.dtype == torch.uint16
    assert np.array_equal(~image.numpy(), mask.numpy() >> 8)


def test_a_standalone_daemon_resizes_masks_as_v2_does(zipped, tmp_path):
    parts = ", ".join(f'{name} = "{part.path}"' for name, part in zipped.zip.items())
    (tmp_path / "config.toml").write_text(f"[datasets.pairs]\nzip = {{ {parts} }}")
    with Daemon(tmp_path / "config.toml", "--workers", 1) as daemon:
        plain = served("pairs", [T.Resize((23, 31))], server=daemon.endpoint)
        batch = served("pairs", FIXED[1][:1], server=daemon.endpoint)
    assert_as_torchvision(batch, SEGMENTATION, FIXED[1][:1])
    assert not torch.equal(plain.mask, batch.mask)


HALVED = [(Image.new("RGB", (40, 32)), Image.new("P", (20, 16)))]


@pytest.mark.parametrize(
    ("data", "step", "words"),
    [
        (DETECTION, T.Pad(9, padding_mode="edge"), r"Pad .* sample\[1\]\['boxes'\] .* repeats"),
        (DETECTION, T.Views([v1.Resize(9)]), "v1 Resize .* 'boxes'"),
        (DETECTION, v1.RandomHorizontalFlip(), r"v1 RandomHorizontalFlip .*\['boxes'\]"),
        (DETECTION, v2.RandomCrop(9, 2, padding_mode="reflect"), "repeats objects"),
        (DETECTION, lambda image: image.resize((100, 74)), r"into 100x74, .*\['boxes'\]"),
        (SEGMENTATION, v1.RandomPerspective(), r"v1 RandomPerspective .* sample\[1\]\. Use .*v2"),
        (SEGMENTATION, v1.RandomApply([v1.RandAugment()]), r"cannot move sample\[1\]"),
        (SEGMENTATION, v1.RandomApply([v1.AugMix()]), "v1 AugMix"),
        (SEGMENTATION, T.Python(v1.Compose([v1.Pad(1)])), "v1 Pad"),
        (SEGMENTATION, v2.TrivialAugmentWide(), r"TrivialAugmentWide .* sample\[1\]"),
        (HALVED, v2.RandomZoomOut(), "their sizes differ"),
        ([{"image": HALVED[0][0], "boxes": torch.ones(1, 4)}], v2.Pad(2), "tv_tensors"),
    ],
)
def test_a_step_that_cannot_move_a_field_refuses_it(data, step, words):
    with pytest.raises(UsageError, match=words):
        served(data, [step])


def test_boxes_of_another_canvas_are_a_bad_record():
    with pytest.raises(BadRecordError, match=r"40x32, but sample\[1\] is 50x37"):
        served([(HALVED[0][0], DETECTION[1][1]["boxes"])], FIXED[0])
