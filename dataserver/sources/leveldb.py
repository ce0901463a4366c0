"""A LevelDB, opened through a private folder because the library writes to whatever it opens."""

import importlib
import itertools
import os
import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType

import numpy as np

from dataserver.sources.base import Progress
from dataserver.sources.changes import change_times, file_state
from dataserver.sources.index import Chunk, Strings, load_index
from dataserver.sources.key_value import KeyValueSource
from dataserver.sources.registry import Opener
from dataserver.sources.scratch import Scratch
from dataserver.sources.varint import read_varint
from dataserver_client.common.folders import cache_folder
from dataserver_client.common.schema import Bytes, Indices
from dataserver_client.errors import DataChangedError, DatasetError

_CHUNK_ENTRIES = 2048
_TABLES_CHECKED_PER_READ = 8
_MANIFEST_BLOCK = 32768
_FRAGMENT = struct.Struct("<4xHB")
_WHOLE, _LAST = 1, 4
_DELETED_TABLE, _NEW_TABLE = 6, 7
# What follows each tag of an edit: n is a number, s a string.
_OPERANDS = {1: "s", 2: "n", 3: "n", 4: "n", 5: "ns", 6: "nn", 7: "nnnss", 9: "n"}


def open_leveldb(path: Path, opener: Opener) -> "LevelDbSource | None":
    """The source for a LevelDB's folder, or None if `path` is not one."""
    if not (path / "CURRENT").is_file():
        return None
    return opener.open(path, lambda: LevelDbSource(path.resolve(), opener.progress), "leveldb")


class LevelDbSource(KeyValueSource):
    """Reads values by key through the library, and raises if the user's files change."""

    storage = "LevelDB"

    def __init__(self, path: Path, progress: Progress) -> None:
        self.path = path
        self._library = _import_library(path)
        with ExitStack() as stack:
            manifest = path / Path(os.fsdecode((path / "CURRENT").read_bytes()).strip()).name
            if not manifest.name.startswith("MANIFEST-") or not manifest.is_file():
                raise self._damaged("the manifest that its CURRENT file names is missing")
            self._mutable_files = [path / "CURRENT", manifest, *sorted(path.glob("[0-9]*.log"))]
            self._states = {file: file_state(file.stat()) for file in self._mutable_files}
            tables = self._tables(manifest)
            self._states |= {file: file_state(file.stat()) for file in tables}
            self._change_times = change_times(self._states)
            self._table_cycle = itertools.cycle(tables)
            private = stack.enter_context(_private_copy(self._mutable_files, tables))
            try:
                self._database = self._library.DB(os.fspath(private), paranoid_checks=True)
                stack.callback(self._database.close)
                name, stamp = ("leveldb", path), [*self._states.values(), self._change_times]
                index = load_index(name, stamp)
                self._adopt(
                    index or self._build(name, stamp, lambda: self._scan(progress), progress)
                )
            except self._library.Error as error:
                self._require_unchanged(list(self._states))
                raise self._damaged(_reason(error).replace(f"{private}/", "")) from None
            self._resources = stack.pop_all()

    def _tables(self, manifest: Path) -> list[Path]:
        """List only the live tables. The library would write through a link to an abandoned one."""
        try:
            sizes = _live_tables(manifest.read_bytes())
        except ValueError:
            raise self._damaged(f"{manifest.name} cannot be parsed") from None
        tables = []
        for number, size in sorted(sizes.items()):
            table = self.path / f"{number:06d}.ldb"
            if not table.exists() and table.with_suffix(".sst").exists():
                table = table.with_suffix(".sst")
            if not table.exists() or table.stat().st_size < size:
                raise self._damaged(f"the table {table.name} is missing or truncated")
            tables.append(table)
        return tables

    def _scan(self, progress: Progress) -> Iterator[Chunk]:
        done = 0
        with self._database.iterator(fill_cache=False, verify_checksums=True) as entries:
            sized = ((key, len(value)) for key, value in entries)
            while some := list(itertools.islice(sized, _CHUNK_ENTRIES)):
                keys, sizes = zip(*some, strict=True)
                done += len(some)
                progress("indexing", done, None)
                yield {"sizes": np.array(sizes, np.uint32), "keys": Strings.of(keys)}
        if not done:
            raise self._empty()

    def read(self, entries: Indices, into: Bytes, starts: Indices) -> None:
        tables = itertools.islice(self._table_cycle, _TABLES_CHECKED_PER_READ)
        self._require_unchanged([*self._mutable_files, *set(tables)])
        order = np.argsort(entries)
        ordered = entries[order]
        places = self.keys(ordered), starts[order].tolist(), self.sizes(ordered).tolist()
        target, get = into.data, self._database.get
        try:
            for key, start, size in zip(*places, strict=True):
                value = get(key, verify_checksums=True)
                if value is None or len(value) != size:
                    self.index.discard()
                    raise self._changed()
                target[start : start + size] = value
        except self._library.Error as error:
            self._require_unchanged(list(self._states))
            raise OSError(f"cannot read the LevelDB {self.path}: {_reason(error)}") from None

    def changed(self) -> bool:
        with suppress(DataChangedError, OSError):
            self._require_unchanged(list(self._states))
            return self.index.discarded
        return True

    def outdated(self, progress: Progress) -> bool:
        return self.changed() or change_times(self._states) != self._change_times

    def _require_unchanged(self, files: list[Path]) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            if all(file_state(file.stat()) == self._states[file] for file in files):
                return
        raise self._changed()

    def _damaged(self, how: str) -> DatasetError:
        return DatasetError(f"the LevelDB {self.path} is damaged: {how}. Copy or write it again")

    def close(self) -> None:
        self._resources.close()


