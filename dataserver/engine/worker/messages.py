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
# These are pairs of a column's name and the kind of padding or mixing that it needs.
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
    """Is sent with a descriptor for each buffer, followed by that of the program, if any."""

    buffers: list[tuple[int, int, bool]]  # Each is (number, size, is sparse).
    program: int | None
    forget: list[int]


class CacheAccess(NamedTuple):
    memory: int
    places: bytes  # These are the offsets of the task's records. 0 means not cached.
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
    rows: int | bytes  # An int is the first of consecutive rows, and bytes list every row.
    pixels: CacheAccess | None
    marks: CacheAccess | None
    measure: bool  # This asks how many bytes these records would take in the cache.
    on_host: bytes = b""  # The worker must decode these records, and not leave them to the GPU.


class CacheWrites(NamedTuple):
    records: list[int]
    places: list[int]
    filled: int
    lacking: int  # This many bytes did not fit.


class TaskResult(NamedTuple):
    decode_s: float
    transform_s: float
    bad: dict[int, str]
    pixels: CacheWrites | None
    marks: CacheWrites | None
    cacheable_bytes: int
    specs: RowSpecs | None  # None means that they are those of the blocks.
    loose: list[tuple[int, bytes, int, int]]  # Each has the fields of a Loose.
    heap_bytes: int  # This is the size of all rows that lie outside fixed blocks.
    heap_end: int  # The task's part of the heap ends here, or this is 0.
    to_finish: ToFinish = ()
    notes: tuple[str, ...] = ()  # These warn of parts of files that decoding left out.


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
    """The first message to a worker. It is sent with the descriptor of the snapshot to restore."""


class Fork(NamedTuple):
    """Asks a template to fork a worker. It is sent with the descriptor of the new channel."""

    library_path: tuple[str, ...]
    preload: tuple[str, ...]


class WorkerReady(NamedTuple):
    """Is sent with the descriptor of a shared byte, which is 1 while the worker is on records."""

    pid: int


class WorkerBroken(NamedTuple):
    """A worker's last message, if it cannot go on."""

    cause: str
