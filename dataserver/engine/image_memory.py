"""How much memory the decoding of one image may take, in the daemon and in its workers."""

import contextlib
import os
import resource
import sys
from pathlib import Path

from dataserver.codecs.images import ImageMemory, limit_memory
from dataserver.engine import machine

_VARIABLE = "DATASERVER_IMAGE_BYTES"
# Read at import, before a user's Python can change a worker's environment.
_INHERITED = os.environ.get(_VARIABLE, "")


def host_limit() -> int:
    """Return the host's limit. It ignores the workers, whose number must not make a record bad."""
    return min(machine.available_memory(), _address_space() // 2)


def set_limit(most: int) -> None:
    os.environ[_VARIABLE] = str(most)
    limit_memory(ImageMemory(most, _left))


def lift_limit() -> None:
    os.environ.pop(_VARIABLE, None)
    limit_memory(None)


def inherit_limit() -> None:
    if _INHERITED.isdecimal():
        limit_memory(ImageMemory(int(_INHERITED), _left))


def _address_space() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def _left() -> int:
    mapped = 0
    with contextlib.suppress(OSError):
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return max(min(machine.available_memory(), _address_space() - mapped), 0)
