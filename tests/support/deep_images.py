"""Image files with more bits or bands than 8-bit RGB, written by their formats' own libraries."""

import io

import numpy as np
import tifffile


def samples(dtype="uint16", bands=3, seed=0, size=(21, 37), bits=None):
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return random.normal(size=(*size, bands)).astype(dtype)
    limits = np.iinfo(dtype)
    most = 2**bits - 1 if bits else limits.max
    return random.integers(limits.min, most, (*size, bands), dtype, endpoint=True)


def tiff(pixels, planar=False, **options):
    bands = pixels.shape[2]
    options.setdefault("photometric", "rgb" if bands == 3 else "minisblack")
    if bands == 1:
        return tiff_of_array(pixels[..., 0], **options)
    stored = pixels.transpose(2, 0, 1) if planar else pixels
    return tiff_of_array(stored, planarconfig="separate" if planar else "contig", **options)


def tiff_of_array(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def write_files(folder, contents, suffix="tif"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, content in enumerate(contents):
        (folder / f"{number:03}.{suffix}").write_bytes(content)
    return folder
