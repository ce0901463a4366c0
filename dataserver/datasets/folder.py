"""A folder of images: flat, or one sub-folder a class, numbered as torchvision does."""

import logging
import os
import stat
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from dataserver.codecs.signatures import has_image_suffix, image_format
from dataserver.datasets.base import Dataset
from dataserver.datasets.classes import numbers_of_folders
from dataserver.datasets.context import Format, OpenContext, fingerprint_of, key_text
from dataserver.datasets.image_files import (
    CLASS_LABEL,
    ClassLabels,
    FilesDecoder,
    ImageFilesDataset,
)
from dataserver.sources.base import Progress
from dataserver.sources.file_set import FileSet
from dataserver.sources.files import FilesSource, Listing
from dataserver.sources.index import IndexedSource
from dataserver.sources.remote.objects import ObjectListing, ObjectsSource
from dataserver.sources.store import Ranges
from dataserver_client.errors import DatasetError

log = logging.getLogger("dataserver")

# Archivers, file servers and file systems make these folders. They are never classes.
IGNORED_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "lost+found"}
# A file with one of these suffixes counts as an image if its content is one.
_VAGUE_SUFFIXES = {"", ".dat", ".bin", ".img"}
_NAMES_SHOWN = 5
_SNIFFED_AT_ONCE = 1024


def recognises(context: OpenContext) -> bool:
    if context.remote:
        return context.pictures > 0
    return context.path.is_dir() and context.database is None


def _local_source(context: OpenContext) -> IndexedSource:
    path, progress = context.path.resolve(), context.opener.progress
    if not path.is_dir():
        raise DatasetError(f"{context.path} is not a folder; leave out `format`")

    def fill(listing: Listing) -> None:
        _FolderWalk(listing, progress).run()

    return context.opener.open(path, lambda: FilesSource(path, path, fill, progress), "folder")


def _remote_source(context: OpenContext) -> IndexedSource:
    files, progress = context.files, context.opener.progress
    if files.folder is None:
        raise DatasetError(f"{files.title} is not a folder; leave out `format`")

    def fill(listing: ObjectListing) -> None:
        _ObjectWalk(listing, files, progress).run()

    key = "folder", files.folder, files.store.identity
    return context.opener.open_keyed(key, lambda: ObjectsSource(files, fill, progress))


def open_folder(context: OpenContext) -> Dataset:
    source = _remote_source(context) if context.remote else _local_source(context)
    path = source.path
    facts = source.index.metadata["facts"]
    for warning in facts.get("warnings", ()):
        log.warning("%s: %s", path, warning)
    ends, numbers = np.array(source.index.whole("class_ends")), None
    if classes := context.spec.classes:
        numbers = numbers_of_folders(
            path if source.remote else context.path, facts["classes"], ends, classes
        )
        facts = {**facts, "classes": list(classes)}
    decoder = FilesDecoder(("image",), ClassLabels(ends, numbers), context.spec.exif_orientation)
    dataset = ImageFilesDataset("folder", source, decoder, CLASS_LABEL, facts)
    if numbers is not None:
        dataset.fingerprint = fingerprint_of(dataset.fingerprint, numbers.tolist())
    return dataset


FORMATS = {"folder": Format(recognises, open_folder, remote=True)}

_Images = list[tuple[str, Any]]  # Each name has what the listing needs to know of its file.
_Ancestors = frozenset[tuple[int, int]]


