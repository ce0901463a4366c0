"""Datasets that a user's Python makes. Only workers load that code; the daemon never does."""

import collections
import reprlib
import secrets
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import Format, OpenContext, fingerprint_of
from dataserver.ops.base import Draws, Op, Path
from dataserver.ops.declared import put_declared
from dataserver.ops.images import put_values
from dataserver.ops.rows import RowBatch
from dataserver.sources.base import Read, RecordBytes
from dataserver.usercode.blame import outside_records
from dataserver.usercode.call import call_each, call_once, load
from dataserver.usercode.columns import collated_column, leaves
from dataserver_client.common.schema import Columns, Indices
from dataserver_client.errors import DataChangedError, UsageError
from dataserver_client.spec import DatasetSpec
from dataserver_client.transforms import Transform
from dataserver_client.usercode.libraries import trainers_pillow
from dataserver_client.usercode.map_style import (
    PickledObject,
    Summary,
    is_dataset,
    pickle_dataset,
    summarize,
)
from dataserver_client.usercode.nesting import name_of
from dataserver_client.usercode.pickles import Code, code_of

_COLLATING, _EPOCH = 1, 2  # These keys give collate_fn and set_epoch seeds of their own.


class PythonDataset(Dataset):
    """A map-style dataset. It has no schema: a batch takes the form of its samples."""

    format = "python"
    schema = ()

    def __init__(self, target: OpenContext) -> None:
        spec = target.spec
        _check_format(spec, self.format)
        maker, token = pickle_dataset(spec.python), secrets.token_hex(8)
        summary = maker.summary or target.opener.run_in_worker(partial(_examine, maker, token))
        self.length, self.fingerprint = summary.length, summary.fingerprint
        self.leading = (
            _Fetch(maker, _collate_of(spec), token, length=self.length, kinds=_kinds(spec)),
        )
        self.collated = spec.collate_fn is not None
        self.facts = {"python": maker.code.label}
        if summary.classes:
            self.facts = {**self.facts, "classes": list(summary.classes)}

    def reads(self, records: Indices) -> list[Read]:
        return []

    def keys(self, records: Indices) -> list[str]:
        return list(map(str, records.tolist()))

    def decoder(self) -> Decoder:
        return _no_columns


class DecodedDataset(Dataset):
    """A database whose keys and values a user's function turns into samples."""

    format = "decoder"
    schema = ()

    def __init__(self, target: OpenContext) -> None:
        spec = target.spec
        _check_format(spec, self.format)
        decoder = code_of("decoder", spec.decoder)
        raw = DatasetSpec(spec.path, format="raw", readers=spec.readers)
        self._raw = target.open(raw, target.opener)
        self.length = self._raw.length
        self.fingerprint = fingerprint_of(self.format, self._raw.fingerprint)
        fetch = _Fetch(PickledObject(decoder), _collate_of(spec), "", True, kinds=_kinds(spec))
        self.leading = (fetch,)
        self.collated = spec.collate_fn is not None
        self.facts = {**self._raw.facts, "decoder": decoder.label}

    def reads(self, records: Indices) -> list[Read]:
        return self._raw.reads(records)

    def keys(self, records: Indices) -> list[str]:
        return self._raw.keys(records)

    def decoder(self) -> Decoder:
        return self._raw.decoder()


def _no_columns(records: Indices, reads: Sequence[RecordBytes]) -> Columns:
    return {}


def _collate_of(spec: DatasetSpec) -> Code | None:
    return None if spec.collate_fn is None else code_of("collate_fn", spec.collate_fn)


def _kinds(spec: DatasetSpec) -> dict[str, str]:
    if spec.kinds and spec.collate_fn is not None:
        raise UsageError(
            "with a collate_fn, a batch is what that function returns. Leave out `kinds`"
        )
    return dict(spec.kinds or {})


def _check_format(spec: DatasetSpec, setting: str) -> None:
    if spec.format not in (None, setting, "raw"):
        raise UsageError(
            f'`{setting}` cannot be used with format = "{spec.format}". Leave out `format`'
        )


@dataclass(frozen=True, eq=False)
class _Fetch(Transform):
    """Only a dataset makes this transform. The underscore stops a client from naming it."""

    maker: PickledObject  # the dataset or its builder, or else a decoder
    collate: Code | None
    token: str  # It identifies one opening, so that each worker builds the dataset only once.
    decodes: bool = False
    length: int = 0
    kinds: Mapping[str, str] | None = None

    @property
    def _runs_python(self) -> bool:
        return True


@dataclass(eq=False)
class _BuiltDataset:
    dataset: Any
    epoch: tuple[int, int] | None = None  # the epoch and the seed of the last set_epoch


