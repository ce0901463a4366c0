"""Recognises, fingerprints and pickles a map-style dataset."""

import hashlib
import inspect
import itertools
import os
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dataserver_client.common.schema import Array, Bytes
from dataserver_client.errors import UsageError
from dataserver_client.usercode.pickles import Code, ObjectPickler, code_of, label_of, pickle_code

_SHARED_BYTES = 1 << 16
_HASHED_BYTES = 1 << 22
_LOADED_BYTES = 64 << 20  # a lazy array up to this size is read at once, which is faster
_ROW_ITEMS = 4096
_SAMPLES, _SLOW_SAMPLES = 256, 8
_FEW = 64
_DEPTH = 5
_IN_MEMORY = {"numpy", "torch", "pandas"}


class Summary(NamedTuple):
    length: int
    fingerprint: str
    classes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class PickledObject:
    """A pickle whose large buffers lie outside it, so that workers can share them.

    It holds a dataset, a dataset's builder or a module's global. Only a dataset has a summary.
    """

    code: Code
    buffers: tuple[Bytes, ...] = ()
    summary: Summary | None = None
    writable: tuple[bool, ...] = ()  # whether each buffer was writable in the trainer

    def load(self) -> Any:
        # A buffer that was writable must stay so, which needs a private mapping or a copy.
        pairs = zip(self.buffers, self.writable, strict=True)
        return self.code.load(
            [x.copy() if was and not x.flags.writeable else x for x, was in pairs]
        )


def is_dataset(value: object) -> bool:
    kind = type(value)
    sized = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    return sized and not isinstance(value, str | bytes | type)


def pickle_dataset(value: Any, pickler: ObjectPickler | None = None) -> PickledObject:
    if isinstance(value, PickledObject):
        return value
    if isinstance(value, str):
        return PickledObject(code_of("python", value))
    summary = summarize(value) if is_dataset(value) or not callable(value) else None
    return pickle_with_buffers(value, label_of(value), summary, pickler)


def pickle_with_buffers(
    value: Any, label: str, summary: Summary | None = None, pickler: ObjectPickler | None = None
) -> PickledObject:
    buffers: list[Bytes] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        small = buffer.raw().nbytes < _SHARED_BYTES
        if not small:
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return small

    code = pickle_code(value, label, stays_inside, pickler)
    return PickledObject(code, tuple(buffers), summary, tuple(x.flags.writeable for x in buffers))


def summarize(dataset: Any, loads_arrays: bool = True) -> Summary:
    """Return the length and a fingerprint that reads no record and ignores folders and addresses.

    Without `loads_arrays`, an array that is not in memory, such as Zarr's, adds only its shape.
    """
    name = label_of(dataset)
    streams = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    if streams or not is_dataset(dataset):
        raise UsageError(
            f"a {name} cannot be served. Pass a path, a dict of arrays, a map-style dataset (one "
            "with __len__ and __getitem__), or a function that builds one"
        )
    if isinstance(dataset, Mapping) and 0 not in dataset and len(dataset):
        raise UsageError(
            f"this {name} has no record 0, so it is not a dataset. Pass the value of one of its "
            f"keys: {list(dataset)[:8]}"
        )
    if not (length := len(dataset)):
        raise UsageError(f"the {name} is empty: its length is 0")
    digest = hashlib.sha256(ascii((name, length)).encode())
    for sample in _table_samples(dataset, length, _DEPTH, set(), loads_arrays):
        digest.update(ascii(sample).encode())
    return Summary(length, digest.hexdigest()[:32], _classes_of(dataset))


def _classes_of(dataset: Any) -> tuple[str, ...]:
    """Return the names in torchvision's attribute `classes`, looking inside any Subset."""
    if type(dataset).__name__ == "Subset":
        return _classes_of(getattr(dataset, "dataset", None))
    names = inspect.getattr_static(dataset, "classes", None)  # A property might read the data.
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return tuple(map(str, names))
    return ()


