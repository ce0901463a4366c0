"""The trainer's side of dataserver. It needs only pyzmq, msgpack and NumPy."""

import importlib
from typing import TYPE_CHECKING, Any

from dataserver_client.errors import (
    AccessError,
    BadRecordError,
    DataChangedError,
    DataServerError,
    DatasetError,
    DeviceError,
    LimitError,
    ProtocolError,
    ReadError,
    UnavailableError,
    UsageError,
)

if TYPE_CHECKING:
    from dataserver_client import transforms
    from dataserver_client.buckets import AspectBuckets, LengthBuckets
    from dataserver_client.buffering import buffered
    from dataserver_client.clustered import Clustered
    from dataserver_client.loader import Loader
    from dataserver_client.planning import plan_batches
    from dataserver_client.spec import DatasetSpec

# These are imported at first use, so that a worker, which needs none of them, starts sooner.
_HOMES = {
    "AspectBuckets": "buckets",
    "Clustered": "clustered",
    "DatasetSpec": "spec",
    "LengthBuckets": "buckets",
    "Loader": "loader",
    "buffered": "buffering",
    "plan_batches": "planning",
}

__all__ = [
    "AccessError",
    "AspectBuckets",
    "BadRecordError",
    "Clustered",
    "DataChangedError",
    "DataServerError",
    "DatasetError",
    "DatasetSpec",
    "DeviceError",
    "LengthBuckets",
    "LimitError",
    "Loader",
    "ProtocolError",
    "ReadError",
    "UnavailableError",
    "UsageError",
    "buffered",
    "plan_batches",
    "transforms",
]


def __getattr__(name: str) -> Any:
    if name == "transforms":
        return importlib.import_module(f"{__name__}.transforms")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
