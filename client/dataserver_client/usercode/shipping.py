"""Carries a user's Python to the workers as opaque bytes, and objects from it back again."""

import functools
import importlib
import io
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

# Classes that travel by value, by their keys: as this process has them, and those that it received.
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_received: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Code:
    """A pickled object and where its imports are found; with no pickle, a "module:name"."""

    label: str
    pickled: bytes = field(default=b"", repr=False)
    search: tuple[str, ...] = field(default=(), repr=False)
    folder: str = field(default="", repr=False)

    def enter(self) -> None:
        """Make relative paths mean what they did in the trainer."""
        if self.folder and os.path.isdir(self.folder):
            os.chdir(self.folder)

    def load(self, buffers: Sequence[Any] = ()) -> Any:
        """This runs the user's code, so it is for workers only."""
        self.enter()
        sys.path[:0] = [entry for entry in self.search if entry not in sys.path]
        importlib.invalidate_caches()
        if not self.pickled:
            return pkgutil.resolve_name(self.label)
        unpickler = pickle.Unpickler(io.BytesIO(self.pickled), buffers=buffers)
        value = unpickler.load()
        for kind, key in unpickler.load().items():
            _received[kind] = key
            _classes.setdefault(key, kind)
        return value


def code_of(what: str, value: Any) -> Code:
    """A callable or a "module:name" as Code. Nothing is imported or run."""
    if isinstance(value, Code):
        return value
    if isinstance(value, str):
        module, _, name = value.partition(":")
        if all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
            return Code(value, search=_search_path())
    elif callable(value):
        return ship(value)
    raise UsageError(f'{what} must be a callable, or its name as "module:name", not {value!r:.200}')


def label_of(value: object) -> str:
    value = value.func if isinstance(value, functools.partial) else value
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.MethodType):
        return value.__name__
    return type(value).__name__


def ship(value: object, label: str = "", aside: Callable[[Any], bool] | None = None) -> Code:
    """`aside` is pickle's `buffer_callback`: what it keeps must be given to `Code.load`."""
    import cloudpickle

    label = label or label_of(value)
    reducers, importable = Reducers(), functools.cache(_importable)
    classes: dict[type, str] = {}
    by_value = set(cloudpickle.list_registry_pickle_by_value())
    lent: list[types.ModuleType] = []

    def reduce(item: Any) -> Any:
        if isinstance(item, types.CodeType):  # cloudpickle drops the file that a traceback names
            return marshal.loads, (marshal.dumps(item),)
        if not isinstance(item, type | types.FunctionType | types.ModuleType):
            return reducers(item)
        name = item.__name__ if isinstance(item, types.ModuleType) else item.__module__
        if not importable(name) and name not in by_value and name in sys.modules:
            by_value.add(name)
            cloudpickle.register_pickle_by_value(sys.modules[name])
            lent.append(sys.modules[name])
        if isinstance(item, type) and (name in by_value or "<locals>" in item.__qualname__):
            classes[item] = class_key(item)
        return NotImplemented

    file = io.BytesIO()
    pickler = _pickler()(file, reduce, aside)
    try:
        pickler.dump(value)
        pickler.dump(dict(classes))
    except Exception as error:
        raise UsageError(
            f"{label} cannot be sent to the workers: {error}. Create that part on first use, or "
            "for a dataset pass a function that builds it"
        ) from error
    finally:
        for module in lent:
            cloudpickle.unregister_pickle_by_value(module)
    _classes.update({key: kind for kind, key in classes.items()})
    return Code(label, file.getvalue(), _search_path(), os.getcwd())


def _search_path() -> tuple[str, ...]:
    return tuple(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))


def class_key(kind: type) -> str:
    return _received.get(kind) or f"{kind.__module__}:{kind.__qualname__}"


def find_class(key: str) -> Any:
    """The trainer's own class, of which a worker may have had a copy. It may import."""
    return _classes.get(key) or pkgutil.resolve_name(key)


def ship_back(value: object) -> bytes:
    """Classes that came by value return by name: a copy would overwrite the trainer's methods."""

    def reduce(item: Any) -> Any:
        known = isinstance(item, type) and item in _received
        return (find_class, (_received[item],)) if known else NotImplemented

    file = io.BytesIO()
    _pickler()(file, reduce).dump(value)
    return file.getvalue()


@functools.cache
def _pickler() -> Any:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def __init__(self, file: Any, reduce: Callable[[Any], Any], aside: Any = None) -> None:
            super().__init__(file, protocol=5, buffer_callback=aside)
            self._reduce = reduce

        def reducer_override(self, item: Any) -> Any:
            reduced = self._reduce(item)
            return super().reducer_override(item) if reduced is NotImplemented else reduced

    return Pickler


def _importable(name: str | None) -> bool:
    """Whether importing this name afresh gives the module that this process has under it."""
    module = sys.modules.get(name or "")
    if name is None or module is None:
        return True
    if name in ("__main__", "__mp_main__"):
        return False
    top = name.partition(".")[0]
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    file = getattr(module, "__file__", None)
    if not isinstance(file, str):
        return spec is not None
    if not file.endswith(".py") or (spec is not None and spec.origin == "frozen"):
        return True
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    file = os.path.abspath(file) + os.sep
    return any(file.startswith(os.path.abspath(place) + os.sep) for place in places if place)
