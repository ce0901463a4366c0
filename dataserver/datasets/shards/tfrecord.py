"""TFRecord files of Examples, and the folders that TensorFlow Datasets makes of them."""

import re
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataserver.codecs.images import open_image
from dataserver.codecs.tf_example import Feature, features_of
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import OpenContext
from dataserver.datasets.field_names import chosen_fields, field_names
from dataserver.datasets.shards import values
from dataserver.datasets.shards.dataset import ShardDataset, sample_of
from dataserver.datasets.shards.detection import ShardFinder
from dataserver.datasets.shards.framing import HeaderReader
from dataserver.datasets.splits import archives_of_split
from dataserver.sources.base import Read, RecordBytes, evenly_spaced
from dataserver.sources.compression import is_compressed
from dataserver.sources.file_set import FileSet
from dataserver.sources.ranges import RangeSource, open_ranges
from dataserver.sources.scanner import Scanner, Shard, ShardIndex
from dataserver.sources.store import StoredObject
from dataserver_client.common.schema import Bytes, Columns, Field, Indices
from dataserver_client.errors import BadRecordError, DatasetError, UsageError, unknown_name
from dataserver_client.spec import DatasetSpec

_SUFFIXES = (".tfrecord", ".tfrecords", ".tfrec")
_HEADER, _FOOTER = 12, 4  # a length with its checksum, and the data's checksum
_SPLIT = re.compile(r"-(\w+)\.tfrecord-\d+-of-\d+$")


def _checksum(content: bytes) -> bytes:
    import google_crc32c

    crc: int = google_crc32c.value(content)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def _is_tfrecord(head: bytes) -> bool:
    # No record is 4 GiB long. That test rules out most files without importing the CRC library.
    return head[4:8] == bytes(4) and head[8:_HEADER] == _checksum(head[:8])


FINDER = ShardFinder(_is_tfrecord, _SUFFIXES, may_be_compressed=True)


def open_tfrecords(context: OpenContext) -> Dataset:
    files = context.files
    shards = _of_split(files, FINDER.shards(files), context.spec.split)
    return ExampleDataset(
        open_ranges(files, shards, _TFRecordScanner(), context.opener), context.spec
    )


def _of_split(files: FileSet, shards: list[StoredObject], split: str | None) -> list[StoredObject]:
    """Return one split's shards. Joining a folder's splits would train on the test set."""
    splits: dict[str, list[StoredObject]] = {}
    for shard in shards:
        match = _SPLIT.search(shard.name) or re.search(r"/(\w+)-\d+-of-\d+[^/]*$", shard.name)
        splits.setdefault(match[1] if match else "", []).append(shard)
    named = [name for name in splits if name]
    if not named:
        return archives_of_split(files, shards, split)
    if split is not None and split not in named:
        raise UsageError(f"in {files.title}: {unknown_name('split', split, named)}")
    if split is None and files.folder is not None and "train" in named and len(named) > 1:
        raise UsageError(f"{files.title} has the splits {', '.join(named)}; choose one in `split`")
    return shards if split is None else splits[split]


class _TFRecordScanner(Scanner):
    """A record's range includes its length and checksums, so that a worker can verify it."""

    identity = "tfrecord", 1

    def scan(self, shard: Shard) -> ShardIndex:
        head = shard.store.content(shard.stored, 0, _HEADER)
        packed = is_compressed(head) and not _is_tfrecord(head)
        if packed or (bounds := _listed_bounds(shard)) is None:
            with shard.open_unpacked() if packed else shard.open() as file:
                reader, ends = HeaderReader(file, shard.name), array("q", [0])
                while (at := ends[-1]) < reader.length:
                    if not _is_tfrecord(header := reader.read(at, _HEADER)):
                        raise reader.damaged(at)
                    ends.append(at + _HEADER + int.from_bytes(header[:8], "little") + _FOOTER)
                reader.require(ends[-1])
            bounds = np.array(ends, np.int64)
        ranges = {"record": (bounds[:-1], np.diff(bounds))}
        return ShardIndex(len(bounds) - 1, ranges, packed=tuple(ranges) * packed)


def _listed_bounds(shard: Shard) -> Indices | None:
    """The offsets in DALI's index beside the shard, if its records fill the shard exactly."""
    stem = shard.name.removesuffix(next((x for x in _SUFFIXES if shard.name.endswith(x)), ""))
    names = dict.fromkeys(x + suffix for x in (shard.name, stem) for suffix in (".idx", ".index"))
    with suppress(ValueError, OverflowError):
        words = (shard.side_file(*names) or b"").split()
        offsets, sizes = np.array(list(map(int, words)), np.int64).reshape(-1, 2).T
        bounds = np.append(0, np.cumsum(sizes))
        fills = bounds[-1] == shard.stored.size and np.array_equal(bounds[:-1], offsets)
        if fills and sizes.min() >= _HEADER + _FOOTER:
            for record in evenly_spaced(len(sizes), 4).tolist():
                length = shard.store.content(shard.stored, int(offsets[record]), 8)
                if _HEADER + int.from_bytes(length, "little") + _FOOTER != sizes[record]:
                    return None
            return bounds
    return None


