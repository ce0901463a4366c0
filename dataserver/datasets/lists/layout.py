"""Learns from a table's first rows how it is laid out, and which of its columns name files.

Nothing is assumed about a text table's separator or columns: the reading that finds the most files
among the first lines is the one that is used for all of them.
"""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from dataserver.codecs.signatures import SUFFIXES
from dataserver.datasets.lists.names import ALL_SUFFIXES, MEDIA_SUFFIXES, FileFinder
from dataserver.datasets.lists.splitters import (
    CONTENT,
    PADDING,
    SEPARATORS,
    Splitter,
    any_of,
    joined_lines,
    splitters_for,
)
from dataserver_client.common.text_files import TextEncoding, read_text
from dataserver_client.errors import DatasetError

SAMPLED_ROWS = 64
LABEL_HEADINGS = ("label", "labels", "class", "class_id", "target", "category", "text", "caption")
_HEAD_BYTES = 1 << 18
_SCORED_CELLS = 8
_PROBED_LINES = 8
_PATH_HEADING = re.compile(
    r"(?!.* .* )\D*(file|path|name|image|img|pic|photo|frame|audio|wav|video|clip)\D*(?<!_)\d?"
    r"|\D*(\b|_)id|id_\D*",
    re.IGNORECASE,
)
# A column with such a heading is meant for files, whereas `patient_id` or `file_size` may not be.
_FILE_HEADING = re.compile(
    r"(\w*[_ ])?(file|path|image|img|pic|picture|photo|frame|audio|wav|video|clip)s?"
    r"[\W_]?(id|name|no|nr|num|number|code|path|file|key|stem|index|idx)?",
    re.IGNORECASE,
)
_LIST_ITEM = re.compile(r"(?s)(.*)\[(\d+)\]")
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,\s]*")
# A first line like this is a record with a misspelt name, not a title.
_NAME_AND_NUMBER = re.compile(r'\S+\.[A-Za-z]{2,4}"?[\s,;|]+"?-?\d+"?')


class PathColumn(NamedTuple):
    """A column that names files."""

    number: int
    role: str  # "image", "audio" or "video"
    suffixes: tuple[str, ...] = ()  # those of the first files, if the column leaves them out
    # If each row has a list of files, this has its column, a place in it, and its length.
    item: tuple[str, int, int] | None = None


@dataclass
class TableLayout:
    """What the first rows of a table tell. Relative paths start at `base`."""

    base: Path
    names: list[str]  # of the columns; empty where the table gives none
    paths: list[PathColumn]
    found: bool = True  # whether any of the first rows' files exist
    warnings: list[str] = field(default_factory=list)
    # The rest is for text tables alone.
    splitter: Splitter | None = None
    first_line: int = 1  # of the first record
    has_title: bool = False  # whether other lines stand above the header or the first record
    header: str | None = None  # Joined files repeat this line.


@dataclass(frozen=True)
class PathTable:
    """A table of paths, and how it is to be read."""

    files: list[Path]  # Only Parquet may have several.
    layout: TableLayout
    bases: list[Path]  # all the folders where its paths were looked for
    is_parquet: bool
    as_text: bool  # whether every column is text
    encoding: str | None
    stays_inside: bool  # whether a path that leaves the base is refused


def media_name(column: str, role: str = "image") -> str | None:
    """Return the field that Hugging Face makes of a column such as `mask_file_name`."""
    if item := _LIST_ITEM.fullmatch(column):  # Each file of a list is a field.
        name = media_name(item[1].removesuffix("s"), role)
        return name and numbered_name(name, int(item[2]))
    if column == "file_name":
        return role
    return column.removesuffix("_file_name") if column.endswith("_file_name") else None


def numbered_name(name: str, place: int) -> str:
    return f"{name}{place + 1 if place else ''}"


def uneven_lists(where: object, column: str, found: int, wanted: int) -> str:
    return (
        f"the lists of files in the column {column!r} differ in length: {where} has {found} "
        f"where the first row has {wanted}. Each file is a field, so all rows need equally many. "
        "Write a row for each file, or read the table in a Python dataset"
    )


