"""Guesses which records come next for a loader that reads in order, whose Wants give no hints."""

import numpy as np

from dataserver.datasets.base import Dataset
from dataserver_client.common.schema import Indices

_AHEAD_BYTES = 128 << 20
_MOST_AHEAD = 1 << 16


class OrderedReadAhead:
    """The distance grows with the length of the run, so a short loop fetches little in vain."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._next = self._step = self._run = self._named = 0

    def after(self, records: Indices) -> Indices | None:
        """Return the records to announce once these have been asked for."""
        first, last = int(records[0]), int(records[-1])
        step = int(records[1]) - first if len(records) > 1 else first - self._next + self._step
        goes_on = (first, step) == (self._next, self._step) and step > 0
        self._next, self._step = last + step, step
        if not goes_on or (np.diff(records) != step).any():
            self._run = self._named = 0
            return None
        self._run += len(records)
        start = max(self._named, self._next)
        size = sum(x.source.rough_bytes(x.entries) for x in self._dataset.reads(records))
        ahead = min(2 * self._run, _AHEAD_BYTES * len(records) // max(size, 1), _MOST_AHEAD)
        stop = min(self._next + ahead * step, self._dataset.length)
        # Naming many at a time lets neighbours share a request.
        if start >= stop or start - self._next > ahead * step * 3 // 4:
            return None
        soon = np.arange(start, stop, step)
        self._named = int(soon[-1]) + step
        return soon
