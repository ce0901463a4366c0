"""A PIL image that only records changes, and applies them natively when its pixels are needed.

torchvision's and timm's own code can run on it, so their random draws need no imitation.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import PIL.Image

from dataserver import native
from dataserver.codecs.base import ArrayImage, Box, Image
from dataserver_client.common.augmenting import affine_packed, packed, unpacked
from dataserver_client.common.instructions import Opcode
from dataserver_client.common.pillow_order import is_vertical_first, order_is_known
from dataserver_client.common.schema import Array

FILTERS: dict[Any, Any] = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_FLIPS = {0: (True, False), 1: (False, True), 3: (True, True)}  # by Pillow's Transpose
_LONGEST_SIDE = 1 << 15  # Anything larger is left to Pillow.
_Method = TypeVar("_Method", bound=Callable[..., Any])


class Framing(NamedTuple):
    """Cut `box` out of the source, resize it to `size`, cut out `window`, flip, run `program`."""

    box: Box
    size: tuple[int, int]
    window: Box
    interpolation: Any = None  # None: no resize, and the box is the whole source
    flips: tuple[bool, bool] = (False, False)
    program: tuple[bytes, ...] = ()  # instructions that keep the size


def _whole(size: tuple[int, int]) -> Framing:
    box = Box(0, 0, *size)
    return Framing(box, size, box)


class LoadedSource:
    """The pixels of one of Pillow's own RGB images."""

    def __init__(self, image: PIL.Image.Image) -> None:
        self.image, self.size = image, image.size

    def part(self, box: Box) -> PIL.Image.Image:
        left, top, width, height = box
        return self.image.crop((left, top, left + width, top + height))

    def pixels(self, box: Box) -> Array:
        part = self.image if box[2:] == self.size else self.part(box)
        return np.frombuffer(part.tobytes(), np.uint8).reshape(box.height, box.width, 3)


