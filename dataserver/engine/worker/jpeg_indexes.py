"""Gives a task's JPEGs their cached indexes, and caches those that decoding has made."""

from collections.abc import Sequence
from typing import Any

from dataserver.codecs.jpeg import IndexedJpeg, JpegImage
from dataserver.engine.worker.cache_view import SegmentView
from dataserver.ops.rows import RowBatch
from dataserver_client.common.schema import Indices


def attach_indexes(
    rows: RowBatch, images: Sequence[str], marks: SegmentView, uncached: Indices | None
) -> list[tuple[int, list[Any]]]:
    """Enable crop-only decoding of JPEGs, and return the records that have no index yet.

    Each record comes with a cache entry, which its images fill in as they are decoded.
    """
    records, places = rows.records.tolist(), marks.places
    if uncached is not None:
        records, places = ([each[n] for n in uncached.tolist()] for each in (records, places))
    entries = [marks.get(place) if place else [None] * len(images) for place in places]
    has_room = marks.has_room
    for number, name in enumerate(images):
        column = rows.columns.get(name)
        if isinstance(column, list):
            rows.columns[name] = [
                IndexedJpeg(x, entry, number, has_room) if type(x) is JpegImage else x
                for x, entry in zip(column, entries, strict=True)
            ]
    return [(records[n], entries[n]) for n, place in enumerate(places) if not place]


def store_indexes(marks: SegmentView, entries: list[tuple[int, list[Any]]]) -> None:
    for record, entry in entries:
        if any(index is not None for index in entry):
            marks.put(record, [False if index is None else index for index in entry])
