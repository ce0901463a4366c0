"""Reads a list of image files and labels, however a person or a spreadsheet saved it.

Nothing is assumed about the separator or the columns: the reading that finds the most files among
the first lines is the one that is used for all of them.
"""

import codecs
import csv
import os
import re
import stat
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

from dataserver.codecs.signatures import SUFFIXES, has_image_suffix
from dataserver_client.errors import DatasetError

_Splitter: TypeAlias = Callable[[str], list[str]]

_SAMPLED_LINES = 64
_MAX_LINE = 1 << 16
_MAX_CELL_LINES = 100
_LABEL_HEADINGS = ("label", "labels", "class", "class_id", "target", "category", "text", "caption")
_SUFFIX = "|".join(re.escape(suffix) for suffix in SUFFIXES)
_LEADING_PATH = re.compile(
    rf"""(?:"([^"]+)"|'([^']+)'|(.+?(?:{_SUFFIX})))(?:\s*[,;|]\s*|\s+|$)""", re.IGNORECASE
)
_IMAGE_NAME = re.compile(rf"(?:{_SUFFIX})\b", re.IGNORECASE)
_OPEN_CELL = re.compile(r'[\t,;|]"')
_CONTENT = re.compile(r'[^\s,;|"\ufeff\x1a]')
# A first line like this is a record with a misspelt name, not a title.
_NAME_AND_NUMBER = re.compile(r'\S+\.[A-Za-z]{2,4}"?[\s,;|]+"?-?\d+"?')
_UNDECODED = re.compile("[\udc80-\udcff]")


class ListRow(NamedTuple):
    line: int
    files: list[tuple[str, os.stat_result]]
    label: str  # empty if there is none; several columns are joined by tabs


class ListFile:
    """A list's separator and columns, found from its first lines. Paths start at `base`."""

    def __init__(self, path: Path, bases: Sequence[Path]) -> None:
        self.path, self._bases = path, bases
        head = list(islice(_lines(path), _SAMPLED_LINES))
        self.base, self._split = max(
            ((base, split) for base in bases for split in _SPLITTERS),
            key=lambda choice: _score(choice[0], choice[1], [line for _, line in head]),
        )
        self._folder = os.fspath(self.base)
        table = [(number, self._split(line)) for number, line in head if not self._comment(line)]
        records = [(number, cells) for number, cells in table if any(map(self._is_path, cells))]
        self.names_images = bool(records) and 2 * len(records) >= len(table) - 4
        misspelt = [number for number, line in head if _NAME_AND_NUMBER.fullmatch(line)]
        self._first_line = min([number for number, _ in records] + misspelt, default=0)
        above = [cells for number, cells in table if number < self._first_line]
        self._heading = above[-1] if above else []
        self._sample = [cells for _, cells in records]
        width = max(map(len, self._sample), default=0)
        self._sample = [cells + [""] * (width - len(cells)) for cells in self._sample]
        self.path_columns = [
            at
            for at, column in enumerate(zip(*self._sample, strict=True))
            if 2 * sum(map(self._is_path, column)) > len(column)
        ]
        self.names_images &= bool(self.path_columns)

    def rows(self) -> Iterator[ListRow]:
        """Raises DatasetError, naming the line, for a file that is not there."""
        width, label_columns = len(self._sample[0]), self._label_columns()
        for number, line in _lines(self.path):
            cells = self._split(line)
            if number < self._first_line or cells == self._heading or self._comment(line):
                continue
            if any(cells[width:]):
                raise DatasetError(
                    f"line {number} of {self.path} has more columns than the lines before it; "
                    "quote any label that holds the separator"
                )
            cells += [""] * (width - len(cells))
            files = [self._file(cells[at], number) for at in self.path_columns]
            label = "\t".join([cells[at] for at in label_columns]).strip()
            yield ListRow(number, files, _as_windows_text(label))

    def _label_columns(self) -> list[int]:
        columns = list(zip(*self._sample, strict=True))
        others = [at for at in range(len(columns)) if at not in self.path_columns]
        headings = [cell.lower() for cell in self._heading]
        for heading in _LABEL_HEADINGS:
            if heading in headings and headings.index(heading) in others:
                return [headings.index(heading)]
        others = [at for at in others if any(columns[at])]
        if others and others[0] < self.path_columns[0] and _is_row_numbers(columns[others[0]]):
            if len(others) == 1 and not self._heading:
                raise DatasetError(
                    f"the first column of {self.path} could be labels or row numbers; "
                    "add a header line that calls it 'label' or 'id'"
                )
            del others[0]
        if len(others) > 1 and not all(_is_number(c) for at in others for c in columns[at] if c):
            raise DatasetError(
                f"{self.path} has {len(others)} columns that could be the label; add a header "
                "line that calls one 'label', and quote any label that holds the separator"
            )
        return others

    def _file(self, name: str, line: int) -> tuple[str, os.stat_result]:
        if found := _find(self._folder, name):
            return found
        if not name:
            raise DatasetError(f"line {line} of {self.path} names no file; correct or remove it")
        places = " or ".join(map(str, self._bases))
        where = "" if name.startswith("/") else f" in {places}"
        raise DatasetError(
            f"line {line} of {self.path} names {_as_windows_text(name)!r}, but there is no such "
            f"file{where}; correct the line, or set `root` to the folder where the paths start"
        )

    def _is_path(self, cell: str) -> bool:
        return has_image_suffix(cell) or _find(self._folder, cell) is not None

    def _comment(self, line: str) -> bool:
        return line.startswith("#") and _find(self._folder, self._split(line)[0]) is None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered. Bytes that are not UTF-8 are kept as they are."""
    with path.open("rb") as file:
        head = file.read(256)
    encoding = "utf-8"
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif head.count(0) > len(head) // 4:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    errors = "surrogateescape" if encoding == "utf-8" else "replace"
    with path.open(encoding=encoding, errors=errors) as text:
        for number, line in _joined_lines(iter(partial(text.readline, _MAX_LINE), "")):
            if _CONTENT.search(line):
                yield number, line.strip(" \n\ufeff\x1a")


def _joined_lines(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Join the lines of a quoted cell, unless one of them could be a record of its own."""
    pending: list[tuple[int, str]] = []
    for number, line in enumerate(lines, 1):
        if pending and (len(pending) > _MAX_CELL_LINES or _IMAGE_NAME.search(line)):
            yield from pending
            pending = []
        unpaired = line.count('"') % 2
        if pending and unpaired:
            yield pending[0][0], "".join(text for _, text in pending) + line
            pending = []
        elif pending or (unpaired and _OPEN_CELL.search(line) and _IMAGE_NAME.search(line)):
            pending.append((number, line))
        else:
            yield number, line
    yield from pending


