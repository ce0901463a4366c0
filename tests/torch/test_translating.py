"""A translated Compose gives what torchvision gives."""

import copy

import numpy as np
import pytest
from PIL import Image, ImageOps
from timm.data import create_transform
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

import torch
from dataserver_client import DatasetSpec, Loader, UsageError
from dataserver_client import transforms as T
from dataserver_client.usercode.from_torchvision import routes, transform_list
from support.data import image_file, picture, write_folder

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("pictures"), 8)
    with Loader(folder, workers=1, timeout=60) as loader:  # keeps the daemon for the whole file
        len(loader)
        yield folder


def served(folder, transforms, **arguments):
    with Loader(
        folder, 8, transforms=transforms, output="torch", timeout=60, **arguments
    ) as loader:
        return next(iter(loader)).image


def spelled(transforms):
    """Built-in steps by name, and Python ones in brackets."""
    names = (
        x["name"] if x["route"] == "built-in" else f"[{x['name']}]" for x in routes(transforms)
    )
    return " ".join(names)


class Upturned(v1.Resize):
    def forward(self, image):
        return super().forward(image).rotate(180)


def both(tv):
    square, finish = tv.Resize((32, 40)), [tv.ToTensor(), tv.Normalize(MEAN, STD)]
    return [
        ([tv.Resize(40), tv.CenterCrop(33), *finish], "Resize CenterCrop Normalize"),
        ([square, tv.ToTensor()], "Resize Normalize"),
        ([square, tv.PILToTensor(), tv.ConvertImageDtype(torch.float32)], "Resize Normalize"),
        ([tv.Resize((90, 21), InterpolationMode.BICUBIC), tv.PILToTensor()], "Resize"),
        ([tv.Resize((21, 90), InterpolationMode.NEAREST), tv.PILToTensor()], "Resize"),
        ([tv.Resize((21, 90), InterpolationMode.LANCZOS), *finish], "[Resize] Normalize"),
        ([tv.CenterCrop(60), *finish], "CenterCrop Normalize"),
        ([tv.Resize(40, max_size=41), tv.CenterCrop(40), *finish], "Resize CenterCrop Normalize"),
        (
            [square, tv.RandomCrop((38, 44), (1, 2, 3, 4), fill=9), tv.PILToTensor()],
            "Resize RandomCrop",
        ),
        (
            [tv.Grayscale(), tv.Compose([square, tv.RandomVerticalFlip(1)]), tv.ToTensor()],
            "Grayscale Resize RandomVerticalFlip Normalize",
        ),
        (
            [Upturned((9, 9)), tv.RandomHorizontalFlip(1), tv.PILToTensor()],
            "[Upturned] [RandomHorizontalFlip] [PILToTensor]",
        ),
        ([tv.ToTensor(), square, finish[1]], "Normalize [Resize] Normalize"),
        (
            [square, *finish, tv.RandomHorizontalFlip(1), tv.Normalize([1.0], [2.0])],
            "Resize Normalize RandomHorizontalFlip Normalize",
        ),
        (
            [square, tv.Pad((1, 2, 3, 4), 9), tv.RandomRotation((20, 20), fill=(1, 2, 3)), *finish],
            "Resize Pad RandomRotation Normalize",
        ),
        (
            [
                tv.RandomChoice([square, tv.RandomInvert()], [1, 0]),
                tv.RandomApply([tv.RandomSolarize(99, 1), tv.ColorJitter((0.5, 0.5))], 1),
                tv.RandomApply([tv.RandomEqualize(1)], 0),
                *finish,
            ],
            "RandomChoice RandomSolarize ColorJitter RandomApply Normalize",
        ),
        (
            [square, tv.RandomApply([tv.Lambda(abs)], 0), tv.PILToTensor()],
            "Resize [RandomApply] [PILToTensor]",
        ),
        ([square, tv.ToTensor(), tv.RandomInvert(1)], "Resize Normalize [RandomInvert]"),
        ([square, tv.ToTensor(), tv.Lambda(torch.flatten)], "Resize Normalize [Lambda]"),
    ]


