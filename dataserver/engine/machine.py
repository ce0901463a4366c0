"""What this process may use of the machine. In a container, the cgroup decides."""

import contextlib
import ctypes
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_ENOUGH_DESCRIPTORS = 65_536
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for folder in _cgroups("cpu"):
        quota = _numbers(folder / "cpu.max")
        quota += _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        if len(quota) == 2:
            count = min(count or 1, math.ceil(quota[0] / quota[1]))
    return max(count or 1, 1)


def available_memory() -> int:
    available = _entry(Path("/proc/meminfo"), "MemAvailable:") * 1024
    available = available or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for folder in _cgroups("memory"):
        for limit in _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes"):
            # The page cache gives way, so only other memory counts as taken.
            names = ("anon", "shmem", "total_rss", "total_shmem")
            taken = sum(_entry(folder / "memory.stat", name) for name in names)
            available = min(available, max(limit - taken, limit // 8))
    return available


def give_way_to_trainers() -> None:
    """The threads and workers started from now on get their share, but interrupt nobody for it."""
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def keep_freed_memory() -> None:
    """By default each image or large message gets fresh pages from the kernel, and returns them."""
    with contextlib.suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def raise_descriptor_limit() -> int:
    """Take what the system allows, and say how many that is."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        if 0 <= soft < min(wanted, _ENOUGH_DESCRIPTORS):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, _ENOUGH_DESCRIPTORS), hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft if soft > 0 else _ENOUGH_DESCRIPTORS


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version of the hierarchy."""
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / level for level in (own, *own.parents))


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in _text(file).split() if word.isdecimal()]


def _entry(file: Path, name: str) -> int:
    rows = (line.split() for line in _text(file).splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), 0)
