"""How a batch's images travel to a device that decodes them. It mirrors packet.h.

Each record's file becomes one packet, which is a row of bytes in a column of packets. Each image
that the packet makes has a column of forms, named after the column that the trainer gets.
"""

from enum import IntEnum

import numpy as np

# A daemon sends packets only to a client of the same version. Any change to a packet's layout or to
# an instruction's meaning needs a new version.
VERSION = 1
ALIGNMENT = 16

PACKETS, FORMS = "\0packets:", "\0forms:"  # A number follows the first, and a name the second.
# A form is these numbers. The first two say which packets make the image, and as which output.
FORM = ("packets", "output", "dtype", "channels", "height", "width")
DTYPES = ("uint8", "float32", "float16", "bfloat16")
ITEM_BYTES = (1, 4, 2, 2)

HEADER = np.dtype(
    [
        ("kind", "<i4"),
        ("source", "<i4"),
        ("reason", "<i4"),
        ("instruction_count", "<i4"),
        ("channels", "<i4"),
        ("order", "<i4"),
        ("orientation", "<i4"),
        ("box", "<i4", 4),
        ("buffers", "<i4", 2),
        ("scratch", "<i4"),
        ("workspace_bytes", "<i4"),
        ("unused", "<i4"),
    ]
)


class SourceKind(IntEnum):
    JPEG = 0
    PIXELS = 1
    NONE = 2  # The worker has finished the images.


class CpuReason(IntEnum):
    """Why a worker decoded a file. The first three are what the kernels' statuses report."""

    NONE = 0
    DAMAGED = 1
    OUT_OF_STEP = 2
    OVERFLOW = 3
    ASKED = 4
    NOT_JPEG = 5
    PROGRESSIVE = 6
    UNUSUAL = 7
    LARGE = 8
    MEMORY = 9
    NO_EXTENSION = 10
    STEP = 11


REASONS = {
    CpuReason.DAMAGED: "damaged scan",
    CpuReason.OUT_OF_STEP: "too flat to decode in parallel",
    CpuReason.OVERFLOW: "coefficients out of range",
    CpuReason.ASKED: "the GPU rejected another file of its record",
    CpuReason.NOT_JPEG: "not a JPEG, or converted by its dataset",
    CpuReason.PROGRESSIVE: "progressive JPEG",
    CpuReason.UNUSUAL: "unusual JPEG, such as CMYK",
    CpuReason.LARGE: "too large",
    CpuReason.MEMORY: "over decode_memory",
    CpuReason.NO_EXTENSION: "the daemon lacks its C extension",
    CpuReason.STEP: "a transform does not support such pixels",
}


def is_device_column(name: str) -> bool:
    return name.startswith((PACKETS, FORMS))
