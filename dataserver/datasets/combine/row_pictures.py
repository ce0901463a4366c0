"""Pictures that `kinds` finds row by row: image files as bytes, and arrays of unequal size."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dataserver.codecs.base import ArrayImage
from dataserver.codecs.images import open_image
from dataserver.codecs.signatures import image_format
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.combine.parts import WrappedDataset, WrappedDecoder
from dataserver.datasets.context import fingerprint_of
from dataserver.sources.base import RecordBytes, evenly_spaced, fetch
from dataserver_client.common.schema import Array, Column, Columns, Field, Indices
from dataserver_client.errors import BadRecordError

_SAMPLED_ROWS = 8


def sampled_rows(dataset: Dataset, name: str) -> list[Any]:
    """Return one field's values in a few records, except those that are bad."""
    dataset, rows = dataset.only([name]), []
    dataset.prepare()
    decode = dataset.decoder()
    for records in evenly_spaced(dataset.length, _SAMPLED_ROWS)[:, None]:
        reads = [fetch(read.source, read.entries) for read in dataset.reads(records)]
        with suppress(BadRecordError):
            rows.append(decode(records, reads)[name][0])
    return rows


# A fingerprint hashes the `repr` of this class, so its name and fields are fixed.
@dataclass(frozen=True)
class RowPictures:
    """Makes a picture of each array. A grey one among coloured ones gets their channels."""

    channels_first: bool
    channels: int

    def __call__(self, column: Column) -> Column:
        return [ArrayImage(self._pixels(row)) for row in column]

    def _pixels(self, row: Array) -> Array:
        pixels = row[..., None] if row.ndim == 2 else row
        if row.ndim == 3 and self.channels_first:
            pixels = row.transpose(1, 2, 0)
        if pixels.ndim != 3 or not pixels.size or pixels.shape[2] not in (1, self.channels):
            raise BadRecordError(f"it is {row.shape}, not an image of {self.channels} channels")
        return pixels if pixels.shape[2] == self.channels else pixels.repeat(self.channels, 2)


def with_image_files(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """Decode those of the named fields whose rows are byte strings or vectors of bytes."""
    files = [x.name for x in dataset.schema if x.name in names and _holds_bytes(dataset, x)]
    return _DecodedFilesDataset(dataset, tuple(files)) if files else dataset


def _holds_bytes(dataset: Dataset, field: Field) -> bool:
    if dataset.leading or field.role:
        return False
    if field.kind != "array" or field.dtype not in ("uint8", "int8"):
        return field.dtype == "bytes" and not field.shape
    if field.shape is None:
        return all(row.ndim == 1 for row in sampled_rows(dataset, field.name))
    # Rows of one length are as likely to be flattened pixels, so they must look like files.
    rows = sampled_rows(dataset, field.name) if len(field.shape) == 1 else []
    return any(image_format(row[:32].tobytes()) for row in rows)


class _DecodedFilesDataset(WrappedDataset):
    def __init__(self, dataset: Dataset, names: tuple[str, ...]) -> None:
        super().__init__(dataset)
        self._names, self.compressed = names, True
        self.schema = tuple(
            replace(x, kind="image", dtype="uint8", shape=None, color="rgb")
            if x.name in names
            else x
            for x in dataset.schema
        )
        self.fingerprint = fingerprint_of(dataset.fingerprint, "image files", names)

    def decoder(self) -> Decoder:
        return _DecodedFilesDecoder(self._part.decoder, self._names)

    def only(self, fields: Sequence[str]) -> Self:
        narrowed = super().only(fields)
        narrowed.schema = tuple(field for field in self.schema if field.name in fields)
        narrowed._names = tuple(name for name in self._names if name in fields)
        return narrowed


@dataclass(frozen=True)
class _DecodedFilesDecoder(WrappedDecoder):
    names: tuple[str, ...]

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns = self.part.decoder(records, reads)
        for name in self.names:
            files = (x if isinstance(x, bytes) else np.ascontiguousarray(x) for x in columns[name])
            columns[name] = [open_image(np.frombuffer(file, np.uint8)) for file in files]
        return columns