def layout_of_text(
    path: Path, bases: Sequence[Path], encoding: str | None, selected: Sequence[str]
) -> TableLayout | None:
    """Return the layout of a list, CSV, TSV or JSON Lines file, or None if it names no files.

    `selected` has the columns that the user has chosen as files.
    """
    head = read_text(path, encoding, _HEAD_BYTES)
    lines = head.text.split("\n")
    if path.stat().st_size > _HEAD_BYTES and len(lines) > 1:
        lines.pop()
    if objects := json_objects(lines):
        rows = [dict(_leaves(each)) for each in objects]
        names = dict.fromkeys(name for row in rows for name in row)
        sample = {name: [row.get(name, "") for row in rows] for name in names}
        return layout_of_columns(sample, bases, path, selected)
    return _FirstLines(path, lines, head.encoding, selected).layout(bases)


def json_objects(lines: Sequence[str]) -> list[dict[str, Any]]:
    """Return the objects that the first lines hold, up to a line that holds none."""
    objects = []
    for line in islice(filter(str.strip, lines), SAMPLED_ROWS):
        try:
            value = json.loads(line.strip(PADDING), strict=False) if line.lstrip()[0] == "{" else 0
        except (ValueError, RecursionError):
            break
        if not isinstance(value, dict):
            break
        objects.append(value)
    return objects


