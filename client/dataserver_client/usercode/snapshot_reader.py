"""Restores a snapshot of the trainer in a worker.

A module of the user's is imported from the code in the snapshot, so that it does to its libraries
what it did in the trainer. Its globals, class attributes and defaults are then set to the copies.
"""

import builtins
import contextlib
import functools
import glob
import importlib
import importlib.machinery
import importlib.util
import io
import marshal
import os
import stat
import sys
import types
from collections.abc import Iterator
from typing import Any, NoReturn

from dataserver_client.usercode.modules import (
    DISPATCH,
    CachedCall,
    Path,
    attributes_of,
    changed_ns,
    is_cached_function,
    is_special,
    is_users,
    namespace_of,
    spelled,
)
from dataserver_client.usercode.refusals import DROP_IN, Missing, refuse
from dataserver_client.usercode.snapshot import (
    CopiedValue,
    NamedValue,
    PlainValue,
    Snapshot,
    UncopiedValue,
    Value,
    type_name,
)

_ABSENT = object()

_reader: "SnapshotReader | None" = None


def copy_numbered(number: int) -> Any:
    assert _reader, "only a worker with the loader's snapshot can load this"
    return _reader.copy(number)


def find_named(module: str, qualname: str) -> Any:
    names = filter(None, qualname.split("."))
    return functools.reduce(getattr, names, importlib.import_module(module))


class SnapshotReader:
    """An import hook that gives each of the user's modules the trainer's code and state.

    A worker makes one, and keeps it until it exits.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        global _reader
        _reader = self
        self._snapshot = snapshot
        self._copies: dict[int, Any] = {}
        self._importing = 0
        self._unset: list[types.ModuleType] = []
        self._own_descriptors = {fd for fd in range(64) if _file_of(fd)}
        sys.argv = list(snapshot.arguments)
        # A link to a folder may come to point at other code.
        search = [os.path.realpath(entry) for entry in snapshot.search]
        sys.path[:] = dict.fromkeys([*search, *snapshot.search, *sys.path])
        packages = {name for name in snapshot.modules if "." not in name}
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]  # a library of the same name
        sys.meta_path.insert(0, self)
        vars(sys.modules["__main__"])["__getattr__"] = self._refuse_script_global
        with contextlib.suppress(OSError):
            os.chdir(snapshot.folder)

    def import_modules(self) -> None:
        """Import all modules before setting any state, since one may add to another's globals."""
        with self._setting_afterwards():
            for name in self._snapshot.first_imports:
                with contextlib.suppress(Exception):  # it is raised again if the module is needed
                    importlib.import_module(name)
        self._snapshot.libraries.register_openers()

    def copy(self, number: int) -> Any:
        if number not in self._copies:
            # Loading may import a module that needs this very object, and so load it first.
            self._copies.setdefault(number, self._snapshot.copies[number].pickled.load())
        return self._copies[number]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if state := self._snapshot.modules.get(name):
            loader = _SnapshotImporter(name, state.file, self)
            return importlib.util.spec_from_file_location(
                name, state.file, loader=loader, submodule_search_locations=state.search
            )
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (x.find_spec(name, path, target) for x in others if hasattr(x, "find_spec"))
        spec = next(filter(None, specs), None)
        file = spec.origin if spec and spec.has_location else None
        on_disk = file and is_users(name, file) and os.path.isfile(file)
        if file and on_disk and changed_ns(file) > self._snapshot.taken_ns:
            refuse(
                f"{file} has changed since the Loader was made, and a worker now needs it. Import "
                f"{name} before you make the Loader, so that its code is copied"
            )
        return spec

    def _refuse_script_global(self, name: str) -> NoReturn:
        if name in self._snapshot.script_names and not is_special(name):
            refuse(
                f"a worker does not run the script, so it has no __main__.{name}. Define {name} in "
                f"a module or keep it in an attribute of the dataset, or use {DROP_IN}"
            )
        raise AttributeError(f"module '__main__' has no attribute {name!r}")

    def execute(self, module: types.ModuleType) -> None:
        name = module.__name__
        state = self._snapshot.modules[name]
        if (code := state.code) and not state.imported:
            exec(marshal.loads(code), vars(module))
            return
        with self._setting_afterwards():
            if code:
                with _without_truncating(self._snapshot.process):
                    exec(marshal.loads(code), vars(module))
                self._unset.append(module)
            else:
                self._set_values(module)
            # The import itself does this too late for the modules that the values import.
            parent, _, child = name.rpartition(".")
            if parent in sys.modules:
                setattr(sys.modules[parent], child, sys.modules.get(name, module))

    @contextlib.contextmanager
    def _setting_afterwards(self) -> Iterator[None]:
        """Set the state only after the outermost import, so that imports run as in the trainer."""
        self._importing += 1
        try:
            yield
        finally:
            self._importing -= 1
        while self._unset and not self._importing:
            self._set_values(self._unset.pop(0))

    def _set_values(self, module: types.ModuleType) -> None:
        name = module.__name__
        state = self._snapshot.modules[name]
        for path in {path[:-1] for path in state.values if type(path[-1]) is CachedCall}:
            if is_cached_function(cached := _get(module, path)):
                cached.cache_clear()
        for path, value in state.values.items():
            present = _get(module, path)
            if isinstance(value, UncopiedValue) and type_name(present) in value.types:
                if present is not _ABSENT:
                    continue
            elif isinstance(value, PlainValue) and self._is_same(present, value.value):
                continue
            # A module that is not run has only these values to import what it needs.
            wanted = path[0] in state.reached or not state.code
            _put(module, path, self._load(value, spelled(name, path), wanted))
        for path, names in state.names.items():
            holder = _get(module, path)
            if holder is _ABSENT and len(path) == 1:
                reason = f"importing {name} in a worker does not define {path[0]}. Use {DROP_IN}"
                _put(module, path, Missing(reason))
            elif type(holder) is not Missing:
                _remove_others(holder, names)

    def _load(self, value: Value, name: str, wanted: bool) -> Any:
        if isinstance(value, PlainValue):
            return value.value
        if isinstance(value, UncopiedValue):
            return Missing(value.reason)
        snapshot = self._snapshot
        needs = (
            snapshot.copies[value.number].imports if isinstance(value, CopiedValue) else {value[0]}
        )
        if not wanted and (absent := (needs & snapshot.modules.keys()) - sys.modules.keys()):
            return Missing(
                f"{name} was not copied to the workers, since it needs the module {min(absent)} "
                "and the loader's code does not name it. Name it in that code, or import that "
                "module"
            )
        try:
            return find_named(*value) if isinstance(value, NamedValue) else self.copy(value.number)
        except (Exception, SystemExit) as error:
            return Missing(f"the copy of {name} cannot be loaded: {error!r}. Use {DROP_IN}")

    def _is_same(self, ours: Any, theirs: Any) -> bool:
        """Compare two plain values. Descriptors of one file count as equal."""
        if type(ours) is not int or type(theirs) is not int:
            return ours is theirs
        if ours == theirs or ours in self._own_descriptors or not (file := _file_of(ours)):
            return ours == theirs
        return file == _file_of(f"/proc/{self._snapshot.process}/fd/{theirs}")


