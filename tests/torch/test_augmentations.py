"""The augmentations against torchvision and timm: equal pixels, and equal distributions."""

import collections
import itertools
import random

import numpy as np
import pytest
from PIL import Image
from timm.data import auto_augment as timm_augment
from timm.data.random_erasing import RandomErasing as TimmErasing
from torchvision import transforms as V
from torchvision.transforms import autoaugment, v2
from torchvision.transforms import functional as F

import torch
from dataserver.ops.base import Draws, Op, run_steps
from dataserver.ops.compiler import fuse, ops_for
from dataserver.ops.images import put_values
from dataserver.ops.rows import RowBatch
from dataserver.usercode.columns import leaves
from dataserver.usercode.traits import as_pil
from dataserver_client import transforms as T
from dataserver_client.common.instructions import Opcode
from dataserver_client.errors import BadRecordError
from dataserver_client.transforms.policies import TIMM_OPERATIONS
from dataserver_client.usercode.provenance import with_source
from support.augmenting import after, assert_same_spread, picture, sampled
from support.transforming import assert_same_boxes, transformed

FILTERS = ("nearest", "bilinear", "bicubic")
ADJUST = {
    Opcode.BRIGHTNESS: F.adjust_brightness,
    Opcode.CONTRAST: F.adjust_contrast,
    Opcode.SATURATION: F.adjust_saturation,
    Opcode.HUE: F.adjust_hue,
}
CERTAIN = [
    ("Grayscale", 1),
    ("Grayscale", 3),
    ("RandomGrayscale", 1.0),
    ("RandomSolarize", 100.5, 1.0),
    ("RandomSolarize", 128, 1.0),
    ("RandomPosterize", 3, 1.0),
    ("RandomAutocontrast", 1.0),
    ("RandomEqualize", 1.0),
    ("RandomInvert", 1.0),
    ("RandomAdjustSharpness", 0.3, 1.0),
    ("RandomAdjustSharpness", 2, 1.0),
    ("ColorJitter", (1.3, 1.3)),
    ("ColorJitter", 0, (0.5, 0.5)),
    ("ColorJitter", 0, 0, (1.75, 1.75)),
    ("ColorJitter", 0, 0, 0, (-0.25, -0.25)),
]


def pil(pixels):
    return Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)


def assert_equal(ours, image, note=None):
    np.testing.assert_array_equal(ours, np.atleast_3d(np.asarray(image)), str(note))


def pictures(count, seed=0):
    rng = np.random.default_rng(seed)
    return [picture(rng, 3 if n % 3 else 1) for n in range(count)]


@pytest.mark.parametrize("step", CERTAIN, ids=str)
def test_a_certain_step_gives_torchvisions_pixels(step):
    name, *arguments = step
    images = pictures(40)
    (ours,) = transformed([getattr(T, name)(*arguments)], image=images)
    for pixels, result in zip(images, ours, strict=True):
        for library in (V, v2):
            assert_equal(result, getattr(library, name)(*arguments)(pil(pixels)))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "CMYK", "1", "I;16", "F"])
def test_pillows_other_modes_give_torchvisions_pixels_or_an_error(mode):
    source = Image.fromarray(picture(np.random.default_rng(1), 4, (20, 14)))
    image = source.convert("L").convert(mode) if mode == "I;16" else source.convert(mode)
    for name, *arguments in CERTAIN:
        rows = RowBatch({}, {}, np.arange(1), keeps_modes=True)
        put_values(rows, list(leaves([image])), {})
        steps = fuse(ops_for([getattr(T, name)(*arguments)]))
        try:
            expected = getattr(V, name)(*arguments)(image)
        except (OSError, ValueError, NotImplementedError):
            with pytest.raises(BadRecordError, match=f"mode {mode}"):
                run_steps(steps, rows, Draws(np.arange(1), 0))
            continue
        run_steps(steps, rows, Draws(np.arange(1), 0))
        ((key, column),) = rows.columns.items()
        assert as_pil(column[0], rows.traits[key][0]) == expected, name


def test_color_jitter_gives_torchvisions_pixels_for_its_draws():
    jitter = T.ColorJitter(0.9, 0.9, 1.5, 0.5)
    images = pictures(150)
    (ours,) = transformed([jitter], image=images)
    for pixels, result, program in zip(
        images, ours, sampled(jitter, (1, 1), range(150)), strict=True
    ):
        image = pil(pixels)
        for instruction in program:
            image = ADJUST[instruction["op"]](image, float(instruction["reals"][0]))
        assert_equal(result, image)


