"""Decodes a window of a FLAC file, without the frames that libsndfile decodes as it seeks."""

import numpy as np

from dataserver.native import extension
from dataserver_client.common.schema import Array


def flac_window(data: memoryview, channels: int, start: int, stop: int) -> Array | None:
    """Return libsndfile's samples as (channels, stop - start), or None to leave the file to it.

    It takes files of 8, 16 or 24 bits whose frames are equally long and pass their checksums.
    """
    if not extension.compiled:
        return None
    samples = np.empty((channels, stop - start), np.float32)
    return samples if extension.compiled.flac_window(data, start, channels, samples) else None
