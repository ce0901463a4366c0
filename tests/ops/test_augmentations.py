"""What holds for the augmentations together. tests/torch compares each with torchvision."""

import hashlib
import math

import numpy as np
import pytest

from dataserver.ops import portable_math
from dataserver.ops.base import Draws, run_steps
from dataserver.ops.compiler import fuse, ops_for
from dataserver.ops.rows import RowBatch
from dataserver_client import Loader
from dataserver_client import transforms as T
from dataserver_client.errors import BadRecordError, UsageError
from support.arrays import assert_same, write_pictures
from support.augmenting import picture
from support.transforming import transformed

TIMM_OPS = [("Rotate", 0.5, 9), ("ColorIncreasing", 0.9, 9), ("GaussianBlurRand", 1, 10)]
JITTER = T.ColorJitter(0.4, 0.4, 0.4, 0.2)
# Each with the digest of what it makes. Saved states must replay, so those must never change.
PINNED = [
    (JITTER, "f3e131b40a9b8b3f"),
    (T.RandomGrayscale(0.5), "a00a344587e06ea9"),
    (T.GaussianBlur(9), "1dec7d960371f87e"),
    (T.RandomSolarize(100), "064d55b795dbc90a"),
    (T.RandomErasing(value="random"), "c817bc54f771bcc0"),
    (T.TimmRandomErasing(mode="rand", max_count=3), "b23106b1475b775a"),
    (T.RandAugment(interpolation="bilinear", fill=(1, 2, 3)), "d48c679f5e2e4333"),
    (T.TrivialAugmentWide(), "1947090295b42dd0"),
    (T.AutoAugment("svhn", "bicubic"), "b53f5143f6c90eb9"),
    (T.TimmRandAugment(TIMM_OPS, 2, (1, 2, 3), magnitude_std=0.5), "7e63e1d02afdeb1c"),
    (T.TimmAutoAugment([TIMM_OPS, TIMM_OPS[:1]], magnitude_std=math.inf), "d34ff422a562cede"),
    (T.RandomApply([JITTER, T.RandomEqualize()], 0.7), "50bb3986b254254e"),
    (
        T.RandomChoice([T.RandomInvert(), [T.Resize(9), T.RandomCrop(8)], JITTER], (1, 2, 3)),
        "73bca9e89b464a8a",
    ),
]
STEPS = [step for step, _ in PINNED]
NAMES = [type(step).__name__ for step in STEPS]


def images(count=24, channels=3, size=(20, 14)):
    pixels = np.arange(count * size[0] * size[1] * channels) ** 2 // 7 % 251
    return pixels.astype(np.uint8).reshape(count, size[1], size[0], channels)