SCALE = v2.ToDtype(torch.float32, scale=True)
SMALL, NEAREST = v2.Resize((9, 8)), v2.Resize((9, 8), InterpolationMode.NEAREST)
CASES = [
    *((v1, *case) for case in both(v1)),
    *((v2, *case) for case in both(v2)),
    (v1, [np.array, v1.ToTensor(), v1.CenterCrop(9)], "[array] Normalize [CenterCrop]"),
    (v1, [Upturned((9, 9)), v1.CenterCrop(4), v1.ToTensor()], "[Upturned] CenterCrop Normalize"),
    (v2, [SMALL, v2.ToImage(), SCALE, v2.Normalize(MEAN, STD)], "Resize Normalize"),
    (v2, [v2.ToImage(), NEAREST, SCALE, v2.ToPureTensor()], "[Resize] Normalize"),
    (v2, [v2.ToImage(), v2.CenterCrop(9), v2.Pad(2), SCALE], "CenterCrop Pad Normalize"),
    (v2, [SMALL, v2.ToImage(), v2.ToDtype(torch.float32)], "Resize [ToDtype]"),
    (v2, [SMALL, v2.ToImage(), v2.ToDtype(torch.bfloat16, scale=True)], "Resize [ToDtype]"),
]


@pytest.mark.parametrize(("library", "steps", "route"), CASES)
def test_the_result_is_torchvision_s(folder, library, steps, route):
    compose = library.Compose(steps)
    assert spelled(compose) == route
    expected = torch.stack([compose(Image.open(file)) for file in sorted(folder.glob("*/*"))])
    tolerance = 1e-6 if library is v2 else 0  # v2 multiplies by 1/255 where v1 divides
    torch.testing.assert_close(served(folder, compose), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("tv", [v1, v2])
def test_a_training_pipeline_replays(folder, tv):
    compose = tv.Compose(
        [
            tv.RandomResizedCrop(24),
            tv.RandomApply([tv.ColorJitter(0.4, 0.4)], 0.8),
            tv.RandomHorizontalFlip(),
            tv.ToTensor(),
            tv.Normalize(MEAN, STD),
            tv.RandomErasing(1),
        ]
    )
    route = "RandomResizedCrop RandomApply RandomHorizontalFlip Normalize RandomErasing"
    assert spelled(compose) == route
    images = served(folder, compose)
    assert (images == 0).flatten(1).any(1).all()
    assert torch.equal(served(folder, compose, layout="NHWC"), images.permute(0, 2, 3, 1))
    assert not torch.equal(served(folder, compose, seed=1), images)


def test_after_to_image_the_pixels_are_those_for_a_pil_image(folder):
    steps = [v2.RandomResizedCrop(24), v2.RandAugment()]
    first, last = [v2.ToImage(), *steps, SCALE], [*steps, v2.ToImage(), SCALE]
    assert torch.equal(served(folder, first), served(folder, last))
    assert ["note" in step for step in routes(first)] == [True, True, False]
    assert not any("note" in step for step in routes(last))


def test_the_first_releases_built_ins_keep_their_draws(folder):
    """It ran each group of the other steps as one function."""
    crop, flip, same = v1.RandomResizedCrop(24), v1.RandomHorizontalFlip(), T.Python(copy.copy)
    for group in ([v1.Pad(0)], [v1.RandomInvert(0), v1.RandomPerspective(p=0), v1.Pad(0)]):
        found = served(folder, [*group, crop, *group, flip, v1.ToTensor()])
        assert torch.equal(found, served(folder, [same, crop, same, flip, v1.ToTensor()]))


def test_v2s_mixing_is_built_in(folder):
    choices = [v2.MixUp(alpha=0.2, num_classes=9), v2.CutMix(num_classes=9)]
    found = served(folder, [SMALL, v2.ToImage(), SCALE, v2.RandomChoice(choices)])
    ours = T.RandomChoice([T.MixUp(0.2, 9), T.CutMix(1, 9)])
    assert torch.equal(found, served(folder, [SMALL, T.Normalize(), ours]))
    assert not torch.equal(found, served(folder, [SMALL, T.Normalize()]))


def test_a_hooked_step_runs_as_python(folder):
    invert = v1.RandomInvert(1)
    invert.register_forward_hook(lambda _, inputs, result: inputs[0])
    assert "hooked" in routes([invert])[0]["reason"]
    assert torch.equal(served(folder, [SMALL, invert]), served(folder, [SMALL]))


@pytest.mark.parametrize(
    "settings",
    [
        {"crop_pct": 0.9, "interpolation": "bicubic"},
        {"crop_mode": "border", "crop_border_pixels": 2},
        {"crop_mode": "squash", "use_prefetcher": True},
    ],
)
def test_timms_evaluation_is_built_in(folder, settings):
    compose = create_transform((20, 24), **settings)
    assert "[" not in spelled(compose)
    expected = torch.stack([compose(Image.open(file)) for file in sorted(folder.glob("*/*"))])
    assert torch.equal(served(folder, compose), expected)


def test_timms_training_is_built_in():
    settings = {"auto_augment": "rand-m7-n3-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    compose = create_transform(32, True, interpolation="random", re_count=2, **settings)
    crop, _, policy, _, erasing = transform_list(compose)
    assert crop == T.RandomResizedCrop(32, interpolation="random")
    assert (policy.num_layers, policy.magnitude_std, policy.fill) == (3, 0.5, (124, 116, 104))
    assert len(policy.ops) == 15 and ("SolarizeIncreasing", 0.5, 7) in policy.ops
    assert (erasing.probability, erasing.mode, erasing.max_count) == (0.25, "pixel", 2)
    assert (erasing.min_aspect, erasing.max_aspect) == pytest.approx((0.3, 1 / 0.3))
    for policy in (None, "v0", "3a", "rand-m5-tweights"):
        settings = {"color_jitter_prob": 0.8, "grayscale_prob": 0.1, "gaussian_blur_prob": 0.1}
        assert "[" not in spelled(create_transform(32, True, auto_augment=policy, **settings))
    edited = create_transform(32, True, auto_augment="rand-m9")
    edited.transforms[2].ops[0].aug_fn = lambda image, **_: image
    assert spelled(edited) == "RandomResizedCrop RandomHorizontalFlip [RandAugment] Normalize"


def test_a_built_in_normalize_may_follow_a_tensor(folder):
    steps = [T.Resize((8, 9)), T.Python(v1.ToTensor()), T.Normalize(MEAN, STD, dtype="bfloat16")]
    expected = served(folder, [steps[0], T.Normalize(MEAN, STD)]).bfloat16()
    torch.testing.assert_close(served(folder, steps), expected, atol=0, rtol=0)
    for views in ([T.Views(steps)], [T.Views(steps[:2]), steps[2]]):
        torch.testing.assert_close(served(folder, views), [expected], atol=0, rtol=0)
    with pytest.raises(UsageError, match="Put the transform that makes them last"):
        served(folder, [*steps, T.Python(np.sqrt, "numpy")])
    with pytest.raises(UsageError, match="no bfloat16"):
        next(iter(Loader(folder, transforms=[T.Views(steps)], timeout=60)))


def assert_as_torchvision(data, samples, compose, **arguments):
    with Loader(data, 1, transforms=compose, output="torch", timeout=60, **arguments) as loader:
        for _ in range(3 if arguments else 1):
            for batch, sample in zip(loader, samples, strict=True):
                found, expected = batch[0][0], compose(sample).as_subclass(torch.Tensor)
                torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-6)


PHOTO = Image.fromarray(picture(0, 45, 38))
FADED = Image.merge("RGBA", (*PHOTO.split(), PHOTO.convert("L")))
DEEP = np.asarray(PHOTO)[..., 0].astype(np.uint16) * 257
IN_MODES = {
    **{mode: PHOTO.convert(mode) for mode in ("HSV", "P", "1", "CMYK", "YCbCr", "F")},
    **{mode: FADED.convert(mode) for mode in ("RGBA", "LA")},
    "I;16": Image.fromarray(DEEP),
    "I": Image.fromarray(DEEP.astype(np.int32)),
}


@pytest.mark.parametrize("mode", IN_MODES)
def test_a_mode_outlasts_built_in_steps(folder, mode):
    image = IN_MODES[mode]
    moves = [v1.Resize((20, 29)), v1.RandomHorizontalFlip(1), v1.RandomCrop((22, 31), 1, fill=3)]
    for steps in (moves, [*moves, lambda x: x.convert("RGB")]):
        compose = v1.Compose([*steps, v1.ToTensor()])
        assert_as_torchvision([(image,)], [image], compose)
    for steps in (moves, [*moves, T.Python(lambda x: x.convert("RGB"))]):
        alike = [step if callable(step) else (lambda x: x.convert("RGB")) for step in steps]
        expected = v1.Compose([*alike, v1.ToTensor()])(image)
        found = served(folder, [lambda _: image, T.CenterCrop((38, 45)), *steps, v1.ToTensor()])
        torch.testing.assert_close(found[0], expected, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["int16", "int32", "float16", "float64", "bool"])
def test_only_bytes_are_scaled_by_to_tensor(dtype):
    array = (np.asarray(PHOTO) // 2).astype(dtype)
    stored = DatasetSpec(arrays={"image": array[None]}, kinds={"image": "image"})
    pipelines = [[v1.ToTensor(), v1.RandomVerticalFlip(1)]]
    if dtype.startswith("float"):
        pipelines += [[v1.ToTensor(), v1.Normalize(MEAN, STD)]]
    if dtype != "bool":
        pipelines += [[v1.ToTensor(), v1.ConvertImageDtype(torch.float32)], [v2.ToImage(), SCALE]]
    for steps in pipelines:
        for data in ([(array,)], stored):
            assert_as_torchvision(data, [array], v1.Compose(steps))
    made = v1.Compose([lambda _: array, v1.ToTensor()])
    assert_as_torchvision([(PHOTO,)], [PHOTO], made)


@pytest.mark.parametrize("tv", [v1, v2])
def test_a_dataset_s_tensors_and_arrays_reach_steps_as_they_are(folder, tv):
    tensor = v1.ToTensor()(PHOTO)
    for sample, steps in [
        (tensor, [tv.Resize((9, 11)), tv.Normalize(MEAN, STD)]),
        (tensor, [tv.Resize((9, 11), antialias=False), tv.RandomRotation((30, 30))]),
        (tensor, [tv.RandomRotation((30, 30), InterpolationMode.BILINEAR), tv.Pad(1)]),
        (tensor, [tv.ColorJitter(hue=(0.2, 0.2)), tv.RandomApply([tv.Grayscale(3)], 1)]),
        (tensor, [tv.RandomChoice([tv.RandomSolarize(0.5, 1)]), tv.GaussianBlur(3, 1.0)]),
        (v1.PILToTensor()(PHOTO), [tv.ColorJitter(contrast=(0.6, 0.6)), tv.RandAugment(0)]),
        (v1.PILToTensor()(PHOTO), [tv.Resize(17), tv.ConvertImageDtype(torch.float32)]),
        (np.asarray(PHOTO), [tv.ToPILImage(), tv.Resize(17), tv.PILToTensor()]),
    ]:
        assert_as_torchvision([(sample,)], [sample], tv.Compose(steps))


@pytest.mark.parametrize("scale", [True, False])
def test_a_conversion_to_uint8_is_built_in_and_still_converts(scale):
    steps = [v2.ToImage(), v2.ToDtype(torch.uint8, scale), v2.CenterCrop(9), v2.Pad(1)]
    compose = v2.Compose([*steps, v2.RandomHorizontalFlip(1), SCALE])
    assert spelled(compose) == "ToUint8 CenterCrop Pad RandomHorizontalFlip Normalize"
    for sample in (PHOTO, IN_MODES["I"], v1.ToTensor()(PHOTO) * (1 if scale else 99)):
        assert_as_torchvision([(sample,)], [sample], compose)


@pytest.mark.parametrize("fill", [300, -5, (300, 7.9, 0)])
@pytest.mark.parametrize("tv", [v1, v2])
def test_a_fill_is_clipped_as_pillow_does(folder, tv, fill):
    compose = tv.Compose([tv.RandomCrop((42, 49), 2, fill=fill), tv.PILToTensor()])
    assert spelled(compose) == "RandomCrop"
    assert_as_torchvision([(PHOTO,)], [PHOTO], compose)


def test_a_step_finds_the_file_s_tags_with_and_without_the_cache(folder, tmp_path):
    for orientation, kind in ((1, "jpeg"), (6, "jpeg"), (3, "png"), (8, "webp")):
        exif = Image.Exif()
        exif[0x112] = orientation
        content = image_file(np.asarray(PHOTO), kind, exif=exif)
        (tmp_path / f"{orientation}.{kind}").write_bytes(content)
    images = [Image.open(file).convert("RGB") for file in sorted(tmp_path.iterdir())]
    upright = [ImageOps.exif_transpose, v1.ToTensor()]
    for steps in (upright, [v1.Resize(20), *upright], [v1.Resize(20), upright[0], *upright]):
        compose = v1.Compose(steps)
        assert_as_torchvision(tmp_path, images, compose, pixel_cache="16MB")
        assert_as_torchvision([(image,) for image in images], images, compose)
    turned = DatasetSpec(tmp_path, exif_orientation=True)
    assert_as_torchvision(turned, images, v1.Compose(upright))
