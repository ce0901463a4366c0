"""Finds the files that a column names, some thousand at a time."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataserver import native
from dataserver.datasets.lists.layout import PathColumn
from dataserver.datasets.lists.lines import matches
from dataserver.datasets.lists.names import ALL_SUFFIXES, FileFinder
from dataserver.datasets.lists.readers import TableRows, as_strings
from dataserver.datasets.lists.splitters import any_of
from dataserver.native.reads import state_of
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DatasetError

_CHECKED_AT_ONCE = 1000  # On a network file system, each file costs a round trip.


class ColumnFiles:
    """Looks up the usual spellings in bulk, and leaves the rest to a FileFinder.

    `folder` is a descriptor of the finder's base. `places` names where files were looked for.
    """

    def __init__(
        self,
        column: PathColumn,
        finder: FileFinder,
        folder: int,
        places: str,
        report: Callable[[], None],
    ) -> None:
        self._finder, self._folder, self._places, self._report = finder, folder, places, report
        self._suffixes = list(column.suffixes)

    def find(self, names: Any, rows: TableRows) -> tuple[Any, Indices]:
        """Return the names as the disk spells them, and each file's size, mtime and ctime."""
        states = np.full((len(names), 3), -1, np.int64)
        # The finder knows which bytes to try first for a name that was not written as UTF-8.
        is_unicode = self._finder.encoding.name.startswith("utf")
        usual = ~matches(names, r"\x00|^$" if is_unicode else r"[^\x01-\x7f]|^$")
        spelt = names.cast(pa.binary())
        for spell in self._spellings():
            # A second suffix is tried for every name, since two such files leave a doubt.
            wanted = usual if self._suffixes else usual & (states[:, 0] < 0)
            if not wanted.any():
                break
            tried, at = spell(names.filter(wanted)), np.flatnonzero(wanted)
            distinct = tried.dictionary_encode()  # A picture may have a row for each caption.
            own = self._states(distinct.dictionary)[distinct.indices.to_numpy()]
            exists, is_new = own[:, 0] > 0, states[at, 0] < 0
            usual[at[exists & ~is_new & (own != states[at]).any(1)]] = False
            states[at[exists & is_new]] = own[exists & is_new]
            spelt = _replaced(spelt, at[exists & is_new], tried.filter(exists & is_new))
        others = np.flatnonzero(~usual | (states[:, 0] < 0))
        found: list[bytes] = []
        for row, name in zip(others.tolist(), names.take(others).to_pylist(), strict=True):
            if not len(found) % _CHECKED_AT_ONCE:
                self._report()
            spelling, status = self._find_one(name, rows.place.format(rows.numbers[row]))
            found.append(os.fsencode(spelling))
            states[row] = state_of(status)
        return _replaced(spelt, others, pa.array(found, pa.binary())), states

    def _spellings(self) -> Iterator[Callable[[Any], Any]]:
        def slashed(names: Any) -> Any:
            return pc.replace_substring(names, "\\", "/")

        if not self._suffixes:
            yield from (lambda names: names, slashed, lambda x: pc.ascii_ltrim(slashed(x), "/"))
        for suffix in self._suffixes:
            yield lambda names, end=suffix: pc.binary_join_element_wise(slashed(names), end, "")  # type: ignore[misc]

    def _states(self, names: Any) -> Indices:
        states = self._stat(names)
        # Only a folder can be opened with a slash after its name.
        if (vague := (states[:, 0] > 0) & ~matches(names, f"(?i){any_of(ALL_SUFFIXES)}$")).any():
            folders = self._stat(pc.binary_join_element_wise(names.filter(vague), "/", ""))
            states[np.flatnonzero(vague)[folders[:, 0] >= 0]] = -1
        return states

    def _stat(self, names: Any) -> Indices:
        strings, parts = as_strings(names), []
        starts = np.cumsum(strings.lengths) - strings.lengths
        for first in range(0, len(starts), _CHECKED_AT_ONCE):
            self._report()
            some = starts[first : first + _CHECKED_AT_ONCE]
            parts.append(native.stat_files(self._folder, strings.text, some))
        return np.concatenate(parts)

    def _find_one(self, name: str, place: str) -> tuple[str, os.stat_result]:
        if not name:
            raise DatasetError(f"{place} names no file; correct or remove it")
        if found := self._finder.find(name):
            return found
        suffixes = self._finder.suffixes_of(name, self._suffixes) or self._finder.suffixes_of(name)
        if len(suffixes) > 1:
            files = " or ".join(name + suffix for suffix in suffixes)
            raise DatasetError(
                f"{place} names {name!r}, which could be {files}; "
                "write the suffix in the table, or keep only one kind of file in that folder"
            )
        if suffixes and (found := self._finder.find(name + suffixes[0])):
            if self._suffixes and suffixes[0] not in self._suffixes:
                self._suffixes += suffixes
            return found
        where = "" if name.startswith("/") else f" in {self._places}"
        raise DatasetError(
            f"{place} names {name!r}, but there is no such file{where}; correct it, or set `root` "
            "to the folder where the paths start"
        )


def _replaced(names: Any, rows: Indices, others: Any) -> Any:
    if not len(rows):
        return names
    mask = np.zeros(len(names), bool)
    mask[rows] = True
    return pc.replace_with_mask(names, pa.array(mask), others.cast(pa.binary()))
