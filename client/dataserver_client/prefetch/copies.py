"""Copies of columns, in memory that is used again once their last view is gone."""

import copy
from collections import defaultdict

import numpy as np

from dataserver_client.common.schema import Bytes, Column
from dataserver_client.common.shm import Views, lend
from dataserver_client.prefetch.assembly import SMALL_BYTES
from dataserver_client.prefetch.leases import MAX_HELD


class Copies:
    """Faulting in fresh pages for each batch would cost more than the copy itself."""

    def __init__(self) -> None:
        self._lent: defaultdict[str, list[tuple[Bytes, Views]]] = defaultdict(list)

    def of(self, name: str, column: Column) -> Column:
        if not isinstance(column, np.ndarray) or column.nbytes <= SMALL_BYTES:
            return copy.deepcopy(column)
        lent = self._lent[name]
        free = next((number for number, (_, views) in enumerate(lent) if views() is None), None)
        memory = None if free is None else lent.pop(free)[0]
        if memory is None or memory.size < column.nbytes:
            memory = np.empty(column.nbytes, np.uint8)
        borrowed, views = lend(memory)
        lent[:] = [*lent[1 - MAX_HELD :], (memory, views)]
        result = np.ndarray(column.shape, column.dtype, borrowed)
        result[...] = column
        return result
