"""The orders in which an epoch can visit its records."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from dataserver_client.hashing import ORDER, SORTED_UP_TO, permuted
from dataserver_client.schema import Indices


class Order(Protocol):
    length: int

    def items(self, epoch: int, offsets: Indices) -> Indices:
        """What comes at these offsets of an epoch. They are ascending."""

    def soon(self, epoch: int, start: int, stop: int) -> Indices | None:
        """Items worth reading ahead while the offsets from `start` to `stop` are served."""


class Sequential:
    def __init__(self, length: int) -> None:
        self.length = length

    def items(self, epoch: int, offsets: Indices) -> Indices:
        return offsets

    def soon(self, epoch: int, start: int, stop: int) -> Indices | None:
        return None


class Shuffled(Sequential):
    def __init__(self, length: int, *keys: int) -> None:
        super().__init__(length)
        self._keys = keys
        self._stretch = (-1, 0, np.empty(0, np.int64))

    def items(self, epoch: int, offsets: Indices) -> Indices:
        first, last = int(offsets[0]), int(offsets[-1])
        if last - first > SORTED_UP_TO // 8 and self.length > SORTED_UP_TO:
            return permuted(offsets, self.length, *self._keys, ORDER, epoch)
        # Shuffling a stretch at a time costs a step next to nothing.
        known_epoch, start, items = self._stretch
        if known_epoch != epoch or first < start or last >= start + len(items):
            start = first if self.length > SORTED_UP_TO else 0
            stretch = np.arange(start, min(start + SORTED_UP_TO, self.length))
            items = permuted(stretch, self.length, *self._keys, ORDER, epoch)
            self._stretch = (epoch, start, items)
        return items[offsets - start]


class Blocks:
    """Shuffles runs of neighbours, then the items within each window of runs.

    A disk seeks once a run, while a batch draws on all the runs of a window.
    """

    WINDOW_RUNS = 128
    _RUN_BYTES = 8 << 20  # streaming this takes a hard disk six times as long as a seek

    def __init__(self, length: int, item_bytes: int, *keys: int) -> None:
        self.length = length
        self._keys = keys
        run = min(self._RUN_BYTES // max(item_bytes, 1), length // (2 * self.WINDOW_RUNS))
        self._run = max(1, min(run, 4096))
        self._runs = length // self._run  # the few items left over join the last window
        # Windows of equal size, so that the last is as well mixed as the first.
        self._windows = max(1, self._runs // self.WINDOW_RUNS)
        self._window: tuple[tuple[int, int], Indices] = ((-1, -1), np.empty(0, np.int64))

    def items(self, epoch: int, offsets: Indices) -> Indices:
        items = np.empty_like(offsets)
        for window in range(self._holding(int(offsets[0])), self._holding(int(offsets[-1])) + 1):
            start, stop = self._start(window), self._start(window + 1)
            if self._window[0] != (epoch, window):
                places = permuted(np.arange(stop - start), stop - start, *self._keys, epoch, window)
                self._window = ((epoch, window), self._in_runs(epoch, start, stop)[places])
            inside = (offsets >= start) & (offsets < stop)
            items[inside] = self._window[1][offsets[inside] - start]
        return items

    def soon(self, epoch: int, start: int, stop: int) -> Indices | None:
        """Whole runs, a window ahead: each is asked for once, at the pace that they are used."""
        lead = self._start(1) + 2 * self._run
        first, last = (-(-(offset + lead) // self._run) * self._run for offset in (start, stop))
        if start == 0:
            first = 0
        parts = [
            self._in_runs(epoch + turn, max(first - shift, 0), min(last - shift, self.length))
            for turn, shift in enumerate((0, self.length))
        ]
        return np.concatenate(parts) if last > first else None

    def _start(self, window: int) -> int:
        if window >= self._windows:
            return self.length
        return window * self._runs // self._windows * self._run

    def _holding(self, offset: int) -> int:
        return min(((offset // self._run + 1) * self._windows - 1) // self._runs, self._windows - 1)

    def _in_runs(self, epoch: int, start: int, stop: int) -> Indices:
        """The items from `start` to `stop` when only the runs are shuffled."""
        runs, within = np.divmod(np.arange(start, stop), self._run)
        whole = runs < self._runs
        if whole.any():
            first = int(runs[0])
            numbers = np.arange(first, int(runs[whole][-1]) + 1)
            moved = permuted(numbers, self._runs, *self._keys, ORDER, epoch)
            runs[whole] = moved[runs[whole] - first]
        items: Indices = runs * self._run + within
        return items


class Stirred(Sequential):
    """Shuffles within short stretches: enough that no pattern lines up with the ranks."""

    _STRETCH = 512

    def __init__(self, length: int, *keys: int) -> None:
        super().__init__(length)
        self._keys = keys

    def items(self, epoch: int, offsets: Indices) -> Indices:
        items = np.empty_like(offsets)
        stretches, within = np.divmod(offsets, self._STRETCH)
        for stretch in range(int(stretches[0]), int(stretches[-1]) + 1):
            start, inside = stretch * self._STRETCH, stretches == stretch
            size = min(self._STRETCH, self.length - start)
            items[inside] = start + permuted(within[inside], size, *self._keys, epoch, stretch)
        return items


class Weighted(Sequential):
    """Draws from parts that lie end to end, each at its own rate and in its own order.

    A part goes through all of its items before it repeats any, across epochs too.
    """

    def __init__(self, parts: Sequence[Order], weights: Sequence[float], turns: Order) -> None:
        super().__init__(turns.length)
        self._parts = parts
        self._turns = turns
        self._firsts = np.cumsum([0, *(part.length for part in parts)])
        shares = np.cumsum([0.0, *weights])
        self._bounds = np.rint(shares / shares[-1] * self.length).astype(np.int64)

    def items(self, epoch: int, offsets: Indices) -> Indices:
        # Deal the turns out like a ruler: each part takes its share of what the later ones leave,
        # evenly spread, and so knows how many it has had before.
        turns = self._turns.items(epoch, offsets)
        items = np.empty_like(offsets)
        rows = np.arange(len(offsets))
        for number in reversed(range(len(self._parts))):
            total = int(self._bounds[number + 1])
            share = total - int(self._bounds[number])
            if not len(rows) or not share:
                continue
            before = turns * share // total
            mine = (turns + 1) * share // total > before
            drawn = items_at(self._parts[number], epoch * share + before[mine])
            items[rows[mine]] = self._firsts[number] + drawn
            rows, turns = rows[~mine], (turns - before)[~mine]
        return items


def items_at(order: Order, positions: Indices) -> Indices:
    """The items at any positions, in any epochs."""
    items = np.empty_like(positions)
    by_position = np.argsort(positions, kind="stable")
    epochs, offsets = np.divmod(positions[by_position], order.length)
    for epoch in np.unique(epochs):
        inside = epochs == epoch
        items[by_position[inside]] = order.items(int(epoch), offsets[inside])
    return items
