"""Pickles a user's Python for the workers, and its results for the trainer."""

import collections
import contextlib
import copyreg
import ctypes
import functools
import importlib
import io
import itertools
import marshal
import os
import pickle
import pkgutil
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dataserver_client.errors import UsageError
from dataserver_client.usercode.handles import Reducers
from dataserver_client.usercode.modules import (
    attributes_of,
    cells_of,
    is_cached_function,
    is_importable,
    is_users,
)
from dataserver_client.usercode.refusals import DROP_IN
from dataserver_client.usercode.shared_memory import SharedError
from dataserver_client.usercode.uses import Uses, names_in

_SEARCHED = 20_000
_MARSHAL_VERSION = 2  # later versions give bytes that depend on reference counts
_IMPORT_STATE = ("__builtins__", "__loader__", "__spec__")

# These hold the classes that are pickled by value: this process's own, and the copies it received.
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_received: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


class KeepAlive(list[object]):
    """Objects that the trainer must keep alive while workers use their memory. None is sent."""

    original: object = None  # what was pickled, if that was done before the Loader was made

    def __reduce__(self) -> tuple[Any, ...]:
        return KeepAlive, ()


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, value: Any) -> Any:
        """Persistent ids are only used to pickle one object in the place of another."""
        return value


@dataclass(frozen=True)
class Code:
    """A pickled object and its import path. With no pickle, `label` is a "module:name"."""

    label: str
    pickled: bytes = field(default=b"", repr=False)
    search: tuple[str, ...] = field(default=(), repr=False)
    folder: str = field(default="", repr=False)
    # These two are for the trainer, so a description leaves them out.
    uses: Any = field(default=None, repr=False, compare=False)
    held: Any = field(default=None, repr=False, compare=False)

    def enter(self) -> None:
        """Make relative paths mean what they did in the trainer."""
        if self.folder and os.path.isdir(self.folder):
            os.chdir(self.folder)

    def load(self, buffers: Sequence[Any] = ()) -> Any:
        """Return the object. This runs the user's code, so only workers may call it."""
        self.enter()
        sys.path[:0] = [entry for entry in self.search if entry not in sys.path]
        importlib.invalidate_caches()
        if not self.pickled:
            return pkgutil.resolve_name(self.label)
        unpickler = _Unpickler(io.BytesIO(self.pickled), buffers=buffers)
        value = unpickler.load()
        for kind, key in unpickler.load().items():
            _received[kind] = key
            _classes.setdefault(key, kind)
        # A copy's `__del__` would clean up what the trainer still uses, such as a temporary file.
        # The extra reference keeps it from running, even when the interpreter exits.
        with contextlib.suppress(EOFError):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(unpickler.load()))
        return value


def code_of(what: str, value: Any, pickler: "ObjectPickler | None" = None) -> Code:
    """Turn a callable or a "module:name" into Code. Nothing is imported or run."""
    if isinstance(value, Code):
        return value
    if isinstance(value, str):
        module, _, name = value.partition(":")
        if all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
            return Code(value, search=search_path())
    elif callable(value):
        code = pickle_code(value, pickler=pickler)
        code.held.original = None if pickler else value
        return code
    raise UsageError(f'{what} must be a callable, or its name as "module:name", not {value!r:.200}')


def is_stale(code: Code) -> bool:
    """Whether the object that `code_of` copied, or a global that it names, has changed since."""
    if (original := getattr(code.held, "original", None)) is None:
        return False
    try:
        return pickle_code(original).pickled != code.pickled
    except UsageError:
        return True


def label_of(value: object) -> str:
    value = value.func if isinstance(value, functools.partial) else value
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.MethodType):
        return value.__name__
    return type(value).__name__


