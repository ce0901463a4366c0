"""Tells HEIC files, the photographs of phones, which the extra `heif` lets Pillow read."""

import functools
import importlib.util
import re

from dataserver_client.errors import BadRecordError

# AVIF shares the general brands mif1 and msf1, so those count only beside a brand of HEVC.
SIGNATURE = rb"....ftyp(?:m[is]f1(?:....){1,4})?he(?:i[cxms]|v[cxms])"
INSTALL_HEIF = "install the extra `heif`, as in `pip install '.[heif]'` in dataserver's folder"

_SIGNATURE = re.compile(SIGNATURE, re.DOTALL)


def is_heif(head: bytes) -> bool:
    return _SIGNATURE.match(head) is not None


@functools.cache
def reads_heif() -> bool:
    """Whether the extra is installed."""
    return importlib.util.find_spec("pillow_heif") is not None


@functools.cache
def register_heif() -> None:
    if not reads_heif():
        raise BadRecordError(f"it is a HEIC image; {INSTALL_HEIF}")
    import pillow_heif

    # The workers decode many images at once already.
    pillow_heif.register_heif_opener(thumbnails=False, decode_threads=1)
