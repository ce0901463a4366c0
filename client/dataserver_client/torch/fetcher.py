"""Loads one batch from the user's dataset as torch would, but seeded and timed."""

import contextlib
import errno
import functools
import numbers
import reprlib
import time
import traceback
from typing import Any, NamedTuple

from torch.utils import data

from dataserver_client.common.hashing import PYTHON, hashed_one
from dataserver_client.errors import BadRecordError, DataServerError, DatasetError
from dataserver_client.prefetch.error_policy import MAX_REPLACEMENTS, NO_REPLACEMENT, replacement
from dataserver_client.torch.acceleration import Acceleration
from dataserver_client.torch.sampler_pass import SampledIndices, SamplerPass
from dataserver_client.torch.seeds import call_seeded, seed_globals
from dataserver_client.usercode.pickles import label_of
from dataserver_client.usercode.slow_routes import StepsSeen

# Version 1 derived the seeds of a dataset and of its collate_fn from these keys.
_DATASET, _COLLATE = (PYTHON, 1 << 32, 0), 1
_BUILT_IN_ATTRIBUTES = ("errno", "strerror", "filename", "filename2", "name", "path")
# These say nothing about a record, so `on_error` does not apply to them.
_SYSTEM_ERRORS = (errno.EIO, errno.ESTALE, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC)


class FetchRequest(NamedTuple):
    number: int
    key: Any  # what the sampler gave
    seed: int
    position: int
    candidates: Any = None  # the keys that may replace a bad one; None for the batch's own
    replacement_seed: int = 0


class FetchFailure:
    """An error on its way to the trainer. It is not a tuple, so that pinning leaves it alone."""

    def __init__(
        self, kind: type[DataServerError], message: str, original: BaseException | None = None
    ) -> None:
        self.kind, self.message, self.original = kind, message, original
        self.cause = None if original is None else type(original)

    def __getstate__(self) -> dict[str, Any]:
        """Classes are pickled by name, so a local class is replaced by one of its bases."""
        named = (
            base for base in getattr(self.cause, "__mro__", ()) if "<" not in base.__qualname__
        )
        return {**vars(self), "original": None, "cause": next(named, None)}

    def error(self) -> DataServerError:
        """Make an error that is also of the user's class, so `except` works as with torch."""
        cause, error = self.cause, self.kind(self.message)
        if cause and issubclass(cause, Exception) and not issubclass(cause, StopIteration):
            with contextlib.suppress(TypeError):  # the two cannot be combined
                both = _combined(self.kind, cause)  # type: ignore[arg-type]
                error = both.__new__(both)
                error.args = (self.message,)
        original, self.original = self.original, None  # its frames lead back to this object
        if original is not None:
            vars(error).update(vars(original))
            for name in _BUILT_IN_ATTRIBUTES:
                with contextlib.suppress(AttributeError, TypeError):
                    setattr(error, name, getattr(original, name))
            error.__cause__ = original
        return error


class FetchResult(NamedTuple):
    number: int
    batch: Any
    failure: FetchFailure | None = None
    busy_s: dict[str, float] | None = None  # the dataset counts as decoding
    bad: tuple[tuple[Any, str], ...] = ()  # the key and reason of each skipped or replaced record
    seen: StepsSeen | None = None  # the transforms that this process has seen for the first time


def request_for(sampler: SamplerPass, batch: SampledIndices) -> FetchRequest:
    # A sampler may keep to a training split, so a replacement must be a key that it could give.
    indices = sampler.standard.indices if sampler.standard else None
    candidates = indices if isinstance(indices, range) else None
    position, seed = sampler.first_position(batch), sampler.start.seed
    return FetchRequest(batch.number, batch.index, sampler.seed, position, candidates, seed)


