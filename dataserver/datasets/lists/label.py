"""Chooses the columns of a text table that make the field `label`, and converts them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataserver.datasets.lists.layout import (
    LABEL_HEADINGS,
    TableLayout,
    is_pandas_index,
    is_row_number,
)
from dataserver.datasets.lists.text_column import TextColumn
from dataserver.datasets.tables.columns import text_cells
from dataserver_client.common.schema import Array

_IDS = re.compile(r"#|id|idx|index|no\.?|nr\.?|row[ _.]?(id|index|no|number)", re.IGNORECASE)
_CHOOSE = 'choose one, as in select={{"label": "{}"}}'


class ListLabel:
    """The label that a text table gives when nothing is selected.

    Fingerprints cover the arrays that `chunk` returns, so their names and types cannot change.
    """

    def __init__(
        self,
        layout: TableLayout,
        columns: Mapping[int, TextColumn],
        names: Sequence[str],
        as_text: bool,
        title: object,
        is_metadata: bool,
    ) -> None:
        self._layout, self._names, self._title = layout, names, title
        self.warnings: list[str] = []
        self.error = ""  # why there is none, if that is a fault
        self.by_name = False  # whether there is none, so that every column is served instead
        # It is None, "text", or the shape of a record's numbers.
        self.form: str | list[int] | None = None
        self._chosen = {at: columns[at] for at in self._choose(columns)}
        self._rows = max((column.rows for column in columns.values()), default=0)
        self._dtype: np.dtype[Any] = np.dtype(np.int8)
        if not self.error:
            self._decide(as_text)
        # Hugging Face's table gives its columns as its other two formats do. Only one that names
        # pictures in full and has a label keeps that, since released programs unpack it.
        first, headings = layout.paths[0], [names[at].lower() for at in self._chosen]
        has_label = first.role == "image" and not first.suffixes and not self.error
        if is_metadata and not has_label and not (self.error and "label" in headings):
            self.by_name, self.form, self.error, self.warnings = True, None, "", []

    def _choose(self, columns: Mapping[int, TextColumn]) -> list[int]:
        headings = [name.lower() for name in self._layout.names]
        named = [at for x in LABEL_HEADINGS for at in columns if headings[at] == x][:1]
        chosen = named or [at for at in columns if not columns[at].is_empty]
        if not named:
            chosen = self._without_indexes(chosen, columns)
        # Beside a label, an empty column with no heading comes from a separator at a line's end.
        empty = [x for x in named or columns if columns[x].is_empty and (headings[x] or not chosen)]
        self.warnings += [empty_column(self._names[at], self._title) for at in empty[:1]]
        return [at for at in chosen if not columns[at].is_empty]

    def _without_indexes(self, chosen: list[int], columns: Mapping[int, TextColumn]) -> list[int]:
        """A table that pandas has read and written again has an index from each time."""
        first_path = self._layout.paths[0].number
        chosen = [at for at in chosen if not is_pandas_index(columns[at].heading)]
        while chosen and chosen[0] < first_path and self._is_index(columns[chosen[0]], chosen):
            chosen = chosen[1:]
            if chosen and not is_row_number(columns[chosen[0]].heading or "none"):
                break
        counters = [
            x for x in chosen if columns[x].counts_up and _IDS.fullmatch(columns[x].heading)
        ]
        return [at for at in chosen if at not in counters] or chosen

    def _is_index(self, first: TextColumn, chosen: Sequence[int]) -> bool:
        """Whether a column that stands before the paths only numbers the rows."""
        alone, name = len(chosen) == 1, self._names[chosen[0]]
        if self._layout.header is not None and is_row_number(first.heading):
            if first.counts_up or not first.heading:
                return first.counts_up or not (alone and first.is_text)
            if not _IDS.fullmatch(first.heading):
                return False
            # A lone column of identifiers may well be the label, as in a list of faces.
            if alone and first.heading.lower() != "id":
                self._doubt(name, "could be labels or row numbers", alone)
            return not alone
        if not first.counts_up:
            return False
        if self._layout.header is None:
            doubt = (
                f"the first column of {self._title} could be labels or row numbers; "
                "add a header line that calls it 'label' or 'id'"
            )
            if alone and self._layout.has_title:
                self.warnings.append(f"{doubt}. Until then it is left out")
            elif alone:
                self.error = doubt
            return True
        self._doubt(name, "counts up as row numbers do", alone)
        return not alone

    def _doubt(self, name: str, reason: str, alone: bool) -> None:
        self.warnings.append(
            f"the column {name!r} of {self._title} {reason}, and is "
            f"{'the' if alone else 'no part of the'} label. To settle which column is the label, "
            + _CHOOSE.format(name)
        )

    def _decide(self, as_text: bool) -> None:
        columns = list(self._chosen.values())
        names = [self._names[at] for at in self._chosen]
        if len(columns) > 1 and not all(
            x.holds_numbers if as_text else not x.is_text for x in columns
        ):
            self.by_name = self._layout.header is not None
            if not self.by_name:
                self.error = (
                    f"{self._title} has {len(columns)} columns that could be the label; add a "
                    "header line that calls one 'label', and quote any label that holds the "
                    "separator, or " + _CHOOSE.format(names[0])
                )
        elif as_text or any(column.is_text for column in columns):
            self.form = "text"
            size = sum(x.text_bytes for x in columns) + max(len(columns) - 1, 0) * self._rows
            self._dtype = _narrowest(0, size)
        elif not columns:
            self.form = [] if len(self._layout.paths) == 1 else None
        elif flaw := next(filter(None, (column.flaw() for column in columns)), ""):
            self.error = label_error(flaw)
        else:
            width = sum(column.width for column in columns)
            self.form = [width] if width > 1 else []
            least, most = min(x.least for x in columns), max(x.most for x in columns)
            is_whole = all(column.is_whole for column in columns)
            self._dtype = _narrowest(int(least), int(most)) if is_whole else np.dtype(np.float32)
            self.warnings += [x.dropped_zeros() for x in columns if x.dropped_zeros()][:1]
            surrounds = min(self._chosen) < self._layout.paths[0].number < max(self._chosen)
            # Several columns of -1, 0 and 1 are the usual form of several labels.
            if len(columns) > 1 and (surrounds or (self._layout.header and max(most, -least) > 1)):
                self.warnings.append(
                    f"the label of {self._title} is a row of the columns "
                    f"{', '.join(names[:8])}{', ...' * (len(names) > 8)}. If only one of them "
                    "is meant, " + _CHOOSE.format(names[-1])
                )

    @property
    def sole_column(self) -> int | None:
        """The column that the label repeats, if there is one."""
        return (
            next(iter(self._chosen)) if len(self._chosen) == 1 and self.form is not None else None
        )

    def chunk(self, cells: Sequence[Any], text_before: int | None) -> dict[str, Array]:
        """Convert some rows. `text_before` counts the earlier rows' text, if there were any."""
        rows = len(cells[0])
        if self.form is None:
            return {}
        if self.form != "text":
            parts = [column.numbers(cells[at]) for at, column in self._chosen.items()]
            return {"labels": np.hstack(parts or [np.zeros(rows)]).ravel().astype(self._dtype)}
        chosen = [cells[at] for at in self._chosen] or [pa.repeat("", rows)]
        text, bounds = text_cells(
            pc.utf8_trim_whitespace(pc.binary_join_element_wise(*chosen, "\t"))
        )
        ends = bounds - bounds[0] + (text_before or 0)
        return {
            "label_text": text[bounds[0] : bounds[-1]],
            "label_bounds": ends[text_before is not None :].astype(self._dtype),
        }


def empty_column(name: str, title: object) -> str:
    return (
        f"the column {name!r} of {title} is empty on every line, so it gives no labels. Fill it "
        "in, remove it, or leave it out with `select`"
    )


def label_error(flaw: str) -> str:
    if "two ways" in flaw:
        return flaw
    return (
        f'{flaw}; correct it, set format = "text-list" to serve all labels as text, or `select` '
        "other columns"
    )


def _narrowest(least: int, most: int) -> np.dtype[Any]:
    return np.min_scalar_type(-max(most, -least - 1) - 1)
