"""Instructions, each of which says one thing to do to one image. It mirrors instruction.h."""

from enum import IntEnum

import numpy as np

from dataserver_client.common.schema import Array, Indices

INSTRUCTION = np.dtype(
    [
        ("op", "<i4"),
        ("size", "<i4", 2),  # the width and height of the result
        ("constant", "<i4"),
        ("ints", "<i4", 8),
        ("reals", "<f8", 6),
    ]
)


class Opcode(IntEnum):
    """The kernel of each opcode documents its arguments. The numbers are part of the protocol."""

    SKIP = 0
    RESTORE = 1
    SAVE = 2
    STORE = 3
    COPY_OUT = 4
    CUT = 5
    RESAMPLE_ACROSS = 6
    RESAMPLE_DOWN = 7
    LOOK_UP = 8
    SUBTRACT_DIVIDE = 9
    SUBTRACT_SCALE = 10
    ROUND_TO_HALF = 11
    BRIGHTNESS = 16
    CONTRAST = 17
    SATURATION = 18
    HUE = 19
    GRAY = 20
    SOLARIZE = 21
    SOLARIZE_ADD = 22
    POSTERIZE = 23
    INVERT = 24
    AUTOCONTRAST = 25
    EQUALIZE = 26
    SHARPNESS = 27
    GAUSSIAN_BLUR = 28
    BOX_BLUR = 29
    AFFINE = 30
    ERASE = 31


def instructions(op: Opcode, sizes: Indices) -> Array:
    """One instruction for each row of `sizes`, with all its arguments 0."""
    made = np.zeros(len(sizes), INSTRUCTION)
    made["op"], made["size"] = op, sizes
    return made
