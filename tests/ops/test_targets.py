"""Boxes, keypoints and masks that `kinds` names follow their image through a real loader."""

import numpy as np
import pytest
from PIL import Image

from dataserver_client import BadRecordError, DatasetError, DatasetSpec, Loader, UsageError
from dataserver_client import transforms as T
from support.arrays import write_pictures
from support.data import image_file, write_entries
from support.layouts import packed_with_msgpack

pytestmark = pytest.mark.slow

COUNT, HEIGHT, WIDTH = 6, 48, 64
KINDS = {"boxes": "boxes", "points": "keypoints"}


@pytest.fixture(scope="module", autouse=True)
def running_daemon():
    with Loader([0], workers=2, timeout=60) as loader:
        len(loader)
        yield


def record(number):
    """Each of three objects fills its box in one channel, and has its middle as a keypoint."""
    rng = np.random.default_rng(number)
    corners = rng.integers(12, 24, (3, 2))
    boxes = np.hstack([corners, corners + rng.integers(8, 14, (3, 2))])
    masks = np.zeros((3, HEIGHT, WIDTH), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
        mask[top:bottom, left:right] = 1
    middles = (boxes[:, :2] + boxes[:, 2:] - 1) / 2
    return {
        "image": 255 * masks.transpose(1, 2, 0),
        "masks": masks,
        "boxes": boxes,
        "points": np.hstack([middles, [[0], [1], [2]]])[:, None],
        "labels": np.arange(3),
    }


RECORDS = [record(number) for number in range(COUNT)]
ARRAYS = {name: np.stack([each[name] for each in RECORDS]) for name in RECORDS[0]}
STORED = DatasetSpec(arrays=ARRAYS, kinds={"image": "image", "masks": "mask", **KINDS})
SAMPLES = [
    each
    | {"image": Image.fromarray(each["image"]), "boxes": list(each["boxes"]), "labels": [0, 1, 2]}
    for each in RECORDS
]
PYTHON = DatasetSpec(python=SAMPLES, kinds=KINDS)


def served(data, transforms=None, **arguments):
    with Loader(data, COUNT, transforms=transforms, timeout=60, **arguments) as loader:
        batch = next(iter(loader))
    return batch._asdict() if hasattr(batch, "_fields") else batch


def around(mask):
    down, across = mask.nonzero()
    return [across.min(), down.min(), across.max() + 1, down.max() + 1]


def assert_aligned(batch, within):
    for row in range(COUNT):
        for n, label in enumerate(batch["labels"][row]):
            box, (x, y, flag) = batch["boxes"][row][n], batch["points"][row][n][0]
            for mask in (batch["image"][row][label] > 127, batch["masks"][row][n]):
                np.testing.assert_allclose(box, around(mask), atol=within)
            np.testing.assert_allclose([x + 0.5, y + 0.5], (box[:2] + box[2:]) / 2, atol=within)
            assert flag == label


@pytest.mark.parametrize("data", [STORED, PYTHON], ids=["stored", "python"])
@pytest.mark.parametrize(
    ("steps", "within"),
    [
        ([T.RandomHorizontalFlip(), T.Pad((1, 2, 3, -4)), T.RandomVerticalFlip()], 0),
        ([T.CenterCrop((51, 60)), T.RandomCrop((48, 58), 3)], 0),
        ([T.RandomResizedCrop(56, (0.9, 1)), T.Letterbox((60, 80))], 1.2),
        (
            [T.ScaleJitter((64, 64), (1, 1.4)), T.RandomShortestSize([50, 60]), T.Resize((50, 60))],
            1.6,
        ),
        ([T.RandomApply([T.RandomAffine(25, (0.05, 0.05), (0.9, 1.1), 5)])], 1.6),
        ([T.RandomRotation(180, expand=True), T.CenterCrop(80)], 2.2),
    ],
)
def test_boxes_and_keypoints_stay_on_their_objects(data, steps, within):
    batch = served(data, steps)
    assert batch["boxes"].dtype == np.float32
    assert not np.array_equal(batch["boxes"], ARRAYS["boxes"])
    assert_aligned(batch, within)


CUT = [T.Pad((-26, 0, 0, 0)), T.SanitizeBoundingBoxes(min_size=3)]
KEPT = [np.flatnonzero(each["boxes"][:, 2] >= 29).tolist() for each in RECORDS]


@pytest.mark.parametrize("data", [STORED, PYTHON], ids=["stored", "python"])
def test_a_box_is_dropped_with_its_label_mask_and_keypoints(data):
    batch = served(data, CUT, ragged="list")
    assert [list(labels) for labels in batch["labels"]] == KEPT
    assert 0 < sum(map(len, KEPT)) < 3 * COUNT
    for row, kept in enumerate(KEPT):
        assert batch["boxes"][row].tolist() == list(map(around, batch["masks"][row]))
        assert batch["points"][row][:, 0, 2].tolist() == kept


def test_stored_boxes_that_may_be_dropped_are_always_lists():
    batch = served(STORED, [T.SanitizeBoundingBoxes()], fields=["boxes", "labels"])
    assert [type(column) for column in batch.values()] == [list, list]
    batch = served(STORED, [T.Views([T.SanitizeBoundingBoxes()], [])], fields=["boxes", "labels"])
    assert [type(view) for views in batch.values() for view in views] == [list] * 4
    none = served(STORED, [T.SanitizeBoundingBoxes(40)], ragged="list")
    assert (none["boxes"][0].shape, none["masks"][0].shape) == ((0, 4), (0, HEIGHT, WIDTH))


def test_the_fields_that_a_batch_leaves_out_still_count():
    whole = served(STORED, CUT, ragged="list")
    for name in ("labels", "boxes"):
        alone = served(STORED, CUT, fields=[name])[name]
        assert [x.tolist() for x in alone] == [x.tolist() for x in whole[name]]
    flipped = served(STORED, [T.RandomHorizontalFlip(1)], fields=["boxes"])["boxes"]
    assert np.array_equal(flipped[..., 0], WIDTH - ARRAYS["boxes"][..., 2])


@pytest.mark.parametrize("data", [STORED, PYTHON], ids=["stored", "python"])
def test_each_view_has_its_own_targets(data):
    views = T.Views([T.Resize((96, 128))], CUT)
    batch = served(data, [views, T.RandomHorizontalFlip(1)], ragged="list")
    large, cut = ({name: views[n] for name, views in batch.items()} for n in range(2))
    assert_aligned(large, 0.5)
    assert [list(labels) for labels in cut["labels"]] == KEPT
    for boxes, masks in zip(cut["boxes"], cut["masks"], strict=True):
        assert boxes.tolist() == list(map(around, masks))


@pytest.mark.parametrize("getter", [[2, "area"], lambda sample: (sample[2], sample[3]["area"])])
def test_a_tuple_s_members_are_named_by_their_places(getter):
    samples = [(x["image"], x["boxes"], x["labels"], {"area": x["labels"] + 5}) for x in RECORDS]
    steps = [CUT[0], T.SanitizeBoundingBoxes(3, labels_getter=getter)]
    for transforms, pick in ((steps, lambda x: x), ([T.Views(steps)], lambda x: x[0])):
        _, _, labels, more = served(samples, transforms, kinds={1: "boxes"}, ragged="list")
        assert [x.tolist() for x in pick(labels)] == KEPT
        assert [(x - 5).tolist() for x in pick(more["area"])] == KEPT


def test_a_database_s_boxes_vary_in_number_and_survive_the_cache(tmp_path):
    values = [
        packed_with_msgpack(
            {"image": image_file(x["image"], "png"), "boxes": x["boxes"][: n % 4].tolist()}
        )
        for n, x in enumerate(RECORDS)
    ]
    entries = {b"%08d" % n: value for n, value in enumerate(values)}
    entries[b"__keys__"] = packed_with_msgpack(list(entries))
    data = DatasetSpec(write_entries(tmp_path / "db", entries.items()), kinds={"boxes": "boxes"})
    steps = [T.Resize((24, 96)), T.RandomVerticalFlip(1)]
    with Loader(data, COUNT, transforms=steps, pixel_cache="8MB", timeout=60) as loader:
        for _ in range(3):
            ((_, found),) = loader
            for n, boxes in enumerate(found):
                expected = RECORDS[n]["boxes"][: n % 4, [0, 3, 2, 1]] * [1.5, -0.5, 1.5, -0.5]
                assert np.array_equal(boxes, expected + np.array([0, 24, 0, 24]))


def test_sources_must_agree_on_what_is_boxes():
    both = served(DatasetSpec(sources=[STORED, STORED]), [T.Pad(2)])
    assert np.array_equal(both["boxes"], ARRAYS["boxes"] + 2)
    plain = DatasetSpec(arrays=ARRAYS, kinds={"image": "image", "masks": "mask"})
    with pytest.raises(DatasetError, match="float32 boxes"):
        served(DatasetSpec(sources=[STORED, plain]))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_class_mask_is_int64_with_no_channel_axis(tmp_path, layout):
    images, masks = ARRAYS["image"], ARRAYS["masks"].sum(axis=1, dtype=np.uint8)
    for n in range(COUNT):
        write_pictures(tmp_path, {f"i/{n}.png": images[n], f"m/{n}.png": masks[n]})
    kinds = {"image": "image", "mask": "class_mask"}
    for data in (
        DatasetSpec(zip={"image": tmp_path / "i", "mask": tmp_path / "m"}, kinds=kinds),
        DatasetSpec(arrays={"image": images, "mask": masks}, kinds=kinds),
        DatasetSpec(
            python=[{"image": x, "mask": y} for x, y in zip(images, masks, strict=True)],
            kinds=kinds,
        ),
    ):
        expected = masks.astype(np.int64)
        found = served(data, layout=layout)["mask"]
        np.testing.assert_array_equal(found, expected, strict=True)
        found = served(data, [T.Pad(1, mask_fill=-100), T.Normalize()], layout=layout)["mask"]
        padded = np.pad(expected, [(0, 0), (1, 1), (1, 1)], constant_values=-100)
        np.testing.assert_array_equal(found, padded, strict=True)


def test_kinds_overrule_what_a_sample_looks_like():
    grey = Image.fromarray(RECORDS[0]["masks"][0] * 200)
    samples = [{"a": grey, "b": grey, "mask": np.ones((HEIGHT, WIDTH), int)}] * COUNT
    batch = served(samples, [T.Resize(70)], kinds={"b": "mask", "mask": "array"})
    assert set(batch["b"].ravel()) == {0, 200} < set(batch["a"].ravel())
    assert batch["mask"].shape == (COUNT, HEIGHT, WIDTH)


def changed(**fields):
    return DatasetSpec(python=[SAMPLES[0] | fields] * COUNT, kinds=KINDS)


def stored(**kinds):
    return DatasetSpec(arrays=ARRAYS, kinds={"image": "image", **kinds})


@pytest.mark.parametrize(
    ("data", "step", "error", "words"),
    [
        (stored(), T.Pad(1), UsageError, "cannot move 'boxes'.* `kinds`"),
        (stored(points="boxes"), None, UsageError, r"points is float64 \(3, 1, 3\), but boxes"),
        (stored(image="boxes", masks="mask"), None, UsageError, "boxes must have the shape"),
        (stored(masks="class_mask"), None, BadRecordError, "3 channels"),
        (STORED, T.Pad(1, padding_mode="reflect"), UsageError, "repeats objects"),
        (STORED, T.RandAugment(), UsageError, "cannot move"),
        (STORED, T.RandomApply([T.RandAugment()]), UsageError, "RandAugment may move"),
        (stored(), T.SanitizeBoundingBoxes(), UsageError, "one field of boxes"),
        (STORED, T.SanitizeBoundingBoxes(labels_getter="lables"), UsageError, "'labels'"),
        (STORED, [T.Views([], []), T.SanitizeBoundingBoxes()], UsageError, "inside each view"),
        (DatasetSpec(python=SAMPLES, kinds={"box": "boxes"}), None, UsageError, "'boxes'"),
        (DatasetSpec(python=SAMPLES, kinds={"labels": "mask"}), None, UsageError, "two or three"),
        (DatasetSpec(python=SAMPLES, kinds=KINDS, collate_fn=list), None, UsageError, "collate_fn"),
        (changed(boxes=[[1, 2, 3]]), None, BadRecordError, r"int64 \(1, 3\), but boxes"),
        (changed(labels=[1]), T.SanitizeBoundingBoxes(), BadRecordError, "3 boxes, but 'labels'"),
        (changed(labels=1, ids=[1, 2, 3]), T.SanitizeBoundingBoxes(), UsageError, "'ids'"),
        (changed(seg=RECORDS[0]["masks"]), T.SanitizeBoundingBoxes(), UsageError, "'seg' has 3"),
    ],
)
def test_what_cannot_be_done_is_refused(data, step, error, words):
    with pytest.raises(error, match=words):
        served(data, step)


@pytest.mark.parametrize("in_view", [False, True])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"classes": [0, 1, 2]}, r"labels_getter=\['classes'\]"),
        ({"labels": (0, 1, 2)}, "cannot drop labels from 'labels'"),
        ({"masks": list(map(Image.fromarray, RECORDS[0]["masks"]))}, "cannot drop masks"),
    ],
)
def test_no_box_is_dropped_while_its_label_or_mask_stays(fields, words, in_view):
    samples = [{"image": SAMPLES[0]["image"], "boxes": SAMPLES[0]["boxes"], **fields}] * COUNT
    with pytest.raises(UsageError, match=words):
        served(samples, [T.Views(CUT)] if in_view else CUT, kinds={"boxes": "boxes"})
