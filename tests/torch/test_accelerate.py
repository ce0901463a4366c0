"""An accelerated transform gives what the original gives, and draws what it draws."""

import copy
import pickle
import random
import warnings

import numpy as np
import pytest
from PIL import Image
from timm.data import create_transform
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

import torch
from dataserver import accelerate, native, open_image
from dataserver_client import UsageError
from support.data import image_file, picture
from support.drop_in import seed_all

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BICUBIC, BILINEAR = InterpolationMode.BICUBIC, InterpolationMode.BILINEAR
SCALE = v2.ToDtype(torch.float32, scale=True)
JPEG = image_file(picture(0, 93, 70), "jpeg")


def photo():
    return open_image(JPEG).copy().point(lambda level: level)


def outcome(transform, seed, *inputs):
    """The result or the error, and what each generator would draw next."""
    seed_all(seed)
    try:
        result = transform(*inputs)
    except Exception as error:
        result = type(error), str(error)
    return result, (torch.rand(()).item(), random.random(), np.random.rand())


def assert_same(found, expected, atol=0):
    assert type(found) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, atol)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, atol=atol, rtol=0)
    elif isinstance(expected, Image.Image):
        assert (found.mode, found.info) == (expected.mode, expected.info)
        np.testing.assert_allclose(np.array(found, int), np.array(expected, int), 0, atol)
    else:
        assert found == expected


def assert_as_original(compose, make=photo, seeds=6, atol=0, labels=()):
    fast = accelerate(compose)
    for seed in range(seeds):
        found, drawn = outcome(fast, seed, make(), *labels)
        expected, wanted = outcome(compose, seed, photo() if make is lazily else make(), *labels)
        assert drawn == wanted
        assert_same(found, expected, atol)


def lazily():
    return open_image(JPEG)


def spelled(compose):
    routes = accelerate(compose).routes()
    return [step["name"] for step in routes if step["route"] == "python"]


def pipelines(tv):
    crop, flip, tensor = tv.RandomResizedCrop(24), tv.RandomHorizontalFlip(), tv.ToTensor()
    finish = [tensor, tv.Normalize(MEAN, STD)]
    yield [], [crop, flip, *finish, tv.RandomErasing(value="random")]
    yield [], [tv.Resize(40, BICUBIC), tv.CenterCrop(33), tv.PILToTensor()]
    yield [], [flip, tv.RandomCrop(60), tv.RandomVerticalFlip()]
    yield [], [crop, tv.RandomCrop(26, 3, fill=(1, 2, 3)), *finish, flip]
    yield [], [crop, tv.PILToTensor(), tv.ConvertImageDtype(torch.bfloat16)]
    yield [], [crop, tensor, tv.ConvertImageDtype(torch.float64)]
    yield [], [tv.RandomApply([crop, flip]), tv.RandomChoice([crop, tv.Compose([flip])]), tensor]
    yield [], [tv.RandomOrder([crop, flip, tv.Resize(31)]), tv.RandomApply([tensor])]
    yield [], [tv.RandomCrop(999)]
    for ratio in ((2, 3), (1, 2), (0.2, 0.3), (1e-4, 1e-4)):  # few attempts fit, or none
        yield [], [tv.RandomResizedCrop((9, 14), (0.9, 1.5), ratio, BICUBIC)]
    yield [], [tv.PILToTensor(), tv.Normalize(MEAN, STD)]
    yield [], [tv.Resize((1, 256)), tensor, tv.Normalize(torch.rand(3, 1, 256), [0.5])]
    yield ["Resize"], [tv.Resize(30, InterpolationMode.LANCZOS), flip, *finish]
    yield ["Resize"], [tensor, tv.Resize(30), tv.Normalize(MEAN, STD)]
    yield ["Lambda"], [crop, tv.Lambda(lambda x: x.convert("L")), flip, tensor]
    yield ["FiveCrop"], [crop, tv.FiveCrop(9)]
    yield ["<lambda>"], [crop, lambda x: type(x) is Image.Image]
    yield ["<lambda>"], [crop, tensor, lambda x: x.mul_(2).view(-1)]
    yield ["RandomPosterize"], [crop, tv.RandomPosterize(9)]
    yield ["RandomPosterize"], [crop, tv.RandomPosterize(0)]
    yield [], [tv.Resize(9), tv.GaussianBlur(23)]
    yield [], [crop, tv.Grayscale(), tv.RandomInvert(), tensor]
    yield [], [crop, tv.Grayscale(3), tv.Pad((1, 2), padding_mode="reflect")]


with warnings.catch_warnings(action="ignore"):  # v2.ToTensor is deprecated
    CASES = [(slow, tv.Compose(steps)) for tv in (v1, v2) for slow, steps in pipelines(tv)]
