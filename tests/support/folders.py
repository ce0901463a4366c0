"""Writes folders whose pictures tell their numbers, and reads them as a loader would."""

import io
import wave

import numpy as np
from PIL import Image

from dataserver.datasets.notes import notes_of
from support.reading import decode, opened


def numbered_picture(number, format="PNG"):
    file = io.BytesIO()
    Image.new("RGB", (8, 6), (number,) * 3).save(file, format)
    return file.getvalue()


def silence(samples):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(2 * samples))
    return file.getvalue()


def write_tree(top, files):
    """A file's content is text, bytes, or the number of a picture."""
    for name, content in files.items():
        if isinstance(content, int):
            content = numbered_picture(content)
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return top


def served(path, fields=None, **settings):
    """A loader's columns as lists, with each picture as its number, and the loader's warnings."""
    with opened(path, **settings) as dataset:
        fields = fields or [field.name for field in dataset.schema if not field.on_request]
        narrowed = dataset.only(fields)
        narrowed.prepare()
        columns = decode(narrowed)
        pictures = {field.name for field in narrowed.schema if field.kind == "image"}
        lists = {
            x: [
                int(row[0, 0, 0]) if x in pictures else np.asarray(row).tolist()
                for row in columns[x]
            ]
            for x in fields
        }
        return lists, notes_of(dataset, fields)
