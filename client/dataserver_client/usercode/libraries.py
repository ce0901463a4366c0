"""Copies known settings of libraries to workers, and finds patches that cannot be copied."""

import contextlib
import csv
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np

from dataserver_client.usercode.modules import MAIN, is_users, is_users_function, namespace_of
from dataserver_client.usercode.pickles import Code
from dataserver_client.usercode.refusals import DROP_IN, refuse
from dataserver_client.usercode.shared_memory import authentication_key
from dataserver_client.usercode.uses import Uses

Libraries: TypeAlias = dict[str, dict[str, Any]]  # the globals of each library module, by its name

_PILLOW_DEFAULTS = {
    ("PIL.Image", "MAX_IMAGE_PIXELS"): 89_478_485,
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"): False,
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"): 1 << 20,
    ("PIL.PngImagePlugin", "MAX_TEXT_MEMORY"): 64 << 20,
    ("PIL.GifImagePlugin", "LOADING_STRATEGY"): 0,
}
# These are slow to import, and a process can safely fork after importing them.
_PRELOADED = {
    *("torch", "torchvision", "torchaudio", "timm", "lightning", "pytorch_lightning", "monai"),
    *("transformers", "datasets", "albumentations", "cv2", "skimage", "sklearn", "scipy"),
    *("pandas", "pyarrow", "h5py", "librosa", "kornia", "matplotlib", "seaborn", "torchmetrics"),
}

_pillow: dict[tuple[str, str], Any] = {}  # the trainer's settings, except while applied


@dataclass(frozen=True)
class LibraryState:
    """The settings that the trainer has made in its libraries."""

    preload: tuple[str, ...]  # modules that may be imported once for all workers
    pillow: dict[tuple[str, str], Any]
    openers: Code | None  # image readers that others have registered with Pillow
    calls: tuple[tuple[str, str, Any], ...]  # a module, one of its setters, and the argument
    default_dtype: str | None  # torch's
    numpy_errors: dict[str, Any]
    process_group: tuple[int, int] | None  # rank and world size
    authentication_key: bytes | None
    attaches_memory: bool

    def apply(self) -> None:
        """Make these settings in a worker."""
        _pillow.update(self.pillow)
        np.seterr(**self.numpy_errors)
        for module, setter, argument in self.calls:
            getattr(importlib.import_module(module), setter)(argument)
        if self.default_dtype:
            torch = importlib.import_module("torch")
            torch.set_default_dtype(getattr(torch, self.default_dtype))
        if self.process_group:
            _imitate_process_group(*self.process_group)
        if self.authentication_key:
            import multiprocessing

            multiprocessing.current_process().authkey = self.authentication_key
        if self.attaches_memory:
            from multiprocessing import resource_tracker

            # Otherwise a worker's end would remove the SharedMemory that it had attached to.
            for name in ("register", "unregister"):
                setattr(resource_tracker, name, lambda *resource: None)

    def register_openers(self) -> None:
        if self.openers:
            from PIL import Image

            openers, decoders = self.openers.load()
            for name, opener in openers.items():
                Image.register_open(name, *opener)
            Image.DECODERS.update(decoders)


def foreign_openers() -> tuple[dict[str, Any], dict[str, Any]] | None:
    def is_foreign(reader: Any) -> bool:
        return not str(getattr(reader, "__module__", "")).startswith("PIL.")

    image = namespace_of(sys.modules.get("PIL.Image"))
    openers = {name: x for name, x in image.get("OPEN", {}).items() if is_foreign(x[0])}
    decoders = {name: x for name, x in image.get("DECODERS", {}).items() if is_foreign(x)}
    return (openers, decoders) if openers or decoders else None


