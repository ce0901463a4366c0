"""Gives masks of class numbers the form that a loss such as cross_entropy takes."""

import numpy as np

from dataserver.codecs.base import ArrayImage
from dataserver.ops.column_names import title_of
from dataserver.ops.rows import RowBatch, whole_pixels
from dataserver_client.common.schema import Array
from dataserver_client.errors import BadRecordError

_INT64 = np.dtype(np.int64)


def finish_class_masks(rows: RowBatch) -> None:
    """Make class masks int64 with no channel axis. Doing it last keeps the transforms fast."""
    for name in rows.named("mask"):
        if rows.role_of(name) != "class_mask" or not rows.keeps(name):
            continue
        column = rows.columns[name]
        if isinstance(column, np.ndarray):
            column = _class_numbers(column, name)
        else:
            column = [_class_numbers(whole_pixels(x, rows.clock), name) for x in column]
        rows.columns[name], rows.kinds[name] = column, "array"


def widen_class_mask(rows: RowBatch, name: str) -> None:
    """Make a class mask int64 early, so that it can hold a fill value such as -100."""
    column = rows.columns[name]
    if isinstance(column, np.ndarray):
        rows.columns[name] = _class_numbers(column, name)[..., None]
    else:
        masks = (_class_numbers(whole_pixels(mask, rows.clock), name) for mask in column)
        rows.columns[name] = [ArrayImage(mask[..., None]) for mask in masks]
    rows.traits.pop(name, None)  # It fits none of Pillow's modes any more.


def _class_numbers(pixels: Array, name: str) -> Array:
    if pixels.shape[-1] != 1:
        raise BadRecordError(
            f"{title_of(name)} has {pixels.shape[-1]} channels, but a class_mask holds one class "
            'number for each pixel. Store it with one channel, or give it the kind "mask"'
        )
    with np.errstate(invalid="ignore"):
        numbers = pixels[..., 0].astype(_INT64)
    if not np.can_cast(pixels.dtype, _INT64) and (numbers != pixels[..., 0]).any():
        raise BadRecordError(
            f"{title_of(name)} holds values that are not whole numbers, so it cannot be a "
            'class_mask. Give it the kind "mask"'
        )
    return numbers
