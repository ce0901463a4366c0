"""The leading step of a Python dataset: it gets each record's sample, and may collate them."""

import collections
import reprlib
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dataserver.ops.steps import Path, Room, RowBatch, Step, step_for
from dataserver.usercode.blame import on_records
from dataserver.usercode.call import call_each, call_once, load, seeds_for
from dataserver.usercode.columns import collated_column, leaves
from dataserver.usercode.images import put_values
from dataserver_client.errors import DataChangedError
from dataserver_client.transforms import Transform
from dataserver_client.usercode.libraries import trainers_pillow
from dataserver_client.usercode.map_style import Shipped, Summary, is_dataset, summarize
from dataserver_client.usercode.nesting import name_of
from dataserver_client.usercode.pickles import Code

_COLLATING, _EPOCH = 1, 2


@dataclass(frozen=True, eq=False)
class _Fetch(Transform):
    """Only a dataset makes one, so the underscore keeps it out of the clients' list."""

    maker: Shipped  # the dataset or its builder, or else a decoder
    collate: Code | None
    token: str  # of one opening of a dataset, by which each worker builds it once
    decodes: bool = False
    length: int = 0

    @property
    def _runs_python(self) -> bool:
        return True


Fetch = _Fetch


@dataclass(eq=False)
class _Built:
    dataset: Any
    epoch: tuple[int, int] | None = None  # and the seed: what set_epoch last saw


_built: weakref.WeakValueDictionary[str, _Built] = weakref.WeakValueDictionary()
# Built for their length, and not yet held by a step.
_unclaimed: collections.deque[_Built] = collections.deque(maxlen=4)


def _build(maker: Shipped, token: str) -> _Built:
    built = _built.get(token)
    if built is None:
        dataset = load(maker.load, maker.code.label)
        if callable(dataset) and not is_dataset(dataset):
            dataset = load(dataset, maker.code.label)
        built = _built[token] = _Built(dataset)
    return built


def examine(maker: Shipped, token: str) -> Summary:
    """Runs in a worker, which keeps what it built."""
    _unclaimed.append(built := _build(maker, token))
    return summarize(built.dataset)


class _Fetching:
    def __init__(self, fetch: Fetch, path: Path) -> None:
        self._fetch, self._path, self._label = fetch, path, fetch.maker.code.label

    @cached_property
    def _held(self) -> _Built:
        built = _build(self._fetch.maker, self._fetch.token)
        if built in _unclaimed:
            _unclaimed.remove(built)
        self._check_length(built.dataset)
        return built

    @cached_property
    def _decoder(self) -> Any:
        return load(self._fetch.maker.load, self._label)

    def __call__(self, rows: RowBatch, room: Room) -> None:
        self._fetch.maker.code.enter()
        get = self._decoding(rows) if self._fetch.decodes else self._indexing(rows)
        began = time.perf_counter()
        seeds = seeds_for(rows.positions, rows.seed, *self._path)
        samples = call_each(get, seeds, rows.bad if self._fetch.collate else None)
        rows.columns = {}
        if self._fetch.collate is None:
            with trainers_pillow():  # an image that was only opened is decoded here
                put_values(rows, list(leaves(samples)), {})
        rows.clock.decode_s += time.perf_counter() - began
        if self._fetch.collate and samples:
            self._put_collated(rows, samples, self._fetch.collate.label)

    def _decoding(self, rows: RowBatch) -> Callable[[int], Any]:
        decoder, keys, values = self._decoder, rows.columns["key"], rows.columns["value"]
        return lambda row: decoder(keys[row], values[row])

    def _indexing(self, rows: RowBatch) -> Callable[[int], Any]:
        built, records = self._held, rows.records.tolist()
        dataset = built.dataset
        if built.epoch != (rows.epoch, rows.seed) and hasattr(dataset, "set_epoch"):
            (seed,) = seeds_for(np.array([rows.epoch]), rows.seed, *self._path, _EPOCH)
            with on_records(False):
                call_once(lambda: dataset.set_epoch(rows.epoch), seed, f"{self._label}'s set_epoch")
            self._check_length(dataset)
        built.epoch = (rows.epoch, rows.seed)
        began = time.perf_counter()
        fetched = _all_at_once(dataset, records)
        rows.clock.decode_s += time.perf_counter() - began
        if fetched:
            return fetched.__getitem__
        return lambda row: dataset[records[row]]

    def _check_length(self, dataset: Any) -> None:
        if len(dataset) != self._fetch.length:
            raise DataChangedError(
                f"{self._label} had {self._fetch.length:,} records, but now has {len(dataset):,}. "
                "Its length must stay the same; for another, make a new Loader"
            )

    @cached_property
    def _collate(self) -> Any:
        assert self._fetch.collate is not None
        return load(self._fetch.collate.load, self._fetch.collate.label)

    def _put_collated(self, rows: RowBatch, samples: Any, label: str) -> None:
        collate = self._collate
        (seed,) = seeds_for(rows.positions[:1], rows.seed, *self._path, _COLLATING)
        records = reprlib.repr(rows.records.tolist())
        batch = call_once(lambda: collate(samples), seed, f"for records {records}, {label}")
        for links, (value,) in leaves([batch], collated=True):
            place, column = collated_column(links, value)
            rows.columns[name_of(place)], rows.kinds[name_of(place)] = column, "array"


def _all_at_once(dataset: Any, records: list[int]) -> list[Any] | None:
    """A plain Hugging Face dataset draws nothing, and gives the same rows faster together."""
    if type(dataset).__module__ != "datasets.arrow_dataset" or dataset.format["type"] is not None:
        return None
    try:
        return list(dataset.__getitems__(records))
    except Exception:  # one by one, the record at fault will show
        return None


@step_for.register
def _fetching(transform: _Fetch, path: Path) -> Step:
    return _Fetching(transform, path)
