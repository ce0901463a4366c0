"""Serves a table's cells from the index that holds them, so that no worker needs a copy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataserver.codecs.cells import CellType
from dataserver.sources.base import Progress, Read, Source
from dataserver.sources.index import IndexedSource
from dataserver.sources.registry import Opener
from dataserver_client.common.schema import Bytes, Indices


@dataclass(frozen=True)
class StoredColumn:
    """A column whose cells are in the index. The index's metadata holds it as plain data."""

    name: str
    cell: CellType
    classes: Sequence[str] = ()
    role: str | None = None  # "audio" or "video", if each cell is such a file
    warning: str = ""  # for whoever is served this column
    label_error: str = ""  # why it cannot be the field `label`
    label_dtype: str = ""  # its type as the field `label`, if that differs

    @classmethod
    def of(cls, plain: Mapping[str, Any]) -> "StoredColumn":
        cell = plain["cell"]
        return cls(**{**plain, "cell": CellType(**cell | {"shape": tuple(cell["shape"])})})


class CellColumns:
    """The columns in an index's `cells`, where each record has one cell for each of them."""

    def __init__(
        self, source: IndexedSource, columns: Sequence[Mapping[str, Any]], opener: Opener
    ) -> None:
        self.by_name = {column.name: column for column in map(StoredColumn.of, columns)}
        self._numbers = {name: number for number, name in enumerate(self.by_name)}
        if columns:
            self._source = open_cells(source, "cells", "cells.bounds", 1, opener)

    def read(self, name: str, records: Indices) -> Read:
        return Read(self._source, records * len(self._numbers) + self._numbers[name])


def open_cells(
    source: IndexedSource, content: str, bounds: str, gap: int, opener: Opener
) -> Source:
    """Open a column of bytes in an index. `gap` bytes lie between each cell and the next."""
    return opener.open_keyed((source, content), lambda: _CellSource(source, content, bounds, gap))


class _CellSource(Source):
    def __init__(self, owner: IndexedSource, content: str, bounds: str, gap: int) -> None:
        self.path, self.fingerprint = owner.path, owner.fingerprint
        self._owner, self._content, self._bounds, self._gap = owner, content, bounds, gap

    def __len__(self) -> int:
        return self._owner.index.count(self._bounds) - 1

    def _spans(self, entries: Indices) -> tuple[Indices, Indices]:
        starts, stops = (self._owner.index.take(self._bounds, x) for x in (entries, entries + 1))
        return starts.astype(np.int64), stops.astype(np.int64) - self._gap

    def sizes(self, entries: Indices) -> Indices:
        starts, stops = self._spans(entries)
        return stops - starts

    def keys(self, entries: Indices) -> list[bytes]:
        return [b"%d" % entry for entry in entries.tolist()]

    def read(self, entries: Indices, into: Bytes, starts: Indices) -> None:
        view = into.data
        cells = self._owner.index.slices(self._content, *self._spans(entries))
        for start, cell in zip(starts.tolist(), cells, strict=True):
            view[start : start + len(cell)] = cell

    def changed(self) -> bool:
        return self._owner.index.discarded

    def outdated(self, progress: Progress) -> bool:
        """It is kept under its owner, which has just been checked."""
        return False

    def close(self) -> None:
        """It holds nothing."""