def _split_at(separator: str, line: str) -> list[str]:
    cells = line.split(separator)
    if '"' in line:
        with suppress(csv.Error):
            # Strict, so that a quotation mark that does not enclose a cell stays in its text.
            reader = csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True)
            cells = next(reader)
    return [_unquoted(cell.strip()) for cell in cells]


def _split_after_paths(line: str) -> list[str]:
    """Cut after each quoted string or image suffix, so that anything else may be in a name."""
    cells, line = [], line.strip()
    while match := _LEADING_PATH.match(line):
        cells.append(match[1] or match[2] or match[3])
        line = line[match.end() :]
    return [*cells, line] if line or not cells else cells


_SPLITTERS: list[_Splitter] = [
    *(partial(_split_at, separator) for separator in "\t,;|"),
    _split_after_paths,
    lambda line: line.rsplit(None, 1),
    lambda line: line.split(None, 1),
    str.split,
]


def _score(base: Path, split: _Splitter, lines: list[str]) -> tuple[int, int]:
    """Count the files that this base and splitter find, and then the image names, to break ties."""
    table = [split(line)[:8] for line in lines]
    found = sum(_find(os.fspath(base), cell) is not None for cells in table for cell in cells)
    return found, sum(has_image_suffix(cell) for cells in table for cell in cells)


def _find(folder: str, name: str) -> tuple[str, os.stat_result] | None:
    return first_file(folder, _spellings(name))


def first_file(folder: str, spellings: Iterable[str]) -> tuple[str, os.stat_result] | None:
    """Return the first spelling that names a regular file, with that file's status."""
    for spelling in spellings:
        try:
            status = os.stat(spelling if spelling.startswith("/") else f"{folder}/{spelling}")
        except PermissionError:
            raise
        except (OSError, ValueError):
            continue
        if stat.S_ISREG(status.st_mode):
            return spelling, status
    return None


def _spellings(name: str) -> Iterator[str]:
    """Yield the ways that a listed name may be spelt on this disk, the likeliest first."""
    yield name
    slashed = name.replace("\\", "/")
    others = [slashed, slashed.lstrip("/")]  # Caffe joins a root and a name with no slash between
    if not name.isascii():
        text = _as_windows_text(slashed)
        forms = text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)
        others += [os.fsdecode(form.encode()) for form in forms]  # UTF-8, whatever the locale
    yield from (other for other in dict.fromkeys(others) if other != name)


def _as_windows_text(text: str) -> str:
    """Read text that was not UTF-8 as Windows' superset of Latin-1."""
    if text.isascii() or not _UNDECODED.search(text):
        return text
    return text.encode("utf-8", "surrogateescape").decode("cp1252", "replace")


def _unquoted(cell: str) -> str:
    return cell[1:-1] if len(cell) > 2 and cell[0] == cell[-1] == "'" else cell


def _is_row_numbers(cells: Sequence[str]) -> bool:
    runs = ([str(first + n) for n in range(len(cells))] for first in (0, 1))
    return list(cells) in runs


def _is_number(cell: str) -> bool:
    with suppress(ValueError):
        float(cell.replace(",", "."))
        return True
    return False
