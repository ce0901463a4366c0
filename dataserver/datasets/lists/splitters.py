"""Cuts a text table into lines and cells, one line at a time.

This is how the first lines are tried, and how the odd lines of a long table are read.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from dataserver.datasets.lists.names import ALL_SUFFIXES

SEPARATORS = "\t,;|"
PADDING = " \n\ufeff\x1a"  # Editors leave these around a line.
CONTENT = '[^\\s,;|"\ufeff\x1a]'  # A line without one of these is blank.
_MAX_CELL_LINES = 100


def any_of(suffixes: Sequence[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, suffixes))})"


_FILE_NAME = re.compile(rf"{any_of(ALL_SUFFIXES)}\b", re.IGNORECASE)
_OPEN_CELL = re.compile(r'[\t,;|]"')


@dataclass(frozen=True)
class Splitter:
    """One way to cut a line into cells."""

    at: Literal["separator", "suffixes", "last space", "first space", "spaces"]
    separator: str = ""
    suffixes: tuple[str, ...] = ()

    def __call__(self, line: str) -> list[str]:
        if self.at == "separator":
            return self._at_separator(line)
        if self.at == "suffixes":
            return self._after_paths(line.strip())
        if self.at == "last space":
            return line.rsplit(None, 1)
        return line.split(None, 1 if self.at == "first space" else -1)

    def _at_separator(self, line: str) -> list[str]:
        cells = line.split(self.separator)
        if '"' in line:
            with suppress(csv.Error):
                # Strict, so that a quotation mark that does not enclose a cell stays in its text.
                options = {"delimiter": self.separator, "skipinitialspace": True, "strict": True}
                cells = next(csv.reader([line], **options))  # type: ignore[arg-type]
        cells = [cell.strip() for cell in cells]
        return [x[1:-1] if len(x) > 2 and x[0] == x[-1] == "'" else x for x in cells]

    def _after_paths(self, line: str) -> list[str]:
        """Cut after each quoted string or suffix, so that anything else may be in a name."""
        cells = []
        while match := self._leading_path.match(line):
            cells.append(match[1] or match[2] or match[3])
            line = line[match.end() :]
        return [*cells, line] if line or not cells else cells

    @cached_property
    def _leading_path(self) -> re.Pattern[str]:
        path = rf"""(?:"([^"]+)"|'([^']+)'|(.+?{any_of(self.suffixes)}))"""
        return re.compile(rf"{path}(?:\s*[,;|]\s*|\s+|$)", re.IGNORECASE)


def splitters_for(suffixes: tuple[str, ...]) -> list[Splitter]:
    """Return every splitter, with the one that should win a tie first."""
    return [
        *(Splitter("separator", separator) for separator in SEPARATORS),
        Splitter("suffixes", suffixes=suffixes),
        *(Splitter(at) for at in ("last space", "first space", "spaces")),
    ]


def joined_lines(
    lines: Iterable[tuple[int, str]], more: Iterable[tuple[int, str]] = ()
) -> Iterator[tuple[int, str]]:
    """Join the numbered lines of a quoted cell, unless two of them could each be a record.

    `more` has the lines that follow. Only those that an open cell needs are taken.
    """
    pending: list[tuple[int, str]] = []
    lines, more, is_record = iter(lines), iter(more), False
    while numbered := next(lines, None) or (next(more, None) if pending else None):
        line = numbered[1]
        if pending and (len(pending) > _MAX_CELL_LINES or (is_record and _FILE_NAME.search(line))):
            yield from pending
            pending = []
        unpaired = line.count('"') % 2
        if pending and unpaired:
            yield pending[0][0], "\n".join([*(text for _, text in pending), line])
            pending = []
        elif pending:
            pending.append(numbered)
        elif unpaired and not line.startswith("#") and _opens_cell(line):
            pending, is_record = [numbered], bool(_FILE_NAME.search(line))
        else:
            yield numbered
    yield from pending


def _opens_cell(line: str) -> bool:
    return bool(_OPEN_CELL.search(line) or (line.startswith('"') and not _FILE_NAME.search(line)))
