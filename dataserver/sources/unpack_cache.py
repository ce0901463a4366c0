"""Data that cannot be read in place, unpacked once into the cache folder."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import IO

from dataserver.sources.base import Progress
from dataserver.sources.changes import FileStamp
from dataserver.sources.extents import CopyStore
from dataserver.sources.scratch import Scratch
from dataserver_client.common.folders import cache_folder
from dataserver_client.errors import DatasetError

log = logging.getLogger("dataserver")

Blocks = Callable[[], Iterable[bytes | memoryview]]


def unpacked(
    stamps: Sequence[FileStamp], part: str, blocks: Blocks, progress: Progress
) -> CopyStore:
    """Return a cached copy of what `blocks` makes of the first stamp's file.

    `part` names what is unpacked. Copies of older versions of that part are removed.
    """
    original = stamps[0].path
    prefix = _hash(str(original.resolve()), part)
    name = f"{prefix}-{_hash(*(stamp.version for stamp in stamps))}"
    folder = cache_folder() / "unpacked"

    def write(file: IO[bytes]) -> CopyStore:
        for block in blocks():
            progress("unpacking", file.tell(), None)
            file.write(block)
        file.flush()
        for stamp in stamps:
            stamp.require_unchanged()
        return CopyStore(os.dup(file.fileno()), stamps)

    try:
        for kept in folder.glob(prefix + "-*"):
            with suppress(FileNotFoundError):
                if kept.name == f"{name}-{kept.stat().st_size}":
                    return CopyStore(os.open(kept, os.O_RDONLY), stamps)
                kept.unlink()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with Scratch(folder) as scratch, (scratch / name).open("w+b") as file:
            store = write(file)
            os.fsync(store.fd)
            (scratch / name).rename(folder / f"{name}-{file.tell()}")
            return store
    except OSError as error:
        log.warning("cannot keep %s unpacked in %s: %s", original, folder, error)
    try:
        with tempfile.TemporaryFile() as temporary:
            return write(temporary)
    except OSError as error:
        raise DatasetError(
            f"{original} must be unpacked to be served, which failed both in {folder} and in the "
            f"temporary folder: {error}. Set DATASERVER_CACHE_DIR to a folder with room"
        ) from None


def _hash(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
