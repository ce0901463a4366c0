"""Records as Caffe's transformer receives them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dataserver.codecs.base import ArrayImage, Image
from dataserver.codecs.datum import parse_datum
from dataserver.codecs.datum_rows import DatumRows
from dataserver.codecs.opencv import Channels, OpenCvImage, OpenCvResizedImage
from dataserver.sources.base import RecordBytes
from dataserver_client.common.schema import Array, Column, Columns, Indices
from dataserver_client.errors import BadRecordError


@dataclass(frozen=True)
class DatumsDecoder:
    """For a Data layer. With `count`, a record of any other number of channels is bad."""

    tops: tuple[str, ...]
    channels: Channels
    exif_orientation: bool
    count: int | None = None
    _rows: DatumRows = field(default_factory=DatumRows)

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        (raw,) = reads
        if (parsed := self._rows.parse(raw)) is not None:
            self._check(parsed[0].shape[3], "")
            return _columns(self.tops, *parsed)
        datums = [parse_datum(raw[row]) for row in range(len(raw))]
        images: list[Image] = []
        for datum in datums:
            if datum.form == "encoded":
                image = OpenCvImage(datum.values, self.channels, self.exif_orientation)
                self._check(image.channels, "; set force_color or force_gray in transform_param")
                images.append(image)
            else:
                self._check(datum.values.shape[2], "")
                images.append(ArrayImage(datum.values))
        return _columns(self.tops, images, np.array([datum.label for datum in datums]))

    def _check(self, count: int, advice: str) -> None:
        if self.count not in (None, count):
            raise BadRecordError(
                f"its number of channels is {count}, but the others' is {self.count}{advice}"
            )


@dataclass(frozen=True)
class ListedDecoder:
    """For an ImageData layer."""

    tops: tuple[str, ...]
    channels: Channels
    exif_orientation: bool
    new_size: tuple[int, int] | None
    labels: Array

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        (raw,) = reads
        images: list[Image] = []
        for row in range(len(raw)):
            image = OpenCvImage(raw[row], self.channels, self.exif_orientation)
            size = self.new_size or image.size
            images.append(image if size == image.size else OpenCvResizedImage(image, size))
        return _columns(self.tops, images, self.labels[records])


def _columns(tops: tuple[str, ...], images: Column, labels: Array) -> Columns:
    return dict(zip(tops, (images, labels.astype(np.float32)), strict=False))
