"""ragged="pad", against the same rows as lists."""

from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from dataserver_client import (
    AspectBuckets,
    Clustered,
    DatasetSpec,
    LengthBuckets,
    Loader,
    UsageError,
)
from dataserver_client import transforms as T
from support.daemon import Daemon, digests
from support.data import image_file, picture

pytestmark = pytest.mark.slow


def padded(rows, fill=0):
    shape = np.max([row.shape for row in rows], axis=0)
    block = np.full((len(rows), *shape), fill, rows[0].dtype)
    for target, row in zip(block, rows, strict=True):
        target[tuple(map(slice, row.shape))] = row
    return block


def assert_equal(found, wanted):
    np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("steps", [[], [T.RandomHorizontalFlip(), T.Normalize(0.5, 0.2)]])
def test_images_are_padded_and_come_with_their_sizes(daemon, layout, steps):
    options = {"transforms": steps, "layout": layout, "shuffle": True, "fields": ("image", "key")}
    fill = np.reshape([1, 2, 3], (3, 1, 1) if layout == "NCHW" else 3)
    with (
        daemon.loader("photos", 7, ragged="list", **options) as listed,
        daemon.loader("photos", 7, ragged="pad", pad_value=(1, 2, 3), **options) as loader,
    ):
        for (images, keys), batch in zip(listed, loader, strict=True):
            assert batch._fields == ("image", "key", "image_size") and batch.key == keys
            assert_equal(batch.image, padded(images, fill))
            sizes = [x.shape[1:] if layout == "NCHW" else x.shape[:2] for x in images]
            assert_equal(batch.image_size, np.array(sizes))


def test_the_bytes_depend_on_neither_transport_nor_memory(daemon, served):
    options = {"batches": AspectBuckets(6), "ragged": "pad", "shuffle": True}
    expected = digests(daemon.loader("photos", **options), 2)
    assert digests(daemon.loader("photos", server=daemon.tcp, **options), 2) == expected
    with Daemon(*served, "--workers=1", "--memory=2MB") as small:
        assert digests(small.loader("photos", **options), 2) == expected


def test_images_of_one_size_have_sizes_too(daemon, data):
    with daemon.loader("raw", 5, ragged="pad") as loader:
        images, _, sizes = next(iter(loader))
    assert_equal(images, data.pixels[:5])
    assert sizes.tolist() == [[40, 48]] * 5


def test_skipped_records_leave_no_row(daemon):
    options = {"ragged": "pad", "on_error": "skip", "records": [16, 0, 17, 18]}
    with daemon.loader("flawed", 2, **options) as loader:
        some, none = loader
    assert (some.label.tolist(), some.image_size.tolist()) == ([16], [[48, 64]])
    assert none._fields == some._fields
    assert (none.image.shape, none.image_size.shape) == ((0, 0, 0, 0), (0, 2))


@pytest.mark.parametrize("kind", ["mask", "class_mask"])
def test_masks_are_padded_like_their_images(tmp_path, kind):
    for n, (width, height) in enumerate([(20, 10), (12, 16)]):
        for name, pixels in (
            ("image", picture(n, width, height)),
            ("mask", np.ones((height, width))),
        ):
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / f"{n}.png").write_bytes(image_file(pixels.astype("u1"), "png"))
    spec = DatasetSpec(zip={x: tmp_path / x for x in ("image", "mask")}, kinds={"mask": kind})
    with Loader(spec, 2, ragged="pad", pad_value={"mask": 255}) as loader:
        (batch,) = loader
    assert batch._fields == ("image", "mask", "image_size", "mask_size")
    assert batch.image_size.tolist() == batch.mask_size.tolist() == [[10, 20], [16, 12]]
    assert_equal(
        batch.mask.reshape(2, 16, 20),
        padded([np.ones(x, batch.mask.dtype) for x in batch.mask_size], 255),
    )
    assert not batch.image[0, :, 10:].any()


class Detection:
    def __len__(self):
        return 12

    def __getitem__(self, n):
        count = n % 3 * (n < 8)  # The last batch has no object at all.
        target = {"boxes": np.full((count, 4), n, "f4"), "labels": [n] * count, "id": n}
        return Image.new("RGB", (8 + n, 20 - n), (n, n, n)), target


def test_objects_are_padded_and_counted():
    with Loader(Detection(), 4, ragged="pad", pad_value={"labels": -1}) as loader:
        for first, (images, target, sizes) in zip((0, 4, 8), loader, strict=True):
            samples = [Detection()[n] for n in range(first, first + 4)]
            assert_equal(images, padded([np.array(x).transpose(2, 0, 1) for x, _ in samples]))
            assert sizes.tolist() == [[x.height, x.width] for x, _ in samples]
            assert list(target) == ["boxes", "labels", "id", "boxes_size", "labels_size"]
            assert_equal(target["boxes"], padded([x["boxes"] for _, x in samples]))
            labels = [np.array(x["labels"], np.int64) for _, x in samples]
            assert_equal(target["labels"], padded(labels, -1))
            counts = list(map(len, labels))
            assert target["boxes_size"].tolist() == target["labels_size"].tolist() == counts