def _example(record: Bytes) -> memoryview:
    content = record[_HEADER:-_FOOTER]
    if _checksum(content.tobytes()) != record[-_FOOTER:].tobytes():
        raise BadRecordError("its checksum is wrong")
    return content.data


@dataclass(frozen=True)
class _FeatureColumn:
    field: Field
    stored: str
    kind: str
    is_single: bool  # Each record has one value, not a list of them.

    def value(self, feature: Feature | None, exif_orientation: bool) -> Any:
        if feature is None and self.is_single:
            raise BadRecordError(f"it has no feature {self.stored}")
        kind, items = feature or (None, [])
        if kind not in (None, self.kind) or (self.is_single and len(items) != 1):
            usual = "one value" if self.is_single else "values"
            raise BadRecordError(
                f"its {self.stored} has {len(items)} values of {kind}, but the other records have "
                f"{usual} of {self.kind}"
            )
        if self.field.kind == "image":
            return open_image(np.frombuffer(items[0], np.uint8), exif_orientation)
        if self.field.role:
            return np.frombuffer(items[0], np.uint8)
        if self.kind == "bytes":
            return bytes(items[0]) if self.is_single else [bytes(item) for item in items]
        return items[0] if self.is_single else np.asarray(items, self.kind)


@dataclass(frozen=True)
class _ExampleDecoder:
    columns: tuple[_FeatureColumn, ...]
    exif_orientation: bool

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        (raw,), wanted = reads, {column.stored for column in self.columns}
        rows = [features_of(_example(raw[row]), wanted) for row in range(len(raw))]
        return {
            column.field.name: values.column_of(
                column.field,
                [column.value(row.get(column.stored), self.exif_orientation) for row in rows],
            )
            for column in self.columns
        }


class ExampleDataset(ShardDataset):
    """An Example has no schema, so the fields are learnt from a sample."""

    def __init__(self, source: RangeSource, spec: DatasetSpec) -> None:
        sample = _sample(source)
        counts = Counter(name for row in sample for name in row)
        # Writers leave out an empty list, such as the boxes of an image without objects.
        usual = {name: stored for stored, name in field_names(sorted(counts)).items()}
        chosen = chosen_fields(spec, usual, counts, str(source.path))
        self._columns = {name: _column(name, stored, sample) for name, stored in chosen.items()}
        self._exif_orientation = spec.exif_orientation
        schema = [column.field for column in self._columns.values()]
        super().__init__("tfrecord", source, schema, chosen, spec.exif_orientation)

    def reads(self, records: Indices) -> list[Read]:
        return [self.source.read_of(records, "record")]

    def decoder(self) -> Decoder:
        columns = tuple(self._columns[field.name] for field in self.schema)
        return _ExampleDecoder(columns, self._exif_orientation)


def _sample(source: RangeSource) -> list[dict[str, Feature]]:
    sample, reason = [], "they have no features"
    for record in sample_of(source, "record"):
        try:
            sample.append(features_of(_example(record)))
        except BadRecordError as error:
            reason = str(error)
    if not any(sample):
        raise DatasetError(f"the records of {source.path} cannot be served as Examples: {reason}")
    return sample


def _column(name: str, stored: str, sample: Sequence[dict[str, Feature]]) -> _FeatureColumn:
    features = [row[stored] for row in sample if stored in row]
    kinds = Counter(feature.kind for feature in features if feature.kind)
    kind = kinds.most_common(1)[0][0] if kinds else "bytes"
    lists = [feature.values for feature in features if feature.kind == kind]
    singles = [items for items in lists if len(items) == 1 and getattr(items, "ndim", 1) == 1]
    files = [np.frombuffer(items[0], np.uint8) for items in singles] if kind == "bytes" else []
    if len(singles) == len(lists) and values.are_pictures(files):
        return _FeatureColumn(values.picture_field(name), stored, kind, True)
    if len(singles) == len(lists) and (media := values.media_field_of(name, files)):
        return _FeatureColumn(media, stored, kind, True)
    # By convention these hold a value for each object, even if the sample shows only one.
    may_vary = len(lists) < len(sample) or bool(re.search(r"(^|/)objects?/", stored))
    is_single = not may_vary and len(singles) == len(lists)
    if kind == "bytes":
        return _FeatureColumn(Field(name, "text", "bytes"), stored, kind, is_single)
    shape = None if may_vary else values.shared_shape([np.asarray(items) for items in lists])
    return _FeatureColumn(
        Field(name, "array", kind, () if is_single else shape), stored, kind, is_single
    )
