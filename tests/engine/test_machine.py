"""The limits of cgroups, read from files that are laid out as the kernel's are."""

import pytest

from dataserver.engine import machine

MB = 1 << 20
V1_STAT = f"rss {50 * MB}\nshmem {200 * MB}\ntotal_rss {100 * MB}\ntotal_shmem {300 * MB}\n"
V2_STAT = f"anon {100 * MB}\nfile {900 * MB}\nshmem {300 * MB}\n"


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/job", {"job/memory.max": "max", "job/memory.high": "max"}, 4000),
        ("0::/job", {"job/memory.max": 1000 * MB, "job/memory.high": "max"}, 600),
        ("0::/job", {"job/memory.max": 2000 * MB, "job/memory.high": 1000 * MB}, 600),
        ("0::/job/task", {"job/task/memory.max": "max", "job/memory.high": 1000 * MB}, 600),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 1000 * MB}, 600),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": (1 << 63) - 4096}, 4000),
    ],
)
def test_available_memory(tmp_path, monkeypatch, own, files, expected):
    meminfo = f"MemTotal: {8000 << 10} kB\nMemAvailable: {4000 << 10} kB\n"
    stats = {"job/memory.stat": V2_STAT, "memory/job/memory.stat": V1_STAT}
    for name, content in {"own": own, "meminfo": meminfo, **stats, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_MEMINFO", tmp_path / "meminfo")
    assert machine.available_memory() == expected * MB