def test_a_table_pads_some_fields_and_lists_others():
    with Loader(Detection(), 4, ragged={0: "pad", 1: "list"}) as loader:
        images, target, _ = next(iter(loader))
    assert images.shape == (4, 3, 20, 11) and list(target) == ["boxes", "labels", "id"]
    assert [len(boxes) for boxes in target["boxes"]] == [0, 1, 2, 0]


class Clip(NamedTuple):
    mel: np.ndarray
    words: list


def test_sizes_find_a_place_in_any_form_of_sample(daemon):
    def first(samples, **options):
        with Loader(DatasetSpec(python=samples), 2, ragged="pad", **options) as loader:
            return next(iter(loader))

    tokens, lengths = first([np.arange(2), np.arange(3)])
    assert (tokens.tolist(), lengths.tolist()) == ([[0, 1, 0], [0, 1, 2]], [2, 3])
    clip = first([Clip(np.ones((2, 3)), []), Clip(np.ones((2, 1)), ["a"])])
    assert (clip.mel_size.tolist(), clip.words) == ([[2, 3], [2, 1]], [[], ["a"]])
    chosen = first([{"a": [1], "b": [2]}, {"a": [3, 4.5], "b": []}], fields=("record", "a"))
    assert (chosen._fields, chosen.a.tolist()) == (("record", "a", "a_size"), [[1, 0], [3, 4.5]])
    views = [T.Views([T.Resize(8)], [T.Resize((4, 6))])]
    with daemon.loader("photos", 2, ragged="pad", transforms=views) as loader:
        batch = next(iter(loader))
    assert [x.shape[2:] for x in batch.image] == [tuple(x.max(axis=0)) for x in batch.image_size]


def test_a_batch_far_larger_than_those_before_it():
    samples = [{"ids": np.arange(400_000 if n == 37 else 1 + n % 4)} for n in range(48)]
    with Loader(samples, 4, ragged="pad") as loader:
        for first, batch in zip(range(0, 48, 4), loader, strict=True):
            assert_equal(batch["ids"], padded([x["ids"] for x in samples[first : first + 4]]))


@pytest.mark.parametrize("batches", [LengthBuckets(40), Clustered("at", 5)])
def test_each_planned_batch_is_padded_to_its_own_longest(batches):
    samples = [{"ids": [1] * (1 + n % 20), "at": float(n % 20)} for n in range(60)]
    with Loader(samples, batches=batches, ragged="pad") as loader:
        found = [(x["ids"].shape[1], x["ids"].sum(axis=1), x["ids_size"]) for x in loader]
    assert sum(len(sizes) for *_, sizes in found) == 60
    assert all(width == sizes.max() and (sums == sizes).all() for width, sums, sizes in found)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([np.ones(2, "u1")] * 2, {"pad_value": -1}, "uint8, and cannot be padded with -1"),
        ([np.ones(2, "i4")] * 2, {"pad_value": 0.5}, "cannot be padded with 0.5"),
        ([np.ones(2)] * 2, {"pad_value": (1, 2)}, "length 1, and cannot be padded with"),
        ([np.ones(2)] * 2, {"pad_value": "zero"}, "pad_value must be"),
        ([np.ones(2)] * 2, {"pad_value": 1, "ragged": "list"}, 'needs ragged="pad"'),
        ([np.ones(2)] * 2, {"ragged": {"x": "crop"}}, "ragged must be"),
        ([{"x": [1]}] * 2, {"pad_value": {"y": 1}}, "field 'y'"),
        ([{"x": [1], "x_size": 1}] * 2, {}, "would be called 'x_size'"),
        ([{"x": np.ones(2)}, {"x": np.ones((2, 2))}], {}, "differ in more than size"),
        ([{"x": [[1], [2]]}, {"x": [[1], [2, 3]]}], {}, "differ in more than size"),
        ([Image.new("L", (4, 4)), Image.new("RGB", (4, 4))], {}, "differ in their channels"),
    ],
)
def test_what_cannot_be_padded_is_refused(samples, options, message):
    with pytest.raises(UsageError, match=message):
        list(Loader(DatasetSpec(python=samples), 2, **{"ragged": "pad", **options}))


def test_an_index_may_be_written_as_text_as_in_kinds():
    samples = [(np.ones(n), np.ones(2)) for n in (1, 2)]
    with Loader(samples, 2, ragged={"0": "pad", "1": "list"}, pad_value={"0": 7}) as loader:
        padded, listed, _ = next(iter(loader))
    assert (padded.tolist(), type(listed)) == ([[1, 7], [1, 1]], list)
