"""Gives the masks of one field one type, whichever each file was saved with."""

from typing import Any

import numpy as np

from dataserver.codecs.base import Box, Image
from dataserver_client.common.schema import Array
from dataserver_client.errors import BadRecordError


class WidenedMask:
    def __init__(self, mask: Image, dtype: np.dtype[Any], channels: int | None = None) -> None:
        self.size = mask.size
        self.inner, self._dtype, self._channels = mask, dtype, channels

    def pixels(self, box: Box) -> Array:
        values = self.inner.pixels(box)
        channels = values.shape[2]
        if self._channels not in (None, channels) or not np.can_cast(values.dtype, self._dtype):
            raise BadRecordError(
                f"its mask is {values.dtype} with {channels} channel(s), but the others are "
                f"{self._dtype} with {self._channels or channels}; save them all alike"
            )
        return values.astype(self._dtype, copy=False)