def _reason(error: Exception) -> str:
    return os.fsdecode(error.args[0]) if error.args else type(error).__name__


def _import_library(path: Path) -> ModuleType:
    for name in ("plyvel", "plyvel_next"):
        with suppress(ImportError):
            return importlib.import_module(name)
    raise DatasetError(
        f"{path} is a LevelDB. To read it, install the extra `leveldb`, as in `pip install "
        "'.[leveldb]'` in dataserver's folder"
    )


def _private_copy(copied: list[Path], linked: list[Path]) -> Scratch:
    """Mirror the database in the cache folder, or failing that in the temporary folder."""

    def make_in(parent: Path) -> Scratch:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        scratch = Scratch(parent)
        try:
            for file in copied:
                shutil.copyfile(file, scratch.path / file.name)
            for file in linked:
                (scratch.path / file.name).symlink_to(file)
        except BaseException:
            scratch.close()
            raise
        return scratch

    try:
        return make_in(cache_folder())
    except OSError:
        return make_in(Path(tempfile.gettempdir()))


def _live_tables(manifest: bytes) -> dict[int, int]:
    """Read each live table's size from a manifest. Raises ValueError if that is damaged."""
    tables: dict[tuple[int, int], int] = {}
    for edit in _edits(manifest):
        at = 0
        while at < len(edit):
            tag, at = read_varint(edit, at)
            if tag not in _OPERANDS:
                raise ValueError(f"unknown tag {tag}")
            numbers = []
            for operand in _OPERANDS[tag]:
                number, at = read_varint(edit, at)
                numbers.append(number)
                at += number if operand == "s" else 0
            if tag == _NEW_TABLE:
                tables[numbers[0], numbers[1]] = numbers[2]
            elif tag == _DELETED_TABLE:
                tables.pop((numbers[0], numbers[1]), None)
    return {number: size for (_, number), size in tables.items()}


def _edits(manifest: bytes) -> Iterator[bytes]:
    edit = b""
    for first in range(0, len(manifest), _MANIFEST_BLOCK):
        block, at = manifest[first : first + _MANIFEST_BLOCK], 0
        while at + _FRAGMENT.size <= len(block):
            length, kind = _FRAGMENT.unpack_from(block, at)
            at += _FRAGMENT.size + length
            if not kind or at > len(block):  # padding, or a write that never finished
                break
            edit += block[at - length : at]
            if kind in (_WHOLE, _LAST):
                yield edit
                edit = b""