_built: weakref.WeakValueDictionary[str, _BuiltDataset] = weakref.WeakValueDictionary()
# These were built to find their length, and no op holds them yet.
_unclaimed: collections.deque[_BuiltDataset] = collections.deque(maxlen=4)


def _build(maker: PickledObject, token: str) -> _BuiltDataset:
    built = _built.get(token)
    if built is None:
        dataset = load(maker.load, maker.code.label)
        if callable(dataset) and not is_dataset(dataset):
            dataset = load(dataset, maker.code.label)
        built = _built[token] = _BuiltDataset(dataset)
    return built


def _examine(maker: PickledObject, token: str) -> Summary:
    """Find the dataset's length and fingerprint. This runs in a worker, which keeps the dataset."""
    _unclaimed.append(built := _build(maker, token))
    return summarize(built.dataset)


class FetchOp(Op, runs=_Fetch):
    """Gets each record's sample from the user's dataset or decoder, and may collate the samples.

    It is an op rather than a decoder, because the seeds depend on the positions of the rows.
    """

    needs_images = False
    keeps_columns = False

    def __init__(self, fetch: _Fetch, path: Path) -> None:
        super().__init__(fetch, path)
        self._fetch, self._label = fetch, fetch.maker.code.label

    @cached_property
    def _dataset(self) -> _BuiltDataset:
        built = _build(self._fetch.maker, self._fetch.token)
        if built in _unclaimed:
            _unclaimed.remove(built)
        self._check_length(built.dataset)
        return built

    @cached_property
    def _decoder(self) -> Any:
        return load(self._fetch.maker.load, self._label)

    def sample_params(self, draws: Draws, sizes: Indices) -> Draws:
        """The user's code makes its own random choices, so its only parameters are seeds."""
        return draws

    def apply(self, draws: Draws, rows: RowBatch) -> None:
        self._fetch.maker.code.enter()
        get = self._decoder_call(rows) if self._fetch.decodes else self._dataset_call(rows, draws)
        began = time.perf_counter()
        samples = call_each(get, draws.seeds(), rows.bad if self._fetch.collate else None)
        rows.columns = {}
        if self._fetch.collate is None:
            with trainers_pillow():  # an image that was only opened is decoded here
                if self._fetch.kinds:
                    put_declared(rows, samples, self._fetch.kinds)
                else:
                    put_values(rows, list(leaves(samples)), {})
        rows.clock.decode_s += time.perf_counter() - began
        if self._fetch.collate and samples:
            self._put_collated(rows, draws, samples, self._fetch.collate.label)

    def _decoder_call(self, rows: RowBatch) -> Callable[[int], Any]:
        decoder, keys, values = self._decoder, rows.columns["key"], rows.columns["value"]
        return lambda row: decoder(keys[row], values[row])

    def _dataset_call(self, rows: RowBatch, draws: Draws) -> Callable[[int], Any]:
        built, records = self._dataset, rows.records.tolist()
        dataset = built.dataset
        if built.epoch != (rows.epoch, draws.seed) and hasattr(dataset, "set_epoch"):
            (seed,) = draws._replace(positions=np.array([rows.epoch])).seeds(_EPOCH)
            with outside_records():
                call_once(lambda: dataset.set_epoch(rows.epoch), seed, f"{self._label}'s set_epoch")
            self._check_length(dataset)
        built.epoch = (rows.epoch, draws.seed)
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
                "Its length must stay the same. To change it, make a new Loader"
            )

    @cached_property
    def _collate(self) -> Any:
        assert self._fetch.collate is not None
        return load(self._fetch.collate.load, self._fetch.collate.label)

    def _put_collated(self, rows: RowBatch, draws: Draws, samples: Any, label: str) -> None:
        collate = self._collate
        seed = draws.seeds(_COLLATING)[0]
        records = reprlib.repr(rows.records.tolist())
        batch = call_once(lambda: collate(samples), seed, f"for records {records}, {label}")
        for links, (value,) in leaves([batch], collated=True):
            place, column = collated_column(links, value)
            rows.columns[name_of(place)], rows.kinds[name_of(place)] = column, "array"


def _all_at_once(dataset: Any, records: list[int]) -> list[Any] | None:
    """Fetch a plain Hugging Face dataset's rows in one call, which is faster and not random."""
    if type(dataset).__module__ != "datasets.arrow_dataset" or dataset.format["type"] is not None:
        return None
    try:
        return list(dataset.__getitems__(records))
    except Exception:  # Fetching the rows one by one will show the record at fault.
        return None


FORMATS = {
    "python": Format(None, PythonDataset, "python", ("python", "collate_fn", "kinds")),
    "decoder": Format(
        None, DecodedDataset, "decoder", ("decoder", "collate_fn", "kinds", "path", "readers")
    ),
}
