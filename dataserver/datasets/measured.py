"""Any dataset as one number a record, its aspect ratio or length, by which clients fill buckets."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dataserver.codecs.waveform import Waveform
from dataserver.datasets.base import Dataset, Decoder
from dataserver.ops.base import Op
from dataserver.ops.coordinates import values_of
from dataserver.ops.images import image_arrays
from dataserver.ops.rows import RowBatch, sizes_of
from dataserver.sources.base import Read, RecordBytes, Source
from dataserver.sources.index import IndexedSource
from dataserver.sources.ranges import RangeSource
from dataserver.usercode.columns import Cells
from dataserver_client.common.folders import cache_folder
from dataserver_client.common.hashing import hashed
from dataserver_client.common.schema import (
    SPATIAL_KINDS,
    Array,
    Column,
    Columns,
    Field,
    Indices,
    length_field_of,
)
from dataserver_client.errors import BadRecordError, UsageError, unknown_name
from dataserver_client.protocol.messages import Measure
from dataserver_client.transforms import Transform
from dataserver_client.usercode.nesting import place_of

_SIZE = Field("size", "array", "float64", ())
_VERSION = 1
_ENTRY = np.dtype([("size", "<f8"), ("check", "<u8")])
_TOKENS = "input_ids"  # Hugging Face's tokenizers give it beside other lists of the same length.


def measured(dataset: Dataset, measure: Measure, sources: Sequence[Source]) -> Dataset:
    if dataset.collated:
        raise UsageError("batches= needs a batch's rows apart, so leave out collate_fn")
    if dataset.schema:
        return _StoredSizes(dataset, measure, sources)
    return _SampleSizes(dataset, measure)


class _Sizes(Dataset):
    schema: tuple[Field, ...] = (_SIZE,)

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.format, self.length = dataset.format, dataset.length
        self.fingerprint = dataset.fingerprint

    def reads(self, records: Indices) -> list[Read]:
        return self._dataset.reads(records)

    def keys(self, records: Indices) -> list[str]:
        return self._dataset.keys(records)

    def prepare(self) -> None:
        self._dataset.prepare()


class _SampleSizes(_Sizes):
    """A user's Python has to make each sample before it can be measured."""

    schema = ()

    def __init__(self, dataset: Dataset, measure: Measure) -> None:
        super().__init__(dataset)
        self.leading = (*dataset.leading, _MeasureSample(measure))

    def decoder(self) -> Decoder:
        return self._dataset.decoder()


class _StoredSizes(_Sizes):
    """Reads only the records whose sizes neither an index nor an earlier run tells."""

    def __init__(self, dataset: Dataset, measure: Measure, sources: Sequence[Source]) -> None:
        field = _stored_field(dataset.schema, measure)
        super().__init__(dataset.only([field.name]))
        self._known = dataset.lengths(field.name) if measure.what == "length" else None
        is_slow = self._known is None and (field.kind in SPATIAL_KINDS or field.role == "audio")
        file = SizeFile.of(sources, dataset.fingerprint, field.name) if is_slow else None
        if file:
            self._known = file.load(self.length)
        self._decoder = _SizeDecoder(self._dataset.decoder(), field, measure, self._known, file)

    def reads(self, records: Indices) -> list[Read]:
        unknown = records if self._known is None else records[np.isnan(self._known[records])]
        return self._dataset.reads(unknown) if len(unknown) else []

    def decoder(self) -> Decoder:
        return self._decoder

    def chunks(self, records: Indices) -> Indices | None:
        return self._dataset.chunks(records)


@dataclass(frozen=True)
class SizeFile:
    """Keeps sizes between runs. Workers write its entries side by side, each with its own check.

    An entry that is missing, damaged or from before the data changed fails that check.
    """

    path: Path
    key: int

    @classmethod
    def of(cls, sources: Sequence[Source], fingerprint: str, field: str) -> "SizeFile | None":
        """A source's index is written anew whenever its data has changed."""
        files = [
            x.index.file if isinstance(x, IndexedSource | RangeSource) else None for x in sources
        ]
        try:
            stamps = [file.stat().st_ctime_ns for file in files if file]
        except OSError:
            return None
        if not stamps or None in files:
            return None
        name, key = (
            hashlib.sha256(ascii(parts).encode()).hexdigest()
            for parts in ((files, field), (stamps, fingerprint, _VERSION))
        )
        return cls(cache_folder() / "sizes" / name[:32], int(key[:16], 16))

    def load(self, length: int) -> Array:
        """Every record's size, or NaN."""
        sizes = np.full(length, np.nan)
        with contextlib.suppress(OSError):
            entries = np.fromfile(self.path, _ENTRY)[:length]
            valid = entries["check"] == self._checks(np.arange(len(entries)), entries["size"])
            sizes[: len(entries)][valid] = entries["size"][valid]
        return sizes

    def store(self, records: Indices, sizes: Array) -> None:
        entries = np.empty(len(records), _ENTRY)
        entries["size"], entries["check"] = sizes, self._checks(records, sizes)
        starts = [0, *(np.flatnonzero(np.diff(records) != 1) + 1).tolist()]
        with contextlib.suppress(OSError):  # The next run then measures them again.
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                for start, run in zip(starts, np.split(entries, starts[1:]), strict=True):
                    os.pwrite(descriptor, run.tobytes(), int(records[start]) * _ENTRY.itemsize)
            finally:
                os.close(descriptor)

    def _checks(self, records: Indices, sizes: Array) -> Array:
        return hashed(hashed(records, self.key) ^ np.ascontiguousarray(sizes).view(np.uint64))


