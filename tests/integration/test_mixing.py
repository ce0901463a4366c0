"""MixUp and CutMix, against the same loader without them."""

from typing import NamedTuple

import numpy as np
import pytest

from dataserver.ops.mixing import BatchMixing
from dataserver_client import BadRecordError, Loader, UsageError
from dataserver_client import transforms as T
from support.daemon import Daemon, digests

pytestmark = pytest.mark.slow

STEPS = [T.RandomResizedCrop((20, 24)), T.Normalize(0.5, 0.25), T.RandomErasing()]
EITHER = T.RandomChoice([T.MixUp(num_classes=40), T.CutMix()])


def mixed(images, labels, mix, classes):
    labels = np.eye(classes, dtype=np.float32)[labels]
    own, other = np.float32(mix.weight), np.float32(1 - mix.weight)
    if mix.box:
        left, top, right, bottom = mix.box
        before, images = np.roll(images, 1, 0), images.copy()
        images[..., top:bottom, left:right] = before[..., top:bottom, left:right]
    else:
        images = np.roll(images, 1, 0) * other + images * own
    return images, np.roll(labels, 1, 0) * other + labels * own


def draws(step, positions, first=0, size=(24, 20)):
    mixing = BatchMixing((step,), first, "default", None, True)
    return [mixing.draw(0, position, *size) for position in positions]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_the_rows_that_the_trainer_gets_are_mixed(daemon, on_error, layout):
    options = {"on_error": on_error, "color": "rgb"}
    expected = [each for (each,) in draws(EITHER, range(0, 40, 3), len(STEPS))]
    assert {mix.box is None for mix in expected} == {False, True}
    with (
        daemon.loader("flawed", 3, transforms=STEPS, **options) as plain,
        daemon.loader("flawed", 3, transforms=[*STEPS, EITHER], layout=layout, **options) as loader,
    ):
        for before, (images, labels), mix in zip(plain, loader, expected, strict=True):
            images = images.transpose(0, 3, 1, 2) if layout == "NHWC" else images
            for found, wanted in zip((images, labels), mixed(*before, mix, 40), strict=True):
                np.testing.assert_array_equal(found, wanted, strict=True)


def test_a_batch_with_no_record_left_keeps_its_form(daemon):
    options = {"transforms": [*STEPS, EITHER], "records": [17, 18], "on_error": "skip"}
    with daemon.loader("flawed", 2, **options) as loader:
        ((images, labels),) = loader
    assert (len(images), labels.shape, labels.dtype) == (0, (0, 40), np.float32)


def test_the_bytes_depend_on_neither_daemon_nor_transport_nor_resuming(daemon, data, tmp_path):
    steps = [*STEPS[:2], T.RandomChoice([T.MixUp(alpha=0.2), T.CutMix()])]
    config = tmp_path / "mixed.toml"
    config.write_text(f"""[datasets.photos]
        path = "{data.photos}"
        transforms = [
            {{ name = "RandomResizedCrop", size = [20, 24] }},
            {{ name = "Normalize", mean = 0.5, std = 0.25 }},
            {{ name = "RandomChoice", transforms = [{{ name = "MixUp", alpha = 0.2 }}, "CutMix"] }},
        ]""")
    expected = digests(daemon.loader("photos", 20, shuffle=True, transforms=steps), 2)
    with Daemon(config, "--workers=1", tcp=True, env={"DATASERVER_NATIVE": "0"}) as other:
        assert digests(other.loader("photos", 20, shuffle=True, server=other.tcp), 2) == expected
    with Loader(data.photos, 20, shuffle=True, transforms=steps) as loader:
        assert next(iter(loader)).label.shape == (20, 3)
        saved = loader.state_dict()
    resumed = Loader(data.photos, 20, shuffle=True, transforms=steps)
    resumed.load_state_dict(saved)
    assert digests(resumed, 2) == expected[1:]


def test_labels_are_soft_whether_or_not_a_batch_is_mixed(daemon):
    steps = [T.CenterCrop(8), T.RandomApply([T.CutMix(alpha=50)], p=0.5)]
    with daemon.loader("photos", 3, shuffle=True, transforms=steps) as loader:
        batches = [(images.dtype, labels.copy()) for images, labels in loader]
    assert {(kind, x.dtype, x.shape[1]) for kind, x in batches} == {
        (np.dtype("u1"), np.dtype("f4"), 3)
    }
    assert {bool(np.isin(labels, (0, 1)).all()) for _, labels in batches} == {False, True}


