"""A shuffle for disks that seek slowly."""

import functools

import numpy as np

from dataserver_client.common.hashing import hashed, permuted
from dataserver_client.common.schema import Indices
from dataserver_client.sampling.permutations import Shuffled

WINDOW_RUNS = 128
_RUN_BYTES = 8 << 20  # streaming this takes a hard disk six times as long as a seek
_RUN_ITEMS = 4096
_WINDOW_ORDER, _RUN_CHOICE, _WITHIN_WINDOW = range(3)


class BlockShuffle:
    """An epoch is a series of windows, each a shuffle of WINDOW_RUNS runs of neighbours.

    A disk seeks once per run, while a batch draws on all the runs of a window. The data is cut into
    WINDOW_RUNS equal zones and a window takes one run from each, so sorted data comes in its true
    proportions. The few items after the last zone make one more short run for each window.
    """

    def __init__(self, length: int, item_bytes: int, *keys: int) -> None:
        self.length = length
        self._keys = keys
        wanted = min(_RUN_BYTES // max(item_bytes, 1), _RUN_ITEMS, length // (2 * WINDOW_RUNS))
        self._windows = max(1, length // (WINDOW_RUNS * max(wanted, 1)))
        self._run = length // (WINDOW_RUNS * self._windows)
        self._latest = ((-1, -1), Shuffled(0))

    def items(self, epoch: int, offsets: Indices) -> Indices:
        parts = []
        while len(offsets):
            window = self._window_of(int(offsets[0]))
            count = offsets.searchsorted(self._start(window + 1))
            within = offsets[:count] - self._start(window)
            parts.append(
                self._at(epoch, window, self._window_order(epoch, window).items(window, within))
            )
            offsets = offsets[count:]
        return np.concatenate(parts)

    def soon(self, epoch: int, start: int, stop: int, cold: bool = False) -> Indices | None:
        """Name whole runs one window ahead, each once, at the pace at which runs are used."""
        base = epoch * self.length
        position, end = self._ahead(base + start), self._ahead(base + stop)
        if cold:
            position = base + self._start(self._window_of(start))
        parts = []
        while position < end:
            epoch, offset = divmod(position, self.length)
            window = self._window_of(offset)
            count = min(end - position, self._start(window + 1) - offset)
            first = offset - self._start(window)
            parts.append(self._at(epoch, window, np.arange(first, first + count)))
            position += count
        return np.concatenate(parts) if parts else None

    def _ahead(self, position: int) -> int:
        """Return the end of the run that is one window ahead of `position`."""
        epoch, offset = divmod(position - (-self.length // self._windows), self.length)
        window = self._window_of(offset)
        within = offset - self._start(window)
        if within >= WINDOW_RUNS * self._run:
            return epoch * self.length + self._start(window + 1)
        return epoch * self.length + offset + self._run - within % self._run

    def _start(self, window: int) -> int:
        return window * self.length // self._windows

    def _window_of(self, offset: int) -> int:
        return ((offset + 1) * self._windows - 1) // self.length

    def _window_order(self, epoch: int, window: int) -> Shuffled:
        known, order = self._latest
        if known != (epoch, window):
            size = self._start(window + 1) - self._start(window)
            order = Shuffled(size, *self._keys, _WITHIN_WINDOW, epoch)
            self._latest = ((epoch, window), order)
        return order

    def _at(self, epoch: int, window: int, places: Indices) -> Indices:
        """Return the items at these places of a window, which count in the order on disk."""
        in_zones = WINDOW_RUNS * self._run
        behind = places + ((self._windows - window - 1) * in_zones + self._start(window))
        if not in_zones:
            return behind
        zones, within = np.divmod(places, self._run)
        runs = _chosen_runs(self._keys, epoch, window, self._windows).take(zones, mode="clip")
        return np.where(places < in_zones, runs * self._run + within, behind)


@functools.lru_cache(64)
def _chosen_runs(keys: tuple[int, ...], epoch: int, window: int, windows: int) -> Indices:
    """One run of each zone. A zone has as many runs as the epoch has windows."""
    zones = np.arange(WINDOW_RUNS)
    turn = permuted(np.array([window]), windows, *keys, _WINDOW_ORDER, epoch)
    shifts = (hashed(zones, *keys, _RUN_CHOICE, epoch) % windows).astype(np.int64)
    return zones * windows + (turn + shifts) % windows