def _table_samples(
    value: Any, length: int, depth: int, seen: set[int], loads: bool
) -> Iterator[object]:
    """Yield samples of each list or array that has an entry for each record.

    Other attributes may be temporary, and files may be opened on first use, so neither counts.
    """
    if not depth or id(value) in seen:
        return
    seen.add(id(value))
    inner: list[Any] = []
    if hasattr(type(value), "with_format") and hasattr(value, "features"):  # Hugging Face
        rows = value.with_format("arrow")[_spread(len(value), _SLOW_SAMPLES)]
        yield len(value), _sample(rows.to_pylist(), _DEPTH, loads)
    elif _is_array(value):
        if tuple(value.shape[:1]) == (length,):
            yield _sample(value, 1, loads)
    elif type(value) in (list, tuple, range):  # a subclass may read a record when indexed
        if len(value) == length:
            yield [_sample(value[index], 3, loads) for index in _spread(length, _SAMPLES)]
        inner = list(value) if len(value) <= _FEW else []
    elif type(value) is dict:
        inner = list(value.values()) if len(value) <= _FEW else []
    elif is_dataset(value) and not type(value).__module__.startswith("h5py"):
        try:
            length = len(value)
        except Exception:  # a part of the dataset need not know its length
            return
        members = sorted(getattr(value, "__dict__", {}).items())
        inner = [member for name, member in members if "cache" not in name.lower()]
    for member in inner:
        yield from _table_samples(member, length, depth - 1, seen, loads)


def _spread(length: int, count: int) -> list[int]:
    return sorted({step * (length - 1) // (count - 1) for step in range(count)}) if length else []


def _is_array(value: Any) -> bool:
    in_memory = not type(value).__module__.startswith("h5py")
    return in_memory and all(hasattr(type(value), name) for name in ("shape", "dtype", "__array__"))


def _sample(value: Any, depth: int, loads: bool) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | os.PathLike):
        return os.path.basename(value)  # so that the data can move to another folder
    if isinstance(value, bytes):
        return len(value), os.path.basename(value)[-_FEW:]
    if isinstance(value, int | float | None):
        return value
    if depth and _is_array(value):
        if any(kind.__module__.partition(".")[0] in _IN_MEMORY for kind in type(value).__mro__):
            return _array_sample(value, depth, loads)
        if not loads:
            return tuple(value.shape)
        return _large_array_sample(value, depth) or _array_sample(value, depth, loads)
    if depth and isinstance(value, dict):
        value = [value[key] for key in sorted(list(value)[:_FEW], key=str)]
    if depth and isinstance(value, list | tuple):
        return [_sample(item, depth - 1, loads) for item in itertools.islice(value, _FEW)]
    return None


def _array_sample(value: Any, depth: int, loads: bool) -> object:
    try:
        array = np.atleast_1d(np.asarray(value))
    except (TypeError, RuntimeError):  # NumPy cannot convert this tensor
        return tuple(value.shape)
    if array.dtype.kind in "OSUTV":
        return [_sample(array.flat[at], depth - 1, loads) for at in _spread(array.size, _SAMPLES)]
    if array.nbytes > _HASHED_BYTES:
        array = _row_starts(array)
    return tuple(value.shape), array.dtype.str, hashlib.sha256(array.tobytes()).hexdigest()


def _large_array_sample(value: Any, depth: int) -> object:
    """Return what `_array_sample` would for a lazy array, but load only the sampled rows.

    The result is None if the array is small enough to load whole, or cannot be sliced.
    """
    shape = tuple(value.shape)
    try:
        first = np.asarray(value[:1])
    except Exception:
        return None
    if first.shape != (1, *shape[1:]) or first.nbytes * shape[0] <= _LOADED_BYTES:
        return None
    if first.dtype.kind in "OSUTV":
        places = (divmod(at, first.size) for at in _spread(first.size * shape[0], _SAMPLES))
        return [_sample(_row(value, row).flat[at], depth - 1, True) for row, at in places]
    array = _row_starts(value)
    return shape, array.dtype.str, hashlib.sha256(array.tobytes()).hexdigest()


def _row(array: Any, row: int) -> Array:
    return np.asarray(array[row : row + 1])


def _row_starts(array: Any) -> Array:
    rows = _spread(array.shape[0], _SAMPLES)
    return np.stack([_row(array, row).flat[:_ROW_ITEMS] for row in rows])
