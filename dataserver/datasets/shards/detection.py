"""Finds the shards of one format among the files that a path names, by their content."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from dataserver.datasets.context import OpenContext
from dataserver.datasets.media import media_role
from dataserver.datasets.splits import archives_of_split
from dataserver.sources.compression import decompressed_head, is_compressed
from dataserver.sources.file_set import HEAD_BYTES, FileSet
from dataserver.sources.ranges import RangeSource, open_ranges
from dataserver.sources.scanner import Scanner
from dataserver.sources.store import StoredObject


@dataclass(frozen=True)
class ShardFinder:
    test: Callable[[bytes], bool]  # It is given a file's first bytes.
    suffixes: tuple[str, ...]  # A file with one of these is a shard, even if it is damaged.
    may_be_compressed: bool = False  # whether a whole shard may be compressed

    def recognises(self, context: OpenContext) -> bool:
        """A folder with more audio or video files than shards is not taken for shards."""
        files = context.files
        if not context.holds_shards(partial(self._passes, files), self.suffixes):
            return False
        media = sum(media_role(x.name) is not None for x in files.objects)
        return files.folder is None or media < len(self.shards(files))

    def shards(self, files: FileSet) -> list[StoredObject]:
        """The shards of all splits."""
        return files.shards(partial(self._passes, files), self.suffixes)

    def open(
        self, context: OpenContext, scanner: Scanner, may_hold_splits: bool = False
    ) -> RangeSource:
        """Index the shards of the split that the settings ask for.

        If one shard `may_hold_splits` as folders, the choice among them is left to the caller.
        """
        files, shards = context.files, self.shards(context.files)
        if not may_hold_splits or len(shards) > 1:
            shards = archives_of_split(files, shards, context.spec.split)
        return open_ranges(files, shards, scanner, context.opener)

    def _passes(self, files: FileSet, stored: StoredObject) -> bool:
        if self.test(head := files.head(stored)):
            return True
        if not self.may_be_compressed or not is_compressed(head):
            return False
        with files.store.open(stored) as file:
            return self.test(decompressed_head(file, HEAD_BYTES))
