"""JPEGs of kinds that Pillow does not write."""

import numpy as np
import simplejpeg


def resampled(pixels, sampling, quality=90, **ignored):
    """With the chroma sampling "4:4:0" or "4:1:1"."""
    name = sampling.replace(":", "")
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorsubsampling=name)


def with_quantizers(file, value):
    """The same scan, but with every entry of its first quantization table set to `value`."""
    at = file.index(b"\xff\xdb") + 5
    return file[:at] + bytes([value]) * 64 + file[at + 64 :]
