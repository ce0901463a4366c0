"""Whole files with the labels of their class folders, wherever the files are stored."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from dataserver.codecs.images import open_image
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.image_files import CLASS_LABEL, ClassLabels
from dataserver.datasets.media import media_field
from dataserver.sources.base import Read, RecordBytes, fetch
from dataserver_client.common.schema import Bytes, Columns, Field, Indices

# Makes a file of a row of each read. It is pickled to the workers, so it is no lambda.
Extractor: TypeAlias = Callable[..., Bytes]


def whole_file(content: Bytes) -> Bytes:
    return content


@dataclass(frozen=True)
class FolderFiles:
    """Some numbered files of a folder or an archive."""

    count: int
    names: Callable[[Indices], list[str]]
    reads: Callable[[Indices], list[Read]]
    extract: Extractor
    # An index that is made from these files is stored under this name, and with this stamp.
    index_name: tuple[object, ...]
    index_stamp: object

    def contents(self, numbers: Sequence[int] | Indices) -> list[bytes]:
        """Read some files while the dataset is being opened."""
        reads = [fetch(x.source, x.entries) for x in self.reads(np.asarray(numbers, np.int64))]
        return [file.tobytes() for file in extracted(self.extract, reads)]


def extracted(extract: Extractor, reads: Sequence[RecordBytes]) -> list[Bytes]:
    return [extract(*(raw[row] for raw in reads)) for row in range(len(reads[0]))]


@dataclass(frozen=True)
class _FolderDecoder:
    role: str | None  # None if only the labels are needed
    extract: Extractor
    labels: ClassLabels
    exif_orientation: bool

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns: Columns = {"label": self.labels(records)}
        if self.role == "image":
            files = extracted(self.extract, reads)
            columns["image"] = [open_image(file, self.exif_orientation) for file in files]
        elif self.role:
            columns[self.role] = extracted(self.extract, reads)
        return columns


class FolderRecords(Dataset):
    """Has a record for each of `files`. Its opener sets the fingerprint and the facts."""

    compressed = True
    reads_by_row = True

    def __init__(
        self,
        format: str,
        files: FolderFiles,
        role: str,
        labels: ClassLabels,
        exif_orientation: bool,
    ) -> None:
        self.format, self.length, self._files = format, files.count, files
        self._role, self._labels, self._exif_orientation = role, labels, exif_orientation
        if role == "image":
            self.schema = Field(role, "image", "uint8", None, "rgb"), CLASS_LABEL
        else:
            self.schema = media_field(role, "audio" if role == "audio" else "video"), CLASS_LABEL

    def reads(self, records: Indices) -> list[Read]:
        return self._files.reads(records) if self.compressed else []

    def keys(self, records: Indices) -> list[str]:
        return self._files.names(records)

    def decoder(self) -> Decoder:
        role = self._role if self.compressed else None
        return _FolderDecoder(role, self._files.extract, self._labels, self._exif_orientation)

    def only(self, fields: Sequence[str]) -> Self:
        narrowed = copy.copy(self)
        narrowed.schema = tuple(field for field in self.schema if field.name in fields)
        narrowed.compressed = self.compressed and self._role in fields
        return narrowed
