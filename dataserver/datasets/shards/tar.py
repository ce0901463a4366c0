"""Groups the files of a tar into records: WebDataset's samples, or one for each image."""

import os
import re
from collections.abc import Sequence

import numpy as np

from dataserver.codecs.signatures import SUFFIXES
from dataserver.datasets.context import key_text
from dataserver.datasets.folder.survey import METADATA_NAMES
from dataserver.datasets.media import media_role
from dataserver.datasets.shards.folder_archive import folders_without
from dataserver.datasets.shards.tar_members import (
    BLOCK,
    TarMembers,
    is_tar,
    listed_members,
    walk_tar,
)
from dataserver.sources.compression import is_compressed
from dataserver.sources.index import Strings
from dataserver.sources.scanner import Scanner, Shard, ShardIndex
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DatasetError

# These cannot be read. They still count as shards, so that they cause an error and are not skipped.
_UNREAD_SUFFIXES = (".tar.zst", ".tar.zstd", ".tar.lz4")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", *_UNREAD_SUFFIXES)
# A part's range starts this many bytes early, so that an empty file differs from a missing one.
LEAD = 1
_MOST_EXTENSIONS = 256
_OTHER_PART = b"other"
# A plain folder may have these files beside an image. Any other extension means WebDataset.
_ANNOTATIONS = {b"txt", b"caption", b"lab", b"xml"}
_BOILERPLATE = re.compile(rb"(?:^|/)(?:readme|licen[cs]e)[^/]*$", re.IGNORECASE)
_PLAIN_NAMES = re.compile(rb"(?:(?!__)[^./\0]++\.[^./\0]++\0?)++")


def is_picture(extension: str) -> bool:
    return f".{extension}".endswith(SUFFIXES)


def role_of(extension: str) -> str | None:
    """Whether a file with this extension is an "image", "audio" or "video"."""
    return "image" if is_picture(extension) else media_role(f".{extension}")


class TarScanner(Scanner):
    """Indexes a tar. A record's parts are named by their extensions.

    A shard that was made from a folder, and not from samples, has the fact `loose`. Each image, or
    else each audio or video file, is then a record whose key is its whole name. The fact `others`
    says that the shard has further files. With the format "tar", those are records too.
    """

    def __init__(self, format: str | None) -> None:
        self._format = format

    @property
    def identity(self) -> tuple[object, ...]:
        return "tar", 3, self._format

    def scan(self, shard: Shard) -> ShardIndex:
        head = shard.store.content(shard.stored, 0, BLOCK)
        packed = is_compressed(head) and not is_tar(head)
        if shard.name.lower().endswith(_UNREAD_SUFFIXES) and not (packed or is_tar(head)):
            raise DatasetError(
                f"{shard.name} is not compressed with gzip, zlib, bzip2 or xz; unpack it, or "
                "leave it out"
            )
        if packed or (members := listed_members(shard)) is None:
            with shard.open_unpacked() if packed else shard.open() as file:
                members = walk_tar(file, shard.name)
        kept, keys, extensions = _split(members.names)
        roles = {x: role_of(_text(x)) for x in dict.fromkeys(extensions)}
        served = {x for x in roles if roles[x] == "image"} or {x for x in roles if roles[x]}
        facts: dict[str, object] = {"links": members.links} if members.links else {}
        if self._format == "tar" or (
            self._format is None and _is_loose(members.names, keys, extensions, served)
        ):
            others = {n for n, x in zip(kept, extensions, strict=True) if x not in served}
            if self._format is None:
                facts["others"] = any(not _BOILERPLATE.search(members.names[n]) for n in others)
                kept = [n for n in kept if n not in others]
            keys = [members.names[n] for n in kept]
            extensions = [
                _OTHER_PART if n in others else key.rpartition(b".")[2]
                for n, key in zip(kept, keys, strict=True)
            ]
            folders = sorted({key.removeprefix(b"./").rpartition(b"/")[0] for key in keys})
            facts |= {"loose": True, "folders": [key_text(x) for x in folders[:1] + folders[-1:]]}
            facts["empty"] = folders_without([*members.folders, *members.names], keys)
            starts = np.ones(len(keys), bool)
        else:
            starts = np.fromiter(map(bytes.__ne__, keys, [b"", *keys]), bool, len(keys))
        firsts = [keys[n] for n in np.flatnonzero(starts).tolist()]
        ranges = _ranges(shard, members, np.array(kept, np.int64), starts, extensions)
        parts = tuple(ranges) if packed else ()
        return ShardIndex(len(firsts), ranges, Strings.of(firsts), packed=parts, facts=facts)


