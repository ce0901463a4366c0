import random

import numpy as np
import pytest
from PIL import Image, ImageOps

from dataserver_client import BadRecordError, DatasetSpec, Loader, UsageError
from dataserver_client import transforms as T
from support.data import picture

pytestmark = pytest.mark.slow

SQUARE = T.Resize((16, 16))


def images(found):
    return np.concatenate([batch.image for batch in found])


def test_python_runs_before_between_and_after_built_ins(batches, folder):
    steps = [
        ImageOps.invert,
        T.Resize((20, 24)),
        T.Python(lambda pixels: pixels[::-1, :, 0], input="numpy"),
        T.CenterCrop(16),
        T.Python(ImageOps.mirror),
    ]
    expected = [
        np.asarray(ImageOps.invert(Image.open(file)).resize((24, 20), Image.Resampling.BILINEAR))
        for file in sorted(folder.glob("*/*"))
    ]
    expected = np.stack(expected)[:, ::-1, ::-1, :1][:, 2:18, 4:20]
    assert np.array_equal(images(batches(folder, transforms=steps, layout="NHWC")), expected)
    normalized = images(batches(folder, transforms=[*steps, T.Normalize(0.5, 2)]))
    assert np.allclose(normalized, (expected.transpose(0, 3, 1, 2) / 255 - 0.5) / 2, atol=1e-6)


def test_each_step_and_epoch_draws_afresh_and_is_never_cached(batches, folder):
    def stamp(pixels):
        return np.append(pixels[0, 0, -1], random.random())[None, None]

    steps = [SQUARE, T.Python(stamp, "numpy"), T.Python(stamp, "numpy")]
    with Loader(folder, 12, transforms=steps, pixel_cache="16MB", timeout=60) as loader:
        epochs = [images(loader) for _ in range(3)]
    assert len(np.unique(epochs)) == 3 * 12 * 2
    assert np.array_equal(images(batches(folder, 5, transforms=steps)), epochs[0])


def test_a_sample_function_may_change_add_and_drop_fields(batches, folder):
    def change(sample):
        sample["image"][0] = 0
        return {"name": f"class {sample['label']}", "image": sample["image"], "extra": (1, 2.0)}

    batch = batches(folder, 12, transforms=[T.Python(change, "sample"), T.RandomCrop((48, 8))])[0]
    assert batch._fields == ("image", "name", "extra")
    assert batch.name == ["class 0"] * 6 + ["class 1"] * 6 and batch.extra[1].tolist() == [2] * 12
    assert batch.image.shape == (12, 3, 48, 8) and not batch.image[0, :, 0].any()


def test_a_function_may_return_several_values(batches, folder):
    batch = batches(folder, transforms=[SQUARE, lambda x: {"both": [x, x], "width": x.width}])[0]
    assert batch.image["width"].tolist() == [16] * 4
    assert np.array_equal(batch.image["both"][1], batches(folder, transforms=[SQUARE])[0].image)


def test_views_are_drawn_independently(batches, folder):
    crop = [T.RandomResizedCrop(16), T.RandomHorizontalFlip()]
    noise = T.Python(lambda x: np.random.rand(2, 2), "numpy")
    views = T.Views(crop, crop, [SQUARE], [noise], [T.Views([noise], [SQUARE, T.Normalize()])])
    (batch,) = batches(folder, 12, transforms=[views])
    first, second, square, noisy, (other, scaled) = batch.image
    assert first.shape == second.shape == (12, 3, 16, 16) and batch.label.shape == (12,)
    assert not any(map(np.array_equal, first, second)) and not (noisy == other).any()
    assert np.array_equal(square, images(batches(folder, transforms=[SQUARE])))
    assert np.array_equal(scaled, square / np.float32(255))
    in_fives = batches(folder, 5, transforms=[views])
    assert np.array_equal(np.concatenate([batch.image[1] for batch in in_fives]), second)


def test_each_view_moves_image_and_mask_together(batches):
    pictures = [picture(n, 20, 20) for n in range(4)]
    dataset = [{"photo": Image.fromarray(x), "mask": Image.fromarray(x[..., 2])} for x in pictures]
    upturn = T.Python(lambda sample: {name: x[::-1] for name, x in sample.items()}, "sample")
    (batch,) = batches(dataset, transforms=[T.Views([T.RandomCrop(6)], [upturn, T.RandomCrop(9)])])
    for photo, mask, side in zip(batch["photo"], batch["mask"], (6, 9), strict=True):
        assert photo.shape == (4, 3, side, side) and np.array_equal(photo[:, 2:], mask)


def test_a_spec_may_hold_python_transforms(batches, folder):
    spec = DatasetSpec(folder, transforms=[SQUARE, lambda image: image.convert("L")])
    assert batches(spec)[0].image.shape == (4, 1, 16, 16)


def test_transforms_too_large_to_send_are_refused(folder):
    step = T.Python(lambda image, table=bytes(40 << 20): image)
    with pytest.raises(UsageError, match="load their data on first use"):
        Loader(folder, transforms=[step, T.Views([step])])


def test_an_exception_names_the_file_and_the_line(batches, folder):
    def choosy(image):
        assert image.width != 48 + 3 * 7, "not this one"
        return image

    with pytest.raises(BadRecordError, match=r"(?s)000003\.jpg.*not this one.*in choosy"):
        batches(folder, transforms=[choosy, SQUARE])
    assert len(images(batches(folder, transforms=[choosy, SQUARE], on_error="skip"))) == 11


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([T.Normalize(), T.Python(ImageOps.flip)], 'input="numpy"'),
        ([T.Python(lambda sample: None, "sample")], "returned None"),
        ([T.Python("math:pi")], "not a function"),
        ([T.Views([T.Python(lambda sample: {"other": 1}, "sample")])], "inside Views"),
        ([T.RandomHorizontalFlip], "is a class"),
    ],
)
def test_mistakes_are_named(batches, folder, steps, words):
    with pytest.raises(UsageError, match=words):
        batches(folder, transforms=[SQUARE, *steps])
