"""Writes small shards."""

import io
import tarfile

import numpy as np
from PIL import Image


def picture(number, format="JPEG", size=(40, 32)):
    pixels = np.random.default_rng(number).integers(0, 256, (size[1], size[0], 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return file.getvalue()


def write_tar(path, members, mode="w", format=tarfile.PAX_FORMAT, mtime=0):
    """`members` are pairs of a name and its bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=format) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), mtime
            tar.addfile(info, io.BytesIO(content))
    return path


def samples(numbers):
    """WebDataset's files for these records. A record's label is its number."""
    for number in numbers:
        yield f"{number:06}.cls", b"%d" % number
        yield f"{number:06}.jpg", picture(number)
        yield f"{number:06}.txt", f"caption {number} é".encode()


def write_shards(folder, lengths, suffix=".tar", mode="w"):
    """Write `train-000.tar` and so on, with consecutive records."""
    ends = np.cumsum(lengths).tolist()
    return [
        write_tar(folder / f"train-{n:03}{suffix}", samples(range(end - length, end)), mode)
        for n, (end, length) in enumerate(zip(ends, lengths, strict=True))
    ]
