"""Rows of unequal size: they travel in the slot's heap, and `ragged` fixes their type."""

import dataclasses
import logging

import numpy as np
import pytest
from PIL import Image

from dataserver_client import Loader, UsageError
from dataserver_client import transforms as T
from dataserver_client.options import Options
from dataserver_client.prefetch.fetcher import Fetcher
from support.daemon import Daemon, digests
from support.data import picture, write_values

pytestmark = pytest.mark.slow

VALUES = [np.random.default_rng(n).bytes(n * 7919 % 30_000) for n in range(1, 161)]


class Clips:
    """Every eighth record begins a run of four that are all of one size."""

    def __init__(self, bad=(), huge=()):
        self.bad, self.huge = bad, huge

    def __len__(self):
        return 96

    def __getitem__(self, n):
        if n in self.bad:
            raise ValueError("unreadable")
        length = 3 if n % 8 < 4 else n % 7
        samples = 3_000_000 if n in self.huge else 2000 * length
        return {
            "audio": np.arange(samples, dtype=np.float32) + n,
            "target": {"boxes": np.full((length, 4), n, np.int16), "tokens": [n] * length},
            "embedding": np.full(5, n),
            "label": n,
            "name": f"clip {n}",
        }


RAGGED = ["audio", "boxes", "tokens"]


def assert_holds(batch, records):
    samples = [
        Clips(huge=[50])[n] if len(x) > 1e6 else Clips()[n]
        for n, x in zip(records, batch["audio"], strict=True)
    ]
    assert batch["label"].tolist() == list(records)
    assert batch["name"] == [sample["name"] for sample in samples]
    for row, sample in enumerate(samples):
        np.testing.assert_array_equal(batch["audio"][row], sample["audio"], strict=True)
        boxes = batch["target"]["boxes"][row]
        np.testing.assert_array_equal(boxes, sample["target"]["boxes"], strict=True)
        assert list(batch["target"]["tokens"][row]) == sample["target"]["tokens"]


@pytest.fixture
def replies(monkeypatch):
    """Every Made that a loader collects."""
    seen, collect = [], Fetcher.collect

    def noting(self, pending):
        seen.append(pending.answer.reply)
        return collect(self, pending)

    monkeypatch.setattr(Fetcher, "collect", noting)
    return seen


def inline_bytes(replies):
    return sum(len(loose.columns) for made in replies for loose in made.loose)


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ragged")
    path = write_values(folder / "values", VALUES)
    (folder / "config.toml").write_text(f'[datasets.values]\npath = "{path}"\nformat = "raw"\n')
    with Daemon(folder / "config.toml", "--workers=3", tcp=True) as daemon:
        yield daemon


@pytest.mark.parametrize("transport", ["endpoint", "tcp"])
def test_bytes_arrive_whole_and_not_inside_messages(values, replies, transport):
    options = {"shuffle": True, "fields": ["value", "record"], "server": getattr(values, transport)}
    with values.loader("values", 40, **options) as loader:
        for epoch in range(6):
            if epoch == 3:
                replies.clear()
            for batch in loader:
                assert batch.value == [VALUES[record] for record in batch.record]
    assert inline_bytes(replies) == 0
    assert {block.row_shape for made in replies for block in made.blocks} == {(-1,)}


def test_a_client_that_does_not_ask_for_ragged_blocks_gets_the_same(values, replies, monkeypatch):
    expected = digests(values.loader("values", 40, shuffle=True), 3)
    recipe = Options.recipe
    monkeypatch.setattr(
        Options, "recipe", lambda *given: dataclasses.replace(recipe(*given), ragged=False)
    )
    replies.clear()
    assert digests(values.loader("values", 40, shuffle=True), 3) == expected
    assert not any(made.heap or made.blocks for made in replies)


def test_jobs_that_share_batches_share_their_heaps(values):
    loaders = [
        values.loader("values", 16, shuffle=True, seed=5, fields=["value", "record"]) for _ in "ab"
    ]
    hits = values.status()["caches"]["shared"]["hits"]
    with loaders[0], loaders[1]:
        for _ in range(3):
            for pair in zip(*loaders, strict=True):
                assert pair[0].value == pair[1].value == [VALUES[n] for n in pair[0].record]
    assert values.status()["caches"]["shared"]["hits"] > hits


