"""Works on a JPEG's scan without decoding it: cuts crops out of it, or packs it for a GPU.

Crops need an index. It is a list of marks, each a bit position with the decoder's state there.
Without the extension there are no marks, and callers decode the whole image.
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


def jpeg_packed_size(data: Bytes | bytes, width: int, height: int) -> int | None:
    """Return the bytes that `jpeg_pack` needs for a file of this size, or None with no extension.

    For a file that the kernels do not take, it is -1 if progressive, -3 if too large, and else -2.
    """
    if not extension.compiled:
        return None
    size: int = extension.compiled.jpeg_packed_size(data, width, height)
    return size


def jpeg_pack(
    data: Bytes | bytes, target: Bytes | memoryview, left: int, top: int, width: int, height: int
) -> int:
    """Write the file as packet.h's Jpeg, and return the workspace that this box's blocks need."""
    needed: int = extension.compiled.jpeg_pack(data, target, left, top, width, height)
    return needed
