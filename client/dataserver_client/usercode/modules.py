"""Tells the user's own modules from libraries, and lists the state that each of them holds."""

import contextlib
import enum
import functools
import gc
import importlib.machinery
import importlib.util
import marshal
import os
import sys
import sysconfig
import time
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

# A path leads from a module to a value. Each step is an attribute's name, the number of a closure
# cell, a dict's key in a plain tuple, a CachedCall, or DISPATCH.
Path: TypeAlias = tuple[Any, ...]

DISPATCH = "registry"  # the implementations of a `functools.singledispatch` function
MAIN = ("__main__", "__mp_main__")
_NEVER_THE_USERS = ("dataserver", "dataserver_client", "torch", "torchvision", "numpy", "PIL")
_FUNCTION_PARTS = ("__defaults__", "__kwdefaults__")
_WRAPPERS: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
}
# sysconfig imports a module when it is first asked, so an import hook must not be the first to ask.
_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib"))
_PYC_HEADER_BYTES = 16
_MOST_CACHED_CALLS = 16  # a larger cache holds records, not settings
_PLAIN_LENGTH = 1024
_ATOMS = (type(None), bool, int, float, complex, types.EllipsisType)

_imported_ns = time.time_ns()
_loaded: dict[str, tuple[Any, types.CodeType]] = {}  # each module's spec, and the code found for it


class CachedCall(NamedTuple):
    """The step from a `functools.cache` function to the result that it holds for one call."""

    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


def is_plain(value: Any) -> bool:
    """Whether it is a small immutable value, whose identity does not matter."""
    kind = type(value)
    if kind in (str, bytes, tuple) and len(value) <= _PLAIN_LENGTH:
        return kind is not tuple or all(map(is_plain, value))
    return kind in _ATOMS


def is_cached_function(item: object) -> bool:
    return type(item) is functools._lru_cache_wrapper


def is_users(name: str, file: object) -> bool:
    """Whether a module lies outside the standard library and the installed packages."""
    if not isinstance(file, str) or name.partition(".")[0] in _NEVER_THE_USERS:
        return False
    levels = name.count(".") + os.path.basename(file).startswith("__init__.")
    # The name misleads if a module has renamed itself, as `_collections_abc` does.
    folders = file.rsplit(os.sep, levels + 1)[0], os.path.dirname(file)
    return not any(map(is_library_folder, folders))


@functools.cache
def is_library_folder(folder: str) -> bool:
    folder = os.path.realpath(folder)
    if {"site-packages", "dist-packages"} & set(folder.split(os.sep)):
        return True
    return (folder + os.sep).startswith(_STANDARD_LIBRARY + os.sep)


def namespace_of(module: object) -> dict[str, Any]:
    """Return a module's globals. Unlike `vars`, this does not make a lazy module load."""
    if not issubclass(type(module), types.ModuleType):
        return {}
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


def spelled(module: str, path: Path) -> str:
    """Return the path as a user would write it, for a message."""
    for step in path:
        if type(step) is CachedCall:
            module += "(...)"
        elif type(step) is not int:
            module += f"[{step[0]!r}]" if type(step) is tuple else f".{step}"
    return module


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_users_function(value: Any) -> bool:
    if type(value) is not types.FunctionType:
        return False
    name = str(value.__globals__.get("__name__"))
    return name in MAIN or is_users(name, value.__globals__.get("__file__"))


def changed_ns(file: str) -> int:
    """Return the file's ctime, since copying and unpacking may preserve its mtime."""
    return os.stat(file).st_ctime_ns


