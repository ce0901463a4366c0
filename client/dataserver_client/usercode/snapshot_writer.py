"""Takes a snapshot in the trainer: the user's modules as they are, and the process around them.

A global is copied whatever its size if the loader's code is seen to reach it, and otherwise only
if it is small. If a worker uses a global that was left out, it gets an error.
"""

import argparse
import functools
import logging
import marshal
import os
import secrets
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dataserver_client.usercode import libraries
from dataserver_client.usercode.handles import Reducers
from dataserver_client.usercode.map_style import pickle_with_buffers
from dataserver_client.usercode.module_pickler import ModulePickler, TooLarge, is_named
from dataserver_client.usercode.modules import (
    MAIN,
    CachedCall,
    Path,
    UserModule,
    attributes_of,
    find_unimported,
    is_plain,
    is_users,
    namespace_of,
    spelled,
    user_modules,
)
from dataserver_client.usercode.pickles import Code, is_stale, pickle_code, search_path
from dataserver_client.usercode.refusals import DROP_IN
from dataserver_client.usercode.shared_memory import SharedError
from dataserver_client.usercode.snapshot import (
    CopiedValue,
    ModuleState,
    NamedValue,
    ObjectCopy,
    PlainValue,
    Snapshot,
    UncopiedValue,
    Value,
    type_name,
)
from dataserver_client.usercode.uses import Uses, names_in

log = logging.getLogger("dataserver")

_UNREACHED_BYTES = 256 << 10
_PARTS, _PART_DEPTH = 256, 4
_CLOCK_TICK_S = 0.011  # the time of a file's change may lag by this much


