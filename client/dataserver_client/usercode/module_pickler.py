"""Pickles an object for a worker that has the user's modules from a snapshot."""

import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from dataserver_client.usercode import long_lists, snapshot_reader
from dataserver_client.usercode.handles import Reducers
from dataserver_client.usercode.modules import (
    MAIN,
    UserModule,
    attributes_of,
    cells_of,
    is_cached_function,
    is_importable,
    is_users,
    namespace_of,
)
from dataserver_client.usercode.pickles import Code, ObjectPickler, reduce_cached
from dataserver_client.usercode.snapshot import CopiedValue
from dataserver_client.usercode.uses import names_in

_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__dict__")
_FEW = 64


class ObjectCopies(Protocol):
    """What a pickler needs of the snapshot that is being taken."""

    reducers: Reducers
    location: tuple[tuple[str, ...], str]
    modules: dict[str, UserModule]
    shared: dict[int, Any]
    constants: Callable[[str], dict[int, tuple[str, str]]]

    def copy(self, value: object) -> CopiedValue | None: ...


class TooLarge(Exception):
    """A global that the loader's code does not name is too large to copy."""


class _Call:
    """Unpickling this object makes the call, and gives its result."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _LimitedFile(io.BytesIO):
    def __init__(self, limit: int) -> None:
        self._room = limit

    def count(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise TooLarge

    def write(self, content: Any) -> int:
        self.count(memoryview(content).nbytes)
        return super().write(content)


class ModulePickler(ObjectPickler):
    """Pickles the user's modules by name, and their globals as references to shared copies.

    `limit` is the most bytes that the pickle may take. `defined` is the global that is being
    copied, if the object is one.
    """

    def __init__(self, copies: ObjectCopies, limit: int | None, defined: Any = None) -> None:
        super().__init__(copies.reducers)
        self.replace = self._replace
        self._copies = copies
        self._long: dict[int, Any] = {}
        self._replacements: dict[int, _Call | None] = {}
        # A definition from a module whose code is not run must bring its nested ones along.
        home = copies.modules.get(defined.__module__) if _is_definition(defined) else None
        self._copied_module = home.name if home and not home.code else None
        if limit is not None:
            self.file = _LimitedFile(limit)

    def importable(self, name: str | None) -> bool:
        return name in self._copies.modules or super().importable(name)

    def location(self) -> tuple[tuple[str, ...], str]:
        return self._copies.location

    def dump(self, value: object, label: str, buffer_callback: Any = None) -> Code:
        def counted(buffer: pickle.PickleBuffer) -> Any:
            self._count_bytes(buffer.raw().nbytes)
            return buffer_callback(buffer) if buffer_callback else True

        self._find_long_lists([value])
        return super().dump(value, label, counted)

    def reduce(self, item: Any) -> Any:
        kind = type(item)
        if kind is types.FunctionType:
            if self._has_scope_in_worker(item) and (
                item.__module__ == self._copied_module or not _is_found(item)
            ):
                self.uses.note(item)
                return _reduce_function(item)
            if item.__globals__.get("__name__") in MAIN or not _is_found(item):
                names = names_in(item.__code__).globals
                held = [*map(item.__globals__.get, names), *(x for _, x in cells_of(item))]
                self._find_long_lists(held)
        elif _is_definition(item) and item.__module__ == self._copied_module:
            from cloudpickle.cloudpickle import _dynamic_class_reduce

            self.uses.note(item)
            return reduce_cached(item) if is_cached_function(item) else _dynamic_class_reduce(item)
        elif kind is TypeVar and item.__module__ in self._copies.modules:
            if not self._copies.modules[item.__module__].code:
                return TypeVar, (item.__name__,)
        elif str(kind.__module__).startswith("torch") and hasattr(kind, "is_cpu"):
            self._count_bytes(item.nelement() * item.element_size() if item.is_cpu else sys.maxsize)
        elif not hasattr(kind, "__setstate__"):  # a `__setstate__` might insist on a real list
            self._find_long_lists(attributes_of(item).values())
        reduced = super().reduce(item)
        return self._reduce_constant(item) if reduced is NotImplemented else reduced

    def _reduce_constant(self, item: Any) -> Any:
        """A library's own object, such as a sentinel or `os.environ`, must stay that object."""
        kind = type(item)
        package = str(kind.__module__).partition(".")[0]
        stateless = kind.__dictoffset__ and not attributes_of(item)
        if kind is object or (kind is type and _is_nameless_extension(item)):
            package = ""
        elif _is_definition(item) or package == "builtins":
            return NotImplemented
        elif package not in sys.stdlib_module_names and not stateless:
            return NotImplemented  # the script may have changed it, so a copy is better
        place = self._copies.constants(package).get(id(item))
        return (snapshot_reader.find_named, place) if place else NotImplemented

    def _has_scope_in_worker(self, function: types.FunctionType) -> bool:
        name = function.__globals__.get("__name__")
        found = namespace_of(sys.modules.get(str(name))) is function.__globals__
        return found and self._importable(name)

    def _count_bytes(self, size: int) -> None:
        if isinstance(self.file, _LimitedFile):
            self.file.count(size)

    def _find_long_lists(self, values: Any, depth: int = 2) -> None:
        for value in list(values):
            kind = type(value)
            if kind in (list, tuple) and len(value) >= long_lists.LONG:
                self._count_bytes(sys.maxsize)
                self._long[id(value)] = value
            elif depth and kind in (list, tuple, dict) and len(value) <= _FEW:
                self._find_long_lists(value.values() if kind is dict else value, depth - 1)

    def _replace(self, item: Any) -> _Call | None:
        number = id(item)
        if number not in self._copies.shared and number not in self._long:
            return None
        if number not in self._replacements:
            self._replacements[number] = None
            if number in self._copies.shared and (copied := self._copies.copy(item)):
                self._replacements[number] = _Call(snapshot_reader.copy_numbered, copied.number)
            elif number in self._long and (packed := long_lists.pack(item)):
                self._replacements[number] = _Call(long_lists.LongList, *packed)
        return self._replacements[number]