class UserModule:
    """The code and state of a user's module that the trainer has imported.

    A worker runs `code` and then sets `values`. If the trainer's code can no longer be found,
    `code` is None, and the functions and classes are among the values.
    """

    def __init__(self, name: str, namespace: dict[str, Any], importable: bool) -> None:
        self.name = name
        self.namespace = namespace
        self.file: str = os.path.abspath(namespace["__file__"])
        self.values: dict[Path, Any] = {}
        self.functions: dict[Path, types.FunctionType] = {}  # those that the code defines
        self.names: dict[Path, frozenset[str]] = {}  # the members of the module and its classes
        self.code: types.CodeType | None = None
        self._list_globals(runs=True)
        if importable:
            self.code = next(filter(self._is_loaded, self._versions()), None)
        if self.code:
            _loaded[name] = namespace.get("__spec__"), self.code
            return
        for table in (self.values, self.functions, self.names):
            table.clear()
        self._list_globals(runs=False)

    def _versions(self) -> Iterator[types.CodeType]:
        """Yield the code that the trainer may have loaded, the likeliest first."""
        spec, code = _loaded.get(self.name, (None, None))
        if code and spec is not None and spec is self.namespace.get("__spec__"):
            yield code
        with contextlib.suppress(OSError, SyntaxError, ValueError, ImportError):
            if code := _ReadOnlyLoader(self.name, self.file).get_code(self.name):
                yield code
        with contextlib.suppress(OSError, EOFError, ValueError):
            with open(importlib.util.cache_from_source(self.file), "rb") as cached:
                content = cached.read()
            if content.startswith(importlib.util.MAGIC_NUMBER):
                yield marshal.loads(content[_PYC_HEADER_BYTES:])

    def _is_loaded(self, code: types.CodeType) -> bool:
        """Whether the module's functions are those that this code defines."""
        if type(self.namespace.get("__loader__")) is not importlib.machinery.SourceFileLoader:
            # An import hook may have rewritten the code, so only the file's age can tell.
            return os.path.isfile(self.file) and changed_ns(self.file) < _imported_ns
        defined = _definitions(code)
        for path, function in self.functions.items():
            if function.__globals__ is self.namespace and function.__code__.co_filename[:1] != "<":
                versions = defined.get(function.__code__.co_qualname, [])
                if function.__code__ not in versions:
                    return False
                if len(versions) > 1:  # the import chooses one, perhaps by a setting
                    self.values[(*path, "__code__")] = function.__code__
        return True

    def _list_globals(self, runs: bool) -> None:
        members = dict(self.namespace)
        self.names[()] = frozenset(members)
        for name, value in members.items():
            if not name.isidentifier() or (is_special(name) and name != "__getattr__"):
                continue
            if not (runs and self._list_definition((name,), name, value)):
                self.values[(name,)] = value

    def _list_definition(self, path: Path, qualname: str, value: Any) -> bool:
        """List a function or class. Return False unless the code defines it under this name."""
        kind = type(value)
        if kind in _WRAPPERS:
            parts = [(part, x) for part in _WRAPPERS[kind] if (x := getattr(value, part))]
            return all(self._list_definition((*path, part), qualname, x) for part, x in parts)
        attributes = attributes_of(value)
        if issubclass(kind, type) or kind is types.FunctionType:
            origin = value.__module__, value.__qualname__
        else:
            origin = attributes.get("__module__"), attributes.get("__qualname__")
        if origin != (self.name, qualname):
            return False
        if issubclass(kind, type):
            self._list_class(path, qualname, value)
        elif kind is types.FunctionType or "__wrapped__" in attributes:
            self._list_function(path, value)
        else:
            return False
        return True

    def _list_class(self, path: Path, qualname: str, kind: type) -> None:
        self.names[path] = frozenset(vars(kind))
        for name, value in dict(vars(kind)).items():
            if self._list_definition((*path, name), f"{qualname}.{name}", value):
                continue
            internal = (name[0] == name[-1] == "_") or name == "_abc_impl"
            if is_users_function(value):
                self.values[(*path, name)] = value
            elif internal or isinstance(kind, enum.EnumMeta):
                continue
            elif type(value) in (*_WRAPPERS, types.FunctionType) or not _is_descriptor(value):
                self.values[(*path, name)] = value

    def _list_function(self, path: Path, function: Any) -> None:
        attributes = attributes_of(function)
        if (wrapped := attributes.get("__wrapped__")) is not None:
            self._list_function((*path, "__wrapped__"), wrapped)
        for call in _cached_calls(function):
            self.values[(*path, call)] = function(*call.arguments, **dict(call.keywords))
        if "dispatch" in attributes and type(attributes.get(DISPATCH)) is types.MappingProxyType:
            self.values[(*path, DISPATCH)] = dict(attributes[DISPATCH])
        if not is_users_function(function):
            return
        self.functions[path] = function
        parts: dict[Any, Any] = {x: y for x in _FUNCTION_PARTS if (y := getattr(function, x))}
        parts |= {name: value for name, value in attributes.items() if not is_special(name)}
        for number, value in cells_of(function):
            if function.__code__.co_freevars[number] != "__class__" and (
                wrapped is None or value is not wrapped
            ):
                parts[number] = value
        self.values |= {(*path, part): value for part, value in parts.items()}