def library_state(loaded: Libraries, imports: set[str], openers: Code | None) -> LibraryState:
    pillow = {
        (module, name): value
        for (module, name), default in _PILLOW_DEFAULTS.items()
        if (value := loaded.get(module, {}).get(name, default)) != default
    }
    calls: list[tuple[str, str, Any]] = [
        ("sys", "setrecursionlimit", sys.getrecursionlimit()),
        ("csv", "field_size_limit", csv.field_size_limit()),
    ]
    wanted = {name for name in imports & loaded.keys() if _top(name) in _PRELOADED}
    if "hdf5plugin" in loaded and "h5py" in map(_top, wanted):
        calls.append(("importlib", "import_module", "hdf5plugin"))
    dtype = loaded["torch"]["get_default_dtype"]() if "torch" in loaded else "float32"
    dtype = None if str(dtype).endswith("float32") else str(dtype).removeprefix("torch.")
    if (group := process_group()) or dtype:
        wanted.add("torch")
    return LibraryState(
        tuple(sorted(wanted)),
        pillow,
        openers,
        tuple(calls),
        dtype,
        dict(np.geterr()),
        group,
        authentication_key() if "multiprocessing.managers" in loaded else None,
        "multiprocessing.shared_memory" in loaded,
    )


def library_modules() -> Libraries:
    spaces = ((name, namespace_of(module)) for name, module in sys.modules.copy().items())
    return {
        name: namespace
        for name, namespace in spaces
        if namespace and name not in MAIN and not is_users(name, namespace.get("__file__"))
    }


def constants(loaded: Libraries, package: str) -> dict[int, tuple[str, str]]:
    """Map the id of each global of a package, or of all packages, to its module and name.

    A class's own name wins over an alias, which a worker may replace, as it does `lmdb.open`.
    """
    found: dict[int, tuple[str, str]] = {}
    for module, namespace in loaded.items():
        if package in ("", _top(module)) and module not in ("sys", "builtins"):
            for name, value in list(namespace.items()):
                if id(value) not in found or type(value) is not type or value.__name__ == name:
                    found[id(value)] = module, name
    return found


def process_group() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def patches(loaded: Libraries, uses: Uses) -> Iterator[str]:
    """Name the library functions that the user has replaced and the loader's code may call."""
    packages = {*map(_top, uses.module_names()), "builtins", "PIL"}
    words = {*uses.words, *(name for _, name in uses.members)} - {"print"}
    for module, namespace in loaded.items():
        if _top(module) not in packages:
            continue
        for name in list(namespace.keys() if _top(module) == "PIL" else namespace.keys() & words):
            value = namespace.get(name)
            if is_users_function(value):
                yield f"{module}.{name}"
            elif issubclass(type(value), type) and value.__module__ == module:
                members = dict(vars(value)).items()
                yield from (f"{module}.{name}.{x}" for x, y in members if is_users_function(y))


@contextlib.contextmanager
def trainers_pillow() -> Iterator[None]:
    """Apply the trainer's settings for a user's call only, so built-in decoding ignores them."""
    settings = [(importlib.import_module(module), name) for module, name in _pillow]
    waiting, before = dict(_pillow), [getattr(*setting) for setting in settings]
    _pillow.clear()
    try:
        for setting, value in zip(settings, waiting.values(), strict=True):
            setattr(*setting, value)
        yield
    finally:
        for key, setting, value in zip(waiting, settings, before, strict=True):
            _pillow[key] = getattr(*setting)
            setattr(*setting, value)


def _top(module: str) -> str:
    return module.partition(".")[0]


def _imitate_process_group(rank: int, world_size: int) -> None:
    """Let a worker report the trainer's rank. It cannot talk to the other ranks."""

    def refuse_collective() -> NoReturn:
        refuse(
            "a worker cannot take part in torch.distributed's calls, other than get_rank() and "
            f"get_world_size(). Make that call in the trainer, or use {DROP_IN}"
        )

    def answer(value: int, group: object = None) -> int:
        return value if group is None else refuse_collective()

    replacements: dict[str, Callable[..., Any]] = {
        "is_initialized": lambda: True,
        "get_rank": functools.partial(answer, rank),
        "get_world_size": functools.partial(answer, world_size),
        "_get_default_group": refuse_collective,
    }
    for module in ("torch.distributed", "torch.distributed.distributed_c10d"):
        vars(importlib.import_module(module)).update(replacements)
