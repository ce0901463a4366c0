"""Follows the passes over an IterableDataset, and saves and restores their position.

Every later release must read the states that this one writes.
"""

import base64
import inspect
import json
import logging
import pickle
import warnings
import weakref
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils import data

import torch
from dataserver_client.common.checks import check_int
from dataserver_client.errors import DataChangedError, UsageError
from dataserver_client.ranks import find_ranks
from dataserver_client.torch.acceleration import AcceleratingInit
from dataserver_client.torch.checkpoint import VERSION
from dataserver_client.torch.generators import GLOBAL, get_states, seed_generator, set_states
from dataserver_client.torch.stream_reader import (
    ReaderPosition,
    ReaderReport,
    RestartPoint,
    StreamReader,
    loses_shuffle_buffer,
)
from dataserver_client.torch.transfer import wants_pinning
from dataserver_client.torch.workers import PASSED_ON, QuietLoader, start_workers, unchanged
from dataserver_client.usercode.pickles import label_of

log = logging.getLogger("dataserver")

_WAY_OUT = "or begin a pass without the state"
_CALLERS = 8


@dataclass
class StreamPosition:
    readers: list[ReaderPosition] = field(default_factory=list)
    next_reader: int = 0
    seeding: Mapping[str, Any] | None = None  # the generator from which the workers' seed came
    dataset_epochs: list[int] = field(default_factory=list)  # as the pass began, and at a batch

    @property
    def is_mid_pass(self) -> bool:
        return any(reader.count for reader in self.readers)

    def idle_turns(self) -> list[int]:
        """Return how many turns each reader skips, so that they go on in the saved order."""
        most = max((x.count - x.restart.count for x in self.readers), default=0)
        return [most + 1 + (n < self.next_reader) for n in range(len(self.readers))]


