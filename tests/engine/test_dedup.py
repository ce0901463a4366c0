"""Jobs that have been sharing batches get their own as soon as anything differs."""

import pytest

from dataserver_client import transforms as T
from support.stepping import Client

WANT = {"records": [0, 1, 2, 3], "positions": [8, 9, 10, 11]}


def peers(engine, *arguments):
    ahead, behind = Client(engine, *arguments), Client(engine, *arguments)
    hits = engine.shared["hits"]
    for record in (6, 7):
        ahead.get([record])
        behind.get([record])
    assert engine.shared["hits"] > hits
    return ahead, behind


def content(sent):
    return [column.tobytes() for column in sent.columns.values()]


@pytest.mark.parametrize("change", [{"records": [3, 2, 1, 0]}, {"positions": [12, 13, 14, 15]}])
def test_other_records_or_positions_are_another_batch(uncached, photos, change):
    crop = [T.RandomCrop(32)]
    alone = Client(uncached, photos, crop)
    expected = content(alone.get(**WANT | change))
    alone.session.close()
    ahead, behind = peers(uncached, photos, crop)
    assert content(ahead.get(**WANT)) != expected
    assert content(behind.get(**WANT | change)) == expected


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"color": "bgr"}, {"layout": "NHWC"}, {"fields": ("label",)}],
    ids=lambda change: next(iter(change)),
)
def test_the_same_want_under_another_recipe_is_another_batch(uncached, photos, change):
    crop = [T.RandomCrop(32)]
    alone = Client(uncached, photos, crop, **change)
    expected = content(alone.get(**WANT))
    alone.session.close()
    uncached.loop.until(lambda: not uncached.datasets.handles)
    ahead, _ = peers(uncached, photos, crop)
    assert content(ahead.get(**WANT)) != expected
    assert content(Client(uncached, photos, crop, **change).get(**WANT)) == expected
