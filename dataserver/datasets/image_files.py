"""Records made of whole image files and a label: what folders and list files have in common."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from dataserver.codecs.images import open_image
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import fingerprint_of, key_text
from dataserver.sources.base import Read, RecordBytes
from dataserver.sources.files import FilesSource
from dataserver_client.common.schema import Column, Columns, Field, Indices

# The labels of some records. It is pickled to every worker, so it is small.
Labels: TypeAlias = Callable[[Indices], Column]

CLASS_LABEL = Field("label", "array", "int64", ())


@dataclass(frozen=True)
class FilesDecoder:
    images: tuple[str, ...]
    labels: Labels | None
    exif_orientation: bool

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns: Columns = {
            name: [open_image(packed[row], self.exif_orientation) for row in range(len(packed))]
            for name, packed in zip(self.images, reads, strict=True)
        }
        if self.labels is not None:
            columns["label"] = self.labels(records)
        return columns


class ImageFiles(Dataset):
    """With k images a record, record r is the source's entries from k * r on."""

    compressed = True

    def __init__(
        self,
        format: str,
        source: FilesSource,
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
