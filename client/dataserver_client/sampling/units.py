"""A shuffle for records in shards, which are best read a few long pieces at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dataserver_client.common.hashing import hashed
from dataserver_client.common.schema import Indices
from dataserver_client.sampling.permutations import Shuffled

_RUN_BYTES, _RUN_ITEMS = 4 << 20, 4096
_WINDOW_BYTES = 1 << 30
_LEAST_UNITS, _MOST_UNITS = 4, 64  # in a window
_LEAST_WINDOWS = 4
_MOST_NAMED = 1 << 18
_UNIT_CHOICE, _WITHIN_WINDOW = range(2)


class _Epoch(NamedTuple):
    firsts: Indices  # each unit's first item, in the order of the windows
    starts: Indices  # where each unit starts in the epoch, before its window is shuffled
    windows: Indices  # where each window starts in the epoch, and then the length


class UnitShuffle:
    """An epoch is a series of windows, each a shuffle of the records of a few whole units.

    A span that need not be unpacked whole is cut into runs, which count as units. The units are
    divided into equal zones and a window takes one from each, so sorted data comes well mixed.
    """

    def __init__(
        self,
        records: Indices | range,
        spans: Sequence[tuple[int, bool]],
        item_bytes: int,
        *keys: int,
    ) -> None:
        self.length = len(records)
        self._keys = keys
        self._sorted: Indices | None = None  # the items in their stored order, if that differs
        ends = np.cumsum([length for length, _ in spans])
        if isinstance(records, range) and records.step == 1:
            ends = np.clip(ends - records.start, 0, self.length)
        else:
            self._sorted = np.argsort(records, kind="stable")
            ends = np.searchsorted(np.asarray(records)[self._sorted], ends)
        lengths = np.diff(ends, prepend=0)
        run = min(_RUN_BYTES // max(item_bytes, 1), _RUN_ITEMS)
        run = max(min(run, self.length // (_LEAST_WINDOWS * _MOST_UNITS)), 1)
        counts = np.where([whole for _, whole in spans], lengths > 0, -(-lengths // run))
        span = np.repeat(np.arange(len(counts)), counts)
        within = np.arange(len(span)) - (np.cumsum(counts) - counts)[span]
        firsts = (ends - lengths)[span] + within * lengths[span] // counts[span]
        self._bounds = np.append(firsts, self.length)
        fitting = _WINDOW_BYTES * len(span) // max(item_bytes * self.length, 1)
        units = max(min(fitting, _MOST_UNITS, len(span) // _LEAST_WINDOWS), _LEAST_UNITS)
        self._window_count = -(-len(span) // units)
        self._plans: dict[int, _Epoch] = {}
        self._latest = ((-1, -1), Shuffled(0))

    def items(self, epoch: int, offsets: Indices) -> Indices:
        windows, parts = self._epoch(epoch).windows, []
        while len(offsets):
            window = int(windows.searchsorted(offsets[0], "right")) - 1
            start, stop = windows[window : window + 2].tolist()
            if self._latest[0] != (epoch, window):
                order = Shuffled(stop - start, *self._keys, _WITHIN_WINDOW, epoch)
                self._latest = ((epoch, window), order)
            count = offsets.searchsorted(stop)
            parts.append(self._latest[1].items(window, offsets[:count] - start) + start)
            offsets = offsets[count:]
        return self._at(epoch, np.concatenate(parts))

    def soon(self, epoch: int, start: int, stop: int, cold: bool = False) -> Indices | None:
        """Name each unit of the next window once, in the course of this window."""
        base = epoch * self.length
        position, end = self._ahead(base + start), self._ahead(base + stop)
        if cold:
            windows = self._epoch(epoch).windows
            position = base + int(windows[windows.searchsorted(start, "right") - 1])
        step, parts = -(-(end - position) // _MOST_NAMED), []
        while position < end:
            epoch, offset = divmod(position, self.length)
            count = min(end - position, self.length - offset)
            parts.append(self._at(epoch, np.arange(offset, offset + count, step)))
            position += count
        return np.concatenate(parts) if parts else None

    def _ahead(self, position: int) -> int:
        """Return how far `soon` has named units by `position`. It names them well before use."""
        epoch, offset = divmod(position, self.length)
        windows = self._epoch(epoch).windows
        window = int(windows.searchsorted(offset, "right")) - 1
        start, stop = windows[window : window + 2].tolist()
        later, window = divmod(window + 1, self._window_count)
        plan = self._epoch(epoch + later)
        first, last = plan.windows[window : window + 2].tolist()
        due = min(first + (offset - start) * (last - first) * 5 // (4 * (stop - start)), last)
        return (epoch + later) * self.length + int(plan.starts[plan.starts.searchsorted(due)])

    def _at(self, epoch: int, places: Indices) -> Indices:
        plan = self._epoch(epoch)
        units = plan.starts.searchsorted(places, "right") - 1
        items = plan.firsts[units] + places - plan.starts[units]
        return items if self._sorted is None else self._sorted[items]

    def _epoch(self, epoch: int) -> _Epoch:
        if (plan := self._plans.get(epoch)) is None:
            plan = self._plan(epoch)
            self._plans = {n: x for n, x in self._plans.items() if abs(n - epoch) == 1} | {
                epoch: plan
            }
        return plan

    def _plan(self, epoch: int) -> _Epoch:
        count, width = len(self._bounds) - 1, self._window_count
        zones = np.arange(-(-count // width) * width).reshape(-1, width)
        draws = hashed(zones, *self._keys, _UNIT_CHOICE, epoch)
        by_window = np.take_along_axis(zones, draws.argsort(axis=1, kind="stable"), axis=1).T
        present = by_window < count
        units = by_window[present]
        starts = np.append(0, np.cumsum(np.diff(self._bounds)[units]))
        return _Epoch(self._bounds[units], starts, starts[np.append(0, present.sum(1).cumsum())])