def test_color_jitter_draws_as_torchvision_does():
    arguments = (0.4, (0.2, 3), 1.2, 0.1)
    program, theirs = (
        sampled(T.ColorJitter(*arguments), (8, 8), range(4800)),
        V.ColorJitter(*arguments),
    )
    torch.manual_seed(0)
    spans = theirs.brightness, theirs.contrast, theirs.saturation, theirs.hue
    drawn = [theirs.get_params(*spans)[1:] for _ in range(3000)]
    for op, factors in zip(ADJUST, zip(*drawn, strict=True), strict=True):
        assert_same_spread(program["reals"][program["op"] == op, 0], factors)
    orders = collections.Counter(map(tuple, program["op"].tolist()))
    assert len(orders) == 24 and 140 < min(orders.values()) <= max(orders.values()) < 260


@pytest.mark.parametrize(
    ("kernel", "sigma"), [(3, (0.1, 2)), (23, (0.1, 2)), ((9, 1), 5), ((5, 61), (3, 40))]
)
def test_blur_is_within_one_level_and_nearly_always_equal(kernel, sigma):
    rng, blur = np.random.default_rng(2), T.GaussianBlur(kernel, sigma)
    images = [picture(rng, 3 if n % 3 else 1, rng.integers(31, 70, 2).tolist()) for n in range(20)]
    (ours,) = transformed([blur], image=images)
    sigmas = sampled(blur, (1, 1), range(20))["reals"][:, 0, 0].tolist()
    errors = [
        result.astype(int) - np.atleast_3d(F.gaussian_blur(pil(pixels), blur.kernel_size, each))
        for pixels, result, each in zip(images, ours, sigmas, strict=True)
    ]
    errors = np.abs(np.concatenate([each.ravel() for each in errors]))
    assert errors.max() <= 1 and errors.mean() < 0.01


@pytest.mark.parametrize("library", [V, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide", "AutoAugment"])
def test_every_operation_and_magnitude_of_a_policy_gives_torchvisions_pixels(library, name):
    rng, bins = np.random.default_rng(3), 10 if name == "AutoAugment" else 31
    theirs = getattr(library, name)()
    for level, negated in itertools.product(range(bins), (False, True)):
        kernel, pixels = FILTERS[rng.integers(3)], picture(rng, rng.choice([1, 3, 3]))
        height, width, channels = pixels.shape
        fill, mode = rng.integers(0, 256, channels).tolist(), V.InterpolationMode(kernel)
        ours = getattr(T, name)(interpolation=kernel, fill=fill)
        op = Op.of(with_source(ours, "v2.x") if library is v2 else ours, (0,))
        if library is v2:
            space = theirs._AUGMENTATION_SPACE.items()
            space = {key: (make(bins, height, width), signed) for key, (make, signed) in space}
        else:
            sizes = [] if name == "TrivialAugmentWide" else [(height, width)]
            space = theirs._augmentation_space(bins, *sizes)
        for key, (magnitudes, signed) in space.items():
            magnitude = float(magnitudes[level]) if getattr(magnitudes, "ndim", 0) else 0.0
            given = pil(pixels), key, -magnitude if signed and negated else magnitude, mode
            if library is v2:
                expected = theirs._apply_image_or_video_transform(*given, {"others": fill})
            else:
                expected = autoaugment._apply_op(*given, fill)
            result = after(pixels, op.instruction(key, level, negated, width, height))
            assert_equal(result, expected, (key, level, negated, kernel))


def assert_same_shares(ours, theirs):
    """Pearson's test of two samples of one size, with a margin of five deviations."""
    a, b = collections.Counter(ours), collections.Counter(theirs)
    assert a.total() == b.total()
    keys = a.keys() | b.keys()
    chi_square = sum((a[key] - b[key]) ** 2 / (a[key] + b[key]) for key in keys)
    assert chi_square < len(keys) + 5 * np.sqrt(2 * len(keys))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandAugment", (1, 20)),
        ("RandAugment", ()),
        ("TrivialAugmentWide", (5,)),
        *(("AutoAugment", (policy,)) for policy in V.AutoAugmentPolicy),
    ],
)
def test_a_policy_gives_each_result_as_often_as_torchvision(name, arguments):
    pixels, count = np.random.default_rng(4).integers(40, 200, (12, 12, 3), dtype=np.uint8), 2500
    (ours,) = transformed([getattr(T, name)(*arguments)], image=np.stack([pixels] * count))
    torch.manual_seed(0)
    step, image = getattr(V, name)(*arguments), pil(pixels)
    assert_same_shares([x.tobytes() for x in ours], [step(image).tobytes() for _ in range(count)])
    if name == "AutoAugment":
        pairs = [[(x, p, level or 0) for x, p, level in pair] for pair in step.policies]
        assert Op.of(T.AutoAugment(*arguments), (0,))._pairs == pairs


