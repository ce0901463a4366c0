"""Makes pictures, Caffe databases and image folders, without using the code under test."""

import hashlib
import importlib
import io
import sys
from functools import cache
from pathlib import Path

import lmdb
import numpy as np
from PIL import Image


def picture(seed, width, height):
    """A photo-like (height, width, 3) uint8 array: soft colours, one hard edge and some grain."""
    random = np.random.default_rng(seed)
    colours = Image.fromarray(random.integers(0, 240, (5, 6, 3), np.uint8))
    pixels = np.array(colours.resize((width, height), Image.Resampling.BILINEAR))
    top, left = random.integers(height), random.integers(width)
    pixels[top : top + height // 3, left : left + width // 3] = random.integers(0, 240, 3)
    return pixels + random.integers(0, 16, (height, width, 1), np.uint8)


def image_file(pixels, kind="jpeg", **options):
    """The bytes of an image file that holds an (H, W), (H, W, 1) or (H, W, 3) array."""
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(
        file, kind, **options
    )
    return file.getvalue()


@cache
def datum_class(packed=False):
    """Caffe's Datum message, as the protobuf library reads and writes it."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="datum.proto", syntax="proto2")
    message = file.message_type.add(name="Datum")
    names = ["channels", "height", "width", "data", "label", "float_data", "encoded"]
    kinds = ["INT32", "INT32", "INT32", "BYTES", "INT32", "FLOAT", "BOOL"]
    for number, (name, kind) in enumerate(zip(names, kinds, strict=True), 1):
        label = "LABEL_REPEATED" if name == "float_data" else "LABEL_OPTIONAL"
        message.field.add(name=name, number=number, type=f"TYPE_{kind}", label=label)
    message.field[5].options.packed = packed
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Datum"))


def datum(image, label, encode=None, packed=False):
    """One serialised Datum of a CHW array. With `encode`, its channels are taken as RGB."""
    message = datum_class(packed)(label=None if label is None else int(label))
    if encode:
        message.data = image_file(np.ascontiguousarray(image.transpose(1, 2, 0)), encode)
        message.encoded = True
        return message.SerializeToString()
    message.channels, message.height, message.width = image.shape
    if image.dtype == np.uint8:
        message.data = image.tobytes()
    else:
        message.float_data.extend(image.ravel().tolist())
    return message.SerializeToString()


def leveldb():
    """The library that the `leveldb` extra installs on this Python."""
    return importlib.import_module("plyvel" if sys.version_info < (3, 13) else "plyvel_next")


def write_entries(path, entries, backend="lmdb", **options):
    """Write (key, value) pairs to a new or existing database."""
    if backend == "leveldb":
        with leveldb().DB(str(path), create_if_missing=True, **options) as database:
            for key, value in entries:
                database.put(key, value)
    else:
        with (
            lmdb.open(str(path), map_size=1 << 36, lock=False, sync=False, **options) as database,
            database.begin(write=True) as transaction,
        ):
            for key, value in entries:
                transaction.put(key, value)
    return Path(path)


def write_values(path, values, backend="lmdb", **options):
    """Write values under the keys 00000000, 00000001 and so on."""
    entries = ((b"%08d" % number, value) for number, value in enumerate(values))
    return write_entries(path, entries, backend, **options)


def write_datums(path, images, labels, backend="lmdb", encode=None):
    """Write a Caffe database of CHW arrays, uint8 or float32; `encode` is "jpeg" or "png"."""
    values = (datum(image, label, encode) for image, label in zip(images, labels, strict=True))
    return write_values(path, values, backend)


def write_folder(path, count, classes=2, size=None):
    """Write JPEGs: picture n is `class_{n % classes}/{n}.jpg`, or in `path` if classes is 0."""
    for number in range(count):
        folder = Path(path, f"class_{number % classes:03d}" if classes else "")
        folder.mkdir(parents=True, exist_ok=True)
        width, height = size or (48 + number * 7 % 40, 48 + number * 11 % 32)
        content = image_file(picture(number, width, height), quality=90)
        (folder / f"{number:06d}.jpg").write_bytes(content)
    return Path(path)


def checksums(path):
    """The hash and modification time of each file at or below `path`."""
    return {
        file: (hashlib.sha256(file.read_bytes()).hexdigest(), file.stat().st_mtime_ns)
        for file in [path, *path.rglob("*")]
        if file.is_file()
    }
