"""Data and ImageData layers, whose records are decoded as Caffe's transformer receives them."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from dataserver.codecs.base import ArrayImage, Image
from dataserver.codecs.blob import parse_mean
from dataserver.codecs.datum import DatumRows, parse_datum
from dataserver.codecs.images import all_pixels
from dataserver.codecs.opencv import Channels, OpenCvImage, OpenCvResizedImage
from dataserver.datasets.caffe import CaffeDataset, OneSourceDataset, recognises
from dataserver.datasets.context import OpenContext, fingerprint_of
from dataserver.datasets.prototxt.image_list import open_listed
from dataserver.datasets.prototxt.layer import DataLayer
from dataserver.datasets.prototxt.paths import locate
from dataserver.ops.caffe import Transformer
from dataserver.ops.rows import images_of
from dataserver.sources.base import RecordBytes, Source, evenly_spaced, fetch
from dataserver_client.common.schema import Array, Color, Column, Columns, Field, Indices
from dataserver_client.errors import BadRecordError, DatasetError

_SAMPLED_RECORDS = 9
_MAX_MEAN_BYTES = 1 << 30


class ImageLayerDataset(OneSourceDataset):
    """A layer's records before its transformer, until `transform` adds that."""

    format = "prototxt"
    reads_by_row = True

    def __init__(self, layer: DataLayer, base: Path, context: OpenContext) -> None:
        self._layer, self._base = layer, base
        self.notes: list[str] = []
        self._source = (self._open_datums if layer.type == "Data" else self._open_list)(context)
        self.length = len(self._source)
        self._shapes, dtype = self._sample()
        self._channels = channels = Counter(shape[2] for shape in self._shapes).most_common(1)[0][0]
        if isinstance(self._decoder, DatumsDecoder):
            self._decoder = replace(self._decoder, count=channels)
        # A sample of encoded records of one size does not prove that all have that size.
        uniform = len(set(self._shapes)) == 1 and (layer.new_size or not self.compressed)
        stored: Color = "bgr" if self.compressed else context.spec.stored_color
        colors: dict[int, Color] = {1: "gray", 3: stored, 4: stored}
        shape = self._shapes[0] if uniform else None
        self.schema = (
            Field(layer.tops[0], "image", dtype, shape, colors.get(channels)),
            *(Field(top, "array", "float32", ()) for top in layer.tops[1:]),
        )
        settings = layer.tops, layer.channels, layer.new_size, context.spec.exif_orientation, stored
        self.fingerprint = fingerprint_of(layer.type, self._source.fingerprint, *settings)

    def transform(self) -> None:
        layer, transformer = self._layer, self._layer.transformer
        if layer.mean_file is not None:
            transformer = _with_mean(transformer, locate(self._base, layer.mean_file))
        problems = []
        for sampled in self._shapes:
            try:
                transformer.check(*sampled)
            except BadRecordError as error:
                problems.append(error)
        if len(problems) == len(self._shapes):
            raise DatasetError(f"in {layer.path}, {layer.title} cannot work: {problems[0]}")
        self.leading = (transformer,)
        (image, *label), side = self.schema, transformer.crop_size
        shape = (side, side, self._channels) if side else image.shape
        self.schema = (replace(image, dtype="float32", shape=shape), *label)
        mean = hashlib.sha256(transformer.mean_image).hexdigest()
        self.fingerprint = fingerprint_of(self.fingerprint, transformer, mean)

    def _open_datums(self, context: OpenContext) -> Source:
        layer, path = self._layer, locate(self._base, self._layer.source)
        database = replace(context, path=path)
        if database.database is None or not recognises(database):
            raise DatasetError(
                f"in {layer.path}, {layer.title} reads {path}, which is not an LMDB or a LevelDB "
                "of Caffe Datums; correct its source"
            )
        self.compressed = CaffeDataset(database).compressed
        if layer.channels != "native" and not self.compressed:
            self.notes.append(f"force_{layer.channels} is ignored for raw records, as in Caffe")
        self._decoder = DatumsDecoder(layer.tops, layer.channels, context.spec.exif_orientation)
        return database.database

    def _open_list(self, context: OpenContext) -> Source:
        layer = self._layer
        path = locate(self._base, layer.source)
        source = open_listed(
            path, layer.root_folder, self._base, context.spec.encoding, context.opener
        )
        self.notes += source.index.metadata["warnings"]
        if odd := source.index.metadata.get("odd_labels"):
            self.notes.append(
                "line {} of its list ends in {}, which gives the label {}, as in Caffe".format(*odd)
            )
        self.compressed = True
        labels = np.array(source.index.whole("labels"))
        self._decoder = ListedDecoder(
            layer.tops, layer.channels, context.spec.exif_orientation, layer.new_size, labels
        )
        return source

    def _sample(self) -> tuple[list[tuple[int, ...]], str]:
        """Return the shapes of some valid records, and their dtype."""
        shapes, dtype, problem = [], "uint8", ""
        for records in evenly_spaced(self.length, _SAMPLED_RECORDS)[:, None]:
            try:
                columns = self._decoder(records, [fetch(self._source, records)])
                pixels = all_pixels(images_of(columns[self._layer.tops[0]])[0])
            except BadRecordError as error:
                problem = problem or f"{self.keys(records)[0]}: {error}"
            else:
                shapes.append(pixels.shape)
                dtype = dtype if pixels.dtype == np.uint8 else "float32"
        if not shapes:
            raise DatasetError(f"cannot decode the records of {self._source.path}; {problem}")
        return shapes, dtype


def _with_mean(transformer: Transformer, path: Path) -> Transformer:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_MEAN_BYTES:
            raise ValueError("it is not a BlobProto")
        mean = parse_mean(path.read_bytes())
    except ValueError as error:
        raise DatasetError(
            f"cannot use the mean_file {path}: {error}; make a .binaryproto with `dataserver mean`"
        ) from None
    return replace(transformer, mean_shape=mean.shape, mean_image=mean.tobytes())


@dataclass(frozen=True)
class DatumsDecoder:
    """Decodes a Data layer's records. A record is bad unless it has `count` channels, if given."""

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
    """Decodes an ImageData layer's files."""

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