@dataclass(frozen=True)
class _SizeDecoder:
    decoder: Decoder
    field: Field
    measure: Measure
    known: Array | None
    file: SizeFile | None

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        sizes = np.full(len(records), np.nan) if self.known is None else self.known[records]
        if (unknown := np.isnan(sizes)).any():
            column = self.decoder(records[unknown], reads)[self.field.name]
            is_picture = self.field.kind in SPATIAL_KINDS
            sizes[unknown] = found = _measure(column, is_picture, self.measure, self.field.name)
            if self.file:
                self.file.store(records[unknown], found)
        return {_SIZE.name: sizes}


def _stored_field(schema: Sequence[Field], measure: Measure) -> Field:
    fields = {field.name: field for field in schema}
    audio = {length_field_of(field.name): field for field in schema if field.role == "audio"}
    if measure.by is not None:
        if measure.by not in fields:
            raise UsageError(f"by: {unknown_name('field', measure.by, fields)}")
        return audio.get(measure.by) or fields[measure.by]
    if measure.what == "aspect":
        fitting = [field.name for field in schema if field.kind == "image"][:1]
    elif audio:
        return next(iter(audio.values()))
    else:
        arrays = [field for field in schema if field.kind == "array" and field.shape is None]
        texts = [field for field in schema if field.kind == "text" and field.name != "key"]
        fitting = [field.name for field in arrays or texts]
    return fields[_only(fitting, list(fields), measure)]


def _only(fitting: list[str], names: list[str], measure: Measure) -> str:
    """The one column that can be meant, if `by` names none or several."""
    if len(fitting) > 1:
        fitting = [name for name in fitting if place_of(name).keys[-1] == _TOKENS] or fitting
    if len(fitting) != 1:
        keys = [place_of(name).keys[-1] for name in fitting or names]
        what = "aspect ratio" if measure.what == "aspect" else "length"
        raise UsageError(
            f"it is not clear which of the fields {keys} gives a record's {what}. Name it in "
            "`by`, or pass an array there"
        )
    return fitting[0]


def _measure(column: Column, is_picture: bool, measure: Measure, name: object) -> Array:
    """A single number stands for itself. Any other value has the size that is asked for."""
    is_aspect = measure.what == "aspect"
    if is_picture and is_aspect:
        pairs = sizes_of(column)
        return _checked(pairs[:, 0] / np.maximum(pairs[:, 1], 1), is_aspect)
    try:
        if is_picture:
            raise TypeError
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "iuf":
            return _checked(column.astype(np.float64), is_aspect)
        sizes = list(map(_aspect_of if is_aspect else _length_of, column))
    except (TypeError, ValueError):
        each = (
            "an image, width / height or (height, width)" if is_aspect else "a sequence or length"
        )
        raise UsageError(
            f"by must name a field that holds {each}, which {name!r} does not"
        ) from None
    return _checked(np.array(sizes, np.float64), is_aspect)


def _aspect_of(value: Any) -> float:
    numbers = np.asarray(value).astype(np.float64, casting="same_kind")
    if not numbers.ndim:
        return float(numbers)
    height, width = map(float, numbers.reshape(2))
    return width / height if height > 0 else 0.0


def _length_of(value: Any) -> float:
    if isinstance(value, Waveform):
        return value.length
    return len(value) if _has_length(value) else float(value)


def _has_length(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def _checked(sizes: Array, is_aspect: bool) -> Array:
    for size in sizes[~(np.isfinite(sizes) & (sizes > 0 if is_aspect else sizes >= 0))]:
        raise BadRecordError(f"its size is {size}")
    return sizes


@dataclass(frozen=True)
class _MeasureSample(Transform):
    measure: Measure


class MeasureSampleOp(Op, runs=_MeasureSample):
    """Replaces a sample from a user's Python by its size."""

    is_random = False
    needs_images = False
    keeps_columns = False

    def apply(self, params: None, rows: RowBatch) -> None:
        measure: Measure = self.transform.measure
        pictures = {name: rows.columns[name] for name in rows.named(*SPATIAL_KINDS)}
        if measure.what == "aspect" and not pictures:
            pictures = {name: column for name, (_, column) in image_arrays(rows, True).items()}
        values = {name: _values(column) for name, column in rows.columns.items()} | pictures
        if measure.by is not None:
            fitting = [name for name in values if str(place_of(name).keys[-1]) == measure.by]
        elif measure.what == "aspect":
            fitting = list(pictures)[:1]
        else:
            sized = [x for x in values if x not in pictures and all(map(_has_length, values[x]))]
            fitting = [x for x in sized if not isinstance(values[x][0], str | bytes)] or sized
        name = _only(fitting, list(values), measure)
        sizes = _measure(values[name], name in pictures, measure, place_of(name).keys[-1])
        rows.columns, rows.kinds, rows.traits = {_SIZE.name: sizes}, {_SIZE.name: "array"}, {}


def _values(column: Column) -> Column:
    return list(values_of(column)) if isinstance(column, Cells) else column
