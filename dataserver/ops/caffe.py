"""Caffe's DataTransformer: crop, subtract the mean at the source pixel, scale, mirror.

Saved states replay its draws, so how they are used must never change.
"""

import functools
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dataserver import native
from dataserver.codecs.base import Box
from dataserver.ops.base import Draws, Op, Path
from dataserver.ops.deferred import DeviceImages
from dataserver.ops.record_geometry import record_cut
from dataserver.ops.rows import ColumnAllocator, OutputRows, RowBatch, scratch
from dataserver_client.common.instructions import Opcode, instructions
from dataserver_client.common.schema import Array, Indices
from dataserver_client.errors import BadRecordError
from dataserver_client.transforms import Transform

_FLOAT = np.dtype(np.float32)
# For a crop of fewer values, two more passes over the batch cost less than one call per record.
_SMALL_CROP = 16_384


@dataclass(frozen=True)
class _Transformer(Transform):
    """Only a dataset makes this transform. The underscore stops a client from naming it."""

    top: str
    crop_size: int = 0
    random_crop: bool = False
    mirror: bool = False
    scale: float = 1.0
    mean_values: tuple[float, ...] = ()
    mean_shape: tuple[int, ...] | None = None  # channels, height, width
    # It is float32, kept as bytes to be hashable.
    mean_image: bytes = field(default=b"", repr=False)

    def check(self, height: int, width: int, channels: int) -> None:
        """Raises BadRecordError where Caffe would abort on an image of this shape."""
        shape = f"{channels}x{height}x{width}"
        if self.mean_shape not in (None, (channels, height, width)):
            raise BadRecordError(
                f"the image is {shape} (channels x height x width), but mean_file is "
                f"{'x'.join(map(str, self.mean_shape or ()))}. Make a mean file of the right size "
                "with `dataserver mean`, or use mean_value"
            )
        if len(self.mean_values) not in (0, 1, channels):
            raise BadRecordError(
                f"the image is {shape} (channels x height x width), but mean_value is given "
                f"{len(self.mean_values)} times. Give it once, or once for each channel"
            )
        if self.crop_size > min(height, width):
            raise BadRecordError(
                f"the image is {shape} (channels x height x width), which is too small for "
                f"crop_size {self.crop_size}. Lower crop_size, or store larger images"
            )


Transformer = _Transformer
_Crops = tuple[Indices, Array]  # each crop's corner (x, y), and whether it is mirrored


class CaffeTransformOp(Op, runs=_Transformer):
    """This op does not fuse, because it subtracts the mean between the crop and the mirror."""

    has_kernel = True

    def __init__(self, settings: Transformer, path: Path) -> None:
        super().__init__(settings, path)
        self._settings = settings
        if settings.mean_shape is None:
            self._mean = np.array(settings.mean_values or (0,), _FLOAT)
        else:
            planes = np.frombuffer(settings.mean_image, _FLOAT).reshape(settings.mean_shape)
            self._mean = planes.transpose(1, 2, 0)

    def sample_params(self, draws: Draws, sizes: Indices) -> _Crops:
        settings = self._settings
        spare = np.maximum(sizes - (settings.crop_size or sizes), 0)
        corners, mirrored = spare // 2, np.zeros(len(sizes), bool)
        if settings.random_crop or settings.mirror:
            drawn = draws.uniform(3)
            if settings.random_crop:
                corners = (drawn[:, :2] * (spare + 1)).astype(np.int64)
            if settings.mirror:
                mirrored = drawn[:, 2] < 0.5
        return corners, mirrored

    def apply(self, crops: _Crops, rows: RowBatch) -> None:
        name, scale = self._settings.top, self._settings.scale
        if name not in rows.columns:
            return
        column = rows.columns[name]
        if isinstance(column, DeviceImages):
            rows.columns[name] = self._record(column, crops)
            return
        if isinstance(column, np.ndarray):
            rows.columns[name] = self._block(column, crops, rows.allocate)
            return
        corners, mirrored = crops
        side = self._settings.crop_size
        alike = side or len({image.size for image in column}) == 1
        output = OutputRows(len(column), functools.partial(rows.allocate, name) if alike else None)
        for image, (x, y), mirror in zip(column, corners.tolist(), mirrored, strict=True):
            width, height = image.size
            box = Box(x, y, min(side, width) or width, min(side, height) or height)
            began = time.perf_counter()
            pixels = image.pixels(box)
            rows.clock.decode_s += time.perf_counter() - began
            mean = self._mean_for((1, height, width, pixels.shape[2]))
            target = output.next_row(pixels.shape, _FLOAT)[None, :, :: -1 if mirror else 1]
            window = mean[:, y : y + box.height, x : x + box.width]
            native.subtract_scale(pixels[None], window, scale, target)
        rows.columns[name] = output.column()

    def _record(self, images: DeviceImages, crops: _Crops) -> Any:
        (corners, mirrored), settings, channels = crops, self._settings, images.channels
        for width, height in images.sizes.tolist():
            settings.check(height, width, channels)
        sizes = np.minimum(images.sizes, settings.crop_size or images.sizes)
        windows = np.hstack([corners, sizes])
        subtract = instructions(Opcode.SUBTRACT_SCALE, sizes)
        subtract["reals"][:, 0] = settings.scale
        means: Any = np.resize(self._mean, channels)
        if settings.mean_shape is not None:
            subtract["ints"][:, 0] = channels
            means = [self._mean[y : y + h, x : x + w] for x, y, w, h in windows.tolist()]
        images = record_cut(images, windows).then(subtract, dtype="float32", constant=means)
        flips = np.stack([mirrored, np.zeros_like(mirrored)], axis=1)
        return record_cut(images, windows * (0, 0, 1, 1), flips) if settings.mirror else images

    def _block(self, source: Array, crops: _Crops, allocate: ColumnAllocator) -> Array:
        settings, mean = self._settings, self._mean_for(source.shape)
        height, width = (settings.crop_size or side for side in source.shape[1:3])
        target = allocate(settings.top, (len(source), height, width, source.shape[3]), _FLOAT)
        corners, mirrored = crops
        if not settings.mirror and not settings.random_crop:
            x, y = corners[0].tolist()
            window = np.s_[:, y : y + height, x : x + width]
            native.subtract_scale(source[window], mean[window], settings.scale, target)
        elif target[0].size < _SMALL_CROP:
            flips = np.zeros((len(source), 2), bool)
            flips[:, 0] = mirrored

            def cut(whole: Array) -> Array:
                part = scratch(settings.top, target.shape, whole.dtype)
                native.cut(whole, part, corners, flips)
                return part

            mean = mean[:, :height, :width] if settings.mean_shape is None else cut(mean)
            native.subtract_scale(cut(source), mean, settings.scale, target)
        else:
            for row, ((x, y), mirror) in enumerate(zip(corners.tolist(), mirrored, strict=True)):
                crop = np.s_[row : row + 1, y : y + height, x : x + width]
                into = target[row : row + 1, :, :: -1 if mirror else 1]
                native.subtract_scale(source[crop], mean[crop], settings.scale, into)
        return target

    def _mean_for(self, shape: tuple[int, ...]) -> Array:
        self._settings.check(*shape[1:])
        return np.broadcast_to(self._mean, shape)