class Growing:
    """Its images are alike within a batch of four, so the slot's layout is often wrong."""

    def __len__(self):
        return 24

    def __getitem__(self, n):
        image = np.full((6 + n // 4, 8, 3), n, np.float32)
        return {"name": f"n{n}", "pixels": image, "target": {"y": n % 5, "soft": np.eye(5)[n % 5]}}


@pytest.mark.parametrize("getter", ["y", "target.y", lambda batch: batch["target"]["soft"]])
def test_a_python_dataset_whose_batches_differ_in_size(getter):
    step = T.MixUp(num_classes=5, labels_getter=getter)
    with Loader(Growing(), 4, transforms=[step]) as loader:
        for first, batch in zip(range(0, 24, 4), loader, strict=True):
            records, ((mix,),) = np.arange(first, first + 4), draws(step, [first])
            images = np.stack([Growing()[n]["pixels"].transpose(2, 0, 1) for n in records])
            images, labels = mixed(images, records % 5, mix, 5)
            np.testing.assert_array_equal(batch["pixels"], images, strict=True)
            np.testing.assert_allclose(
                batch["target"]["soft" if callable(getter) else "y"], labels, 1e-6
            )
            assert batch["name"] == [f"n{n}" for n in records]


class Labelled(NamedTuple):
    image: np.ndarray
    domain: int
    label: int


def test_a_field_that_only_comes_second_is_not_taken_for_the_labels():
    sample, steps = Labelled(np.zeros((8, 8, 3), "u1"), 0, 1), [T.CutMix(num_classes=2)]
    for samples in ([sample] * 2, [sample._asdict()] * 2):
        with Loader(samples, 2, transforms=steps) as loader:
            batch = next(iter(loader))
        _, domains, labels = batch.values() if isinstance(batch, dict) else batch
        assert domains.tolist() == [0, 0]
        np.testing.assert_allclose(labels, [[0, 1]] * 2, 1e-6)
    with pytest.raises(UsageError, match="finds no labels"):
        next(iter(Loader([{"image": sample.image, "domain": 0}] * 2, 2, transforms=steps)))


@pytest.mark.parametrize("alpha", [1e-6, 0.2, 1, 8, 1e6])
def test_weights_follow_the_beta_distribution(alpha):
    ours = np.sort([mix.weight for (mix,) in draws(T.MixUp(alpha), range(800))])
    theirs = np.sort(np.random.default_rng(0).beta(alpha, alpha, 20_000).astype(np.float32))
    at = np.concatenate([ours, theirs])
    gap = ours.searchsorted(at, "right") / len(ours) - theirs.searchsorted(at, "right") / len(
        theirs
    )
    assert abs(gap).max() < 0.06


def test_the_draws_are_those_that_saved_states_rely_on():
    assert draws(EITHER, range(3)) == [
        [(0.8395833333333333, (0, 0, 11, 7))],
        [(0.797582745552063, None)],
        [(0.6354354023933411, None)],
    ]


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        (lambda: [T.CenterCrop(8), T.RandomApply([T.MixUp()], p=0)], {}, "Put Normalize before"),
        (lambda: [T.CutMix(), T.Normalize()], {}, "Normalize cannot follow"),
        (lambda: [T.RandomChoice([T.CutMix(), T.Resize(8)])], {}, "Resize cannot follow"),
        (lambda: [T.Views([T.CutMix()])], {}, "Views cannot follow them, contain"),
        (lambda: [T.CutMix()], {}, "only records of one size"),
        (lambda: [T.CutMix()], {"ragged": "pad"}, "both padded and mixed"),
        (lambda: [T.CutMix()], {"fields": ["label"]}, "needs the images"),
        (lambda: [T.CutMix(labels_getter="y")], {}, "finds no labels"),
        (lambda: [T.CutMix(num_classes=3), T.CutMix(num_classes=4)], {}, "the same num_classes"),
        (lambda: [T.CutMix(labels_getter=lambda batch: batch[1] + 1)], {}, "only looks one up"),
        (lambda: [T.CutMix(labels_getter=None)], {}, "must name a field"),
        (lambda: [T.MixUp(alpha=0)], {}, "alpha must be"),
    ],
)
def test_what_cannot_be_mixed_is_refused(daemon, steps, options, message):
    with pytest.raises(UsageError, match=message):
        next(iter(daemon.loader("photos", 4, transforms=steps(), **options)))


def test_labels_need_their_classes(daemon):
    with pytest.raises(UsageError, match="needs num_classes"):
        next(iter(daemon.loader("raw", 4, transforms=[T.CutMix()])))
    with pytest.raises(BadRecordError, match=r"record 3 .* its label is 3"):
        next(iter(daemon.loader("raw", 4, transforms=[T.CutMix(num_classes=3)])))


def test_an_array_that_kinds_calls_an_image_is_mixed():
    samples = [{"x": np.zeros((8, 8, 3), "u1"), "label": 1}] * 2
    with Loader(samples, 2, kinds={"x": "image"}, transforms=[T.CutMix(num_classes=2)]) as loader:
        np.testing.assert_allclose(next(iter(loader))["label"], [[0, 1]] * 2, 1e-6)


@pytest.mark.parametrize("kind", ["mask", "class_mask"])
def test_masks_are_refused(kind):
    arrays = {"image": np.zeros((2, 8, 8, 3), "u1"), "mask": np.zeros((2, 8, 8), "u1")}
    kinds = {"image": "image", "mask": kind}
    with pytest.raises(UsageError, match="cannot mix masks"):
        next(iter(Loader(arrays, 2, kinds=kinds, transforms=[T.CutMix()])))
