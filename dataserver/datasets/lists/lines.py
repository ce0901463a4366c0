"""Reads a text table some thousand lines at a time, and cuts those into Arrow columns.

pyarrow cuts the usual lines. The others go through the same `Splitter` as the first lines did.
"""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dataserver.datasets.lists.splitters import CONTENT, PADDING, Splitter, any_of, joined_lines
from dataserver_client.common.schema import Array, Indices
from dataserver_client.common.text_files import TextEncoding
from dataserver_client.errors import DatasetError

_BLOCK_CHARACTERS = 1 << 20
_CUT = "\x1f"


class NumberedLines(NamedTuple):
    numbers: Indices
    text: Any  # an Arrow array of strings

    def where(self, kept: Array) -> "NumberedLines":
        return self if kept.all() else NumberedLines(self.numbers[kept], self.text.filter(kept))


OpenFile: TypeAlias = Callable[[], IO[bytes]]


def opener_of(path: Path) -> OpenFile:
    return lambda: path.open("rb")


class TextFile:
    """A text table's lines. `title` is what messages call it."""

    def __init__(self, open_file: OpenFile, title: object, encoding: str | None) -> None:
        self._open, self.title = open_file, title
        with open_file() as file:
            self.encoding = TextEncoding.of(file, encoding)

    def blocks(self, columns: int = 1, join_cells: bool = True) -> Iterator[NumberedLines]:
        """Yield the lines that are not blank."""
        first = 1
        # Each column of each block costs some calls, so a wide table takes larger blocks.
        size = _BLOCK_CHARACTERS * min(1 + columns // 32, 16)
        # Bytes that are no text become surrogates, which Arrow refuses, so their line is known.
        with io.TextIOWrapper(self._open(), self.encoding.name, "surrogateescape") as file:
            try:
                while text := file.read(size):
                    text = (text + file.readline()).removesuffix("\n")
                    lines = pc.split_pattern(pa.array([text.encode()], pa.string()), "\n").flatten()
                    block = NumberedLines(np.arange(first, first + len(lines)), lines)
                    first += len(lines)
                    if join_cells and '"' in text:
                        following = count(first)
                        block = _with_cells_joined(block, following, file)
                        first = next(following)
                    block = block._replace(text=pc.utf8_trim(block.text, PADDING))
                    yield block.where(matches(block.text, CONTENT))
            except UnicodeError as error:
                if isinstance(error, UnicodeEncodeError):
                    first += error.object.count("\n", 0, error.start)
                raise self.encoding.error(self.title, first) from None


def _with_cells_joined(
    block: NumberedLines, numbers: Iterator[int], file: IO[str]
) -> NumberedLines:
    if not (pc.count_substring(block.text, '"').to_numpy() % 2).any():
        return block
    more = ((next(numbers), line.removesuffix("\n")) for line in iter(file.readline, ""))
    own = zip(block.numbers.tolist(), block.text.to_pylist(), strict=True)
    starts, lines = zip(*joined_lines(own, more), strict=True)
    return NumberedLines(np.array(starts), pa.array(lines, pa.string()))


def matches(strings: Any, pattern: str) -> Array:
    """Return whether each string holds a match."""
    found: Array = pc.match_substring_regex(strings, pattern).to_numpy(zero_copy_only=False)
    return found


def split_lines(lines: NumberedLines, split: Splitter, width: int, title: object) -> list[Any]:
    """Return `width` columns of strings. The cells that a line lacks are empty."""

    def columns_of(cells: Any, kept: Array) -> list[Any]:
        return _columns(cells, lines.numbers[kept], width, title)

    text = lines.text
    if split.at == "separator":
        usual = matches(text, _csv_line(split.separator, width))
        columns = _read_csv(text.filter(usual), split.separator, width) if usual.any() else []
    elif split.at == "suffixes" and (usual := matches(text, _caffe_line(split))).all():
        columns = columns_of(pc.split_pattern(text, " ", max_splits=1), usual)
    elif split.at == "suffixes":
        ends = rf"(?i)({any_of(split.suffixes)})(?:\s*[,;|]\s*|\s+)"
        marked = pc.replace_substring_regex(pc.utf8_trim_whitespace(text), ends, rf"\1{_CUT}")
        usual = ~matches(marked, rf"""(?:^|{_CUT})["'.][^/]|[^\P{{Z}} ]""")
        usual &= ~matches(text, r"[\x0b\x1c-\x1f]")
        columns = columns_of(pc.split_pattern(marked.filter(usual), _CUT), usual)
    else:
        usual = np.ones(len(text), bool)
        most, reverse = (None if split.at == "spaces" else 1), split.at == "last space"
        text = pc.utf8_trim_whitespace(text)
        columns = columns_of(
            pc.utf8_split_whitespace(text, max_splits=most, reverse=reverse), usual
        )
    if usual.all():
        return columns
    cells = pa.array(map(split, text.filter(~usual).to_pylist()), pa.list_(pa.string()))
    others = columns_of(cells, ~usual)
    if not usual.any():
        return others
    order = np.concatenate([np.flatnonzero(usual), np.flatnonzero(~usual)]).argsort()
    return [pa.concat_arrays(pair).take(order) for pair in zip(columns, others, strict=True)]


def _caffe_line(split: Splitter) -> str:
    """Match a plain path, a space and numbers, which need no search for the suffix."""
    return rf"""(?i)^[^\s\p{{Z}}"',;|]+{any_of(split.suffixes)} [-+\d][-+.\d ]*$"""


def _csv_line(separator: str, width: int) -> str:
    """Match a line of standard CSV with this many cells."""
    mark = re.escape(separator)
    cell = f'(?:[^"{mark}]*|"(?:[^"]|"")*")'
    # RE2 counts no further than 1,000, so the lines of a wider table are left to `Splitter`.
    return f"^{cell}(?:{mark}{cell}){{{width - 1}}}$" if width <= 1001 else "^$"


def _read_csv(lines: Any, separator: str, width: int) -> list[Any]:
    content, names = joined_bytes(lines), [str(number) for number in range(width)]
    table = csv.read_csv(
        pa.BufferReader(content),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
        csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    columns = [pc.utf8_trim_whitespace(column.combine_chunks()) for column in table.columns]
    return [
        pc.replace_substring_regex(column, "(?s)^'(.+)'$", r"\1")
        if pc.any(pc.starts_with(column, "'")).as_py()
        else column
        for column in columns
    ]


def joined_bytes(lines: Any) -> Any:
    """Return a buffer of these lines, each with its line end."""
    ended = pc.binary_join_element_wise(lines, "", "\n")
    return ended.buffers()[2][: pc.sum(pc.binary_length(ended)).as_py()]


def _columns(cells: Any, numbers: Sequence[int] | Indices, width: int, title: object) -> list[Any]:
    lengths = pc.list_value_length(cells).to_numpy()
    starts, values = np.cumsum(lengths) - lengths, cells.flatten()
    if (lengths > width).any():
        rows = np.repeat(np.arange(len(lengths)), lengths)
        is_extra = np.arange(len(values)) - starts[rows] >= width
        if len(extra := rows[is_extra & (pc.binary_length(values).to_numpy() > 0)]):
            raise DatasetError(
                f"line {numbers[extra[0]]} of {title} has more columns than the lines before it; "
                "quote any label that holds the separator"
            )
    padded = pa.concat_arrays([values, pa.array([""], pa.string())])
    return [padded.take(np.where(lengths > at, starts + at, len(values))) for at in range(width)]
