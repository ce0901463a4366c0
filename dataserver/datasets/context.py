"""What a format is given to recognise and open a dataset."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from dataserver.codecs.signatures import has_image_suffix, image_format
from dataserver.datasets.base import Dataset
from dataserver.sources.file_set import FileSet
from dataserver.sources.key_value import KeyValueSource
from dataserver.sources.leveldb import open_leveldb
from dataserver.sources.lmdb import open_lmdb
from dataserver.sources.registry import Opener
from dataserver.sources.store import StoredObject
from dataserver.sources.stores import store_for
from dataserver_client.common.paths import anchored, scheme_of
from dataserver_client.spec import DatasetSpec

_DATABASES = (open_lmdb, open_leveldb)
_MANY_PICTURES = 32
_SNIFFED_FILES = 40

# Databases, images and nets accept all of these, even those that they have no use for, because a
# mix passes its settings on to sources of different formats.
USUAL_SETTINGS = (
    *("path", "readers", "root", "stored_color", "exif_orientation"),
    *("phase", "stage", "collate_fn", "encoding"),
)


@dataclass(frozen=True)
class OpenContext:
    """A path and its settings, with the means to open its sources."""

    path: Path  # absolute; it exists, unless the Format has a `setting` or takes `any_path`
    spec: DatasetSpec
    opener: Opener
    open: Callable[[DatasetSpec, Opener], Dataset]  # opens the parts of a combined dataset

    @cached_property
    def database(self) -> KeyValueSource | None:
        """The key-value database at this path, opened once for all the layouts that look at it."""
        return next(filter(None, (find(self.path, self.opener) for find in _DATABASES)), None)

    @property
    def remote(self) -> bool:
        return scheme_of(self.spec.path or "") is not None

    @cached_property
    def files(self) -> FileSet:
        """The files that the path names, on whichever store."""
        given = self.spec.path or ""
        # The working folder may have been removed, which matters only to a relative path.
        path = anchored(given, "" if os.path.isabs(given) or scheme_of(given) else os.getcwd())
        return FileSet(path, store_for(path, self.spec))

    @cached_property
    def pictures(self) -> int:
        """Count a folder's pictures, but only so far that a large one need not be listed."""
        files, pictures, sniffed = self.files, 0, 0
        for stored in files.walk(files.folder) if files.folder is not None else ():
            name = stored.name.rpartition("/")[2]
            if has_image_suffix(name):
                pictures += 1
            elif "." not in name and not files.store.remote and sniffed < _SNIFFED_FILES:
                pictures += image_format(files.head(stored)) is not None
                sniffed += 1
            if pictures == _MANY_PICTURES:
                break
        return pictures

    def holds_shards(
        self, test: Callable[[StoredObject], bool], suffixes: tuple[str, ...] = ()
    ) -> bool:
        """A folder of pictures stays one, even if the archive that they came from lies in it."""
        if self.pictures >= _MANY_PICTURES or not self.files.holds(test):
            return False
        # Hugging Face's metadata describes the files beside it, which may be audio or video.
        shards = self.files.shards(test, suffixes)
        is_beside = self.files.folder is not None and len(shards) < len(self.files.objects)
        metadata = sum(is_beside and x.name.endswith("/metadata.parquet") for x in shards)
        return len(shards) - metadata > self.pictures


class Format(NamedTuple):
    """One entry of the catalog: how to recognise a format, and how to open it."""

    recognises: Callable[[OpenContext], bool] | None  # None if the format must be asked for
    open: Callable[[OpenContext], Dataset]
    setting: str | None = None  # a dataset setting that asks for this format and needs no path
    settings: tuple[str, ...] | None = USUAL_SETTINGS  # None if it passes all on to its parts
    refusal: str = ""  # how the error for any other setting ends, if not in the usual way
    remote: bool = False  # whether it takes the URL of one file or folder
    any_path: bool = False  # whether it reads `files`, and so takes patterns, lists and URLs


def fingerprint_of(*parts: object) -> str:
    """Join sources' fingerprints and the plain settings that affect what their records mean.

    Saved states hold the result. It covers each part's `repr`, so a dataclass that is passed here
    must keep its name and its fields.
    """
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def key_text(key: bytes) -> str:
    """A key or file name as text that any encoder accepts."""
    return key.decode("utf-8", "backslashreplace")