def test_arrays_lists_and_text_use_the_heap_and_stay_valid_while_held(replies):
    with Loader(Clips(), 8, ragged=RAGGED, workers=2) as loader:
        list(loader)
        replies.clear()
        held = [list(loader) for _ in range(2)]
    assert inline_bytes(replies) == 0
    for epoch in held:
        for number, batch in enumerate(epoch):
            assert_holds(batch, range(8 * number, 8 * number + 8))


def test_a_row_that_outgrows_the_heap_and_rows_that_are_bad(replies):
    data = Clips(bad=[41, 66, 67], huge=[50])
    with Loader(data, 8, ragged=RAGGED, on_error="skip", max_bad_records=9, prefetch=1) as loader:
        for number, batch in enumerate(loader):
            assert_holds(batch, [n for n in range(8 * number, 8 * number + 8) if n not in data.bad])
            assert number != 6 or len(batch["audio"][2]) == 3_000_000
    assert inline_bytes(replies[6:7]) > 12_000_000


def kinds(batch):
    columns = (
        batch["audio"],
        batch["target"]["boxes"],
        batch["target"]["tokens"],
        batch["embedding"],
    )
    return tuple(isinstance(column, list) for column in columns)


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    ("ragged", "embedding"), [(RAGGED, False), (["audio", "target"], False), ("list", True)]
)
def test_a_fields_type_does_not_depend_on_its_rows(batch_size, ragged, embedding):
    with Loader(Clips(), batch_size, ragged=ragged) as loader:
        for number, batch in enumerate(loader):
            assert kinds(batch) == (True, True, True, embedding)
            assert_holds(batch, range(batch_size * number, batch_size * (number + 1)))


def test_without_ragged_the_rows_decide_and_a_warning_says_so(caplog):
    with Loader(Clips(), 4) as loader, caplog.at_level(logging.WARNING, "dataserver"):
        found = [kinds(batch) for batch in loader]
    assert found == [(False, False, False, False), (True, True, True, False)] * 12
    assert sum("Pass ragged=['boxes']" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ragged": ["audio", "boxes"]}, "Add 'tokens' to `ragged`"),
        ({"ragged": ["audio", "tokens"]}, "Add 'boxes' to `ragged`"),
        ({"ragged": ["audio", "box"]}, "'box'.*'boxes'"),
        ({"ragged": "audio"}, r'"list" or a list of fields'),
        ({"ragged": "list", "collate_fn": len}, "Leave out `ragged`"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(UsageError, match=message), Loader(Clips(), 4, **options) as loader:
        list(loader)


def test_images_of_unequal_size_can_be_listed(tmp_path):
    pictures = [picture(n, 40 + 8 * (n // 3), 120) for n in range(8)]
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    with Loader(tmp_path, 2, ragged="list", layout="NHWC") as loader:
        batches = [*loader, *loader]
    assert {(isinstance(batch.image, list), batch.label.shape) for batch in batches} == {
        (True, (2,))
    }
    for image, pixels in zip((x for b in batches for x in b.image), 2 * pictures, strict=True):
        np.testing.assert_array_equal(image, pixels, strict=True)
    with pytest.raises(UsageError, match='ragged="list"'), Loader(tmp_path, 2) as loader:
        list(loader)
    with Loader(tmp_path, 2, ragged=["image"], transforms=[T.CenterCrop(8)]) as loader:
        assert [image.shape for image in next(iter(loader)).image] == [(3, 8, 8)] * 2


def pad(samples):
    longest = max(len(sample["audio"]) for sample in samples)
    return np.stack([np.pad(x["audio"], (0, longest - len(x["audio"]))) for x in samples])


def test_a_collated_batch_may_have_another_shape_each_time(replies):
    with Loader(Clips(), 3, collate_fn=pad) as loader:
        list(loader)
        replies.clear()
        for number, batch in enumerate(loader):
            expected = pad([Clips()[n] for n in range(3 * number, 3 * number + 3)])
            np.testing.assert_array_equal(batch, expected, strict=True)
    assert inline_bytes(replies) == 0
