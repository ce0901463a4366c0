"""NumPy has no bfloat16, so such values are held as their bits, in uint16."""

import numpy as np

from dataserver_client.common.schema import Array


def to_bfloat16(values: Array) -> Array:
    """Round float32 to the nearest bfloat16, and ties to even."""
    # Rounding could carry another NaN's bits into a number.
    bits = np.where(np.isnan(values), np.float32(np.nan), values).view(np.uint32)
    rounded: Array = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return rounded.astype(np.uint16)