def _text(extension: bytes) -> str:
    return key_text(extension).lower()


def _split(names: Sequence[bytes]) -> tuple[list[int], list[bytes], list[bytes]]:
    """Return the members in use, with their keys and extensions. A key ends at the first dot."""
    # Most shards have only names like 000123.jpg, which can be split all at once.
    joined = b"\0".join(names)
    if _PLAIN_NAMES.fullmatch(joined):
        halves = joined.replace(b".", b"\0").split(b"\0")
        if len(halves) == 2 * len(names):
            return list(range(len(names))), halves[::2], halves[1::2]
    kept, keys, extensions = [], [], []
    for number, name in enumerate(names):
        base = name.rfind(b"/") + 1
        dot = name.find(b".", base)
        if dot <= base or (b"__" in name and _is_metadata(name)):
            continue
        kept.append(number)
        keys.append(name[:dot])
        extensions.append(name[dot + 1 :])
    return kept, keys, extensions


def _is_metadata(name: bytes) -> bool:
    top = name.removeprefix(b"./").partition(b"/")[0]
    return top == b"__MACOSX" or (len(top) >= 4 and top.startswith(b"__") and top.endswith(b"__"))


def _is_loose(
    names: Sequence[bytes], keys: list[bytes], extensions: list[bytes], pictures: set[bytes]
) -> bool:
    own = [key for key, x in zip(keys, extensions, strict=True) if x in pictures]
    distinct = set(own)
    others = {key for key, x in zip(keys, extensions, strict=True) if x not in pictures}
    shared = {x for key, x in zip(keys, extensions, strict=True) if key in distinct} - pictures
    if not own or not _ANNOTATIONS.issuperset(x.lower().rpartition(b".")[2] for x in shared):
        return False
    if shared:
        tables = (os.fsdecode(os.path.basename(x)) for x in names if b"metadata." in x)
        has_metadata = any(name in METADATA_NAMES for name in tables)
        # `tar` stores a folder in any order, so a caption may lie far from its image.
        runs = sum(map(bytes.__ne__, keys, [b"", *keys]))
        return len(own) == len(distinct) and (has_metadata or runs > len(distinct | others))
    if len(own) <= len(others):
        return len(own) == len(distinct)
    # Images that share a key form a sample, unless they share it only because of dots in names.
    if len(pictures) > _MOST_EXTENSIONS or 2 * sum(map(bytes.__eq__, own, own[1:])) <= len(
        distinct
    ):
        return True
    return all(os.path.basename(os.path.dirname(x)).startswith(os.path.basename(x)) for x in own)


def _ranges(
    shard: Shard, members: TarMembers, kept: Indices, starts: Indices, extensions: list[bytes]
) -> dict[str, tuple[Indices, Indices]]:
    parts: dict[str, int] = {}
    numbers = {x: parts.setdefault(_text(x), len(parts)) for x in dict.fromkeys(extensions)}
    if len(parts) > _MOST_EXTENSIONS:
        raise DatasetError(
            f"{shard.name} has files with {len(parts):,} different extensions, such as "
            f"{key_text(members.names[kept[-1]])}. In WebDataset's format the extension starts at "
            'the first dot; for a tar of images, set format = "tar"'
        )
    columns = np.fromiter(map(numbers.__getitem__, extensions), np.int64, len(extensions))
    records, count = np.cumsum(starts) - 1, int(starts.sum())
    ranges = {}
    for part, number in parts.items():
        rows, own = records[columns == number], kept[columns == number]
        if len(twice := own[1:][rows[1:] == rows[:-1]]):
            raise DatasetError(
                f"{shard.name} holds {key_text(members.names[twice[0]])} twice in one sample; "
                "give each sample a key of its own"
            )
        offsets, sizes = np.full(count, BLOCK - LEAD), np.zeros(count, np.int64)
        offsets[rows], sizes[rows] = members.offsets[own] - LEAD, members.sizes[own] + LEAD
        ranges[part] = offsets, sizes
    return ranges
