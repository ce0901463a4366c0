"""Detects that a script has replaced part of torch, torchvision, timm or Pillow."""

import functools
import os
import sys
import sysconfig
import types
from collections.abc import Mapping
from typing import Any

_LIBRARIES = ("torch", "torchvision", "timm", "PIL")
_FUNCTIONAL = ("_augment", "_color", "_geometry", "_misc", "_type_conversion")
_STEP_MODULES = (
    *(f"torchvision.transforms.{name}" for name in ("functional", "v2.functional", "autoaugment")),
    *(f"torchvision.transforms._functional_{name}" for name in ("pil", "tensor")),
    *(f"torchvision.transforms.v2.functional.{name}" for name in _FUNCTIONAL),
    *(f"timm.data.{name}" for name in ("auto_augment", "transforms", "random_erasing")),
    *("PIL.ImageOps", "PIL.ImageEnhance"),
)

# dataserver puts these in place of a library's functions for a while. They give the same results.
OUR_DETOURS: set[Any] = set()


class NeedsPython(Exception):
    """Says why native code might not give what the user's objects would."""


def require_unpatched_object(value: Any) -> None:
    """Raise NeedsPython if the object has a patched method, an override or a hook."""
    kind = type(value)
    require_unpatched_class(kind)
    for name in vars(value):
        if callable(getattr(kind, name, None)):
            raise NeedsPython(f"its {kind.__name__} has its own {name}")
    if has_hooks(value):
        raise NeedsPython(f"its {kind.__name__} has a hook")


def require_unpatched_class(kind: type) -> None:
    for base in kind.__mro__:
        if base.__module__.startswith(("torchvision.", "timm.")):
            require_unpatched(base.__name__, vars(base))


def has_hooks(value: Any) -> bool:
    own = vars(value)
    if "_forward_hooks" not in own:
        return False
    every = sys.modules["torch.nn.modules.module"]
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
    )


def require_unpatched_steps() -> None:
    """Raise NeedsPython if a function that torchvision's or timm's transforms call is patched."""
    require_unpatched_modules(*_STEP_MODULES)
    if pillow := sys.modules.get("PIL.Image"):
        require_unpatched("Image", vars(pillow.Image))


def require_unpatched_pillow() -> None:
    """Raise NeedsPython unless Pillow opens and decodes files with its own code."""
    pillow = sys.modules["PIL.Image"]
    require_unpatched_modules("PIL.Image", "PIL.ImageOps", "PIL.ImageFile")
    require_unpatched("Image", vars(pillow.Image))
    for name, (opener, _) in pillow.OPEN.items():
        if not is_original(opener):
            raise NeedsPython(f"the script has registered its own Pillow opener, for {name}")
    readers = [sys.modules["PIL.ImageFile"].ImageFile] if "PIL.ImageFile" in sys.modules else []
    for kind in (*readers, *(each for base in readers for each in base.__subclasses__())):
        if kind.__module__.startswith("PIL."):
            require_unpatched(kind.__name__, vars(kind))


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
        return _is_library_file(member.__code__.co_filename) or member in OUR_DETOURS
    if not callable(member) or isinstance(member, types.BuiltinFunctionType):
        return True
    kind = member if isinstance(member, type) else type(member)
    module = sys.modules.get(kind.__module__)
    if isinstance(member, functools.partial) or kind.__module__ in ("__main__", "unittest.mock"):
        return False
    return _is_library_file(getattr(module, "__file__", None) or "<frozen>")


@functools.lru_cache(1024)
def _is_library_file(file: str) -> bool:
    loaded = filter(None, map(sys.modules.get, _LIBRARIES))
    homes = [os.path.dirname(module.__file__ or "") for module in loaded]
    if file.startswith(("<frozen", *(home + os.sep for home in homes))):
        return True
    standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return standard or os.path.basename(file) == "typing_extensions.py"