def attributes_of(value: object) -> Mapping[str, Any]:
    """Return the object's `__dict__` without running any of its code."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return found if isinstance(found, Mapping) else {}


def cells_of(function: types.FunctionType) -> Iterator[tuple[int, Any]]:
    for number, cell in enumerate(function.__closure__ or ()):
        try:
            yield number, cell.cell_contents
        except ValueError:  # it is empty
            continue


def _cached_calls(function: Any) -> Iterator[CachedCall]:
    """List the calls that a cache such as `get_settings` holds, whose results a script may edit."""
    if not is_cached_function(function) or function.cache_info().currsize > _MOST_CACHED_CALLS:
        return
    if type(function.__wrapped__) is not types.FunctionType or function.__wrapped__.__closure__:
        return
    if function.cache_parameters()["typed"]:
        return
    # No attribute gives the cache. It is the last dict that the function holds, apart from `vars`.
    parts = gc.get_referents(function)
    caches = [x for x in parts if type(x) is dict and x is not vars(function)]
    for key in list(caches[-1]) if caches else ():
        # A key is a lone argument, or the arguments and then a marker and the keywords.
        items = key if type(key) is tuple else (key,)
        marker = next((at for at, x in enumerate(items) if type(x) is object), len(items))
        keywords = tuple(zip(items[marker + 1 :: 2], items[marker + 2 :: 2], strict=False))
        if is_plain((items[:marker], keywords)):
            yield CachedCall(items[:marker], keywords)


def find_unimported(name: str, search: list[str] | None) -> tuple[Any, types.CodeType] | None:
    """Return the spec and code of a user's module without importing it."""
    if name in sys.modules or name.partition(".")[0] in sys.stdlib_module_names:
        return None
    with contextlib.suppress(OSError, SyntaxError, ValueError, ImportError, KeyError):
        spec = importlib.machinery.PathFinder.find_spec(name, search)
        if spec and is_users(name, spec.origin) and str(spec.origin).endswith(".py"):
            code = _ReadOnlyLoader(name, str(spec.origin)).get_code(name)
            return (spec, code) if code else None
    return None


def _is_descriptor(value: object) -> bool:
    return any("__get__" in vars(kind) for kind in type(value).__mro__)


class _ReadOnlyLoader(importlib.machinery.SourceFileLoader):
    def set_data(self, *arguments: Any, **options: Any) -> None:
        """Write nothing, since cached bytecode may be the only copy of the trainer's code."""


def _definitions(code: types.CodeType) -> dict[str, list[types.CodeType]]:
    found: dict[str, list[types.CodeType]] = {}
    waiting = [code]
    while waiting:
        inner = [x for x in waiting.pop().co_consts if isinstance(x, types.CodeType)]
        waiting += inner
        for each in inner:
            found.setdefault(each.co_qualname, []).append(each)
    return found


def is_importable(name: str | None) -> bool:
    """Whether importing this name afresh gives the module that this process has under it."""
    module = sys.modules.get(name or "")
    if name is None or module is None:
        return True
    if name in MAIN:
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


def user_modules() -> dict[str, UserModule]:
    """List the user's imported modules. The script is left out, and is pickled by value."""
    found: dict[str, UserModule] = {}
    for name, module in sorted(sys.modules.copy().items()):
        namespace = namespace_of(module)
        file, parent = namespace.get("__file__"), name.rpartition(".")[0]
        if name in MAIN or namespace.get("__name__") != name or not is_users(name, file):
            continue
        reachable = not parent or parent in found
        reachable = reachable or (parent in sys.modules and is_importable(parent))
        if reachable and str(file).endswith(".py"):
            found[name] = UserModule(name, namespace, is_importable(name))
    return found
