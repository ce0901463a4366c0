"""However transforms are folded and batched, the pixels are those of one step after another."""

import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataserver.codecs.base import ArrayImage
from dataserver.native import extension
from dataserver_client import transforms as T
from dataserver_client.errors import BadRecordError, UsageError
from support.transforming import TooSmall, one_by_one, placed, transformed

sides = st.integers(1, 24)
sizes = sides | st.tuples(sides, sides)
kernels = st.sampled_from(["bilinear", "bicubic", "nearest"])
margins = st.integers(0, 9)
transforms = st.one_of(
    st.builds(T.Resize, sizes, kernels),
    st.builds(T.Resize, st.integers(1, 20), kernels, max_size=st.integers(21, 30)),
    st.builds(T.CenterCrop, st.integers(1, 9) | sizes),
    st.builds(T.RandomCrop, st.integers(1, 9) | sizes),
    st.builds(
        T.RandomCrop,
        sizes,
        padding=margins | st.tuples(margins, margins) | st.tuples(*[margins] * 4),
        pad_if_needed=st.booleans(),
        fill=st.integers(0, 255),
        padding_mode=st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
        mask_fill=st.just(255),
    ),
    st.builds(T.RandomResizedCrop, sizes, interpolation=kernels),
    st.builds(T.RandomHorizontalFlip, st.sampled_from([0.5, 1])),
    st.builds(T.RandomVerticalFlip, st.sampled_from([0.5, 1])),
    st.just(T.Normalize(0.4, 0.3)),
)


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("native", [True, False])
@settings(max_examples=300)
@given(
    steps=st.lists(transforms, min_size=1, max_size=5),
    shapes=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=3, max_size=3),
    channels=st.sampled_from([3, 1, 4]),
    dtype=st.sampled_from(["u1", "u1", "f4"]),
    form=st.sampled_from(["array", "images", "ragged"]),
    seed=st.integers(0, 1000),
)
def test_any_sequence_equals_its_steps_one_by_one(
    native, steps, shapes, channels, dtype, form, seed
):
    rng = np.random.default_rng(seed)
    shapes = shapes if form == "ragged" else shapes[:1] * 3
    images = [rng.integers(0, 256, (*shape, channels)).astype(dtype) for shape in shapes]
    masks = [rng.integers(0, 20, (*shape, 1), np.uint8) for shape in shapes]
    gather, positions = np.stack if form == "array" else list, rng.integers(0, 10**12, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extension, "compiled", extension.compiled if native else None)
        try:
            expected = [
                [one_by_one(steps, *row, is_mask) for row in zip(column, positions, strict=True)]
                for column, is_mask in ((images, False), (masks, True))
            ]
        except TooSmall:
            with pytest.raises(BadRecordError, match="the image is only"):
                transformed(steps, positions, image=gather(images), mask=gather(masks))
            return
        made = transformed(steps, positions, image=gather(images), mask=gather(masks))
    for column, wanted in zip(made, expected, strict=True):
        for row, pixels in zip(column, wanted, strict=True):
            np.testing.assert_array_equal(row, pixels, strict=True)


@pytest.mark.parametrize("gather", [np.asarray, list])
def test_a_fill_for_each_channel_and_a_mask_of_wide_values(gather):
    steps = [T.RandomCrop(6, padding=2, fill=(1, 2, 3), mask_fill=-100), T.Resize(9)]
    mask = np.full((1, 2, 2, 1), 2**40 + 1)
    (image,), (mask,) = transformed(steps, image=gather(noise(1, 2, 2, 3)), mask=gather(mask))
    assert image[0, 0].tolist() == [1, 2, 3]
    assert set(mask.ravel()) == {-100, 2**40 + 1}


@pytest.mark.parametrize("gather", [np.asarray, list])
def test_a_crop_larger_than_the_image_names_both_sizes(gather):
    with pytest.raises(BadRecordError, match=r"Crop needs 9x30 .* only 40x20 .* Resize"):
        transformed([T.RandomCrop((30, 9))], image=gather(noise(2, 20, 40, 3)))


@pytest.mark.parametrize("fill", [256, -1, 1e30, (1, 2)])
def test_a_fill_that_does_not_fit_is_refused(fill):
    with pytest.raises(UsageError, match="fill"):
        transformed([T.RandomCrop(4, padding=1, fill=fill)], image=noise(1, 4, 4, 3))


@pytest.mark.parametrize("gather", [np.asarray, list])
@pytest.mark.parametrize(
    "steps",
    [
        [T.Resize(60_000)],
        [T.Resize(20), T.CenterCrop(4)],
        [T.RandomCrop(60_000, pad_if_needed=True)],
    ],
)
def test_a_huge_result_is_refused_before_it_is_made(gather, steps):
    sliver = np.broadcast_to(np.uint8(0), (1, 1, 10**6, 1))
    with pytest.raises(BadRecordError, match="limits"):
        transformed(steps, image=gather(sliver))


def test_images_of_unlike_channels_stay_apart():
    images = [noise(8, 8, 3), noise(9, 9, 1)]
    (made,) = transformed([T.Resize((4, 4))], image=images)
    for row, image in zip(made, images, strict=True):
        assert np.array_equal(row, one_by_one([T.Resize((4, 4))], image, 0))


@pytest.mark.parametrize("crop", [T.RandomCrop(9), T.RandomResizedCrop(9)])
def test_an_image_is_asked_once_and_for_its_crop_alone(crop):
    class Watched(ArrayImage):
        def pixels(self, box):
            asked.append(list(box))
            return super().pixels(box)

    asked, stage = [], placed(crop, (50, 40), [0])
    transformed([crop, T.RandomHorizontalFlip(1)], image=[Watched(noise(40, 50, 3))])
    assert asked == (stage.box if stage.interpolation else stage.window).tolist()


@pytest.mark.skipif(not extension.compiled, reason="the extension is not in use")
@pytest.mark.parametrize(
    "first", [T.RandomCrop(8, padding=2), T.Resize(12), T.RandomResizedCrop(8)]
)
def test_a_uniform_batch_costs_no_python_per_record(first):
    def calls(rows):
        events, batch, tracer = [], noise(rows, 8, 8, 3), sys.getprofile()
        sys.setprofile(lambda *event: events.append(event[1]))
        try:
            transformed([first, T.RandomHorizontalFlip()], image=batch)
        finally:
            sys.setprofile(tracer)
        return events.count("call")

    assert calls(1000) < 200
