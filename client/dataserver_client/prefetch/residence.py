"""resident=True: gathers a stripe's batches into one array a field, which then stays."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from dataserver_client.common.schema import Array, Columns
from dataserver_client.errors import UsageError
from dataserver_client.prefetch.fetcher import HostBatch


class Home(Protocol):
    """The memory in which a stripe stays."""

    def store(self, batch: HostBatch, rows: range) -> Columns:
        """Copy the batch to these rows of the stripe, and return views of them."""


class HostHome:
    def __init__(self, length: int) -> None:
        self._length = length
        self._arrays: dict[str, Array] = {}

    def store(self, batch: HostBatch, rows: range) -> Columns:
        columns = dict(batch.columns)
        for name, column in batch.columns.items():
            if isinstance(column, np.ndarray):
                if name not in self._arrays:
                    self._arrays[name] = np.empty((self._length, *column.shape[1:]), column.dtype)
                columns[name] = view = self._arrays[name][rows.start : rows.stop]
                view[...] = column
        return columns


def move_in(batches: Iterable[tuple[range, HostBatch]], home: Home) -> dict[range, HostBatch]:
    """The batches as views of `home`. One that has a bad record keeps only the news of that."""
    resident: dict[range, HostBatch] = {}
    forms: dict[str, Any] = {}
    for rows, batch in batches:
        columns = {} if batch.bad else batch.columns
        for name, column in columns.items():
            form = (column.dtype, column.shape[1:]) if isinstance(column, np.ndarray) else None
            ragged = form is None and any(isinstance(cell, np.ndarray) for cell in column)
            if ragged or forms.setdefault(name, form) != form:
                raise UsageError(
                    f"resident=True keeps each field as one array, but the records of {name!r} "
                    "differ in shape or dtype. Leave it out of `fields`, or leave out resident"
                )
        columns = home.store(batch, rows) if columns else {}
        resident[rows] = HostBatch(columns, batch.rows, batch.bad)
    return resident