def is_named(value: Any, modules: Mapping[str, UserModule]) -> bool:
    """Whether it is a function or class that a worker's import defines as well."""
    if not _is_definition(value) or not _is_found(value):
        return False
    name = value.__module__
    if name in modules:
        return modules[name].code is not None
    file = namespace_of(sys.modules[name]).get("__file__")
    return name not in MAIN and (not is_users(name, file) if file else is_importable(name))


def _is_definition(value: Any) -> bool:
    return issubclass(type(value), type | types.FunctionType) or is_cached_function(value)


def _is_nameless_extension(kind: type) -> bool:
    """Whether the class wrongly claims to be in `builtins`, as `lmdb.Environment` does."""
    return (
        kind.__module__ == "builtins" and kind not in vars(types).values() and not _is_found(kind)
    )


def _is_found(definition: Any) -> bool:
    """Whether the definition's own module and name lead to it."""
    found: Any = sys.modules.get(str(definition.__module__))
    for name in getattr(definition, "__qualname__", "").split("."):
        found = attributes_of(found).get(name)
    return found is definition


def _reduce_function(function: types.FunctionType) -> Any:
    """Pickle a function by value but with its module's globals, which cloudpickle would copy."""
    names = (*_FUNCTION_ATTRIBUTES, "__defaults__", "__kwdefaults__")
    state = {name: getattr(function, name) for name in names}, dict(cells_of(function))
    arguments = function.__code__, function.__globals__["__name__"]
    return _empty_function, arguments, state, None, None, _fill_function


def _empty_function(code: types.CodeType, module: str) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_function(function: Any, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    for name, value in state[0].items():
        setattr(function, name, value)
    for number, value in state[1].items():
        function.__closure__[number].cell_contents = value