class _SnapshotImporter(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, file: str, reader: SnapshotReader) -> None:
        super().__init__(name, file)
        self._reader = reader

    def exec_module(self, module: types.ModuleType) -> None:
        self._reader.execute(module)


@contextlib.contextmanager
def _without_truncating(trainer: int) -> Iterator[None]:
    """A module that opens a log when it is imported must not empty the trainer's log."""
    original = builtins.open

    def safe_open(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        identity = "w" in mode and _file_of(file)
        if identity and identity in map(_file_of, glob.glob(f"/proc/{trainer}/fd/*")):
            mode = mode.replace("w", "a")
        return original(file, mode, *arguments, **options)

    # Like the built-in, a static method is not bound if a class keeps it as an attribute.
    vars(builtins)["open"] = vars(io)["open"] = replacement = staticmethod(safe_open)
    try:
        yield
    finally:
        for module in (builtins, io):
            if vars(module)["open"] is replacement:  # the user's module may have replaced it
                vars(module)["open"] = original


def _file_of(descriptor: int | str) -> tuple[int, int] | None:
    try:
        status = os.stat(descriptor)
    except (OSError, OverflowError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _get(holder: Any, path: Path) -> Any:
    for step in path:
        try:
            if type(holder) is Missing or holder is _ABSENT:
                return _ABSENT
            if type(step) is int:
                holder = holder.__closure__[step].cell_contents
            elif type(step) is CachedCall:
                return _ABSENT
            elif type(step) is tuple:
                holder = dict.get(holder, step[0], _ABSENT)
            elif step in (attributes := attributes_of(holder)):
                holder = attributes[step]
            else:
                built_in = type(holder) in (types.FunctionType, property, classmethod, staticmethod)
                holder = getattr(holder, step) if built_in else _ABSENT
        except (AttributeError, LookupError, TypeError, ValueError):
            return _ABSENT
    return holder


def _put(module: types.ModuleType, path: Path, value: Any) -> None:
    """Set a value. If its holder does not accept it, any use of the holder is refused."""
    holder, step = _get(module, path[:-1]), path[-1]
    if holder is _ABSENT or type(holder) is Missing:
        return
    try:
        if type(step) is int:
            holder.__closure__[step].cell_contents = value
        elif type(step) is tuple:
            holder[step[0]] = value
        elif type(step) is CachedCall:
            _cache_result(holder, step, value)
        elif step == DISPATCH and type(_get(holder, (step,))) is types.MappingProxyType:
            for kind, implementation in value.items() if type(value) is dict else ():
                if kind is not object:  # the import has defined the default
                    holder.register(kind, implementation)
            if type(value) is Missing:
                _put(module, path[:-1], value)
        elif issubclass(type(holder), type) or type(holder) is types.FunctionType:
            setattr(holder, step, value)
        else:
            object.__getattribute__(holder, "__dict__")[step] = value
    except Exception as error:
        name = spelled(module.__name__, path)
        reason = f"{name} cannot be set in a worker: {error!r}. Use {DROP_IN}"
        _put(module, path[:-1], value if type(value) is Missing else Missing(reason))


def _cache_result(cached: Any, call: CachedCall, result: Any) -> None:
    """Only a call can fill a cache, so the function is made to return `result` for one call."""
    if type(result) is Missing:
        return
    function = cached.__wrapped__
    before = function.__code__, function.__kwdefaults__
    function.__code__ = (lambda *arguments, _result, **keywords: _result).__code__
    function.__kwdefaults__ = {"_result": result}
    try:
        cached(*call.arguments, **dict(call.keywords))
    finally:
        function.__code__, function.__kwdefaults__ = before


def _remove_others(holder: Any, names: frozenset[Any]) -> None:
    """Delete the members that the trainer's object does not have."""
    if issubclass(type(holder), dict):
        for key in [key for key in holder if (key,) not in names]:
            del holder[key]
    for name, value in list(attributes_of(holder).items()):
        kept = (is_special(name) and not callable(value)) or namespace_of(value)
        if name not in names and not kept:
            with contextlib.suppress(AttributeError, TypeError):
                delattr(holder, name)
