"""A host Feed with real shared slots and leases, and no daemon."""

import os
import threading
import time

import numpy as np

from dataserver_client.common.shm import anonymous_file, map_shared
from dataserver_client.connection.server_pool import Cancelled
from dataserver_client.prefetch.fetcher import HostBatch, SlotLeases
from dataserver_client.sampling.base import SamplerState


def numbered(step, shape=(4, 3, 8, 8)):
    """Columns whose every byte depends on the step."""
    image = np.random.default_rng(step).integers(0, 256, shape, np.uint8)
    return {"image": image, "label": np.arange(shape[0]) + 100 * step}


def until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


class SlotFeed:
    """Step n is `make(n)`, with its "image" in a slot that is overwritten as soon as allowed."""

    def __init__(self, make=numbered, shared=True):
        self._make, self._shared = make, shared
        self._slots = SlotLeases()
        self.memories = {}
        self.asked, self.threads = [], set()
        self.endless = set()  # steps that never come
        self.closed = False

    def take(self, state, cancelled=None):
        step = state.offset
        self.asked.append(step)
        self.threads.add(threading.current_thread().name)
        if step in self.endless:
            until(cancelled)
            raise Cancelled
        columns = self._make(step)
        slot = self._lend(columns) if self._shared and "image" in columns else None
        return HostBatch(columns, 4, [], slot), SamplerState(state.epoch, step + 1)

    def _lend(self, columns):
        image = columns["image"]
        number, forked = self._slots.take()
        size = image.nbytes + 64
        if forked or len(self.memories.get(number, ())) < size:
            descriptor = anonymous_file("test-slot")
            os.ftruncate(descriptor, size)
            self.memories[number] = map_shared(descriptor, size)
            os.close(descriptor)
        lent = self._slots.lease(number, self.memories[number])
        assert lent is not None, "too many slots are held"
        columns["image"] = np.ndarray(image.shape, image.dtype, lent, 64)
        columns["image"][...] = image
        return number, self.memories[number]

    def close(self):
        self.closed = True
        self.memories.clear()
