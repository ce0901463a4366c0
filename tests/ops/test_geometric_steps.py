"""The padding, turning and rescaling steps, as far as they can be judged without torchvision."""

import numpy as np
import pytest
from PIL import Image

from dataserver_client import BadRecordError, UsageError
from dataserver_client import transforms as T
from support.arrays import noise
from support.transforming import placed, transformed

STEPS = [
    T.Pad((1, -2, 3, 4), (7, 8, 9), mask_fill=255),
    T.CenterCrop((26, 33), 5),
    T.Letterbox((31, 40), 114),
    T.RandomRotation(70, "bilinear", expand=True),
    T.RandomAffine(30, (0.2, 0.1), (0.7, 1.3), 10, "bicubic"),
    T.RandomShortestSize([20, 30], 50),
    T.ScaleJitter((40, 40), (0.5, 1.5)),
    T.ResizeKeepRatio(30, 1, "random"),
    T.RandomResizedCrop(24, interpolation="random"),
    T.RandomCrop(3),
    T.RandomHorizontalFlip(),
]


def pictures(rng, count):
    return [noise((*rng.integers(12, 22, 2) * 2, 3), "uint8", n) for n in range(count)]


@pytest.mark.parametrize("seed", range(40))
def test_a_row_does_not_depend_on_the_others(seed):
    rng = np.random.default_rng(seed)
    steps = [STEPS[n] for n in rng.choice(len(STEPS), 3, replace=False)]
    steps = [T.Resize(31), STEPS[1], steps[0]] if seed % 4 < 2 else steps
    images = pictures(rng, 4)
    masks = [image[:: 1 + seed % 2, :: 1 + seed % 2, :1] for image in images]
    together = transformed(steps, image=images, mask=masks)
    for row in range(4):
        alone = transformed(steps, [row], image=images[row][None], mask=masks[row][None])
        for column, (made,) in zip(together, alone, strict=True):
            np.testing.assert_array_equal(column[row], made, strict=True)


@pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)
def test_a_description_survives_the_wire(step):
    assert T.from_dict(T.to_dict(step)) == step


def test_a_plain_center_crop_is_described_as_before():
    assert T.to_dict(T.CenterCrop(3)) == {"name": "CenterCrop", "size": (3, 3)}


@pytest.mark.parametrize(
    ("arguments", "size", "corner"),
    [
        ({}, (60, 30), (0, 10)),
        ({"center": False}, (60, 30), (0, 0)),
        ({"scale_up": False}, (40, 20), (10, 15)),
    ],
)
def test_a_letterbox_is_a_resized_image_on_a_plain_frame(arguments, size, corner):
    image, step = (
        noise((20, 40, 3), "uint8"),
        T.Letterbox((50, 60), 114, mask_fill=255, **arguments),
    )
    (made,), (mask,) = transformed([step], image=[image], mask=[np.ones((20, 40, 1), np.uint8)])
    expected = Image.new("RGB", (60, 50), (114,) * 3)
    expected.paste(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR), corner)
    assert np.array_equal(made, expected)
    assert np.array_equal(mask[..., 0] == 255, (made == 114).all(axis=2))


@pytest.mark.parametrize("gather", [np.stack, list])
def test_each_record_draws_its_own_filter(gather):
    image, step = noise((40, 40, 3), "uint8"), T.RandomResizedCrop(24, interpolation="random")
    stage = placed(step, (40, 40), range(200))
    assert 70 < stage.filters.count("bicubic") == 200 - stage.filters.count("bilinear") < 130
    (made,) = transformed([step], image=gather([image] * 20))
    for pixels, (x, y, width, height), name in zip(made, stage.box, stage.filters, strict=False):
        crop = Image.fromarray(image[y : y + height, x : x + width])
        assert np.array_equal(pixels, crop.resize((24, 24), Image.Resampling[name.upper()]))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "bool"])
def test_a_mask_turns_as_its_image_does(dtype):
    image = noise((3, 21, 30, 1), "uint8") % 2
    steps = [T.RandomAffine(50, (0.2, 0.2), shear=9), T.RandomRotation(40, expand=True)]
    for made, mask in zip(*transformed(steps, image=image, mask=image.astype(dtype)), strict=True):
        assert mask.dtype == dtype and np.array_equal(made, mask)


def test_a_mask_of_half_the_size_turns_with_its_image():
    mask = np.zeros((1, 30, 40, 1), np.uint8)
    mask[:, 8:20, 10:22] = 1
    step = T.RandomAffine((30, 50), (0.1, 0.1), center=(30, 20))
    (image,), (turned,) = transformed([step], image=mask.repeat(2, 1).repeat(2, 2), mask=mask)
    middles = [np.argwhere(each[..., 0]).mean(axis=0) + 0.5 for each in (image, turned)]
    np.testing.assert_allclose(middles[0], 2 * middles[1], atol=0.5)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: T.Pad((1, 2, 3)), "1 or 2 or 4"),
        (lambda: T.Pad(1, {"others": 0}), "mask_fill"),
        (lambda: T.RandomRotation(-5), "at least 0"),
        (lambda: T.RandomRotation((9, 5)), "least, most"),
        (lambda: T.RandomRotation(5, center=3), "two numbers"),
        (lambda: T.RandomAffine(0, (2, 0)), "from 0 to 1"),
        (lambda: T.RandomAffine(0, scale=(0, 1)), "at least 1e-09"),
        (lambda: T.RandomAffine(1e300), "within 1e"),
        (lambda: T.RandomAffine(0, shear=(90, 90)), "right angle"),
        (lambda: T.RandomShortestSize([]), "at least one"),
        (lambda: T.Letterbox(9, center="yes"), "center"),
        (lambda: T.RandomResizedCrop(9, interpolation=["bilinear", "lanczos"]), "lanczos"),
        (lambda: T.SanitizeBoundingBoxes(0), "at least 1"),
        (lambda: T.SanitizeBoundingBoxes(labels_getter=len), "takes names"),
        (lambda: T.SanitizeBoundingBoxes(labels_getter=lambda sample: None), "only looks them up"),
    ],
)
def test_a_wrong_argument_is_named(make, words):
    with pytest.raises(UsageError, match=words):
        make()


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (T.Pad(-5), "leaves nothing of an image of 12x10"),
        (T.ScaleJitter(9, (1e30, 1e30)), "limits"),
    ],
)
def test_an_impossible_result_is_a_bad_record(step, words):
    with pytest.raises(BadRecordError, match=words):
        transformed([step], image=noise((1, 10, 12, 3), "uint8"))
