"""What the daemon asks of a worker, and what comes back.

Memories and programs are named by number; each is sent to a worker once, as a descriptor.
Index arrays travel as their bytes, which pickle many times faster.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from dataserver_client.common.schema import Indices

# For each column whose rows are all alike: its dtype and the shape of a row.
RowSpecs: TypeAlias = dict[str, tuple[str, tuple[int, ...]]]

_LIBRARIES = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "OPENCV_FOR", "RAYON", "BLOSC")
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in _LIBRARIES}


def indices(content: bytes) -> Indices:
    return np.frombuffer(content, np.int64)


class AttachBuffers(NamedTuple):
    """Comes with one descriptor for each memory, then one for the program if there is one."""

    memories: list[tuple[int, int, bool]]  # number, size, sparse
    program: int | None
    forget: list[int]


class CacheAccess(NamedTuple):
    memory: int
    places: bytes  # where each of the task's records is kept, or 0
    free: tuple[int, int]  # what the task may fill


class TaskRequest(NamedTuple):
    """Some rows of one batch."""

    program: int
    records: bytes
    positions: bytes
    epoch: int
    inputs: list[tuple[int, bytes, bytes]]  # for each read: memory, starts, sizes
    slot: int  # 0: only find out the forms
    slot_rows: int
    blocks: dict[str, tuple[str, tuple[int, ...], int]]  # dtype, row shape and offset
    rows: int | bytes  # the first of a run, or each one
    pixels: CacheAccess | None
    marks: CacheAccess | None
    measure: bool  # report what caching these records would take


class CacheWrites(NamedTuple):
    records: list[int]
    places: list[int]
    filled: int
    lacking: int  # bytes that found no room


class TaskResult(NamedTuple):
    decode_s: float
    transform_s: float
    forms: RowSpecs | None  # None if they are those of the blocks
    loose: list[tuple[int, bytes]]
    bad: dict[int, str]
    pixels: CacheWrites | None
    marks: CacheWrites | None
    cacheable_bytes: int


class Call(NamedTuple):
    """A function to run, pickled. The answer is a Returned."""

    function: int  # sent like a program


class Returned(NamedTuple):
    value: object


class TaskError(NamedTuple):
    kind: str
    message: str


class Restore(NamedTuple):
    """Comes first, with the descriptor of the snapshot that this worker belongs to."""


class Fork(NamedTuple):
    """For a template. It comes with the descriptor of the new worker's channel."""

    library_path: tuple[str, ...]
    preload: tuple[str, ...]


class WorkerReady(NamedTuple):
    """Comes with the descriptor of a byte that is 1 while the worker is working on records."""

    pid: int


class WorkerBroken(NamedTuple):
    """A worker's last message, if it cannot go on."""

    cause: str
