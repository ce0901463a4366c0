"""Checks that a record's masks belong to its images, in size and in orientation."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dataserver.codecs.exif import orientation_in, tags_of
from dataserver.ops.base import Draws, Step
from dataserver.ops.column_names import title_of
from dataserver.ops.coordinates import canvas_sizes, find_coordinates, is_plain_array, values_of
from dataserver.ops.images import find_images, image_arrays
from dataserver.ops.rows import RowBatch, is_scaled, sizes_of
from dataserver_client.common.schema import SPATIAL_KINDS, Kind
from dataserver_client.errors import BadRecordError

_FIRST_TRANSPOSING = 5  # of the EXIF orientations


class _ImageHeader(NamedTuple):
    name: str
    size: tuple[int, int]
    orientation: int = 1  # the EXIF orientation that is still to be applied

    @property
    def upright(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation >= _FIRST_TRANSPOSING else self.size

    def __str__(self) -> str:
        tag = f" with EXIF orientation {self.orientation}" if self.orientation != 1 else ""
        return f"{title_of(self.name)} is {self.size[0]}x{self.size[1]}{tag}"


def check_pairs(rows: RowBatch, from_python: bool, sizes_later: bool = False) -> None:
    """Check records as the dataset gives them. `sizes_later` leaves sizes to MaskSizeCheck."""
    if not from_python and _is_one_block_size(rows):
        return
    for _, images, mask in _pairs(rows, with_tags=True):
        faults = [_orientation_fault(image, mask, from_python) for image in images]
        if any(
            not fault and is_scaled(image.size, mask.size)
            for image, fault in zip(images, faults, strict=True)
        ):
            continue
        if fault := next(filter(None, faults), None):
            raise BadRecordError(fault)
        if not sizes_later:
            raise BadRecordError(_size_fault(images[0], mask, from_python))


def _is_one_block_size(rows: RowBatch) -> bool:
    """Stored arrays have no tags, so if their sizes agree no row needs checking."""
    columns = [rows.columns[name] for name in rows.named(*SPATIAL_KINDS)]
    sizes = {x.shape[1:3] if isinstance(x, np.ndarray) else None for x in columns}
    return len(sizes) == 1 and None not in sizes


class MaskSizeCheck(NamedTuple):
    """Runs a first step that may resize masks, and rejects masks that still do not fit."""

    step: Step

    def run(self, rows: RowBatch, draws: Draws) -> None:
        unfit = {row for row, _, _ in _misfits(rows)}
        self.step.run(rows, draws)
        for row, image, mask in _misfits(rows) if unfit else ():
            if row in unfit:
                raise BadRecordError(_size_fault(image, mask, True))


def prepare_images(rows: RowBatch, step: str) -> None:
    """Find the images among the arrays from a user's Python, and check any masks found there."""
    if find_images(rows, step):
        for _, image, mask in _misfits(rows):
            raise BadRecordError(_size_fault(image, mask, True))


def _misfits(rows: RowBatch) -> Iterator[tuple[int, _ImageHeader, _ImageHeader]]:
    for row, images, mask in _pairs(rows, with_tags=False):
        if not any(is_scaled(image.size, mask.size) for image in images):
            yield row, images[0], mask


def _pairs(
    rows: RowBatch, with_tags: bool
) -> Iterator[tuple[int, Sequence[_ImageHeader], _ImageHeader]]:
    """Yield each row's images with each of its masks. tv_tensors count by their canvas size."""
    arrays = image_arrays(rows, needed=False)

    def names(kind: Kind) -> list[str]:
        return [*rows.named(kind), *(name for name in arrays if arrays[name][0] == kind)]

    def headers(name: str, tagged: bool) -> list[_ImageHeader]:
        column = arrays[name][1] if name in arrays else rows.columns[name]
        turns = [1] * len(column)
        if tagged and name in rows.traits:
            turns = [orientation_in(traits.info) for traits in rows.traits[name]]
        elif tagged and not isinstance(column, np.ndarray):
            turns = [orientation_in(tags_of(image)) for image in column]
        sizes = sizes_of(column).tolist()
        return [
            _ImageHeader(name, tuple(size), turn) for size, turn in zip(sizes, turns, strict=True)
        ]

    masks = [headers(name, with_tags) for name in names("mask") if rows.keeps(name)]
    for name in filter(rows.keeps, find_coordinates(rows).typed):
        if is_plain_array(rows, name):  # Plain arrays have no canvas size of their own.
            continue
        sizes = canvas_sizes(values_of(rows.columns[name])).tolist()
        masks.append([_ImageHeader(name, tuple(size)) for size in sizes])
    images = [headers(name, with_tags) for name in names("image")] if masks else []
    for column in masks if images else ():
        for row, mask in enumerate(column):
            yield row, [each[row] for each in images], mask


def _orientation_fault(image: _ImageHeader, mask: _ImageHeader, from_python: bool) -> str | None:
    """Return a message, or None if the tags agree or the mask was drawn on the stored pixels."""
    if image.orientation == mask.orientation or not is_scaled(image.upright, mask.upright):
        return None
    tagged = title_of((image if image.orientation != 1 else mask).name)
    if from_python:
        apply = f"call PIL.ImageOps.exif_transpose on {tagged} in the dataset"
        ignore = "drop its tags there, with image.info.clear()"
    else:
        apply = f"set exif_orientation=True (in a zip, on the part that gives {tagged})"
        ignore = 'set exif_orientation="ignore"'
    if not is_scaled(image.size, mask.size):
        return f"{image}, but {mask}. Their sizes agree once both are upright, so {apply}"
    return (
        f"{image} and {mask}, so their sizes do not tell which way up they match. If they match "
        f"as a viewer shows them, {apply}. If they match as stored, {ignore}"
    )


def _size_fault(image: _ImageHeader, mask: _ImageHeader, from_python: bool) -> str:
    advice = "Store the two at one size, or make one size a whole multiple of the other"
    if from_python:
        advice += ". If the second is not a mask, return it as an array under another key"
    elif is_scaled(image.size[::-1], mask.size):
        advice += ". If the mask was drawn on the stored pixels, leave out exif_orientation=True"
    return f"{image}, but {mask} (width x height), so they cannot line up. {advice}"