def _leaves(value: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, member in value.items():
        if isinstance(member, dict):
            yield from _leaves(member, f"{prefix}{name}.")
        elif isinstance(member, str) or type(member) is int:
            yield prefix + name, str(member)
        elif isinstance(member, list):
            yield prefix + name, member


def layout_of_columns(
    sample: Mapping[str, Sequence[Any]],
    bases: Sequence[Path],
    title: object,
    selected: Sequence[str],
) -> TableLayout | None:
    """Return the layout of a table whose columns are known, from their first texts or lists."""
    plain: dict[str, Sequence[str]] = {}
    items: dict[str, tuple[str, int, int]] = {}
    uneven = []
    for name, cells in sample.items():
        if all(isinstance(cell, str) for cell in cells):
            plain[name] = cells
        elif (len(cells) > 1 or name.endswith("file_names")) and (lengths := _list_lengths(cells)):
            if odd := [length for length in lengths if length != lengths[0]]:
                uneven.append(uneven_lists(f"a row of {title}", name, odd[0], lengths[0]))
            for place in range(0 if odd else lengths[0]):
                plain[f"{name}[{place}]"] = [cell[place] for cell in cells]
                items[f"{name}[{place}]"] = name, place, lengths[0]
    layout = _layout_of_texts(plain, bases, title, selected)
    if layout is None:
        if uneven:
            raise DatasetError(uneven[0])
        return None
    layout.paths = [x._replace(item=items.get(layout.names[x.number])) for x in layout.paths]
    layout.warnings += [f"{text}. Until then the names are served as text" for text in uneven]
    return layout


def _list_lengths(cells: Sequence[Any]) -> list[int]:
    """Return each row's number of files, if a column holds lists of their names."""
    lists = [cell if isinstance(cell, list) else [] for cell in cells]
    names = [name for own in lists for name in own]
    are_files = all(isinstance(x, str) and x.lower().endswith(ALL_SUFFIXES) for x in names)
    return list(map(len, lists)) if names and are_files and not _holds_urls(names) else []


def _layout_of_texts(
    sample: Mapping[str, Sequence[str]],
    bases: Sequence[Path],
    title: object,
    selected: Sequence[str],
) -> TableLayout | None:
    names, columns = list(sample), list(sample.values())
    layouts = []
    for finder in map(FileFinder, bases):
        roles = {at: role for at, column in enumerate(columns) if (role := finder.role_of(column))}
        roles = {at: role for at, role in roles.items() if not _holds_urls(columns[at])}
        found = [at for at in roles if any(map(finder.find, columns[at]))]
        paths, doubts = [PathColumn(at, roles[at]) for at in found], list[str]()
        if not paths:
            paths, doubts = _stem_columns(finder, names, columns, title, selected)
        if paths:
            paths += [
                PathColumn(x, roles[x]) for x in roles if x not in found and media_name(names[x])
            ]
            text = sorted(set(roles) - {column.number for column in paths})
            lost = dict.fromkeys(_LIST_ITEM.sub(r"\1", names[at]) for at in text)
            warnings = [_served_as_text(name, title) for name in lost]
            return TableLayout(finder.base, names, sorted(paths), True, doubts + warnings)
        if roles:
            missing = [PathColumn(*each) for each in roles.items()]
            layouts.append(TableLayout(finder.base, names, missing, found=False))
    return layouts[0] if layouts else None


def _holds_urls(column: Sequence[str]) -> bool:
    return 2 * sum("://" in cell for cell in column) > len(column)


def _served_as_text(column: str, title: object) -> str:
    return (
        f"the files in the column {column!r} of {title} are not found, so it is served as text. "
        "To serve the files, set `root` to the folder where all the paths start"
    )


def _stem_columns(
    finder: FileFinder,
    names: Sequence[str],
    columns: Sequence[Sequence[str]],
    title: object,
    selected: Sequence[str],
) -> tuple[list[PathColumn], list[str]]:
    """Return the columns that name files without their suffixes, and a warning if in doubt."""
    ranks = {}
    for at, column in enumerate(columns):
        name = names[at] or f"column{at + 1}"
        is_tried = at in _outer(range(len(columns))) or _PATH_HEADING.fullmatch(name)
        if name not in selected and (name.lower() in LABEL_HEADINGS or not is_tried):
            continue
        if not any(map(finder.suffixes_of, column[:4])):
            continue
        found = {cell: own for cell in set(column) if (own := finder.suffixes_of(cell))}
        if 2 * sum(cell in found for cell in column) >= len(column):
            suffixes = tuple(sorted({suffix for own in found.values() for suffix in own}))
            role = finder.role_of([cell + own[0] for cell, own in found.items()]) or "image"
            # Where files are numbered, labels and row numbers name files too, but only by chance.
            ranks[PathColumn(at, role, suffixes)] = _StemRank(
                name in selected,
                bool(_FILE_HEADING.fullmatch(name)),
                not all(map(_NUMBER.fullmatch, column)),
                bool(_PATH_HEADING.fullmatch(names[at]) or names[at].endswith(("Id", "ID"))),
                not is_row_number(name) or name.lower() == "id",
                len(found),
            )
    if not ranks:
        return [], []
    best = max(ranks, key=ranks.__getitem__)
    paths = [x for x, rank in ranks.items() if x == best or (rank.is_named and rank.has_letters)]
    rivals = [x for x in ranks if x not in paths and ranks[x][:5] == ranks[best][:5]]
    # Without names to go by, a column that repeats its numbers is a label.
    rivals = [x for x in rivals if ranks[x].is_named or ranks[x].files == ranks[best].files]
    first, *others = (names[x.number] or f"column{x.number + 1}" for x in (best, *rivals))
    return paths, [
        f"the columns {first!r} and {other!r} of {title} could both name the files, and {first!r} "
        f'is taken. To settle it, name the column, as in select={{"{best.role}": "{first}", ...}}'
        for other in others[:1]
    ]


class _StemRank(NamedTuple):
    """The reasons to think that a column names files, with the strongest first."""

    is_selected: bool
    is_for_files: bool
    has_letters: bool
    is_named: bool
    is_no_index: bool
    files: int


def _outer(cells: Sequence[Any]) -> list[Any]:
    """Trying every suffix is costly, so only the cells at the ends of a wide row are tried."""
    return [*cells[:_SCORED_CELLS], *cells[_SCORED_CELLS:][-_SCORED_CELLS // 2 :]]


def is_pandas_index(heading: str) -> bool:
    return bool(re.fullmatch(r"Unnamed: 0(\.\d+)*|level_0|__index_level_\d+__", heading))


def is_row_number(heading: str) -> bool:
    """Whether a heading is one that pandas, R or a person gives to a column of row numbers."""
    usual = r"|#|n|no\.?|nr\.?|num|number|idx|id|unnamed: ?\d+|_*index(_level_\d+_*)?|row[\w .]*"
    return bool(re.fullmatch(usual, heading, re.IGNORECASE))


class _FirstLines:
    """The first lines of a text table, and the ways to read them."""

    def __init__(
        self, path: Path, lines: Sequence[str], encoding: TextEncoding, selected: Sequence[str]
    ) -> None:
        self._path, self._encoding, self._selected = path, encoding, selected
        joined = ((n, line.strip(PADDING)) for n, line in joined_lines(enumerate(lines, 1)))
        self._lines = list(islice((x for x in joined if re.search(CONTENT, x[1])), SAMPLED_ROWS))
        pictures = re.compile(rf"{any_of(SUFFIXES)}\b", re.IGNORECASE)
        # In a list of pictures, a label such as "song.mp3" is text.
        has_pictures = any(pictures.search(line) for _, line in self._lines)
        self._suffixes = SUFFIXES if has_pictures else MEDIA_SUFFIXES

    def layout(self, bases: Sequence[Path]) -> TableLayout | None:
        finders = [FileFinder(base, self._encoding) for base in bases]
        finds = {finder: functools.cache(finder.find) for finder in finders}
        choices = [(x, split) for x in finders for split in splitters_for(self._suffixes)]
        finder, split = max(choices, key=lambda x: self._score(finds[x[0]], x[1], SAMPLED_ROWS))
        find = finds[finder]
        whole = self._read(finder, split, lambda cell: self._has_suffix(cell) or bool(find(cell)))
        if whole and whole.found:
            return whole
        stems = {finder: functools.cache(finder.suffixes_of) for finder in finders}
        finder, split = max(choices, key=lambda x: self._score(stems[x[0]], x[1], _PROBED_LINES))
        if not self._score(stems[finder], split, _PROBED_LINES)[0]:
            return whole
        return self._read(finder, split, lambda cell: bool(stems[finder](cell)), True) or whole

    def _has_suffix(self, cell: str) -> bool:
        return cell.lower().endswith(self._suffixes)

    def _score(self, find: Callable[[str], object], split: Splitter, most: int) -> tuple[int, int]:
        """Count the files that are found, and then the names with a suffix, to break ties."""
        rows = [split(line) for _, line in self._lines[:most]]
        cells = [x for row in rows for x in _outer(row)]
        cells += [
            x
            for row in rows
            for x in row[_SCORED_CELLS : -_SCORED_CELLS // 2]
            if self._has_suffix(x)
        ]
        return sum(bool(find(cell)) for cell in cells), sum(map(self._has_suffix, cells))

    def _read(
        self,
        finder: FileFinder,
        split: Splitter,
        is_path: Callable[[str], bool],
        stems: bool = False,
    ) -> TableLayout | None:
        lines = {n: line for n, line in self._lines if not is_comment(line, split, finder)}
        table = {number: split(line) for number, line in lines.items()}
        records = {n: x for n, x in table.items() if any(map(is_path, _outer(x) if stems else x))}
        if not records or 2 * len(records) < len(table) - 4:
            return None
        misspelt = [n for n, line in lines.items() if _NAME_AND_NUMBER.fullmatch(line)]
        first = min([*records, *misspelt])
        above = [(number, line) for number, line in lines.items() if number < first]
        written = [lines[number] for number in records]
        if above and split.at == "suffixes" and _are_named_cells(above[-1][1], written):
            split = Splitter("spaces")
            records = {number: split(lines[number]) for number in records}
        width = max(map(len, records.values()))
        columns = list(zip(*(x + [""] * (width - len(x)) for x in records.values()), strict=True))
        leading = next(at for at, column in enumerate(columns) if any(map(is_path, column)))
        names = _headings(above[-1][1], split, columns, leading) if above else []
        headings = (names + [""] * width)[:width]
        doubts: list[str] = []
        if stems:
            paths, doubts = _stem_columns(finder, headings, columns, self._path, self._selected)
        else:
            paths = [
                PathColumn(at, finder.role_of(column) or "image")
                for at, column in enumerate(columns)
                if 2 * sum(map(is_path, column)) > len(column) and not _holds_urls(column)
            ]
        if not paths:
            return None
        layout = TableLayout(finder.base, [""] * width, paths, True, doubts, split, first)
        if names and self._is_header(names, columns, paths[0].number, above[-1], layout):
            layout.names, layout.header = names, above.pop()[1]
        layout.has_title = bool(above)
        self._note_titles(above, layout)
        found = [x for x in paths if stems or any(map(finder.find, columns[x.number]))]
        layout.found = bool(found)
        if found and any(name.lower() in LABEL_HEADINGS for name in layout.names):
            lost = [x for x in paths if x not in found and not media_name(names[x.number])]
            layout.paths = [column for column in paths if column not in lost]
            layout.warnings += [_served_as_text(names[x.number], self._path) for x in lost]
        return layout

    def _is_header(
        self,
        names: Sequence[str],
        columns: Sequence[Sequence[str]],
        path_column: int,
        line: tuple[int, str],
        layout: TableLayout,
    ) -> bool:
        """Whether the line above the first record names the columns."""
        if any(name.lower() in LABEL_HEADINGS for name in names):
            return True
        numbers = [name for name in names if name.isdigit()]
        if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))):
            # pandas numbers the columns that have no names, but this could be a record too.
            return names[path_column] in numbers or bool(
                _PATH_HEADING.fullmatch(names[path_column])
            )
        numeric = [at for at, column in enumerate(columns) if all(map(_NUMBER.fullmatch, column))]
        if numeric and all(_NUMBER.fullmatch(names[at]) for at in numeric):
            return False
        repeats = any(x and x in column for x, column in zip(names, columns, strict=False))
        if _PATH_HEADING.fullmatch(names[path_column]) and not repeats:
            return True
        is_whole = all(names[at] for at, column in enumerate(columns) if at and any(column))
        if layout.splitter is None or layout.splitter.at != "separator" or not is_whole:
            return False
        if any(names[1:]) and not numeric:
            layout.warnings.append(
                f"line {line[0]} of {self._path}, {line[1][:80]!r}, names no file, and is read as "
                "the columns' names. If it is a record, correct its path"
            )
        return any(names[1:])

    def _note_titles(self, lines: Sequence[tuple[int, str]], layout: TableLayout) -> None:
        # Excel reads a first line such as "sep=;".
        if titles := [x for x in lines if not re.fullmatch(r'"?sep=.?"?', x[1], re.IGNORECASE)]:
            number, line = titles[0]
            more = f", with {len(titles) - 1} more above the first record" * (len(titles) > 1)
            layout.warnings.append(
                f"line {number} of {self._path}, {line[:80]!r}, names no file, and is left out as "
                f"a title{more}. If it is a record, correct its path, and if not, start it with #"
            )


def is_comment(line: str, split: Splitter, finder: FileFinder) -> bool:
    return line.startswith("#") and finder.find(split(line)[0]) is None


def _headings(
    line: str, split: Splitter, columns: Sequence[Sequence[str]], first_path: int
) -> list[str]:
    """Return a name for each column if this line could give them, or else an empty list."""
    used = max(at for at, column in enumerate(columns) if any(column)) + 1
    if split.at == "separator":
        readings = [split(line)]
    else:
        ways = [*(Splitter("separator", x) for x in SEPARATORS), Splitter("spaces")]
        readings = [[name.strip('"') for name in way(line)] for way in ways]
    for names in sorted(readings, key=len, reverse=True):
        if len(names) == used - 1:
            if first_path and _PATH_HEADING.fullmatch(names[first_path - 1]):
                names = ["", *names]  # R gives the column of row names no heading.
            elif split.at == "spaces" and not first_path and used > 2:
                names = ["file", *names]  # CelebA names every column but that of the files.
        if split.at == "separator":
            fits = len(names) >= used or any(name.lower() in LABEL_HEADINGS for name in names)
        else:
            fits = len(names) == used or (
                len(names) > used and names[used].lower() in LABEL_HEADINGS
            )
        if fits:
            return names + [""] * (len(columns) - len(names))
    return []


def _are_named_cells(header: str, records: Sequence[str]) -> bool:
    """Whether each line is a path and several cells, and the header names each of those.

    Words may belong together, so they are cells only if a later heading is that of a label.
    """
    names = header.split()
    count = len(names) - bool(_PATH_HEADING.fullmatch(names[0]))
    has_label = any(name.lower() in LABEL_HEADINGS for name in names[len(names) - count + 1 :])
    return count > 1 and all(
        len(cells) == count
        and (has_label or all(map(_NUMBER.fullmatch, cells)))
        and path[-1].isalnum()
        for path, *cells in map(str.split, records)
    )