def assert_same_rows(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize(("step", "digest"), PINNED, ids=NAMES)
def test_the_draws_never_change(step, digest):
    (made,) = transformed([step], np.arange(100) * 2**27 + 3, 5, image=images(100))
    assert hashlib.sha256(b"".join(row.tobytes() for row in made)).hexdigest()[:16] == digest


@pytest.mark.parametrize("step", STEPS, ids=NAMES)
def test_a_row_depends_on_no_other_and_a_description_survives_the_trip(step):
    given = images()
    (together,) = transformed([step], image=given)
    assert_same(given, images())
    again = T.from_dict(T.to_dict(step))
    assert again == step
    alone = [transformed([again], [n], image=[row])[0][0] for n, row in enumerate(given)]
    assert_same_rows(alone, together)


def test_fused_steps_give_what_they_give_one_by_one():
    steps = [*STEPS[:-1], T.Grayscale(), T.RandAugment(), T.Normalize(0.4, 0.3), *STEPS[4:6]]
    ops, positions = ops_for(steps), np.arange(24)
    assert len(fuse(ops)) == 2
    rows = RowBatch({"image": images()}, {"image": "image"}, positions)
    for op in ops:
        op.run(rows, Draws(positions, 0))
    assert_same_rows(transformed(steps, image=images())[0], rows.columns["image"])


def test_a_records_images_get_the_same_draws_and_its_mask_stays():
    masks = images(channels=1)
    left, right, mask = transformed(STEPS[:6], left=images(), right=images(), mask=masks)
    assert_same_rows(left, right)
    assert_same_rows(mask, masks)


@pytest.mark.parametrize("step", [*STEPS[6:11], T.RandomApply([T.RandAugment()], 0)], ids=str)
def test_a_policy_refuses_what_it_cannot_move(step):
    with pytest.raises(UsageError, match="cannot move 'mask'"):
        transformed([step], image=images(), mask=images(channels=1))
    for name, roles in [("y", {"y": "boxes"}), ("y", {"y": "keypoints"}), ("boxes", {})]:
        columns = {"image": images(2), name: np.zeros((2, 3, 4), np.float32)}
        rows = RowBatch(columns, {"image": "image", name: "array"}, np.arange(2), roles=roles)
        with pytest.raises(UsageError, match=f"cannot move '{name}'"):
            run_steps(fuse(ops_for([step])), rows, Draws(rows.records, 0))
        rows.wanted = frozenset(["image"])
        run_steps(fuse(ops_for([step])), rows, Draws(rows.records, 0))
    with pytest.raises(BadRecordError, match="sizes differ"):
        transformed([step], large=images(), small=images(size=(10, 7)))


def test_a_choice_follows_its_weights():
    levels = [T.RandomPosterize(bits, 1) for bits in range(4)]
    white = np.full((4000, 1, 1, 1), 255, np.uint8)
    for steps in (levels, [[step, T.RandomVerticalFlip()] for step in levels]):
        (made,) = transformed([T.RandomChoice(steps, (1, 0, 3, 4))], image=white)
        found, counts = np.unique(made, return_counts=True)
        assert found.tolist() == [0, 192, 224]
        assert np.abs(counts - [500, 1500, 2000]).max() < 120


def test_a_geometric_branch_moves_the_masks_of_its_own_rows():
    given = images(200)
    step = T.RandomApply([T.RandomHorizontalFlip(1), T.CenterCrop((14, 10))], 0.3)
    made, masks = transformed([step], image=given, mask=given[..., :1])
    applied = [row.shape[1] == 10 for row in made]
    assert 40 < sum(applied) < 80
    expected = [x[:, 14:4:-1] if chosen else x for x, chosen in zip(given, applied, strict=True)]
    assert_same_rows(made, expected)
    assert_same_rows(masks, [row[..., :1] for row in expected])


def test_a_blur_and_erasing_take_floats():
    given, blur = images(), T.GaussianBlur(5)
    (floats,), (levels,) = (transformed([blur], image=x) for x in (given.astype("f4"), given))
    assert floats[0].dtype == np.float32 and np.abs(np.subtract(floats, levels)).max() <= 0.5
    (erased,) = transformed([T.RandomErasing(1, value=-0.5)], image=given.astype("f2"))
    assert all(0 < (row == -0.5).mean() < 0.45 for row in erased)


@pytest.mark.parametrize(
    ("steps", "channels", "message"),
    [
        ([T.Normalize(), T.RandomInvert(0)], 3, "before Normalize"),
        (
            [T.Normalize(dtype="bfloat16"), T.RandomErasing(), T.GaussianBlur(3)],
            3,
            "Put the transform that makes them last",
        ),
        ([T.RandomApply([JITTER], 0)], 4, "1 or 3 channels"),
        ([T.RandAugment(fill=(1, 2, 3))], 1, "fill has 3 values for 1 channels"),
        ([T.Normalize(), T.RandomErasing(0, value=(1, 2))], 3, "value has 2 values"),
        ([T.RandomErasing(value=-1)], 3, "outside the range of uint8"),
    ],
)
def test_an_image_that_a_step_cannot_take_is_refused_whatever_is_drawn(steps, channels, message):
    with pytest.raises(UsageError, match=message):
        transformed(steps, image=images(2, channels))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("ColorJitter", {"hue": 0.6}, "hue"),
        ("ColorJitter", {"brightness": -1}, "brightness"),
        ("ColorJitter", {"contrast": (2, 1)}, "contrast"),
        ("Grayscale", {"num_output_channels": 2}, "1 or 3"),
        ("GaussianBlur", {"kernel_size": 4}, "odd"),
        ("GaussianBlur", {"kernel_size": 3, "sigma": 0}, "sigma"),
        ("RandomPosterize", {"bits": 9}, "bits"),
        ("RandomInvert", {"p": 2}, "from 0 to 1"),
        ("RandomErasing", {"value": "noise"}, "random"),
        ("RandomErasing", {"scale": (0.5, 2)}, "scale"),
        ("RandomErasing", {"ratio": (1e-300, 1e300)}, "ratio"),
        ("RandAugment", {"magnitude": 31}, "magnitude"),
        ("AutoAugment", {"policy": "mnist"}, "imagenet"),
        ("TimmRandAugment", {"ops": [("Cutout", 0.5, 9)]}, "Cutout"),
        ("TimmRandAugment", {"ops": TIMM_OPS, "choice_weights": (1, 0, 0)}, "choice_weights"),
        ("RandomChoice", {"transforms": []}, "1 to"),
        ("RandomChoice", {"transforms": [JITTER], "p": (1, 1)}, "one weight for each"),
        ("RandomApply", {"transforms": [T.Views([])]}, "inside each view"),
    ],
)
def test_a_bad_argument_is_named(name, arguments, message):
    with pytest.raises(UsageError, match=message):
        getattr(T, name)(**arguments)


