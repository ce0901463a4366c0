"""The pictures of archives, in the order and with the labels that their folder would have."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dataserver.codecs.images import open_image
from dataserver.datasets.base import Decoder
from dataserver.datasets.classes import numbers_of_folders
from dataserver.datasets.context import key_text
from dataserver.datasets.field_names import chosen_fields
from dataserver.datasets.folder import IGNORED_FOLDERS
from dataserver.datasets.image_files import CLASS_LABEL, ClassLabels
from dataserver.datasets.shards.dataset import ShardDataset
from dataserver.datasets.shards.values import picture_field
from dataserver.sources.base import Read, RecordBytes
from dataserver.sources.index import Chunk, Metadata, build_index, load_index
from dataserver.sources.ranges import RangeSource
from dataserver_client.common.schema import Bytes, Columns, Field, Indices
from dataserver_client.errors import DatasetError
from dataserver_client.spec import DatasetSpec

log = logging.getLogger("dataserver")

_VERSION = 1
_NAMES_AT_ONCE = 1 << 16

# Makes a picture's file of a row of each read.
Extractor = Callable[..., Bytes]


def parts_of(name: bytes) -> list[bytes] | None:
    """A member's folders and name, or None if a folder would not serve it.

    No name is ever used as a path, but those that lead outside are not part of the dataset.
    """
    parts = [part for part in name.replace(b"\\", b"/").split(b"/") if part not in (b"", b".")]
    hidden = any(part.startswith(b".") or os.fsdecode(part) in IGNORED_FOLDERS for part in parts)
    return None if hidden or not parts else parts


@dataclass(frozen=True)
class _ArchiveDecoder:
    fields: tuple[Field, ...]
    extract: Extractor
    labels: ClassLabels
    exif_orientation: bool

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        rows = range(len(records) if reads else 0)
        files = [self.extract(*(raw[row] for raw in reads)) for row in rows]
        return {
            field.name: [open_image(file, self.exif_orientation) for file in files]
            if field.kind == "image"
            else self.labels(records)
            for field in self.fields
        }


class PictureArchive(ShardDataset):
    """The source has a record for each picture, whose key is its name in the archive."""

    def __init__(
        self,
        format: str,
        source: RangeSource,
        spec: DatasetSpec,
        reads: Callable[[Indices], list[Read]],
        extract: Extractor,
    ) -> None:
        named = spec.classes or ()
        name, stamp = ("pictures", named, *source.index_name), (_VERSION, source.index_stamp)
        if (index := load_index(name, stamp)) is None:
            facts: Metadata = {}
            index = build_index(
                name, stamp, lambda: _arranged(source, named, facts), lambda _: facts
            )
        self._index, self._reads, self._extract = index, reads, extract
        self._exif_orientation = spec.exif_orientation
        classes, ends, numbers = index.metadata["classes"], np.array(index.whole("ends")), None
        if spec.classes:
            numbers = numbers_of_folders(source.path, classes, ends, spec.classes)
        self._labels = ClassLabels(ends, numbers)
        usual = {"image": "image", "label": "label"}
        chosen = chosen_fields(spec, usual, usual, str(source.path))
        schema = [
            picture_field(name)
            if stored == "image"
            else Field(name, "array", CLASS_LABEL.dtype, ())
            for name, stored in chosen.items()
        ]
        labels = ends.tolist(), None if numbers is None else numbers.tolist()
        super().__init__(format, source, schema, "pictures", chosen, spec.exif_orientation, labels)
        self.length = index.count("order")
        # Sorted pictures no longer lie shard by shard, unless each shard's names are a range.
        whole = any(whole for _, whole in self.spans)
        self.spans = tuple((length, whole) for length in index.metadata["runs"])
        self.facts["classes"] = list(spec.classes or classes)
        if warnings := index.metadata["warnings"]:
            self.facts["warnings"] = warnings
            log.warning("%s: %s", source.path, "; ".join(warnings))

    def reads(self, records: Indices) -> list[Read]:
        return self._reads(self._index.take("order", records).astype(np.int64)) * self.compressed

    def keys(self, records: Indices) -> list[str]:
        names = self.source.record_keys(self._index.take("order", records).astype(np.int64))
        depth = self._index.metadata["depth"]
        return [key_text(b"/".join((parts_of(name) or [])[depth:])) for name in names]

    def decoder(self) -> Decoder:
        return _ArchiveDecoder(self.schema, self._extract, self._labels, self._exif_orientation)


def _arranged(source: RangeSource, named: Sequence[str], facts: Metadata) -> Iterator[Chunk]:
    """Sort the pictures as a folder's are sorted, and put the classes and warnings in `facts`."""
    by_folder: dict[tuple[bytes, ...], list[tuple[str, int]]] = {}
    outside = []
    for first in range(0, source.count, _NAMES_AT_ONCE):
        records = np.arange(first, min(first + _NAMES_AT_ONCE, source.count))
        for record, name in enumerate(source.record_keys(records), first):
            if parts := parts_of(name):
                by_folder.setdefault(tuple(parts[:-1]), []).append((os.fsdecode(parts[-1]), record))
            elif b".." in name.replace(b"\\", b"/").split(b"/"):
                outside.append(key_text(name))
    if not by_folder:
        reason = f", only names that lead outside it, such as {outside[0]}" if outside else ""
        raise DatasetError(f"{source.path} holds no images{reason}; check the archive")
    # Folders that wrap everything else are no classes.
    first_folder, last_folder = min(by_folder), max(by_folder)
    depth = next(n for n in range(len(first_folder), -1, -1) if first_folder[:n] == last_folder[:n])
    if depth and first_folder == last_folder and key_text(first_folder[-1]) in named:
        depth -= 1
    empty = {tuple(map(os.fsencode, x)) for own in source.facts for x in own.get("empty", ())}
    wrapper = first_folder[:depth]
    loose = by_folder.pop(wrapper, []) if len(by_folder) > 1 else []
    folders = {x[depth] for x in (*by_folder, *empty) if x[:depth] == wrapper and x[depth:]}
    classes = sorted(map(os.fsdecode, folders)) if wrapper not in by_folder else []
    counts = dict.fromkeys(classes or [""], 0)
    order: list[int] = []
    twice = []
    for names in sorted(by_folder, key=lambda x: _sorting_key(x[depth:])):
        files = sorted(by_folder[names])
        twice += [a for (a, _), (b, _) in pairwise(files) if a == b]
        order += [record for _, record in files]
        counts[_sorting_key(names[depth:])[0]] += len(files)
    findings = {
        "classes without images keep their numbers": [x for x in classes if not counts[x]],
        "images outside the class folders are left out": [name for name, _ in loose],
        "names that lead outside the archive are left out": outside,
        "pictures that share a name are all served": twice,
    }
    warnings = [
        f"{what}: {', '.join(key_text(os.fsencode(x)) for x in names[:5])}"
        + (f" and {len(names) - 5:,} more" if names[5:] else "")
        for what, names in findings.items()
        if names
    ]
    if links := sum(own.get("links", 0) for own in source.facts):
        warnings.append(f"links are left out: {links:,} of them")
    shards = source.shards_of(np.array(order))
    runs = np.diff(np.flatnonzero(np.diff(shards, prepend=-1, append=-1))).tolist()
    facts.update(
        classes=[key_text(os.fsencode(name)) for name in classes],
        depth=depth,
        warnings=warnings,
        runs=runs if len(runs) <= len(source.shards) else [],
    )
    yield {
        "order": np.array(order, np.min_scalar_type(source.count)),
        "ends": np.cumsum(list(counts.values())),
    }


def _sorting_key(folders: Sequence[bytes]) -> tuple[str, str]:
    return os.fsdecode(b"".join(folders[:1])), os.fsdecode(b"/".join(folders))


def folders_without_pictures(names: Sequence[bytes], pictures: Sequence[bytes]) -> list[list[str]]:
    """The folders of `names` that hold none of `pictures`, which may yet be classes.

    A folder's own name ends in a slash.
    """
    filled = {name.replace(b"\\", b"/").rpartition(b"/")[0] for name in pictures}
    folders = {name.replace(b"\\", b"/").rpartition(b"/")[0] for name in names} - filled
    return [list(map(os.fsdecode, parts)) for x in sorted(folders) if (parts := parts_of(x))]