@pytest.mark.parametrize("name", TIMM_OPERATIONS)
def test_every_operation_of_timms_gives_its_pixels(name, monkeypatch):
    assert set(TIMM_OPERATIONS) == set(timm_augment.NAME_TO_OP)
    rng = np.random.default_rng(5)
    for magnitude in [0, 5, 9, 10, 30, 60, *rng.uniform(0, 14, 24).tolist()]:
        kernel, sign = Image.Resampling[FILTERS[rng.integers(3)].upper()], rng.random()
        pixels = picture(rng, rng.choice([1, 3, 3]))
        fill = tuple(rng.integers(0, 256, pixels.shape[2]).tolist())
        settings = {"magnitude_max": 60, "interpolation": kernel, "translate_const": 13}
        monkeypatch.setattr(random, "random", lambda sign=sign: sign)
        monkeypatch.setattr(random, "uniform", lambda a, b, sign=sign: a + (b - a) * sign)
        theirs = timm_augment.AugmentOp(name, 1.0, magnitude, {**settings, "img_mean": fill})
        op = Op.of(T.TimmRandAugment([(name, 1, magnitude)], fill=fill, **settings), (0,))
        result = after(pixels, op.instruction(name, magnitude, pixels.shape[1::-1], sign, 0))
        assert_equal(result, theirs(pil(pixels)), (magnitude, kernel))


@pytest.mark.parametrize(
    "config", ["rand-m9-mstd2-inc1", "rand-m7-n3-tweights-p0.9", "rand-mstd101-n1", "v0", "3a"]
)
def test_timms_policies_change_an_image_as_timm_does(config):
    pixels, count = np.random.default_rng(6).integers(40, 200, (12, 12, 3), dtype=np.uint8), 2500

    def listed(ops):
        return [(op.name, op.prob, op.magnitude) for op in ops]

    if config.startswith("rand"):
        theirs = timm_augment.rand_augment_transform(config, {"translate_const": 5})
        arguments = listed(theirs.ops), theirs.num_layers, theirs.choice_weights
        ours = T.TimmRandAugment(*arguments, magnitude_std=theirs.ops[0].magnitude_std)
    else:
        theirs = timm_augment.auto_augment_transform(config)
        ours = T.TimmAutoAugment(list(map(listed, theirs.policy)))
    random.seed(0)
    np.random.seed(0)
    expected = np.stack([theirs(pil(pixels)) for _ in range(count)]).astype(int)
    results = np.stack(transformed([ours], image=np.stack([pixels] * count))[0]).astype(int)
    for measure in (
        np.sum,
        lambda x: (x * x).sum(),
        lambda x: np.abs(x - pixels).sum(),
        lambda x: x[0].sum(),
    ):
        assert_same_spread(list(map(measure, results)), list(map(measure, expected)))


def erased_boxes(images):
    """The box around all that is not 1, in each image that has one."""
    found = [np.argwhere(np.asarray(image) != 1) for image in images]
    return [(*x.min(0)[::-1], *(np.ptp(x, 0) + 1)[::-1]) for x in found if len(x)]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (T.RandomErasing(), V.RandomErasing()),
        (T.RandomErasing(0.9, (0.3, 1), (0.1, 2)), v2.RandomErasing(0.9, (0.3, 1), (0.1, 2))),
        (T.TimmRandomErasing(0.7, max_count=3), TimmErasing(0.7, max_count=3, device="cpu")),
    ],
)
def test_erasing_draws_the_same_rectangles(ours, theirs):
    torch.manual_seed(0)
    random.seed(0)
    (results,) = transformed([ours], image=np.ones((3000, 30, 50, 1), np.float32))
    found = erased_boxes(x[..., 0] for x in results)
    expected = erased_boxes(theirs(torch.ones(1, 30, 50))[0] for _ in range(3000))
    assert_same_boxes(found, expected)
    assert abs(len(found) - len(expected)) < 160


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_erasing_after_normalize_rounds_as_torch_does(dtype):
    images, value = np.stack([picture(np.random.default_rng(7), 3, (20, 14))] * 8), (0.1, -2.7, 1e3)
    steps = [T.Normalize(0.4, 0.2, dtype=dtype), T.RandomErasing(1, value=value)]
    (ours,), (plain,) = transformed(steps, image=images), transformed(steps[:1], image=images)

    def tensor(pixels):
        return torch.from_numpy(pixels.copy()).view(getattr(torch, dtype)).permute(2, 0, 1)

    for result, before in zip(ours, plain, strict=True):
        ((left, top, width, height),) = erased_boxes([(result == before).all(axis=2)])
        fill = torch.tensor(value)[:, None, None]
        assert torch.equal(tensor(result), F.erase(tensor(before), top, left, height, width, fill))
