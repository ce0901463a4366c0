"""Decides from all the cells of a text table's column whether it holds numbers, and which kind."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataserver.datasets.lists.lines import NumberedLines, matches
from dataserver_client.common.schema import Array

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBERS = rf"^{_NUMBER}(?:\s+{_NUMBER})*$"
_INTEGER = r"^[-+]?\d+$"
# These numbers have commas or dots that could be read in two ways.
_LOCAL_NUMBER = r"^(?:[-+]?\d[\d.,]*,\d[\d.,]*|[-+]?\d+(?:\.\d{3}){2,})$"
_GROUPED = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
_MISSING_WORDS = pa.array(["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None"])
_TRUTHS = pa.array(["True", "true", "TRUE", "False", "false", "FALSE"])
_TEXT_HEADINGS = ("text", "caption", "transcription", "transcript", "sentence")
_COUNTED_ROWS = 64
# A cell's form is how many numbers it holds, or one of these.
_TEXT, _EMPTY, _MISSING = 0, -1, -2


class TextColumn:
    """What is known of one column. `add` must see every cell before anything else is asked."""

    def __init__(self, heading: str, title: object, as_text: bool = False) -> None:
        self.heading, self._title, self._as_text = heading, title, as_text
        self.rows = self.text_bytes = 0
        self.least, self.most = np.inf, -np.inf
        self.is_whole = True  # whether every number is, even if it is written as 3.0
        self.counts_up = True  # whether it starts as row numbers do, and never falls
        self._has_floats = self._has_quoted_zeros = False
        self._forms = Counter[int]()
        self._first: dict[int | str, tuple[int, str]] = {}  # a line and a cell of each kind
        self._local = self._truths = self._dotted = self._grouped = 0

    def add(self, cells: Any, lines: NumberedLines) -> None:
        def note(kind: int | str, rows: Array) -> int:
            if rows.any() and kind not in self._first:
                row = int(rows.argmax())
                self._first[kind] = int(lines.numbers[row]), cells[row].as_py()
            return int(np.count_nonzero(rows))

        sizes = pc.binary_length(cells).to_numpy()
        forms = matches(cells, _INTEGER).astype(np.int64)
        if not forms.all():
            forms = _forms_of(cells, sizes)
            self._local += note("local", matches(cells, _LOCAL_NUMBER) & (forms == _TEXT))
            self._truths += pc.sum(pc.is_in(cells, _TRUTHS)).as_py()
            if (forms > 0).any():
                self._dotted += note("dotted", matches(cells, r"\.") & (forms > 0))
                self._grouped += note("grouped", matches(cells, _GROUPED))
        for form in np.unique(forms).tolist():
            self._forms[form] += note(form, forms == form)
        self.counts_up &= bool((forms == 1).all())
        if (forms > 0).any():
            self._add_numbers(_numbers_in(cells.filter(forms > 0)))
            if note("zeros", zeros := matches(cells, r"^0\d+$")):
                self._note_quoted_zeros(cells, lines, zeros)
        self.rows += len(cells)
        self.text_bytes += int(sizes.sum(dtype=np.int64))

    def _add_numbers(self, values: Array) -> None:
        if self.counts_up:
            head = values[:_COUNTED_ROWS]
            starts_well = self.rows or (head[0] in (0, 1) and (np.diff(head) == 1).all())
            self.counts_up = bool(
                starts_well and values[0] > self.most and (np.diff(values) > 0).all()
            )
        if values.dtype.kind == "f":
            self._has_floats = True
            self.is_whole &= bool((values == values.round()).all())
        self.least, self.most = (
            min(self.least, values.min().item()),
            max(self.most, values.max().item()),
        )

    def _note_quoted_zeros(self, cells: Any, lines: NumberedLines, zeros: Array) -> None:
        if not self._has_quoted_zeros and (rows := zeros & matches(lines.text, "[\"']0")).any():
            pairs = zip(
                cells.filter(rows).to_pylist(), lines.text.filter(rows).to_pylist(), strict=True
            )
            self._has_quoted_zeros = any(f'"{x}"' in line or f"'{x}'" in line for x, line in pairs)

    @property
    def is_empty(self) -> bool:
        return self._forms[_EMPTY] == self.rows

    @property
    def width(self) -> int:
        """How many numbers most cells hold."""
        counts = sorted(form for form in self._forms if form > 0)
        return max(counts, key=self._forms.__getitem__, default=1)

    @property
    def holds_numbers(self) -> bool:
        """Whether most of the cells that are not empty look like numbers."""
        numbers = self._local + sum(count for form, count in self._forms.items() if form > 0)
        return 2 * numbers > self.rows - self._forms[_EMPTY]

    @property
    def is_text(self) -> bool:
        """Whether it is meant as text. If not, it holds mostly numbers."""
        if self._as_text or not self.holds_numbers:
            return True
        if "zeros" in self._first and self.heading.lower() in _TEXT_HEADINGS:
            return True
        # Such large values are identifiers, which floats would round.
        is_huge = self._has_floats and max(self.most, -self.least) >= 2**53
        return is_huge or self._has_quoted_zeros

    def flaw(self, gaps_allowed: bool = False) -> str:
        """Say why a column of mostly numbers cannot be read as numbers, if it cannot."""
        allowed = (self.width, _EMPTY, _MISSING) if gaps_allowed else (self.width,)
        column = f" in the column {self.heading!r}" if self.heading else ""
        if odd := [self._first[form] for form in self._forms if form not in allowed]:
            line, cell = min(odd)
            found = f"the label {cell!r}" if cell else "no label"
            wanted = "a plain number like 1234 or 0.5" if self.width == 1 else ""
            return (
                f"line {line} of {self._title} has {found}{column}, where "
                f"{wanted or f'{self.width} plain numbers'} is expected"
            )
        if 0 < self._dotted == self._grouped < self._forms[1]:
            line, cell = self._first["dotted"]
            return (
                f"line {line} of {self._title} has the label {cell} among whole numbers{column}, "
                f"which can be read in two ways; write {cell.replace('.', '')} or {cell}0"
            )
        return ""

    def dropped_zeros(self) -> str:
        """Say so if reading it as numbers loses leading zeros."""
        if "zeros" not in self._first or self.is_text:
            return ""
        line, cell = self._first["zeros"]
        return (
            f"line {line} of {self._title} has {cell}, which is read as the number {int(cell)}. "
            'To keep such zeros, quote the cells, or set format = "text-list"'
        )

    @property
    def arrow_type(self) -> Any:
        """Its type as a field of its own, in which a gap is a null."""
        if not self._as_text and 0 < self._truths == self.rows - self._forms[_EMPTY]:
            return pa.bool_()
        if self.is_text or any(x not in (self.width, _EMPTY, _MISSING) for x in self._forms):
            return pa.string()
        number = pa.float64() if self._has_floats else pa.int64()
        return number if self.width == 1 else pa.list_(number, self.width)

    def typed(self, cells: Any) -> Any:
        """Convert some of its cells to `arrow_type`."""
        kind = self.arrow_type
        if kind == pa.string():
            return cells
        is_gap = pc.or_(pc.equal(cells, ""), pc.is_in(cells, _MISSING_WORDS))
        if kind == pa.bool_():
            return pc.if_else(is_gap, None, pc.is_in(cells, _TRUTHS[:3]))
        values = self.numbers(pc.if_else(is_gap, " ".join("0" * self.width), cells))
        flat = pa.array(values.ravel().astype(np.float64 if self._has_floats else np.int64))
        whole = flat if self.width == 1 else pa.FixedSizeListArray.from_arrays(flat, self.width)
        return pc.if_else(is_gap, None, whole)

    def numbers(self, cells: Any) -> Array:
        """Return a row of `width` numbers for each of these cells, which must have no gap."""
        return _numbers_in(cells).reshape(len(cells), self.width)


def _forms_of(cells: Any, sizes: Array) -> Array:
    forms = matches(cells, _NUMBERS).astype(np.int64)
    if forms.any():
        forms *= pc.list_value_length(pc.ascii_split_whitespace(cells)).to_numpy()
    forms[pc.is_in(cells, _MISSING_WORDS).to_numpy(zero_copy_only=False)] = _MISSING
    forms[sizes == 0] = _EMPTY
    return forms


def _numbers_in(cells: Any) -> Array:
    words = pc.ascii_ltrim(pc.ascii_split_whitespace(cells).flatten(), "+")
    # A cast that fails is slow, since it words an error for each value.
    has_dots = pc.any(pc.match_substring(words, ".")).as_py()
    try:
        numbers: Array = words.cast(pa.float64() if has_dots else pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        numbers = words.cast(pa.float64()).to_numpy()
    return numbers
