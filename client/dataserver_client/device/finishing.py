"""Plans the kernels that pad and mix a batch's images on a device. A worker has done the rest."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataserver_client.common.padding import SIZES, RowPadding
from dataserver_client.common.schema import Array, Columns
from dataserver_client.device import kernels
from dataserver_client.device.base import Device, Stream
from dataserver_client.errors import ProtocolError
from dataserver_client.protocol.mixes import MIXES, Mix, read_mixes
from dataserver_client.protocol.packets import DTYPES
from dataserver_client.usercode.nesting import place_of

_MOST_BLOCKS = 1024


class ImageKernel(NamedTuple):
    """A launch whose first argument, the images' address, is not known yet."""

    kernel: kernels.Kernel
    blocks: int
    arguments: tuple[Any, ...]  # Each is a number, or a Segment of the device buffer.


def run_kernels(
    device: Device, launches: Sequence[ImageKernel], images: int, buffer: int, stream: Stream
) -> None:
    for kernel, blocks, arguments in launches:
        numbers = (x if isinstance(x, int) else buffer + x.offset for x in arguments)
        device.launch(kernel, min(blocks, _MOST_BLOCKS), (images, *numbers), stream)


class DeviceFinishing:
    """The padding and mixing that the device does for a batch. `send` uploads an array."""

    def __init__(
        self,
        columns: Columns,
        padding: RowPadding | None,
        channels_first: bool,
        send: Callable[[Array], Any],
    ) -> None:
        self._columns, self._padding = columns, padding
        self._channels_first, self._send = channels_first, send
        self.mixes = read_mixes(columns.get(MIXES, ()))

    def pads(self, name: str) -> bool:
        return SIZES + name in self._columns

    def kernels(self, name: str, shape: tuple[int, ...], dtype: str) -> tuple[ImageKernel, ...]:
        """`shape` is that of the whole column."""
        if not self.mixes and not self.pads(name):
            return ()
        if len(shape) not in (4, 5):
            raise ProtocolError(f"{name!r} was left to the device, but holds no images")
        rows, frames, image = shape[0], math.prod(shape[1:-3]), shape[-3:]
        height, width, channels = (*image[1:], image[0]) if self._channels_first else image
        form = dtype, rows, frames, height, width, channels
        if self.pads(name):
            return (self._margins(name, *form),)
        return tuple(each for mix in self.mixes for each in self._mixing(mix, *form))

    def _margins(
        self, name: str, dtype: str, rows: int, frames: int, height: int, width: int, channels: int
    ) -> ImageKernel:
        sizes = np.array(self._columns[SIZES + name], np.int64)
        if self._padding is None or sizes.shape != (rows, 2) or sizes.min() < 0:
            raise ProtocolError(f"the sizes of {name!r} are negative or do not match its rows")
        sizes, rows = sizes.repeat(frames, 0), rows * frames
        fill = np.resize(self._padding.fill(place_of(name).keys, dtype, channels), channels)
        arguments = DTYPES.index(dtype), self._send(sizes), self._send(fill), rows, height, width
        return ImageKernel(
            kernels.FILL_MARGINS, rows * height, (*arguments, channels, int(self._channels_first))
        )

    def _mixing(
        self, mix: Mix, dtype: str, rows: int, frames: int, height: int, width: int, channels: int
    ) -> Iterator[ImageKernel]:
        left, top, right, bottom = mix.box or (0, 0, width, height)
        if not (0 <= left <= right <= width and 0 <= top <= bottom <= height):
            raise ProtocolError("a box to mix is not inside its images")
        planes, step = (frames * channels, 1) if self._channels_first else (frames, channels)
        box = left * step, top, (right - left) * step, bottom - top
        weights = np.array([mix.weight, 1 - mix.weight], np.float32).view(np.uint32).tolist()
        image = DTYPES.index(dtype), rows, planes, height, width * step
        if items := planes * box[2] * box[3]:
            blocks = -(-items // kernels.MIX_ROWS.threads)
            yield ImageKernel(kernels.MIX_ROWS, blocks, (*image, *box, int(not mix.box), *weights))