CASES += [
    ([], v2.Compose([v2.RandomResizedCrop(20), v2.ToImage(), SCALE, v2.Normalize(MEAN, STD)])),
    ([], v2.Compose([v2.ToImage(), v2.RandomCrop(30, 4), SCALE, v2.ToPureTensor()])),
    (["Resize"], v2.Compose([v2.ToImage(), v2.Resize(30, InterpolationMode.NEAREST)])),
    (["Resize"], v2.Compose([v2.ToImage(), v2.Resize(30, antialias=False)])),
    ([], torch.nn.Sequential(v1.RandomResizedCrop(20), v1.RandomHorizontalFlip())),
    ([], v1.RandomResizedCrop(20)),
    ([], create_transform(32)),
]


@pytest.mark.parametrize(("slow", "compose"), CASES)
def test_the_result_and_the_draws_are_the_originals(slow, compose):
    assert spelled(compose) == slow
    assert_as_original(compose)
    assert_as_original(compose, lazily)


def augmentations(tv):
    yield tv.ColorJitter(0.8, 0.8, 0.8, 0.4), tv.RandomGrayscale(0.3)
    yield tv.RandomSolarize(99.5), tv.RandomPosterize(3), tv.RandomInvert(), tv.RandomEqualize()
    yield tv.RandomAutocontrast(), tv.RandomAdjustSharpness(2), tv.ColorJitter(hue=0.1)
    yield tv.RandomRotation(180, BICUBIC, expand=True, fill=(9, 99, 199)), tv.RandomCrop(30)
    yield tv.RandomAffine(30, (0.2, 0.2), (0.5, 2), 9, BILINEAR), tv.RandomAffine(0, (0.3, 0.3))
    yield tv.RandAugment(4), tv.RandAugment(3, 30, interpolation=BILINEAR, fill=7)
    yield (tv.TrivialAugmentWide(interpolation=BICUBIC),) * 3 + (tv.TrivialAugmentWide(),) * 3
    yield [tv.AutoAugment(policy) for policy in tv.AutoAugmentPolicy]


def timms(**settings):
    return create_transform(40, is_training=True, **settings)


AUGMENTING = [
    tv.Compose([tv.RandomResizedCrop((40, 48)), *steps, tv.RandomHorizontalFlip()])
    for tv in (v1, v2)
    for steps in augmentations(tv)
]
AUGMENTING += [
    timms(auto_augment="rand-m9-mstd0.5-inc1-n6", re_prob=0.5, re_mode="pixel"),
    timms(auto_augment="rand-m15-mmax30-mstd200-n6", interpolation="bicubic", use_prefetcher=True),
    timms(auto_augment="rand-m7-n3-p1-t3aw", color_jitter_prob=0.5, grayscale_prob=0.3),
    *(timms(auto_augment=policy) for policy in ("v0", "originalr", "3a")),
]


@pytest.mark.parametrize("compose", AUGMENTING)
def test_augmentations_give_the_originals_pixels(compose):
    assert spelled(compose) == []
    assert_as_original(compose, lazily, seeds=25)


@pytest.mark.parametrize("tv", [v1, v2])
def test_a_flip_stays_behind_a_mean_image(tv):
    floats = [tv.PILToTensor(), tv.ConvertImageDtype(torch.float32)]
    normalize = tv.Normalize(torch.rand(3, 70, 93), [0.5])
    assert_as_original(tv.Compose([*floats, normalize, tv.RandomHorizontalFlip(1)]), seeds=1)


@pytest.mark.parametrize("tv", [v1, v2])
def test_a_blur_is_within_one_level(tv):
    assert_as_original(tv.Compose([tv.RandomApply([tv.GaussianBlur((5, 23))])]), atol=1)


@pytest.mark.parametrize(
    "compose",
    [
        timms(train_crop_mode="rkrr"),
        timms(auto_augment="augmix-m5"),
        create_transform((30, 40), crop_mode="border", crop_border_pixels=2),
    ],
)
def test_timms_rarer_settings_give_its_pixels(compose):
    assert_as_original(compose, lazily)


@pytest.mark.parametrize("tv", [v1, v2])
def test_known_steps_do_not_reach_pillow_or_torchvisions_arithmetic(tv, monkeypatch):
    steps = [tv.RandomResizedCrop(24), tv.RandomHorizontalFlip(), tv.PILToTensor()]
    fast = accelerate(tv.Compose([*steps, tv.ConvertImageDtype(torch.float32)]))
    fast(lazily())
    calls = []
    for name in ("resize", "lookup"):
        own = getattr(native, name)
        monkeypatch.setattr(
            native, name, lambda *x, own=own, name=name: (calls.append(name), own(*x))
        )
    fast(image := lazily())
    assert calls[-2:] == ["resize", "lookup"] and type(image) is not Image.Image


