"""Caffe's databases, which are an LMDB or a LevelDB with one Datum for each record."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from dataserver.codecs.base import ArrayImage, Box, Image
from dataserver.codecs.datum import Datum, DatumRows, parse_datum
from dataserver.codecs.images import open_image
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import OpenContext, fingerprint_of, key_text
from dataserver.sources.base import Read, RecordBytes, Source, fetch
from dataserver.sources.key_value import KeyValueSource
from dataserver_client.common.schema import Array, Color, Columns, Field, Indices
from dataserver_client.errors import BadRecordError, DatasetError

_SAMPLED_RECORDS = 64
_SAMPLED_BYTES = 8 << 20


def recognises(context: OpenContext) -> bool:
    if context.database is None or is_digits_features(context.database):
        return False
    if context.database.find(b"num-samples") is not None:  # a scene-text database
        return False
    datums, sampled = sample_datums(context.database)
    return 2 * len(datums) >= sampled


def is_digits_features(source: KeyValueSource) -> bool:
    """DIGITS keeps array labels in a second database, so these Datums' own labels mean nothing."""
    if source.path.name != "features" or not (source.path.parent / "labels").is_dir():
        return False
    datums, _ = sample_datums(source)
    return bool(datums) and not any(datum.label for datum in datums)


def sample_datums(source: KeyValueSource) -> tuple[list[Datum], int]:
    """Return the valid Datums in a sample of the records, and the size of the sample."""
    affordable = _SAMPLED_BYTES * len(source) // max(source.index.metadata["bytes"], 1)
    records = fetch(source, source.sample(min(max(affordable, 4), _SAMPLED_RECORDS)))
    datums = []
    for row in range(len(records)):
        with suppress(BadRecordError):
            datums.append(parse_datum(records[row]))
    return datums, len(records)


class OneSourceDataset(Dataset):
    """Record n is entry n of one source."""

    _source: Source
    _decoder: Decoder

    def reads(self, records: Indices) -> list[Read]:
        return [Read(self._source, records)]

    def keys(self, records: Indices) -> list[str]:
        return [key_text(key) for key in self._source.keys(records)]

    def decoder(self) -> Decoder:
        return self._decoder


class CaffeDataset(OneSourceDataset):
    """A database of Datums. Its schema comes from a sample, to which all records are converted."""

    format = "caffe"
    reads_by_row = True

    def __init__(self, context: OpenContext) -> None:
        if context.database is None:
            raise DatasetError(f"{context.path} is not an LMDB or a LevelDB; leave out `format`")
        database, spec = context.database, context.spec
        self._source = database
        datums, _ = sample_datums(database)
        if not datums:
            raise DatasetError(f"{context.path} does not hold Caffe Datums; leave out `format`")
        forms = sorted({datum.form for datum in datums})
        image, channels = _image_field(datums, spec.stored_color)
        self._decoder = DatumDecoder(image, channels, spec.stored_color, spec.exif_orientation)
        self.length = len(self._source)
        self.schema = image, Field("label", "array", "int64", ())
        self.compressed = "encoded" in forms
        self.fingerprint = fingerprint_of(
            self.format, self._source.fingerprint, spec.stored_color, spec.exif_orientation
        )
        self.facts = {
            "storage": database.storage,
            "datums": " and ".join(forms),
            "bytes": database.index.metadata["bytes"],
        }


def _image_field(datums: list[Datum], stored_color: Color) -> tuple[Field, int]:
    """The field that can hold these records, and its number of channels."""
    forms = {datum.form for datum in datums}
    shapes = [datum.values.shape for datum in datums if datum.form != "encoded"]
    counts = Counter(3 if datum.form == "encoded" else datum.values.shape[2] for datum in datums)
    channels = counts.most_common(1)[0][0]
    if channels == 1 and 3 in counts:
        channels = 3
    colors: dict[int, Color] = {1: "gray", 3: "rgb" if "encoded" in forms else stored_color}
    uniform = "encoded" not in forms and len({shape[:2] for shape in shapes}) == 1
    shape = (*shapes[0][:2], channels) if uniform else None
    dtype = "float32" if "float" in forms else "uint8"
    return Field("image", "image", dtype, shape, colors.get(channels)), channels


class DatumDecoder:
    """Gives every record the field's type and colours, whichever form it is stored in."""

    def __init__(
        self, field: Field, channels: int, stored_color: Color, exif_orientation: bool
    ) -> None:
        self._field, self._channels = field, channels
        self._dtype = np.dtype(field.dtype)
        self._stored_color = stored_color
        self._exif_orientation = exif_orientation
        self._rows = DatumRows()

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        (raw,) = reads
        if (parsed := self._rows.parse(raw)) is not None:
            return {"image": self.convert(parsed[0], self._stored_color), "label": parsed[1]}
        datums = [parse_datum(raw[row]) for row in range(len(raw))]
        return {
            "image": [self._image(datum) for datum in datums],
            "label": np.array([datum.label for datum in datums], np.int64),
        }

    def _image(self, datum: Datum) -> Image:
        if datum.form != "encoded":
            return ArrayImage(self.convert(datum.values, self._stored_color))
        image = open_image(datum.values, self._exif_orientation)
        as_wanted = self._field.color == "rgb" and self._dtype == np.uint8
        return image if as_wanted else _ConvertedImage(image, self)

    def convert(self, pixels: Array, color: Color) -> Array:
        """Give channels-last pixels the field's type and colours, if that loses nothing."""
        if pixels.dtype != self._dtype:
            if pixels.dtype != np.uint8:
                raise BadRecordError("it holds floats, but the other records hold bytes")
            pixels = pixels.astype(self._dtype)
        channels = pixels.shape[-1]
        if channels == self._channels:
            return pixels[..., ::-1] if channels == 3 and color != self._field.color else pixels
        if (channels, self._channels) == (1, 3):
            return np.broadcast_to(pixels, (*pixels.shape[:-1], 3))
        if (channels, self._channels) == (3, 1) and pixels.strides[-1] == 0:  # a grey file
            return pixels[..., :1]
        raise BadRecordError(
            f"it has {channels} channels, but the other records have {self._channels}"
        )


class _ConvertedImage:
    """An encoded record in a database of raw ones."""

    def __init__(self, image: Image, decoder: DatumDecoder) -> None:
        self.inner, self._decoder = image, decoder
        self.size = image.size

    def pixels(self, box: Box) -> Array:
        return self._decoder.convert(self.inner.pixels(box), "rgb")
