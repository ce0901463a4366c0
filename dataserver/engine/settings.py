"""How much of the machine the engine may use, and what it refuses."""

from dataclasses import dataclass, field

from dataserver.engine import machine


@dataclass
class Settings:
    workers: int = field(default_factory=machine.cores)
    memory: int = field(default_factory=lambda: machine.available_memory() // 2)
    pixel_cache: int | None = None  # None caches whole datasets that fit in half of `memory`.
    python_paths: tuple[str, ...] = ()  # Workers find a config's Python here.

    max_clients: int = 1024
    max_batch_bytes: int = 16 << 30
    max_record_bytes: int = 1 << 30
    task_timeout: float = 120.0  # A worker may spend this many seconds on one record.
    read_timeout: float = 300.0  # Storage may take this many seconds to answer.