@pytest.mark.parametrize("tv", [v1, v2])
def test_other_inputs_go_to_the_original(tv):
    compose = tv.Compose([tv.RandomResizedCrop(24), tv.RandomHorizontalFlip(), tv.PILToTensor()])
    for mode in ("L", "P", "RGBA", "I;16"):  # so a re-seeded mask gets its image's crop
        assert_as_original(compose, lambda mode=mode: photo().convert("L").convert(mode))
    assert_as_original(compose, lambda: v1.PILToTensor()(photo()))
    assert_as_original(compose, lambda: None)
    floats = [tv.ConvertImageDtype(torch.float32), tv.Normalize([0.1], [0.3])]
    for ending in (
        floats,
        [*floats, tv.RandomVerticalFlip()],
        [floats[0], tv.Normalize(MEAN, STD)],
    ):
        assert_as_original(tv.Compose([compose, *ending]), lambda: photo().convert("L"))
    mask = tv_tensors.Mask(torch.from_numpy(picture(1, 93, 70)[..., 0].copy()))
    for labels in ((3,), ("cat", None), (mask,), (torch.tensor(3),)):
        assert_as_original(compose, labels=labels)
        assert_as_original(compose, lazily, labels=labels)


def test_a_fill_for_pil_images_is_found_for_a_lazy_one():
    pad = v2.RandomCrop(99, 30, fill={Image.Image: 200, "others": 0})
    assert_same(outcome(pad, 0, lazily()), outcome(pad, 0, photo()))
    assert_as_original(v2.Compose([pad]), lazily)
    assert_as_original(v2.Compose([v2.ToImage(), pad]))


def test_after_to_image_the_pixels_are_those_for_a_pil_image():
    crop = v2.RandomResizedCrop(40)
    first, last = v2.Compose([v2.ToImage(), crop]), v2.Compose([crop, v2.ToImage()])
    assert "PIL image" in accelerate(first).routes()[1]["note"]
    assert_same(outcome(accelerate(first), 0, photo()), outcome(last, 0, photo()))
    assert_as_original(first, atol=1)
    first.transforms.insert(1, v2.ToDtype(torch.uint8, scale=True))
    assert_same(outcome(accelerate(first), 0, photo()), outcome(last, 0, photo()))


@pytest.mark.parametrize("tv", [v1, v2])
def test_edits_hooks_and_patches_take_effect(tv, monkeypatch):
    crop, normalize = tv.RandomResizedCrop(24), tv.Normalize(list(MEAN), list(STD))
    floats = tv.ConvertImageDtype(torch.float32)
    compose = tv.Compose([crop, tv.PILToTensor(), floats, normalize])
    fast = accelerate(compose)
    edits = [
        lambda: setattr(crop, "size", (9, 11)),
        lambda: normalize.mean.__setitem__(0, 3.0),
        lambda: fast.transforms.insert(0, tv.RandomVerticalFlip(1)),
        lambda: normalize.register_forward_hook(lambda _, inputs, result: result.flip(2)),
        lambda: setattr(floats, "forward", lambda image: image.float().flip(1)),
        lambda: monkeypatch.setattr(
            type(compose.transforms[0]), "forward", lambda _, x: x.rotate(9)
        ),
        lambda: setattr(fast, "transforms", [crop]),
    ]
    before = outcome(fast, 0, photo())[0]
    for edit in edits:
        edit()
        assert_same(after := outcome(fast, 0, photo()), outcome(compose, 0, photo()))
        assert not np.array_equal(after[0], before)
        before = after[0]


def test_a_patched_library_function_turns_it_off(monkeypatch):
    original = v1.functional.normalize
    monkeypatch.setattr(v1.functional, "normalize", lambda *x: original(*x).flip(1))
    compose = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])
    assert_as_original(compose)
    assert "normalize has been replaced" in accelerate(compose).routes()[0]["reason"]


def test_it_can_be_pickled_and_copied():
    compose = v1.Compose([v1.RandomResizedCrop(24), v1.ToTensor()])
    fast = accelerate(compose)
    expected = outcome(fast, 0, photo())
    for twin in (pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast), accelerate(fast)):
        assert_same(outcome(twin, 0, photo()), expected)
    assert pickle.loads(pickle.dumps((accelerate, open_image))) == (accelerate, open_image)
    for wrong in ([compose], v1.ToTensor, None):
        with pytest.raises(UsageError, match="takes a transform"):
            accelerate(wrong)
