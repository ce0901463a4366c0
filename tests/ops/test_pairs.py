"""An image and its mask line up, or the record is refused with the way out."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from dataserver_client import BadRecordError, DatasetSpec, Loader, UsageError
from dataserver_client import transforms as T
from support.data import image_file, picture, write_entries
from support.layouts import packed_with_msgpack
from support.scripts import run_script

pytestmark = pytest.mark.slow

SQUARE = [T.Resize((8, 8))]


@pytest.fixture(scope="module", autouse=True)
def running_daemon():
    with Loader([0], workers=1, timeout=60) as loader:
        len(loader)
        yield


def first(data, transforms=None, **arguments):
    with Loader(data, 4, transforms=transforms, timeout=60, **arguments) as loader:
        return next(iter(loader))


def tags(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    return exif


def write_pair(folder, image, mask, orientation=1, kind="png"):
    for name, pixels, exif in (("image", image, tags(orientation)), ("mask", mask, tags(1))):
        (folder / name).mkdir()
        (folder / name / "a.png").write_bytes(image_file(pixels, kind, exif=exif))
    (folder / "list.txt").write_text("image/a.png mask/a.png\n")
    return {"image": folder / "image", "mask": folder / "mask"}


def opened(parts):
    return [{name: Image.open(folder / "a.png").copy() for name, folder in parts.items()}]


@pytest.mark.parametrize("transforms", [None, SQUARE])
def test_sizes_that_differ_are_named_for_every_kind_of_dataset(tmp_path, transforms):
    image, mask = picture(0, 40, 30), picture(0, 41, 20)[..., 0]
    parts = write_pair(tmp_path, image, mask)
    record = packed_with_msgpack({"image": image_file(image), "mask": image_file(mask, "png")})
    write_entries(tmp_path / "db", [(b"00000000", record), (b"__keys__", b"")])
    as_mask = {"mask": "mask"}
    for data, second in [
        (DatasetSpec(zip=parts), "'mask'"),
        (DatasetSpec(tmp_path / "list.txt", kinds={"image2": "mask"}), "'image2'"),
        (DatasetSpec(tmp_path / "db", kinds=as_mask), "'mask'"),
        (
            DatasetSpec(
                arrays={"image": image[None], "mask": mask[None]},
                kinds={"image": "image", **as_mask},
            ),
            "'mask'",
        ),
        (opened(parts), "'mask'"),
        ([{"image": image, "mask": mask}], "'mask'"),
        ([{"image": Image.fromarray(image), "target": mask}], "'target'"),
    ]:
        with pytest.raises(BadRecordError, match=f"'image' is 40x30, but {second} is 41x20"):
            first(data, transforms)
    with pytest.raises(BadRecordError, match=r"sample\[0\] is 40x30, but sample\[1\] is 41x20"):
        first([(Image.fromarray(image), mask)], transforms)


def test_whole_factors_and_two_images_may_differ(tmp_path):
    small = picture(0, 20, 16)
    parts = write_pair(tmp_path, small.repeat(2, 0).repeat(2, 1), small[..., 0])
    as_arrays = [{name: np.asarray(x) for name, x in opened(parts)[0].items()}]
    for data in (DatasetSpec(zip=parts), opened(parts), as_arrays):
        batch = first(data, [T.RandomCrop(8), T.RandomHorizontalFlip(1)])
        image, mask = batch.values() if isinstance(batch, dict) else batch
        assert np.array_equal(image[:, :1, ::2, ::2], mask)
    (tmp_path / "mask/a.png").write_bytes(image_file(picture(0, 13, 11), "png"))
    pair = first(DatasetSpec(zip={"high": parts["image"], "low": parts["mask"]}), SQUARE)
    assert pair.high.shape == pair.low.shape == (1, 3, 8, 8)


def test_a_sample_function_may_bring_the_mask_to_size(tmp_path):
    parts = write_pair(tmp_path, picture(0, 40, 30), picture(0, 41, 31)[..., 0])
    trim = T.Python(lambda sample: {**sample, "mask": sample["mask"][:30, :40]}, "sample")
    assert first(DatasetSpec(zip=parts), [trim]).mask.shape == (1, 1, 30, 40)
    with pytest.raises(BadRecordError, match="41x31"):
        first(DatasetSpec(zip=parts), [T.Python(lambda sample: sample, "sample"), *SQUARE])


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
@pytest.mark.parametrize(("orientation", "height"), [(6, 16), (6, 24), (3, 16), (2, 16)])
def test_an_orientation_that_leaves_doubt_has_a_way_out(tmp_path, kind, orientation, height):
    stored = picture(0, 24, height)
    mask = np.zeros((24, height) if orientation == 6 else (height, 24), np.uint8)
    parts = write_pair(tmp_path, stored, mask, orientation, kind)
    photo = Image.open(parts["image"] / "a.png")
    with pytest.raises(BadRecordError, match=rf"orientation {orientation}.*exif_orientation=True"):
        first(DatasetSpec(zip=parts), SQUARE)
    with pytest.raises(BadRecordError, match="exif_transpose on 'image'"):
        first(opened(parts))

    def served(setting):
        image = {"path": parts["image"], "exif_orientation": setting}
        return first(DatasetSpec(zip={**parts, "image": image}), layout="NHWC").image[0]

    assert np.array_equal(served(True), ImageOps.exif_transpose(photo))
    if mask.shape == stored.shape[:2]:
        assert np.array_equal(served("ignore"), photo)
    else:
        with pytest.raises(BadRecordError, match="24x16, but 'mask' is 16x24"):
            served("ignore")


def test_sizes_can_show_that_a_mask_was_drawn_on_the_stored_pixels(tmp_path):
    stored = picture(0, 24, 16)
    batch = first(DatasetSpec(zip=write_pair(tmp_path, stored, stored[..., 0], 6)))
    assert np.array_equal(batch.image[:, :1], batch.mask)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda image: image.crop((0, 0, 9, 9)), "from 24x16 into 9x9, but is not given 'mask'"),
        (ImageOps.mirror, "mirror flipped or turned the image"),
        (T.Python(lambda pixels: pixels[::-1], "numpy"), "flipped or turned"),
    ],
)
def test_a_function_that_moves_only_the_image_is_refused(tmp_path, step, words):
    pixels = picture(0, 24, 16)
    spec = DatasetSpec(zip=write_pair(tmp_path, pixels, pixels[..., 0]))
    with pytest.raises(UsageError, match=f'{words}.*input="sample"'):
        first(spec, [step])
    assert first(spec, [step], fields=["image"]).image.ndim == 4


def test_any_other_function_beside_a_mask_is_warned_of_once(tmp_path):
    script = """
    import os, sys
    from PIL import Image
    from dataserver_client import Loader

    def tilt(image):
        return image.rotate(10)

    os.dup2(1, 2)
    pair = Image.effect_noise((9, 9), 9).convert("RGB"), Image.new("L", (9, 9))
    with Loader([pair] * 20, 2, transforms=[tilt], workers=1, timeout=60) as loader:
        list(loader)
    """
    assert run_script(tmp_path, script).count("tilt is given only the image, and sample[1]") == 1


@pytest.mark.parametrize("steps", [[T.RandomHorizontalFlip()], [T.Views(SQUARE)]])
def test_built_in_steps_refuse_to_leave_boxes_behind(steps):
    image, boxes = picture(0, 24, 16), np.ones((2, 4))
    stored = DatasetSpec(
        arrays={"image": image[None], "bbox": boxes[None]}, kinds={"image": "image"}
    )
    for data, title in [
        ([{"image": image, "boxes": boxes}], "'boxes'"),
        ([{"image": image, "target": {"keypoints": [[1, 2]]}}], r"\['keypoints'\]"),
        ([{"image": image, "objects": [{"bbox": [1, 2, 3, 4]}]}], "'objects'"),
        (stored, "'bbox'"),
    ]:
        with pytest.raises(UsageError, match=f"cannot move .*{title}.*`fields`"):
            first(data, steps)
        assert first(data, steps, fields=["image"])._fields == ("image",)
        first(data, [T.Normalize()])
