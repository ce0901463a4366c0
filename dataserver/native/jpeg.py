"""Crop-only JPEG decoding: index a scan once, then cut small JPEGs out of it.

The index is a list of marks, each a bit position with the decoder's state there. Without the
extension there are no marks, and callers decode the whole image.
"""

from dataserver.native import extension
from dataserver_client.common.schema import Bytes


def jpeg_marks(data: Bytes | bytes | memoryview) -> bytes | None:
    """Walk a JPEG's scan and return the marks that `jpeg_splice` needs.

    Returns None unless the file is a plain sequential JPEG that is sound from end to end.
    """
    if not extension.compiled:
        return None
    marks: bytes | None = extension.compiled.jpeg_marks(data)
    return marks


def jpeg_splice(
    data: Bytes | bytes | memoryview,
    marks: Bytes | bytes | memoryview,
    left: int,
    top: int,
    width: int,
    height: int,
) -> tuple[bytes, int, int] | None:
    """Return (small JPEG, x, y): decoded, it holds the box of `data` at (x, y), bit for bit.

    Returns None if that would save too little, if the box is not inside the image, or if the
    marks do not fit the file. Marks of another file never cause an access outside the buffers.
    """
    if not extension.compiled:
        return None
    spliced: tuple[bytes, int, int] | None = extension.compiled.jpeg_splice(
        data, marks, left, top, width, height
    )
    return spliced
