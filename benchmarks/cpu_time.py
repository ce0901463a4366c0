"""The CPU time of a trial's whole family of processes: trainer, daemon and workers."""

import contextlib
import ctypes
import itertools
import os
import time
from pathlib import Path

from benchmarks.timing import GROUP, WARM_UP, touch

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans():
    """Call before starting anything, so that a daemon that detaches stays a descendant."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "this process cannot adopt its orphaned descendants")


def family_cpu_s():
    """User and system time of this process and all its descendants, ended ones included."""
    children, ticks = {}, {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # the process has just ended
            fields = stat.read_text().rpartition(")")[2].split()
            process = int(stat.parent.name)
            children.setdefault(int(fields[1]), []).append(process)
            ticks[process] = sum(map(int, fields[11:15]))
    family = [os.getpid()]
    for process in family:
        family += children.get(process, [])
    return sum(ticks[process] for process in family) / os.sysconf("SC_CLK_TCK")


def _touch_views(batch):
    views = batch[0] if isinstance(batch[0], list | tuple) else [batch[0]]
    return max(touch([view]) for view in views)


def cpu_rate(batches, seconds):
    """Records for each second of CPU time, and of real time.

    As in `timing.rate`, the first batches are not counted. The trainer never pauses, so as little
    has been made ahead when the clock starts as when it stops.
    """
    batches = iter(batches)
    for batch in itertools.islice(batches, WARM_UP):
        _touch_views(batch)
    records, cpu_s, began = 0, family_cpu_s(), time.perf_counter()
    for count, batch in enumerate(batches, 1):
        records += _touch_views(batch)
        if count % GROUP == 0 and time.perf_counter() - began > seconds:
            break
    elapsed_s = time.perf_counter() - began
    return {"cpu": records / (family_cpu_s() - cpu_s), "rate": records / elapsed_s}
