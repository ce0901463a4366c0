"""Writes the records of other tools' databases, without using the code under test."""

import os

import msgpack
import numpy as np


class Touches:
    """Unpickling one makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def packed_with_msgpack(value, old=False):
    """With arrays as msgpack-numpy writes them. Old msgpack has one type for bytes and text."""

    def as_map(array):
        parts = {b"nd": isinstance(array, np.ndarray), b"type": array.dtype.str}
        if parts[b"nd"]:
            parts |= {b"kind": b"", b"shape": array.shape}
        return parts | {b"data": array.tobytes()}

    return msgpack.packb(value, default=as_map, use_bin_type=not old)


def scene_text(files, labels, first=1):
    """A dict of the entries of CRNN's layout."""
    entries = {b"num-samples": b"%d" % len(labels)}
    for number, (file, label) in enumerate(zip(files, labels, strict=True), first):
        entries |= {b"image-%09d" % number: file, b"label-%09d" % number: label.encode()}
    return entries