def pickle_code(
    value: object,
    label: str = "",
    buffer_callback: Callable[[Any], bool] | None = None,
    pickler: "ObjectPickler | None" = None,
) -> Code:
    """Pickle an object, or raise a UsageError that names the part that cannot be pickled.

    The buffers that `buffer_callback` keeps out of the pickle must be given to `Code.load`.
    """
    label, pickler = label or label_of(value), pickler or ObjectPickler()
    try:
        return pickler.dump(value, label, buffer_callback)
    except Exception as error:
        part = _path_to(pickler.latest, value)
        advice = (
            "Create that part on first use, or for a dataset pass a function that builds it"
            if not isinstance(error, SharedError)
            else f"Or use {DROP_IN}"
        )
        raise UsageError(
            f"{label} cannot be sent to the workers{part and f' because of {part}'}: {error}. "
            + advice
        ) from error


class ObjectPickler:
    """Makes one pickle. Whatever a worker cannot import is pickled by value."""

    def __init__(self, reducers: Reducers | None = None) -> None:
        self.reducers = reducers or Reducers()
        self.uses = Uses()
        self.file = io.BytesIO()
        self.replace: Callable[[Any], Any] | None = None  # gives an object's persistent id
        self.latest: object = None  # the object that a failure is about
        self._importable = functools.cache(self.importable)
        self._classes: dict[type, str] = {}
        self._with_finalizers: list[object] = []
        self._registered: list[types.ModuleType] = []

    def importable(self, name: str | None) -> bool:
        return is_importable(name)

    def dump(self, value: object, label: str, buffer_callback: Any = None) -> Code:
        import cloudpickle

        self._by_value = set(cloudpickle.list_registry_pickle_by_value())
        inner = _cloudpickler()(self.file, self.reduce, buffer_callback, self.replace)
        try:
            inner.dump(value)
            inner.dump(dict(self._classes))
            if self._with_finalizers:
                inner.dump(list(self._with_finalizers))
        finally:
            for module in self._registered:
                cloudpickle.unregister_pickle_by_value(module)
        _classes.update({key: kind for kind, key in self._classes.items()})
        held = KeepAlive(self.reducers.shared.held)
        return Code(label, self.file.getvalue(), *self.location(), self.uses, held)

    def location(self) -> tuple[tuple[str, ...], str]:
        return search_path(), os.getcwd()

    def reduce(self, item: Any) -> Any:
        import cloudpickle

        self.latest, kind = item, type(item)
        self.uses.note(item)
        if kind is types.CodeType:  # cloudpickle drops the file that a traceback names
            return _reduce_code(item)
        if is_cached_function(item) and not self._importable(item.__module__):
            return reduce_cached(item)
        if kind is types.ModuleType and _is_superseded(item):
            return (
                kind,
                (item.__name__,),
                {k: v for k, v in vars(item).items() if k not in _IMPORT_STATE},
            )
        if not issubclass(kind, type | types.FunctionType | types.ModuleType):
            if type(getattr(kind, "__del__", None)) is types.FunctionType:
                self._with_finalizers.append(item)
            reduced = self.reducers(item)
            return _reduce_forwarding(item) if reduced is NotImplemented else reduced
        name = item.__name__ if issubclass(kind, types.ModuleType) else item.__module__
        if not self._importable(name) and name not in self._by_value and name in sys.modules:
            self._by_value.add(name)
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self._registered.append(sys.modules[name])
        if issubclass(kind, type) and (name in self._by_value or "<locals>" in item.__qualname__):
            self._classes[item] = class_key(item)
            # Pickling an instance caches this on its class, which would make `is_stale` true.
            vars(copyreg)["_slotnames"](item)
        return NotImplemented


def _reduce_code(code: types.CodeType) -> Any:
    """Python 3.14 keeps slices among the constants, and `_MARSHAL_VERSION` cannot write those."""
    apart = {place: x for place, x in enumerate(code.co_consts) if _has_slice(x)}
    if not apart:
        return marshal.loads, (marshal.dumps(code, _MARSHAL_VERSION),)
    rest = tuple(None if place in apart else x for place, x in enumerate(code.co_consts))
    return _with_constants, (code.replace(co_consts=rest), apart)