class _FolderWalk:
    """Lists a folder's images, with paths relative to that folder."""

    def __init__(self, listing: Listing, progress: Progress) -> None:
        self._listing, self._progress = listing, progress
        self._base = os.fspath(listing.base)
        self._found = 0
        self._broken: list[str] = []
        self._databases: list[str] = []

    def run(self) -> None:
        listing = self._listing
        loose, folders = self._list("", frozenset())
        classes, ends, empty = [], [], []
        for name, ancestors in folders:
            images = self._images_below(name, ancestors)
            if not images and name in self._databases:
                continue
            for image in images:
                listing.add(*image)
            classes.append(name)
            ends.append(len(listing.names))
            empty += [] if images else [name]
        if not listing.names:
            for image in loose:
                listing.add(*image)
            classes, ends, empty, loose = [], [len(loose)], [], []
        if not listing.names:
            raise DatasetError(self._nothing_found())
        findings = {
            "classes without images keep their numbers": empty,
            "images outside the class folders are left out": [name for name, _ in loose],
            "broken links are left out": self._broken,
        }
        warnings = [f"{what}: {_listed(names)}" for what, names in findings.items() if names]
        facts = {"classes": [key_text(os.fsencode(name)) for name in classes]}
        listing.metadata["facts"] = facts | ({"warnings": warnings} if warnings else {})
        listing.columns["class_ends"] = np.array(ends, np.int64)

    def _images_below(self, top: str, ancestors: _Ancestors) -> _Images:
        by_folder, pending = {}, [(top, ancestors)]
        while pending:
            folder, ancestors = pending.pop()
            by_folder[folder], inner = self._list(folder, ancestors)
            pending += inner
        return [image for folder in sorted(by_folder) for image in by_folder[folder]]

    def _list(
        self, folder: str, ancestors: _Ancestors
    ) -> tuple[_Images, list[tuple[str, _Ancestors]]]:
        """One folder's images and sub-folders, sorted."""
        path = os.path.join(self._base, folder)
        self._listing.watch(path)
        own = os.stat(path)
        ancestors |= {(own.st_dev, own.st_ino)}
        prefix = folder + "/" if folder else ""
        images: _Images = []
        folders = []
        self._progress("listing files", self._found, None)
        for number, name in enumerate(sorted(os.listdir(path)), 1):
            if not number % 1000:
                self._progress("listing files", self._found + len(images), None)
            if name.startswith(".") or name in IGNORED_FOLDERS:
                continue
            if name in ("data.mdb", "CURRENT"):
                self._databases.append(folder)
            full = f"{self._base}/{prefix}{name}"
            try:
                status = os.stat(full)
            except OSError:
                if not os.path.islink(full):
                    raise
                self._listing.watch(full)
                self._broken.append(prefix + name)
                continue
            if stat.S_ISDIR(status.st_mode):
                if (status.st_dev, status.st_ino) not in ancestors:
                    folders.append((prefix + name, ancestors))
            elif stat.S_ISREG(status.st_mode) and (has_image_suffix(name) or _holds_image(full)):
                images.append((prefix + name, status))
        self._found += len(images)
        return images, folders

    def _nothing_found(self) -> str:
        if inner := sorted(filter(None, self._databases)):
            return (
                f"{self._base} is not a dataset; name one of the databases in it: {_listed(inner)}"
            )
        if self._broken:
            return f"{self._base} holds no images, only broken links: {_listed(self._broken)}"
        return (
            f"{self._base} holds no images, and is not an LMDB (no data.mdb) or a LevelDB "
            "(no CURRENT); check the path"
        )


class _ObjectWalk(_FolderWalk):
    """Makes the same choices among the objects below a remote folder."""

    def __init__(self, listing: ObjectListing, files: FileSet, progress: Progress) -> None:
        super().__init__(listing, progress)
        self._base = files.title
        objects = listing.objects
        images = {name for name in objects if has_image_suffix(name)}
        vague = [x for x in objects if x not in images and objects[x].size and _is_vague(x)]
        for first in range(0, len(vague), _SNIFFED_AT_ONCE):
            progress("listing files", first, len(vague))
            names = vague[first : first + _SNIFFED_AT_ONCE]
            stored, rows = [objects[name] for name in names], np.arange(len(names))
            heads, sizes = (
                np.zeros((len(names), 32), np.uint8),
                np.minimum([x.size for x in stored], 32),
            )
            files.store.read(Ranges(stored, rows, 0 * rows, sizes), heads.reshape(-1), 32 * rows)
            images.update(
                x for x, head in zip(names, heads, strict=True) if image_format(head.tobytes())
            )
        self._images: defaultdict[str, _Images] = defaultdict(list)
        self._folders: defaultdict[str, set[str]] = defaultdict(set)
        for name in sorted(objects):
            if IGNORED_FOLDERS.isdisjoint(name.split("/")):
                folder = name.rpartition("/")[0]
                self._images[folder] += [(name, None)] * (name in images)
                while folder and folder not in self._folders[parent := folder.rpartition("/")[0]]:
                    self._folders[parent].add(folder)
                    folder = parent

    def _list(
        self, folder: str, ancestors: _Ancestors
    ) -> tuple[_Images, list[tuple[str, _Ancestors]]]:
        return self._images[folder], [(name, ancestors) for name in sorted(self._folders[folder])]


def _is_vague(path: str) -> bool:
    suffix = Path(path).suffix.lower()
    return suffix in _VAGUE_SUFFIXES or suffix[1:].isdigit()


def _holds_image(path: str) -> bool:
    if not _is_vague(path):
        return False
    try:
        with open(path, "rb") as file:
            return image_format(file.read(32)) is not None
    except PermissionError:
        return False


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(key_text(os.fsencode(name)) for name in names[:_NAMES_SHOWN]) + more