class SnapshotWriter:
    """Takes one snapshot. Pickle the loader's Python with its `pickler`s, then call `snapshot`.

    Every global is copied exactly, taken from the worker's own import, or refused when it is used.
    """

    def __init__(self) -> None:
        self._taken_ns = time.time_ns()
        self.reducers = Reducers()
        self.location = search_path(), os.getcwd()
        self.modules = user_modules()
        self._libraries = libraries.library_modules()
        constants = functools.partial(libraries.constants, self._libraries)
        self.constants: Callable[[str], Any] = functools.cache(constants)
        # Each global is pickled once, so that all its holders share one object in a worker too.
        self.shared = {
            id(value): value
            for module in self.modules.values()
            for value in module.values.values()
            if not self._as_is(value)
        }
        self._copies: dict[int, ObjectCopy] = {}
        self._failures: dict[int, Exception | None] = {}  # None while it is being copied
        self._uses = Uses()
        self._unimported: dict[str, ModuleState] = {}
        self._looked_for = {""}
        self._limit: int | None = None
        self._values: dict[str, dict[Path, Value]] = {name: {} for name in self.modules}
        self._reached: dict[str, set[str]] = {name: set() for name in self.modules}

    def pickler(self) -> ModulePickler:
        return ModulePickler(self, self._limit)

    def snapshot(self, codes: Iterable[Code]) -> Snapshot:
        found = libraries.foreign_openers()
        openers = found and pickle_code(
            found, "a reader registered with Pillow", pickler=self.pickler()
        )
        for code in (*codes, *([openers] if openers else ())):
            if not code.pickled:
                module, _, name = code.label.partition(":")
                self._uses.members.add((module, name.partition(".")[0]))
            elif code.uses:
                self._uses.add(code.uses)
            if is_stale(code):
                _warn(
                    f"{code.label}, or a global that it names, has changed since T.Python copied "
                    "it, and the workers run that copy. Make the transform after the change"
                )
        first = {module for module, _ in self._uses.members}
        self._copy_reached()
        first.update(*(copy.imports for copy in self._copies.values()))
        for patch in libraries.patches(self._libraries, self._uses):
            _warn(
                f"{patch} has been replaced in this process. A worker has the library's own, "
                "unless importing your dataset's module replaces it. To keep your replacement, "
                f"use {DROP_IN}"
            )
        state = libraries.library_state(self._libraries, self._imported_with(first), openers)
        self._limit = _UNREACHED_BYTES
        modules = {name: self._state_of(module) for name, module in self.modules.items()}
        time.sleep(max(_CLOCK_TICK_S - abs(time.time_ns() - self._taken_ns) / 1e9, 0))
        return Snapshot(
            secrets.token_hex(8),
            os.getpid(),
            self._taken_ns,
            dict(os.environ),
            tuple(map(str, sys.argv)),
            *self.location,
            modules | self._unimported,
            self._copies,
            # A module stands after those that it imported, and a cycle must be entered as it was.
            tuple(name for name in reversed(sys.modules.copy()) if name in first & modules.keys()),
            state,
            frozenset(namespace_of(sys.modules.get("__main__"))),
        )

    def copy(self, value: object) -> CopiedValue | None:
        """Copy a global. Return None if it cannot be copied, or is being copied already."""
        number = id(value)
        if number not in self._copies and number not in self._failures:
            self._failures[number], self.shared[number] = None, value
            pickler = ModulePickler(self, self._limit, value)
            try:
                pickled = pickle_with_buffers(value, "it", pickler=pickler)
            except Exception as error:
                self._failures[number] = error
                return None
            if self._limit is None:
                self._uses.add(pickler.uses)
            imports = {module for module, _ in pickler.uses.members} & self.modules.keys()
            self._copies[number] = ObjectCopy(pickled, frozenset(imports))
            object.__setattr__(pickled.code, "uses", None)
        return CopiedValue(number) if number in self._copies else None

    def _imported_with(self, modules: set[str]) -> set[str]:
        """Return what a worker will import, as far as the globals of the user's modules show it."""
        found: set[str] = set()
        waiting = modules | self._uses.module_names()
        while waiting:
            found.add(name := waiting.pop())
            if name in self.modules:
                values = map(self._as_is, self.modules[name].values.values())
                named = {value.module for value in values if isinstance(value, NamedValue)}
                waiting |= {*named, name.rpartition(".")[0]} - found
        return found

    def _copy_reached(self) -> None:
        while found := list(self._newly_reached()):
            for module, name in found:
                self._reached[module.name].add(name)
                self._uses.note(module.namespace.get(name))
                for path, function in module.functions.items():
                    if path[0] == name:
                        self._uses.note(function)
                for path, value in module.values.items():
                    if path[0] == name:
                        self._uses.note(value)
                        self._add(module, path, value)

    def _add_unimported(self) -> None:
        """Copy the modules that the code imports as it runs, since their files may change."""
        while names := self._uses.modules - self._looked_for:
            self._looked_for |= names
            for name in names:
                parts, search = name.split("."), None
                for module in (".".join(parts[: n + 1]) for n in range(len(parts))):
                    found = None if module in self._unimported else find_unimported(module, search)
                    if found:
                        spec, code = found
                        places = spec.submodule_search_locations
                        state = ModuleState(spec.origin, places, marshal.dumps(code), {}, {})
                        self._unimported[module] = state
                        self._uses.note(code)
                    known = self._unimported.get(module)
                    scope = namespace_of(sys.modules.get(module))
                    search = list((known.search if known else scope.get("__path__")) or ())

    def _newly_reached(self) -> Iterator[tuple[UserModule, str]]:
        self._add_unimported()
        uses = self._uses
        found = {(module, name) for module, name in uses.members if module in self.modules}
        named = uses.modules | uses.words
        packages = {name.partition(".")[0] for name in uses.modules}
        for name, module in self.modules.items():
            parts = name.split(".")
            endings = {".".join(parts[n:]) for n in range(1, len(parts))}  # relative imports
            if name in uses.whole:
                found |= {(name, member) for member in module.names[()]}
            elif name in named or name in packages or endings & uses.modules:
                found |= {(name, word) for word in module.names[()] & {*uses.words, "__getattr__"}}
        return ((self.modules[x], name) for x, name in found if name not in self._reached[x])

    def _state_of(self, module: UserModule) -> ModuleState:
        reached = self._reached[module.name]
        for path, value in module.values.items():
            # Setting a module would import it, though nothing may need it.
            left = module.code and namespace_of(value)
            if path[0] not in reached and not left:
                self._add(module, path, value)
        order = {path[0]: number for number, path in enumerate(module.values)}
        values = sorted(self._values[module.name].items(), key=lambda pair: order[pair[0][0]])
        search = module.namespace.get("__path__")
        return ModuleState(
            module.file,
            None if search is None else list(map(str, search)),
            module.code and marshal.dumps(module.code),
            dict(values),
            module.names,
            frozenset(reached),
        )

    def _add(self, module: UserModule, path: Path, value: Any, depth: int = 0) -> None:
        values = self._values[module.name]
        if found := self._as_is(value) or self.copy(value):
            values[path] = found
            return
        if type(path[-1]) is CachedCall:  # a worker calls the function itself
            return
        failure = self._failures[id(value)]
        cause = (failure.__cause__ or failure) if failure else None
        name = spelled(module.name, path)
        if isinstance(cause, TooLarge):
            reason = (
                f"{name} was not copied to the workers, since it is large and the loader's code "
                "does not name it. Name it in that code, or keep it in an attribute of the dataset"
            )
            values[path] = UncopiedValue((), reason)
            return
        reason = f"{name} cannot be copied to the workers: {cause}. "
        shared = isinstance(cause, SharedError)
        reason += "Or" if shared else "Create it on first use in the dataset, or"
        reason += f" use {DROP_IN}"
        parts = _parts_of(value) if depth < _PART_DEPTH else None
        if not module.code or (parts is None and (shared or self._is_assigned(module, path))):
            values[path] = UncopiedValue((), reason)
        elif parts is not None:
            values[path] = UncopiedValue((type_name(value),), reason)
            module.names[path] = frozenset(parts)
            for step, part in parts.items():
                self._add(module, (*path, step), part, depth + 1)
        else:
            lazy = (type_name(None),) if _is_made_on_first_use(module, path) else ()
            values[path] = UncopiedValue((type_name(value), *lazy), reason)
            if self._limit is None and (type(value) is not threading.local or vars(value)):
                _warn(
                    f"{name} cannot be copied to the workers: {cause}. Each worker has the value "
                    f"that its own import of {module.name} makes. If you have changed that value, "
                    f"use {DROP_IN}"
                )

    def _as_is(self, value: Any) -> PlainValue | NamedValue | None:
        if is_plain(value):
            return PlainValue(value)
        if name := namespace_of(value).get("__name__"):
            return (
                NamedValue(name, "")
                if sys.modules.get(name) is value and name not in MAIN
                else None
            )
        if is_named(value, self.modules):
            return NamedValue(value.__module__, value.__qualname__)
        return None

    def _is_assigned(self, module: UserModule, path: Path) -> bool:
        """Whether the script or a function may have put another object there since the import."""
        own = (names_in(function.__code__).assigned for function in module.functions.values())
        return len(path) == 1 and path[0] in self._assigned_by_callers.union(*own)

    @functools.cached_property
    def _assigned_by_callers(self) -> frozenset[str]:
        found: frozenset[str] = frozenset()
        frame: types.FrameType | None = sys._getframe()
        while frame:
            name = str(frame.f_globals.get("__name__"))
            if name in MAIN or is_users(name, frame.f_globals.get("__file__")):
                found |= names_in(frame.f_code).assigned
            frame = frame.f_back
        return found


def _parts_of(value: Any) -> dict[Any, Any] | None:
    """Return the members of a dict, a namespace or a user's object, to be copied one by one."""
    kind, parts = type(value), dict[Any, Any]()
    module = str(kind.__module__)
    own = is_users(module, namespace_of(sys.modules.get(module)).get("__file__"))
    if issubclass(kind, dict):
        parts = {(key,): member for key, member in dict.items(value)}
    elif not own and kind not in (argparse.Namespace, types.SimpleNamespace):
        return None
    parts |= attributes_of(value)
    return parts if 0 < len(parts) <= _PARTS and all(map(is_plain, parts)) else None


def _is_made_on_first_use(module: UserModule, path: Path) -> bool:
    """Whether a function sets it lazily, as in `if connection is None: connection = connect()`."""
    codes = (function.__code__ for function in module.functions.values())
    return any(path[-1] in names_in(code).refreshed for code in codes)


@functools.cache
def _warn(message: str) -> None:
    log.warning("dataserver: %s", message)
