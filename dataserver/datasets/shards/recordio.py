"""MXNet's RecordIO files of images with labels, and InsightFace's variant of them."""

import struct
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from dataserver.codecs.images import open_image
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import OpenContext
from dataserver.datasets.field_names import chosen_fields
from dataserver.datasets.shards import values
from dataserver.datasets.shards.dataset import ShardDataset, sample_of
from dataserver.datasets.shards.detection import ShardFinder
from dataserver.datasets.shards.framing import HeaderReader
from dataserver.sources.base import Read, RecordBytes, evenly_spaced
from dataserver.sources.ranges import RangeSource
from dataserver.sources.scanner import Scanner, Shard, ShardIndex
from dataserver_client.common.schema import Array, Bytes, Columns, Field, Indices
from dataserver_client.errors import BadRecordError, DatasetError
from dataserver_client.spec import DatasetSpec

_MAGIC = struct.pack("<I", 0xCED7230A)
_FRAME = struct.Struct("<4sI")
# This is the number of labels that follow, and the label if that is 0.
_HEADER = struct.Struct("<If16x")
_LENGTH_BITS = 29
_WHOLE, _LAST = 0, 3  # The writer splits a record wherever the magic occurs in it.
_LONGEST_WITHOUT_PICTURE = 64


FINDER = ShardFinder(lambda head: head.startswith(_MAGIC), (".rec",))


def open_recordio(context: OpenContext) -> Dataset:
    return RecordIODataset(FINDER.open(context, _RecordIOScanner()), context.spec)


class _RecordIOScanner(Scanner):
    """Records come in the order of the file, with or without an index beside it."""

    identity = "recordio", 1

    def scan(self, shard: Shard) -> ShardIndex:
        if (bounds := _listed_bounds(shard)) is None:
            bounds = _walked_bounds(shard)
        offsets, sizes = bounds[:-1], np.diff(bounds)
        # InsightFace adds a header and ranges of identities, which hold labels but no image.
        short = np.flatnonzero(sizes <= _LONGEST_WITHOUT_PICTURE)
        faces = False
        if 0 < len(short) < len(sizes):
            with suppress(BadRecordError):
                record = shard.store.content(shard.stored, int(offsets[short[0]]), sizes[short[0]])
                labels, picture = _contents(np.frombuffer(record, np.uint8))
                faces = len(labels) == 2 and not len(picture)
        if faces:
            offsets, sizes = np.delete(offsets, short), np.delete(sizes, short)
        return ShardIndex(len(sizes), {"record": (offsets, sizes)}, facts={"faces": faces})


def _walked_bounds(shard: Shard) -> Indices:
    with shard.open() as file:
        reader, ends, at = HeaderReader(file, shard.name), array("q", [0]), 0
        while at < reader.length or at > ends[-1]:
            magic, word = _FRAME.unpack(reader.read(at, _FRAME.size))
            if magic != _MAGIC:
                raise reader.damaged(at)
            flag, length = divmod(word, 1 << _LENGTH_BITS)
            at += _FRAME.size + length + -length % 4
            if flag in (_WHOLE, _LAST):
                ends.append(at)
        reader.require(at)
    return np.array(ends, np.int64)


def _listed_bounds(shard: Shard) -> Indices | None:
    """The offsets in the index beside the shard, if a sample shows that it lists every record."""
    with suppress(ValueError, OverflowError, BadRecordError):
        words = (shard.side_file(shard.name.removesuffix(".rec") + ".idx") or b"").split()
        offsets = np.unique(np.array(list(map(int, words[1::2])), np.int64))
        if len(offsets) and offsets[0] == 0 and offsets[-1] < shard.stored.size:
            bounds = np.append(offsets, shard.stored.size)
            sizes = np.diff(bounds)
            for record in {*evenly_spaced(len(sizes), 8).tolist(), int(sizes.argmax())}:
                if sizes[record] >> _LENGTH_BITS:
                    return None
                content = shard.store.content(shard.stored, int(bounds[record]), sizes[record])
                _payload(np.frombuffer(content, np.uint8))
            return bounds
    return None


