"""The data-serving daemon, and its decoder and steps for use in any process.

Trainers import their loaders from `dataserver_client`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dataserver.inprocess.compose import accelerate
    from dataserver.inprocess.files import open_image

# Imported at first use, since the daemon and its workers need neither.
_HOMES = {"accelerate": "compose", "open_image": "files"}

__all__ = ["accelerate", "open_image"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.inprocess.{_HOMES[name]}"), name)
