"""Splits the values that a user's Python returns into columns."""

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dataserver_client.common.schema import Array, Column
from dataserver_client.errors import UsageError
from dataserver_client.usercode import nesting
from dataserver_client.usercode.nesting import (
    BFLOAT16,
    NO_TENSOR,
    LeafPath,
    PathEntry,
    disagreement,
)
from dataserver_client.usercode.pickles import class_key, pickle_result

Links = tuple[PathEntry, ...]

_PLAIN_KINDS = "biufcSUMm"
_SCALARS: dict[type, Any] = {bool: np.bool_, int: np.int64, float: np.float64, complex: complex}
_PLAIN_TYPES = {bool, int, float, str, bytes, type(None)}
_MAX_DEPTH = 32
# Up to this size, one more copy of a tensor costs less than converting it on its own.
_STACKED_BYTES = 16 << 10


class Cells(list[Any]):
    """A column that remembers the values it was made from, for the steps that follow."""

    def __init__(self, cells: Iterable[Any], values: Sequence[Any]) -> None:
        super().__init__(cells)
        self.values = values


class Stacked(np.ndarray[Any, Any]):
    """A column in one array that remembers its values, as Cells does."""

    values: Sequence[Any]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_pil(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def as_array(value: Any) -> Array | None:
    """An array or tensor as an array of plain values, with no copy. bfloat16 comes as its bits."""
    if isinstance(value, np.ndarray):
        plain = value.dtype.kind in _PLAIN_KINDS and not hasattr(value, "mask")
        return np.asarray(value) if plain else None
    if not is_tensor(value):
        return None
    try:
        bits = value.detach().view(sys.modules["torch"].uint16) if mark_of(value) else value
        array: Array = bits.numpy(force=True)
    except (TypeError, RuntimeError):  # sparse, or of a dtype that NumPy lacks
        return None
    return array


def mark_of(value: Any) -> str:
    return BFLOAT16 if is_tensor(value) and value.dtype is sys.modules["torch"].bfloat16 else ""


def leaves(
    values: Sequence[Any],
    links: Links = (),
    collated: bool = False,
    is_leaf: Callable[[Links], bool] | None = None,
) -> Iterator[tuple[Links, Sequence[Any]]]:
    """Every row's value at each place in the structure that they share."""
    if is_leaf and links and is_leaf(links):
        yield links, values
        return
    forms = {_form(value, collated) for value in _representatives(values)}
    if len(forms) > 1:
        raise disagreement(links)
    if len(links) > _MAX_DEPTH:
        raise UsageError(
            f"a sample is nested more than {_MAX_DEPTH} levels deep. Check that it does not "
            "contain itself"
        )
    form = forms.pop()
    if form is None:
        yield links or (PathEntry(nesting.ALONE, 0, "value"),), values
        return
    name, keys = form
    members = (value.values() for value in values) if name[0] == nesting.DICT else values
    for number, (key, column) in enumerate(zip(keys, zip(*members, strict=True), strict=True)):
        yield from leaves(column, (*links, PathEntry(name, number, key)), collated, is_leaf)


def _representatives(values: Sequence[Any]) -> Iterable[Any]:
    """Return the values whose forms must be compared. Often their type makes one enough."""
    kinds = set(map(type, values))
    if len(kinds) > 1 or isinstance(values[0], Mapping | list):
        return values
    return {len(value): value for value in values}.values() if kinds == {tuple} else values[:1]


def _form(value: Any, collated: bool) -> tuple[str, tuple[Any, ...]] | None:
    """A container's kind and keys, or None for a value that travels whole, in one column."""
    if not isinstance(value, Mapping | tuple | list) or not len(value):
        return None
    if collated:  # the trainer must get the exact types that its collate_fn made
        return _container(value) if _is_ordinary(value) and _holds_arrays(value) else None
    if isinstance(value, list) and not any(map(_is_bulky, value)):
        return None  # such as tokens or annotations, whose number varies
    return _container(value)


def _container(value: Any) -> tuple[str, tuple[Any, ...]] | None:
    if isinstance(value, Mapping):
        return _dict_form(tuple(value))
    if hasattr(value, "_fields"):
        return nesting.NAMED + class_key(type(value)), value._fields
    kind = nesting.TUPLE if isinstance(value, tuple) else nesting.LIST
    return f"{kind}{len(value)}", tuple(range(len(value)))


@functools.lru_cache(256)
def _dict_form(keys: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]] | None:
    keys = tuple(key.item() if isinstance(key, np.generic) else key for key in keys)
    if not all(type(key) is str or (type(key) is int and abs(key) < 1 << 63) for key in keys):
        return None
    return f"{nesting.DICT}{zlib.crc32(ascii(keys).encode()):x}", keys


