"""Decodes only the part of a JPEG that is wanted, by the marks that the store keeps for it."""

from typing import Any

import numpy as np

from dataserver import native
from dataserver.codecs.base import Box
from dataserver.codecs.jpeg import JpegImage
from dataserver.engine.worker.cache_view import SegmentView
from dataserver_client.common.schema import Array, Columns, Indices

# Walking a scan costs half a decode. It is put off for a box that needs nearly all of it anyway.
_WALKED_UP_TO = 0.9
_PIXELS_PER_MARK_BYTE = 20


class _IndexedJpeg:
    def __init__(self, image: JpegImage, entry: list[Any], column: int, shelf: SegmentView) -> None:
        self.size = image.size
        self._image = image
        # For each of the record's images: its marks, False if it can have none, or None if unknown.
        self._entry = entry
        self._column = column
        self._shelf = shelf

    def pixels(self, box: Box) -> Array:
        image, marks = self._image, self._entry[self._column]
        area = self.size[0] * self.size[1]
        if box.width * box.height > _WALKED_UP_TO * area:
            return image.pixels(box)
        if marks is None and self._shelf.has_room(area // _PIXELS_PER_MARK_BYTE):
            found = native.jpeg_marks(image.data)
            marks = self._entry[self._column] = bool(found) and np.frombuffer(
                found or b"", np.uint8
            )
        if isinstance(marks, np.ndarray) and (
            spliced := native.jpeg_splice(image.data, marks, *box)
        ):
            small, left, top = spliced
            try:
                pixels = image.decode(np.frombuffer(small, np.uint8))
            except ValueError:
                return image.pixels(box)
            return pixels[top : top + box.height, left : left + box.width]
        return image.pixels(box)


class JpegIndexer:
    """Lets a task's JPEGs decode by their marks, and afterwards keeps the marks that are new."""

    def __init__(self, shelf: SegmentView, names: list[str]) -> None:
        self._shelf = shelf
        self._names = names
        self._new: list[tuple[int, list[Any]]] = []

    def attach(self, columns: Columns, records: Indices, places: list[int]) -> None:
        shelf = self._shelf
        entries = [shelf.get(place) if place else [None] * len(self._names) for place in places]
        self._new += [
            (record, entry)
            for record, entry, place in zip(records.tolist(), entries, places, strict=True)
            if not place
        ]
        for number, name in enumerate(self._names):
            column = columns.get(name)
            if isinstance(column, list):
                columns[name] = [
                    _IndexedJpeg(image, entry, number, shelf) if type(image) is JpegImage else image
                    for image, entry in zip(column, entries, strict=True)
                ]

    def keep(self) -> None:
        for record, entry in self._new:
            if any(marks is not None for marks in entry):
                self._shelf.put(record, [False if marks is None else marks for marks in entry])
