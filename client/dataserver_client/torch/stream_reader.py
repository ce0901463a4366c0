"""Reads an IterableDataset as torch does, and reports with each batch how to resume there.

One reader runs in each of torch's workers, or in the trainer if there are none.
"""

import contextlib
import itertools
import math
import pickle
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils import data

import torch
from dataserver_client.torch.generators import GLOBAL, get_states, rewound, set_states

# A dataset's state is taken less often if that is slow. The time allowed is the sum of these: the
# seconds for each pass, the seconds for each batch, and a share of the elapsed time.
_STATES_S, _STATE_S, _STATES_SHARE = 1.0, 0.005, 0.1
_CHECKED_LEAVES, _CHECKED_VALUES = 16, 64


@dataclass(frozen=True)
class RestartPoint:
    """A point from which a reader can restart. It reaches any later batch by skipping."""

    count: int = 0  # the batches of the pass that come before it
    states: bytes | None = None  # the pickled own states of the dataset and of its iterator
    generators: Mapping[str, Any] | None = None
    has_ended: bool = False


@dataclass(frozen=True)
class ReaderPosition:
    count: int = 0
    restart: RestartPoint = RestartPoint()
    checksum: int | None = None  # of the latest batch
    failed: tuple[int, ...] = ()  # the batches since `restart` that raised


@dataclass(frozen=True)
class ReaderReport:
    """A reader sends a report with each batch, or alone to use up its turn."""

    reader: int
    has_batch: bool = False
    position: ReaderPosition | None = None  # its `restart` is left out unless it is new
    restart: RestartPoint | None = None
    next_pass: RestartPoint | None = None
    differs: bool = False  # the last batch that was skipped is not the one that was served
    is_short: bool = False  # the stream ended before all those batches were skipped


class StreamReader(data.IterableDataset[Any]):  # type: ignore[misc]
    """The dataset that torch's loader gets. It yields a batch or None, and a report."""

    def __init__(
        self,
        loader: Any,
        init_fn: Callable[[int], Any] | None,
        starts: Sequence[ReaderPosition],
        idle_turns: Sequence[int],
    ) -> None:
        self.dataset, self.collate_fn = loader.dataset, loader.collate_fn
        self.batch_size, self.drop_last = loader.batch_size, loader.drop_last
        self.in_trainer = not loader.num_workers
        # Otherwise each pass begins with a new copy of the trainer's dataset.
        self.outlives_pass = self.in_trainer or loader.persistent_workers
        self.latest: ReaderPass | None = None
        self._init_fn, self._starts, self._idle_turns = init_fn, starts, idle_turns

    def initialize(self, worker: int) -> None:
        """The worker_init_fn. The user's own must find the user's dataset in get_worker_info()."""
        object.__setattr__(data.get_worker_info(), "dataset", self.dataset)
        if self._init_fn is not None:
            self._init_fn(worker)

    def __iter__(self) -> "ReaderPass":
        number = 0 if self.in_trainer else data.get_worker_info().id
        start = self._starts[number] if self._starts else None
        idle_turns = self._idle_turns[number] if self._starts else 0
        self._starts = ()  # they are for the first pass only
        self.latest = ReaderPass(self, number, start, idle_turns)
        return self.latest