def _is_ordinary(value: Any) -> bool:
    named = isinstance(value, tuple) and hasattr(value, "_fields")
    return named or type(value) in (dict, tuple, list)


def _is_bulky(value: Any) -> bool:
    if type(value) in _PLAIN_TYPES:
        return False
    return is_pil(value) or ((isinstance(value, np.ndarray) or is_tensor(value)) and value.ndim > 0)


def _holds_arrays(value: Any) -> bool:
    if not _is_ordinary(value):
        return _is_bulky(value)
    return any(map(_holds_arrays, value.values() if isinstance(value, dict) else value))


def column_of(links: Links, values: Sequence[Any]) -> tuple[LeafPath, Column]:
    """Make one leaf's column. Numbers take the dtypes that torch's default_collate gives them."""
    kinds = set(map(type, values))
    kind = next(iter(kinds))
    if len(kinds) == 1 and (kind in _SCALARS or issubclass(kind, np.number | np.bool_)):
        try:
            return LeafPath(links), np.array(values, _SCALARS.get(kind))
        except OverflowError:
            pass
    if len(kinds) == 1 and (stacked := _stacked(values)) is not None:
        return LeafPath(links, mark_of(values[0])), stacked
    marks = set(map(mark_of, values)) if len(kinds) > 1 or is_tensor(values[0]) else {""}
    if len(marks) > 1:
        raise disagreement(links)
    return LeafPath(links, marks.pop()), Cells(map(_row_cell, values), values)


def _stacked(values: Sequence[Any]) -> Stacked | None:
    first = values[0]
    if not is_tensor(first) or as_array(first) is None or first.nbytes > _STACKED_BYTES:
        return None
    if len({value.dtype for value in values}) > 1:
        return None
    try:
        block = as_array(sys.modules["torch"].stack(values))
    except RuntimeError:  # their shapes differ
        return None
    if block is None:
        return None
    stacked = block.view(Stacked)
    stacked.values = values
    return stacked


def collated_column(links: Links, value: Any) -> tuple[LeafPath, Column]:
    array = as_array(value) if _is_bare(value) else None
    if array is None:
        return LeafPath(links), Cells([_cell(value, exact=True)], ())
    return LeafPath(links, mark_of(value) if is_tensor(value) else NO_TENSOR), Cells([array], ())


def _is_bare(value: Any) -> bool:
    """Whether it is an array or tensor of no subclass, so that an array can stand for it."""
    return type(value) is np.ndarray or (is_tensor(value) and type(value).__name__ == "Tensor")


def _row_cell(value: Any) -> Any:
    if (array := as_array(value)) is not None:
        return array
    if isinstance(value, np.number | np.bool_):
        return np.asarray(value)
    for kind, dtype in _SCALARS.items():
        if isinstance(value, kind):
            with contextlib.suppress(OverflowError):
                return np.array(value, dtype)
            break
    return str(value) if isinstance(value, np.str_) else _cell(value, exact=False)


def _cell(value: Any, exact: bool) -> Any:
    """Wrap any value for msgpack. A bare None is reserved for a row that lacks this column."""
    if type(value) in (str, bytes):
        return value
    if _is_plain([value]) or (type(value) is list and _is_plain(value)):
        return [nesting.PLAIN, value]
    if isinstance(value, np.generic) and value.dtype.kind in _PLAIN_KINDS:
        return [nesting.SCALAR, np.asarray(value)]
    if (_is_bare(value) or not exact) and (array := as_array(value)) is not None:
        return [nesting.MARKED, array, mark_of(value) if is_tensor(value) else NO_TENSOR]
    if _is_ordinary(value) and (form := _container(value)):
        members = value.values() if isinstance(value, dict) else value
        return [nesting.NESTED, form[0], list(form[1]), [_cell(x, exact) for x in members]]
    try:
        return [nesting.PICKLED, pickle_result(value), type(value).__name__]
    except Exception as error:
        raise UsageError(
            f"a {type(value).__name__} cannot be sent to the trainer: {error}. Return arrays, "
            "numbers and text, in tuples, lists and dicts"
        ) from None


def _is_plain(values: list[Any]) -> bool:
    kinds = set(map(type, values))
    if not kinds <= _PLAIN_TYPES:
        return False
    whole = values if kinds == {int} else [value for value in values if type(value) is int]
    return not whole or -(1 << 63) <= min(whole) <= max(whole) < 1 << 63
