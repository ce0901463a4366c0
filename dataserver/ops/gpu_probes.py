"""A self-test for a device: a few small JPEGs as packets, and the images that the CPU makes."""

import functools
import io
from typing import Any

import numpy as np

from dataserver.codecs.images import open_image
from dataserver.ops.base import Draws, run_steps
from dataserver.ops.compiler import fuse, ops_for
from dataserver.ops.gpu_route import GpuRoute, PacketLimits
from dataserver.ops.packets import PacketColumn
from dataserver.ops.rows import RowBatch
from dataserver_client import transforms as T
from dataserver_client.common.hashing import uniforms
from dataserver_client.common.schema import Bytes
from dataserver_client.protocol.serialization import pack

_WIDTH, _HEIGHT = 75, 58
_LIMITS = PacketLimits(1 << 24, 1 << 24, 1 << 24)
_KINDS: tuple[dict[str, Any], ...] = (
    {"subsampling": "4:2:0"},
    {"subsampling": "4:2:2", "restart_marker_blocks": 3},
    {"subsampling": "4:4:4", "optimize": True},
    {"mode": "L"},
)
_TRANSFORMS = (
    T.RandomResizedCrop(24, (0.5, 1.0), interpolation="bicubic"),
    T.RandomHorizontalFlip(),
    T.ColorJitter(0.4, 0.4, 0.4, 0.1),
    T.GaussianBlur(5, (0.5, 2.0)),
    T.RandomRotation(20, "bicubic"),
    T.Resize((17, 31)),
    T.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4), dtype="float16"),
    T.RandomErasing(1, value="random"),
)


@functools.cache
def probes() -> bytes:
    """Return the packed columns of a test batch. "expected" holds the CPU's images."""
    files, steps = [_jpeg(**kind) for kind in _KINDS], fuse(ops_for(_TRANSFORMS))
    numbers = np.arange(len(files))
    on_cpu, on_gpu = (
        RowBatch({"probe": list(map(open_image, files))}, {"probe": "image"}, numbers)
        for _ in range(2)
    )
    run_steps(steps, on_cpu, Draws(numbers, 0))
    GpuRoute(["probe"], steps, _LIMITS, False).run(on_gpu, Draws(numbers, 0), len(files))
    columns = {
        k: x.arrays() if isinstance(x, PacketColumn) else x for k, x in on_gpu.columns.items()
    }
    return pack({**columns, "expected": np.ascontiguousarray(on_cpu.columns["probe"])})


def _jpeg(mode: str = "RGB", **settings: Any) -> Bytes:
    from PIL import Image

    noise = uniforms(np.arange(_HEIGHT), 3 * _WIDTH, 0).reshape(_HEIGHT, _WIDTH, 3)
    slopes = np.arange(_WIDTH)[:, None] * (1, 2, 3) + np.arange(_HEIGHT)[:, None, None] * (3, 0, 1)
    file = io.BytesIO()
    image = Image.fromarray(((slopes + 80 * noise) % 256).astype(np.uint8))
    image.convert(mode).save(file, "JPEG", quality=85, **settings)
    return np.frombuffer(file.getvalue(), np.uint8)
