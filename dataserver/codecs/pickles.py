"""Reads pickles of plain data and NumPy arrays, without the `pickle` module.

The opcodes are interpreted here. No name in a pickle is ever imported or called: the few that are
allowed stand for functions of this file. Memory and time grow only with the pickle's length, but
the result may hold one list many times, or hold itself.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataserver.codecs.plain import array_of, as_text, plain_dtype
from dataserver_client.errors import BadRecordError

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MAX_OPCODES = 1 << 20  # each can make an object of some 100 bytes


def is_pickle(head: bytes) -> bool:
    """Protocols 2 to 5, told from the first bytes alone."""
    return len(head) > 2 and head[0] == 0x80 and 2 <= head[1] <= 5


def read_pickle(content: bytes) -> Any:
    """Raises BadRecordError for a damaged pickle, and for one that needs any code."""
    try:
        return _PickleInterpreter(len(content)).run(content)
    except (ValueError, TypeError, LookupError, OverflowError, AttributeError) as error:
        raise BadRecordError(f"it is a damaged pickle: {str(error)[:200]}") from None


@dataclass
class _PendingBuild:
    """A dtype or an array, which a later BUILD completes."""

    finish: Callable[[Any], Any]
    value: Any = None


class _PickleInterpreter:
    def __init__(self, length: int) -> None:
        self._stack: list[Any] = []
        self._below: list[list[Any]] = []  # the stack under each mark
        self._memo: dict[int, Any] = {}
        self._copy_budget = 2 * length  # in bytes; a pickle can use one string many times

    def run(self, content: bytes) -> Any:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
            if count > _MAX_OPCODES:
                raise BadRecordError("its pickle has over a million parts; store them as an array")
            self._step(opcode.name, argument)
        (result,) = self._stack
        return result

    def _step(self, name: str, argument: Any) -> None:
        stack = self._stack
        if name in _LITERALS:
            stack.append(argument)
        elif name in ("MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT"):
            self._memo[len(self._memo) if argument is None else _key(argument)] = stack[-1]
        elif name in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER"):
            pass
        elif name in _TUPLES:
            stack.append(tuple(self._last(_TUPLES[name])))
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name == "MARK":
            self._below.append(stack)
            self._stack = []
        elif name == "TUPLE":
            items = self._marked()
            self._stack.append(tuple(items))
        elif name in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if name == "EMPTY_LIST" else {})
        elif name in ("APPEND", "APPENDS"):
            items = self._last(1) if name == "APPEND" else self._marked()
            list.extend(self._stack[-1], items)
        elif name in ("SETITEM", "SETITEMS"):
            items = self._last(2) if name == "SETITEM" else self._marked()
            dict.update(self._stack[-1], zip(map(_key, items[::2]), items[1::2], strict=True))
        elif name in ("GET", "BINGET", "LONG_BINGET"):
            kept = self._memo[argument]
            stack.append(kept.value if isinstance(kept, _PendingBuild) else kept)
        elif name in ("BINSTRING", "SHORT_BINSTRING"):  # Python 2's str
            stack.append(argument.encode("latin-1"))
        elif name == "BYTEARRAY8":
            stack.append(bytes(argument))
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            path = argument.split(" ", 1) if name == "GLOBAL" else self._last(2)
            stack.append(self._safe_global(".".join(path)))
        elif name == "REDUCE":
            function, arguments = self._last(2)  # only what _safe_global returns is callable
            if not isinstance(arguments, tuple):
                raise TypeError("a call has no arguments")
            stack.append(function(*arguments))
        elif name == "BUILD":
            pending, state = self._last(2)
            pending.value = pending.finish(state)
            stack.append(pending.value)
        else:
            raise _refused(f"the instruction {name}")

    def _last(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        items, self._stack = self._stack, self._below.pop()
        return items

    def _safe_global(self, name: str) -> Callable[..., Any]:
        match name.replace("numpy.core.", "numpy._core.").replace("__builtin__.", "builtins."):
            case "numpy.ndarray" | "numpy._core.multiarray._reconstruct":
                return lambda *_: _PendingBuild(_array_from_state)
            case "numpy.dtype":
                return _dtype
            case "numpy._core.numeric._frombuffer":
                return _array_from_buffer
            case "numpy._core.multiarray.scalar":
                return self._scalar
            case "_codecs.encode" | "builtins.bytes" | "builtins.bytearray":
                return self._bytes
            case "collections.OrderedDict":
                return dict
        raise _refused(ascii(name[:100]))

    def _bytes(self, text: str | bytes = b"", encoding: str = "latin1") -> bytes:
        """How protocol 2 spells bytes."""
        if isinstance(text, bytes):
            return text
        if encoding not in ("latin1", "latin-1"):
            raise _refused("a text codec")
        self._spend(len(text))
        return text.encode("latin-1")

    def _scalar(self, dtype: Any, data: bytes) -> Any:
        self._spend(len(data))
        if dtype.kind == "U":
            return data.decode("utf-32-be" if dtype.byteorder == ">" else "utf-32-le")
        return data if dtype.kind == "S" else array_of(data, dtype, ())

    def _spend(self, size: int) -> None:
        self._copy_budget -= size
        if self._copy_budget < 0:
            raise BadRecordError("its pickle would unpack to far more than its own size")


def _refused(what: str) -> BadRecordError:
    return BadRecordError(
        f"its pickle needs {what}, and only plain data and NumPy arrays are unpickled, since "
        "anything else can run code"
    )


def _key(key: Any) -> Any:
    """Check a dict's key. Hashing other types can take forever, or be made to collide."""
    if isinstance(key, str | bytes) or (isinstance(key, int) and key.bit_length() <= 60):
        return key
    raise BadRecordError("its pickle has a dict whose keys are not text or small whole numbers")


def _dtype(code: Any, *_: Any) -> _PendingBuild:
    return _PendingBuild(lambda state: plain_dtype(as_text(state[1]) + as_text(code)))


def _array_from_state(state: Any) -> Any:
    _, shape, dtype, fortran, data = state
    return array_of(data, dtype, shape[::-1]).T if fortran else array_of(data, dtype, shape)


def _array_from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    if order == "F":
        return array_of(data, dtype, shape[::-1]).T
    array = array_of(data, dtype, shape)
    if axes is None:
        return array
    if not all(isinstance(axis, int) for axis in axes[:65]):
        raise TypeError("an array's axes make no sense")
    return np.transpose(array, axes)
