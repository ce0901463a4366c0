"""Images as Caffe gets them from OpenCV: its channels, its grey and its resize."""

from contextlib import AbstractContextManager
from typing import Any, Literal, TypeAlias

import numpy as np

from dataserver.codecs.base import ArrayImage, Box, Image, StoredJpeg, recolored_jpeg
from dataserver.codecs.images import OrientedImage, all_pixels, check_memory, open_image
from dataserver.codecs.signatures import image_format
from dataserver_client.common.schema import Array, Bytes, Indices
from dataserver_client.errors import BadRecordError

Channels: TypeAlias = Literal["color", "gray", "native"]

_LUMA = np.array([4899, 9617, 1868], np.int32)  # red, green and blue, in 14 fractional bits
_PNG_LUMA = np.array([9797, 19234, 3737], np.int32)  # in 15
_SRGB_GAMMA, _NEGLIGIBLE_GAMMA = 0.45455, 0.05
_PNG_DEPTH_AT = 24
_MIXING_BYTES = 24  # bytes a pixel, to make grey in 32-bit integers or to add an alpha channel
_ONE = 1 << 11  # in the resize's fixed point


class OpenCvImage:
    """An image as BGR, BGRA or one grey channel. "native" keeps the file's channels."""

    def __init__(self, data: Bytes, channels: Channels, exif_orientation: bool = False) -> None:
        self._data, self._rgb = data, open_image(data, exif_orientation)
        self._format = image_format(data[:32].tobytes())
        self._orientation = 1
        self.size = self._rgb.size
        if exif_orientation and channels != "color":
            from dataserver.codecs.pillow import PillowImage

            self._orientation = PillowImage(data).orientation()
        self.channels = {"color": 3, "gray": 1}.get(channels) or self._native_channels()
        if self.channels != 3:
            check_memory(self.size, _MIXING_BYTES)

    def pixels(self, box: Box) -> Array:
        if self.channels == 3:
            return self._rgb.pixels(box)[..., ::-1]
        if self.channels == 4:
            return np.dstack([self._rgb.pixels(box)[..., ::-1], self._plane(self._alpha(), box)])
        if self._format == "JPEG" and self._stores_luma():
            return self._plane(self._y_plane(), box)
        rgb = self._rgb.pixels(box)
        if not rgb.strides[2]:
            return rgb[..., :1]
        gray = self._png_gray(rgb) if self._format == "PNG" else (rgb @ _LUMA + (1 << 13)) >> 14
        return np.asarray(gray, np.uint8)[..., None]

    def stored_jpeg(self) -> StoredJpeg | None:
        return recolored_jpeg(self._rgb, "rgb", "bgr") if self.channels == 3 else None

    def _png_gray(self, rgb: Array) -> Array:
        """libpng mixes in linear light if the file gives its gamma, and else rounds down."""
        with self._opened() as image:
            gamma = _SRGB_GAMMA if "srgb" in image.info else image.info.get("gamma") or 1.0
        if abs(gamma - 1) <= _NEGLIGIBLE_GAMMA:
            return np.asarray(rgb @ _PNG_LUMA >> 15)
        to_linear, from_linear = (
            np.rint(255 * (np.arange(256) / 255) ** power).astype(np.uint8)
            for power in (1 / gamma, gamma)
        )
        mixed = from_linear[(to_linear[rgb] @ _PNG_LUMA + (1 << 14)) >> 15]
        return np.where((rgb == rgb[..., :1]).all(axis=2), rgb[..., 0], mixed)

    def _opened(self) -> AbstractContextManager[Any]:
        from dataserver.codecs.pillow import PillowImage

        return PillowImage(self._data).opened()

    def _plane(self, stored: Array, box: Box) -> Array:
        plane = ArrayImage(stored[..., None])
        return (
            plane if self._orientation == 1 else OrientedImage(plane, self._orientation)
        ).pixels(box)

    def _stores_luma(self) -> bool:
        """Whether a JPEG is YCbCr, by libjpeg's rules."""
        with self._opened() as image:
            if image.mode != "RGB" or "jfif" in image.info:
                return bool(image.mode == "RGB")
            named_rgb = bytes(component[0] for component in image.layer) == b"RGB"
            return bool(image.info.get("adobe_transform", not named_rgb))

    def _y_plane(self) -> Array:
        with self._opened() as image:
            image.draft("L", None)
            return np.asarray(image.convert("L"))

    def _alpha(self) -> Array:
        with self._opened() as image:
            return np.asarray(image.convert("RGBA"))[..., 3]

    def _native_channels(self) -> int:
        with self._opened() as image:
            deep_png = self._format == "PNG" and self._data[_PNG_DEPTH_AT] > 8
            if deep_png or image.mode[0] in "IF":
                raise BadRecordError(
                    "the image has more than 8 bits a sample; set force_color or force_gray"
                )
            if image.mode in ("1", "L"):
                return 1
            return 4 if image.has_transparency_data else 3


class OpenCvResizedImage:
    """`cv::resize` by default: bilinear, with no antialiasing, in 11-bit fixed point."""

    def __init__(self, image: Image, size: tuple[int, int]) -> None:
        self._image, self.size = image, size
        self.channels = getattr(image, "channels", 3)

    def pixels(self, box: Box) -> Array:
        (width, height), (new_width, new_height) = self._image.size, self.size
        columns, across = _taps(width, new_width, box.left, box.width)
        rows, down = _taps(height, new_height, box.top, box.height)
        across[:, columns[0] == columns[1]] = [[_ONE], [0]]  # OpenCV does so on this axis only
        used, rows = np.unique(rows, return_inverse=True)
        source = all_pixels(self._image)
        channels, step = source.shape[2], -1 if source.strides[2] < 0 else 1
        # Work on flat lines in memory order, because NumPy is slow along an axis of length three.
        lines = source[..., ::step][used].reshape(len(used), -1)
        at = (columns[..., None] * channels + np.arange(channels)).reshape(2, -1)
        across = across.repeat(channels, axis=1)
        wide = lines.take(at[0], axis=1) * across[0]
        wide += lines.take(at[1], axis=1) * across[1]
        wide >>= 4
        upper, lower = wide[rows[0]], wide[rows[1]]
        for part, weights in zip((upper, lower), down, strict=True):
            part *= weights[:, None]
            part >>= 16
        upper += lower
        upper += 2
        upper >>= 2
        pixels: Array = upper.astype(np.uint8).reshape(box.height, box.width, channels)
        return pixels[..., ::step]


def _taps(length: int, new_length: int, first: int, count: int) -> tuple[Indices, Array]:
    """For some outputs, the two inputs of each and their weights. Both are (2, count)."""
    scale = 1 / (new_length / length)
    centres = ((np.arange(first, first + count) + 0.5) * scale - 0.5).astype(np.float32)
    before = np.floor(centres)
    shares = np.stack([1 - (centres - before), centres - before])
    inputs = np.stack([before, before + 1]).astype(np.int64).clip(0, length - 1)
    return inputs, np.rint(shares * _ONE).astype(np.int32)