def test_sines_and_tangents_are_the_c_librarys_to_the_last_bit_or_so():
    angles = [0.0, 1e-12, math.pi / 2, -math.pi, *np.random.default_rng(0).uniform(-9, 9, 500)]
    ours = np.array([(*portable_math.sin_cos(x), portable_math.tan(x)) for x in angles])
    theirs = np.array([(math.sin(x), math.cos(x), math.tan(x)) for x in angles])
    assert (np.abs(ours - theirs) <= np.spacing(np.abs(theirs))).all()
    assert (ours == theirs).mean() > 0.98


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rng = np.random.default_rng(0)
    pictures = {f"a/{n:02}.png": picture(rng, 3, (24 + n, 30)) for n in range(12)}
    return write_pictures(tmp_path_factory.mktemp("pictures"), pictures)


def first_batch(folder, steps, **options):
    with Loader(folder, 12, transforms=steps, seed=1, **options) as loader:
        return np.array(next(iter(loader)).image)


def test_a_loader_gives_the_same_colors_in_views_with_blue_first(folder):
    view = [T.RandomResizedCrop(16), T.RandomApply([JITTER]), T.RandomGrayscale(), T.RandAugment()]
    steps = [T.Views(view, [*view, T.RandomChoice([T.GaussianBlur(3), T.RandomVerticalFlip()])])]
    rgb, bgr = (first_batch(folder, steps, color=color) for color in ("rgb", "bgr"))
    assert rgb.shape == (2, 12, 3, 16, 16)
    assert_same(bgr[:, :, ::-1], rgb)


def test_a_loader_erases_after_normalize_and_caches_grey_images(folder):
    steps = [T.Resize((16, 16)), T.Grayscale(), T.Normalize(-1, 1, dtype="float16")]
    plain, erased = first_batch(folder, steps), first_batch(folder, [*steps, T.RandomErasing(1)])
    assert plain.shape == (12, 1, 16, 16) and (erased == 0).any(axis=(1, 2, 3)).all()
    assert_same(np.where(erased == 0, plain, erased), plain)


def test_a_branch_may_hold_python(folder):
    def black(image):
        return image.point(lambda _: 0)

    plain = first_batch(folder, [T.Resize((8, 8))])
    made = first_batch(folder, [T.RandomApply([black]), T.Resize((8, 8))])
    kept = made.any(axis=(1, 2, 3))
    assert 0 < kept.sum() < 12
    assert_same(made[kept], plain[kept])


def test_a_branch_may_not_change_the_dtype_of_some_rows(folder):
    with pytest.raises(UsageError, match="Put Normalize after it"):
        first_batch(folder, [T.Resize((8, 8)), T.RandomApply([T.Normalize()])])
