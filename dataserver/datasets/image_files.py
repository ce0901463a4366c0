"""Records made of whole image files and a label: what folders and list files have in common."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from dataserver.codecs.images import open_image
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import fingerprint_of, key_text
from dataserver.sources.base import Read, RecordBytes
from dataserver.sources.index import IndexedSource
from dataserver_client.common.schema import Array, Column, Columns, Field, Indices

# Returns the labels of some records. It is pickled to every worker, so it must be small.
Labels: TypeAlias = Callable[[Indices], Column]

CLASS_LABEL = Field("label", "array", "int64", ())


@dataclass(frozen=True)
class FilesDecoder:
    """Opens some records' image files. Only the headers are read until pixels are needed."""

    images: tuple[str, ...]
    labels: Labels | None
    exif_orientation: bool

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns: Columns = {
            name: [open_image(raw[row], self.exif_orientation) for row in range(len(raw))]
            for name, raw in zip(self.images, reads, strict=True)
        }
        if self.labels is not None:
            columns["label"] = self.labels(records)
        return columns


class ImageFilesDataset(Dataset):
    """Record r has k images, which are the source's k entries from k * r on."""

    compressed = True
    reads_by_row = True

    def __init__(
        self,
        format: str,
        source: IndexedSource,
        decoder: FilesDecoder,
        label: Field | None,
        facts: Mapping[str, Any],
    ) -> None:
        self.format = format
        self._source, self._decoder, self._width = source, decoder, len(decoder.images)
        self._columns = list(range(self._width))
        self.length = len(source) // self._width
        images = [Field(name, "image", "uint8", None, "rgb") for name in decoder.images]
        self.schema = (*images, label) if label else tuple(images)
        self.fingerprint = fingerprint_of(source.fingerprint, self._width, decoder.exif_orientation)
        self.facts = {**facts, "bytes": source.index.metadata["bytes"]}

    def reads(self, records: Indices) -> list[Read]:
        return [Read(self._source, records * self._width + n) for n in self._columns]

    def keys(self, records: Indices) -> list[str]:
        return [key_text(name) for name in self._source.keys(records * self._width)]

    def decoder(self) -> Decoder:
        return self._decoder

    def only(self, fields: Sequence[str]) -> Dataset:
        images = zip(self._decoder.images, self._columns, strict=True)
        kept = {name: column for name, column in images if name in fields}
        narrowed = copy.copy(self)
        narrowed._decoder = replace(self._decoder, images=tuple(kept))
        narrowed._columns = list(kept.values())
        narrowed.schema = tuple(f for f in self.schema if f.kind != "image" or f.name in kept)
        narrowed.compressed = bool(kept)
        return narrowed


@dataclass(frozen=True)
class ClassLabels:
    ends: Indices  # of each class's run of records
    numbers: Indices | None = None  # each run's label, unless that is its place

    def __call__(self, records: Indices) -> Indices:
        runs = self.ends.searchsorted(records, "right")
        return runs if self.numbers is None else self.numbers[runs]


@dataclass(frozen=True)
class NumberLabels:
    values: Array
    dtype: str

    def __call__(self, records: Indices) -> Array:
        return self.values[records].astype(self.dtype)
