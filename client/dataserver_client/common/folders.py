"""Where this user's caches are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return the folder for indexes and compiled kernels. It may be missing or unwritable."""
    if chosen := os.environ.get("DATASERVER_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("dataserver")
