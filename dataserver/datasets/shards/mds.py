"""Mosaic's MDS: a folder of shards, whose `index.json` names them and their columns."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import OpenContext
from dataserver.datasets.field_names import chosen_fields, field_names
from dataserver.datasets.shards import values
from dataserver.datasets.shards.dataset import ShardDataset, sample_of
from dataserver.datasets.shards.framing import HeaderReader
from dataserver.datasets.shards.mds_encodings import field_of
from dataserver.sources.base import Read, RecordBytes
from dataserver.sources.compression import decompressed
from dataserver.sources.file_set import FileSet
from dataserver.sources.ranges import RangeSource, open_ranges
from dataserver.sources.scanner import Scanner, Shard, ShardIndex
from dataserver.sources.store import Store, StoredObject
from dataserver.sources.unit_cache import Piece, unpacked_limit
from dataserver_client.common.checks import byte_text
from dataserver_client.common.paths import title_of
from dataserver_client.common.schema import Columns, Field, Indices
from dataserver_client.errors import BadRecordError, DatasetError, UsageError, unknown_name
from dataserver_client.spec import DatasetSpec

_INDEX = "index.json"
_CODECS = {"zstd": "zstd", "br": "brotli", "snappy": "snappy"}


class _Layout(NamedTuple):
    names: tuple[str, ...]
    encodings: tuple[str, ...]
    sizes: tuple[int | None, ...]  # A size is None if each sample states its own.


class _Listed(NamedTuple):
    """What the index says of one shard."""

    samples: int
    raw_bytes: int
    compression: str  # empty if the file that is read is not compressed


def _indexes(files: FileSet, split: str | None) -> list[StoredObject]:
    if files.folder is None:
        return [x for x in files.objects if x.name.endswith("/" + _INDEX)]
    own = files.child(f"{split}/{_INDEX}" if split else _INDEX)
    return [own] if own else []


def _is_index(files: FileSet, stored: StoredObject) -> bool:
    return b'"column_encodings"' in files.head(stored)


def _is_shard(stored: StoredObject) -> bool:
    return bool(re.search(r"\.mds(\.\w+)?$", stored.name))


def _stem(name: str) -> str:
    return name.rpartition(".mds")[0]


def recognises(context: OpenContext) -> bool:
    files = context.files
    if any(_is_index(files, stored) for stored in _indexes(files, None)):
        return True
    # Without an index of its own, a folder may hold splits.
    return not context.pictures and any(map(_is_shard, files.objects))


def open_mds(context: OpenContext) -> Dataset:
    files, split = context.files, context.spec.split
    indexes, named = _indexes(files, split), []
    if not indexes and files.folder is None:
        named = [x.name for x in files.objects if _is_shard(x)]
        beside = dict.fromkeys(f"{name.rpartition('/')[0]}/{_INDEX}" for name in named)
        indexes = list(filter(None, files.store.find(list(beside))))
    if not indexes or (split and files.folder is None):
        raise _without_index(files, split)
    places = {_stem(name): place for place, name in enumerate(named)}
    shards, listed, layouts = [], {}, set()
    for index in indexes:
        try:
            for entry in json.loads(files.store.content(index))["shards"]:
                raw = f"{index.name.rpartition('/')[0]}/{entry['raw_data']['basename']}"
                if named and _stem(raw) not in places:
                    continue
                stored, own = _shard_of(files, index, entry)
                shards.append(stored)
                listed[stored.name] = own
                layouts.add(_layout_of(entry))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise DatasetError(f"{index.name} is not a valid MDS index: {error!r}") from None
    if missing := places.keys() - {_stem(stored.name) for stored in shards}:
        raise DatasetError(
            f"{min(missing)}.mds is not listed in an {_INDEX} beside it; give its folder as the "
            "path"
        )
    shards.sort(key=lambda stored: places.get(_stem(stored.name), 0))
    if len(layouts) != 1:
        problem = "shards with different columns" if layouts else "no shards"
        raise DatasetError(f"{files.title} has {problem}; check the program that wrote it")
    layout = layouts.pop()
    source = open_ranges(files, shards, _MDSScanner(layout, listed), context.opener)
    return MDSDataset(source, layout, context.spec)


def _without_index(files: FileSet, split: str | None) -> Exception:
    below = [x.name[len(files.folder) + 1 :] for x in files.objects] if files.folder else []
    splits = [name.removesuffix("/" + _INDEX) for name in below if name.endswith("/" + _INDEX)]
    if split:
        return UsageError(f"in {files.title}: {unknown_name('split', split, splits)}")
    if splits:
        return UsageError(
            f"{files.title} has no {_INDEX}, but its folders {', '.join(splits[:10])} do. Choose "
            f"one with `split`, or read them all with the pattern */{_INDEX}"
        )
    return DatasetError(f"MDS shards need their {_INDEX}; {files.title} has none")


def _shard_of(
    files: FileSet, index: StoredObject, entry: Mapping[str, Any]
) -> tuple[StoredObject, _Listed]:
    if entry["format"] != "mds":
        raise DatasetError(f"{index.name} lists shards of {entry['format']}; only MDS is read")
    folder, raw = index.name.rpartition("/")[0], entry["raw_data"]
    # Prefer the compressed file: a copy may lack the raw one, and must give the same order.
    for data, compression in ((entry.get("zip_data"), entry.get("compression")), (raw, "")):
        if data and (stored := files.inside(folder, data["basename"])):
            if stored.size != data["bytes"]:
                raise DatasetError(
                    f"{stored.name} is cut short or was changed: it has {stored.size:,} bytes, "
                    f"and {_INDEX} says {data['bytes']:,}. Fetch it again"
                )
            codec = str(compression).partition(":")[0]
            return stored, _Listed(int(entry["samples"]), int(raw["bytes"]), codec)
    raise DatasetError(f"{title_of(folder)} lacks {raw['basename']}, which its {_INDEX} lists")


def _layout_of(entry: Mapping[str, Any]) -> _Layout:
    columns = zip(
        entry["column_names"], entry["column_encodings"], entry["column_sizes"], strict=True
    )
    checked = [
        (str(name), str(x), None if size is None else int(size)) for name, x, size in columns
    ]
    if any(size is not None and not 0 <= size < 1 << 32 for _, _, size in checked):
        raise ValueError("a column's size is out of range")
    return _Layout(*zip(*checked, strict=True))


class _MDSScanner(Scanner):
    """Makes each column a part, so that only the requested columns are read."""

    def __init__(self, layout: _Layout, listed: Mapping[str, _Listed]) -> None:
        self._layout, self._listed = layout, listed

    @property
    def identity(self) -> tuple[object, ...]:
        return "mds", 1, hashlib.sha256(ascii((self._layout, self._listed)).encode()).hexdigest()

    def scan(self, shard: Shard) -> ShardIndex:
        listed = self._listed[shard.name]
        with shard.open_unpacked() if listed.compression else shard.open() as file:
            ranges = self._ranges(file, shard.name, listed.samples)
        return ShardIndex(
            listed.samples, ranges, packed=tuple(ranges) if listed.compression else ()
        )

    def _ranges(self, file: BinaryIO, name: str, count: int) -> dict[str, tuple[Indices, Indices]]:
        reader = HeaderReader(file, name)
        table = np.frombuffer(reader.read(0, 4 * (max(count, 0) + 2)), "<u4").astype(np.int64)
        bounds = table[1:]
        if table[0] != count or bounds[-1] != reader.length or (np.diff(bounds) < 0).any():
            raise reader.damaged(0)
        sizes = np.tile(np.array([size or 0 for size in self._layout.sizes], np.int64), (count, 1))
        varying = [n for n, size in enumerate(self._layout.sizes) if size is None]
        stated = 4 * len(varying)
        if len(varying) == 1:
            sizes[:, varying[0]] = np.diff(bounds) - stated - sizes.sum(1)
        elif varying:
            heads = b"".join(reader.read(at, stated) for at in bounds[:-1].tolist())
            sizes[:, varying] = np.frombuffer(heads, "<u4").reshape(count, len(varying))
        wrong = (sizes.sum(1) + stated != np.diff(bounds)) | (sizes < 0).any(1)
        if wrong.any():
            raise reader.damaged(int(bounds[wrong.argmax()]))
        offsets = bounds[:-1, None] + stated + np.cumsum(sizes, 1) - sizes
        return {x: (offsets[:, n], sizes[:, n]) for n, x in enumerate(self._layout.names)}

    def unpack(
        self, store: Store, stored: StoredObject, unit: int, part: str | None
    ) -> Iterable[Piece]:
        _, size, compression = self._listed[stored.name]
        if compression not in _CODECS:
            with store.open(stored) as file:
                yield from decompressed(file, stored.name)
            return
        import cramjam

        if not 0 <= size <= min(unpacked_limit(stored.size), 1 << 32):
            raise DatasetError(
                f"{stored.name} unpacks to {byte_text(size)}, which is over the limit for a file "
                "of its size. If you trust it, store it uncompressed"
            )
        codec, content = getattr(cramjam, _CODECS[compression]), np.empty(size, np.uint8)
        into = codec.decompress_raw_into if compression == "snappy" else codec.decompress_into
        packed = store.content(stored)
        try:
            length = into(packed, content)
        except (cramjam.DecompressionError, OSError) as error:
            raise DatasetError(
                f"{stored.name} is damaged, or larger than {_INDEX} says ({error}); fetch it again"
            ) from None
        yield content[:length].data


@dataclass(frozen=True)
class _MDSDecoder:
    columns: tuple[tuple[Field, values.Parser], ...]

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns = {}
        for (field, parser), raw in zip(self.columns, reads, strict=True):
            try:
                rows = [parser(raw[row]) for row in range(len(raw))]
            except BadRecordError as error:
                raise BadRecordError(f"in {field.name}, {error}") from None
            columns[field.name] = values.column_of(field, rows)
        return columns


class MDSDataset(ShardDataset):
    def __init__(self, source: RangeSource, layout: _Layout, spec: DatasetSpec) -> None:
        usual = {name: stored for stored, name in field_names(layout.names).items()}
        self._stored = chosen_fields(spec, usual, layout.names, str(source.path))
        encodings = dict(zip(layout.names, layout.encodings, strict=True))
        self._columns = {
            name: field_of(
                name, encodings[x], functools.partial(sample_of, source, x), spec.exif_orientation
            )
            for name, x in self._stored.items()
        }
        schema = [field for field, _ in self._columns.values()]
        super().__init__("mds", source, schema, self._stored, encodings, spec.exif_orientation)

    def reads(self, records: Indices) -> list[Read]:
        return [self.source.read_of(records, self._stored[field.name]) for field in self.schema]

    def decoder(self) -> Decoder:
        return _MDSDecoder(tuple(self._columns[field.name] for field in self.schema))
