"""Makes the instructions that augment an image. kernels/augment_pixel.h gives their arguments."""

import struct
from collections.abc import Iterable, Sequence
from enum import IntEnum

import numpy as np

from dataserver_client.common.instructions import INSTRUCTION, Opcode
from dataserver_client.common.schema import Array

# These take ints[1] to say whether the channels are blue, green and red.
MIXES_CHANNELS = (Opcode.CONTRAST, Opcode.SATURATION, Opcode.HUE, Opcode.GRAY)
FILTERS = {"nearest": 0, "bilinear": 1, "bicubic": 2}
FILL_BYTES = 24

_GENERAL = struct.Struct("<4i8i6d")
_AFFINE = struct.Struct(f"<4i2i{FILL_BYTES}s6d")
_ZEROS = (0,) * 8


class ErasingMode(IntEnum):
    VALUES = 0
    COLOR = 1  # one normal value for each channel
    NOISE = 2  # one normal value for each channel of each pixel


def packed(
    op: Opcode, size: Sequence[int], ints: Sequence[int] = (), reals: Sequence[float] = ()
) -> bytes:
    """Pack one instruction. struct does this far faster than any call of NumPy's."""
    return _GENERAL.pack(op, *size, 0, *ints, *_ZEROS[len(ints) :], *reals, *_ZEROS[len(reals) : 6])


def affine_packed(
    matrix: Sequence[float], size: Sequence[int], interpolation: str, fill: Sequence[int]
) -> bytes:
    """`fill` holds from 1 to FILL_BYTES levels, which are repeated over the channels."""
    ints = FILTERS[interpolation], len(fill), bytes(fill)
    return _AFFINE.pack(Opcode.AFFINE, *size, 0, *ints, *matrix)


def unpacked(each: Iterable[bytes]) -> Array:
    """Packed instructions as one array, which may be written to."""
    return np.frombuffer(bytearray().join(each), INSTRUCTION)
