"""Notices that a script has replaced part of torch, torchvision or Pillow."""

import functools
import os
import sys
import sysconfig
import types
from collections.abc import Mapping
from typing import Any

_LIBRARIES = ("torch", "torchvision", "PIL")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class NeedsPython(Exception):
    """Says why the daemon might not give what the dataset itself would."""


def require_unpatched_object(value: Any) -> None:
    """Its classes' methods are the libraries' own, and it has neither overrides nor hooks."""
    kind, own = type(value), vars(value)
    for base in kind.__mro__:
        if base.__module__.startswith("torchvision."):
            require_unpatched(base.__name__, vars(base))
    for name in own:
        if callable(getattr(kind, name, None)):
            raise NeedsPython(f"its {kind.__name__} has its own {name}")
    every_module = sys.modules["torch.nn.modules.module"]
    if any(
        own.get(name) or getattr(every_module, f"_global{name}") for name in own.keys() & _HOOKS
    ):
        raise NeedsPython(f"its {kind.__name__} has a hook")


def require_unpatched_modules(*names: str) -> None:
    for name in names:
        if name in sys.modules:
            require_unpatched(name, vars(sys.modules[name]))


def require_unpatched(owner: str, members: Mapping[Any, Any]) -> None:
    for name, member in list(members.items()):
        if not is_original(member):
            raise NeedsPython(f"{owner}.{getattr(name, '__name__', name)} has been replaced")


def is_original(member: Any) -> bool:
    if isinstance(member, staticmethod | classmethod | types.MethodType):
        member = member.__func__
    if isinstance(member, types.FunctionType):  # a wrapper copies the name, but not the file
        return _is_library_file(member.__code__.co_filename)
    if not callable(member) or isinstance(member, types.BuiltinFunctionType):
        return True
    kind = member if isinstance(member, type) else type(member)
    module = sys.modules.get(kind.__module__)
    if kind is functools.partial or kind.__module__ in ("__main__", "unittest.mock"):
        return False
    return _is_library_file(getattr(module, "__file__", None) or "<frozen>")


@functools.lru_cache(1024)
def _is_library_file(file: str) -> bool:
    homes = [os.path.dirname(sys.modules[name].__file__ or "") for name in _LIBRARIES]
    if file.startswith(("<frozen", *(home + os.sep for home in homes))):
        return True
    standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return standard or os.path.basename(file) == "typing_extensions.py"
