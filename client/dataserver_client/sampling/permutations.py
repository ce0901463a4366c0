"""The orders in which an epoch can visit its records."""

from itertools import pairwise
from typing import Protocol

import numpy as np

from dataserver_client.common.hashing import SORTED_UP_TO, permuted
from dataserver_client.common.schema import Indices


class Permutation(Protocol):
    length: int

    def items(self, epoch: int, offsets: Indices) -> Indices:
        """The items at these offsets of an epoch. There is at least one, and they ascend."""

    def soon(self, epoch: int, start: int, stop: int, cold: bool = False) -> Indices | None:
        """Items worth reading ahead while the offsets from `start` to `stop` are served.

        `cold` adds the items that the offsets before `start` would have named.
        """


class Sequential:
    def __init__(self, length: int) -> None:
        self.length = length

    def items(self, epoch: int, offsets: Indices) -> Indices:
        return offsets

    def soon(self, epoch: int, start: int, stop: int, cold: bool = False) -> Indices | None:
        return None


class Shuffled(Sequential):
    """A different permutation for each epoch, which follows from `keys` alone."""

    def __init__(self, length: int, *keys: int) -> None:
        super().__init__(length)
        self._keys = keys
        self._stretch = (-1, 0, np.empty(0, np.int64))

    def items(self, epoch: int, offsets: Indices) -> Indices:
        first, last = int(offsets[0]), int(offsets[-1])
        if last - first > SORTED_UP_TO // 8 and self.length > SORTED_UP_TO:
            return permuted(offsets, self.length, *self._keys, epoch)
        # Shuffling a long range of offsets at once makes each step nearly free.
        known_epoch, start, items = self._stretch
        if known_epoch != epoch or first < start or last >= start + len(items):
            start = first if self.length > SORTED_UP_TO else 0
            stretch = np.arange(start, min(start + SORTED_UP_TO, self.length))
            items = permuted(stretch, self.length, *self._keys, epoch)
            self._stretch = (epoch, start, items)
        return items[offsets - start]


def items_at(order: Permutation, positions: Indices) -> Indices:
    """The items at any positions, in any epochs."""
    epoch = int(positions[0]) // order.length
    if positions[-1] < (epoch + 1) * order.length and (positions[1:] >= positions[:-1]).all():
        return order.items(epoch, positions - epoch * order.length)
    items = np.empty_like(positions)
    by_position = np.argsort(positions, kind="stable")
    epochs, offsets = np.divmod(positions[by_position], order.length)
    bounds = [0, *(np.flatnonzero(np.diff(epochs)) + 1).tolist(), len(epochs)]
    for start, stop in pairwise(bounds):
        items[by_position[start:stop]] = order.items(int(epochs[start]), offsets[start:stop])
    return items
