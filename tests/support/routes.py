"""Runs the same work on the CPU route and on the emulated device's kernels."""

import shutil

import numpy as np
import pytest

from dataserver.codecs.base import ArrayImage
from dataserver.codecs.images import open_image
from dataserver.ops.base import Draws, run_steps
from dataserver.ops.color import recolor_column
from dataserver.ops.compiler import fuse, ops_for
from dataserver.ops.gpu_route import GpuRoute, PacketLimits
from dataserver.ops.packets import PacketColumn
from dataserver.ops.rows import DecodeTimer, RowBatch, images_of, whole_pixels
from dataserver_client import Loader
from dataserver_client.device.emulated import EmulatedDevice
from dataserver_client.device.self_check import decode_now
from dataserver_client.protocol.packets import CpuReason

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

_LIMITS = PacketLimits(1 << 28, 1 << 28, 1 << 24)


def _rows(images, color, exif):
    column = [
        open_image(np.frombuffer(x, np.uint8), exif) if isinstance(x, bytes) else ArrayImage(x)
        for x in images
    ]
    column = recolor_column(column, "rgb", color) if color else column
    return RowBatch(
        {"image": column}, {"image": "image"}, np.arange(len(images)), bgr=color == "bgr"
    )


def on_cpu(images, transforms=(), seed=0, color=None, exif=False):
    """Each output's rows, with channels last. An image is a file's bytes, or an array."""
    rows = _rows(images, color, exif)
    run_steps(fuse(ops_for(transforms)), rows, Draws(rows.records, seed))
    columns = rows.columns.items()
    return {name: [whole_pixels(x, DecodeTimer()) for x in images_of(own)] for name, own in columns}


def packets_of(images, transforms=(), seed=0, color=None, exif=False, limits=_LIMITS):
    """The columns that a worker sends to a device."""
    rows = _rows(images, color, exif)
    route = GpuRoute(["image"], fuse(ops_for(transforms)), limits, channels_first=False)
    route.run(rows, Draws(rows.records, seed), len(images))
    return {k: x.arrays() if isinstance(x, PacketColumn) else x for k, x in rows.columns.items()}


def on_kernels(images, transforms=(), **settings):
    """As `on_cpu`, with each row's status and the reason why the worker decoded it."""
    columns = packets_of(images, transforms, **settings)
    return decode_now(EmulatedDevice("numpy"), columns, len(images), channels_first=False)


def assert_same_pixels(images, transforms=(), **settings):
    """The kernels run every step on every image, with the CPU's result. It needs no daemon."""
    made, expected = (
        on_kernels(images, transforms, **settings),
        on_cpu(images, transforms, **settings),
    )
    reasons = [CpuReason.NONE if isinstance(x, bytes) else CpuReason.NOT_JPEG for x in images]
    assert made.reasons.tolist() == reasons and not made.statuses.any()
    assert_same(made.images, expected)


def assert_same(ours, theirs, where="batch"):
    """They have the same structure, and every array the same dtype, shape and bytes."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for name in theirs:
            assert_same(ours[name], theirs[name], f"{where}[{name!r}]")
    elif isinstance(theirs, list | tuple):
        assert isinstance(ours, type(theirs)) and len(ours) == len(theirs), where
        for number, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{number}]")
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=where)
        assert ours.tobytes() == theirs.tobytes(), where
    else:
        assert ours == theirs, where


def assert_same_batches(data, batch_size, epochs=1, gpu_only=None, **settings):
    """Compare whole Loaders. Returns the `decode` statistics of the one on the GPU route."""
    settings = {"workers": 1, **settings} if "server" not in settings else settings
    gpu_only = {"device": "emulated", "decode": "gpu", **(gpu_only or {})}
    with (
        Loader(data, batch_size, **settings) as cpu,
        Loader(data, batch_size, **settings, **gpu_only) as gpu,
    ):
        for _ in range(epochs):
            expected = list(cpu)
            assert expected
            assert_same(list(gpu), expected)
        for name in ("skipped", "replaced", "bad_records", "records"):
            assert gpu.stats()[name] == cpu.stats()[name]
        return gpu.stats()["decode"]
