"""Loads the C extension, if it was built and DATASERVER_NATIVE does not turn it off."""

import importlib
import os
from typing import Any


def _load(choice: str) -> tuple[Any, str]:
    if choice == "0":
        return None, "python"
    try:
        module = importlib.import_module("dataserver.native._native")
    except ImportError:
        return None, "python"
    return module, "avx2" if module.use_avx2(choice != "plain") else "plain"


# The extension module or None, and "avx2", "plain" or "python".
compiled, MODE = _load(os.environ.get("DATASERVER_NATIVE", ""))