class _EqualsPillows(type):
    """Makes dicts that are keyed by type, such as a v2 step's `fill`, find Pillow's entry."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is PIL.Image.Image

    def __hash__(cls) -> int:
        return hash(PIL.Image.Image)


def _while_lazy(method: _Method) -> _Method:
    """Use Pillow's method if the image has been loaded since this method was looked up.

    `image.crop(image.getbbox())` loads it in between, and another thread may do so too.
    """

    @functools.wraps(method)
    def call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if lock := vars(self).get("_lock"):
            with lock:
                if type(self) is LazyImage:
                    return method(self, *arguments, **keywords)
        if pillows := getattr(PIL.Image.Image, method.__name__, None):
            return pillows(self, *arguments, **keywords)
        return method(LazyImage(LoadedSource(self), self.info.copy), *arguments, **keywords)

    return cast(_Method, call)


class LazyImage(PIL.Image.Image, metaclass=_EqualsPillows):
    """An RGB image that turns into a plain PIL image as soon as Pillow needs its pixels.

    A LazyImage therefore cannot have been drawn on, so images derived from it can share its source.
    """

    def __init__(
        self, source: Image, read_info: Callable[[], Any] = dict, framing: Framing | None = None
    ) -> None:
        super().__init__()
        del self.info  # It is read at its first use.
        self._source, self._read_info, self._mode = source, read_info, "RGB"
        self._framing = framing or _whole(source.size)
        self._size, self._lock = self._framing.window[2:], threading.RLock()

    @functools.cached_property
    def info(self) -> dict[Any, Any]:  # type: ignore[override]
        return dict(self._read_info())

    @property
    def im(self) -> Any:
        self.load()
        return self.im

    @im.setter
    def im(self, core: Any) -> None:
        self.load()
        self.im = core

    @_while_lazy
    def load(self) -> Any:
        self._become(self._as_pillows())
        return self.load()

    def _become(self, image: PIL.Image.Image) -> None:
        vars(self).update(vars(image), info=self.info, _size=self._size, _mode="RGB")
        self.__class__ = PIL.Image.Image  # type: ignore[assignment]
        del self._source, self._framing, self._read_info, self._lock

    @_while_lazy
    def close(self) -> None:
        self._become(PIL.Image.Image())
        self.close()

    def __eq__(self, other: object) -> bool:
        self.load()
        return self == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.load()
        return self.__reduce_ex__(protocol)

    @_while_lazy
    def copy(self) -> PIL.Image.Image:
        return self._framed(self._framing)

    @_while_lazy
    def convert(self, *arguments: Any, **keywords: Any) -> PIL.Image.Image:
        if (arguments, keywords) in ((("RGB",), {}), ((), {"mode": "RGB"})):
            return self.copy()
        return super().convert(*arguments, **keywords)

    @_while_lazy
    def tobytes(self, *arguments: Any, **keywords: Any) -> bytes:
        if arguments or keywords:
            return super().tobytes(*arguments, **keywords)
        return self.array().tobytes()

    @_while_lazy
    def crop(self, box: Any = None) -> PIL.Image.Image:
        if _are_ints(box, 4):
            (left, top, right, bottom), (width, height) = box, self._size
            if 0 <= left < right <= width and 0 <= top < bottom <= height:
                framing = self._framing_alone()
                x = framing.window.left + (width - right if framing.flips[0] else left)
                y = framing.window.top + (height - bottom if framing.flips[1] else top)
                window = Box(x, y, right - left, bottom - top)
                return self._framed(framing._replace(window=window))
        return super().crop(box)

    @_while_lazy
    def resize(
        self, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
    ) -> PIL.Image.Image:
        interpolation = "bicubic" if resample is None else filter_name(resample)
        is_plain = box is None and reducing_gap is None and is_size(size) and order_is_known()
        if not (is_plain and interpolation):
            return super().resize(size, resample, box, reducing_gap)
        size = (size[0], size[1])
        if size == self._size:
            return self.copy()
        if self._framing.interpolation or any(self._framing.flips) or self._framing.program:
            self.array()
        return self._framed(Framing(self._framing.window, size, Box(0, 0, *size), interpolation))

    @_while_lazy
    def transpose(self, method: Any) -> PIL.Image.Image:
        if not isinstance(method, int) or method not in _FLIPS:
            return super().transpose(method)
        (across, down), framing = _FLIPS[method], self._framing_alone()
        flips = (framing.flips[0] ^ across, framing.flips[1] ^ down)
        return self._framed(Framing(*framing[:4], flips))

    @_while_lazy
    def transform(
        self,
        size: Any,
        method: Any,
        data: Any = None,
        resample: Any = 0,
        fill: int = 1,
        fillcolor: Any = None,
    ) -> PIL.Image.Image:
        levels, interpolation = (0, 0, 0) if fillcolor is None else fillcolor, filter_name(resample)
        is_affine = method is PIL.Image.Transform.AFFINE and _is_matrix(data) and is_size(size)
        is_color = (
            type(levels) is tuple and _are_ints(levels, 3) and 0 <= min(levels) <= max(levels) < 256
        )
        if not (is_affine and is_color and interpolation):
            return super().transform(size, method, data, resample, fill, fillcolor)
        instruction = affine_packed(data, size, interpolation, levels)
        if tuple(size) == self._size:
            return self._framed(Framing(*self._framing[:5], (*self._framing.program, instruction)))
        return LazyImage(ArrayImage(_run(self.array(), [instruction], size)), self.info_reader())

    @_while_lazy
    def with_instruction(
        self, opcode: Opcode, ints: Sequence[int], reals: Sequence[float], keeps_info: bool
    ) -> "LazyImage":
        program = (*self._framing.program, packed(opcode, self._size, ints, reals))
        read_info = self.info_reader() if keeps_info else dict
        return LazyImage(self._source, read_info, Framing(*self._framing[:5], program))

    @_while_lazy
    def array(self) -> Array:
        """The pixels as (height, width, 3), with any strides. Do not write to them."""
        box, size, window, interpolation, flips, program = self._framing
        steps = slice(None, None, -1 if flips[1] else 1), slice(None, None, -1 if flips[0] else 1)
        if interpolation:
            pixels = _planar(*window[2:])
            _resize(self._source.pixels(box), pixels[steps], size, window[:2], interpolation)
        else:
            pixels = self._source.pixels(window)[steps]
        if program:
            pixels = _run(pixels, program, self._size)
        self._source, self._framing = ArrayImage(pixels), _whole(self._size)
        return pixels

    def untouched_source(self) -> Image | None:
        """Return the source if this image is the whole source, with no change recorded."""
        return self._source if self._framing == _whole(self._source.size) else None

    def _framing_alone(self) -> Framing:
        """A crop or a flip cannot be moved in front of instructions, so any are run now."""
        if self._framing.program:
            self.array()
        return self._framing

    def _framed(self, framing: Framing) -> "LazyImage":
        return LazyImage(self._source, self.info_reader(), framing)

    def info_reader(self) -> Callable[[], Any]:
        return self.info.copy().copy if "info" in self.__dict__ else self._read_info

    def _as_pillows(self) -> PIL.Image.Image:
        source, framing = self._source, self._framing
        if isinstance(source, LoadedSource) and not (framing.interpolation or framing.program):
            image = source.part(framing.window)
            methods: Any = (method for method, flips in _FLIPS.items() if flips == framing.flips)
            return functools.reduce(PIL.Image.Image.transpose, methods, image)
        pixels = self.array()
        if pixels.strides[2] > abs(pixels.strides[1]):  # planar, which Pillow interleaves faster
            return PIL.Image.merge("RGB", [PIL.Image.fromarray(pixels[..., c]) for c in range(3)])
        rows = pixels
        if not pixels.flags.c_contiguous:
            rows = np.empty(pixels.shape, np.uint8)
            native.resize(pixels, rows, self._size, (0, 0), "nearest")
        return PIL.Image.frombytes("RGB", self._size, rows.data)


def mode_of(value: Any) -> str:
    """Return the mode of a LazyImage or of one of Pillow's own images, or else ""."""
    kind = type(value)
    if kind is LazyImage:
        return "RGB"
    is_pillows = issubclass(kind, PIL.Image.Image) and kind.__module__.startswith("PIL.")
    return value.mode if is_pillows and 0 not in value.size else ""


