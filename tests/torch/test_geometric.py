"""The padding, turning and rescaling transforms give torchvision's pixels and coordinates."""

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import torch
from dataserver.ops.base import Draws, run_steps
from dataserver.ops.compiler import fuse, ops_for
from dataserver.ops.coordinates import values_of
from dataserver.ops.images import put_values
from dataserver.ops.rows import RowBatch, images_of, whole_pixels
from dataserver.usercode.columns import leaves
from dataserver_client import Loader
from dataserver_client import transforms as T
from dataserver_client.usercode.provenance import with_source
from support.transforming import assert_same_boxes, placed, transformed

FILTERS = ("nearest", "bilinear", "bicubic")
MODES = ("constant", "edge", "reflect", "symmetric")


def noise(rng, channels=3, least=9):
    return rng.integers(0, 256, (*rng.integers(least, 70, 2), channels), np.uint8)


def pil(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def twice(value):
    return float(value), float(value)


def fixed_step(name, rng):
    """The arguments of a step that leave it nothing to draw."""
    kernel = {"interpolation": v1.InterpolationMode(str(rng.choice(FILTERS)))}
    center = rng.uniform(0, 40, 2).round(1).tolist() if rng.random() < 0.3 else None
    angle = rng.choice([rng.uniform(-400, 400), 45 * rng.integers(-8, 9)], p=[0.6, 0.4])
    turn = {"degrees": twice(angle), "center": center, "fill": int(rng.integers(256)), **kernel}
    sides = rng.integers(8, 90, 2).tolist()
    return {
        "Pad": {
            "padding": rng.integers(-4, 9, rng.choice([1, 2, 4])).tolist(),
            "fill": turn["fill"],
            "padding_mode": str(rng.choice(MODES)),
        },
        "CenterCrop": {"size": sides},
        "RandomRotation": {**turn, "expand": bool(rng.integers(2))},
        "RandomAffine": {
            **turn,
            "scale": twice(rng.choice([1, 1.2, 1.5, rng.uniform(0.4, 2)])),
            "shear": [None, twice(20), (*twice(-11.3), *twice(7))][rng.integers(3)],
        },
        "RandomShortestSize": {"min_size": sides[0], "max_size": sides[1] + 40, **kernel},
        "ScaleJitter": {"target_size": [x + 40 for x in sides], **kernel}
        | {"scale_range": twice(rng.choice([1, rng.uniform(0.5, 2)]))},
    }[name]


NAMES = ["Pad", "CenterCrop", "RandomRotation", "RandomAffine", "RandomShortestSize", "ScaleJitter"]


@pytest.mark.parametrize(
    ("name", "module"), [(x, module) for x in NAMES for module in (v1, v2) if hasattr(module, x)]
)
def test_the_pixels_are_torchvision_s(name, module):
    for seed in range(120):
        rng = np.random.default_rng(seed)
        arguments, channels = fixed_step(name, rng), 1 if seed % 4 == 0 else 3
        step = getattr(T, name)(**arguments)
        step = with_source(step, f"v1.{name}") if module is v1 else step
        images = [noise(rng, channels), noise(rng, channels)]
        column = images if seed % 2 else np.stack([images[0], ~images[0]])
        for made, image in zip(*transformed([step], image=column), column, strict=True):
            expected = getattr(module, name)(**arguments)(pil(image))
            assert np.array_equal(np.atleast_3d(expected), made), (seed, step)


def test_drawn_shifts_and_shears_give_torchvision_s_pixels():
    step = T.RandomAffine(40, (0.3, 0.2), (0.5, 1.5), (-20, 20, -9, 9), "bilinear", (1, 2, 3))
    image = noise(np.random.default_rng(0))
    rows = placed(step, image.shape[1::-1], range(30)).rows
    for made, drawn in zip(*transformed([step], image=[image] * 30), rows, strict=True):
        expected = F.affine(pil(image), **drawn, interpolation=2, fill=[1, 2, 3])
        assert np.array_equal(made, expected)


def run(steps, samples, roles=None):
    """Each column's rows, for samples as a Python dataset gives them."""
    rows = RowBatch({}, {}, np.arange(len(samples)), keeps_modes=True, roles=roles or {})
    put_values(rows, list(leaves(samples)), {})
    run_steps(fuse(ops_for(steps), after_python=True), rows, Draws(rows.records, 0))
    return {
        name.partition("/")[0]: values_of(column)
        if rows.kinds[name] == "array"
        else [whole_pixels(image, rows.clock) for image in images_of(column)]
        for name, column in rows.columns.items()
    }


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("mode", ["1", "P", "RGBA", "I", "F", "tensor"])
def test_a_translated_step_follows_torchvision_for_any_image(name, mode):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        arguments, image = fixed_step(name, rng), pil(noise(rng, 4))
        if mode == "tensor" and name == "Pad":
            arguments["padding"] = np.abs(arguments["padding"]).tolist()
        if mode == "tensor" and "degrees" in arguments:
            arguments["interpolation"] = v1.InterpolationMode(FILTERS[seed % 2])
        image = F.to_image(image) if mode == "tensor" else image.convert(mode)
        step = with_source(getattr(T, name)(**arguments), f"v2.{name}")
        expected = getattr(v2, name)(**arguments)(image)
        if mode in ("tensor", "1"):
            expected = expected.permute(1, 2, 0) if mode == "tensor" else expected.convert("L")
        (made,) = run([step], [{"image": image}])["image"]
        assert np.array_equal(np.atleast_3d(expected), made), (seed, step)


def annotated(rng):
    image = pil(noise(rng, least=20))
    corners = np.sort(rng.uniform(-0.1, 1.1, (rng.integers(6), 2, 2)), axis=1) * image.size
    points = rng.uniform(0, 1, (len(corners), 3, 2)) * image.size
    return {
        "image": image,
        "boxes": corners.reshape(-1, 4).astype("f4"),
        "points": points.astype("f4"),
        "labels": torch.arange(len(corners)),
    }


def typed(sample):
    canvas = {"canvas_size": sample["image"].size[::-1]}
    return sample | {
        "boxes": tv_tensors.BoundingBoxes(sample["boxes"], format="XYXY", **canvas),
        "points": tv_tensors.KeyPoints(sample["points"], **canvas),
    }


def fixed_chain(rng):
    """Steps of every kind, but none with which torchvision's boxes leave its own pixels."""
    others = {
        "Resize": {"size": rng.integers(20, 90, 2).tolist()},
        "CenterCrop": {"size": rng.integers(4, 9, 2).tolist()},
        "RandomHorizontalFlip": {"p": 1},
        "RandomVerticalFlip": {"p": 1},
        "SanitizeBoundingBoxes": {"min_size": 1.7, "min_area": 9.3},
    }
    for name in rng.choice([*NAMES, *others], 3, replace=False).tolist():
        arguments = others.get(name) or fixed_step(name, rng)
        if name == "Pad":
            arguments |= {"padding_mode": "constant", "padding": [3, -1, 0, 2]}
        if arguments.get("expand"):
            arguments |= {"center": None, "degrees": twice(rng.uniform(5, 85))}
        yield name, arguments


@pytest.mark.parametrize("as_tv_tensors", [False, True])
def test_boxes_and_keypoints_move_as_in_v2(as_tv_tensors):
    roles, compared = {} if as_tv_tensors else {"boxes": "boxes", "points": "keypoints"}, 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        chain, samples = list(fixed_chain(rng)), [annotated(rng) for _ in range(3)]
        given = list(map(typed, samples)) if as_tv_tensors else samples
        made = run([getattr(T, name)(**arguments) for name, arguments in chain], given, roles)
        for row, sample in enumerate(map(typed, samples)):
            agrees = True
            for name, arguments in chain if len(sample["boxes"]) else ():
                sample = getattr(v2, name)(**arguments)(sample)
                if not (agrees := sample["points"].canvas_size == sample["image"].size[::-1]):
                    break
            if not agrees:  # v2 has expanded the canvas and the picture to different sizes.
                continue
            kept = sample["labels"]  # v2 does not drop a box's keypoints.
            assert made["labels"][row].tolist() == kept.tolist(), (seed, chain)
            if len(kept):
                np.testing.assert_allclose(made["boxes"][row], sample["boxes"], atol=2e-3)
                np.testing.assert_allclose(made["points"][row], sample["points"][kept], atol=2e-3)
            compared += len(kept)
    assert compared > 700


def test_rotated_boxes_and_videos_follow_too():
    image, arguments = pil(noise(np.random.default_rng(0), least=50)), (twice(25), "bilinear")
    canvas = image.size[::-1]
    boxes = tv_tensors.BoundingBoxes([[25.0, 24, 9, 6, 30]], format="CXCYWHR", canvas_size=canvas)
    sample = {"image": image, "boxes": boxes, "video": tv_tensors.Video(F.to_image(image)[None])}
    made = run([T.Pad(2, 7), T.RandomRotation(*arguments)], [sample])
    expected = v2.Compose([v2.Pad(2, 7), v2.RandomRotation(*arguments)])(sample)
    for name in ("boxes", "video"):
        np.testing.assert_allclose(made[name][0], expected[name], atol=1e-3)


@pytest.mark.usefixtures("running_daemon")
def test_torchvision_s_own_steps_move_declared_arrays():
    samples = [annotated(np.random.default_rng(seed)) for seed in range(4)]
    steps = [v2.RandomZoomOut(side_range=(1, 1), p=1), v2.RandomResize(40, 41)]
    kinds = {"boxes": "boxes", "points": "keypoints"}
    ours = [*steps, T.RandomHorizontalFlip(1)]
    with Loader(samples, 4, transforms=ours, kinds=kinds, ragged="list", timeout=100) as loader:
        batch = next(iter(loader))
    for row, sample in enumerate(map(typed, samples)):
        expected = v2.Compose([*steps, v2.RandomHorizontalFlip(1)])(sample)
        for name in kinds:
            np.testing.assert_allclose(batch[name][row], expected[name], atol=1e-4)


def theirs_drawn(step, count=1500):
    torch.manual_seed(0)
    return [step.make_params([torch.empty(3, 70, 110)]) for _ in range(count)]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("ScaleJitter", ((200, 90), (0.3, 2))), ("RandomShortestSize", ([40, 50, 90, 120], 170))],
)
def test_sizes_have_torchvision_s_distribution(name, arguments):
    ours = placed(getattr(T, name)(*arguments), (110, 70), range(1500)).window
    theirs = [(0, 0, *x["size"][::-1]) for x in theirs_drawn(getattr(v2, name)(*arguments))]
    assert_same_boxes(ours, theirs)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomRotation", (30,)),
        ("RandomAffine", ((-5, 40), (0.05, 0.3), (0.5, 1.5), (-9, 3, 0, 20))),
        ("RandomAffine", (10, None, None, 8)),
    ],
)
def test_turns_have_torchvision_s_distribution(name, arguments):
    drawn = theirs_drawn(getattr(v2, name)(*arguments))
    rows = placed(getattr(T, name)(*arguments), (110, 70), range(1500)).rows
    ours, theirs = (
        np.array([np.hstack([x[k] for k in drawn[0]]) for x in y]) for y in (rows, drawn)
    )
    for a, b in zip(np.sort(ours.T), np.sort(theirs.T), strict=True):
        assert abs(a.searchsorted(b, "right") - b.searchsorted(b, "right")).max() < 0.08 * len(b)
    varied = ours[:, ours.std(axis=0) > 0]
    assert abs(np.corrcoef(varied.T) - np.eye(varied.shape[1])).max() < 0.1


def test_timm_s_evaluation_steps_have_counterparts():
    timm = pytest.importorskip("timm.data.transforms")
    for seed in range(40):
        rng = np.random.default_rng(seed)
        image, (size, crop) = noise(rng, least=20), rng.integers(20, 60, (2, 2)).tolist()
        longest, padding = float(rng.choice([0, 0.4, 1])), ((9, 8, 7), MODES[seed % 4])
        theirs = [timm.TrimBorder(2), timm.ResizeKeepRatio(size, longest, "bicubic")]
        ours = [
            T.Pad(-2),
            T.ResizeKeepRatio(size, longest, "bicubic"),
            T.CenterCrop(crop, *padding),
        ]
        expected = v1.Compose([*theirs, timm.CenterCropOrPad(crop, *padding)])(pil(image))
        assert np.array_equal(transformed(ours, image=[image])[0][0], expected)