def _has_slice(constant: object) -> bool:
    parts = constant.co_consts if isinstance(constant, types.CodeType) else constant
    return any(map(_has_slice, parts)) if isinstance(parts, tuple) else isinstance(parts, slice)


def _with_constants(code: types.CodeType, constants: dict[int, Any]) -> types.CodeType:
    merged = tuple(constants.get(place, x) for place, x in enumerate(code.co_consts))
    return code.replace(co_consts=merged)


def _is_superseded(module: types.ModuleType) -> bool:
    """Whether another module now has its name, as when a sweep imports each trial's own code."""
    name, file = module.__name__, vars(module).get("__file__")
    return sys.modules.get(name, module) is not module and is_users(name, file)


def reduce_cached(function: Any) -> Any:
    return _cached, (function.__wrapped__, function.cache_parameters())


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_forwarding(item: Any) -> Any:
    """Keep unpickling from looking up `__setstate__`, which breaks most `__getattr__` methods."""
    kind: Any = type(item)
    plain = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    if not plain or not hasattr(kind, "__getattr__") or hasattr(kind, "__setstate__"):
        return NotImplemented
    reduced = item.__reduce_ex__(5)
    return (*reduced, _set_attributes) if type(reduced[2]) is dict else reduced


def _set_attributes(item: object, attributes: dict[str, Any]) -> None:
    object.__getattribute__(item, "__dict__").update(attributes)


def _path_to(part: object, whole: object) -> str:
    """Return the path as a user would write it, or "" if a short search does not find the part."""
    waiting, seen = collections.deque([("", whole)]), {id(whole)}
    while waiting and len(seen) < _SEARCHED:
        path, value = waiting.popleft()
        if value is part:
            return path.lstrip(".")
        members: dict[str, Any] = {f".{name}": x for name, x in attributes_of(value).items()}
        if type(value) in (dict, list, tuple):
            pairs = value.items() if type(value) is dict else enumerate(value)  # type: ignore[arg-type]
            members = {f"[{key!r}]": x for key, x in itertools.islice(pairs, 64)}
        elif type(value) is types.FunctionType:
            code, scope, path = value.__code__, value.__globals__, ""
            members = {name: scope[name] for name in names_in(code).globals & scope.keys()}
            members |= {code.co_freevars[number]: x for number, x in cells_of(value)}
        elif issubclass(type(value), types.ModuleType):
            continue
        members[".__class__"] = type(value)
        waiting += [(path + name, x) for name, x in members.items() if id(x) not in seen]
        seen.update(map(id, members.values()))
    return ""


def search_path() -> tuple[str, ...]:
    return tuple(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))


def class_key(kind: type) -> str:
    return _received.get(kind) or f"{kind.__module__}:{kind.__qualname__}"


def find_class(key: str) -> Any:
    """Return the trainer's class for a worker's copy of it. This may import a module."""
    return _classes.get(key) or pkgutil.resolve_name(key)


def pickle_result(value: object) -> bytes:
    """Pickle received classes by name, since a copy would overwrite the trainer's methods."""

    def reduce(item: Any) -> Any:
        known = isinstance(item, type) and item in _received
        return (find_class, (_received[item],)) if known else NotImplemented

    file = io.BytesIO()
    _cloudpickler()(file, reduce).dump(value)
    return file.getvalue()


@functools.cache
def _cloudpickler() -> Any:
    import cloudpickle

    class HookedPickler(cloudpickle.Pickler):  # type: ignore[misc]
        def __init__(
            self,
            file: Any,
            reduce: Callable[[Any], Any],
            buffer_callback: Any = None,
            replace: Any = None,
        ) -> None:
            if replace:
                self.persistent_id = replace
            super().__init__(file, protocol=5, buffer_callback=buffer_callback)
            self._reduce = reduce

        def reducer_override(self, item: Any) -> Any:
            reduced = self._reduce(item)
            return super().reducer_override(item) if reduced is NotImplemented else reduced

    return HookedPickler