class ReaderPass(Iterator[tuple[Any, ReaderReport]]):
    """This is not a generator, so that it can go on after an error, as torch's reader does."""

    def __init__(
        self, reader: StreamReader, number: int, start: ReaderPosition | None, idle_turns: int
    ) -> None:
        self._dataset, self._collate_fn = reader.dataset, reader.collate_fn
        self._batch_size, self._drop_last = reader.batch_size, reader.drop_last
        self._in_trainer, self._outlives_pass = reader.in_trainer, reader.outlives_pass
        self._number, self._idle_turns, self._goal = number, idle_turns, start or ReaderPosition()
        self._has_state = has_own_state(self._dataset)
        self._began_at, self._states_s = time.monotonic(), 0.0
        self._samples: Any = None  # the dataset's iterator, once it has been opened
        self._has_ended = self._has_said_so = False
        restart = self._goal.restart
        self._count, self._failed = restart.count, self._goal.failed
        # A state from the end of a pass may mean that end, or the start of the next pass.
        self._may_be_at_end = restart.states is not None and not restart.count
        self._may_be_at_end |= bool(reader.latest and reader.latest._goal.restart.has_ended)
        self._opening: RestartPoint | None = restart  # the first report, which has no batch
        _forget_loaded_states(self._dataset)
        if not self._goal.count:
            self._open()

    def __next__(self) -> tuple[Any, ReaderReport]:
        if (opening := self._opening) is not None:
            self._opening = None
            return None, ReaderReport(self._number, restart=opening)
        if self._in_trainer and self._samples is None:
            with rewound(GLOBAL, self._goal.restart.generators or get_states(GLOBAL)):
                report = self._skip(self._goal.count)
            return None, report
        if self._idle_turns:  # one for each skipped batch, so that torch's timeout is not reached
            self._idle_turns -= 1
            return None, self._skip(1)
        if self._has_said_so:
            raise StopIteration
        try:
            batch = self._read()
        except StopIteration:
            self._has_said_so = True
            following = self._point(0, True) if self._outlives_pass else None
            return None, ReaderReport(self._number, next_pass=following)
        except Exception:
            self._failed += (self._count,)
            raise
        # In the trainer the dataset is at hand, so its state is taken only when it is wanted.
        allowed_s = _STATES_S + _STATE_S * (self._count - self._goal.count)
        allowed_s += _STATES_SHARE * (time.monotonic() - self._began_at)
        is_due = not self._in_trainer and self._states_s <= allowed_s
        restart = self.restart_point() if is_due else None
        position = ReaderPosition(self._count, checksum=checksum_of(batch), failed=self._failed)
        return batch, ReaderReport(self._number, True, position, restart)

    def restart_point(self) -> RestartPoint | None:
        """The point that has been reached, if the dataset can begin there."""
        if not self._has_state or self._samples is None or self._count <= self._goal.count:
            return None
        began = time.monotonic()
        point = replace(self._point(self._count, True), has_ended=self._has_ended)
        self._states_s += time.monotonic() - began
        if point.states is None:
            return None
        self._failed = ()
        return point

    def _point(self, count: int, with_states: bool) -> RestartPoint:
        states = None
        if with_states and self._has_state:
            # Skipping still works, and a loader whose state is never saved must not fail here.
            with contextlib.suppress(Exception):
                iterator: Any = (
                    self._samples if count and self._samples is not self._dataset else None
                )
                own = iterator.state_dict() if _is_stateful(iterator) else None
                states = pickle.dumps([self._dataset.state_dict(), own])
        return RestartPoint(count, states, get_states(GLOBAL))

    def _open(self) -> None:
        restart = self._goal.restart
        own, iterator_state = pickle.loads(restart.states) if restart.states else (None, None)
        if restart.generators and not self._in_trainer:
            set_states(GLOBAL, restart.generators)
        if restart.states:
            self._dataset.load_state_dict(own)
            for stream in _hugging_face_streams(self._dataset):
                stream._dataserver_loaded = True
        if not restart.count:
            _forget_loaded_states(self._dataset)
        if not self._goal.count:
            point = self._point(0, self._outlives_pass and not restart.states)
            self._opening = replace(point, states=restart.states or point.states)
        self._has_ended = restart.has_ended
        self._samples = iter(() if restart.has_ended else self._dataset)
        if iterator_state is not None and not restart.has_ended:
            self._samples.load_state_dict(iterator_state)

    def _skip(self, most: int) -> ReaderReport:
        """Skip up to `most` batches. They are collated too, since that may draw random numbers."""
        if self._samples is None:
            self._open()
        differs = False
        for _ in range(min(most, self._goal.count - self._count)):
            try:
                batch = self._read()
            except StopIteration:
                return ReaderReport(self._number, is_short=True)
            except Exception:
                if self._count not in self._goal.failed:
                    raise
                continue
            if self._count == self._goal.count:
                differs = self._goal.checksum not in (None, checksum_of(batch))
        return ReaderReport(self._number, differs=differs)

    def _read(self) -> Any:
        if self._has_ended:
            raise StopIteration
        self._count += 1
        wanted = self._batch_size or 1
        samples = list(itertools.islice(self._samples, wanted))
        if not samples and self._may_be_at_end:
            self._samples = iter(self._dataset)
            samples = list(itertools.islice(self._samples, wanted))
        self._may_be_at_end, self._has_ended = False, len(samples) < wanted
        if not samples or (self._has_ended and self._drop_last):
            self._count -= 1
            raise StopIteration
        return self._collate_fn(samples if self._batch_size else samples[0])


def has_own_state(dataset: Any) -> bool:
    return _is_stateful(dataset) and not loses_shuffle_buffer(dataset)


def loses_shuffle_buffer(dataset: Any) -> bool:
    """Hugging Face's state leaves out the rows in a shuffle buffer, so they would never come."""
    pending = [stream._ex_iterable for stream in _hugging_face_streams(dataset)]
    while pending:
        step = pending.pop()
        if type(step).__name__ == "BufferShuffledExamplesIterable":
            return True
        pending += [step.ex_iterable] if hasattr(step, "ex_iterable") else []
        pending += getattr(step, "ex_iterables", ())
    return False


def _is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def _hugging_face_streams(dataset: Any) -> list[Any]:
    """Return the Hugging Face IterableDatasets among the dataset and its attributes."""
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    members = [dataset, *getattr(dataset, "__dict__", {}).values()]
    return [x for x in members if isinstance(x, kind) and hasattr(x, "_ex_iterable")]


def _forget_loaded_states(dataset: Any) -> None:
    """Drop the states that we loaded, or Hugging Face would begin every later pass there."""
    for stream in _hugging_face_streams(dataset):
        if vars(stream).pop("_dataserver_loaded", False):
            stream._starting_state_dict = None


def checksum_of(batch: Any) -> int:
    """Samples a batch, cheaply enough to be done for each one."""
    pending, checksum = [batch], 0
    for _ in range(_CHECKED_LEAVES):
        if not pending:
            break
        value = pending.pop(0)
        if isinstance(value, Mapping):
            pending += itertools.islice(value.values(), _CHECKED_LEAVES)
        elif isinstance(value, list | tuple):
            pending += value[:: math.ceil(len(value) / 4) or 1]
        else:
            checksum = zlib.crc32(_sampled(value), checksum)
    return checksum


def _sampled(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        try:
            value = value.numpy()
        except (TypeError, RuntimeError):  # it is on a GPU, or of a kind that NumPy lacks
            return b""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return bytes(value.flat[:: value.size // _CHECKED_VALUES | 1].tobytes())
    if isinstance(value, str | bytes):
        value = value[: 4 * _CHECKED_VALUES]
    return (
        ascii(value).encode() if isinstance(value, str | bytes | int | float | np.generic) else b""
    )
