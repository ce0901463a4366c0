"""Finds which modules and names some Python refers to."""

import dis
import functools
import itertools
import types
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dataserver_client.usercode.modules import is_cached_function, is_users_function, namespace_of

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")


class Names(NamedTuple):
    """The names that a function's bytecode mentions."""

    globals: frozenset[str]
    passed: frozenset[str]  # the globals that are used whole, and not just for an attribute
    words: frozenset[str]  # attributes, and strings that may name one
    imports: frozenset[str]
    assigned: frozenset[str]  # attributes and globals that are set without being read first
    refreshed: frozenset[str]  # those that are read first


@functools.lru_cache(maxsize=1 << 14)
def names_in(code: types.CodeType) -> Names:
    """Return the names in this code and in the code that is nested in it."""
    found: dict[str, set[str]] = {name: set() for name in Names._fields}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for step, following in itertools.pairwise(steps):
        name, operation = step.argval, step.opname
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            found["globals"].add(name)
            if following.opname not in _ATTRIBUTES or following.argval == "__dict__":
                found["passed"].add(name)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            found["words"].add(name)
        elif operation == "IMPORT_NAME":
            found["imports"].add(name)
        elif operation in ("STORE_ATTR", "STORE_GLOBAL"):
            read = found["words" if operation == "STORE_ATTR" else "globals"]
            found["refreshed" if name in read else "assigned"].add(name)
    for constant in code.co_consts:
        if isinstance(constant, str) and constant.replace(".", "_").isidentifier():
            found["words"].add(constant)
        elif isinstance(constant, types.CodeType):
            for name, inner in names_in(constant)._asdict().items():
                found[name] |= inner
    return Names(*map(frozenset, found.values()))


@dataclass
class Uses:
    """What a pickle needs of the modules in a worker."""

    members: set[tuple[str, str]] = field(default_factory=set)  # module and name
    modules: set[str] = field(default_factory=set)  # used as objects, or imported by its code
    whole: set[str] = field(default_factory=set)  # modules of which any name may be looked up
    words: set[str] = field(default_factory=set)

    def note(self, item: Any) -> None:
        kind = type(item)
        if kind is types.CodeType:
            self.words |= names_in(item).words
            self.modules |= names_in(item).imports
        elif issubclass(kind, types.ModuleType):
            self.modules.add(item.__name__)
        elif issubclass(kind, type):
            self.members |= {_member_of(base) for base in (*item.__mro__, kind)}
        elif kind is types.FunctionType or is_cached_function(item):
            self.members.add(_member_of(item))
            if is_users_function(item):
                self._note_globals(item.__code__, item.__globals__)

    def _note_globals(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        self.note(code)
        names, module = names_in(code), str(scope.get("__name__"))
        self.members |= {(module, name) for name in names.globals}
        self.whole |= {namespace_of(scope.get(name)).get("__name__", "") for name in names.passed}
        if names.globals & {"globals", "eval"}:
            self.whole.add(module)
        if "" in names.imports:
            self.modules.add(scope.get("__package__") or "")

    def add(self, other: "Uses") -> None:
        self.members |= other.members
        self.modules |= other.modules
        self.whole |= other.whole
        self.words |= other.words

    def module_names(self) -> set[str]:
        return self.modules | {module for module, _ in self.members}


def _member_of(item: Any) -> tuple[str, str]:
    return str(item.__module__), str(getattr(item, "__qualname__", "")).partition(".")[0]