def _payload(record: Bytes) -> Bytes:
    pieces, at = [], 0
    while at + _FRAME.size <= len(record):
        magic, word = _FRAME.unpack_from(record.data, at)
        flag, length = divmod(word, 1 << _LENGTH_BITS)
        pieces.append(record[at + _FRAME.size :][:length])
        at += _FRAME.size + length + -length % 4
        if magic != _MAGIC or flag in (_WHOLE, _LAST):
            if magic != _MAGIC or at != len(record):
                break
            if len(pieces) == 1:
                return pieces[0]
            return np.frombuffer(_MAGIC.join(piece.data for piece in pieces), np.uint8)
    raise BadRecordError("its framing is damaged, or the .idx file belongs to another file")


def _contents(record: Bytes) -> tuple[Array, Bytes]:
    """A record's labels and its image."""
    payload = _payload(record)
    count = _HEADER.unpack_from(payload.data)[0] if len(payload) >= _HEADER.size else 0
    end = _HEADER.size + 4 * count
    if end > len(payload):
        raise BadRecordError("it is too short for its header and labels")
    return (payload[_HEADER.size : end] if count else payload[4:8]).view("<f4"), payload[end:]


@dataclass(frozen=True)
class _RecordDecoder:
    fields: tuple[Field, ...]
    first_label_only: bool
    exif_orientation: bool

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        rows = [_contents(reads[0][row]) for row in range(len(records))]
        columns: Columns = {}
        for field in self.fields:
            if field.kind == "image":
                columns[field.name] = [open_image(x, self.exif_orientation) for _, x in rows]
            elif field.kind == "text":
                columns[field.name] = [content.tobytes() for _, content in rows]
            else:
                own = [self._label(field, labels) for labels, _ in rows]
                columns[field.name] = values.column_of(field, own)
        return columns

    def _label(self, field: Field, labels: Array) -> object:
        if field.shape != ():
            return labels
        if len(labels) > 1 and not self.first_label_only:
            raise BadRecordError(f"it has {len(labels)} labels, but the other records have one")
        if field.dtype == "float32":
            return labels[0]
        if not _is_whole(labels[0]):
            raise BadRecordError(
                f"its label is {labels[0]}, but the other records have whole numbers"
            )
        return int(labels[0])


def _is_whole(label: float) -> bool:
    return float(label).is_integer() and abs(label) < 2.0**63


class RecordIODataset(ShardDataset):
    """Labels are stored as floats. They are served as integers if a sample has only whole ones."""

    def __init__(self, source: RangeSource, spec: DatasetSpec) -> None:
        sample = []
        for record in sample_of(source, "record"):
            with suppress(BadRecordError):
                sample.append(_contents(record))
        if not sample:
            raise DatasetError(f"the records of {source.path} lack the header that im2rec writes")
        self._faces = all(facts["faces"] for facts in source.facts)
        self._exif_orientation = spec.exif_orientation
        single = self._faces or all(len(labels) == 1 for labels, _ in sample)
        whole = single and all(_is_whole(labels[0]) for labels, _ in sample)
        content = "image" if values.are_pictures([x for _, x in sample]) else "data"
        usual = {content: content, "label": "label"}
        chosen = chosen_fields(spec, usual, usual, str(source.path))
        shape = () if single else values.shared_shape([labels for labels, _ in sample])
        schema = []
        for name, stored in chosen.items():
            label = Field(name, "array", "int64" if whole else "float32", shape)
            fields = {"image": values.picture_field(name), "data": Field(name, "text", "bytes")}
            schema.append(fields.get(stored, label))
        super().__init__("recordio", source, schema, chosen, spec.exif_orientation)

    def reads(self, records: Indices) -> list[Read]:
        return [self.source.read_of(records, "record")]

    def decoder(self) -> Decoder:
        return _RecordDecoder(self.schema, self._faces, self._exif_orientation)
