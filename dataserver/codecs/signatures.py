"""Tells the image formats that are decoded, by content and by name."""

import re

from dataserver.codecs import heif

# By Pillow's names. Its other formats are rare, and some of them run outside programs.
SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{13}\0\0\0",
    "GIF": rb"GIF8[79]a",
    "PPM": rb"P[1-6]\s",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1)",
    "JPEG2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "HEIF": heif.SIGNATURE,
}
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".j2k", *HEIF_SUFFIXES),
)

_ANY = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), pattern) for name, pattern in SIGNATURES.items()),
    re.DOTALL,
)


def image_format(head: bytes) -> str | None:
    """The format of a file that starts with `head`; 32 bytes are enough."""
    match = _ANY.match(head)
    return match.lastgroup if match else None


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)
