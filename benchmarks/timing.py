"""The one stopwatch for all contenders. Caffe's Python 3.7 runs it too."""

import itertools
import time

import numpy as np

WORKERS = 2
BATCH = 64
WARM_UP = 12  # batches; more than any contender prefetches
GROUP = 4  # workers deliver in bursts, so a measurement ends on a whole number of them
_PAGE = 4096


def touch(batch):
    """Read from every page of the first field, as a trainer would, and count the records."""
    images = np.asarray(batch[0])
    if not images.flags.c_contiguous:
        raise ValueError("a contender must deliver contiguous batches")
    images.reshape(-1).view(np.uint8)[::_PAGE].max()
    return len(images)


def endless(loader):
    while True:
        yield from loader


def rate(batches, seconds=float("inf")):
    """Records a second, until the time or the batches run out.

    The first batches are taken flat out and not counted. That leaves out start-up, and empties
    the queue of whatever was prefetched before the clock starts.
    """
    batches = iter(batches)
    for batch in itertools.islice(batches, WARM_UP):
        touch(batch)
    records, began = 0, time.perf_counter()
    for count, batch in enumerate(batches, 1):
        records += touch(batch)
        if count % GROUP == 0 and time.perf_counter() - began > seconds:
            break
    return records / (time.perf_counter() - began)


def waits(batches, step, seconds):
    """The time of each `next` after the first step, and their share of the trainer's time."""
    batches, waited = iter(batches), []
    batch = next(batches)
    step()
    began = time.perf_counter()
    while time.perf_counter() - began < seconds:
        asked = time.perf_counter()
        batch = next(batches)
        waited.append(time.perf_counter() - asked)
        touch(batch)
        step()
    return waited, 100 * sum(waited) / (time.perf_counter() - began)
