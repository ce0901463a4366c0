"""The trainer's side of dataserver. It needs only pyzmq, msgpack and NumPy."""

from dataserver_client import transforms
from dataserver_client.buffering import buffered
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
from dataserver_client.loader import Loader
from dataserver_client.planning import plan_batches
from dataserver_client.spec import DatasetSpec

__all__ = [
    "AccessError",
    "BadRecordError",
    "DataChangedError",
    "DataServerError",
    "DatasetError",
    "DatasetSpec",
    "DeviceError",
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
