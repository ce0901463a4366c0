"""Patches each library as soon as it has been imported, if its version is one that we know."""

import functools
import importlib
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple


class _Library(NamedTuple):
    patches: str  # our module, whose `patch` changes the library
    oldest: tuple[int, ...]
    next_major: int


# Each key is the module that must have been imported first.
_LIBRARIES = {
    "timm.data.loader": _Library("timm_loader", (1, 0), 2),
    "accelerate": _Library("accelerate_patches", (1, 0), 2),
    "transformers.trainer": _Library("trainer_patches", (4, 46), 6),
}


def install() -> None:
    """Make timm, Accelerate and the Hugging Face Trainer load their data with the drop-in.

    Call it in each rank, before the loaders are made. It imports none of those libraries, works
    whether they are imported before or after it, and may be called again.
    """
    if not any(isinstance(finder, _ImportWatcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _ImportWatcher())
    for name in _LIBRARIES:
        if name in sys.modules:
            _patch(name)


@functools.cache
def _patch(module: str) -> None:
    library, name = _LIBRARIES[module], module.partition(".")[0]
    version = str(getattr(sys.modules[name], "__version__", "of an unknown version"))
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    oldest = ".".join(map(str, library.oldest))
    problem = f"it supports only the versions from {oldest} up to {library.next_major - 1}.x"
    if library.oldest <= numbers < (library.next_major,):
        try:
            importlib.import_module(f"{__package__}.{library.patches}").patch()
            return
        except (ImportError, AttributeError) as error:
            problem = f"a part that it relies on has changed ({error})"
    warnings.warn(
        f"dataserver's install() cannot handle {name} {version}, as {problem}. It leaves {name} "
        "as it is, so a run may not resume exactly. Upgrade dataserver, or use another version "
        f"of {name}",
        stacklevel=3,
    )


class _ImportWatcher:
    """Lets the other finders find a library, and patches it once it has been imported."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _LIBRARIES:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    loader: Any = _ReportingLoader(spec.loader, lambda: _patch(name))
                    spec.loader = loader
                return spec
        return None


class _ReportingLoader:
    def __init__(self, loader: Any, report: Callable[[], None]) -> None:
        self._loader, self._report = loader, report

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._report()