def as_lazy(value: Any) -> LazyImage | None:
    """The value as a LazyImage, if `mode_of` gives "RGB".

    The result reads the value's pixels later, so use it before anyone can draw on the value.
    """
    if type(value) is LazyImage:
        return value
    if mode_of(value) != "RGB":
        return None
    size = value.size
    value.load()
    is_as_announced = (value.mode, value.size) == ("RGB", size)
    return LazyImage(LoadedSource(value), value.info.copy) if is_as_announced else None


def filter_name(resample: Any) -> Any:
    return FILTERS.get(resample) if isinstance(resample, int) else None


def is_size(size: Any) -> bool:
    return _are_ints(size, 2) and min(size) > 0 and max(size) <= _LONGEST_SIDE


def _are_ints(values: Any, count: int) -> bool:
    return type(values) in (tuple, list) and list(map(type, values)) == [int] * count


def _is_matrix(data: Any) -> bool:
    is_six = type(data) in (tuple, list) and len(data) == 6
    return is_six and all(isinstance(x, int | float) and math.isfinite(x) for x in data)


def _planar(width: int, height: int) -> Array:
    return np.empty((3, height, width), np.uint8).transpose(1, 2, 0)


def _run(pixels: Array, program: Sequence[bytes], size: Sequence[int]) -> Array:
    result = _planar(*size)
    native.run_instructions(pixels[None], result[None], unpacked(program)[:, None])
    return result


def _resize(
    source: Array, target: Array, size: tuple[int, int], origin: tuple[int, int], kernel: Any
) -> None:
    height, width, _ = source.shape
    if kernel != "nearest" and is_vertical_first(width, height, *size):
        strip = _planar(width, len(target))
        native.resize(source, strip, (width, size[1]), (0, origin[1]), kernel)
        source, size, origin = strip, (size[0], len(target)), (origin[0], 0)
    native.resize(source, target, size, origin, kernel)
