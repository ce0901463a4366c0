"""Tells a shard's format by its content."""

from collections.abc import Callable

from dataserver.sources.compression import decompressed_head, is_compressed
from dataserver.sources.file_set import HEAD_BYTES, FileSet
from dataserver.sources.store import StoredObject


def by_content(files: FileSet, test: Callable[[bytes], bool]) -> Callable[[StoredObject], bool]:
    """Apply `test` to a file's first bytes, and to its content's if it is compressed."""

    def passes(stored: StoredObject) -> bool:
        if test(head := files.head(stored)):
            return True
        if not is_compressed(head):
            return False
        with files.store.open(stored) as file:
            return test(decompressed_head(file, HEAD_BYTES))

    return passes


def by_head(files: FileSet, test: Callable[[bytes], bool]) -> Callable[[StoredObject], bool]:
    return lambda stored: test(files.head(stored))
