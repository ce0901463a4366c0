"""A shuffle for disks that seek slowly."""

import numpy as np

from dataserver_client.hashing import hashed, permuted
from dataserver_client.schema import Indices

WINDOW_RUNS = 128
_RUN_BYTES = 8 << 20  # streaming this takes a hard disk six times as long as a seek
_RUN_ITEMS = 4096
_WINDOW_ORDER, _RUN_CHOICE, _WITHIN_WINDOW = range(3)


class Blocks:
    """An epoch is a series of windows, each a shuffle of WINDOW_RUNS runs of neighbours.

    A disk seeks once a run, while a batch draws on all the runs of a window. The data is cut into
    WINDOW_RUNS equal zones and a window takes one run from each, so sorted data comes in its true
    proportions. The few items behind the last zone make one short run more for each window.
    """

    def __init__(self, length: int, item_bytes: int, *keys: int) -> None:
        self.length = length
        self._keys = keys
        wanted = min(_RUN_BYTES // max(item_bytes, 1), _RUN_ITEMS, length // (2 * WINDOW_RUNS))
        self._windows = max(1, length // (WINDOW_RUNS * max(wanted, 1)))
        self._run = length // (WINDOW_RUNS * self._windows)
        self._latest: tuple[tuple[int, int], Indices] = ((-1, -1), np.empty(0, np.int64))

    def items(self, epoch: int, offsets: Indices) -> Indices:
        parts = []
        while len(offsets):
            window = self._holding(int(offsets[0]))
            count = offsets.searchsorted(self._start(window + 1))
            parts.append(self._shuffled(epoch, window)[offsets[:count] - self._start(window)])
            offsets = offsets[count:]
        return np.concatenate(parts)

    def soon(self, epoch: int, start: int, stop: int, cold: bool = False) -> Indices | None:
        """Whole runs, a window ahead: each is asked for once, at the pace that they are used."""
        base = epoch * self.length
        position, end = self._ahead(base + start), self._ahead(base + stop)
        if cold:
            position = base + self._start(self._holding(start))
        parts = []
        while position < end:
            epoch, offset = divmod(position, self.length)
            window = self._holding(offset)
            count = min(end - position, self._start(window + 1) - offset)
            parts.append(self._swept(epoch, window, offset - self._start(window), count))
            position += count
        return np.concatenate(parts) if parts else None

    def _ahead(self, position: int) -> int:
        """Where the run ends that is a window ahead of `position`."""
        epoch, offset = divmod(position - (-self.length // self._windows), self.length)
        window = self._holding(offset)
        within = offset - self._start(window)
        if within >= WINDOW_RUNS * self._run:
            return epoch * self.length + self._start(window + 1)
        return epoch * self.length + offset + self._run - within % self._run

    def _start(self, window: int) -> int:
        return window * self.length // self._windows

    def _holding(self, offset: int) -> int:
        return ((offset + 1) * self._windows - 1) // self.length

    def _shuffled(self, epoch: int, window: int) -> Indices:
        known, items = self._latest
        if known != (epoch, window):
            size = self._start(window + 1) - self._start(window)
            places = permuted(np.arange(size), size, *self._keys, _WITHIN_WINDOW, epoch, window)
            items = self._swept(epoch, window, 0, size)[places]
            self._latest = ((epoch, window), items)
        return items

    def _swept(self, epoch: int, window: int, first: int, count: int) -> Indices:
        """Some of a window's items, in the order in which they lie on the disk."""
        windows, run = self._windows, self._run
        zones, in_zones = np.arange(WINDOW_RUNS), WINDOW_RUNS * run
        turn = permuted(np.array([window]), windows, *self._keys, _WINDOW_ORDER, epoch)
        shifts = (hashed(zones, *self._keys, _RUN_CHOICE, epoch) % windows).astype(np.int64)
        starts = (zones * windows + (turn + shifts) % windows) * run
        zone, within = np.divmod(np.arange(first, min(first + count, in_zones)), max(run, 1))
        short_run = (windows - window - 1) * in_zones + self._start(window)
        behind = np.arange(max(first, in_zones), first + count) + short_run
        return np.concatenate([starts[zone] + within, behind])
