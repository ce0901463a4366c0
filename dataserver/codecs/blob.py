"""Caffe's BlobProto, the content of a mean file."""

import functools
import math
from typing import Any

import numpy as np

from dataserver_client.common.schema import Array

_LEGACY_AXES = ("num", "channels", "height", "width")


@functools.cache
def _blob_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file: Any = descriptor_pb2.FileDescriptorProto(name="blob.proto", syntax="proto2")
    shape, blob = file.message_type.add(name="BlobShape"), file.message_type.add(name="BlobProto")
    for number, name in enumerate(_LEGACY_AXES, 1):
        blob.field.add(name=name, number=number, type="TYPE_INT32", label="LABEL_OPTIONAL")
    blob.field.add(
        name="shape", number=7, type="TYPE_MESSAGE", type_name="BlobShape", label="LABEL_OPTIONAL"
    )
    for message, name, number, kind in (
        (shape, "dim", 1, "TYPE_INT64"),
        (blob, "data", 5, "TYPE_FLOAT"),
        (blob, "double_data", 8, "TYPE_DOUBLE"),
    ):
        added = message.field.add(name=name, number=number, type=kind, label="LABEL_REPEATED")
        added.options.packed = True
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("BlobProto"))


def parse_mean(content: bytes) -> Array:
    """(channels, height, width) float32. Raises ValueError with the reason."""
    from google.protobuf.message import DecodeError

    try:
        blob = _blob_class().FromString(content)
    except DecodeError:
        raise ValueError("it is cut off, or is not a BlobProto") from None
    legacy = any(map(blob.HasField, _LEGACY_AXES))
    shape = [getattr(blob, axis) for axis in _LEGACY_AXES] if legacy else list(blob.shape.dim)
    values = np.array(blob.double_data or blob.data).astype(np.float32)
    if not len(values):
        raise ValueError("it holds no values")
    if len(shape) not in (3, 4) or min(shape) < 1 or math.prod(shape) != len(values):
        raise ValueError(f"its shape is {tuple(shape)}, and it holds {len(values):,} values")
    first: Array = values.reshape(-1, *shape[-3:])[0]
    return first


def mean_blob(mean: Array) -> bytes:
    """A (channels, height, width) array, as compute_image_mean writes it."""
    blob = _blob_class()(**dict(zip(_LEGACY_AXES, (1, *mean.shape), strict=True)))
    blob.data.extend(mean.ravel().tolist())
    content: bytes = blob.SerializeToString()
    return content