class BatchFetcher:
    """Loads batches in a worker or in the trainer. The user's errors come back as failures."""

    def __init__(self, loader: Any) -> None:
        self.dataset = loader.dataset
        self.collate = loader.collate_fn
        self._collate_draws = loader.collate_fn not in _DRAW_NOTHING
        self._batched = loader.batch_sampler is not None
        self._on_error = loader._options.on_error
        self.acceleration = Acceleration(loader._accelerates)

    def fetch(self, request: FetchRequest, in_trainer: bool = True) -> FetchResult:
        seed = hashed_one(request.position, request.seed, *_DATASET)
        # In the trainer, SystemExit may come from a signal's handler, and must end the script.
        caught = (Exception,) if in_trainer else (Exception, SystemExit)
        switch = self.acceleration.switch()
        with switch or contextlib.nullcontext():
            result: FetchResult = call_seeded(
                lambda: self._fetch(request, caught), seed, in_trainer
            )
        seen = switch and switch.take_news()
        return result._replace(seen=seen) if seen else result

    def _fetch(self, request: FetchRequest, caught: tuple[type[BaseException], ...]) -> FetchResult:
        dataset, key, began = self.dataset, request.key, time.perf_counter()
        getitems = getattr(dataset, "__getitems__", None) if self._batched else None
        samples: Any = []
        bad: list[tuple[Any, str]] = []
        try:
            if self._on_error != "raise":
                samples = self._load_despite_errors(request, getitems, bad)
                if isinstance(samples, FetchFailure):
                    return FetchResult(request.number, None, samples)
                if samples is _NOTHING_LEFT:
                    return FetchResult(request.number, None, bad=tuple(bad))
            elif getitems:
                samples = getitems(key)
            elif self._batched:
                for key in request.key:
                    samples.append(dataset[key])
            else:
                samples = dataset[key]
        except caught as error:
            failure = self._find_bad(request.key, error) if getitems else self._bad(key, error)
            return FetchResult(request.number, None, failure)
        fetched = time.perf_counter()
        try:
            if self._collate_draws:
                seed_globals(hashed_one(request.position, request.seed, *_DATASET, _COLLATE))
            batch = self.collate(samples)
        except caught as error:
            what = f"for records {reprlib.repr(request.key)}, collate_fn"
            return FetchResult(request.number, None, raised(what, error))
        busy_s = {"decode": fetched - began, "transform": time.perf_counter() - fetched}
        return FetchResult(request.number, batch, None, busy_s, tuple(bad))

    def _load_despite_errors(
        self, request: FetchRequest, getitems: Any, bad: list[tuple[Any, str]]
    ) -> Any:
        """Return the samples, a FetchFailure or _NOTHING_LEFT. Add bad records to `bad`."""
        if getitems:
            with contextlib.suppress(Exception):
                return getitems(request.key)
        keys = list(request.key) if self._batched else [request.key]
        candidates = request.candidates or keys
        attempts = min(MAX_REPLACEMENTS, len(candidates)) if self._on_error == "replace" else 0
        loaded, places = [], range(len(candidates))
        for row, original in enumerate(keys):
            key, name = original, _plain_key(original)
            number = abs(int(name)) if isinstance(name, numbers.Integral) else row
            for attempt in range(attempts + 1):
                try:
                    loaded.append((key, getitems([key]) if getitems else self.dataset[key]))
                    break
                except Exception as error:
                    if _is_system_error(error):
                        return self._bad(key, error)
                    if not attempt:
                        failure = self._bad(key, error, NO_REPLACEMENT)
                        bad.append((name, _described(error)))
                key = candidates[replacement(number, attempt, places, request.replacement_seed)]
            else:
                if attempts:
                    return failure
        if not loaded:
            return _NOTHING_LEFT
        if getitems:
            return getitems([key for key, _ in loaded])
        return [sample for _, sample in loaded] if self._batched else loaded[0][1]

    def _find_bad(self, keys: Any, error: BaseException) -> FetchFailure:
        """`__getitems__` does not say which record failed, so they are tried one by one."""
        with contextlib.suppress(TypeError):  # its keys need not be iterable
            for key in keys:
                try:
                    self.dataset.__getitems__([key])
                except Exception as single:
                    return self._bad(key, single)
        return raised(f"for records {reprlib.repr(keys)}, {label_of(self.dataset)}", error)

    def _bad(self, key: Any, error: BaseException, remark: str = "") -> FetchFailure:
        record = f"record {reprlib.repr(_plain_key(key))} of {label_of(self.dataset)}"
        text = _described(error).replace("\n", f". {remark}\n" if remark else "\n", 1)
        return FetchFailure(BadRecordError, f"{record}: {text}", error)


def _plain_key(key: Any) -> Any:
    return key.item() if getattr(key, "ndim", None) == 0 else key


def _is_system_error(error: Exception) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, OSError) and error.errno in _SYSTEM_ERRORS
    )


def raised(what: str, error: BaseException) -> FetchFailure:
    return FetchFailure(DatasetError, f"{what} raised {_described(error)}", error)


_DRAW_NOTHING = (data.default_collate, data.default_convert)
_NOTHING_LEFT = object()


def _described(error: BaseException) -> str:
    """One line, and then the traceback from the user's first frame."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    return f"{summary}\n{''.join(traceback.format_exception(type(error), error, frames)).rstrip()}"


@functools.cache
def _combined(kind: Any, cause: type) -> Any:
    members = {
        "__module__": kind.__module__,
        "__str__": lambda error: str(kind(*error.args)),
        "__reduce__": lambda error: (kind, error.args),
    }
    return cause if issubclass(cause, kind) else type(kind.__name__, (kind, cause), members)
