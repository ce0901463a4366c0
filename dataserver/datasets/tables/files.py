"""What Parquet and Arrow files have in common: a schema, and groups of rows."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, BinaryIO

import pyarrow as pa

from dataserver.datasets.tables.columns import CellBytes, TableColumn, columns_of, features_of
from dataserver.sources.store import Store, StoredObject
from dataserver.sources.unit_cache import unpacked_limit
from dataserver_client.common.checks import byte_text
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DataServerError, DatasetError


class TableFile(ABC):
    """One file's metadata. It holds nothing open, and several threads may read through it."""

    schema: Any
    group_lengths: list[int]

    def __init__(self, store: Store, stored: StoredObject) -> None:
        self.store, self.stored = store, stored

    @cached_property
    def columns(self) -> dict[str, TableColumn]:
        columns = columns_of(self.schema, features_of(self.schema))
        if len(named := {column.name: column for column in columns}) < len(columns):
            raise DatasetError(f"{self.stored.name} has two columns of one name; rename one")
        return named

    @abstractmethod
    def is_packed(self) -> bool:
        """Whether its largest column is likely to need unpacking."""

    @abstractmethod
    def cells(self, file: BinaryIO, group: int, column: TableColumn) -> Iterator[CellBytes]:
        """Yield a group's cells, some rows at a time."""

    @abstractmethod
    def located(
        self, file: BinaryIO, group: int, column: TableColumn
    ) -> Iterator[tuple[CellBytes, Indices | None]]:
        """Also yield where each cell lies in the file, if all do. Text may then be left unread."""

    def check_size(self, size: int, column: TableColumn) -> None:
        if size > (limit := unpacked_limit(self.stored.size)):
            raise DatasetError(
                f"the column {column.name!r} of {self.stored.name} unpacks to more than "
                f"{byte_text(limit)} in one group of rows, which is the limit for a file of its "
                "size. If you trust it, store it in smaller groups"
            )


@contextlib.contextmanager
def reporting_damage(stored: StoredObject) -> Iterator[None]:
    """pyarrow raises an OSError with no number for damaged data."""
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, IndexError, OverflowError) as error:
        if isinstance(error, DataServerError) or getattr(error, "errno", None):
            raise
        reason = str(error).strip().partition("\n")[0][:300]
        raise DatasetError(
            f"{stored.name} is cut short or damaged ({reason}); fetch it again"
        ) from None
