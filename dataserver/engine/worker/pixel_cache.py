"""Joins a task's cached records and its freshly decoded ones, and caches the latter."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dataserver.codecs.base import ArrayImage
from dataserver.engine.worker.cache_view import SegmentView
from dataserver.ops.rows import DecodeTimer, images_of, whole_pixels
from dataserver_client.common.schema import SPATIAL_KINDS, Column, Columns, Indices, Kind


def through_cache(
    fresh: Columns,
    records: Indices,
    kinds: Mapping[str, Kind],
    cache: SegmentView,
    clock: DecodeTimer,
) -> Columns:
    """`fresh` holds the rows that are not in the cache. The result holds all rows."""
    spatial = [kind in SPATIAL_KINDS for kind in kinds.values()]
    decoded = zip(*(_rows(fresh[name], kind) for name, kind in kinds.items() if fresh), strict=True)
    rows = []
    for record, place in zip(records.tolist(), cache.places, strict=True):
        values = cache.get(place) if place else list(next(decoded))
        if not place:
            images = [value for value, is_image in zip(values, spatial, strict=True) if is_image]
            # An image that does not fit stays undecoded, so that only its crop is decoded later.
            if cache.has_room(sum(map(_rough_bytes, images))):
                values = [
                    whole_pixels(value, clock) if is_image else value
                    for value, is_image in zip(values, spatial, strict=True)
                ]
                cache.put(record, values)
        rows.append(values)
    return {
        name: _column(list(values), kind)
        for (name, kind), values in zip(kinds.items(), zip(*rows, strict=True), strict=True)
    }


def _rough_bytes(image: Any) -> int:
    pixel = image.channels * image.dtype.itemsize if hasattr(image, "dtype") else 3
    return int(pixel * image.size[0] * image.size[1])


def _rows(column: Column, kind: Kind) -> Any:
    if kind in SPATIAL_KINDS:
        return images_of(column)
    return column if isinstance(column, list) else [column[n, ...] for n in range(len(column))]


def _column(values: list[Any], kind: Kind) -> Column:
    if kind in SPATIAL_KINDS:
        return [ArrayImage(value) if isinstance(value, np.ndarray) else value for value in values]
    alike = all(isinstance(x, np.ndarray) and x.shape == values[0].shape for x in values)
    return np.array(values) if alike else values