class StreamProgress:
    """One loader's position. It holds no reference to the loader, to avoid a cycle."""

    def __init__(self) -> None:
        self._position = StreamPosition()
        self._loaded: StreamPosition | None = None  # It is kept until a pass takes 2 batches.
        self._peeks = 0
        self._reader: StreamReader | None = None  # of the latest pass, if it is in the trainer
        self._persistent: Any = None  # torch's loader, with its workers
        # If a wrapper has read a batch ahead, this holds it and the position and generators before
        # that batch.
        self._held_back: tuple[weakref.ref[Any], StreamPosition, dict[str, Any]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None, "_persistent": None, "_held_back": None}

    def close(self) -> None:
        self._persistent = None

    def begin(self, loader: Any) -> Iterator[Any]:
        loaded, epochs = self._loaded, _epochs_of(loader.dataset)
        if loaded and loaded.is_mid_pass and not {*epochs} <= {*loaded.dataset_epochs}:
            loaded = self._loaded = None  # The script has set another epoch.
        if loaded is None and self._persistent is not None:
            position = StreamPosition(seeding=self._position.seeding)
            batches = iter(self._persistent)
        else:
            position = replace(loaded) if loaded else StreamPosition()
            batches = self._start_readers(loader, position)
        position.readers = [*position.readers] or [ReaderPosition()] * (loader.num_workers or 1)
        position.dataset_epochs, self._position, self._held_back = epochs, position, None
        return _StreamIterator(self, loader.dataset, batches, position)

    def _start_readers(self, loader: Any, position: StreamPosition) -> Iterator[Any]:
        init_fn, generator = loader.worker_init_fn, seed_generator(loader)
        if loader._accelerates and loader.num_workers:
            init_fn = AcceleratingInit(init_fn)
        if position.seeding:  # the saved run has drawn this seed already
            generator = torch.Generator(generator.device)
        position.seeding = position.seeding or get_states({"seed": generator})
        reader = StreamReader(loader, init_fn, position.readers, position.idle_turns())
        self._reader, self._persistent = (reader if reader.in_trainer else None), None
        passed_on = {name: getattr(loader, name) for name in PASSED_ON if hasattr(loader, name)}

        def start(context: Any) -> Iterator[Any]:
            set_states({"seed": generator}, position.seeding or {})
            theirs = QuietLoader(
                reader,
                batch_size=None,
                collate_fn=unchanged,
                worker_init_fn=reader.initialize,
                generator=generator,
                pin_memory=wants_pinning(loader),
                multiprocessing_context=context,
                **passed_on,
            )
            batches: Iterator[Any] = iter(theirs)
            self._persistent = theirs if loader.persistent_workers else None
            return batches

        batches: Iterator[Any] = start_workers(loader, start) if loader.num_workers else start(None)
        return batches

    def advanced(self, position: StreamPosition, taken: int) -> None:
        """Count a batch. A script may peek at one before it trains, but must not be stuck there."""
        if position is self._position and self._loaded is not None:
            self._peeks += 1
            if taken > 1 or self._peeks > 1 or not self._loaded.is_mid_pass:
                self._loaded = None

    def ended(self, position: StreamPosition, following: list[ReaderPosition]) -> None:
        if position is self._position:
            seeding = position.seeding if self._persistent is not None else None
            self._position = StreamPosition(following, seeding=seeding)
            self._loaded = self._reader = self._held_back = None

    def hold_back(self, wrapper: "weakref.ref[Any]") -> None:
        """Call before each batch that `wrapper` takes ahead of the trainer."""
        self._held_back = wrapper, self._reached(), get_states(GLOBAL) if self._reader else {}

    def _reached(self) -> StreamPosition:
        position, running = self._position, self._reader and self._reader.latest
        if running and (restart := running.restart_point()):
            position.readers = [ReaderPosition(restart.count, restart)]
        return replace(position, readers=list(position.readers))

    def save(self, loader: Any) -> dict[str, Any]:
        position, now = self._reached(), get_states(_generators_of(loader))
        if self._held_back and getattr(self._held_back[0](), "batches", None):
            _, position, earlier = self._held_back
            now |= earlier | (
                {"seed": earlier["torch"]} if earlier and not loader.generator else {}
            )
        stream = {
            **_settings_of(loader),
            "rank": find_ranks(None, None).rank,
            "torch_seed": str(seed_generator(loader).initial_seed()),
            "dataset_epochs": list(position.dataset_epochs),
            "next_reader": position.next_reader,
            "readers": [_saved_reader(reader) for reader in position.readers],
            "seeding": _packed(position.seeding),
            "generators": _packed(now),
        }
        return {"version": VERSION, "stream": stream}

    def load(self, loader: Any, saved: Any) -> None:
        if not isinstance(saved, Mapping) or "stream" not in saved:
            raise UsageError(
                "this is not the state of a loader over an IterableDataset. Pass what such a "
                "loader's state_dict() returned"
            )
        if check_int("version", saved.get("version", 0)) > VERSION:
            raise UsageError("a later release of dataserver wrote this state. Upgrade to load it")
        try:
            stream = saved["stream"]
            position = StreamPosition(
                [_loaded_reader(reader) for reader in stream["readers"]],
                check_int("the state's next_reader", stream["next_reader"]),
                _unpacked(stream["seeding"]),
                list(stream["dataset_epochs"]),
            )
            now, rank = _unpacked(stream["generators"]), stream["rank"]
            changed = {
                x: stream[x] for x, value in _settings_of(loader).items() if stream[x] != value
            }
        except (KeyError, TypeError, ValueError, zlib.error):
            raise UsageError("this state is damaged. Pass what state_dict() returned") from None
        if all(reader.count == reader.restart.count for reader in position.readers):
            changed.pop("batch_size", None)  # no batch has to be counted again
        if changed and position.is_mid_pass:
            raise _mismatch(loader, *next(iter(changed.items())))
        if changed:
            position = StreamPosition()
        if rank != find_ranks(None, None).rank:
            is_seeded_alike = stream.get("torch_seed") == str(seed_generator(loader).initial_seed())
            position = _for_another_rank(position, rank, is_seeded_alike)
            now = {"seed": now["seed"]} if is_seeded_alike else {}
        if position.is_mid_pass and loses_shuffle_buffer(loader.dataset):
            log.warning(
                "dataserver: this stream's own state leaves out the rows in its shuffle buffer, so "
                "the loader resumes by reading %d batches again",
                sum(reader.count for reader in position.readers),
            )
        if position.is_mid_pass and position.dataset_epochs and _epochs_of(loader.dataset):
            loader.dataset.set_epoch(position.dataset_epochs[0])
        set_states(_generators_of(loader), now)
        self._position, self._loaded, self._peeks = replace(position), position, 0
        self._reader = self._persistent = self._held_back = None


