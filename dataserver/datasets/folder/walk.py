"""Lists all the files of a folder, on a disk or in a bucket."""

import os
import stat
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from dataserver.codecs.signatures import image_format
from dataserver.datasets.folder.contents import DICOM, HEIC, IGNORED_FOLDERS, kind_of
from dataserver.sources.base import Progress
from dataserver.sources.files import Listing
from dataserver.sources.remote.objects import ObjectListing
from dataserver.sources.store import Ranges, Store

# A file with one of these suffixes counts as an image if its content is one.
_VAGUE_SUFFIXES = {"", ".dat", ".bin", ".img"}
_SNIFFED_BYTES = 132
_SNIFFED_AT_ONCE = 1024


class _FileStatus(NamedTuple):
    """What a listing needs of `os.stat`, whose whole result takes several times the memory."""

    st_size: int
    st_mtime_ns: int
    st_ctime_ns: int


@dataclass
class FolderWalk:
    """A folder's files, by their names relative to it."""

    files: dict[str, Any] = field(default_factory=dict)  # with what `Listing.add` needs of each
    folders: list[str] = field(default_factory=list)  # those directly in it
    broken: list[str] = field(default_factory=list)  # links
    sniffed: dict[str, str] = field(default_factory=dict)  # the kinds that only content tells

    def sniff(self, name: str, head: bytes) -> None:
        if format := image_format(head):
            self.sniffed[name] = HEIC if format == "HEIF" else "image"
        elif head[128:] == b"DICM":
            self.sniffed[name] = DICOM

    def vague(self, chosen: Collection[str] | None) -> list[str]:
        """The files whose names do not tell their kind."""
        names = self.files if chosen is None else filter(self.files.__contains__, chosen)
        return [name for name in names if not kind_of(name) and _is_vague(name)]


def walk_local(listing: Listing, chosen: Collection[str] | None, progress: Progress) -> FolderWalk:
    """With `chosen`, only the folders that lead to those files are entered."""
    walk, base = FolderWalk(), os.fspath(listing.base)
    entered = None if chosen is None else _folders_of(chosen)
    pending: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
    while pending:
        prefix, ancestors = pending.pop()
        path = f"{base}/{prefix}"
        listing.watch(path)
        own = os.stat(path)
        ancestors |= {(own.st_dev, own.st_ino)}
        for number, name in enumerate(os.listdir(path)):
            if not number % 1000:
                progress("listing files", len(walk.files), None)
            if name.startswith(".") or name in IGNORED_FOLDERS:
                continue
            try:
                status = os.stat(path + name)
            except OSError:
                if not os.path.islink(path + name):
                    raise
                listing.watch(path + name)
                walk.broken.append(prefix + name)
                continue
            if stat.S_ISREG(status.st_mode):
                walk.files[prefix + name] = _FileStatus(
                    status.st_size, status.st_mtime_ns, status.st_ctime_ns
                )
            elif stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in ancestors:
                walk.folders += [] if prefix else [name]
                if entered is None or prefix + name in entered:
                    pending.append((f"{prefix}{name}/", ancestors))
    for name in walk.vague(chosen):
        walk.sniff(name, local_head(f"{base}/{name}", _SNIFFED_BYTES))
    walk.broken.sort()
    return walk


def walk_remote(
    listing: ObjectListing, store: Store, chosen: Collection[str] | None, progress: Progress
) -> FolderWalk:
    objects = listing.objects
    walk = FolderWalk({x: None for x in objects if IGNORED_FOLDERS.isdisjoint(x.split("/"))})
    walk.folders = list({name.partition("/")[0] for name in walk.files if "/" in name})
    vague = [name for name in walk.vague(chosen) if objects[name].size]
    for first in range(0, len(vague), _SNIFFED_AT_ONCE):
        progress("listing files", first, len(vague))
        names = vague[first : first + _SNIFFED_AT_ONCE]
        stored, rows = [objects[name] for name in names], np.arange(len(names))
        heads = np.zeros((len(names), _SNIFFED_BYTES), np.uint8)
        sizes = np.minimum([x.size for x in stored], _SNIFFED_BYTES)
        store.read(Ranges(stored, rows, 0 * rows, sizes), heads.reshape(-1), _SNIFFED_BYTES * rows)
        for name, head in zip(names, heads, strict=True):
            walk.sniff(name, head.tobytes())
    return walk


def local_head(path: str, size: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except PermissionError:
        return b""


def _is_vague(name: str) -> bool:
    suffix = PurePath(name).suffix.lower()
    return suffix in _VAGUE_SUFFIXES or suffix[1:].isdigit()


def _folders_of(names: Collection[str]) -> set[str]:
    folders = {name.rpartition("/")[0] for name in names}
    return folders.union(str(above) for x in folders for above in PurePath(x).parents)
