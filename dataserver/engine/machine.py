"""What this process may use of the machine. In a container, the cgroup decides."""

import contextlib
import ctypes
import math
import os
import resource
from collections.abc import Iterable, Iterator, Set
from pathlib import Path
from typing import NamedTuple

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_MEMINFO = Path("/proc/meminfo")
_ENOUGH_DESCRIPTORS = 65_536
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


class MemoryLimit(NamedTuple):
    name: str  # It is the same in every process that it applies to.
    size: int
    free: int


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for folder in _cgroups("cpu"):
        quota = _numbers(folder / "cpu.max")
        quota += _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        if len(quota) == 2:
            count = min(count or 1, math.ceil(quota[0] / quota[1]))
    return max(count or 1, 1)


def add_cores(processes: Iterable[int], more: Set[int]) -> None:
    """Let every thread of these processes run on more cores. The kernel keeps to the cpuset."""
    for process in processes:
        with contextlib.suppress(OSError):
            for thread in map(int, os.listdir(f"/proc/{process}/task")):
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(thread, os.sched_getaffinity(thread) | more)


def memory_limits() -> list[MemoryLimit]:
    """Return the host's memory, and then the limit of each cgroup that holds this process."""
    host = _entries(_MEMINFO)
    size = host.get("MemTotal:", 0) * 1024
    size = size or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [MemoryLimit("host", size, host.get("MemAvailable:", size // 2048) * 1024)]
    for folder in _cgroups("memory"):
        # Beyond memory.high nothing is killed, but the kernel slows every process down.
        names = "memory.max", "memory.high", "memory.limit_in_bytes"
        limit = min((n for name in names for n in _numbers(folder / name)), default=size)
        if limit < size:
            with contextlib.suppress(OSError):  # A cgroup's path differs between containers.
                name = f"cgroup {folder.stat().st_ino}"
                limits.append(MemoryLimit(name, limit, limit - _taken(folder)))
    return limits


def available_memory() -> int:
    host, *cgroups = memory_limits()
    return min([host.free, *(max(limit.free, limit.size // 8) for limit in cgroups)])


def address_space_left() -> int | None:
    """Return what `ulimit -v` still lets this process map, or None without such a limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return None
    mapped = sum(_numbers(Path("/proc/self/statm"))[:1]) * resource.getpagesize()
    return max(limit - mapped, 0)


def give_way_to_trainers() -> None:
    """Let later threads and workers have their share of the CPU, but never preempt a trainer."""
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def keep_freed_memory() -> None:
    """Make malloc keep freed memory, or each image and large message would get new pages."""
    with contextlib.suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        if address_space_left() is not None:  # Each thread's own arena would map 64 MiB.
            libc.mallopt(_M_ARENA_MAX, 1)


def raise_descriptor_limit() -> int:
    """Raise the limit on open files as far as the system allows, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        if 0 <= soft < min(wanted, _ENOUGH_DESCRIPTORS):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, _ENOUGH_DESCRIPTORS), hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft if soft > 0 else _ENOUGH_DESCRIPTORS


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and those above it, in either version of the hierarchy."""
    for line in _text(_OWN_CGROUPS).splitlines():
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


def _entries(file: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(file).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _taken(cgroup: Path) -> int:
    """The kernel can reclaim the page cache, so only other memory counts."""
    entries = _entries(cgroup / "memory.stat")
    # Version 1 gives each figure twice: for the cgroup alone, and as a total with those below it.
    names = ("total_rss", "total_shmem") if "total_rss" in entries else ("anon", "shmem")
    return sum(entries.get(name, 0) for name in names)
