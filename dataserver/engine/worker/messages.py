"""What the daemon asks of a worker, and what comes back.

Buffers and programs are named by number, and each is sent to a worker once, as a descriptor.
Index arrays travel as their bytes, which pickle many times faster.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from dataserver_client.common.schema import Indices
from dataserver_client.protocol.messages import RAGGED, Block, Loose

# The dtype and the shape of a column's rows. In a ragged column, every axis has the length RAGGED.
RowSpec: TypeAlias = tuple[str, tuple[int, ...]]
RowSpecs: TypeAlias = dict[str, RowSpec]
# The columns that need work on the whole batch, each with a word for what that is.
ToFinish: TypeAlias = tuple[tuple[str, str], ...]

_LIBRARIES = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "OPENCV_FOR", "RAYON", "BLOSC")
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in _LIBRARIES}


def indices(content: bytes) -> Indices:
    return np.frombuffer(content, np.int64)


def is_ragged(spec: RowSpec) -> bool:
    return RAGGED in spec[1]


def as_ragged(spec: RowSpec) -> RowSpec:
    return spec[0], (RAGGED,) * len(spec[1])


class AttachBuffers(NamedTuple):
    """It comes with a descriptor for each buffer, and then one for the program if there is one."""

    buffers: list[tuple[int, int, bool]]  # Each has a number and a size, and may be sparse.
    program: int | None
    forget: list[int]


class CacheAccess(NamedTuple):
    memory: int
    places: bytes  # Each of the task's records lies at its place, or has the place 0.
    free: tuple[int, int]  # The task may fill this range.


class TaskRequest(NamedTuple):
    """Some rows of one batch."""

    program: int
    records: bytes
    positions: bytes
    epoch: int
    inputs: list[tuple[int, bytes, bytes]]  # Each read has a buffer, starts and sizes.
    slot: int  # With 0, the task only finds out the rows' specs.
    slot_rows: int
    blocks: dict[str, tuple[str, tuple[int, ...], int]]  # Each has a row spec and an offset.
    heap_limit: int  # The slot's heap ends here. With 0, there is none.
    rows: int | bytes  # This is the first row of a run, or else every row.
    pixels: CacheAccess | None
    marks: CacheAccess | None
    measure: bool  # The result is to say what caching these records would take.
    on_host: bytes = b""  # The files of these records must not be left to a device.


class CacheWrites(NamedTuple):
    records: list[int]
    places: list[int]
    filled: int
    lacking: int  # This many bytes found no room.


class TaskResult(NamedTuple):
    decode_s: float
    transform_s: float
    bad: dict[int, str]
    pixels: CacheWrites | None
    marks: CacheWrites | None
    cacheable_bytes: int
    specs: RowSpecs | None  # None means that they are those of the blocks.
    loose: list[tuple[int, bytes, int, int]]  # Each has the fields of a Loose.
    heap_bytes: int  # The rows outside fixed blocks take this much, in the heap or not.
    heap_end: int  # The task's part of the heap ends here, or this is 0.
    to_finish: ToFinish = ()
    notes: tuple[str, ...] = ()  # Decoding left something out of a file, as these say.


class FinishRequest(NamedTuple):
    """A batch whose rows have all been made, and are now to be padded or mixed in their slot."""

    program: int
    slot: int
    rows: int
    position: int  # of its first record
    bad: frozenset[int]
    columns: ToFinish
    blocks: tuple[Block, ...]
    loose: list[Loose]
    size: int  # The slot is free from here on.


class FinishResult(NamedTuple):
    blocks: tuple[Block, ...]
    loose: list[Loose]
    size: int  # If the slot is smaller than this, the batch is not finished.
    busy_s: float


class CallRequest(NamedTuple):
    """A function to run. The answer is a Returned."""

    function: int  # It is sent like a program.


class Returned(NamedTuple):
    value: object


class TaskError(NamedTuple):
    kind: str
    message: str


class Restore(NamedTuple):
    """It comes first, with the descriptor of the snapshot that this worker belongs to."""


class Fork(NamedTuple):
    """It goes to a template, with the descriptor of the new worker's channel."""

    library_path: tuple[str, ...]
    preload: tuple[str, ...]


class WorkerReady(NamedTuple):
    """It comes with the descriptor of a byte that is 1 while the worker is working on records."""

    pid: int


class WorkerBroken(NamedTuple):
    """A worker's last message, if it cannot go on."""

    cause: str