class _StreamIterator(Iterator[Any]):
    """One pass. It separates the readers' reports from the batches."""

    def __init__(
        self, progress: StreamProgress, dataset: Any, items: Iterator[Any], position: StreamPosition
    ) -> None:
        self._progress, self._dataset, self._items = progress, dataset, items
        self._position = position
        self._following: dict[int, ReaderPosition] = {}
        self._taken, self._has_warned = 0, False
        self._wrapper: weakref.ref[Any] | None = None

    def __next__(self) -> Any:
        position = self._position
        if not self._taken:  # Lightning sets the epoch after it has begun the pass.
            position.dataset_epochs[1:] = _epochs_of(self._dataset)
            self._wrapper = _prefetching_caller()
        if self._wrapper:
            self._progress.hold_back(self._wrapper)
        for batch, report in self._items:
            self._note(report)
            if report.has_batch:
                self._taken += 1
                position.next_reader = (report.reader + 1) % len(position.readers)
                self._progress.advanced(position, self._taken)
                return batch
        self._progress.ended(position, [self._following[n] for n in sorted(self._following)])
        raise StopIteration

    def _note(self, report: ReaderReport) -> None:
        readers, name = self._position.readers, label_of(self._dataset)
        before = readers[report.reader]
        restart = report.restart or before.restart
        readers[report.reader] = replace(report.position or before, restart=restart)
        if report.next_pass:
            self._following[report.reader] = ReaderPosition(restart=report.next_pass)
        if report.is_short:
            raise DataChangedError(
                f"this {name} ends before the position at which the state was saved, so its data "
                f"has changed. Restore the data, {_WAY_OUT}"
            )
        if report.differs and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"this {name} resumed by skipping, but it gave other batches than before the state "
                "was saved, so the rest of this pass may repeat and miss records. Seed its order "
                "from get_worker_info().seed or from its epoch, or give it state_dict() and "
                "load_state_dict()",
                stacklevel=3,
            )


def _prefetching_caller() -> "weakref.ref[Any] | None":
    """Find Lightning's fetcher, which silently reads a batch ahead if a loader has no length."""
    frame = inspect.currentframe()
    for _ in range(_CALLERS):
        if (frame := frame and frame.f_back) is None:
            break
        if frame.f_globals.get("__name__", "").endswith("loops.fetchers"):
            caller = frame.f_locals.get("self")
            return weakref.ref(caller) if hasattr(caller, "prefetch_batches") else None
    return None


def _epochs_of(dataset: data.IterableDataset[Any]) -> list[int]:
    """Return the epoch that the dataset's `set_epoch` has set, if the dataset exposes it."""
    epoch = getattr(dataset, "epoch", None) if hasattr(dataset, "set_epoch") else None
    return [epoch] if type(epoch) is int else []


def _generators_of(loader: Any) -> dict[str, Any]:
    """The trainer's generators on which the stream's later batches may depend."""
    return {**({} if loader.num_workers else GLOBAL), "seed": seed_generator(loader)}


def _settings_of(loader: Any) -> dict[str, Any]:
    """What decides which samples a number of batches stands for."""
    return {
        "dataset": label_of(loader.dataset),
        "num_workers": loader.num_workers,
        "world_size": find_ranks(None, None).world_size,
        "batch_size": loader.batch_size,
    }


def _mismatch(loader: Any, setting: str, before: Any) -> Exception:
    now = _settings_of(loader)[setting]
    if setting == "dataset":
        return DataChangedError(
            f"this state was saved in a pass over a {before}, not a {now}. Use that dataset, "
            f"{_WAY_OUT}"
        )
    return UsageError(
        f"the state was saved mid-pass with {setting}={before}, and an IterableDataset cannot "
        f"resume from there with {setting}={now}. Use the same setting, {_WAY_OUT}"
    )


def _for_another_rank(position: StreamPosition, rank: int, same_seed: bool) -> StreamPosition:
    """Another rank's own states would name that rank's records, so only its counts are used."""
    if position.is_mid_pass:
        warnings.warn(
            f"this state is rank {rank}'s, so this rank skips the same number of batches of its "
            "own stream, and cannot check that it has served those before. Save and load a state "
            "on each rank",
            stacklevel=4,
        )
    readers = [ReaderPosition(reader.count) for reader in position.readers]
    return replace(position, readers=readers, seeding=position.seeding if same_seed else None)


def _saved_reader(reader: ReaderPosition) -> dict[str, Any]:
    restart = reader.restart
    return {
        "batches": reader.count,
        "checksum": reader.checksum,
        "failed": list(reader.failed),
        "restart": restart.count,
        "has_ended": restart.has_ended,
        "generators": _packed(restart.generators),
        # These bytes come from our own workers. A saved state never holds a pickle.
        "states": pickle.loads(restart.states) if restart.states else None,
    }


def _loaded_reader(saved: Mapping[str, Any]) -> ReaderPosition:
    count = check_int("the state's batches", saved["batches"])
    restart = RestartPoint(
        check_int("the state's restart", saved["restart"], 0, count),
        pickle.dumps(saved["states"]) if saved["states"] else None,
        _unpacked(saved["generators"]),
        bool(saved["has_ended"]),
    )
    return ReaderPosition(count, restart, saved["checksum"], tuple(saved["failed"]))


def _packed(states: Mapping[str, Any] | None) -> str:
    return base64.b64encode(zlib.compress(json.dumps(states).encode(), 1)).decode()


def _unpacked(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))
