"""Packs plain data and arrays as msgpack, and parses untrusted plain data into typed messages."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from dataserver_client.common.schema import Indices
from dataserver_client.errors import ProtocolError

_ARRAY = 1
_ARRAY_ITEMS = 128  # its dtype, its axes and its bytes
_SMALL_ARRAY_BYTES = 64 << 10
_FIRST_BYTES = 4096  # the library's default is so large that each message would cost a system call
_INT64 = np.dtype(np.int64)
_SCALARS: dict[Any, set[type]] = {int: {int}, float: {int, float}, bool: {bool}, str: {str}}
_Parser = Callable[[Any], Any]

# This marks a field, by typing.Annotated, whose value seldom changes. A repeated value is parsed
# only once.
RECURRING = "recurring"


def pack(value: object) -> bytes:
    # Surrogates stand for the bytes of file names that are not UTF-8.
    packer = msgpack.Packer(
        default=_to_plain, unicode_errors="surrogatepass", buf_size=_FIRST_BYTES
    )
    packed: bytes = packer.pack(value)
    return packed


def unpack(data: Any, most_items: int | None = None) -> Any:
    """`most_items` limits an untrusted message, since one byte can unpack to a 56-byte list."""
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


@functools.lru_cache(64)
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
        content = _array_head(value.dtype, value.shape, value.nbytes) + value.tobytes()
        return tuple.__new__(msgpack.ExtType, (_ARRAY, content))  # its own checks are slow
    if hasattr(value, "__dataclass_fields__"):
        return vars(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, types.MappingProxyType):
        return dict(value)
    raise TypeError(f"{type(value).__name__} is not plain data")


@functools.lru_cache(64)
def indices_head(count: int) -> bytes:
    """The msgpack of an array of `count` indices, up to where its bytes begin."""
    size = count * _INT64.itemsize
    head = _array_head(_INT64, (count,), size)
    return b"\xc9" + (len(head) + size).to_bytes(4, "big") + bytes([_ARRAY]) + head


@functools.lru_cache(64)
def _array_head(dtype: np.dtype[Any], shape: tuple[int, ...], size: int) -> bytes:
    """The msgpack of (dtype, shape, content), up to where the content's bytes begin."""
    return pack((dtype.str, shape, None))[:-1] + b"\xc6" + size.to_bytes(4, "big")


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
            "indices", lambda v: type(v) is np.ndarray and v.ndim == 1 and v.dtype == _INT64
        )
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _dataclass_parser(kind)
    if origin is typing.Annotated:
        return _remembering(parser(arguments[0]))
    if origin in (typing.Union, types.UnionType):
        (present,) = (parser(option) for option in arguments if option is not type(None))
        return lambda value: None if value is None else present(value)
    if origin is typing.Literal:
        return _guard(f"one of {arguments}", lambda v: type(v) is str and v in arguments)
    if origin in (list, tuple):
        item, series = parser(arguments[0]), parser(list)
        return lambda value: origin(map(item, series(value)))
    if origin is dict:
        return _dict_parser(*arguments)
    allowed = _SCALARS.get(kind, {kind})
    return _guard(kind.__name__, lambda value: type(value) in allowed)


def _guard(expected: str, fits: Callable[[Any], bool]) -> _Parser:
    def parse(value: Any) -> Any:
        if not fits(value):
            raise ProtocolError(f"a message holds {type(value).__name__} in place of {expected}")
        return value

    return parse


def _remembering(parse: _Parser) -> _Parser:
    latest: tuple[Any, Any] = object(), None

    def parse_unless_repeated(value: Any) -> Any:
        nonlocal latest
        plain, parsed = latest
        if value != plain:
            parsed = parse(value)
            latest = value, parsed
        return parsed

    return parse_unless_repeated


def _dict_parser(key_kind: Any, item_kind: Any) -> _Parser:
    key, item, table = parser(key_kind), parser(item_kind), parser(dict)
    keys, items = (_SCALARS.get(kind, set()).issuperset for kind in (key_kind, item_kind))

    def parse(value: Any) -> Any:
        if type(value) is dict and keys(map(type, value)) and items(map(type, value.values())):
            return value
        return {key(name): item(entry) for name, entry in table(value).items()}

    return parse


def _dataclass_parser(kind: type) -> _Parser:
    hints = typing.get_type_hints(kind, include_extras=True)
    members = {name: (_unchanged_types(hint), parser(hint)) for name, hint in hints.items()}
    empty = {field.name for field in dataclasses.fields(kind) if field.default == ()}
    table = parser(dict)

    def parse(value: Any) -> Any:
        known = {}
        try:
            for name, given in (value if type(value) is dict else table(value)).items():
                if (member := members.get(name)) is None:
                    continue
                if type(given) in member[0]:
                    known[name] = given
                elif type(given) is not list or given or name not in empty:
                    known[name] = member[1](given)
            return kind(**known)
        except (TypeError, ValueError) as error:
            raise ProtocolError(f"a message is incomplete: {error}") from None

    return parse


def _unchanged_types(hint: Any) -> set[type]:
    """The types of plain values that a field takes as they are, which saves a call for each."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = typing.get_args(hint) if is_union else (hint,)
    return set().union(*({x} if x is type(None) else _SCALARS.get(x, ()) for x in options))
