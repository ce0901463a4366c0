"""Plain data and arrays as msgpack, and typed messages from untrusted plain data."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from dataserver_client.errors import ProtocolError
from dataserver_client.schema import Indices

_ARRAY = 1
_ARRAY_ITEMS = 128  # its dtype, its axes and its bytes
_SMALL_ARRAY_BYTES = 64 << 10
_Parser = Callable[[Any], Any]


def pack(value: object) -> bytes:
    # Surrogates stand for the bytes of file names that are not UTF-8.
    packed: bytes = msgpack.packb(value, default=_to_plain, unicode_errors="surrogatepass")
    return packed


def unpack(data: Any, most_items: int | None = None) -> Any:
    """One byte can stand for a list of 56, so `most_items` bounds what a stranger can cost."""
    limits = _limits(most_items) if most_items and len(data) > most_items else {}
    try:
        return msgpack.unpackb(
            data, ext_hook=_from_extension, unicode_errors="surrogatepass", **limits
        )
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a message cannot be read: {error!r}") from None


def _limits(most_items: int) -> dict[str, Any]:
    left = most_items

    def count(items: Any) -> Any:
        nonlocal left
        left -= len(items) + 1
        if left < 0:
            raise ValueError(f"it has more than {most_items:,} items")
        return items

    lengths = {"max_array_len": most_items, "max_map_len": most_items}
    return {"list_hook": count, "object_hook": count, **lengths}


def plain_dtype(name: str) -> np.dtype[Any]:
    """A dtype that holds no pointers."""
    if len(name) > 32 or name[:1] not in "<>|" or name[1:2] not in "biufcSUMm" or "," in name:
        raise ProtocolError(f"{name[:32]!r} is not a plain dtype")
    try:
        return np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        raise ProtocolError(f"{name!r} is not a dtype") from None


def _to_plain(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(_ARRAY, pack((value.dtype.str, value.shape, value.tobytes())))
    if isinstance(value, np.generic):
        return value.item()
    if dataclasses.is_dataclass(value):
        return vars(value)
    if isinstance(value, types.MappingProxyType):
        return dict(value)
    raise TypeError(f"{type(value).__name__} is not plain data")


def _from_extension(code: int, data: bytes) -> object:
    if code != _ARRAY:
        raise ValueError(f"unknown extension type {code}")
    limits = _limits(_ARRAY_ITEMS) if len(data) > _SMALL_ARRAY_BYTES else {}
    name, shape, content = msgpack.unpackb(data, **limits)
    return np.frombuffer(bytearray(memoryview(content)), plain_dtype(str(name))).reshape(shape)


@functools.cache
def parser(kind: Any) -> _Parser:
    """Builds a value of the annotated type from plain data. Unknown fields are ignored."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda value: value
    if kind == Indices:
        return _guard(
            "indices", lambda v: type(v) is np.ndarray and v.ndim == 1 and v.dtype == "i8"
        )
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _dataclass_parser(kind)
    if origin in (typing.Union, types.UnionType):
        (present,) = (parser(option) for option in arguments if option is not type(None))
        return lambda value: None if value is None else present(value)
    if origin is typing.Literal:
        return _guard(f"one of {arguments}", lambda v: type(v) is str and v in arguments)
    if origin in (list, tuple):
        item, series = parser(arguments[0]), parser(list)
        return lambda value: origin(map(item, series(value)))
    if origin is dict:
        key, item, table = parser(arguments[0]), parser(arguments[1]), parser(dict)
        return lambda value: {key(name): item(entry) for name, entry in table(value).items()}
    allowed = (int, float) if kind is float else (kind,)
    return _guard(kind.__name__, lambda value: type(value) in allowed)


def _guard(expected: str, fits: Callable[[Any], bool]) -> _Parser:
    def parse(value: Any) -> Any:
        if not fits(value):
            raise ProtocolError(f"a message holds {type(value).__name__} in place of {expected}")
        return value

    return parse


def _dataclass_parser(kind: type) -> _Parser:
    members = {name: parser(hint) for name, hint in typing.get_type_hints(kind).items()}
    table = parser(dict)

    def parse(value: Any) -> Any:
        known = {name: members[name](x) for name, x in table(value).items() if name in members}
        try:
            return kind(**known)
        except TypeError as error:
            raise ProtocolError(f"a message is incomplete: {error}") from None

    return parse
